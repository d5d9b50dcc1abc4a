//! Guards the driver's links between graphs.
//!
//! The driver links each node to its copies in clones, parents and executables, and destroying
//! either end changes the other under no lock. It corrupts the heap if a graph and its executable
//! are destroyed at once, though each call has its own object. So nothing is destroyed while another
//! call makes, follows or cuts a link.

use std::sync::{PoisonError, RwLock};

static LINKS: RwLock<()> = RwLock::new(());

/// Makes a call that copies a graph, or finds an executable's node by its original.
pub(super) fn following<R>(call: impl FnOnce() -> R) -> R {
    let _shared = LINKS.read().unwrap_or_else(PoisonError::into_inner);
    call()
}

/// Makes a call that destroys a graph or an executable.
pub(super) fn cutting<R>(call: impl FnOnce() -> R) -> R {
    let _alone = LINKS.write().unwrap_or_else(PoisonError::into_inner);
    call()
}
