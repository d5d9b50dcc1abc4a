//! The runners' work on a CUDA device.
//!
//! `hooks` hands candle's calls to the `recorder`, which serves them from an `arena` and
//! `constants` while the `registry` holds frees back. The resulting `recording` is run by `replay`,
//! `step` or `segment`.
#![allow(unsafe_code)]

#[cfg(not(target_os = "linux"))]
compile_error!("the `cuda` feature of cuda-graph-candle needs Linux, for its hooks");

#[macro_use]
pub mod hooks;

mod arena;
mod blas;
mod constants;
mod gpu;
mod random;
mod raw;
mod recorder;
mod recording;
mod registry;
mod replay;
mod request;
mod segment;
mod spread;
mod step;
mod sync_gate;
mod transfer;

use std::collections::VecDeque;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use candle_core::{Device, Tensor};

use self::arena::{Arena, Supply};
use self::gpu::Gpu;
use self::raw::{Event, InContext, Stream};
use self::registry::TABLE;
use crate::pins::WatchId;
use crate::{Error, MemoryUse, Result, Target};

pub(crate) use self::replay::Replay;
pub(crate) use self::step::Download;

/// No user code runs under this crate's locks, so a poisoned one is still consistent.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

pub(crate) fn keep(tensor: &Tensor) {
    transfer::address_of(tensor)
        .into_iter()
        .for_each(recorder::keep);
}

/// For a launch that passes no hook: whether it may go ahead. Its context must be current.
pub(crate) fn admits(stream: &cuda_graph::cudarc::driver::CudaStream) -> bool {
    recorder::submit(Stream::of(stream)) != recorder::Handled::Refused
}

/// The memory and the device of one [`Graphed`](crate::Graphed), [`Stepper`](crate::Stepper) or
/// [`Segments`](crate::Segments).
pub(crate) struct Runner {
    supply: Arc<Supply>,
    scratch: Arc<Arena>,
    constants: Arc<Arena>,
    /// Advances when a tensor is left in `scratch`, which graphs from before would overwrite.
    epoch: u64,
    /// The ends of the latest steps.
    in_flight: VecDeque<Event>,
    /// The latest capture ran out of memory, so older graphs should make room.
    is_short_of_memory: bool,
    is_exclusive: bool,
    gpu: Arc<Gpu>,
}

impl Runner {
    /// `None` if the device is not a CUDA one.
    pub(crate) fn new(target: &Target) -> Result<Option<Self>> {
        let Device::Cuda(device) = &target.device else {
            return Ok(None);
        };
        // A runner that is made inside another's step has to set itself up for real.
        recorder::stop(recorder::Stop::Wait);
        check_stream(&device.cuda_stream(), target.is_exclusive)?;
        let gpu = Gpu::of(device)?;
        let supply = Supply::new(gpu.context(), &gpu.last_turn);
        Ok(Some(Self {
            scratch: Arena::new(&supply),
            constants: Arena::new(&supply),
            supply,
            epoch: 0,
            in_flight: VecDeque::new(),
            is_short_of_memory: false,
            is_exclusive: target.is_exclusive,
            gpu,
        }))
    }

    /// Starts a call, outside any step.
    fn enter(&self) -> Result<()> {
        check_stream(&self.gpu.stream, self.is_exclusive)
    }

    /// Runs a step without a graph, but in order with the launches before and after it.
    fn eagerly<R>(&self, step: impl FnOnce() -> Result<R>) -> Result<R> {
        self.gpu.in_turn(|| Ok(()))?;
        let result = step();
        self.gpu
            .context()
            .bind_to_thread()
            .map_err(cuda_graph::Error::from)?;
        self.gpu.in_turn(|| result)
    }

    /// The error for a step whose host code has run, but whose work never will.
    fn spoilt(&self, capture: WatchId, cause: Error) -> Error {
        if cause.is_device_fault() {
            return cause;
        }
        zero_survivors(&self.gpu, &[&self.scratch, &self.constants], capture);
        Error::StateSpoilt {
            cause: cause.to_string(),
        }
    }

    pub(crate) fn set_budget(&self, bytes: usize) {
        self.supply.limit.store(bytes, Ordering::Relaxed);
    }

    pub(crate) fn memory(&self) -> MemoryUse {
        self.scratch.memory()
    }

    /// Waits for the device's latest turn, where that would not spoil a capture.
    pub(crate) fn wait_until_idle(&self) {
        let is_capturing = InContext::enter(self.gpu.context())
            .map(|_entered| self.gpu.raw_stream().is_capturing());
        if !recorder::is_active() && matches!(is_capturing, Ok(false)) {
            raw::warn(self.gpu.last_turn.synchronize());
        }
    }

    /// Gives back the memory that no graph or tensor holds.
    pub(crate) fn trim(&self) {
        cuda_graph::reclaim();
        self.scratch.trim();
        self.constants.trim();
        cuda_graph::reclaim();
    }

    /// Starts a new arena if this one has grown in pieces too small for the steps that came later.
    /// The old one goes with the graphs and tensors that are in it.
    fn renew_arena(&mut self) -> bool {
        let Some(successor) = self.scratch.successor() else {
            return false;
        };
        (self.scratch, self.epoch) = (successor, self.epoch + 1);
        true
    }
}

impl Drop for Runner {
    fn drop(&mut self) {
        self.wait_until_idle();
        self.trim();
    }
}

fn check_stream(stream: &cuda_graph::cudarc::driver::CudaStream, is_exclusive: bool) -> Result<()> {
    let context = stream.context();
    context.bind_to_thread().map_err(cuda_graph::Error::from)?;
    let is_private = Stream::of(stream) == Stream::PER_THREAD && !context.is_in_multi_stream_mode();
    if !is_private && !is_exclusive {
        return Err(Error::SharedStream);
    }
    if Stream::of(stream).is_capturing() {
        return Err(Error::ForeignCapture);
    }
    Ok(())
}

/// Gives a defined value to the tensors that a capture made and that nothing has computed.
fn zero_survivors(gpu: &Gpu, arenas: &[&Arena], capture: WatchId) {
    let stream = gpu.raw_stream();
    let zeroed = gpu.in_turn(|| {
        arenas.iter().try_for_each(|arena| arena.settle(stream))?;
        for block in TABLE.survivors(capture) {
            // SAFETY: the block is allocated, and its chunk outlives this turn.
            unsafe { stream.zero(block.start, (block.end - block.start) as usize) }?;
        }
        Ok(())
    });
    if let Err(error) = zeroed {
        tracing::warn!(%error, "tensors that were never computed could not be zeroed");
    }
}
