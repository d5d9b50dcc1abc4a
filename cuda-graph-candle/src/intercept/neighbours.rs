//! The steps that are open on other threads, and what this thread owes them.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, PoisonError, RwLock};
use std::thread::{self, ThreadId};
use std::time::{Duration, Instant};

use super::piece::{self, Piece};
use super::process::{self, TABLE};
use super::{forward, gate};
use crate::device::gpu::Gpu;
use crate::device::raw::{InContext, Stream};
use crate::device::readback;
use crate::memory::arena::Chunk;
use crate::memory::pins::WatchId;
use crate::memory::registry::Pin;
use crate::sync::lock;
use crate::trace::{Addresses, Op};
use crate::{Error, Result};

/// Shows its argument the addresses that a call is given.
pub(crate) type Words<'a> = &'a dyn Fn(&mut dyn FnMut(u64));

/// How much freed memory a busy step may hold before the threads that free more wait for it.
const FREELY_HELD: u64 = 128 << 20;
/// The wait is limited, since the step may need the waiting thread. This lets 1 GB through a second.
const NANOS_PER_FREED_BYTE: u64 = 1;
/// Compiling and building a graph can take long. But the runner also logs, and the logger may need a
/// lock that the waiting thread holds, as `println!` does.
const BUILD_PATIENCE: Duration = Duration::from_secs(30);
const POLL: Duration = Duration::from_micros(100);

static STEPS: RwLock<Vec<Arc<OpenStep>>> = RwLock::new(Vec::new());
static COUNT: AtomicUsize = AtomicUsize::new(0);

/// The part of a step that other threads can reach.
pub(super) struct OpenStep {
    pub(super) gpu: Arc<Gpu>,
    pub(super) watch: WatchId,
    pub(super) inputs: Vec<Range<u64>>,
    /// The chunks that it has allocated from.
    pub(super) chunks: RwLock<Vec<Range<u64>>>,
    pub(super) written: Mutex<Written>,
    /// Another thread has used its tensors.
    pub(super) is_shared: AtomicBool,
    /// Its work is meant to run now.
    pub(super) can_run: bool,
    /// Its owner holds the lock for the length of each hook.
    pub(super) pending: Mutex<Pending>,
    pub(super) owner: ThreadId,
    /// All that the waiting ops use, if they show it, for the long time that its owner compiles.
    pub(super) compiling: Mutex<Option<Addresses>>,
}

/// The tensors that a step has changed in place.
#[derive(Default)]
pub(super) struct Written {
    /// Finding the allocation around one is slow, and left to a thread that needs to know.
    addresses: Vec<u64>,
    allocations: Vec<Range<u64>>,
}

pub(super) struct Pending {
    pub(super) piece: Piece,
    /// The graph of the net, while that is open.
    pub(super) net: Option<usize>,
    /// The runner has taken the whole trace, and is about to launch it.
    pub(super) is_held_back: bool,
    /// Why ops that another thread has taken did not run.
    pub(super) failure: Option<Error>,
}

impl Pending {
    /// Whether the piece's ops are all that the step has not launched.
    fn is_complete(&self) -> bool {
        // SAFETY: the owner takes the graph out, under this lock, before the capture ends.
        let is_empty = |graph| matches!(unsafe { readback::count_nodes(graph) }, Ok(0));
        !self.is_held_back
            && self.piece.captured_from.is_none()
            && self.piece.segments.is_empty()
            && self.net.is_none_or(is_empty)
    }
}

/// Keeps a step on the list.
pub(crate) struct Listed(pub(super) Arc<OpenStep>);

impl Listed {
    pub(super) fn new(step: OpenStep) -> Self {
        let step = Arc::new(step);
        STEPS
            .write()
            .unwrap_or_else(PoisonError::into_inner)
            .push(step.clone());
        COUNT.fetch_add(1, Ordering::Release);
        Self(step)
    }
}

impl Drop for Listed {
    fn drop(&mut self) {
        lock(&self.0.pending).is_held_back = false;
        let mut steps = STEPS.write().unwrap_or_else(PoisonError::into_inner);
        steps.retain(|step| !Arc::ptr_eq(step, &self.0));
        COUNT.fetch_sub(1, Ordering::Release);
    }
}

/// How many steps are open, this thread's included.
#[inline]
pub(super) fn count() -> usize {
    COUNT.load(Ordering::Acquire)
}

/// Whether a call on `stream` can go straight to the driver. This is all that eager code pays for.
#[inline]
pub(super) fn are_quiet(stream: Stream) -> bool {
    count() == 0 && process::is_caught_up() && !(stream.is_legacy() && process::has_had_turns())
}

fn others(own: Option<WatchId>, is_wanted: impl Fn(&OpenStep) -> bool) -> Vec<Arc<OpenStep>> {
    let steps = STEPS.read().unwrap_or_else(PoisonError::into_inner);
    steps
        .iter()
        .filter(|step| Some(step.watch) != own && is_wanted(step))
        .cloned()
        .collect()
}

/// The other steps that a call with these addresses would take a tensor of: an input, a new one, or
/// one that they have changed.
pub(super) fn touched_by(words: Words<'_>, own: Option<WatchId>) -> Vec<Arc<OpenStep>> {
    let reaches = |ranges: &[Range<u64>]| {
        let mut found = false;
        words(&mut |word| found |= ranges.iter().any(|range| range.contains(&word)));
        found
    };
    others(own, |step| {
        reaches(&step.inputs)
            || step.with_written(reaches)
            || (reaches(&step.chunks.read().unwrap_or_else(PoisonError::into_inner))
                && reaches(&TABLE.survivors(step.watch)))
    })
}

impl OpenStep {
    pub(super) fn note_chunk(&self, chunk: &Arc<Chunk>, piece: &mut Piece) {
        if piece.note_chunk(chunk) {
            let mut chunks = self.chunks.write().unwrap_or_else(PoisonError::into_inner);
            if !chunks.contains(&chunk.range) {
                chunks.push(chunk.range.clone());
            }
        }
    }

    /// A draw changes its generator as a write changes a tensor.
    pub(super) fn note_draw(&self, generator: usize) {
        let (handle, allocations) = (
            generator as u64..generator as u64 + 1,
            &mut lock(&self.written).allocations,
        );
        if !allocations.contains(&handle) {
            allocations.push(handle);
        }
    }

    pub(super) fn note_write(&self, address: u64) {
        lock(&self.written).addresses.push(address);
    }

    fn with_written(&self, look: impl FnOnce(&[Range<u64>]) -> bool) -> bool {
        let Written {
            addresses,
            allocations,
        } = &mut *lock(&self.written);
        addresses.retain(|address| !allocations.iter().any(|known| known.contains(address)));
        if !addresses.is_empty() {
            addresses.sort_unstable();
            allocations.extend(TABLE.older_allocations_at(addresses, self.watch));
            addresses.clear();
        }
        look(allocations)
    }

    /// Whether its waiting work may use some memory. `None` while its owner is busy in the runner.
    fn may_use(&self, range: &Range<u64>) -> Option<bool> {
        if let Some(used) = &*lock(&self.compiling) {
            return Some(!used.within(range).is_empty());
        }
        let pending = (self.pending.try_lock().ok()).filter(|pending| !pending.is_held_back)?;
        let mut is_used = !pending.is_complete();
        for op in &pending.piece.ops {
            op.visit_words(&mut |word| is_used |= range.contains(&word));
        }
        Some(is_used)
    }

    /// Runs the step's pending ops from this thread, since its owner may be waiting for this one.
    /// Returns false if only the owner can launch some, and it does not in time.
    pub(super) fn run_pending(&self) -> bool {
        self.is_shared.store(true, Ordering::Release);
        if !self.can_run {
            return false;
        }
        let started = Instant::now();
        loop {
            let mut pending = lock(&self.pending);
            if pending.is_complete() {
                let issued = self.issue(&mut pending.piece);
                return issued
                    .map_err(|error| pending.failure = Some(error))
                    .is_ok();
            }
            let patience = match pending.is_held_back {
                true => BUILD_PATIENCE,
                false => gate::PATIENCE,
            };
            drop(pending);
            if started.elapsed() >= patience {
                return false;
            }
            thread::sleep(POLL);
        }
    }

    fn issue(&self, piece: &mut Piece) -> Result<()> {
        let (gpu, ops) = (&self.gpu, std::mem::take(&mut piece.ops));
        let _entered = InContext::enter(gpu.context())?;
        if gpu.raw_stream().is_capturing() {
            return Err(Error::ForeignCapture);
        }
        gpu.in_turn(|| {
            let _workspace = gpu.blas.workspace.write(&gpu.stream)?;
            piece.settle(gpu)?;
            // SAFETY: the step's watch holds what the ops use, and releases it behind the last turn.
            unsafe { forward::issue(gpu, piece::work(&ops, None)) }
        })
    }
}

/// Tells other threads that this one's step, whose waiting ops are `ops`, is busy with `compile`.
pub(crate) fn while_compiling<R>(ops: &[Op], compile: impl FnOnce() -> R) -> R {
    struct Busy(Vec<Arc<OpenStep>>);

    impl Drop for Busy {
        fn drop(&mut self) {
            self.0.iter().for_each(|step| *lock(&step.compiling) = None);
        }
    }

    let busy = Busy(others(None, |step| step.owner == thread::current().id()));
    let is_plain = !ops.iter().any(|op| matches!(op, Op::Foreign(_)));
    for step in &busy.0 {
        *lock(&step.compiling) = is_plain.then(|| Addresses::of(ops));
    }
    compile()
}

/// Stops holding freed memory for the steps that have not used it.
///
/// One that is busy cannot say, and keeps it until its piece ends. If it holds much already this
/// thread waits for it, or threads that free in a loop could fill the device during one launch.
pub(super) fn excuse(pin: &Arc<Pin>, own: Option<WatchId>) {
    let (range, this_thread) = (pin.range(), thread::current().id());
    let steps = others(own, |_| true);
    // Two steps would wait for each other.
    let may_wait = own.is_none() && steps.iter().all(|step| step.owner != this_thread);
    let patience = Duration::from_nanos((range.end - range.start) * NANOS_PER_FREED_BYTE);
    let deadline = Instant::now() + patience.min(gate::PATIENCE);
    for step in steps {
        let is_worth_waiting = || {
            may_wait
                && Instant::now() + POLL <= deadline
                && TABLE.holds_beyond(step.watch, pin, FREELY_HELD)
        };
        let mut may_use = step.may_use(&range);
        while may_use.is_none() && is_worth_waiting() {
            thread::sleep(POLL);
            may_use = step.may_use(&range);
        }
        if may_use == Some(false) {
            TABLE.excuse(step.watch, pin);
        }
    }
}

/// Makes a call that no step records, on `stream` or on one that the driver allows in its place.
pub(super) fn call_beside(stream: Stream, call: impl FnOnce(Stream) -> u32) -> u32 {
    process::catch_up();
    if !stream.is_legacy() {
        return call(stream);
    }
    gate::before_new_captures(|is_capture_open| {
        match is_capture_open.then(process::current_gpu).flatten() {
            Some(gpu) => {
                // The default stream would have waited for the launches.
                crate::device::raw::warn(gpu.detour.0.wait(&gpu.last_turn));
                call(gpu.detour.0)
            }
            None => call(stream),
        }
    })
}
