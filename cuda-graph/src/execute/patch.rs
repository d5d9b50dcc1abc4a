//! A batch of node updates.

use std::fmt;
use std::sync::Arc;

use crate::describe::Op;
use crate::operation::Functions;
use crate::{Error, Graph, Node, NodeId, Operation, Result};

/// New operations for some nodes, which [`Executable::set_all`](crate::Executable::set_all)
/// applies together.
#[derive(Default)]
#[must_use = "a patch does nothing until it is applied"]
pub struct Patch {
    pub(super) changes: Vec<(NodeId, Described)>,
    functions: Functions,
}

/// An error is kept until the patch is applied, when the node's label is known. Each part is behind
/// a pointer, since a patch of hundreds of nodes is moved several times.
type Described = Result<(Arc<Op>, Option<Box<Graph>>), Box<Error>>;

impl Patch {
    /// A patch that changes nothing yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// Gives `node` another operation. If a node is given several, the last one counts.
    pub fn set<O: Operation>(&mut self, node: Node<O>, operation: O) {
        let described = (operation.describe(&mut self.functions))
            .map(|(op, child)| (Arc::new(op), child.map(Box::new)))
            .map_err(Box::new);
        self.changes.push((node.id(), described));
    }

    /// How many operations it has been given.
    pub fn len(&self) -> usize {
        self.changes.len()
    }

    /// Whether it changes nothing.
    pub fn is_empty(&self) -> bool {
        self.changes.is_empty()
    }
}

impl fmt::Debug for Patch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Patch").field("len", &self.len()).finish()
    }
}
