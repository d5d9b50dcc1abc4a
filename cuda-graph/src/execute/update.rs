//! Updates of the whole graph.

use std::collections::BTreeSet;
use std::mem;

use rustc_hash::FxHashSet;

use super::compare::{compare, counterpart};
use super::version::Version;
use super::{Executable, Instance, explain};
use crate::describe::Site;
use crate::lower::lower;
use crate::own::{Activity, Owner};
use crate::reclaim::Anchored;
use crate::{Error, Graph, Refusal, Result};

/// How [`Executable::update_or_reinstantiate`] took on a graph.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Updated {
    /// By a whole-graph update.
    InPlace,
    /// By instantiating anew, since an update was refused.
    #[non_exhaustive]
    Reinstantiated {
        /// The node that stood in the way, if it is known.
        node: Option<String>,
        /// Why.
        reason: Refusal,
    },
}

impl Executable {
    /// Makes later launches run `graph`, far more cheaply than instantiating it would.
    ///
    /// `graph` must have the same nodes and edges, added in the same order, with the same cluster
    /// sizes and launch attributes.
    ///
    /// Afterwards the executable is as if instantiated from `graph`: it takes that graph's handles,
    /// and earlier node updates are gone. Only disabled nodes carry over. Each passes to the node
    /// with the same handle, or else to a new node of its kind at the same position. The old graph's
    /// resources are released when the launches that use them have ended.
    ///
    /// If it releases values that were [kept](crate::Builder::keep) for the segments of the graph
    /// that this was instantiated from, the next [`set`](Self::set) instantiates anew. With disabled
    /// nodes, captured allocations or device launch, those values stay instead.
    ///
    /// # Errors
    ///
    /// [`Error::Update`] gives the node and the reason if the graphs differ in any of those ways, or
    /// one has an unfreed temporary. [`Error::ForeignContext`] for a graph of another context.
    /// Nothing changes then.
    #[doc(alias = "cuGraphExecUpdate")]
    pub fn update(&mut self, graph: &Graph) -> Result<()> {
        let _span = tracing::debug_span!("update", nodes = graph.description.nodes.len()).entered();
        let result = self.update_in_place(graph);
        crate::reclaim::drain();
        result
    }

    /// Like [`update`](Self::update), with the same rules for handles and disabled nodes, but
    /// instantiates `graph` if an update is refused.
    ///
    /// # Errors
    ///
    /// Those of `update` other than a refusal, and those of [`Graph::instantiate`]. The executable
    /// is then unchanged.
    pub fn update_or_reinstantiate(&mut self, graph: &Graph) -> Result<Updated> {
        let (node, reason) = match self.update(graph) {
            Err(Error::Update { node, reason }) => (node, reason),
            other => return other.map(|()| Updated::InPlace),
        };
        tracing::debug!(node, %reason, "update refused, instantiating anew");
        self.reinstantiate(graph)?;
        Ok(Updated::Reinstantiated { node, reason })
    }

    fn reinstantiate(&mut self, graph: &Graph) -> Result<()> {
        let disabled = self.disabled_in(graph);
        let (instance, version) = Instance::new(graph, self.options, &self.panics, &disabled)?;
        let mut old = mem::replace(&mut self.instance, instance);
        self.disabled = disabled;
        self.pending_switches.clear();
        old.hold_with(&mut self.adopt(version), self.in_flight());
        Ok(())
    }

    /// Drops the graph that this was instantiated from, if an update has replaced any of the values
    /// that were kept for it.
    ///
    /// The drop of such a value may wait until no driver graph has the captured work, as an NCCL
    /// communicator's does. If [`restore_source`](Self::restore_source) could not make up for the
    /// loss, both the graph and the values stay.
    fn release_source(&mut self) {
        if self.instance.kept.is_empty() {
            return;
        }
        let description = &self.version.graph.description;
        let current = FxHashSet::from_iter(description.kept_for_captures().map(Owner::id));
        let is_needed = !self.disabled.is_empty()
            || self.options.device_launch
            || description.first_single_use().is_some();
        let instance = &mut *self.instance;
        if !is_needed && !(instance.kept.iter()).all(|owner| current.contains(&owner.id())) {
            instance.source = None;
            instance.kept.clear();
        }
    }

    /// Instantiates anew if the node handles have gone with the source.
    #[inline]
    pub(super) fn restore_source(&mut self) -> Result<()> {
        if self.instance.source.is_none() {
            tracing::debug!("instantiating anew, for a node update");
            self.reinstantiate(&self.graph().clone())?;
        }
        Ok(())
    }

    fn update_in_place(&mut self, graph: &Graph) -> Result<()> {
        Activity::allow_eager()?;
        if graph.description.context != self.graph().description.context {
            return Err(Error::ForeignContext);
        }
        self.old_versions.make_room(self.claims.last().as_ref())?;
        self.lane.context().bind()?;
        self.apply_switches()?;
        compare(&self.graph().description, &graph.description)?;
        let lowered = lower(graph, &self.panics)?;
        if self.version.unfreed.is_some() || !lowered.unfreed.is_empty() {
            return Err(Refusal::Allocations.of_graph());
        }
        let source = lowered.source;
        let version = Version::anchored(graph, &source, lowered.bindings, &[]);

        // The driver keeps disabled nodes by position, which differs only if an edit moved one.
        // They are switched first, because that can be undone and the update cannot.
        let disabled_before = self.disabled.clone();
        let updated = self.disable_only(&self.disabled_in(graph)).and_then(|()| {
            (source.graph.with(|new| self.instance.raw.update(new)))
                .map_err(|rejection| explain(rejection, graph, &source))
        });
        if updated.is_err() {
            self.restore_disabled(disabled_before);
            return updated;
        }
        lowered.reservation.keep();
        let old = self.adopt(version);
        self.release_source();
        drop(old);
        self.keep_disabled(self.disabled.clone());
        Ok(())
    }

    fn disabled_in(&self, graph: &Graph) -> BTreeSet<Site> {
        let old = &self.graph().description;
        let carried = self.disabled.iter().filter_map(|&site| {
            let found = counterpart(old, &graph.description, site);
            if found.is_none() {
                tracing::debug!(
                    node = old.name(site),
                    "a disabled node is not in the new graph"
                );
            }
            found
        });
        carried.collect()
    }

    /// Returns the old version, which is held for the launches in flight.
    fn adopt(&mut self, version: Anchored<Version>) -> Anchored<Version> {
        self.claims.clear();
        version.add_claims(&mut self.claims);
        let in_flight = self.in_flight();
        self.version.hold_until(in_flight.clone());
        self.old_versions.retire(in_flight, (), ());
        self.is_half_patched = false;
        mem::replace(&mut self.version, version)
    }
}
