//! Who used an allocation last, and who may use it now.
//!
//! Two kinds of user touch an allocation:
//!
//! - A guard *opens* it, on the host or on a stream, and closes it later. It waits for the earlier
//!   work that conflicts, and leaves its own position behind when it closes.
//! - An executable *claims* it. The claim stands from one launch to the next, so a launch does not
//!   visit its buffers. A conflicting user revokes the claim: that copies the executable's last
//!   position into the allocation, and puts the allocation on the executable's list to claim again.
//!
//! A launch holds its claimant's lock from seeing that list empty until it has stored its position,
//! and revoking takes the same lock. So each launch either is waited for or sees the revocation.
//!
//! Locks are taken in this order: the context's `claim_lock`, usage, claimant.

use std::collections::hash_map::Entry;
use std::sync::Arc;

use rustc_hash::FxHashMap;

use crate::sync::Mutex;
use crate::{Error, Result};

/// Once an allocation's history has this many entries, those of finished work are removed.
const PRUNE_FROM: usize = 16;

/// A place in one stream's work.
pub(crate) trait Position: Clone {
    fn lane_id(&self) -> usize;
    fn tick(&self) -> u64;
    fn is_past(&self) -> bool;
}

/// The holder of a guard.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Opener {
    /// `None` for the host.
    pub(crate) lane_id: Option<usize>,
    pub(crate) writes: bool,
}

pub(crate) struct Usage<P>(Mutex<State<P>>);

struct State<P> {
    /// The last write and the reads since, at most one of each for a lane.
    history: Vec<(P, bool)>,
    claims: Vec<Claim<P>>,
    open: Vec<Opener>,
}

struct Claim<P> {
    claimant: Arc<Mutex<Claimant<P>>>,
    writes: bool,
    launches_before: u64,
}

struct Claimant<P> {
    last: Option<P>,
    launches: u64,
    unclaimed: KeySet,
}

/// A set with `pop` and `remove` in constant time, which keeps its capacity when emptied.
#[derive(Default)]
struct KeySet {
    keys: Vec<usize>,
    places: FxHashMap<usize, usize>,
}

impl KeySet {
    fn push(&mut self, key: usize) {
        self.places.entry(key).or_insert_with(|| {
            self.keys.push(key);
            self.keys.len() - 1
        });
    }

    #[inline]
    fn pop(&mut self) -> Option<usize> {
        self.keys.pop().inspect(|key| _ = self.places.remove(key))
    }

    fn remove(&mut self, key: usize) {
        if let Some(place) = self.places.remove(&key) {
            self.keys.swap_remove(place);
            (self.places).extend(self.keys.get(place).map(|&moved| (moved, place)));
        }
    }

    fn clear(&mut self) {
        self.keys.clear();
        self.places.clear();
    }
}

impl<P> Default for Usage<P> {
    fn default() -> Self {
        Self(Mutex::new(State {
            history: Vec::new(),
            claims: Vec::new(),
            open: Vec::new(),
        }))
    }
}

impl<P: Position> State<P> {
    fn remember(&mut self, position: P, writes: bool) {
        let lane = position.lane_id();
        if writes {
            // The writer waited for the other lanes, so whoever waits for it has them covered.
            self.history.retain(|(known, _)| known.lane_id() == lane);
        }
        let same = |(known, wrote): &&mut (P, bool)| known.lane_id() == lane && *wrote == writes;
        match self.history.iter_mut().find(same) {
            Some((known, _)) if known.tick() >= position.tick() => {}
            Some((known, _)) => *known = position,
            None => {
                if self.history.len() >= PRUNE_FROM {
                    self.history.retain(|(known, _)| !known.is_past());
                }
                self.history.push((position, writes));
            }
        }
    }

    fn revoke(&mut self, key: usize, is_revoked: impl Fn(&Claim<P>) -> bool) {
        while let Some(index) = self.claims.iter().position(&is_revoked) {
            let claim = self.claims.swap_remove(index);
            let mut claimant = claim.claimant.lock();
            claimant.unclaimed.push(key);
            let launched = claimant.launches > claim.launches_before;
            let last = claimant.last.clone().filter(|_| launched);
            drop(claimant);
            if let Some(last) = last {
                self.remember(last, claim.writes);
            }
        }
    }

    fn revoke_conflicting(&mut self, key: usize, writes: bool) {
        // A writer's claim is the only one, so a reader need not look at all the other readers.
        if writes || self.claims.first().is_some_and(|claim| claim.writes) {
            self.revoke(key, |_| true);
        }
    }

    fn conflicts(&self, writes: bool) -> impl Iterator<Item = &P> {
        let history = self.history.iter();
        history.filter_map(move |(position, wrote)| (writes || *wrote).then_some(position))
    }
}

impl<P: Position> Usage<P> {
    fn key(&self) -> usize {
        std::ptr::from_ref(self).addr()
    }

    /// Records the work that produced a new allocation.
    pub(crate) fn note_write(&self, end: P) {
        self.0.lock().remember(end, true);
    }

    /// Opens the allocation, and returns what the opener has to wait for before touching it.
    pub(crate) fn open(&self, opener: Opener) -> Result<Vec<P>> {
        let mut state = self.0.lock();
        // Guards on one stream are ordered by that stream.
        let coexists = |other: &Opener| {
            !(other.writes || opener.writes)
                || (other.lane_id.is_some() && other.lane_id == opener.lane_id)
        };
        if !state.open.iter().all(coexists) {
            return Err(Error::Busy);
        }
        state.revoke_conflicting(self.key(), opener.writes);
        state.open.push(opener);
        Ok(state.conflicts(opener.writes).cloned().collect())
    }

    /// `end` follows the opener's work on the device, if it queued any.
    pub(crate) fn close(&self, opener: Opener, end: Option<P>) {
        let mut state = self.0.lock();
        if let Some(index) = state.open.iter().position(|open| *open == opener) {
            state.open.swap_remove(index);
        }
        if let Some(end) = end {
            state.remember(end, opener.writes);
        }
    }
}

/// The allocations that one executable's launches use.
pub(crate) struct Claims<P: Position> {
    claimant: Arc<Mutex<Claimant<P>>>,
    uses: FxHashMap<usize, Use<P>>,
}

struct Use<P> {
    usage: Arc<Usage<P>>,
    count: usize,
    writers: usize,
}

impl<P: Position> Claims<P> {
    pub(crate) fn new() -> Self {
        Self {
            claimant: Arc::new(Mutex::new(Claimant {
                last: None,
                launches: 0,
                unclaimed: KeySet::default(),
            })),
            uses: FxHashMap::default(),
        }
    }

    /// Where the latest launch ends.
    pub(crate) fn last(&self) -> Option<P> {
        self.claimant.lock().last.clone()
    }

    pub(crate) fn add(&mut self, usage: &Arc<Usage<P>>, writes: bool) {
        let key = usage.key();
        let entry = self.uses.entry(key).or_insert_with(|| Use {
            usage: usage.clone(),
            count: 0,
            writers: 0,
        });
        entry.count += 1;
        entry.writers += usize::from(writes);
        if entry.count == 1 {
            self.claimant.lock().unclaimed.push(key);
        } else if writes && entry.writers == 1 {
            Self::give_up(&self.claimant, usage);
        }
    }

    /// Undoes one [`add`](Self::add).
    pub(crate) fn remove(&mut self, usage: &Arc<Usage<P>>, writes: bool) {
        let key = usage.key();
        let Entry::Occupied(mut entry) = self.uses.entry(key) else {
            return;
        };
        entry.get_mut().count -= 1;
        entry.get_mut().writers -= usize::from(writes);
        if entry.get().count == 0 {
            entry.remove();
            Self::give_up(&self.claimant, usage);
            self.claimant.lock().unclaimed.remove(key);
        } else if writes && entry.get().writers == 0 {
            Self::give_up(&self.claimant, usage);
        }
    }

    /// Forgets every allocation, but not the last launch.
    pub(crate) fn clear(&mut self) {
        self.give_up_all();
        self.uses.clear();
        self.claimant.lock().unclaimed.clear();
    }

    fn give_up(claimant: &Arc<Mutex<Claimant<P>>>, usage: &Usage<P>) {
        let is_ours = |claim: &Claim<P>| Arc::ptr_eq(&claim.claimant, claimant);
        usage.0.lock().revoke(usage.key(), is_ours);
    }

    fn give_up_all(&self) {
        for used in self.uses.values() {
            Self::give_up(&self.claimant, &used.usage);
        }
    }

    /// Calls `wait` for all earlier work that conflicts, and then `submit`, which says where the
    /// launch ends.
    #[inline]
    pub(crate) fn launch(
        &mut self,
        claim_lock: &Mutex<()>,
        wait: impl Fn(&P) -> Result<()>,
        submit: impl FnOnce() -> Result<P>,
    ) -> Result<()> {
        // A standing claim means that the next launch need not wait again. After a failure that
        // launch may use another stream, which has not waited, so give up every claim.
        (self.try_launch(claim_lock, wait, submit)).inspect_err(|_| self.give_up_all())
    }

    #[inline]
    fn try_launch(
        &self,
        claim_lock: &Mutex<()>,
        wait: impl Fn(&P) -> Result<()>,
        submit: impl FnOnce() -> Result<P>,
    ) -> Result<()> {
        let mut claiming = None;
        let mut claimant = self.claimant.lock();
        while let Some(key) = claimant.unclaimed.pop() {
            let launches = claimant.launches;
            drop(claimant);
            claiming.get_or_insert_with(|| claim_lock.lock());
            let claimed = self.claim(key, launches, &wait);
            claimant = self.claimant.lock();
            claimed.inspect_err(|_| claimant.unclaimed.push(key))?;
        }
        drop(claiming);
        if let Some(last) = &claimant.last {
            wait(last)?;
        }
        claimant.last = Some(submit()?);
        claimant.launches += 1;
        Ok(())
    }

    fn claim(&self, key: usize, launches: u64, wait: impl Fn(&P) -> Result<()>) -> Result<()> {
        let used = &self.uses[&key];
        let writes = used.writers > 0;
        let mut state = used.usage.0.lock();
        if state.open.iter().any(|opener| opener.writes || writes) {
            return Err(Error::Busy);
        }
        state.revoke_conflicting(key, writes);
        state.conflicts(writes).try_for_each(wait)?;
        state.claims.push(Claim {
            claimant: self.claimant.clone(),
            writes,
            launches_before: launches,
        });
        Ok(())
    }
}

impl<P: Position> Drop for Claims<P> {
    fn drop(&mut self) {
        self.give_up_all();
    }
}

#[cfg(test)]
mod tests;
