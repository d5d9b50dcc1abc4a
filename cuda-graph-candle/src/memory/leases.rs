//! Memory that a runner holds between calls, and gives up when something else needs it.

use std::mem;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, Weak};

use crate::sync::lock;

/// Holds some `T`s until it is revoked.
pub(crate) struct Lease<T>(Mutex<State<T>>);

struct State<T> {
    is_revoked: bool,
    held: Vec<T>,
}

impl<T: Clone> Lease<T> {
    /// Clones of all that it holds, unless it has been revoked.
    pub(crate) fn hold(&self) -> Option<Vec<T>> {
        let state = lock(&self.0);
        (!state.is_revoked).then(|| state.held.clone())
    }

    /// Lets go of what is not `is_needed`.
    pub(crate) fn retain(&self, is_needed: impl FnMut(&T) -> bool) {
        let mut state = lock(&self.0);
        let (needed, unneeded) = mem::take(&mut state.held)
            .into_iter()
            .partition::<Vec<_>, _>(is_needed);
        state.held = needed;
        // A release calls the driver, so it comes after the lock.
        drop((state, unneeded));
    }
}

trait Revoke: Send + Sync {
    fn revoke(&self, releases_memory: bool);
}

impl<T: Clone + Send> Revoke for Lease<T> {
    fn revoke(&self, releases_memory: bool) {
        lock(&self.0).is_revoked = true;
        self.retain(|_| !releases_memory);
    }
}

/// All of one runner's leases.
#[derive(Default)]
pub(crate) struct Leases {
    granted: Mutex<Vec<Weak<dyn Revoke>>>,
    /// Someone else may launch the runner's graphs, so a revoked lease still keeps its memory.
    keeps_memory: AtomicBool,
}

impl Leases {
    pub(crate) fn grant<T: Clone + Send + 'static>(&self, held: Vec<T>) -> Arc<Lease<T>> {
        let lease = Arc::new(Lease(Mutex::new(State {
            is_revoked: false,
            held,
        })));
        let mut granted = lock(&self.granted);
        if granted.len() == granted.capacity() {
            granted.retain(|lease| lease.strong_count() > 0);
            let live = granted.len();
            granted.reserve(live);
        }
        granted.push(Arc::downgrade(&lease) as _);
        lease
    }

    pub(crate) fn keep_memory(&self) {
        self.keeps_memory.store(true, Ordering::SeqCst);
    }

    pub(crate) fn revoke(&self) {
        let granted = mem::take(&mut *lock(&self.granted));
        for lease in granted.iter().filter_map(Weak::upgrade) {
            lease.revoke(!self.keeps_memory.load(Ordering::SeqCst));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_revoked_lease_lets_go_unless_others_may_need_its_memory() {
        for (keeps_memory, owners) in [(false, 1), (true, 2)] {
            let (leases, memory) = (Leases::default(), Arc::new(()));
            let lease = leases.grant(vec![memory.clone()]);
            (0..100).for_each(|_| drop(leases.grant(vec![memory.clone()])));
            assert!(lease.hold().is_some() && lock(&leases.granted).len() < 10);
            if keeps_memory {
                leases.keep_memory();
            }
            leases.revoke();
            assert_eq!((lease.hold(), Arc::strong_count(&memory)), (None, owners));
        }
    }
}
