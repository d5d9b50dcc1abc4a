//! Finds a graph's nodes, as handles that know their operation.

use crate::describe::Site;
use crate::{Error, Graph, Node, NodeId, Operation, Result};

impl Graph {
    /// The typed handle of a node, such as a captured one from [`nodes`](Self::nodes).
    ///
    /// # Errors
    ///
    /// [`Error::ForeignNode`] for another graph's id, and [`Error::Lookup`] if the node is of
    /// another kind.
    pub fn node<O: Operation>(&self, id: NodeId) -> Result<Node<O>> {
        let site = self.description.site(id)?;
        let fits = self.description.kind(site)? == O::KIND;
        let wanted = || format!("{} with that id", O::KIND.name());
        self.only(fits.then_some(site).into_iter(), wanted)
            .map(Node::new)
    }

    /// The one node of this kind, at any depth, that has `label`.
    ///
    /// # Errors
    ///
    /// [`Error::Lookup`] if there is none, or more than one.
    pub fn find<O: Operation>(&self, label: &str) -> Result<Node<O>> {
        let found = self
            .description
            .nodes
            .iter()
            .enumerate()
            .filter_map(|(index, node)| {
                (node.op.kind() == O::KIND && node.label.as_deref() == Some(label))
                    .then_some(index.into())
            });
        self.only(found, || format!("{} labelled {label:?}", O::KIND.name()))
            .map(Node::new)
    }

    /// The copy, inside `child`, of a node of the graph that was added as that child.
    ///
    /// # Errors
    ///
    /// [`Error::ForeignNode`] if `child` is not in this graph, and [`Error::Lookup`] unless it has
    /// exactly one copy of `original`.
    pub fn nested<O: Operation>(&self, child: Node<Self>, original: Node<O>) -> Result<Node<O>> {
        let (description, NodeId { serial, part }) = (&self.description, original.id());
        let copies = (description.inside(description.index(child.id())?))
            .filter(|&index| description.nodes[index].origins.contains(&serial))
            .map(|index| Site { index, part });
        self.node(self.only(copies, || "copy of that node in the child".into())?)
    }

    fn only(
        &self,
        found: impl Iterator<Item = Site>,
        wanted: impl FnOnce() -> String,
    ) -> Result<NodeId> {
        match found.collect::<Vec<_>>()[..] {
            [site] => Ok(self.description.id(site)),
            ref other => Err(Error::Lookup {
                wanted: wanted(),
                found: other.len(),
            }),
        }
    }
}
