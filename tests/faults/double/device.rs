//! Queued work, and the order in which it ends: launches as late as is allowed, the rest as early.

use std::collections::BTreeMap;
use std::ptr;

use crate::work::Work;
use crate::{Action, Driver, Entry, KernelCall, Kind, array};

#[derive(Default)]
pub(crate) struct Job {
    pub(crate) work: Vec<Work>,
    /// It stays in flight until it is waited for.
    pub(crate) is_held: bool,
    pub(crate) is_graph: bool,
    pub(crate) after: Vec<u64>,
    pub(crate) user_objects: Vec<u64>,
}

#[derive(Default)]
pub(crate) struct Device {
    pending: BTreeMap<u64, Job>,
    /// The stream of each job, at its number less one.
    streams: Vec<u64>,
    /// The latest job of each stream, event and executable.
    latest: BTreeMap<u64, u64>,
    pub(crate) work_done: [usize; 4],
    pub(crate) log: Vec<Entry>,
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

    pub(crate) fn note(&mut self, action: Action, launch: Option<u64>) {
        self.log.push(Entry { action, launch });
    }

    pub(crate) fn submit(&mut self, stream: u64, mut job: Job) {
        self.streams.push(stream);
        let id = self.streams.len() as u64;
        job.after.extend(self.latest.insert(stream, id));
        self.pending.insert(id, job);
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

    /// Leaves other devices' work in flight, unless this one waits for it.
    pub(crate) fn finish_device(&mut self, device: usize) {
        for id in self.pending_on(device).into_iter().rev() {
            self.run(id);
        }
    }

    pub(crate) fn in_flight(&self, device: usize) -> usize {
        let jobs = self.pending_on(device).into_iter();
        jobs.filter(|id| self.device.pending[id].is_held).count()
    }

    fn pending_on(&self, device: usize) -> Vec<u64> {
        let is_on = |&id: &u64| self.device_of(self.device.streams[id as usize - 1]) == device;
        self.device.pending.keys().copied().filter(is_on).collect()
    }

    pub(crate) fn run_what_is_ready(&mut self) {
        for id in Vec::from_iter(self.device.pending.keys().copied()) {
            let (pending, job) = (&self.device.pending, &self.device.pending[&id]);
            if !job.is_held && !job.after.iter().any(|other| pending.contains_key(other)) {
                self.run(id);
            }
        }
    }

    /// Runs a job, after all that it waits for.
    fn run(&mut self, id: u64) {
        let mut waiting = vec![id];
        while let Some(id) = waiting.pop() {
            let pending = &mut self.device.pending;
            let Some(job) = pending.get(&id) else {
                continue;
            };
            if let Some(&earlier) = job.after.iter().find(|other| pending.contains_key(other)) {
                waiting.extend([id, earlier]);
                continue;
            }
            let job = pending.remove(&id).unwrap();
            if !self.is_lost {
                for work in &job.work {
                    self.perform(id, work);
                    if let Some(action) = self.action(work) {
                        self.device.note(action, job.is_graph.then_some(id));
                    }
                }
            }
            self.release_user_objects(&job.user_objects);
        }
    }

    fn perform(&mut self, id: u64, work: &Work) {
        let [kernels, copies, fills, callbacks] = &mut self.device.work_done;
        match *work {
            Work::Kernel(_) => *kernels += 1,
            Work::Copy { from, to, bytes } => {
                *copies += 1;
                self.objects.check_extent(from, bytes);
                self.objects.check_extent(to, bytes);
            }
            Work::Upload { to, ref data } => {
                *copies += 1;
                self.objects.check_extent(to, data.len());
            }
            Work::Fill { to, bytes, .. } => {
                *fills += 1;
                self.objects.check_extent(to, bytes);
            }
            Work::Host(callback) => {
                *callbacks += 1;
                self.due.push(callback);
            }
            Work::Alloc { address, bytes } => self.objects.map(address, bytes),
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

    pub(crate) fn used_by(&self, work: &Work) -> Vec<(u64, Kind)> {
        let words = match *work {
            Work::Kernel(ref launch) => {
                let module = self.modules.function(launch.function).module;
                launch.words().chain([module]).collect()
            }
            Work::Copy { from, to, .. } => vec![from, to],
            Work::Upload { to, .. } | Work::Fill { to, .. } | Work::Free(to) => vec![to],
            Work::RecordEvent(event) | Work::WaitEvent(event) => vec![event],
            _ => Vec::new(),
        };
        let found = words.into_iter().filter_map(|word| self.objects.find(word));
        found.collect()
    }

    /// What the log says of work that has just been performed.
    fn action(&self, work: &Work) -> Option<Action> {
        let kind = |address| self.objects.find(address).map(|(_, kind)| kind);
        Some(match work.clone() {
            Work::Kernel(launch) => Action::Kernel(KernelCall {
                name: self
                    .modules
                    .function(launch.function)
                    .name
                    .to_string_lossy()
                    .into(),
                grid: launch.shape.grid,
                block: launch.shape.block,
                shared_bytes: launch.shape.shared_bytes,
                arguments: launch.arguments,
            }),
            Work::Copy { from, to, bytes } => match (kind(from)?, kind(to)) {
                (Kind::DeviceMemory, Some(Kind::DeviceMemory)) => Action::Copy { from, to, bytes },
                (Kind::DeviceMemory, _) => Action::Download { from, bytes },
                (Kind::PinnedMemory, Some(Kind::DeviceMemory)) => {
                    // SAFETY: `perform` has found the bytes in pinned memory, which is never freed.
                    let data = unsafe { array(ptr::with_exposed_provenance(from as usize), bytes) };
                    let data = data.to_vec();
                    Action::Upload { to, data }
                }
                _ => return None,
            },
            Work::Upload { to, data } => Action::Upload { to, data },
            Work::Fill { to, pattern, bytes } => Action::Fill { to, pattern, bytes },
            Work::Alloc { address, bytes } => Action::Allocate { address, bytes },
            _ => return None,
        })
    }
}
