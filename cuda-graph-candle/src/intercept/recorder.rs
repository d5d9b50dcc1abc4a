//! This thread's step, as the hooks see it: traced, going on eagerly, or lost.

use std::cell::Cell;
use std::marker::PhantomData;
use std::ops::Range;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex};

use cuda_graph::Fallback;

use super::neighbours::{Listed, OpenStep, Pending};
use super::piece::Piece;
use super::process::TABLE;
use super::stop::Stop;
use super::tracer::{Halt, Purpose, Tools, Tracer, zero_survivors};
use super::{forward, groups, random};
use crate::device::blas::Settings;
use crate::device::raw::{self, InContext, Stream};
use crate::memory::arena::Block;
use crate::memory::pins::{Freed, WatchId};
use crate::memory::pools::Pools;
use crate::memory::registry::{Home, Release, Watch};
use crate::sync::lock;
use crate::trace::{Collective, Convolution, Draw, Launch, Op, Product};
use crate::{Error, Result};

/// What a hook does with its call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Handled {
    /// Forward it.
    No,
    /// Return this status.
    With(u32),
    /// Fail it.
    Refused,
}

const RECORDED: Handled = Handled::With(forward::SUCCESS);

/// How the trace of a step has ended.
pub(crate) enum Ending {
    /// Nothing has run. The watch keeps what the piece uses. Threads that need its results wait until
    /// the step is taken off the list. That lets them free what it uses, so pin or launch it first.
    Held(Box<Piece>, Watch, Arc<Listed>),
    Ran(Ran),
    /// Some of the work will never run, and the tensors that the step has made are zeros.
    Lost {
        error: Error,
        has_run: bool,
    },
}

#[derive(Debug, Default)]
pub(crate) struct Ran {
    /// The first thing that made the device catch up in mid-step.
    pub(crate) pause: Option<Stop>,
    /// Why the rest of the step was eager.
    pub(crate) stop: Option<Stop>,
    /// Why a piece ran without a graph.
    pub(crate) fallback: Option<Fallback>,
}

struct State {
    /// `None` once the step has stopped or is lost.
    tracer: Option<Tracer>,
    ran: Ran,
    lost: Option<Error>,
    has_run: bool,
    groups: groups::Mark,
    step: Arc<Listed>,
}

thread_local! {
    static IS_ACTIVE: Cell<bool> = const { Cell::new(false) };
    /// Taken out while a hook works on it, so that calls which that work causes are forwarded.
    static STATE: Cell<Option<Box<State>>> = const { Cell::new(None) };
    static WATCH: Cell<Option<WatchId>> = const { Cell::new(None) };
}

/// Whether this thread is inside a step that a runner has set out to trace.
#[inline]
pub(crate) fn is_active() -> bool {
    IS_ACTIVE.get()
}

/// Whether that step has neither stopped nor been lost.
pub(crate) fn is_tracing() -> bool {
    with(|state| state.tracer.is_some()).unwrap_or(false)
}

pub(super) fn watch() -> Option<WatchId> {
    WATCH.get()
}

#[inline]
fn with<R>(work: impl FnOnce(&mut State) -> R) -> Option<R> {
    let mut state = is_active().then(|| STATE.take())??;
    let result = work(&mut state);
    STATE.set(Some(state));
    Some(result)
}

/// What a hook can reach of an open step.
struct Open<'a> {
    tracer: &'a mut Tracer,
    step: &'a OpenStep,
    pending: &'a mut Pending,
    /// The hooked call is for the step's context.
    is_in_context: bool,
}

impl State {
    /// Works on the step if it is still traced, and deals with a halt. Then the result is `None`.
    fn trace<R>(&mut self, work: impl FnOnce(&mut Open<'_>) -> Result<R, Halt>) -> Option<R> {
        let (tracer, step) = (self.tracer.as_mut()?, &*self.step.0);
        let context = step.gpu.context();
        let is_in_context = raw::current_context() == raw::id_of(context);
        // The hooked call may be for another context, which must be current again afterwards.
        let _entered = (!is_in_context).then(|| InContext::enter(context));
        let pending = &mut *lock(&step.pending);
        let halt = match work(&mut Open {
            tracer,
            step,
            pending,
            is_in_context,
        }) {
            Ok(result) => return Some(result),
            Err(halt) => halt,
        };
        let outcome = match halt {
            Halt::Stop(stop) if !tracer.runs_now() => Err(Error::NotRecordable {
                reason: stop.reason(),
            }),
            Halt::Stop(stop) => {
                pending.piece.stop = Some(stop);
                tracer.launch(pending).map(|()| stop)
            }
            Halt::Lost(error) => Err(error),
        };
        self.has_run = tracer.launched > 0 || step.is_shared.load(Ordering::Acquire);
        self.ran.fallback = tracer.fallback.take();
        (pending.net, tracer.net) = (None, None);
        pending.piece = Piece::new(&tracer.pools);
        match outcome {
            Ok(stop) => self.ran.stop = Some(stop),
            Err(error) => {
                // Work that passes no hook still runs, and must not meet stale indices.
                zero_survivors(&step.gpu, step.watch);
                self.lost = Some(error);
            }
        }
        self.tracer = None;
        None
    }

    /// What becomes of a call that has not been recorded.
    fn unrecorded(&self) -> Handled {
        match self.lost {
            Some(_) => Handled::Refused,
            None => Handled::No,
        }
    }

    fn stop(&mut self, stop: Stop) -> Handled {
        self.trace(|_| Err::<(), _>(Halt::Stop(stop)));
        self.unrecorded()
    }

    /// Hands a call for the step's own stream to `work`, behind what the net has caught. Work on a
    /// fork of that stream goes into the net, and any other stops the step.
    fn record(
        &mut self,
        stream: Stream,
        work: impl FnOnce(&mut Open<'_>) -> Result<Handled, Halt>,
    ) -> Handled {
        let handled = self.trace(|open| {
            if open.tracer.net.is_none() {
                return Err(Halt::Stop(Stop::DriverRefused));
            }
            open.tracer.poll(open.pending)?;
            let is_fork = || (open.tracer.net.as_ref()).is_some_and(|net| net.covers(stream));
            match open.is_in_context {
                true if stream == open.step.gpu.raw_stream() => work(open),
                true if is_fork() => Ok(open
                    .tracer
                    .capture_the_rest(open.pending)
                    .map(|()| Handled::No)?),
                _ => Err(Halt::Stop(Stop::OtherStream)),
            }
        });
        // The net may have failed to open again behind a piece.
        if self
            .tracer
            .as_ref()
            .is_some_and(|tracer| tracer.net.is_none())
        {
            self.stop(Stop::DriverRefused);
        }
        handled.unwrap_or_else(|| self.unrecorded())
    }
}

impl Open<'_> {
    fn push(&mut self, op: Op) -> Result<Handled, Halt> {
        self.tracer
            .push(op, self.step, self.pending)
            .map(|()| RECORDED)
    }
}

#[inline]
fn record(stream: Stream, work: impl FnOnce(&mut Open<'_>) -> Result<Handled, Halt>) -> Handled {
    with(|state| state.record(stream, work)).unwrap_or(Handled::No)
}

#[inline]
pub(super) fn allocate(bytes: usize, stream: Stream, give: impl FnOnce(u64)) -> Handled {
    // It needs no poll: a block that is allocated too early in the trace does no harm.
    let allocate = |open: &mut Open<'_>| {
        if !open.is_in_context || stream != open.step.gpu.raw_stream() {
            return Err(Halt::Stop(Stop::OtherStream));
        }
        open.tracer
            .allocate(bytes, open.step, open.pending)
            .map(give)
    };
    with(|state| {
        state
            .trace(allocate)
            .map_or_else(|| state.unrecorded(), |()| RECORDED)
    })
    .unwrap_or(Handled::No)
}

/// Takes memory out of the table, if this thread's step is being traced.
pub(super) fn free(address: u64) -> Option<Freed<Arc<Block>, Home, Release>> {
    with(|state| {
        state.trace(|open| {
            // Only a comparison and the optimiser care whether a free comes before or after what the
            // net has caught.
            if open.tracer.purpose != Purpose::Pieces || open.tracer.tools.optimizes {
                open.tracer.poll(open.pending)?;
            }
            Ok(open.tracer.free(address, open.step, open.pending))
        })
    })?
}

/// For a copy or a fill.
pub(super) fn transfer(op: Op, stream: Stream) -> Handled {
    match op {
        Op::Copy { bytes: 0, .. } | Op::Fill { bytes: 0, .. } => record(stream, |_| Ok(RECORDED)),
        _ => record(stream, |open| open.push(op)),
    }
}

pub(super) fn upload(to: u64, bytes: &[u8], stream: Stream) -> Handled {
    record(stream, |open| match bytes {
        [] => Ok(RECORDED),
        _ => open
            .tracer
            .upload(to, bytes, open.step, open.pending)
            .map(|()| RECORDED),
    })
}

/// # Safety
///
/// The launch must be one that the driver could be given.
pub(crate) unsafe fn launch(launch: &Launch, stream: Stream) -> Handled {
    record(stream, |open| {
        // SAFETY: by the caller's contract.
        unsafe { open.tracer.kernel(launch) }.map_or(Ok(Handled::No), |op| open.push(op))
    })
}

/// A product that `describe` cannot put as data, or whose handle is set up in another way than the
/// device's, goes into the net as it is.
pub(super) fn multiply(settings: &Settings, describe: impl FnOnce() -> Option<Product>) -> Handled {
    record(settings.stream, |open| {
        match open
            .step
            .gpu
            .blas
            .can_stand_in_for(settings)
            .then(describe)
            .flatten()
        {
            Some(product) => open
                .tracer
                .multiply(product, open.step, open.pending)
                .map(Handled::With),
            None => Ok(Handled::No),
        }
    })
}

/// `call` has cuDNN launch it.
pub(super) fn convolve(
    convolution: Convolution,
    stream: Stream,
    call: impl FnOnce() -> u32,
) -> Handled {
    record(stream, |open| {
        (open
            .tracer
            .convolve(convolution, call, open.step, open.pending))
        .map(Handled::With)
    })
}

/// Whether `address` is in an input of a step that is being traced for a replay.
pub(super) fn is_replayed_input(address: u64) -> bool {
    let is_input = |state: &mut State| {
        let purpose = state.tracer.as_ref().map(|tracer| tracer.purpose);
        matches!(purpose, Some(Purpose::Replay | Purpose::Probe))
            && (state.step.0.inputs.iter()).any(|input| input.contains(&address))
    };
    with(is_input).unwrap_or(false)
}

pub(super) fn draw(draw: Draw) -> Handled {
    let Some(stream) = is_active()
        .then(|| random::stream_of(draw.generator))
        .flatten()
    else {
        return stop(Stop::OtherStream);
    };
    record(stream, |open| match open.tracer.purpose {
        Purpose::Segment => Err(Halt::Stop(Stop::Random)),
        _ if draw.count == 0 => Ok(RECORDED),
        _ => open.push(Op::Draw(draw)),
    })
}

/// Returns whether the calls have been recorded.
pub(super) fn communicate(calls: &[Collective]) -> bool {
    let record = |open: &mut Open<'_>| {
        Ok(open.is_in_context && open.tracer.communicate(calls, open.step, open.pending)?)
    };
    with(|state| state.trace(record)).flatten() == Some(true)
}

/// Notes work that is launched in a pause, so that the step is not called a second time.
pub(super) fn count_direct_work() {
    with(|state| state.tracer.as_mut().map(|tracer| tracer.launched += 1));
}

/// Adds an op that is no work.
pub(crate) fn note(op: Op) {
    with(|state| {
        state.trace(|open| {
            Ok(open
                .tracer
                .poll(open.pending)
                .map(|()| open.pending.piece.ops.push(op))?)
        })
    });
}

/// Whether the recording of `event` goes into the net, as the start or the end of a fork. It does in
/// a step that is held back, and so the step can be replayed with its fork.
pub(super) fn captures_event(event: usize, stream: Stream) -> bool {
    let capture = |open: &mut Open<'_>| {
        let is_covered = (open.tracer.net.as_ref()).is_some_and(|net| net.covers(stream));
        let is_forking =
            open.tracer.purpose != Purpose::Pieces || open.pending.piece.captured_from.is_some();
        open.tracer.events.retain(|&other| other != event);
        if !(open.is_in_context && is_covered && is_forking) {
            return Ok(false);
        }
        open.tracer.poll(open.pending)?;
        open.tracer.capture_the_rest(open.pending)?;
        open.tracer.events.push(event);
        Ok(true)
    };
    with(|state| state.trace(capture))
        .flatten()
        .unwrap_or(false)
}

pub(super) fn has_captured_event(event: usize) -> bool {
    with(|state| (state.tracer.as_ref()).is_some_and(|tracer| tracer.events.contains(&event)))
        .unwrap_or(false)
}

/// Whether `stream` is captured only as the net, whose work will run as if it were not.
pub(super) fn is_net(stream: Stream) -> bool {
    let is_net = |tracer: &Tracer| {
        tracer.purpose != Purpose::Segment
            && (tracer.net.as_ref()).is_some_and(|net| net.covers(stream))
    };
    with(|state| state.tracer.as_ref().is_some_and(is_net)).unwrap_or(false)
}

/// Comes before the step itself ends a capture, which may be the net.
pub(super) fn forget_net(stream: Stream) {
    with(|state| {
        state.trace(|open| {
            if (open.tracer.net.as_ref())
                .is_some_and(|net| net.covers(stream) || net.progress().is_err())
            {
                open.pending.net = None;
            }
            Ok(())
        })
    });
}

/// Launches what has been traced, and leaves the rest of the step eager.
#[inline]
pub(crate) fn stop(stop: Stop) -> Handled {
    with(|state| state.stop(stop)).unwrap_or(Handled::No)
}

/// Launches what has been traced, makes a call that needs the device to have caught up, and goes on
/// tracing. If the step is lost, the call is not made, and is given back.
#[inline]
pub(crate) fn paused<R, F: FnOnce() -> R>(reason: Stop, call: F) -> Result<R, F> {
    if with(|state| pause(state, reason)) == Some(Handled::Refused) {
        return Err(call);
    }
    let result = call();
    with(resume);
    Ok(result)
}

/// The same for a call that a capture forbids, but that does not need the step's work to have run.
pub(super) fn outside_net<R, F: FnOnce() -> R>(reason: Stop, call: F) -> Result<R, F> {
    let lift = |open: &mut Open<'_>| Ok(open.tracer.lift_net(open.pending)?);
    if with(|state| state.trace(lift)).flatten() != Some(true) {
        return paused(reason, call);
    }
    let result = call();
    with(resume);
    Ok(result)
}

#[inline(never)]
fn pause(state: &mut State, reason: Stop) -> Handled {
    state.trace(|open| {
        // A buffer that is still open would be missing from the next piece.
        let has_buffers = (open.tracer.net.as_ref()).is_some_and(|net| net.has_buffers());
        if !open.tracer.runs_now() || has_buffers {
            return Err(Halt::Stop(reason));
        }
        open.tracer.purpose = Purpose::Pieces;
        Ok(open.tracer.launch(open.pending)?)
    });
    state.ran.pause.get_or_insert(reason);
    state.unrecorded()
}

#[inline(never)]
fn resume(state: &mut State) {
    state.trace(|open| match open.tracer.net {
        Some(_) => Ok(()),
        None => open.tracer.open_net(open.pending, true),
    });
}

/// Turns the hooks on for this thread. If it is dropped by a panic, the step has failed.
pub(crate) struct Recorder {
    pub(crate) id: WatchId,
    same_thread: PhantomData<*const ()>,
}

impl Recorder {
    /// The thread must not be recording already. If the driver refuses to record, the step is eager,
    /// or fails if it was not to run now.
    pub(crate) fn begin(
        tools: &Tools,
        pools: &Pools,
        purpose: Purpose,
        inputs: Vec<Range<u64>>,
    ) -> Result<Self> {
        // A thread that is exiting has lost its state.
        (STATE.try_with(|_| ())).map_err(|_| Error::Unsupported("the thread is exiting"))?;
        let watch = Watch::new(&TABLE, &tools.gpu);
        let id = watch.id;
        let pending = Pending {
            piece: Piece::new(pools),
            net: None,
            is_held_back: false,
            failure: None,
        };
        let step = OpenStep {
            gpu: tools.gpu.clone(),
            watch: id,
            inputs,
            chunks: Default::default(),
            written: Default::default(),
            is_shared: false.into(),
            can_run: matches!(purpose, Purpose::Pieces | Purpose::Replay),
            pending: Mutex::new(pending),
            owner: std::thread::current().id(),
            compiling: Mutex::default(),
        };
        STATE.set(Some(Box::new(State {
            tracer: Some(Tracer::new(tools, pools, purpose, watch, || {
                _ = stop(Stop::OtherStream)
            })),
            ran: Ran::default(),
            lost: None,
            has_run: false,
            groups: groups::Mark::now(),
            step: Arc::new(Listed::new(step)),
        })));
        IS_ACTIVE.set(true);
        WATCH.set(Some(id));
        with(resume);
        Ok(Self {
            id,
            same_thread: PhantomData,
        })
    }

    pub(crate) fn finish(self, has_failed: bool) -> Ending {
        with(|state| state.finish(has_failed)).unwrap_or(Ending::Ran(Ran::default()))
    }
}

impl State {
    fn finish(&mut self, has_failed: bool) -> Ending {
        let mut is_shared = false;
        let piece = self.trace(|open| {
            // It is read under the lock, so that no other thread takes ops from a trace that is kept.
            is_shared = open.step.is_shared.load(Ordering::Acquire);
            match open.tracer.purpose {
                Purpose::Pieces | Purpose::Replay if has_failed => {
                    Err(Halt::Stop(Stop::StepFailed))
                }
                Purpose::Probe | Purpose::Segment if is_shared => Err(Halt::Stop(Stop::Shared)),
                purpose if is_shared || purpose == Purpose::Pieces => {
                    Ok(open.tracer.launch(open.pending).map(|()| None)?)
                }
                _ if groups::holds_any() => Err(Halt::Stop(Stop::Collective)),
                _ => {
                    open.pending.is_held_back = true;
                    Ok(Some(open.tracer.end_piece(open.pending)?))
                }
            }
        });
        self.ran.pause = self.ran.pause.or(is_shared.then_some(Stop::Shared));
        match (self.lost.take(), piece.flatten(), self.tracer.take()) {
            (Some(error), ..) => {
                self.groups.restore();
                Ending::Lost {
                    error,
                    has_run: self.has_run,
                }
            }
            (None, Some(piece), Some(tracer)) => {
                Ending::Held(Box::new(piece), tracer.watch, self.step.clone())
            }
            (None, _, tracer) => {
                if let Some(tracer) = tracer {
                    self.ran.stop = (tracer.launched == 0).then_some(Stop::NoWork);
                    self.ran.fallback = tracer.fallback;
                }
                Ending::Ran(std::mem::take(&mut self.ran))
            }
        }
    }
}

impl Drop for Recorder {
    fn drop(&mut self) {
        // The step may have put tensors in its caches that are not computed yet.
        if stop(Stop::StepFailed) == Handled::Refused {
            tracing::warn!("a step panicked, and what it had recorded is lost");
        }
        IS_ACTIVE.set(false);
        WATCH.set(None);
        drop(STATE.take());
    }
}
