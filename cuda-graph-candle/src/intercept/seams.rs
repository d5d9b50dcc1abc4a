//! Keeps a step that is to be optimised in a form that fuses well.
//!
//! Nothing here is needed for right results. It looks only at the order of the step's calls, so
//! every call of one step is cut alike.

use std::sync::Arc;

use rustc_hash::FxHashSet;

use crate::memory::arena::Block;

/// Short enough for the device to start early.
const FIRST_PIECE: usize = 24;
const USUAL_PIECE: usize = 160;
/// Each time a piece is overdue by this many ops, one more tensor may be alive at its end.
const PATIENCE: usize = 24;

#[derive(Default)]
pub(super) struct Seams {
    /// Allocations less frees, now and at the lowest since the piece began.
    live: isize,
    lowest: isize,
    /// The blocks that have been allocated since the last op that cannot be fused.
    young: FxHashSet<u64>,
    /// Older ones that have been freed. A fused kernel may read them at any time, so its results
    /// must not get their memory.
    held: Vec<Arc<Block>>,
}

impl Seams {
    pub(super) fn note_allocation(&mut self, address: u64) {
        self.live += 1;
        self.young.insert(address);
    }

    pub(super) fn note_free(&mut self, address: u64, block: Option<&Arc<Block>>) {
        self.live -= 1;
        self.lowest = self.lowest.min(self.live);
        if !self.young.remove(&address) {
            self.held.extend(block.cloned());
        }
    }

    /// Nothing before this point is fused with anything after it.
    pub(super) fn note_barrier(&mut self) {
        self.young.clear();
        self.held.clear();
    }

    pub(super) fn start_piece(&mut self) {
        self.note_barrier();
        self.lowest = self.live;
    }

    /// Whether a piece with `waiting` ops should end here, after `launched` others. Few tensors are
    /// alive between two layers, and that is where a cut prevents the least fusion.
    pub(super) fn should_cut(&self, waiting: usize, launched: usize) -> bool {
        let length = (FIRST_PIECE + launched / 3)
            .min(USUAL_PIECE)
            .max(launched / 16);
        let Some(overdue) = waiting.checked_sub(length) else {
            return false;
        };
        self.live - self.lowest <= (overdue / PATIENCE).cast_signed()
            || overdue > 4 * length.max(USUAL_PIECE)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pieces_end_between_layers() {
        let (mut seams, mut cuts) = (Seams::default(), Vec::new());
        let (mut waiting, mut launched) = (0, 0);
        for _layer in 0..12 {
            for op in 0..40 {
                if seams.should_cut(waiting, launched) {
                    cuts.push(op);
                    launched += std::mem::take(&mut waiting);
                    seams.start_piece();
                }
                seams.note_allocation(op);
                waiting += 1;
            }
            (0..40).for_each(|op| seams.note_free(op, None));
        }
        assert!(
            cuts.len() >= 4 && cuts.iter().all(|&op| op == 0),
            "{cuts:?}"
        );
    }
}
