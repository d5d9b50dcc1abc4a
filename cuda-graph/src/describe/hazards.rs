//! Finds races between nodes, and temporaries that are used while they are not allocated.
//!
//! Operations are checked one at a time, each against those before it, so a node update checks only
//! what it brings. [`Touches`] picks the few nodes that an access has to be ordered with, and
//! [`Precedence`] says whether it is.

mod precedence;
mod touches;

use rustc_hash::{FxHashMap, FxHashSet};

use self::precedence::Precedence;
use self::touches::{Area, Mode, Touch, Touches};
use super::{Description, Op, Schedule, Scope};
use crate::node::Kind;
use crate::{Access, Error, Problem, Result};

/// Returns the first node that uses another graph's temporary, as only a child may.
pub(crate) fn check_accesses(
    description: &Description,
    schedule: &Schedule,
) -> Result<Option<usize>> {
    let mut ops = description.ops();
    if schedule.is_sequential && !ops.any(|op| op.accesses.iter().any(Access::is_temporary)) {
        return Ok(None);
    }
    let precedence = Precedence::new(description, schedule);
    let is_contested = contested(description, &precedence);
    Ok(Checker::of(description, precedence, |index| is_contested[index])?.borrower)
}

/// For each node, whether it may race: it has an access in a run of overlapping accesses, all in
/// one stretch, of which at least one writes. Ruling the other nodes out by a sort is far cheaper
/// than indexing them.
fn contested(description: &Description, precedence: &Precedence) -> Vec<bool> {
    let mut spans = Vec::with_capacity(description.nodes.len());
    for (index, node) in description.nodes.iter().enumerate() {
        if let Some(stretch) = precedence.stretch(index) {
            spans.extend(node.ops().flat_map(|op| &op.accesses).map(|access| {
                let span = access.footprint.span();
                (
                    (stretch, access.serial()),
                    span.start,
                    span.end,
                    access.writes,
                    index,
                )
            }));
        }
    }
    spans.sort_unstable();
    let (mut is_contested, mut rest) = (vec![false; description.nodes.len()], &spans[..]);
    while let Some(&(area, _, mut reach, ..)) = rest.first() {
        let overlapping = rest[1..].iter().take_while(|&&(other, start, end, ..)| {
            let overlaps = other == area && start < reach;
            reach = reach.max(end);
            overlaps
        });
        let (run, later) = rest.split_at(1 + overlapping.count());
        if run.len() > 1 && run.iter().any(|&(.., writes, _)| writes) {
            run.iter()
                .for_each(|&(.., index)| is_contested[index] = true);
        }
        rest = later;
    }
    is_contested
}

/// The nodes between which a temporary exists.
#[derive(Clone, Copy)]
struct Life {
    alloc: usize,
    free: Option<usize>,
}

/// Holds the accesses of one description, which are free of races, and checks new ones against
/// them. It must not be used again after an error.
pub(crate) struct Checker {
    precedence: Precedence,
    touches: Touches,
    /// By the scope that allocates it, since a child that is added twice has the same serials.
    lives: FxHashMap<(Scope, u64), Life>,
    own_temporaries: FxHashSet<u64>,
    /// The first node that uses another graph's temporary.
    borrower: Option<usize>,
}

fn dead_temporary(description: &Description, index: usize) -> Error {
    Problem::DeadTemporary.at(description.name(index))
}

impl Checker {
    pub(crate) fn new(description: &Description, schedule: &Schedule) -> Result<Self> {
        Self::of(description, Precedence::new(description, schedule), |_| {
            true
        })
    }

    /// Looks for races only among the nodes that `may_race`.
    fn of(
        description: &Description,
        precedence: Precedence,
        may_race: impl Fn(usize) -> bool,
    ) -> Result<Self> {
        let mut checker = Self {
            precedence,
            touches: Touches::default(),
            lives: FxHashMap::default(),
            own_temporaries: FxHashSet::default(),
            borrower: None,
        };
        let order = Vec::from_iter(checker.precedence.nodes());
        for &index in &order {
            checker.note_life(description, index)?;
        }
        for &index in &order {
            for op in description.nodes[index].ops() {
                checker.check_lives(description, index, op)?;
                if may_race(index) {
                    checker.check_races(description, index, op)?;
                }
            }
        }
        Ok(checker)
    }

    /// Refuses the use of another graph's temporary.
    pub(crate) fn require_complete(&self, description: &Description) -> Result<()> {
        (self.borrower).map_or(Ok(()), |index| Err(dead_temporary(description, index)))
    }

    fn note_life(&mut self, description: &Description, index: usize) -> Result<()> {
        let node = &description.nodes[index];
        let key = || (node.scope, node.op.accesses[0].serial());
        match node.op.kind() {
            Kind::Alloc => {
                let (alloc, free) = (index, None);
                self.lives.insert(key(), Life { alloc, free });
                self.own_temporaries.insert(key().1);
            }
            Kind::Free => match self.lives.get_mut(&key()) {
                Some(life)
                    if life.free.is_none() && self.precedence.precedes(life.alloc, index) =>
                {
                    life.free = Some(index);
                }
                _ => return Err(dead_temporary(description, index)),
            },
            _ => {}
        }
        Ok(())
    }

    /// `None` unless `access` is to a temporary of the node's own scope, or of one around it.
    fn life(&self, description: &Description, index: usize, access: &Access) -> Option<Life> {
        let serial = access.is_temporary().then(|| access.serial())?;
        let around = description.enclosing(description.nodes[index].scope);
        let mut nodes = [index].into_iter().chain(around);
        nodes.find_map(|at| (self.lives.get(&(description.nodes[at].scope, serial))).copied())
    }

    /// `None` for an access that cannot be part of a race.
    fn touch(&self, description: &Description, index: usize, access: &Access) -> Option<Touch> {
        let stretch = self.precedence.stretch(index)?;
        let is_tracked = access.is_temporary() || access.allocation().is_some();
        (is_tracked && !access.footprint.is_empty()).then(|| Touch {
            area: Area {
                stretch,
                memory: access.serial(),
                alloc: (self.life(description, index, access)).map(|life| life.alloc),
            },
            footprint: access.footprint,
            mode: Mode::of(access),
            step: self.precedence.step(index),
        })
    }

    /// Checks and takes in an operation of the node at `index`.
    pub(crate) fn add(&mut self, description: &Description, index: usize, op: &Op) -> Result<()> {
        self.check_lives(description, index, op)?;
        self.check_races(description, index, op)
    }

    fn check_races(&mut self, description: &Description, index: usize, op: &Op) -> Result<()> {
        for access in uses(op) {
            let Some(touch) = self.touch(description, index, access) else {
                continue;
            };
            let is_unordered = |step| self.precedence.are_unordered(step, touch.step);
            if let Some(racing) = self.touches.find_race(&touch, is_unordered) {
                let name = |step| description.name(self.precedence.node(step));
                return Err(Error::Hazard {
                    first: name(racing.min(touch.step)),
                    second: name(racing.max(touch.step)),
                });
            }
            self.touches.insert(&touch);
        }
        Ok(())
    }

    /// Undoes an [`add`](Self::add).
    pub(crate) fn remove(&mut self, description: &Description, index: usize, op: &Op) {
        for access in uses(op) {
            if let Some(touch) = self.touch(description, index, access) {
                self.touches.remove(&touch);
            }
        }
    }

    fn check_lives(&mut self, description: &Description, index: usize, op: &Op) -> Result<()> {
        let precedes = |earlier, later| self.precedence.precedes(earlier, later);
        for access in uses(op).iter().filter(|access| access.is_temporary()) {
            match self.life(description, index, access) {
                Some(Life { alloc, free })
                    if precedes(alloc, index) && free.is_none_or(|free| precedes(index, free)) => {}
                None if !self.own_temporaries.contains(&access.serial())
                    && access.has_alloc_node() =>
                {
                    self.borrower.get_or_insert(index);
                }
                _ => return Err(dead_temporary(description, index)),
            }
        }
        Ok(())
    }
}

/// The accesses that can race. An allocation or a free only starts or ends a temporary's life.
fn uses(op: &Op) -> &[Access] {
    match op.kind() {
        Kind::Alloc | Kind::Free => &[],
        _ => &op.accesses,
    }
}

/// Counts one move of a search. Tests measure a check by that count, since a clock would be flaky.
#[inline]
fn count_work() {
    #[cfg(test)]
    tests::WORK.set(tests::WORK.get() + 1);
}

#[cfg(test)]
mod tests;
