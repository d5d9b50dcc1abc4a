//! Lets go of what node updates have replaced.

use std::collections::{BTreeMap, VecDeque};

use crate::Result;

pub(crate) const MAX_SUPERSEDED: usize = 8;

/// A point in the device's work.
pub(crate) trait Fence {
    /// Whether the device has passed it. In doubt the answer is no.
    fn has_passed(&self) -> bool;
    fn wait(&self) -> Result<()>;
}

/// Replaced owners, each held until the last launch that could use it has ended. `K` names the
/// place that an owner had, such as its node.
///
/// An executable's launches run in order, so fences pass from the front. An update first calls
/// `make_room`, which may fail, then the driver, and then `retire`, which cannot fail. Both take the
/// latest launch, or `None` if that is known to have ended.
pub(crate) struct Retirement<F, K, T> {
    waiting: VecDeque<(F, BTreeMap<K, T>)>,
}

impl<F, K, T> Default for Retirement<F, K, T> {
    fn default() -> Self {
        Self {
            waiting: VecDeque::new(),
        }
    }
}

impl<F: Fence + PartialEq, K: Ord, T> Retirement<F, K, T> {
    pub(crate) fn len(&self) -> usize {
        self.waiting.iter().map(|(_, owners)| owners.len()).sum()
    }

    /// Drops the owners whose launches have ended, and says whether there were any.
    #[inline]
    pub(crate) fn sweep(&mut self) -> bool {
        let before = self.waiting.len();
        while self
            .waiting
            .front()
            .is_some_and(|(fence, _)| fence.has_passed())
        {
            self.waiting.pop_front();
        }
        self.waiting.len() < before
    }

    /// Waits for the oldest launch if the queue is full.
    pub(crate) fn make_room(&mut self, latest: Option<&F>) -> Result<()> {
        if self.waiting.len() >= MAX_SUPERSEDED
            && self.waiting.back().map(|(fence, _)| fence) != latest
        {
            self.waiting[0].0.wait()?;
            self.sweep();
        }
        Ok(())
    }

    pub(crate) fn retire(&mut self, latest: Option<F>, place: K, owners: T) {
        match (latest, self.waiting.back_mut()) {
            (None, _) => {}
            // If the place has been replaced since that launch already, these were never launched.
            (Some(latest), Some((fence, batch))) if *fence == latest => {
                _ = batch.entry(place).or_insert(owners)
            }
            (Some(latest), _) => self
                .waiting
                .push_back((latest, BTreeMap::from([(place, owners)]))),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;
    use std::rc::Rc;

    use proptest::prelude::*;

    use super::*;

    /// The end of launch number `launch`, on a device that has finished `finished` of them.
    #[derive(Clone, PartialEq)]
    struct Launch {
        launch: usize,
        finished: Rc<Cell<usize>>,
    }

    impl Fence for Launch {
        fn has_passed(&self) -> bool {
            self.finished.get() >= self.launch
        }

        fn wait(&self) -> Result<()> {
            self.finished.set(self.finished.get().max(self.launch));
            Ok(())
        }
    }

    proptest! {
        #![proptest_config(crate::seeded(256))]

        #[test]
        fn owners_outlive_their_launches_and_few_outlive_them_by_long(
            steps in prop::collection::vec((0..8_u8, 0..3_usize), 0..300),
        ) {
            let finished = Rc::new(Cell::new(0));
            let mut queue = Retirement::default();
            let (mut launched, mut replaced) = (0, Vec::new());
            // For each place, the last launch that has used what is there now.
            let mut last_use = [0; 3];
            for (step, place) in steps {
                match step {
                    0..=2 => {
                        launched += 1;
                        last_use = [launched; 3];
                    }
                    3 => finished.set((finished.get() + 1).min(launched)),
                    4..=6 => {
                        let owner = Rc::new(());
                        replaced.push((std::mem::take(&mut last_use[place]), Rc::downgrade(&owner)));
                        let fence = Launch { launch: launched, finished: finished.clone() };
                        queue.make_room(Some(&fence)).unwrap();
                        queue.retire(Some(fence), place, owner);
                    }
                    _ => {
                        queue.sweep();
                        let needed = replaced.iter().filter(|(last, _)| *last > finished.get());
                        prop_assert_eq!(queue.len(), needed.count());
                    }
                }
                prop_assert!(queue.waiting.len() <= MAX_SUPERSEDED);
                for (last, owner) in &replaced {
                    prop_assert!(*last <= finished.get() || owner.strong_count() == 1);
                }
            }
        }
    }
}
