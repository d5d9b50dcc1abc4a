//! The runners' work on a CUDA device.
//!
//! A `step` is traced and launched in `pieces`. A `call` of a `Graphed` starts as a `capture`, which
//! holds a whole trace back, to compare it with the `evidence` so far and to build the graph that a
//! `replay` launches. A `segment` goes into someone else's graph.
#![allow(unsafe_code)]

mod call;
mod capture;
mod evidence;
mod lower;
mod optimizer;
mod pieces;
mod replay;
mod request;
mod segment;
mod step;

use std::collections::VecDeque;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex};

use candle_core::{Device, Tensor};
use cuda_graph::cudarc::driver::CudaStream;
use cuda_graph::{Graph, Profile};

use self::optimizer::{Optimized, Optimizer};
use self::pieces::Pieces;
pub(crate) use self::replay::Replay;
pub(crate) use self::step::Download;
use crate::device::gpu::Gpu;
use crate::device::raw::{self, Event, InContext, Stream};
use crate::device::tensor;
pub(crate) use crate::intercept::hooks::launch;
use crate::intercept::piece::Piece;
use crate::intercept::stop::Stop;
use crate::intercept::tracer::Tools;
use crate::intercept::{process, recorder};
use crate::memory::arena::Budget;
use crate::memory::leases::Lease;
use crate::memory::pools::Pools;
use crate::memory::registry::Pin;
use crate::optimize::Usage;
use crate::sync::lock;
use crate::trace::Op;
use crate::{Error, MemoryUse, Optimization, Result, Target};

pub(crate) fn keep(tensor: &Tensor) {
    if let Ok(place) = tensor::locate(tensor) {
        recorder::note(Op::Keep {
            address: place.view.start,
        });
    }
}

/// The memory and the device of one [`Graphed`](crate::Graphed), [`Stepper`](crate::Stepper) or
/// [`Segments`](crate::Segments).
pub(crate) struct Runner {
    tools: Tools,
    /// The launcher in `tools`.
    pieces: Arc<Mutex<Pieces>>,
    budget: Arc<Budget>,
    /// For steps that run in pieces.
    pools: Pools,
    /// For graphs that replay, which all share their temporaries' memory.
    graph_pools: Pools,
    /// The ends of the latest steps.
    in_flight: VecDeque<Event>,
    /// What the latest replay has read, since its graph can be asked for.
    latest_inputs: Option<Arc<Lease<Arc<Pin>>>>,
    /// The graph that was launched last holds only what follows its step's last collective.
    is_latest_split: bool,
    /// How many steps in a row have been lost while they ran in pieces.
    losses: u32,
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
        recorder::stop(Stop::Wait);
        check_stream(&device.cuda_stream(), target.is_exclusive)?;
        let gpu = process::gpu_of(device)?;
        let budget = Budget::new(gpu.context(), &gpu.last_turn);
        process::register_budget(&budget);
        let catalog = Arc::default();
        let pieces = Arc::new(Mutex::new(Pieces::new(&gpu, &catalog)));
        Ok(Some(Self {
            tools: Tools {
                gpu: gpu.clone(),
                catalog,
                launcher: pieces.clone(),
                optimizes: false,
            },
            pieces,
            pools: Pools::for_pieces(&budget),
            graph_pools: Pools::for_graphs(&budget),
            budget,
            in_flight: VecDeque::new(),
            latest_inputs: None,
            is_latest_split: false,
            losses: 0,
            is_short_of_memory: false,
            is_exclusive: target.is_exclusive,
            gpu,
        }))
    }

    /// Starts a call, outside any step.
    fn enter(&self) -> Result<()> {
        check_stream(&self.gpu.stream, self.is_exclusive)?;
        process::catch_up();
        lock(&self.pieces).start_step();
        lock(&self.tools.catalog).age();
        if lock(&self.tools.catalog).is_outdated() {
            self.forget_kernels();
        }
        Ok(())
    }

    /// Lets go of the modules that traces have used.
    fn forget_kernels(&self) {
        lock(&self.pieces).clear();
        let _outdated = std::mem::take(&mut *lock(&self.tools.catalog));
    }

    /// Runs a step without a graph, but in order with the launches before and after it.
    fn eagerly<R>(&self, step: impl FnOnce() -> Result<R>) -> Result<R> {
        self.gpu.take_turn()?;
        let result = step();
        self.gpu
            .context()
            .bind_to_thread()
            .map_err(cuda_graph::Error::from)?;
        self.gpu.take_turn().and(result)
    }

    /// Makes other threads follow what this one has done since the runner's last turn.
    pub(crate) fn publish(&self) -> Result<()> {
        if recorder::is_active() {
            Ok(())
        } else {
            self.gpu.take_turn()
        }
    }

    /// After a step that ran out of memory, releases what its eager part has freed, so that the
    /// next step can have it.
    fn recover_from(&self, stop: Option<Stop>) {
        if stop == Some(Stop::OutOfMemory) {
            self.gpu.raw_stream().release_spare_memory();
        }
    }

    pub(crate) fn start_optimizing(&mut self) {
        self.tools.optimizes = true;
        let new = || Optimizer::new(&self.gpu, &self.tools.catalog);
        lock(&self.pieces).optimizer.get_or_insert_with(new);
    }

    pub(crate) fn optimization(&self) -> Optimization {
        let optimizer = &lock(&self.pieces).optimizer;
        optimizer
            .as_ref()
            .map(|optimizer| optimizer.report.clone())
            .unwrap_or_default()
    }

    /// [`Optimizer::optimize`], if the runner optimises.
    fn optimize(&self, ops: &[Op], piece: &mut Piece, usage: Usage<'_>) -> Option<Optimized> {
        lock(&self.pieces)
            .optimizer
            .as_mut()?
            .optimize(ops, piece, usage)
    }

    pub(crate) fn set_budget(&self, bytes: usize) {
        self.budget.limit.store(bytes, Ordering::Relaxed);
    }

    pub(crate) fn memory(&self) -> MemoryUse {
        let arenas = [&self.pools, &self.graph_pools].map(Pools::temporaries);
        let uses = arenas.as_flattened().iter().map(|arena| arena.memory());
        uses.fold(MemoryUse::default(), |sum, other| MemoryUse {
            reserved: other.reserved,
            arena: sum.arena + other.arena,
            peak_live: sum.peak_live + other.peak_live,
            largest_chunk: sum.largest_chunk.max(other.largest_chunk),
        })
    }

    pub(crate) fn start_profile(&self) {
        lock(&self.pieces).start_profile();
    }

    pub(crate) fn finish_profile(&self) -> Result<Profile> {
        lock(&self.pieces).finish_profile()
    }

    /// The graphs of the latest call, if it ran in pieces.
    pub(crate) fn latest_pieces(&self) -> Vec<Graph> {
        lock(&self.pieces).latest()
    }

    /// Whether the latest call ended in a graph that replays.
    pub(crate) fn has_replayed(&self) -> bool {
        self.latest_inputs.is_some()
    }

    /// Whether the latest such graph is only the end of its step.
    pub(crate) fn is_latest_split(&self) -> bool {
        self.is_latest_split
    }

    /// From now on a graph keeps its memory for as long as anyone has it.
    pub(crate) fn expose_graphs(&self) {
        self.budget.leases.keep_memory();
    }

    /// Waits for the device's latest turn, where that would not spoil a capture.
    fn wait_until_idle(&self) {
        let is_capturing = InContext::enter(self.gpu.context())
            .map(|_entered| self.gpu.raw_stream().is_capturing());
        if !recorder::is_active() && matches!(is_capturing, Ok(false)) {
            raw::warn(self.gpu.last_turn.synchronize());
        }
    }

    /// Drops graphs through `drop_graphs`, and gives back the memory that nothing holds then.
    fn release(&self, drop_graphs: impl FnOnce()) {
        self.wait_until_idle();
        drop_graphs();
        cuda_graph::reclaim();
        self.budget.trim();
        cuda_graph::reclaim();
    }

    /// Starts again, as a new runner would. `drop_graphs` drops those that its owner has.
    pub(crate) fn clear(&mut self, drop_graphs: impl FnOnce()) {
        self.latest_inputs = None;
        self.losses = 0;
        self.release(|| {
            drop_graphs();
            self.forget_kernels();
        });
    }
}

impl Drop for Runner {
    fn drop(&mut self) {
        self.clear(|| ());
    }
}

fn check_stream(stream: &CudaStream, is_exclusive: bool) -> Result<()> {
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

/// The error for a step whose host code has run, but whose work never will.
fn spoilt(cause: Error) -> Error {
    match cause.is_device_fault() {
        true => cause,
        false => Error::StateSpoilt {
            cause: cause.to_string(),
        },
    }
}
