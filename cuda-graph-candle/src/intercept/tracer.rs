//! Writes one step's calls into pieces, and has each launched when it ends.

use std::ops::Range;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex};
use std::{mem, ptr};

use cuda_graph::Fallback;

use super::catalog::{Catalog, Expansion};
use super::neighbours::{OpenStep, Pending};
use super::net::{self, Haul, Net};
use super::piece::{Launcher, Piece};
use super::process::{self, TABLE};
use super::seams::Seams;
use super::stop::Stop;
use super::{forward, modules};
use crate::device::gpu::Gpu;
use crate::device::raw::{self, Progress, Stream};
use crate::device::readback;
use crate::memory::arena::Block;
use crate::memory::pins::{Freed, Freer, Resource, WatchId};
use crate::memory::pools::Pools;
use crate::memory::registry::{Home, Release, Watch};
use crate::memory::staging::SLOT_BYTES;
use crate::sync::lock;
use crate::trace::{self, Attributes, Collective, Convolution, Kernel, Launch, Op, Product};
use crate::{Error, Result};

/// What a launch can have without asking the driver for more.
const MAX_GRID: [u32; 3] = [i32::MAX as u32, 65_535, 65_535];
const MAX_BLOCK: [u32; 3] = [1024, 1024, 64];
const MAX_SHARED_BYTES: u32 = 32 << 10;

/// What a step is traced for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Purpose {
    /// To run now, in pieces.
    Pieces,
    /// To be held back whole, for a graph that replays. If it has to stop, it goes on in pieces.
    Replay,
    /// To be held back whole and only looked at, so that stopping is an error.
    Probe,
    /// The same, but to be captured as a segment.
    Segment,
}

/// What a runner lends to each of its steps.
#[derive(Clone)]
pub(crate) struct Tools {
    pub(crate) gpu: Arc<Gpu>,
    pub(crate) catalog: Arc<Mutex<Catalog>>,
    pub(crate) launcher: Arc<Mutex<dyn Launcher>>,
    pub(crate) optimizes: bool,
}

/// Why a call is not recorded.
pub(super) enum Halt {
    /// The step has to go on eagerly.
    Stop(Stop),
    /// What has been traced cannot be run.
    Lost(Error),
}

impl<E: Into<Error>> From<E> for Halt {
    fn from(error: E) -> Self {
        Self::Lost(error.into())
    }
}

pub(super) struct Tracer {
    pub(super) tools: Tools,
    pub(super) pools: Pools,
    pub(super) purpose: Purpose,
    /// `None` while the step is paused.
    pub(super) net: Option<Net>,
    pub(super) watch: Watch,
    /// How much work the step has launched, and how much the open piece has.
    pub(super) launched: usize,
    pub(super) waiting: usize,
    /// The newest slot while nothing can have used it, and where the net stood if it was filling.
    fresh: Option<(u64, Option<Progress>)>,
    /// The two newest blocks. An op usually writes into one of them.
    newest: [Range<u64>; 2],
    /// Only if the step is to be optimised.
    seams: Option<Seams>,
    /// The events that have been recorded into the net.
    pub(super) events: Vec<usize>,
    /// Why a piece ran without a graph.
    pub(super) fallback: Option<Fallback>,
    /// Makes this thread's step go on eagerly.
    stop_step: fn(),
}

impl Tracer {
    pub(super) fn new(
        tools: &Tools,
        pools: &Pools,
        purpose: Purpose,
        watch: Watch,
        stop_step: fn(),
    ) -> Self {
        Self {
            tools: tools.clone(),
            pools: pools.clone(),
            purpose,
            net: None,
            watch,
            launched: 0,
            waiting: 0,
            fresh: None,
            newest: Default::default(),
            seams: tools.optimizes.then(Seams::default),
            events: Vec::new(),
            fallback: None,
            stop_step,
        }
    }

    /// Whether stopping launches what has been traced.
    pub(super) fn runs_now(&self) -> bool {
        matches!(self.purpose, Purpose::Pieces | Purpose::Replay)
    }

    fn net(&self) -> Result<&Net> {
        Ok(self.net.as_ref().ok_or(cuda_graph::Error::from(
            cuda_graph::CaptureError::Invalidated,
        ))?)
    }

    /// `takes_turn` if anything may have run on the stream since the last piece.
    pub(super) fn open_net(&mut self, pending: &mut Pending, takes_turn: bool) -> Result<(), Halt> {
        let gpu = &self.tools.gpu;
        // What is freed from here on is released behind the last turn, which has to cover that work.
        let turn = if takes_turn { gpu.take_turn() } else { Ok(()) };
        let mut net =
            turn.and_then(|()| Net::open(gpu))
                .map_err(|error| match error.is_device_fault() {
                    true => Halt::Lost(error),
                    false => {
                        tracing::debug!(%error, "the driver refused to record");
                        Halt::Stop(Stop::DriverRefused)
                    }
                })?;
        if self.runs_now() {
            net.on_conflict(self.stop_step);
        }
        pending.net = Some(self.net.insert(net).graph());
        if self.purpose == Purpose::Segment && self.seams.is_none() {
            self.capture_the_rest(pending)?;
        }
        Ok(())
    }

    /// Sends the rest of the piece into the net, where it becomes one segment. That is for work which
    /// cannot be cut apart: forks, graph allocations, and uses of the core's buffers.
    pub(super) fn capture_the_rest(&mut self, pending: &mut Pending) -> Result<()> {
        if pending.piece.captured_from.is_none() {
            (pending.piece.captured_from, self.fresh) = (Some(pending.piece.ops.len()), None);
            let gpu = &self.tools.gpu;
            drop(gpu.blas.workspace.write(&gpu.stream)?);
        }
        Ok(())
    }

    /// Appends what the net has caught, so that the next op comes after it.
    pub(super) fn poll(&mut self, pending: &mut Pending) -> Result<()> {
        let Some(net) = &mut self.net else {
            return Ok(());
        };
        let progress = net.progress()?;
        if net.has_buffers() {
            return self.capture_the_rest(pending);
        }
        if progress.tails == 0 || pending.piece.captured_from.is_some() {
            return Ok(());
        }
        let Tools { gpu, catalog, .. } = &self.tools;
        let haul = lock(catalog).haul(net, gpu, &self.watch);
        pending.net = haul.is_ok().then(|| net.graph());
        haul?.map_or(Ok(()), |haul| self.append_haul(haul, pending))
    }

    fn append_haul(&mut self, haul: Haul, pending: &mut Pending) -> Result<()> {
        match haul {
            Haul::Ops(ops) => ops.into_iter().for_each(|op| self.append(op, pending)),
            Haul::Segment(segment) => self.append_segment(segment, pending)?,
            Haul::Entangled => self.capture_the_rest(pending)?,
        }
        Ok(())
    }

    fn append_segment(
        &mut self,
        segment: cuda_graph::Segment,
        pending: &mut Pending,
    ) -> Result<()> {
        let op = net::describe_segment(&segment, &pending.piece.known_nodes)?;
        self.append(op, pending);
        pending.piece.segments.push(segment);
        Ok(())
    }

    fn append(&mut self, op: Op, pending: &mut Pending) {
        (self.fresh, self.waiting) = (None, self.waiting + 1);
        if let Some(seams) = self.seams.as_mut().filter(|_| !op.is_understood()) {
            seams.note_barrier();
        }
        pending.piece.ops.push(op);
    }

    /// Adds work that the net has been polled for, and ends the piece if it is long enough.
    pub(super) fn push(
        &mut self,
        op: Op,
        step: &OpenStep,
        pending: &mut Pending,
    ) -> Result<(), Halt> {
        if let Some(target) = op
            .target()
            .filter(|target| !self.newest.iter().any(|block| block.contains(target)))
        {
            step.note_write(target);
        }
        if let Op::Draw(draw) = &op {
            step.note_draw(draw.generator);
        }
        if pending.piece.captured_from.is_some() {
            return self.push_into_net(op, pending);
        }
        self.append(op, pending);
        match self.seams.is_none() && self.waiting >= trace::piece_length(self.launched) {
            true => self.cut(pending),
            false => Ok(()),
        }
    }

    /// Starts the next piece, if the step runs in pieces. The net must have been polled.
    fn cut(&mut self, pending: &mut Pending) -> Result<(), Halt> {
        if self.purpose != Purpose::Pieces || pending.piece.captured_from.is_some() {
            return Ok(());
        }
        if !self.net()?.is_empty()? {
            return Ok(self.capture_the_rest(pending)?);
        }
        self.launch(pending)?;
        // The op has run, so a net that does not open must not make the caller run it again.
        match self.open_net(pending, false) {
            Err(Halt::Stop(_)) => Ok(()),
            opened => opened,
        }
    }

    fn push_into_net(&mut self, op: Op, pending: &mut Pending) -> Result<(), Halt> {
        let (gpu, piece) = (&self.tools.gpu, &mut pending.piece);
        self.fresh = None;
        if !matches!(op, Op::Upload { .. } | Op::Draw(_)) {
            // SAFETY: the step's own work, which is only recorded.
            return Ok(unsafe { forward::issue(gpu, [&op]) }?);
        }
        let known = piece.staging.blocks.len();
        let node = (piece.staging.place(&op, &gpu.helpers))
            .map_err(|shortage| Halt::Stop(shortage.into()))?;
        // SAFETY: it copies from a block that the piece keeps, to where the step has asked for.
        unsafe { forward::issue(gpu, &node) }?;
        // The segment points into the new block, so a comparison has to know that it may move.
        piece
            .ops
            .extend(piece.staging.blocks[known..].iter().map(allocation));
        piece.ops.push(op);
        Ok(())
    }

    /// Returns false if the calls have to be made now.
    pub(super) fn communicate(
        &mut self,
        calls: &[Collective],
        step: &OpenStep,
        pending: &mut Pending,
    ) -> Result<bool, Halt> {
        self.poll(pending)?;
        let Some(net) = &self.net else {
            return Ok(false);
        };
        let stream_of =
            |call: &Collective| Stream::from_raw(ptr::with_exposed_provenance_mut(call.stream));
        let op = Op::Collectives(calls.to_vec());
        // A graph of the user's is the same on every rank, so it can hold NCCL's own nodes.
        if self.purpose == Purpose::Segment && calls.iter().all(|call| net.covers(stream_of(call)))
        {
            let first = net.len()?;
            self.capture_the_rest(pending)?;
            self.push_into_net(op.clone(), pending)?;
            pending.piece.known_nodes.push(first..self.net()?.len()?);
            pending.piece.ops.push(op);
            return Ok(true);
        }
        // A replay launches the work before a collective as pieces, which hold only kernels.
        let can_wait = matches!(self.purpose, Purpose::Replay | Purpose::Probe)
            && pending.piece.captured_from.is_none()
            && pending.piece.segments.is_empty()
            && (calls.iter())
                .all(|call| call.can_wait() && stream_of(call) == step.gpu.raw_stream());
        if can_wait {
            calls.iter().for_each(|call| step.note_write(call.to));
            self.append(op, pending);
        }
        Ok(can_wait)
    }

    /// Has `call` launch a convolution into the net, which must have been polled. Returns its status.
    pub(super) fn convolve(
        &mut self,
        convolution: Convolution,
        call: impl FnOnce() -> u32,
        step: &OpenStep,
        pending: &mut Pending,
    ) -> Result<u32, Halt> {
        let (Tools { gpu, catalog, .. }, Some(net)) = (&self.tools, &mut self.net) else {
            return Err(Halt::Stop(Stop::DriverRefused));
        };
        let first = net.len()?;
        let status = call();
        let (nodes, mut haul) = (first..net.len()?, Some(Haul::Entangled));
        if pending.piece.captured_from.is_none() {
            let caught = lock(catalog).haul(net, gpu, &self.watch);
            pending.net = caught.is_ok().then(|| net.graph());
            haul = caught?;
        }
        let op = |kernels: Vec<Op>| Op::Convolution(Box::new(convolution), kernels.into());
        match haul {
            None => {}
            Some(Haul::Ops(kernels)) => self.push(op(kernels), step, pending)?,
            Some(Haul::Segment(segment)) => {
                self.append(op(Vec::new()), pending);
                self.append(net::describe_segment(&segment, &[nodes])?, pending);
                pending.piece.segments.push(segment);
            }
            Some(Haul::Entangled) => {
                self.capture_the_rest(pending)?;
                self.append(op(Vec::new()), pending);
                pending.piece.known_nodes.push(nodes);
            }
        }
        Ok(status)
    }

    /// Closes the net if it is empty, and returns whether it is. The piece stays open.
    pub(super) fn lift_net(&mut self, pending: &mut Pending) -> Result<bool> {
        self.poll(pending)?;
        if pending.piece.captured_from.is_some() || !self.net()?.is_empty()? {
            return Ok(false);
        }
        pending.net = None;
        self.net.take().map(Net::close).transpose().map(|_| true)
    }

    /// Closes the net, and takes the piece out.
    pub(super) fn end_piece(&mut self, pending: &mut Pending) -> Result<Piece> {
        self.poll(pending)?;
        pending.net = None;
        if let Some(segment) = self.net.take().map(Net::close).transpose()?.flatten() {
            self.append_segment(segment, pending)?;
        }
        self.fresh = None;
        let mut piece = mem::replace(&mut pending.piece, Piece::new(&self.pools));
        pending.piece.ops.reserve(piece.ops.len().min(1 << 10));
        piece.staging.close_table();
        pending.failure.take().map_or(Ok(piece), Err)
    }

    /// Ends the piece and launches it. The net stays closed.
    pub(super) fn launch(&mut self, pending: &mut Pending) -> Result<()> {
        let piece = self.end_piece(pending)?;
        // No hook can do that while the net is open.
        process::catch_up();
        self.launched += mem::take(&mut self.waiting);
        let libraries = || Box::new(self.watch.pin_libraries()) as _;
        // SAFETY: the piece holds its chunks, and the watch all else until it lets go below.
        let fallback = unsafe { lock(&self.tools.launcher).launch(piece, &libraries) }?;
        self.fallback = self.fallback.take().or(fallback);
        self.watch.let_go();
        self.events.clear();
        self.seams.iter_mut().for_each(Seams::start_piece);
        Ok(())
    }

    pub(super) fn allocate(
        &mut self,
        bytes: usize,
        step: &OpenStep,
        pending: &mut Pending,
    ) -> Result<u64, Halt> {
        // An op's first allocation is the only place at which no op is half made.
        let is_between_ops = !matches!(
            pending.piece.ops.last(),
            Some(Op::Alloc { .. } | Op::Upload { .. })
        );
        let is_due = |seams: &Seams| seams.should_cut(self.waiting, self.launched);
        if self.purpose == Purpose::Pieces
            && self.net.is_some()
            && is_between_ops
            && self.seams.as_ref().is_some_and(is_due)
        {
            self.poll(pending)?;
            self.cut(pending)?;
        }
        let block = Arc::new(
            self.pools
                .allocate(bytes)
                .map_err(|shortage| Halt::Stop(shortage.into()))?,
        );
        let (piece, range) = (&mut pending.piece, block.range.clone());
        step.note_chunk(&block.chunk, piece);
        if bytes <= SLOT_BYTES {
            piece.slots.push(block.clone());
            let net = self.net.as_ref().filter(|_| piece.captured_from.is_some());
            self.fresh = Some((range.start, net.map(Net::progress).transpose()?));
        }
        piece.ops.push(allocation(&block));
        if let Some(seams) = &mut self.seams {
            seams.note_allocation(range.start);
        }
        self.newest = [range.clone(), self.newest[0].clone()];
        let context = raw::id_of(self.tools.gpu.context());
        TABLE.insert(
            Resource::Memory(range.start),
            range.end - range.start,
            context,
            Some((self.watch.id, block)),
        );
        Ok(range.start)
    }

    pub(super) fn free(
        &mut self,
        address: u64,
        step: &OpenStep,
        pending: &mut Pending,
    ) -> Freed<Arc<Block>, Home, Release> {
        // A graph that replays has to see that something older was freed, and so needs its pin.
        let recycles =
            |block: &Arc<Block>| self.purpose == Purpose::Pieces && self.pools.has_made(block);
        let freer = Freer {
            watch: self.watch.id,
            is_private: !step.is_shared.load(Ordering::Acquire),
            recycles: &recycles,
        };
        let freed = TABLE.free(Resource::Memory(address), Some(&freer));
        if let Some((block, true)) = &freed.block {
            step.note_chunk(&block.chunk, &mut pending.piece);
            if block.range.end - block.range.start <= SLOT_BYTES as u64 {
                pending.piece.slots.push(block.clone());
            }
        }
        if let Some(seams) = &mut self.seams {
            let recycled = freed.block.as_ref().filter(|(_, is_recycled)| *is_recycled);
            seams.note_free(address, recycled.map(|(block, _)| block));
        }
        pending.piece.ops.push(Op::Free { address });
        freed
    }

    pub(super) fn upload(
        &mut self,
        to: u64,
        bytes: &[u8],
        step: &OpenStep,
        pending: &mut Pending,
    ) -> Result<(), Halt> {
        let progress = pending.piece.captured_from.map(|_| self.net()?.progress());
        let is_fresh = bytes.len() <= SLOT_BYTES && self.fresh == Some((to, progress.transpose()?));
        self.push(
            Op::Upload {
                to,
                bytes: bytes.into(),
                is_fresh,
            },
            step,
            pending,
        )
    }

    /// The op for a launch. `None` leaves it to the net, where the driver checks it.
    ///
    /// # Safety
    ///
    /// The launch must be one that the driver could be given.
    pub(super) unsafe fn kernel(&self, launch: &Launch) -> Option<Op> {
        let mut catalog = lock(&self.tools.catalog);
        // SAFETY: by the caller's contract.
        let known = unsafe {
            catalog.function(
                launch.function.expose_provenance(),
                &self.tools.gpu,
                &self.watch,
            )
        }
        .ok()?;
        let is_within = |size: [u32; 3], limit: [u32; 3]| {
            size.iter().zip(limit).all(|(n, max)| (1..=max).contains(n))
        };
        let is_plain = is_within(launch.grid, MAX_GRID)
            && is_within(launch.block, MAX_BLOCK)
            && launch.block.iter().product::<u32>() <= known.max_threads
            && launch.shared_bytes <= MAX_SHARED_BYTES;
        let mut kernel = Kernel {
            function: is_plain.then(|| known.function.clone())?,
            grid: launch.grid,
            block: launch.block,
            shared_bytes: launch.shared_bytes,
            attributes: Attributes {
                programmatic: launch.programmatic,
                ..Attributes::default()
            },
            // SAFETY: by the caller's contract, and these are the function's sizes.
            arguments: unsafe {
                readback::pack(launch.arguments, &known.function.parameter_sizes)
            }?,
        };
        if known.can_spread {
            modules::spread(&mut kernel);
        }
        Some(Op::Kernel(kernel))
    }

    /// Returns cuBLAS's status.
    pub(super) fn multiply(
        &mut self,
        product: Product,
        step: &OpenStep,
        pending: &mut Pending,
    ) -> Result<u32, Halt> {
        let (Tools { gpu, catalog, .. }, Some(net)) = (&self.tools, &mut self.net) else {
            return Err(Halt::Stop(Stop::DriverRefused));
        };
        if pending.piece.captured_from.is_some() {
            self.fresh = None;
            // SAFETY: the step's own call, on an equal handle that the device keeps.
            return Ok(unsafe { forward::multiply(gpu.blas.handle(), &product) });
        }
        // The optimiser may replace it, and asking cuBLAS at each new length of a cache is slow.
        let can_wait = self.seams.is_some()
            && self.purpose == Purpose::Pieces
            && product.plain_kind().is_some();
        let known = can_wait
            .then(Arc::default)
            .or_else(|| lock(catalog).known_product(&product));
        let expansion = match known {
            Some(kernels) => Expansion::Kernels(kernels),
            None => {
                let expansion = lock(catalog).expand(&product, net, gpu, &self.watch);
                pending.net = expansion.is_ok().then(|| net.graph());
                expansion?
            }
        };
        match expansion {
            Expansion::Kernels(kernels) => {
                self.push(Op::Product(Box::new(product), kernels), step, pending)?
            }
            Expansion::Other(haul) => self.append_haul(haul, pending)?,
            Expansion::Refused(status) => return Ok(status),
        }
        Ok(forward::SUCCESS)
    }
}

fn allocation(block: &Block) -> Op {
    Op::Alloc {
        address: block.range.start,
        bytes: block.range.end - block.range.start,
    }
}

/// Gives a defined value to the tensors that a step has made and that nothing has computed.
pub(crate) fn zero_survivors(gpu: &Gpu, step: WatchId) {
    let stream = gpu.raw_stream();
    let zeroed = gpu.in_turn(|| {
        for block in TABLE.blocks_of(step) {
            block.chunk.settle(stream)?;
            // SAFETY: the block is allocated, and its chunk outlives this turn.
            unsafe {
                stream.fill(
                    block.range.start,
                    0,
                    (block.range.end - block.range.start) as usize,
                )
            }?;
        }
        Ok(())
    });
    if let Err(error) = zeroed {
        tracing::warn!(%error, "tensors that were never computed could not be zeroed");
    }
}
