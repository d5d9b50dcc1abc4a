//! An NCCL communicator that graphs and threads can share.
#![allow(unsafe_code)]

use std::fmt;
use std::ops::Deref;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, TryLockError};

use cudarc::nccl::Comm;

use crate::memory::declared;
use crate::own::{Activity, Deferred, Owner};
use crate::reclaim::ReclaimOnDrop;
use crate::{Error, Result};

/// A shared handle to an NCCL communicator, which lives as long as any graph has its work.
///
/// cudarc's [`Comm`] cannot move between threads, and its drop waits for ever for a graph that has
/// captured it. This one is `Send` and `Sync`, and can be dropped at any time. A capture that uses it
/// keeps it, as it does a [`Buffer`](crate::Buffer).
///
/// NCCL aborts the collectives that are still running when a communicator goes. A graph's launches
/// hold it, but calls outside a graph do not: wait for those before the last drop. It also discards
/// what another rank has yet to receive, so let the ranks meet before then.
#[derive(Clone)]
pub struct Communicator {
    shared: Arc<Deferred<Mutex<Movable>>>,
    rank: usize,
    world_size: usize,
    _reclaim: ReclaimOnDrop,
}

struct Movable(Comm);

// SAFETY: NCCL lets any thread use or destroy a communicator, if no two do so at once. The mutex
// sees to that, and the candle adapter for the calls that it makes later. The rest of a `Comm` is `Send`.
unsafe impl Send for Movable {}

impl Communicator {
    /// Takes over `comm`. Its collectives go to the stream that it was made with.
    pub fn new(comm: Comm) -> Self {
        Self {
            rank: comm.rank(),
            world_size: comm.world_size(),
            shared: Arc::new(Deferred::last(Mutex::new(Movable(comm)))),
            _reclaim: ReclaimOnDrop,
        }
    }

    /// This member's number, from zero.
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// How many members there are.
    pub fn world_size(&self) -> usize {
        self.world_size
    }

    /// Opens it for calls. Hold the guard until a group of calls has ended.
    ///
    /// # Errors
    ///
    /// [`Error::CommunicatorBusy`] while another guard is open, and [`Error::InCallback`] in a host
    /// callback. It does not wait, since threads that race for a communicator would make their
    /// collectives in another order on each rank.
    pub fn lock(&self) -> Result<CommunicatorGuard<'_>> {
        Activity::allow_driver()?;
        let comm = match self.shared.try_lock() {
            Ok(comm) => comm,
            Err(TryLockError::Poisoned(poisoned)) => PoisonError::into_inner(poisoned),
            Err(TryLockError::WouldBlock) => return Err(Error::CommunicatorBusy),
        };
        let owner = Owner::shared(self.shared.clone());
        Ok(CommunicatorGuard { comm, owner })
    }
}

impl fmt::Debug for Communicator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Communicator")
            .field("rank", &self.rank)
            .field("world_size", &self.world_size)
            .finish_non_exhaustive()
    }
}

/// An open [`Communicator`]. Using it in a capture makes the segment keep the communicator.
pub struct CommunicatorGuard<'a> {
    comm: MutexGuard<'a, Movable>,
    owner: Owner,
}

impl Deref for CommunicatorGuard<'_> {
    type Target = Comm;

    fn deref(&self) -> &Comm {
        // Not in `lock`, since the guard may be older than the capture.
        declared::keep(&self.owner);
        &self.comm.0
    }
}

impl fmt::Debug for CommunicatorGuard<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CommunicatorGuard").finish_non_exhaustive()
    }
}
