//! A call of NCCL, as data.

use serde::{Deserialize, Serialize};

/// Sum, product, maximum, minimum and average.
const BUILT_IN_REDUCTIONS: u32 = 5;

/// Each is named as the end of its function, `nccl…`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Routine {
    AllGather,
    AllReduce,
    AlltoAll,
    Broadcast,
    Gather,
    Recv,
    Reduce,
    ReduceScatter,
    Scatter,
    Send,
}

/// Sends and receives count too. What a routine does not take is zero.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Collective {
    pub(crate) routine: Routine,
    pub(crate) from: u64,
    pub(crate) to: u64,
    pub(crate) count: usize,
    /// In NCCL's own numbering, as is the reduction.
    pub(crate) element: u32,
    pub(crate) reduction: u32,
    /// The root, or the other rank.
    pub(crate) peer: i32,
    pub(crate) communicator: usize,
    pub(crate) stream: usize,
}

impl Collective {
    /// Whether it can be made later. A reduction of the caller's own may be gone by then.
    pub(crate) fn can_wait(&self) -> bool {
        self.reduction < BUILT_IN_REDUCTIONS
    }
}
