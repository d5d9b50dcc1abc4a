//! The device memory that stands in for a step's allocations.
//!
//! A step's work is in one order, so a block that it has freed can serve its next allocation. One
//! runner's graphs never run at the same time, so they can all use the same blocks.
#![allow(unsafe_code)]

use std::ops::Range;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, Weak};

use cuda_graph::cudarc::driver::CudaContext;

use super::classes::Classes;
use super::leases::Leases;
use super::ranges::Ranges;
use crate::MemoryUse;
use crate::device::raw::{self, Event, Stream};
use crate::device::when_no_capture_is_open;
use crate::sync::lock;

/// cuBLAS picks kernels by alignment up to this, so results equal those on candle's own memory.
pub(crate) const ALIGNMENT: usize = 256;
/// The driver maps memory in these units.
const GRANULE: usize = 2 << 20;

/// The memory limit that one runner's arenas share, and their use of it.
pub(crate) struct Budget {
    pub(crate) limit: AtomicUsize,
    reserved: AtomicUsize,
    context: Arc<CudaContext>,
    /// Follows the runner's own copies into and out of its graphs.
    last_turn: Arc<Event>,
    arenas: Mutex<Vec<Weak<Arena>>>,
    pub(crate) leases: Leases,
}

impl Budget {
    pub(crate) fn new(context: &Arc<CudaContext>, last_turn: &Arc<Event>) -> Arc<Self> {
        Arc::new(Self {
            limit: AtomicUsize::new(usize::MAX),
            reserved: AtomicUsize::new(0),
            context: context.clone(),
            last_turn: last_turn.clone(),
            arenas: Mutex::default(),
            leases: Leases::default(),
        })
    }

    fn arenas(&self) -> Vec<Arc<Arena>> {
        lock(&self.arenas)
            .iter()
            .filter_map(Weak::upgrade)
            .collect()
    }

    /// Gives back the chunks that no block, piece or graph holds.
    pub(crate) fn trim(&self) {
        self.arenas().iter().for_each(|arena| arena.trim());
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Shortage {
    OverBudget,
    OutOfMemory,
}

/// One allocation of the driver's. Graphs that use any of it hold it.
pub(crate) struct Chunk {
    pub(crate) range: Range<u64>,
    budget: Arc<Budget>,
    /// Eager work on tensors that were in this chunk, which its next user has to wait for.
    pending: Mutex<Vec<Arc<Event>>>,
    /// A block has been taken from it since the arena was last tidied.
    is_in_demand: AtomicBool,
}

impl Chunk {
    pub(crate) fn context(&self) -> &Arc<CudaContext> {
        &self.budget.context
    }

    /// Makes `stream` wait for eager work on blocks that have been freed.
    pub(crate) fn settle(&self, stream: Stream) -> cuda_graph::Result<()> {
        let mut pending = lock(&self.pending);
        pending.iter().try_for_each(|event| stream.wait(event))?;
        pending.clear();
        Ok(())
    }

    fn bytes(&self) -> usize {
        (self.range.end - self.range.start) as usize
    }
}

impl Drop for Chunk {
    fn drop(&mut self) {
        self.budget
            .reserved
            .fetch_sub(self.bytes(), Ordering::Relaxed);
        let mut pending = std::mem::take(&mut *lock(&self.pending));
        pending.push(self.budget.last_turn.clone());
        let address = self.range.start;
        when_no_capture_is_open(&self.budget.context, move || {
            pending.iter().try_for_each(|event| event.synchronize())?;
            // SAFETY: no block or graph holds the chunk, and eager work on it has ended.
            unsafe { raw::deallocate(address) }
        });
    }
}

/// Part of a chunk. Dropping it makes the range available again.
pub(crate) struct Block {
    pub(crate) range: Range<u64>,
    pub(crate) chunk: Arc<Chunk>,
    /// Weak, so that a tensor that outlives its runner keeps only its own chunk.
    arena: Weak<Arena>,
}

impl Block {
    pub(crate) fn is_from(&self, arena: &Arc<Arena>) -> bool {
        std::ptr::eq(self.arena.as_ptr(), Arc::as_ptr(arena))
    }

    /// Notes eager work that may still be using the block.
    pub(crate) fn used_until(&self, event: Arc<Event>) {
        let mut pending = lock(&self.chunk.pending);
        if pending.last().is_none_or(|last| !Arc::ptr_eq(last, &event)) {
            pending.push(event);
        }
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        if let Some(arena) = self.arena.upgrade() {
            let mut state = lock(&arena.state);
            state.live -= (self.range.end - self.range.start) as usize;
            match &mut state.classes {
                Some(classes) => classes.give(self.range.clone()),
                None => state.free.give(self.range.clone(), &self.chunk.range),
            }
        }
    }
}

pub(crate) struct Arena {
    budget: Arc<Budget>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    chunks: Vec<Arc<Chunk>>,
    free: Ranges,
    /// Freed blocks that are kept for the next allocation of their size.
    classes: Option<Classes>,
    live: usize,
    peak_live: usize,
}

impl State {
    fn size(&self) -> usize {
        self.chunks.iter().map(|chunk| chunk.bytes()).sum()
    }

    fn chunk_at(&self, address: u64) -> Option<&Arc<Chunk>> {
        self.chunks
            .iter()
            .find(|chunk| chunk.range.contains(&address))
    }

    /// Returns blocks from the size classes to the free ranges, where adjacent ones merge. Unless
    /// `all` is set, it does so only for sizes that have not been asked for.
    fn release_class_blocks(&mut self, all: bool) {
        let released = self.classes.as_mut().map(|classes| classes.release(all));
        for range in released.into_iter().flatten() {
            if let Some(chunk) = self.chunk_at(range.start).map(|chunk| chunk.range.clone()) {
                self.free.give(range, &chunk);
            }
        }
    }

    fn release_chunks(&mut self, is_wanted: impl Fn(&Chunk) -> bool) {
        let Self { chunks, free, .. } = self;
        chunks.retain(|chunk| {
            is_wanted(chunk) || Arc::strong_count(chunk) > 1 || !free.withdraw(&chunk.range)
        });
    }
}

impl Arena {
    pub(crate) fn new(budget: &Arc<Budget>) -> Arc<Self> {
        let arena = Arc::new(Self {
            budget: budget.clone(),
            state: Mutex::default(),
        });
        let mut arenas = lock(&budget.arenas);
        arenas.retain(|arena| arena.strong_count() > 0);
        arenas.push(Arc::downgrade(&arena));
        arena
    }

    /// An arena whose addresses repeat from step to step, though some sizes change.
    pub(crate) fn with_classes(budget: &Arc<Budget>) -> Arc<Self> {
        let arena = Self::new(budget);
        lock(&arena.state).classes = Some(Classes::default());
        arena
    }

    pub(crate) fn allocate(self: &Arc<Self>, bytes: usize) -> Result<Block, Shortage> {
        let mut bytes = bytes
            .max(1)
            .checked_next_multiple_of(ALIGNMENT)
            .ok_or(Shortage::OutOfMemory)?;
        let mut state = lock(&self.state);
        let kept = state.classes.as_mut().and_then(|classes| {
            bytes = Classes::size_for(bytes);
            classes.take(bytes as u64)
        });
        let range = match kept.or_else(|| state.free.take(bytes as u64)) {
            Some(range) => range,
            None => {
                let shortage = self.grow(&mut state, bytes).err();
                shortage.inspect(|_| state.release_class_blocks(true));
                (state.free.take(bytes as u64)).ok_or(shortage.unwrap_or(Shortage::OutOfMemory))?
            }
        };
        let chunk = state
            .chunk_at(range.start)
            .ok_or(Shortage::OutOfMemory)?
            .clone();
        chunk.is_in_demand.store(true, Ordering::Relaxed);
        state.live += bytes;
        state.peak_live = state.peak_live.max(state.live);
        Ok(Block {
            range,
            chunk,
            arena: Arc::downgrade(self),
        })
    }

    /// Grows by a quarter, so that chunks are few and little of the last one goes unused.
    fn grow(&self, state: &mut State, needed: usize) -> Result<(), Shortage> {
        let (limit, reserved) = (&self.budget.limit, &self.budget.reserved);
        let allowed = limit
            .load(Ordering::Relaxed)
            .saturating_sub(reserved.load(Ordering::Relaxed));
        // A replacement arena starts with room for the peak of the one that it replaces.
        let share = match state.size() {
            0 => state.peak_live + state.peak_live / 4,
            size => size / 4,
        };
        let wanted = needed
            .max(share)
            .checked_next_multiple_of(GRANULE)
            .ok_or(Shortage::OutOfMemory)?;
        // Near the limit, leave room for the runner's other arenas.
        let bytes = wanted.min(needed.max(allowed / 2 / ALIGNMENT * ALIGNMENT));
        if bytes > allowed {
            return Err(Shortage::OverBudget);
        }
        let allocate = |bytes| raw::allocate(bytes).map(|start| (start, bytes));
        let (start, bytes) =
            (allocate(bytes).or_else(|_| allocate(needed))).map_err(|_| Shortage::OutOfMemory)?;
        reserved.fetch_add(bytes, Ordering::Relaxed);
        let range = start..start + bytes as u64;
        state.free.give(range.clone(), &range);
        state.chunks.push(Arc::new(Chunk {
            range,
            budget: self.budget.clone(),
            pending: Mutex::default(),
            is_in_demand: AtomicBool::new(true),
        }));
        Ok(())
    }

    fn trim(&self) {
        let mut state = lock(&self.state);
        state.release_class_blocks(true);
        state.release_chunks(|_| false);
    }

    /// Between two steps, releases the blocks and chunks that the current shapes no longer use.
    pub(crate) fn tidy(&self) {
        let mut state = lock(&self.state);
        state.release_class_blocks(false);
        if state.size() > state.peak_live + state.peak_live / 2 + GRANULE {
            state.release_chunks(|chunk| chunk.is_in_demand.load(Ordering::Relaxed));
        }
        (state.chunks.iter()).for_each(|chunk| chunk.is_in_demand.store(false, Ordering::Relaxed));
    }

    /// An empty arena to replace this one, if this exceeds 1.25 times its peak by more than a chunk.
    pub(crate) fn replacement(&self) -> Option<Arc<Self>> {
        let MemoryUse {
            arena,
            peak_live,
            largest_chunk,
            ..
        } = self.memory();
        (arena > peak_live + peak_live / 4 + largest_chunk).then(|| {
            let replacement = Self::new(&self.budget);
            lock(&replacement.state).peak_live = peak_live;
            replacement
        })
    }

    pub(crate) fn memory(&self) -> MemoryUse {
        let state = lock(&self.state);
        MemoryUse {
            reserved: self.budget.reserved.load(Ordering::Relaxed),
            arena: state.size(),
            peak_live: state.peak_live,
            largest_chunk: state
                .chunks
                .iter()
                .map(|chunk| chunk.bytes())
                .max()
                .unwrap_or(0),
        }
    }
}
