//! The part of a step that has been traced and not launched.

use std::ops::Range;
use std::sync::Arc;

use cuda_graph::{Fallback, Segment};

use super::stop::Stop;
use crate::Result;
use crate::device::gpu::Gpu;
use crate::memory::arena::{Arena, Block, Chunk, Shortage};
use crate::memory::pools::Pools;
use crate::memory::staging::Staging;
use crate::trace::Op;

pub(crate) struct Piece {
    pub(crate) ops: Vec<Op>,
    /// One for each foreign op, in order.
    pub(crate) segments: Vec<Segment>,
    /// From this op on, the work has gone into the net. The last op then stands for all of it.
    pub(crate) captured_from: Option<usize>,
    /// The places of NCCL's and cuDNN's nodes in that last op. Their calls show what they use.
    pub(super) known_nodes: Vec<Range<usize>>,
    pub(crate) staging: Staging,
    /// The slots that it uses, which stay out of circulation until it has been launched.
    pub(crate) slots: Vec<Arc<Block>>,
    /// The chunks that it has allocated from or freed into.
    pub(crate) chunks: Vec<Arc<Chunk>>,
    /// Why the step is not traced beyond it.
    pub(crate) stop: Option<Stop>,
    workspace: Arc<Arena>,
}

/// Gets pieces onto the device.
pub(crate) trait Launcher: Send {
    /// Says why the piece ran without a graph, if it did. After an error some of it has not run.
    ///
    /// # Safety
    ///
    /// All that the piece uses must stay valid until the device's next turn has ended.
    unsafe fn launch(
        &mut self,
        piece: Piece,
        libraries: &dyn Fn() -> Box<dyn Send>,
    ) -> Result<Option<Fallback>>;
}

impl Piece {
    pub(super) fn new(pools: &Pools) -> Self {
        Self {
            ops: Vec::new(),
            segments: Vec::new(),
            captured_from: None,
            known_nodes: Vec::new(),
            staging: Staging::new(&pools.staging),
            slots: Vec::new(),
            chunks: Vec::new(),
            stop: None,
            workspace: pools.workspace.clone(),
        }
    }

    /// The address of memory that holds nothing between launches, and so serves every piece.
    pub(crate) fn borrow_workspace(&mut self, bytes: usize) -> Result<u64, Shortage> {
        let block = self.workspace.allocate(bytes)?;
        self.note_chunk(&block.chunk);
        Ok(block.range.start)
    }

    /// Returns whether the chunk is new to the piece.
    pub(super) fn note_chunk(&mut self, chunk: &Arc<Chunk>) -> bool {
        let is_new = !self.chunks.iter().any(|known| Arc::ptr_eq(known, chunk));
        if is_new {
            self.chunks.push(chunk.clone());
        }
        is_new
    }

    /// Makes the stream wait for other threads' work on blocks that the piece has been given.
    pub(crate) fn settle(&self, gpu: &Gpu) -> Result<()> {
        let staged = self.staging.blocks.iter().map(|block| &block.chunk);
        Ok((self.chunks.iter().chain(staged))
            .try_for_each(|chunk| chunk.settle(gpu.raw_stream()))?)
    }
}

/// The ops of a piece that are still to be run, with each product's kernels in its place.
pub(crate) fn work(ops: &[Op], captured_from: Option<usize>) -> impl Iterator<Item = &Op> {
    let (own, captured) = ops.split_at(captured_from.unwrap_or(ops.len()));
    let whole = captured.iter().rfind(|op| matches!(op, Op::Foreign(_)));
    own.iter().chain(whole).flat_map(nodes_of)
}

/// What the device does for one op.
pub(crate) fn nodes_of(op: &Op) -> &[Op] {
    match op {
        Op::Product(_, kernels) if !kernels.is_empty() => kernels,
        Op::Convolution(_, kernels) => kernels,
        _ if op.is_work() => std::slice::from_ref(op),
        _ => &[],
    }
}
