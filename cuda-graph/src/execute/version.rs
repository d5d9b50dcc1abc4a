//! All that an executable owns from one whole-graph update to the next.

use std::collections::BTreeSet;
use std::sync::Arc;

use crate::Graph;
use crate::context::Context;
use crate::describe::{Checker, Op, Site};
use crate::lower::{Bindings, HostCall, Source};
use crate::memory::free_after;
use crate::order::{Claims, Mark};
use crate::own::{Deferred, Retirement};
use crate::reclaim::Anchored;
use crate::recording::SharedGraph;

/// What one node update has replaced.
pub(super) type Superseded = (Option<Arc<Op>>, Option<Arc<HostCall>>);

pub(super) struct Version {
    pub(super) bindings: Bindings,
    pub(super) retired: Retirement<Mark, Site, Superseded>,
    /// Made by the first node update that needs a check, so that later ones check only themselves.
    pub(super) checker: Option<Box<Checker>>,
    /// The segments that may hold buffers for nodes which have been replaced.
    pub(super) untrimmed: BTreeSet<usize>,
    pub(super) unfreed: Option<Deferred<Unfreed>>,
    /// Its conditional handles and allocation addresses are the ones in use.
    _lowered: SharedGraph,
    pub(super) graph: Graph,
}

impl Version {
    pub(super) fn anchored(
        graph: &Graph,
        source: &Source,
        bindings: Bindings,
        unfreed: &[u64],
    ) -> Anchored<Self> {
        let unfreed = (!unfreed.is_empty()).then(|| {
            Deferred::new(Unfreed {
                addresses: unfreed.to_vec(),
                context: graph.home.lane().context().clone(),
                is_allocated: false,
            })
        });
        let nodes = &graph.description.nodes;
        let edited = (0..nodes.len()).filter(|&index| !nodes[index].edits.is_empty());
        Anchored::new(Self {
            bindings,
            retired: Retirement::default(),
            checker: None,
            untrimmed: edited.collect(),
            unfreed,
            _lowered: source.graph.clone(),
            graph: graph.clone(),
        })
    }

    pub(super) fn add_claims(&self, claims: &mut Claims<Mark>) {
        for op in self.graph.description.ops() {
            op.allocations()
                .for_each(|(allocation, writes)| claims.add(&allocation.usage, writes));
        }
    }

    #[inline]
    pub(super) fn note_launch(&mut self) {
        if let Some(unfreed) = &mut self.unfreed {
            unfreed.is_allocated = true;
        }
    }
}

/// The temporaries that the last launch left allocated. The driver would never free them.
pub(super) struct Unfreed {
    addresses: Vec<u64>,
    context: Arc<Context>,
    is_allocated: bool,
}

impl Drop for Unfreed {
    fn drop(&mut self) {
        for &address in self.addresses.iter().filter(|_| self.is_allocated) {
            // SAFETY: a launch allocated it, and a version is dropped only after its launches.
            if let Err(error) = unsafe { free_after(&self.context, &[], address) } {
                tracing::warn!(%error, "a graph's temporary could not be freed");
            }
        }
    }
}
