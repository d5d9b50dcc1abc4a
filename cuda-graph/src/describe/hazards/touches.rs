//! An index of accesses, which finds those that a new one has to be ordered with.
//!
//! Accesses to exactly the same bytes form a *group*. The index holds no race, so a group's writes
//! are ordered with all else in it. A new access is thus ordered with the whole of a group if it is
//! with the nearest write on either side, and with whatever conflicts with it between those two.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::iter;
use std::sync::Arc;

use rustc_hash::FxHashMap;

use crate::Access;
use crate::node::Footprint;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Mode {
    Read,
    Write,
    Accumulate,
}

impl Mode {
    const ALL: [Self; 3] = [Self::Read, Self::Write, Self::Accumulate];

    pub(super) fn of(access: &Access) -> Self {
        match (access.writes, access.is_atomic) {
            (_, true) => Self::Accumulate,
            (true, _) => Self::Write,
            _ => Self::Read,
        }
    }

    fn conflicts_with(self, other: Self) -> bool {
        self != other || self == Self::Write
    }
}

/// One allocation within one stretch of the graph. Accesses to different areas never race.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Area {
    pub(super) stretch: usize,
    pub(super) memory: u64,
    /// The node that allocates it, if it is a temporary.
    pub(super) alloc: Option<usize>,
}

/// One access of one step, as the index holds it.
pub(super) struct Touch {
    pub(super) area: Area,
    /// Never empty.
    pub(super) footprint: Footprint,
    pub(super) mode: Mode,
    pub(super) step: usize,
}

/// Touches of one area and mode whose spans have the same base-2 logarithm, their *scale*. Those
/// that overlap a range start within a known distance of it. The three are packed in one word.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Shelf(u64);

impl Shelf {
    fn new(area: u64, mode: Mode, scale: u32) -> Self {
        Self(area << 8 | (mode as u64) << 6 | u64::from(scale))
    }
}

/// A footprint stored in half the bytes. A large index's speed depends on the size of its keys.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
struct Group {
    offset: usize,
    width: usize,
    rows: Option<Arc<Footprint>>,
}

impl Group {
    fn of(footprint: Footprint) -> Self {
        Self {
            offset: footprint.offset,
            width: footprint.width,
            rows: (!footprint.is_one_row()).then(|| Arc::new(footprint)),
        }
    }

    fn footprint(&self) -> Footprint {
        (self.rows.as_deref().copied()).unwrap_or(Footprint::row(self.offset, self.width))
    }
}

type Key = (Shelf, Group, usize);

struct Shelves {
    id: u64,
    touches: usize,
    /// For each mode, a bit for each scale that has been used.
    scales: [u64; Mode::ALL.len()],
}

#[derive(Default)]
pub(super) struct Touches {
    areas: FxHashMap<Area, Shelves>,
    next_id: u64,
    /// How often each step makes each touch.
    counts: BTreeMap<Key, u32>,
}

impl Touch {
    fn scale(&self) -> u32 {
        self.footprint.span().len().ilog2()
    }

    fn key(&self, area: u64) -> Key {
        let shelf = Shelf::new(area, self.mode, self.scale());
        (shelf, Group::of(self.footprint), self.step)
    }
}

impl Touches {
    pub(super) fn insert(&mut self, touch: &Touch) {
        self.next_id += 1;
        let shelves = self.areas.entry(touch.area).or_insert(Shelves {
            id: self.next_id,
            touches: 0,
            scales: Default::default(),
        });
        shelves.touches += 1;
        shelves.scales[touch.mode as usize] |= 1 << touch.scale();
        *self.counts.entry(touch.key(shelves.id)).or_default() += 1;
    }

    pub(super) fn remove(&mut self, touch: &Touch) {
        let Some(shelves) = self.areas.get_mut(&touch.area) else {
            return;
        };
        match self.counts.entry(touch.key(shelves.id)) {
            Entry::Vacant(_) => return,
            Entry::Occupied(count) if *count.get() == 1 => _ = count.remove(),
            Entry::Occupied(mut count) => *count.get_mut() -= 1,
        }
        shelves.touches -= 1;
        if shelves.touches == 0 {
            self.areas.remove(&touch.area);
        }
    }

    /// The step of a touch that conflicts with `touch`, and `is_unordered` with it.
    pub(super) fn find_race(
        &self,
        touch: &Touch,
        is_unordered: impl Fn(usize) -> bool,
    ) -> Option<usize> {
        let shelves = self.areas.get(&touch.area)?;
        let races = |step: &usize| {
            super::count_work();
            is_unordered(*step)
        };
        for mode in (Mode::ALL.into_iter()).filter(|mode| mode.conflicts_with(touch.mode)) {
            for scale in set_bits(shelves.scales[mode as usize]) {
                let [shelf, writes] = [mode, Mode::Write].map(|m| Shelf::new(shelves.id, m, scale));
                for group in self.overlapping(shelf, scale, touch.footprint) {
                    let before = self.latest_before(writes, group, touch.step);
                    let after = self.steps_from(writes, group, touch.step).next();
                    let racing = match mode {
                        Mode::Write => before.into_iter().chain(after).find(races),
                        _ => (self.steps_from(shelf, group, before.unwrap_or(0)))
                            .take_while(|&step| after.is_none_or(|after| step < after))
                            .find(races),
                    };
                    if racing.is_some() {
                        return racing;
                    }
                }
            }
        }
        None
    }

    /// The groups on `shelf` that share a byte with `footprint`.
    fn overlapping(
        &self,
        shelf: Shelf,
        scale: u32,
        footprint: Footprint,
    ) -> impl Iterator<Item = &Group> {
        let (span, longest) = (footprint.span(), usize::MAX >> (usize::BITS - 1 - scale));
        let first = Footprint::row(span.start.saturating_sub(longest - 1), 0);
        let mut from = (shelf, Group::of(first), 0);
        let near = iter::from_fn(move || {
            let ((found, group, _), _) = self.counts.range(&from..).next()?;
            super::count_work();
            from = (shelf, group.clone(), usize::MAX);
            (*found == shelf && group.offset < span.end).then_some(group)
        });
        near.filter(move |group| group.footprint().overlaps(&footprint))
    }

    fn latest_before(&self, shelf: Shelf, group: &Group, step: usize) -> Option<usize> {
        let (key, _) = self
            .counts
            .range(..(shelf, group.clone(), step))
            .next_back()?;
        ((key.0, &key.1) == (shelf, group)).then_some(key.2)
    }

    fn steps_from(&self, shelf: Shelf, group: &Group, step: usize) -> impl Iterator<Item = usize> {
        let keys = self.counts.range((shelf, group.clone(), step)..);
        keys.map_while(move |(key, _)| ((key.0, &key.1) == (shelf, group)).then_some(key.2))
    }
}

fn set_bits(mut bits: u64) -> impl Iterator<Item = u32> {
    iter::from_fn(move || {
        let lowest = (bits != 0).then(|| bits.trailing_zeros())?;
        bits &= bits - 1;
        Some(lowest)
    })
}
