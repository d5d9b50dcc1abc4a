//! This thread's capture of a step, as the hooks see it.

use std::cell::Cell;
use std::ffi::c_void;
use std::marker::PhantomData;
use std::sync::Arc;

use cuda_graph::{Capture, CaptureError};

use super::arena::{Arena, Shortage};
use super::blas::Settings;
use super::constants::{Constants, SLOT_BYTES};
use super::gpu::Gpu;
use super::random::{self, Draw, Draws};
use super::raw::{self, Event, InContext, Stream};
use super::recording::{Gathered, Recording};
use super::registry::{TABLE, Watch};
use super::sync_gate::Capturing;
use crate::pins::{Thing, WatchId};
use crate::{Error, Result};

/// Why a step cannot be recorded any further.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Stop {
    Read,
    Wait,
    OtherStream,
    Random,
    OverBudget,
    OutOfMemory,
    DriverRefused,
    StepFailed,
    NoWork,
}

impl Stop {
    pub(super) fn reason(self) -> &'static str {
        match self {
            Self::Read => "the step reads a tensor to the host",
            Self::Wait => "the step waits for the device",
            Self::OtherStream => "the step works on another device or stream",
            Self::Random => "the step seeds a generator or, in a segment, draws random numbers",
            Self::OverBudget => "the step needs more than the memory budget",
            Self::OutOfMemory => "the device has no memory for the step's temporaries",
            Self::DriverRefused => "the driver refused to record the step",
            Self::StepFailed => "the step failed",
            Self::NoWork => "the step does no work on the device",
        }
    }
}

impl From<Shortage> for Stop {
    fn from(shortage: Shortage) -> Self {
        match shortage {
            Shortage::OverBudget => Self::OverBudget,
            Shortage::OutOfMemory => Self::OutOfMemory,
        }
    }
}

impl From<cuda_graph::Error> for Stop {
    fn from(error: cuda_graph::Error) -> Self {
        tracing::debug!(%error, "the driver refused to record");
        Self::DriverRefused
    }
}

/// What a step is recorded for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Purpose {
    /// To run now, and again.
    Replay,
    /// To run now.
    OneLaunch,
    /// To run later, so that stopping is an error rather than a launch.
    Segment,
}

/// What a hook does with its call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Handled {
    /// Forward it.
    No,
    Yes,
    /// Fail it.
    Refused,
}

/// How the capture of a step has ended.
pub(super) enum Ending {
    /// Nothing has run.
    Recorded(Box<Recording>),
    /// What was recorded has been launched, and the rest of the step was eager.
    Eager(Stop),
    /// Nothing has run, and nothing will.
    Lost(Error),
}

enum Phase {
    /// Allocations come from the arena already, while work still runs.
    Preparing(Box<Gathered>),
    Capturing(Box<Gathered>, Capture, Capturing),
    Ended(Ending),
}

struct State {
    phase: Phase,
    purpose: Purpose,
    began: Arc<Event>,
    capture_id: Option<u64>,
}

thread_local! {
    static IS_ACTIVE: Cell<bool> = const { Cell::new(false) };
    /// Taken out while a hook works on it, so that calls which that work causes are forwarded.
    static STATE: Cell<Option<Box<State>>> = const { Cell::new(None) };
}

/// Whether this thread is inside a step that a runner has set out to capture.
#[inline]
pub(super) fn is_active() -> bool {
    IS_ACTIVE.get()
}

#[inline]
fn with<R>(work: impl FnOnce(&mut State) -> R) -> Option<R> {
    is_active().then(|| with_state(work))?
}

#[inline(never)]
fn with_state<R>(work: impl FnOnce(&mut State) -> R) -> Option<R> {
    let mut state = STATE.take()?;
    let result = work(&mut state);
    STATE.set(Some(state));
    Some(result)
}

impl State {
    /// Whether the step is meant to run now, so that stopping launches it.
    fn runs_now(&self) -> bool {
        self.purpose != Purpose::Segment
    }

    fn gathered(&mut self) -> Option<&mut Gathered> {
        match &mut self.phase {
            Phase::Preparing(gathered) | Phase::Capturing(gathered, ..) => Some(gathered),
            Phase::Ended(_) => None,
        }
    }

    /// Ends the capture, if it has not ended, and takes the result out.
    fn end(&mut self) -> Ending {
        match std::mem::replace(&mut self.phase, Phase::Ended(Ending::Eager(Stop::NoWork))) {
            Phase::Ended(ending) => ending,
            Phase::Preparing(_) => Ending::Eager(Stop::NoWork),
            Phase::Capturing(gathered, capture, capturing) => {
                let ended = capture.end();
                drop(capturing);
                match ended {
                    Ok(segment) => Ending::Recorded(Box::new(Recording {
                        segment,
                        gathered: *gathered,
                    })),
                    Err(cuda_graph::Error::Capture(CaptureError::Empty)) => {
                        Ending::Eager(Stop::NoWork)
                    }
                    Err(error) => Ending::Lost(error.into()),
                }
            }
        }
    }

    fn stop(&mut self, stop: Stop) -> Handled {
        if let Some(gathered) = self.gathered() {
            // The hooked call may be for another context, which must be current again afterwards.
            let _entered = InContext::enter(gathered.gpu.context());
            let ending = match self.end() {
                _ if !self.runs_now() => Ending::Lost(Error::NotRecordable {
                    reason: stop.reason(),
                }),
                Ending::Recorded(recording) => recording
                    .launch_once()
                    .map_or_else(Ending::Lost, |()| Ending::Eager(stop)),
                Ending::Eager(_) => Ending::Eager(stop),
                lost => lost,
            };
            self.phase = Phase::Ended(ending);
        }
        if matches!(self.phase, Phase::Ended(Ending::Lost(_))) {
            Handled::Refused
        } else {
            Handled::No
        }
    }

    /// Whether work on `stream` would miss the open capture. The step can reach the stream, so it
    /// may even have ended the capture itself.
    fn is_astray(&self, stream: Stream) -> bool {
        matches!(self.phase, Phase::Capturing(..))
            && stream
                .capture_id()
                .is_none_or(|id| Some(id) != self.capture_id)
    }

    /// Records something for `stream` if that is the one being captured, and stops otherwise.
    fn record(
        &mut self,
        stream: Option<Stream>,
        record: impl FnOnce(&mut Gathered) -> Result<(), Stop>,
    ) -> Handled {
        let is_astray = stream.is_some_and(|stream| self.is_astray(stream));
        let is_ours = |gathered: &&mut Gathered| {
            !is_astray
                && stream == Some(gathered.gpu.raw_stream())
                && raw::current_context() == raw::id_of(gathered.gpu.context())
        };
        match self
            .gathered()
            .filter(is_ours)
            .map_or(Err(Stop::OtherStream), record)
        {
            Ok(()) => Handled::Yes,
            Err(stop) => self.stop(stop),
        }
    }
}

#[inline]
pub(super) fn allocate(bytes: usize, stream: Stream, give: impl FnOnce(u64)) -> Handled {
    let allocate = |state: &mut State| {
        let wants_slot = bytes <= SLOT_BYTES && matches!(state.phase, Phase::Capturing(..));
        state.record(Some(stream), |gathered| {
            let (range, block) = if wants_slot {
                gathered.constants.slot()?
            } else {
                let block = gathered.scratch.allocate(bytes)?;
                if !gathered
                    .chunks
                    .iter()
                    .any(|chunk| Arc::ptr_eq(chunk, &block.chunk))
                {
                    gathered.chunks.push(block.chunk.clone());
                }
                (block.range.clone(), Arc::new(block))
            };
            let (size, context) = (range.end - range.start, raw::id_of(gathered.gpu.context()));
            TABLE.insert(
                Thing::Memory(range.start),
                size,
                context,
                Some((gathered.watch.0, block)),
            );
            give(range.start);
            gathered.allocations.push(range);
            Ok(())
        })
    };
    with(allocate).unwrap_or(Handled::No)
}

#[inline]
pub(super) fn upload(destination: u64, stream: Stream, read: impl FnOnce() -> Vec<u8>) -> Handled {
    let upload = |gathered: &mut Gathered| match read() {
        bytes if bytes.is_empty() => Ok(()),
        bytes => gathered.constants.upload(destination, bytes),
    };
    with(|state| state.record(Some(stream), upload)).unwrap_or(Handled::No)
}

pub(super) fn draw(destination: u64, describe: impl FnOnce() -> Draw) -> Handled {
    let record = |state: &mut State| {
        let draw = describe();
        if !state.runs_now() {
            return state.stop(Stop::Random);
        }
        state.record(random::stream_of(draw.generator), |gathered| {
            if draw.bytes > 0 {
                let staged = gathered.constants.stage(destination, draw.bytes)?;
                gathered.draws.0.push((draw, staged));
            }
            Ok(())
        })
    };
    with(record).unwrap_or(Handled::No)
}

/// Lets work through if it will be recorded, or else once the device has caught up with the step.
#[inline]
pub(super) fn submit(stream: Stream) -> Handled {
    let submit = |state: &mut State| match state.phase {
        Phase::Preparing(_) | Phase::Capturing(..) if !state.is_astray(stream) => Handled::No,
        _ => state.stop(Stop::OtherStream),
    };
    with(submit).unwrap_or(Handled::No)
}

/// Whether work is being recorded for many launches, which repay some effort on the host.
#[inline]
pub(super) fn is_for_replays() -> bool {
    let is_for_replays = |state: &mut State| {
        matches!(state.phase, Phase::Capturing(..)) && state.purpose != Purpose::OneLaunch
    };
    with(is_for_replays).unwrap_or(false)
}

/// The cuBLAS handle to record a product on, in place of one with these settings.
pub(super) fn blas_for(settings: &Settings) -> Option<*mut c_void> {
    with(|state| match &state.phase {
        Phase::Capturing(gathered, ..) => gathered.gpu.blas.standing_in_for(settings),
        _ => None,
    })?
}

/// Makes the device catch up with the step, so that the hooked call can be forwarded.
#[inline]
pub(super) fn stop(stop: Stop) -> Handled {
    with(|state| state.stop(stop)).unwrap_or(Handled::No)
}

#[inline]
pub(super) fn watch() -> Option<WatchId> {
    with(|state| state.gathered().map(|gathered| gathered.watch.0))?
}

/// An event after the work that ran before this thread's capture.
pub(super) fn began() -> Option<Arc<Event>> {
    with(|state| state.began.clone())
}

pub(super) fn keep(address: u64) {
    with(|state| state.gathered().map(|gathered| gathered.kept.push(address)));
}

/// Turns the hooks on for this thread. If it is dropped by a panic, the step has failed.
pub(super) struct Recorder {
    pub(super) id: WatchId,
    gpu: Arc<Gpu>,
    arenas: [Arc<Arena>; 2],
    same_thread: PhantomData<*const ()>,
}

impl Recorder {
    /// The thread must not be recording already.
    pub(super) fn prepare(
        gpu: &Arc<Gpu>,
        scratch: &Arc<Arena>,
        constants: &Arc<Arena>,
        purpose: Purpose,
    ) -> Result<Self> {
        // A thread that is exiting has lost its state.
        STATE
            .try_with(|_| ())
            .map_err(|_| Error::Unsupported("the thread is exiting"))?;
        // The step may start with a read, and the runner may have come from another thread.
        gpu.in_turn(|| Ok(()))?;
        let began = Arc::new(Event::after(gpu.raw_stream(), gpu.context())?);
        let gathered = Box::new(Gathered {
            gpu: gpu.clone(),
            scratch: scratch.clone(),
            watch: Watch::new(gpu.context()),
            constants: Constants::new(constants, gpu.raw_stream(), purpose != Purpose::OneLaunch),
            draws: Draws::default(),
            chunks: Vec::new(),
            allocations: Vec::new(),
            kept: Vec::new(),
        });
        let id = gathered.watch.0;
        STATE.set(Some(Box::new(State {
            phase: Phase::Preparing(gathered),
            purpose,
            began,
            capture_id: None,
        })));
        IS_ACTIVE.set(true);
        Ok(Self {
            id,
            gpu: gpu.clone(),
            arenas: [scratch.clone(), constants.clone()],
            same_thread: PhantomData,
        })
    }

    /// Starts recording. If that fails, the step is eager, or fails if it was not to run now.
    pub(super) fn begin(&self) {
        with(|state| {
            let Phase::Preparing(gathered) = &state.phase else {
                return;
            };
            let capturing = Capturing::enter();
            // SAFETY: the hooks keep all that the step uses, as their module explains. The stream
            // is this thread's alone: `Gpu` has checked that, or the user has promised it.
            let begun = unsafe { Capture::begin(&gathered.gpu.stream) };
            match begun.and_then(|capture| {
                self.gpu
                    .blas
                    .workspace
                    .write(&self.gpu.stream)
                    .map(|_| capture)
            }) {
                Ok(capture) => {
                    state.capture_id = self.gpu.raw_stream().capture_id();
                    let placeholder = Phase::Ended(Ending::Eager(Stop::NoWork));
                    if let Phase::Preparing(gathered) =
                        std::mem::replace(&mut state.phase, placeholder)
                    {
                        state.phase = Phase::Capturing(gathered, capture, capturing);
                    }
                }
                Err(error) => _ = state.stop(error.into()),
            }
        });
    }

    pub(super) fn finish(self, has_failed: bool) -> Ending {
        if has_failed {
            with(|state| state.runs_now().then(|| state.stop(Stop::StepFailed)));
        }
        with(State::end).unwrap_or(Ending::Eager(Stop::NoWork))
    }
}

impl Drop for Recorder {
    fn drop(&mut self) {
        // The step may have put tensors in its caches that are not computed yet.
        if stop(Stop::StepFailed) == Handled::Refused {
            tracing::warn!("a step panicked, and what it had recorded is lost");
            super::zero_survivors(&self.gpu, &[&self.arenas[0], &self.arenas[1]], self.id);
        }
        IS_ACTIVE.set(false);
        drop(STATE.take());
    }
}
