//! This thread's open groups of NCCL calls, and its claims on communicators.
//!
//! NCCL lets one thread at a time use a communicator. A recorded call is made outside the lock that
//! the step's own code had taken for that, so every hooked call claims its communicator here.

use std::cell::RefCell;
use std::mem;
use std::sync::{Condvar, Mutex, PoisonError};

use crate::sync::lock;
use crate::trace::Collective;

static CLAIMED: Mutex<Vec<usize>> = Mutex::new(Vec::new());
static RELEASED: Condvar = Condvar::new();

#[derive(Default)]
struct Groups {
    /// The depth of those that have begun in a step. NCCL is not told of them yet, or it would take in
    /// the earlier calls of a trace that is launched in the meantime.
    held_depth: usize,
    held: Vec<Collective>,
    /// The depth of those that NCCL has, and how many calls it has been given for them.
    forwarded_depth: usize,
    forwarded: usize,
    claims: Vec<usize>,
}

impl Groups {
    fn release(&mut self) {
        self.forwarded = 0;
        if !self.claims.is_empty() {
            lock(&CLAIMED).retain(|claimed| !self.claims.contains(claimed));
            self.claims.clear();
            RELEASED.notify_all();
        }
    }
}

impl Drop for Groups {
    fn drop(&mut self) {
        self.release();
    }
}

thread_local! {
    static GROUPS: RefCell<Groups> = RefCell::default();
}

/// `None` on a thread that is exiting.
fn with<R>(work: impl FnOnce(&mut Groups) -> R) -> Option<R> {
    GROUPS
        .try_with(|groups| work(&mut groups.borrow_mut()))
        .ok()
}

/// How many calls wait for a group to end.
pub(crate) fn waiting() -> usize {
    with(|groups| groups.held.len() + groups.forwarded).unwrap_or(0)
}

/// Returns false if NCCL has to be told of the group.
pub(super) fn begin(is_in_step: bool) -> bool {
    let begin = |groups: &mut Groups| {
        let is_held = is_in_step || groups.held_depth > 0;
        groups.held_depth += usize::from(is_held);
        groups.forwarded_depth += usize::from(!is_held);
        is_held
    };
    with(begin).unwrap_or(false)
}

/// Returns false if no group holds the call.
pub(super) fn hold(call: Collective) -> bool {
    with(|groups| (groups.held_depth > 0).then(|| groups.held.push(call)))
        .flatten()
        .is_some()
}

pub(super) fn holds_any() -> bool {
    with(|groups| !groups.held.is_empty()).unwrap_or(false)
}

pub(super) fn holds_calls_on(communicator: usize) -> bool {
    let uses_it = |call: &Collective| call.communicator == communicator;
    with(|groups| groups.held.iter().any(uses_it)).unwrap_or(false)
}

/// The calls that are due now, unless the group that ends is one of NCCL's.
pub(super) fn end_held() -> Option<Vec<Collective>> {
    with(|groups| {
        groups.held_depth = groups.held_depth.checked_sub(1)?;
        Some(match groups.held_depth {
            0 => mem::take(&mut groups.held),
            _ => Vec::new(),
        })
    })?
}

/// Comes after NCCL has ended a group.
pub(super) fn end_forwarded() {
    with(|groups| {
        groups.forwarded_depth = groups.forwarded_depth.saturating_sub(1);
        if groups.forwarded_depth == 0 {
            groups.release();
        }
    });
}

/// Makes `calls` through `make`, once no other thread uses their communicators. The claims last until
/// NCCL's group ends, if it has one open.
pub(super) fn claiming<R>(calls: &[Collective], make: impl FnOnce() -> R) -> R {
    with(|groups| {
        let wanted = calls.iter().map(|call| call.communicator);
        let new = Vec::from_iter(wanted.filter(|handle| !groups.claims.contains(handle)));
        let is_taken = |claimed: &mut Vec<usize>| new.iter().any(|handle| claimed.contains(handle));
        (RELEASED.wait_while(lock(&CLAIMED), is_taken))
            .unwrap_or_else(PoisonError::into_inner)
            .extend(&new);
        groups.claims.extend(new);
        groups.forwarded += calls.len();
    });
    let result = make();
    with(|groups| (groups.forwarded_depth == 0).then(|| groups.release()));
    result
}

/// Where the held groups stood when a step began.
pub(super) struct Mark(usize, usize);

impl Mark {
    pub(super) fn now() -> Self {
        with(|groups| Self(groups.held_depth, groups.held.len())).unwrap_or(Self(0, 0))
    }

    /// Forgets the groups that a lost step has left open. Its caller may never hear of the loss.
    pub(super) fn restore(&self) {
        with(|groups| {
            groups.held_depth = groups.held_depth.min(self.0);
            groups.held.truncate(self.1);
        });
    }
}
