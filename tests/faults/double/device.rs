//! Queued work, and the order in which it ends: launches as late as is allowed, the rest as early.

use std::collections::BTreeMap;
use std::ffi::c_void;

use crate::{Driver, Kind};

/// A callback or a destructor, with the address of its data.
#[derive(Clone, Copy, Debug)]
pub(crate) struct HostFunction(unsafe extern "C" fn(*mut c_void), usize);

impl HostFunction {
    /// # Safety
    ///
    /// `function` must accept `data`, on any thread, whenever the driver would call it.
    pub(crate) unsafe fn new(function: cuda_graph_sys::CUhostFn, data: *mut c_void) -> Self {
        Self(function.unwrap(), data.expose_provenance())
    }

    pub(crate) fn run(self) {
        // SAFETY: by the contract of `new`.
        unsafe { self.0(std::ptr::with_exposed_provenance_mut(self.1)) }
    }
}

/// What a node or an eager call does.
#[derive(Clone, Debug)]
pub(crate) enum Work {
    Kernel { function: u64, arguments: Vec<u64> },
    Copy { from: u64, to: u64 },
    Fill(u64),
    Host(HostFunction),
    RecordEvent(u64),
    WaitEvent(u64),
    Alloc(u64),
    Free(u64),
    Child(u64),
    Conditional(Vec<u64>),
    Empty,
}

#[derive(Default)]
pub(crate) struct Job {
    pub(crate) work: Vec<Work>,
    /// It stays in flight until it is waited for.
    pub(crate) is_held: bool,
    pub(crate) after: Vec<u64>,
    pub(crate) user_objects: Vec<u64>,
}

#[derive(Default)]
pub(crate) struct Device {
    pending: BTreeMap<u64, Job>,
    submitted: u64,
    /// The latest job of each stream, event and executable.
    latest: BTreeMap<u64, u64>,
    pub(crate) work_done: [usize; 4],
}

impl Device {
    /// Zero, which no job has, if there is none.
    pub(crate) fn latest(&self, handle: u64) -> u64 {
        self.latest.get(&handle).copied().unwrap_or(0)
    }

    /// Makes a wait for `handle` a wait for what is on `stream` now.
    pub(crate) fn record(&mut self, handle: u64, stream: u64) {
        self.latest.insert(handle, self.latest(stream));
    }

    pub(crate) fn is_busy(&self, handle: u64) -> bool {
        self.pending.contains_key(&self.latest(handle))
    }

    pub(crate) fn submit(&mut self, stream: u64, mut job: Job) {
        self.submitted += 1;
        job.after.extend(self.latest.insert(stream, self.submitted));
        self.pending.insert(self.submitted, job);
    }
}

impl Driver {
    pub(crate) fn wait_for(&mut self, handle: u64) {
        self.run(self.device.latest(handle));
    }

    pub(crate) fn finish(&mut self) {
        // The newest goes first, so that only real dependencies keep the order.
        while let Some((&id, _)) = self.device.pending.last_key_value() {
            self.run(id);
        }
    }

    pub(crate) fn run_what_is_ready(&mut self) {
        for id in Vec::from_iter(self.device.pending.keys().copied()) {
            let (pending, job) = (&self.device.pending, &self.device.pending[&id]);
            if !job.is_held && !job.after.iter().any(|other| pending.contains_key(other)) {
                self.run(id);
            }
        }
    }

    fn run(&mut self, id: u64) {
        let Some(job) = self.device.pending.remove(&id) else {
            return;
        };
        job.after.iter().for_each(|&earlier| self.run(earlier));
        if !self.is_lost {
            job.work.iter().for_each(|work| self.perform(id, work));
        }
        self.release_user_objects(&job.user_objects);
    }

    fn perform(&mut self, id: u64, work: &Work) {
        let [kernels, copies, fills, callbacks] = &mut self.device.work_done;
        match *work {
            Work::Kernel { .. } => *kernels += 1,
            Work::Copy { .. } => *copies += 1,
            Work::Fill(_) => *fills += 1,
            Work::Host(callback) => {
                *callbacks += 1;
                self.due.push(callback);
            }
            Work::Alloc(address) => self.objects.map(address),
            _ => {}
        }
        for used in self.used_by(work) {
            self.objects.check(used.0, used.1);
            let mut earlier = self
                .device
                .pending
                .range(..id)
                .flat_map(|(_, job)| &job.work);
            let is_memory = matches!(used.1, Kind::DeviceMemory | Kind::PinnedMemory);
            let races = is_memory && earlier.any(|other| self.used_by(other).contains(&used));
            require!(!races, "{work:x?} overtakes earlier work on its memory");
        }
        if let Work::Free(address) = *work {
            self.objects.release(address, Kind::DeviceMemory);
        }
    }

    fn used_by(&self, work: &Work) -> Vec<(u64, Kind)> {
        let words = match *work {
            Work::Kernel {
                function,
                ref arguments,
            } => [&arguments[..], &[self.functions[&function].module]].concat(),
            Work::Copy { from, to } => vec![from, to],
            Work::Fill(word) | Work::Free(word) => vec![word],
            Work::RecordEvent(event) | Work::WaitEvent(event) => vec![event],
            _ => Vec::new(),
        };
        let found = words.into_iter().filter_map(|word| self.objects.find(word));
        found.collect()
    }
}
