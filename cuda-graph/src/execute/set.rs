//! Updates of single nodes.

use std::collections::hash_map::Entry;
use std::sync::Arc;

use cuda_graph_sys::CUresult;

use super::{Executable, Instance};
use crate::describe::{Checker, Description, Op, Schedule, Site};
use crate::driver::{self, GraphRef, NodeHandle, NodeParams, NodeWork, RawExecutable};
use crate::error::blame;
use crate::lower::{HostCall, trimmed};
use crate::node::Kind;
use crate::operation::Functions;
use crate::order::{Claims, Mark};
use crate::own::{Activity, MAX_SUPERSEDED};
use crate::{Access, Error, Graph, Node, Operation, Patch, Refusal, Result};

/// One node's update, on its way to the driver.
struct Change {
    site: Site,
    new: Arc<Op>,
    old: Option<Arc<Op>>,
    call: Option<Arc<HostCall>>,
}

impl Change {
    fn new(site: Site, new: Arc<Op>) -> Self {
        Self {
            site,
            new,
            old: None,
            call: None,
        }
    }

    /// Whether it could bring a race, or a temporary that is not allocated.
    fn needs_check(&self, is_sequential: bool) -> bool {
        (!is_sequential || self.new.accesses.iter().any(Access::is_temporary))
            && !(self.old.as_ref()).is_some_and(|old| has_same_accesses(old, &self.new))
    }
}

/// Checks `changes`, which `description` has already, and returns a checker that has them too.
fn check(
    checker: Option<Box<Checker>>,
    description: &Description,
    schedule: &Schedule,
    changes: &[Change],
) -> Result<Option<Box<Checker>>> {
    let risky = || (changes.iter()).filter(|change| change.needs_check(schedule.is_sequential));
    let checker = match checker {
        None if risky().next().is_none() => return Ok(None),
        None => Box::new(Checker::new(description, schedule)?),
        Some(mut checker) => {
            for Change { site, old, .. } in risky() {
                (old.iter()).for_each(|old| checker.remove(description, site.index, old));
            }
            risky()
                .try_for_each(|change| checker.add(description, change.site.index, &change.new))?;
            checker
        }
    };
    checker.require_complete(description)?;
    Ok(Some(checker))
}

impl Instance {
    /// Calls a setter with the source graph locked, since the driver reads the node there.
    pub(super) fn with_node(
        &mut self,
        site: Site,
        set: impl FnOnce(&mut RawExecutable, NodeHandle) -> Result<()>,
    ) -> Result<()> {
        let source = self.source.as_ref().ok_or(Error::ForeignNode)?;
        source.graph.with(|graph| {
            let node = match site.part {
                None => source.nodes.get(site.index),
                Some(part) => match self.captured_nodes.entry(site.index) {
                    Entry::Occupied(known) => known.into_mut().get(part),
                    Entry::Vacant(new) => new
                        .insert(source.captured_nodes(graph, site.index)?)
                        .get(part),
                },
            };
            set(&mut self.raw, *node.ok_or(Error::ForeignNode)?)
        })
    }

    /// The work of a captured node that `description` has not replaced.
    fn as_captured(&self, description: &Description, site: Site) -> Result<NodeWork> {
        let recording = description.nodes[site.index].op.recording();
        let (recording, part) = recording.zip(site.part).ok_or(Error::ForeignNode)?;
        let read = |graph: GraphRef<'_>, nodes: Vec<NodeHandle>| {
            let node = *nodes.get(part).ok_or(Error::ForeignNode)?;
            // SAFETY: both callers pass nodes of `graph`.
            unsafe { driver::work_of(graph, node, part) }
        };
        if !recording.audit.single_use || description.sole_segment().is_some() {
            return recording.graph.with(|graph| read(graph, graph.nodes()?));
        }
        // The segment was moved into the source, which no update can then have replaced.
        let source = self.source.as_ref().ok_or(Error::ForeignNode)?;
        (source.graph).with(|graph| read(graph, source.captured_nodes(graph, site.index)?))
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
    /// that use it have ended. A segment keeps all its buffers while it has captured nodes other
    /// than copies and fills, since those could use any.
    ///
    /// A kernel can change in all but its cluster size and launch attributes, and a copy in all but
    /// its direction. Nothing can change between a zero and a non-zero size. A child, a segment or
    /// a 2D or 3D copy goes through a whole-graph [`update`](Self::update), at that cost and with
    /// its limits.
    ///
    /// # Errors
    ///
    /// [`Error::Update`] for a change beyond those limits, [`Error::ForeignNode`] for another
    /// graph's handle, [`Error::Node`] if the operation is invalid, and [`Error::Hazard`] if the
    /// node would race with another.
    #[doc(alias = "cuGraphExecNodeSetParams")]
    pub fn set<O: Operation>(&mut self, node: Node<O>, operation: O) -> Result<()> {
        let _span = tracing::trace_span!("set").entered();
        let site = self.graph().description.site(node.id())?;
        let result = self.describe_and_set(site, operation);
        // This releases what a refused update brought, or what an idle executable had.
        crate::reclaim::drain();
        result.map_err(|error| blame(error, || self.graph().description.name(site)))
    }

    /// Applies several node updates as one, with the rules of [`set`](Self::set). A refusal of any
    /// changes nothing.
    ///
    /// The time is linear in the size of the patch. The graph is checked for races only as it ends
    /// up, so two branches can swap their buffers.
    ///
    /// # Errors
    ///
    /// Those of `set`, for any of the changes.
    pub fn set_all(&mut self, patch: Patch) -> Result<()> {
        let _span = tracing::trace_span!("set_all", nodes = patch.len()).entered();
        let result = self.apply(patch);
        crate::reclaim::drain();
        result
    }

    fn describe_and_set(&mut self, site: Site, operation: impl Operation) -> Result<()> {
        Activity::allow_eager()?;
        let old = self.graph().description.op(site).map(Arc::as_ref);
        let (op, child) = operation.describe(&mut Functions::of(old))?;
        let op = Arc::new(op);
        if !self.can_set_in_place(site, &op) {
            return self.set_by_update([(site, op, child)]);
        }
        let in_flight = self.claims.last().filter(|last| !last.is_known_passed());
        self.set_in_place(&mut [Change::new(site, op)], in_flight)
    }

    fn apply(&mut self, patch: Patch) -> Result<()> {
        Activity::allow_eager()?;
        let description = &self.graph().description;
        let (mut changes, mut is_ascending) = (Vec::with_capacity(patch.len()), true);
        let mut latest = None;
        for (id, described) in patch.changes {
            let site = description.site_from(latest.map_or(0, |site: Site| site.index), id)?;
            let (op, child) =
                described.map_err(|error| blame(*error, || description.name(site)))?;
            is_ascending &= latest.replace(site) < Some(site);
            changes.push((site, op, child));
        }
        if changes.is_empty() {
            return Ok(());
        }
        if !(changes.iter()).all(|(site, op, _)| self.can_set_in_place(*site, op)) {
            let unboxed = |(site, op, child): (_, _, Option<Box<_>>)| (site, op, child.map(|c| *c));
            return self.set_by_update(changes.into_iter().map(unboxed));
        }
        if !is_ascending {
            // Of several operations for one node, only the last stays.
            changes.reverse();
            changes.sort_by_key(|(site, ..)| *site);
            changes.dedup_by_key(|(site, ..)| *site);
        }
        let changes = changes
            .into_iter()
            .map(|(site, op, _)| Change::new(site, op));
        // Asking the driver once is cheaper than holding many old operations.
        self.set_in_place(&mut Vec::from_iter(changes), self.in_flight())
    }

    fn can_set_in_place(&self, site: Site, op: &Op) -> bool {
        let old = self.graph().description.op(site);
        old.is_none_or(|old| has_setter(old)) && has_setter(op)
    }

    fn set_by_update(
        &mut self,
        changes: impl IntoIterator<Item = (Site, Arc<Op>, Option<Graph>)>,
    ) -> Result<()> {
        let description = &self.graph().description;
        let mut changed = Description::clone(description);
        for (site, op, child) in changes {
            // An earlier change may have put a shorter segment in this node's place.
            changed.form(site)?;
            (changed.replace(site, op, child.as_ref().map(|child| &*child.description)))
                .map_err(|error| blame(error, || description.name(site)))?;
        }
        self.update(&Graph::new(changed, self.graph().home.clone())?)
    }

    fn set_in_place(&mut self, changes: &mut [Change], in_flight: Option<Mark>) -> Result<()> {
        let description = &self.version.graph.description;
        for Change { site, new, .. } in changes.iter() {
            let admit = || {
                description.admit_replacement(*site, new)?;
                (description.form(*site)?.can_become(&new.form())).map_err(Refusal::of_graph)
            };
            admit().map_err(|error| blame(error, || description.name(*site)))?;
        }
        self.lane.context().bind()?;
        self.restore_source()?;
        let version = &mut *self.version;
        version.retired.make_room(in_flight.as_ref())?;

        let description = Arc::make_mut(&mut version.graph.description);
        for change in changes.iter_mut() {
            change.old = description.swap(change.site, Some(change.new.clone()));
        }
        let (schedule, mut sent) = (&version.graph.schedule, 0);
        let mut send = || {
            let checker = check(version.checker.take(), description, schedule, changes)?;
            for change in changes.iter_mut() {
                let named = |error| blame(error, || description.name(change.site));
                let (params, call) =
                    (version
                        .bindings
                        .params(description, change.site, &change.new))
                    .map_err(named)?;
                // SAFETY: the ops have been checked like any other. Before the next launch, either
                // the version owns them and their calls, or the driver is given the old ones again.
                unsafe { self.instance.set(change.site, &params) }.map_err(named)?;
                (change.call, sent) = (call, sent + 1);
            }
            version.checker = checker;
            Ok(())
        };
        if let Err(error) = send() {
            for change in changes.iter_mut().rev() {
                description.swap(change.site, change.old.take());
            }
            self.take_back(&changes[..sent]);
            return Err(error);
        }

        for change in changes.iter_mut() {
            let (site, old) = (change.site, change.old.take());
            if old.is_none() {
                version.untrimmed.insert(site.index);
            }
            let old_call = (change.call.take())
                .and_then(|call| version.bindings.host_calls.insert(site, call));
            move_claims(&mut self.claims, old.as_deref(), &change.new);
            version
                .retired
                .retire(in_flight.clone(), site, (old, old_call));
        }
        self.keep_disabled(changes.iter().map(|change| change.site));
        Ok(())
    }

    /// Gives the driver the description's nodes again, after it has accepted part of a patch.
    ///
    /// Lowering anew is the last resort, since a graph that captured allocations cannot be.
    #[cold]
    fn take_back(&mut self, sent: &[Change]) {
        if let Err(error) = sent.iter().try_for_each(|change| self.resend(change.site)) {
            tracing::debug!(%error, "a refused patch has yet to be taken back");
            self.is_half_patched = true;
        }
        self.keep_disabled(sent.iter().map(|change| change.site));
    }

    fn resend(&mut self, site: Site) -> Result<()> {
        let (description, bindings) = (&self.version.graph.description, &self.version.bindings);
        let captured;
        let params = match (description.op(site), bindings.host_calls.get(&site)) {
            (_, Some(call)) => NodeParams::Host(call.params()),
            (Some(op), None) => bindings.params(description, site, op)?.0,
            (None, None) => {
                captured = self.instance.as_captured(description, site)?;
                captured.params()
            }
        };
        // SAFETY: it is what the node did before, which the version still owns.
        unsafe { self.instance.set(site, &params) }
    }

    /// Retires the buffers that segments held only for nodes which have been replaced. It looks at
    /// a whole segment, so it runs once after many updates and not in each. Says whether it ran.
    #[inline]
    pub(super) fn trim_segments(&mut self) -> bool {
        let is_due = !self.version.untrimmed.is_empty();
        while let Some(index) = self.version.untrimmed.pop_first() {
            let Some(new) = trimmed(&self.graph().description, index) else {
                continue;
            };
            let (in_flight, version) = (self.in_flight(), &mut *self.version);
            let description = Arc::make_mut(&mut version.graph.description);
            let old = description.swap(index.into(), Some(new.clone()));
            move_claims(&mut self.claims, old.as_deref(), &new);
            version.checker = None;
            // The update has called `make_room` for this launch, and there has been none since.
            version.retired.retire(in_flight, index.into(), (old, None));
        }
        is_due
    }

    /// Finishes a [`take_back`](Self::take_back) that has failed.
    #[inline]
    pub(super) fn undo_half_patch(&mut self) -> Result<()> {
        if self.is_half_patched {
            self.update_or_reinstantiate(&self.graph().clone())?;
        }
        Ok(())
    }

    /// How many updates' old resources are held for launches that have not ended.
    pub fn superseded(&mut self) -> usize {
        if Activity::allow_eager().is_ok() {
            self.trim_segments();
            self.version.retired.sweep();
            self.old_versions.sweep();
            crate::reclaim::drain();
        }
        self.version.retired.len() + self.old_versions.len()
    }
}

fn move_claims(claims: &mut Claims<Mark>, old: Option<&Op>, new: &Op) {
    for (allocation, writes) in new.allocations() {
        claims.add(&allocation.usage, writes);
    }
    for (allocation, writes) in old.iter().flat_map(|old| old.allocations()) {
        claims.remove(&allocation.usage, writes);
    }
}

/// Whether the driver can change such a node without a whole-graph update.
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

/// The driver's setters report a refused change only as an invalid value.
fn as_refusal(error: Error) -> Error {
    match error {
        Error::Driver(e) if e.code == CUresult::CUDA_ERROR_INVALID_VALUE.0 => {
            Refusal::Parameters.of_graph()
        }
        other => other,
    }
}
