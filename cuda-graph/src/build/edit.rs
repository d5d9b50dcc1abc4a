//! Changes to nodes and edges that are already there.

use std::sync::Arc;

use super::Builder;
use crate::describe::{Op, Schedule, Site};
use crate::error::blame;
use crate::{Error, Graph, Node, NodeId, Operation, Problem, Refusal, Result};

const ONLY_AT_TOP: &str =
    "nodes cannot be edited inside a fork or a conditional body: do it afterwards";

impl Builder {
    /// Replaces a node's operation, keeping its handle, label and edges.
    ///
    /// A child can become any graph. If that has the same nodes and edges, added in the same order,
    /// the handles of the nodes inside stay valid. Otherwise [`Graph::nested`] gives new ones, and
    /// the next node that you add waits for the whole graph.
    ///
    /// A captured node's replacement must have the same cluster size and launch attributes.
    ///
    /// # Errors
    ///
    /// [`Error::ForeignNode`] for another graph's handle, [`Error::Builder`] inside a fork or a
    /// body, and those of [`add`](Self::add). [`Error::Update`] for a change that a captured node
    /// cannot take.
    pub fn set<O: Operation>(&mut self, node: Node<O>, operation: O) -> Result<()> {
        self.require_top_level(ONLY_AT_TOP)?;
        let site = self.description.site(node.id())?;
        (operation.describe(&mut self.functions))
            .and_then(|(op, child)| self.replace(site, Arc::new(op), child))
            .map_err(|error| blame(error, || self.description.name(site)))
    }

    fn replace(&mut self, site: Site, op: Arc<Op>, child: Option<Graph>) -> Result<()> {
        let child = child.as_ref().map(|child| &*child.description);
        match (self.description.replace(site, op.clone(), child), child) {
            (
                Err(Error::Update {
                    reason: Refusal::Topology,
                    ..
                }),
                Some(child),
            ) => {
                self.description.refill(site.index, op, child)?;
                self.has_backward_edge |= child.has_backward_edge();
                self.continue_from_ends();
                Ok(())
            }
            (result, _) => result,
        }
    }

    fn continue_from_ends(&mut self) {
        (self.scope, self.frontier) = (None, self.description.ends(None, 0));
    }

    /// Removes a node, and all inside it. Its successors then wait for its predecessors, and the
    /// next node that you add waits for the whole graph.
    ///
    /// # Errors
    ///
    /// [`Error::ForeignNode`] for another graph's handle, [`Problem::Captured`] for a captured
    /// node, and [`Error::Builder`] inside a fork or a body.
    #[doc(alias = "cuGraphDestroyNode")]
    pub fn remove(&mut self, node: impl Into<NodeId>) -> Result<()> {
        self.require_top_level(ONLY_AT_TOP)?;
        self.description
            .remove(self.description.index(node.into())?);
        self.continue_from_ends();
        Ok(())
    }

    /// Makes the second node of each pair wait for the first. If one is refused, none is added.
    ///
    /// # Errors
    ///
    /// [`Problem::Cycle`], or [`Problem::OtherScope`] if a pair is not in one body or child. Also
    /// those of [`remove`](Self::remove).
    #[doc(alias = "cuGraphAddDependencies")]
    pub fn connect(&mut self, edges: &[(NodeId, NodeId)]) -> Result<()> {
        let mut added = self.resolve(edges)?;
        added.retain(|&(from, to)| self.set_edge(from, to, true));
        self.has_backward_edge |= added.iter().any(|(from, to)| from >= to);
        if !self.has_backward_edge {
            return Ok(());
        }
        Schedule::new(&self.description).map(drop).inspect_err(|_| {
            for &(from, to) in &added {
                self.set_edge(from, to, false);
            }
        })
    }

    /// Removes the edge from the first node of each pair to the second, or none if one is missing.
    ///
    /// # Errors
    ///
    /// [`Problem::NoEdge`] if an edge is missing. Also those of [`remove`](Self::remove).
    #[doc(alias = "cuGraphRemoveDependencies")]
    pub fn disconnect(&mut self, edges: &[(NodeId, NodeId)]) -> Result<()> {
        let edges = self.resolve(edges)?;
        let nodes = &self.description.nodes;
        if let Some(&(_, to)) = edges
            .iter()
            .find(|(from, to)| nodes[*to].after.binary_search(from).is_err())
        {
            return Err(Problem::NoEdge.at(self.description.name(to)));
        }
        for (from, to) in edges {
            self.set_edge(from, to, false);
        }
        Ok(())
    }

    fn resolve(&self, edges: &[(NodeId, NodeId)]) -> Result<Vec<(usize, usize)>> {
        self.require_top_level(ONLY_AT_TOP)?;
        let description = &self.description;
        let resolve = |&(from, to)| {
            let (from, to) = (description.index(from)?, description.index(to)?);
            if description.nodes[from].scope != description.nodes[to].scope {
                return Err(Problem::OtherScope.at(description.name(to)));
            }
            Ok((from, to))
        };
        edges.iter().map(resolve).collect()
    }

    /// Adds or removes an edge, and returns whether that changed anything.
    fn set_edge(&mut self, from: usize, to: usize, present: bool) -> bool {
        let after = &mut self.description.nodes[to].after;
        match (after.binary_search(&from), present) {
            (Err(at), true) => after.insert(at, from),
            (Ok(at), false) => _ = after.remove(at),
            _ => return false,
        }
        true
    }
}
