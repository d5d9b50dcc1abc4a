//! Updates of one node.

use std::collections::hash_map::Entry;
use std::sync::Arc;

use cuda_graph_sys::CUresult;

use super::{Executable, Instance};
use crate::describe::{Description, Kind, Op, Site, check_accesses};
use crate::driver::{NodeHandle, NodeParams, RawExecutable};
use crate::error::blame;
use crate::operation::Functions;
use crate::own::{Activity, MAX_SUPERSEDED};
use crate::{Access, Error, Graph, Node, Operation, Refusal, Result};

impl Instance {
    /// Calls a setter with the source graph locked, since the driver reads the node there.
    pub(super) fn with_node(
        &mut self,
        site: Site,
        set: impl FnOnce(&mut RawExecutable, NodeHandle) -> Result<()>,
    ) -> Result<()> {
        self.source.graph.with(|graph| {
            let node = match (site.part, self.captured_nodes.entry(site.index)) {
                (None, _) => self.source.nodes.get(site.index),
                (Some(part), Entry::Occupied(known)) => known.into_mut().get(part),
                (Some(part), Entry::Vacant(new)) => new
                    .insert(self.source.captured_nodes(graph, site.index)?)
                    .get(part),
            };
            set(&mut self.raw, *node.ok_or(Error::ForeignNode)?)
        })
    }

    /// # Safety
    ///
    /// All that `params` name must outlive the launches that use them, and be ordered against them.
    pub(super) unsafe fn set(&mut self, site: Site, params: &NodeParams<'_>) -> Result<()> {
        // SAFETY: `with_node` gives a node of the source graph, and locks that. The rest is the
        // caller's contract.
        self.with_node(site, |raw, node| unsafe { raw.set(node, params) })
            .map_err(as_refusal)
    }
}

impl Executable {
    /// The most launches in flight whose replaced resources an executable holds, for node updates
    /// and likewise for whole-graph updates. An update after one more waits for the oldest. The
    /// number may change between versions.
    pub const MAX_SUPERSEDED: usize = MAX_SUPERSEDED;

    /// Gives one node another operation, for later launches. A refusal changes nothing.
    ///
    /// The node can be inside a child, a body or a captured segment. What it used before is
    /// released at the first launch, wait or [`superseded`](Self::superseded) after the launches
    /// that use it have ended.
    ///
    /// A kernel can change in all but its cluster size and launch attributes, and a copy in all but
    /// its direction. Nothing can change between a zero and a non-zero size. A child, a segment or
    /// a 2D or 3D copy goes through a whole-graph [`update`](Self::update), at that cost and with
    /// its limits.
    #[doc(alias = "cuGraphExecNodeSetParams")]
    pub fn set<O: Operation>(&mut self, node: Node<O>, operation: O) -> Result<()> {
        let _span = tracing::trace_span!("set").entered();
        let site = self.graph().description.site(node.id())?;
        let result = self.describe_and_set(site, operation);
        // This releases what a refused update brought, or what an idle executable had.
        crate::own::drain();
        result.map_err(|error| blame(error, || self.graph().description.name(site)))
    }

    fn describe_and_set(&mut self, site: Site, operation: impl Operation) -> Result<()> {
        Activity::allow_eager()?;
        let description = &self.version.graph.description;
        let old = description.op(site).map(Arc::as_ref);
        let (op, child) = operation.describe(&mut Functions::of(old))?;
        if old.is_none_or(has_setter) && has_setter(&op) {
            return self.set_in_place(site, Arc::new(op));
        }
        let mut changed = Description::clone(description);
        changed.replace(site, op, child.as_ref().map(|child| &*child.description))?;
        self.update(&Graph::new(changed, self.graph().home.clone())?)
    }

    fn set_in_place(&mut self, site: Site, op: Arc<Op>) -> Result<()> {
        let version = &mut *self.version;
        let description = &mut version.graph.description;
        description.admit_replacement(site, &op)?;
        description
            .form(site)?
            .can_become(&op.form())
            .map_err(Refusal::of_graph)?;
        self.lane.context().bind()?;
        let in_flight = self.claims.last().filter(|last| !last.is_known_passed());
        version.retired.make_room(in_flight.as_ref())?;

        let description = Arc::make_mut(description);
        let old = description.swap(site, Some(op.clone()));
        let mut apply = || {
            let schedule = &version.graph.schedule;
            let could_be_wrong =
                !schedule.is_sequential || op.allocations().count() < op.accesses.len();
            if could_be_wrong && !old.as_ref().is_some_and(|old| has_same_accesses(old, &op)) {
                check_accesses(description, schedule)?;
            }
            let (params, call) = version.bindings.params(description, site, &op)?;
            // SAFETY: the op has been checked like any other, and from here on the version owns it
            // and its call.
            unsafe { self.instance.set(site, &params) }?;
            Ok(call)
        };
        let call = match apply() {
            Ok(call) => call,
            Err(error) => {
                description.swap(site, old);
                return Err(error);
            }
        };

        let old_call = call.and_then(|call| version.bindings.host_calls.insert(site, call));
        for (allocation, writes) in op.allocations() {
            self.claims.add(&allocation.usage, writes);
        }
        for (allocation, writes) in old.iter().flat_map(|old| old.allocations()) {
            self.claims.remove(&allocation.usage, writes);
        }
        version.retired.retire(in_flight, site, (old, old_call));
        self.keep_disabled([site]);
        Ok(())
    }

    /// How many updates' old resources are held for launches that have not ended.
    pub fn superseded(&mut self) -> usize {
        if Activity::allow_eager().is_ok() {
            self.version.retired.sweep();
            self.old_versions.sweep();
            crate::own::drain();
        }
        self.version.retired.len() + self.old_versions.len()
    }
}

/// Whether the driver can change such a node by itself.
fn has_setter(op: &Op) -> bool {
    match op.kind() {
        Kind::Child | Kind::Segment => false,
        Kind::Copy => op.accesses[0].footprint.is_one_row(),
        _ => true,
    }
}

fn has_same_accesses(old: &Op, new: &Op) -> bool {
    old.accesses
        .iter()
        .map(Access::identity)
        .eq(new.accesses.iter().map(Access::identity))
}

/// A setter has no finer way to say no than an invalid value.
fn as_refusal(error: Error) -> Error {
    match error {
        Error::Driver(e) if e.code == CUresult::CUDA_ERROR_INVALID_VALUE.0 => {
            Refusal::Parameters.of_graph()
        }
        other => other,
    }
}
