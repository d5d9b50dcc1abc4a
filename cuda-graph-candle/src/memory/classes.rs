//! Freed blocks, kept by size and handed out lowest first.
//!
//! A step's tensors of fixed size then get the same addresses at every call, whatever happens to
//! those that grow, and their nodes need no patch.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::ops::Range;

use rustc_hash::FxHashMap;

/// With this many, a block is at most a quarter larger than was asked for.
const SIZES_PER_DOUBLING: usize = 4;

#[derive(Debug, Default)]
pub(crate) struct Classes(FxHashMap<u64, Class>);

#[derive(Debug, Default)]
struct Class {
    starts: BinaryHeap<Reverse<u64>>,
    is_in_demand: bool,
}

impl Classes {
    /// The size of the class that `bytes` falls in. It keeps the alignment of `bytes`.
    pub(crate) fn size_for(bytes: usize) -> usize {
        let step = bytes.next_power_of_two() / (2 * SIZES_PER_DOUBLING);
        bytes.next_multiple_of(step.max(1))
    }

    pub(crate) fn take(&mut self, size: u64) -> Option<Range<u64>> {
        let class = self.0.entry(size).or_default();
        class.is_in_demand = true;
        class.starts.pop().map(|Reverse(start)| start..start + size)
    }

    pub(crate) fn give(&mut self, block: Range<u64>) {
        let class = self.0.entry(block.end - block.start).or_default();
        class.starts.push(Reverse(block.start));
    }

    /// Gives up `all` blocks, or those of the sizes that nobody has asked for since the last time.
    pub(crate) fn release(&mut self, all: bool) -> Vec<Range<u64>> {
        let mut released = Vec::new();
        self.0.retain(|size, class| {
            let stays = std::mem::take(&mut class.is_in_demand) && !all;
            if !stays {
                released.extend(
                    class
                        .starts
                        .drain()
                        .map(|Reverse(start)| start..start + size),
                );
            }
            stays
        });
        released
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_class_is_aligned_and_at_most_a_quarter_too_large() {
        for bytes in (256..=1 << 20).step_by(256) {
            let size = Classes::size_for(bytes);
            assert!(
                size.is_multiple_of(256) && (bytes..=bytes + bytes / 4).contains(&size),
                "{bytes}"
            );
        }
    }

    #[test]
    fn the_lowest_block_comes_first_and_idle_sizes_go() {
        let mut classes = Classes::default();
        [30..40, 10..20, 50..55]
            .into_iter()
            .for_each(|block| classes.give(block));
        assert_eq!(classes.take(10), Some(10..20));
        assert_eq!(classes.release(false).pop(), Some(50..55));
        assert_eq!(classes.release(false).pop(), Some(30..40));
        assert_eq!(classes.take(10), None);
    }
}
