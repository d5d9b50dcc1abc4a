//! The table of what candle has allocated, and of what graphs need kept.
//!
//! A step *watches* its context while it is traced. Whatever is freed in that time is held for it,
//! since an op that has not been launched may use it. It lets go after each piece. A graph that will
//! be replayed first *pins* what it uses. Freeing something pinned or held only marks the pin, and
//! the real release happens when the pin's last owner lets go. One lock covers the table and the
//! watches, so a free comes either before a watch's end, and is held, or after it, and finds the pin.

use std::collections::hash_map::Entry::Occupied;
use std::ops::Range;
use std::sync::{Arc, PoisonError, Weak};

#[cfg(all(test, cuda_graph_loom))]
use loom::sync::{Mutex, MutexGuard, atomic};
use rustc_hash::FxHashMap;
#[cfg(not(all(test, cuda_graph_loom)))]
use std::sync::{Mutex, MutexGuard, atomic};

/// Something that can be freed while a graph needs it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Resource {
    Memory(u64),
    /// A module or a library's handle. A node does not show which it uses, so all count as used.
    Library(usize),
    Generator(usize),
    /// One of NCCL's. It is entered when a step first uses it.
    Communicator(usize),
}

/// Keeps a resource from being released. `C` keeps its context alive, and dropping `R` releases it.
pub(crate) struct Pin<C, R> {
    release: Mutex<R>,
    pub(crate) context: C,
    pub(crate) resource: Resource,
    bytes: u64,
    is_freed: atomic::AtomicBool,
}

impl<C, R> Pin<C, R> {
    /// Whether its owner has let go, so that only pins keep it.
    pub(crate) fn is_freed(&self) -> bool {
        self.is_freed.load(atomic::Ordering::Acquire)
    }

    pub(crate) fn release(&self) -> MutexGuard<'_, R> {
        lock(&self.release)
    }

    /// The address or the handle by which calls name it.
    pub(crate) fn word(&self) -> u64 {
        match self.resource {
            Resource::Memory(address) => address,
            Resource::Library(handle)
            | Resource::Generator(handle)
            | Resource::Communicator(handle) => handle as u64,
        }
    }

    pub(crate) fn range(&self) -> Range<u64> {
        range_of(self.resource, self.bytes)
    }
}

fn range_of(resource: Resource, bytes: u64) -> Range<u64> {
    match resource {
        Resource::Memory(address) => address..address + bytes,
        _ => 0..0,
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

pub(crate) type Pins<C, R> = Vec<Arc<Pin<C, R>>>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct WatchId(u64);

/// `B` is a block that a capture has handed out in place of an allocation.
pub(crate) struct Table<B, C, R>(Mutex<State<B, C, R>>);

struct State<B, C, R> {
    live: FxHashMap<Resource, Entry<B, C, R>>,
    watches: Vec<Watch<C, R>>,
    next_watch: u64,
}

struct Entry<B, C, R> {
    bytes: u64,
    context_id: usize,
    block: Option<(WatchId, B)>,
    pin: Weak<Pin<C, R>>,
}

struct Watch<C, R> {
    id: WatchId,
    context_id: usize,
    context: C,
    held: Pins<C, R>,
    held_bytes: u64,
}

/// A step that frees something.
pub(crate) struct Freer<'a, B> {
    pub(crate) watch: WatchId,
    /// No other thread has seen the blocks that it has made.
    pub(crate) is_private: bool,
    /// Whether a block's next user would be the step's own runner, and so follow its ops.
    pub(crate) recycles: &'a dyn Fn(&B) -> bool,
}

/// What the caller of [`Table::free`] has to deal with.
pub(crate) struct Freed<B, C, R> {
    /// The block, and whether the freeing step may use it again at once.
    pub(crate) block: Option<(B, bool)>,
    /// If there is one, the resource must be released through it, and not now.
    pub(crate) pin: Option<Arc<Pin<C, R>>>,
}

impl<B, C: Clone, R: Default> Entry<B, C, R> {
    fn pin(&mut self, resource: Resource, context: &C) -> Arc<Pin<C, R>> {
        self.pin.upgrade().unwrap_or_else(|| {
            let pin = Arc::new(Pin {
                release: Mutex::new(R::default()),
                context: context.clone(),
                resource,
                bytes: self.bytes,
                is_freed: atomic::AtomicBool::new(false),
            });
            self.pin = Arc::downgrade(&pin);
            pin
        })
    }

    fn is_plain(&self) -> bool {
        self.block.is_none() && self.pin.strong_count() == 0
    }

    fn is_block_of(&self, watch: Option<WatchId>) -> bool {
        self.block
            .as_ref()
            .is_some_and(|(maker, _)| Some(*maker) == watch)
    }
}

impl<B, C: Clone, R: Default> Table<B, C, R> {
    pub(crate) fn new() -> Self {
        Self(Mutex::new(State {
            live: FxHashMap::default(),
            watches: Vec::new(),
            next_watch: 0,
        }))
    }

    #[inline]
    pub(crate) fn insert(
        &self,
        resource: Resource,
        bytes: u64,
        context_id: usize,
        block: Option<(WatchId, B)>,
    ) {
        let pin = Weak::new();
        // An entry is replaced only if its free went past the hooks. It is dropped outside the lock.
        let _replaced = lock(&self.0).live.insert(
            resource,
            Entry {
                bytes,
                context_id,
                block,
                pin,
            },
        );
    }

    pub(crate) fn contains(&self, resource: Resource) -> bool {
        lock(&self.0).live.contains_key(&resource)
    }

    pub(crate) fn context_of(&self, resource: Resource) -> Option<usize> {
        lock(&self.0)
            .live
            .get(&resource)
            .map(|entry| entry.context_id)
    }

    /// Takes `resource` out if nothing can need it, and gives its context. This is all that eager code
    /// pays for.
    #[inline]
    pub(crate) fn forget(&self, resource: Resource) -> Option<usize> {
        let State { live, watches, .. } = &mut *lock(&self.0);
        match live.entry(resource) {
            Occupied(known) if watches.is_empty() && known.get().is_plain() => {
                Some(known.remove().context_id)
            }
            _ => None,
        }
    }

    /// Takes `resource` out. `by` is the calling thread's step.
    pub(crate) fn free(&self, resource: Resource, by: Option<&Freer<'_, B>>) -> Freed<B, C, R> {
        let mut state = lock(&self.0);
        let Some(mut entry) = state.live.remove(&resource) else {
            return Freed {
                block: None,
                pin: None,
            };
        };
        let context_id = entry.context_id;
        let is_own = by.is_some_and(|by| {
            let is_other =
                |watch: &Watch<C, R>| watch.id != by.watch && watch.context_id == context_id;
            let is_recycled = (entry.block.as_ref()).is_some_and(|(_, block)| (by.recycles)(block));
            entry.pin.strong_count() == 0
                && ((by.is_private && entry.is_block_of(Some(by.watch)))
                    || (is_recycled && !state.watches.iter().any(is_other)))
        });
        for watch in state
            .watches
            .iter_mut()
            .filter(|watch| !is_own && watch.context_id == context_id)
        {
            watch.held.push(entry.pin(resource, &watch.context));
            watch.held_bytes += entry.bytes;
        }
        let pin = entry.pin.upgrade();
        if let Some(pin) = &pin {
            pin.is_freed.store(true, atomic::Ordering::Release);
        }
        let block = entry.block.map(|(_, block)| (block, is_own));
        Freed { block, pin }
    }

    pub(crate) fn watch(&self, context_id: usize, context: C) -> WatchId {
        let mut state = lock(&self.0);
        state.next_watch += 1;
        let (id, held) = (WatchId(state.next_watch), Vec::new());
        state.watches.push(Watch {
            id,
            context_id,
            context,
            held,
            held_bytes: 0,
        });
        id
    }

    /// The blocks that a watch's capture made and that are still allocated.
    pub(crate) fn survivors(&self, watch: WatchId) -> Vec<Range<u64>> {
        let state = lock(&self.0);
        let blocks = state
            .live
            .iter()
            .filter(|(_, entry)| entry.is_block_of(Some(watch)));
        blocks
            .map(|(&resource, entry)| range_of(resource, entry.bytes))
            .collect()
    }

    /// The allocations that the sorted `addresses` lie in, apart from a watch's own blocks.
    pub(crate) fn older_allocations_at(
        &self,
        addresses: &[u64],
        watch: WatchId,
    ) -> Vec<Range<u64>> {
        let has_one = |range: &Range<u64>| {
            let first = addresses.partition_point(|&address| address < range.start);
            addresses
                .get(first)
                .is_some_and(|address| range.contains(address))
        };
        let state = lock(&self.0);
        let older = state
            .live
            .iter()
            .filter(|(_, entry)| !entry.is_block_of(Some(watch)));
        older
            .map(|(&resource, entry)| range_of(resource, entry.bytes))
            .filter(has_one)
            .collect()
    }

    /// The blocks whose ranges [`survivors`](Self::survivors) gives.
    pub(crate) fn blocks_of(&self, watch: WatchId) -> Vec<B>
    where
        B: Clone,
    {
        let state = lock(&self.0);
        let blocks = state.live.values().filter_map(|entry| entry.block.as_ref());
        blocks
            .filter(|(maker, _)| *maker == watch)
            .map(|(_, block)| block.clone())
            .collect()
    }

    /// Ends a watch, and hands over all that was held for it.
    pub(crate) fn unwatch(&self, id: WatchId) -> Pins<C, R> {
        let mut state = lock(&self.0);
        let index = state.watches.iter().position(|watch| watch.id == id);
        index.map_or_else(Vec::new, |index| state.watches.swap_remove(index).held)
    }

    /// Hands over what has been held for a watch so far.
    pub(crate) fn take_held(&self, id: WatchId) -> Pins<C, R> {
        let mut state = lock(&self.0);
        let watch = state.watches.iter_mut().find(|watch| watch.id == id);
        watch.map_or_else(Vec::new, |watch| {
            watch.held_bytes = 0;
            std::mem::take(&mut watch.held)
        })
    }

    /// Whether a watch holds `pin`, and more than `bytes` in all.
    pub(crate) fn holds_beyond(&self, id: WatchId, pin: &Arc<Pin<C, R>>, bytes: u64) -> bool {
        lock(&self.0).watches.iter().any(|watch| {
            watch.id == id
                && watch.held_bytes > bytes
                && watch.held.iter().rev().any(|held| Arc::ptr_eq(held, pin))
        })
    }

    /// Stops holding `pin` for a watch. The caller still has a reference, so the release does not
    /// run under the lock.
    pub(crate) fn excuse(&self, id: WatchId, pin: &Arc<Pin<C, R>>) {
        for watch in (lock(&self.0).watches.iter_mut()).filter(|watch| watch.id == id) {
            if let Some(index) = watch.held.iter().rposition(|held| Arc::ptr_eq(held, pin)) {
                watch.held.swap_remove(index);
                watch.held_bytes -= pin.bytes;
            }
        }
    }

    /// `context` must be that of `resource`.
    pub(crate) fn pin_one(&self, resource: Resource, context: &C) -> Option<Arc<Pin<C, R>>> {
        Some(
            lock(&self.0)
                .live
                .get_mut(&resource)?
                .pin(resource, context),
        )
    }

    /// Pins what `is_used`, whether it is live or held, apart from the watch's own blocks.
    pub(crate) fn pin(
        &self,
        id: WatchId,
        is_used: impl Fn(Resource, Range<u64>) -> bool,
    ) -> Pins<C, R> {
        let State { live, watches, .. } = &mut *lock(&self.0);
        let Some(watch) = watches.iter().find(|watch| watch.id == id) else {
            return Vec::new();
        };
        let held = watch
            .held
            .iter()
            .filter(|pin| is_used(pin.resource, pin.range()));
        let mut pins = Vec::from_iter(held.cloned());
        for (&resource, entry) in live {
            let is_candidate = entry.context_id == watch.context_id && !entry.is_block_of(Some(id));
            if is_candidate && is_used(resource, range_of(resource, entry.bytes)) {
                pins.push(entry.pin(resource, &watch.context));
            }
        }
        pins
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicUsize, Ordering};

    use super::*;

    const WEIGHT: Resource = Resource::Memory(1000);

    /// Counts itself as released when dropped.
    struct Release(Arc<AtomicUsize>);

    impl Drop for Release {
        fn drop(&mut self) {
            self.0.fetch_add(1, Ordering::SeqCst);
        }
    }

    /// Does what the free hook does.
    fn free(
        table: &Table<(), (), Option<Release>>,
        resource: Resource,
        released: &Arc<AtomicUsize>,
    ) {
        let release = Release(released.clone());
        let freed = (table.forget(resource).is_none()).then(|| table.free(resource, None));
        if let Some(pin) = freed.and_then(|freed| freed.pin) {
            *pin.release() = Some(release);
        }
    }

    /// Does what a graph does that will be replayed.
    fn pin_used(
        table: &Table<(), (), Option<Release>>,
        watch: WatchId,
        is_used: impl Fn(Resource, Range<u64>) -> bool,
    ) -> Pins<(), Option<Release>> {
        let pins = table.pin(watch, is_used);
        table.unwatch(watch);
        pins
    }

    #[cfg(not(cuda_graph_loom))]
    #[test]
    fn an_earlier_steps_block_is_reused_at_once_unless_another_step_may_use_it() {
        let table = Table::<(), (), ()>::new();
        let earlier = table.watch(1, ());
        table.unwatch(earlier);
        let by = Freer {
            watch: table.watch(1, ()),
            is_private: true,
            recycles: &|()| true,
        };
        let is_reused = || {
            table.insert(WEIGHT, 100, 1, Some((earlier, ())));
            table.free(WEIGHT, Some(&by)).block == Some(((), true))
        };
        assert!(is_reused() && table.take_held(by.watch).is_empty());
        let other = table.watch(1, ());
        assert!(!is_reused());
        assert_eq!(
            [by.watch, other].map(|id| table.take_held(id).len()),
            [1, 1]
        );
    }

    #[cfg(not(cuda_graph_loom))]
    #[test]
    fn a_watch_counts_the_bytes_that_it_still_holds() {
        let table = Table::<(), (), ()>::new();
        let (watch, elsewhere) = (table.watch(1, ()), table.watch(2, ()));
        let freed = |address| {
            table.insert(Resource::Memory(address), 100, 1, None);
            table.free(Resource::Memory(address), None).pin.unwrap()
        };
        let holds_just = |pin, bytes| {
            table.holds_beyond(watch, pin, bytes - 1) && !table.holds_beyond(watch, pin, bytes)
        };
        let (first, second) = (freed(1000), freed(2000));
        assert!(holds_just(&first, 200) && !table.holds_beyond(elsewhere, &first, 0));
        table.excuse(watch, &first);
        assert!(holds_just(&second, 100) && !table.holds_beyond(watch, &first, 0));
        table.take_held(watch);
        let third = freed(3000);
        assert!(holds_just(&third, 100) && !table.holds_beyond(watch, &second, 0));
    }

    #[cfg(not(cuda_graph_loom))]
    #[test]
    fn only_what_a_capture_uses_outlives_its_watch() {
        let (table, released) = (Table::new(), Arc::default());
        let [unused, elsewhere, own, kept] = [2000, 3000, 4000, 5000].map(Resource::Memory);
        table.insert(WEIGHT, 100, 1, None);
        table.insert(unused, 100, 1, None);
        table.insert(elsewhere, 100, 2, None);
        let watch = table.watch(1, ());
        table.insert(own, 100, 1, Some((watch, ())));
        table.insert(kept, 100, 1, Some((watch, ())));

        assert!(matches!(
            table.free(
                own,
                Some(&Freer {
                    watch,
                    is_private: true,
                    recycles: &|()| false
                })
            ),
            Freed {
                block: Some(((), true)),
                pin: None
            }
        ));
        free(&table, unused, &released);
        free(&table, elsewhere, &released);
        assert_eq!(
            released.load(Ordering::SeqCst),
            1,
            "only the other context's goes at once"
        );
        assert!(
            table
                .survivors(watch)
                .into_iter()
                .eq(std::iter::once(5000..5100))
        );

        let pins = pin_used(&table, watch, |_, range| {
            range.contains(&1099) || range.contains(&5000)
        });
        assert_eq!(
            (
                pins.len(),
                pins[0].is_freed(),
                released.load(Ordering::SeqCst)
            ),
            (1, false, 2)
        );
        free(&table, WEIGHT, &released);
        assert_eq!(
            (pins[0].is_freed(), released.load(Ordering::SeqCst)),
            (true, 2)
        );
        drop(pins);
        assert_eq!(released.load(Ordering::SeqCst), 3);
    }

    #[cfg(cuda_graph_loom)]
    #[test]
    fn loom_a_free_from_another_thread_never_slips_past_the_scan() {
        loom::model(|| {
            let (table, released) = (Arc::new(Table::new()), Arc::<AtomicUsize>::default());
            table.insert(WEIGHT, 100, 1, None);
            let watch = table.watch(1, ());
            let dropper = loom::thread::spawn({
                let (table, released) = (table.clone(), released.clone());
                move || free(&table, WEIGHT, &released)
            });
            let pins = pin_used(&table, watch, |_, range| range.contains(&1000));
            dropper.join().unwrap();
            assert_eq!((pins.len(), released.load(Ordering::SeqCst)), (1, 0));
            assert!(pins[0].is_freed());
            drop(pins);
            assert_eq!(released.load(Ordering::SeqCst), 1);
        });
    }

    #[cfg(cuda_graph_loom)]
    #[test]
    fn loom_a_free_waits_for_a_new_graph_while_an_old_one_lets_go() {
        loom::model(|| {
            let (table, released) = (Arc::new(Table::new()), Arc::<AtomicUsize>::default());
            table.insert(WEIGHT, 100, 1, None);
            let old = pin_used(&table, table.watch(1, ()), |_, _| true);
            let (abandoned, watch) = (table.watch(1, ()), table.watch(1, ()));
            let dropper = loom::thread::spawn({
                let (table, released) = (table.clone(), released.clone());
                move || free(&table, WEIGHT, &released)
            });
            let evictor = loom::thread::spawn({
                let table = table.clone();
                move || {
                    table.unwatch(abandoned);
                    drop(old);
                }
            });
            let new = pin_used(&table, watch, |_, _| true);
            dropper.join().unwrap();
            evictor.join().unwrap();
            assert_eq!((new.len(), released.load(Ordering::SeqCst)), (1, 0));
            drop(new);
            assert_eq!(released.load(Ordering::SeqCst), 1);
        });
    }
}
