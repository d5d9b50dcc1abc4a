//! Lays out the workspace, so that slots that are never live together share memory.

use std::ops::Range;

use super::{ALIGNMENT, Home, Region, Step};

/// Sets the offset of each workspace slot, and returns the size of the workspace.
pub(super) fn lay_out(steps: &[Step], slots: &mut [Region]) -> usize {
    let mut lives = Lives {
        of_slot: vec![None; slots.len()],
        now: 0,
    };
    lives.walk(steps);
    let mut wanted = Vec::new();
    let mut offsets = Vec::new();
    for (region, life) in slots.iter_mut().zip(lives.of_slot) {
        if let (Home::Workspace { offset }, Some(life)) = (&mut region.home, life) {
            wanted.push((life, region.bytes.next_multiple_of(ALIGNMENT)));
            offsets.push(offset);
        }
    }
    let placed = place(&wanted);
    for (offset, bytes) in offsets.into_iter().zip(&placed) {
        *offset = bytes.start;
    }
    extent(&placed)
}

pub(crate) fn extent(placed: &[Range<usize>]) -> usize {
    placed.iter().map(|bytes| bytes.end).max().unwrap_or(0)
}

/// A small slot can split the gap that a large one has left, so that the next large one misses it.
/// So this also tries the small ones in a part of their own, and takes the smaller layout.
pub(crate) fn place(wanted: &[(Range<usize>, usize)]) -> Vec<Range<usize>> {
    let limit = wanted.iter().map(|(_, size)| size / 16).max().unwrap_or(0);
    let mut apart = vec![0..0; wanted.len()];
    for is_large in [true, false] {
        let (indices, part): (Vec<_>, Vec<_>) = (wanted.iter().cloned().enumerate())
            .filter(|(_, (_, size))| (*size > limit) == is_large)
            .unzip();
        let base = extent(&apart);
        for (index, bytes) in indices.into_iter().zip(first_fit(&part)) {
            apart[index] = base + bytes.start..base + bytes.end;
        }
    }
    std::cmp::min_by_key(first_fit(wanted), apart, |placed| extent(placed))
}

/// The steps, numbered in order, during which each slot must keep its contents.
struct Lives {
    of_slot: Vec<Option<Range<usize>>>,
    now: usize,
}

impl Lives {
    fn walk(&mut self, steps: &[Step]) {
        for step in steps {
            let start = self.now;
            self.now += 1;
            for slot in step.slots() {
                self.of_slot[slot.0].get_or_insert(start..start).end = self.now;
            }
            if !matches!(step, Step::Together(_)) {
                step.bodies().iter().for_each(|body| self.walk(body));
            }
            if let Step::Loop { .. } = step {
                // What comes from before a loop and is used in it is used again by the next pass.
                let crosses = |life: &&mut Range<usize>| life.start < start && life.end > start;
                self.of_slot
                    .iter_mut()
                    .flatten()
                    .filter(crosses)
                    .for_each(|life| life.end = self.now);
            }
        }
    }
}

/// Gives each `(life, size)` the lowest range of bytes that is free throughout its life.
fn first_fit(wanted: &[(Range<usize>, usize)]) -> Vec<Range<usize>> {
    let mut order: Vec<_> = (0..wanted.len()).collect();
    // Among slots whose lives start together, the longest-lived go lowest, which leaves fewer
    // holes.
    order.sort_by_key(|&index| {
        (
            wanted[index].0.start,
            std::cmp::Reverse(wanted[index].0.end),
        )
    });
    let mut placed = vec![0..0; wanted.len()];
    // In order of offset.
    let mut live: Vec<usize> = Vec::new();
    for index in order {
        let (life, size) = &wanted[index];
        live.retain(|&other| wanted[other].0.end > life.start);
        let (mut offset, mut position) = (0, 0);
        while position < live.len() && placed[live[position]].start < offset + size {
            offset = placed[live[position]].end;
            position += 1;
        }
        placed[index] = offset..offset + size;
        live.insert(position, index);
    }
    placed
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn overlap(a: &Range<usize>, b: &Range<usize>) -> bool {
        a.start.max(b.start) < a.end.min(b.end)
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn slots_that_are_live_together_never_overlap(slots in vec((0..20_usize, 1..8_usize, 0..64_usize), 0..40)) {
            let wanted: Vec<_> = slots.iter().map(|&(start, len, size)| (start..start + len, size)).collect();
            let placed = place(&wanted);
            for a in 0..wanted.len() {
                prop_assert_eq!(placed[a].len(), wanted[a].1);
                for b in 0..a {
                    prop_assert!(!(overlap(&wanted[a].0, &wanted[b].0) && overlap(&placed[a], &placed[b])));
                }
            }
        }
    }
}
