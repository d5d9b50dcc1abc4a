//! The arenas that one step allocates from.

use std::sync::Arc;

use super::arena::{Arena, Block, Budget, Shortage};
use super::staging::SLOT_BYTES;

/// Larger tensors get no size classes: their kernels take so long that an extra patch does not
/// matter.
const LARGEST_SMALL: usize = 1 << 20;

#[derive(Clone)]
pub(crate) struct Pools {
    /// Apart from the others, so that a slot is never part of a block that the piece has used.
    slots: Arc<Arena>,
    /// Apart from the large ones, so that a small tensor never keeps a large chunk allocated.
    small: Arc<Arena>,
    large: Arc<Arena>,
    pub(crate) staging: Arc<Arena>,
    /// For what optimised kernels pass to each other, while the others hold what candle has asked for.
    pub(crate) workspace: Arc<Arena>,
}

impl Pools {
    /// For steps that are traced at every call.
    pub(crate) fn for_pieces(budget: &Arc<Budget>) -> Self {
        Self {
            slots: Arena::with_classes(budget),
            small: Arena::with_classes(budget),
            large: Arena::new(budget),
            staging: Arena::new(budget),
            workspace: Arena::new(budget),
        }
    }

    /// For graphs that are built once, where only tight packing counts. Each has to keep its slots
    /// and its staging blocks.
    pub(crate) fn for_graphs(budget: &Arc<Budget>) -> Self {
        let constants = Arena::new(budget);
        Self {
            slots: constants.clone(),
            small: Arena::new(budget),
            large: Arena::new(budget),
            staging: constants,
            workspace: Arena::new(budget),
        }
    }

    /// For a graph that leaves its results in its arenas, where any other graph would overwrite
    /// them.
    pub(crate) fn with_own_temporaries(&self, budget: &Arc<Budget>) -> Self {
        Self {
            small: Arena::new(budget),
            large: Arena::new(budget),
            workspace: Arena::new(budget),
            ..self.clone()
        }
    }

    /// Replaces the arenas that have grown in chunks too small for the steps that came later, and
    /// returns whether there was one.
    pub(crate) fn renew(&mut self) -> bool {
        let renew = |arena: &mut Arc<Arena>| arena.replacement().map(|new| *arena = new).is_some();
        renew(&mut self.small) | renew(&mut self.large) | renew(&mut self.workspace)
    }

    pub(crate) fn temporaries(&self) -> [&Arc<Arena>; 3] {
        [&self.small, &self.large, &self.workspace]
    }

    fn arenas(&self) -> [&Arc<Arena>; 5] {
        [
            &self.slots,
            &self.small,
            &self.large,
            &self.staging,
            &self.workspace,
        ]
    }

    pub(crate) fn allocate(&self, bytes: usize) -> Result<Block, Shortage> {
        let arena = match bytes {
            _ if bytes <= SLOT_BYTES => &self.slots,
            ..=LARGEST_SMALL => &self.small,
            _ => &self.large,
        };
        arena.allocate(bytes)
    }

    pub(crate) fn has_made(&self, block: &Block) -> bool {
        self.arenas().into_iter().any(|arena| block.is_from(arena))
    }

    pub(crate) fn tidy(&self) {
        self.arenas().into_iter().for_each(|arena| arena.tidy());
    }
}
