//! Seeing a graph: as data, as a tree and as DOT.

mod dot;
mod parameters;
mod tree;

#[cfg(test)]
mod tests;

use std::fmt;

use rustc_hash::FxHashMap;

use crate::describe::{Description, Site};
use crate::{Graph, NodeId, Parameters, Result};

pub use self::dot::DriverDotOptions;

/// One node of a graph.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct NodeInfo {
    /// [`Graph::node`] turns it into a typed handle.
    pub id: NodeId,
    /// What [`Builder::label`](crate::Builder::label) gave it.
    pub label: Option<String>,
    /// The conditional, child or segment that it is in, and the number of the body.
    pub parent: Option<(NodeId, usize)>,
    /// What it does.
    pub parameters: Parameters,
}

/// A dependency between two nodes of one body.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Edge {
    /// The node that goes first.
    pub from: NodeId,
    /// The node that waits.
    pub to: NodeId,
    /// Whether the second kernel may start before the first has ended.
    pub programmatic: bool,
}

impl Graph {
    /// Every node at every depth, captured ones too, in the order of adding.
    ///
    /// # Errors
    ///
    /// If the driver cannot read the nodes of a captured segment.
    #[doc(alias = "cuGraphGetNodes")]
    pub fn nodes(&self) -> Result<Vec<NodeInfo>> {
        nodes(&self.description)
    }

    /// Every edge at every depth, captured ones too.
    ///
    /// # Errors
    ///
    /// If the driver cannot read the nodes of a captured segment.
    #[doc(alias = "cuGraphGetEdges")]
    pub fn edges(&self) -> Result<Vec<Edge>> {
        edges(&self.description)
    }
}

impl fmt::Display for Graph {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match View::of(&self.description) {
            Ok(view) => f.write_str(&tree::render(&view, f.alternate())),
            Err(error) => write!(f, "graph, unreadable: {error}"),
        }
    }
}

pub(crate) fn nodes(description: &Description) -> Result<Vec<NodeInfo>> {
    let mut nodes = Vec::new();
    for (index, node) in description.nodes.iter().enumerate() {
        let id = description.id(index);
        nodes.push(NodeInfo {
            id,
            label: node.label.as_deref().map(String::from),
            parent: node
                .scope
                .map(|(owner, body)| (description.id(owner), body)),
            parameters: Parameters::of(&node.op),
        });
        let Some(recording) = node.op.recording() else {
            continue;
        };
        nodes.extend(
            recording
                .parameters()?
                .iter()
                .enumerate()
                .map(|(part, captured)| NodeInfo {
                    id: description.id(Site {
                        index,
                        part: Some(part),
                    }),
                    label: None,
                    parent: Some((id, 0)),
                    parameters: node
                        .edits
                        .get(&part)
                        .map_or_else(|| captured.clone(), |op| Parameters::of(op)),
                }),
        );
    }
    Ok(nodes)
}

fn edges(description: &Description) -> Result<Vec<Edge>> {
    let mut edges = Vec::new();
    for (index, node) in description.nodes.iter().enumerate() {
        edges.extend(node.after.iter().map(|&from| Edge {
            from: description.id(from),
            to: description.id(index),
            programmatic: description.is_programmatic(from, index),
        }));
        let Some(recording) = node.op.recording() else {
            continue;
        };
        let id = |part| {
            description.id(Site {
                index,
                part: Some(part),
            })
        };
        edges.extend(
            recording
                .outline()?
                .edges
                .iter()
                .map(|&(from, to, programmatic)| Edge {
                    from: id(from),
                    to: id(to),
                    programmatic,
                }),
        );
    }
    Ok(edges)
}

/// Nodes and edges, indexed for printing. A node's number is its place in `nodes`.
struct View {
    nodes: Vec<NodeInfo>,
    /// For each node, those that it waits for, and whether programmatically.
    after: Vec<Vec<(usize, bool)>>,
    bodies: FxHashMap<Option<(NodeId, usize)>, Vec<usize>>,
}

impl View {
    fn of(description: &Description) -> Result<Self> {
        let nodes = nodes(description)?;
        let number: FxHashMap<_, _> = nodes
            .iter()
            .enumerate()
            .map(|(n, node)| (node.id, n))
            .collect();
        let mut after = vec![Vec::new(); nodes.len()];
        for edge in edges(description)? {
            after[number[&edge.to]].push((number[&edge.from], edge.programmatic));
        }
        let mut bodies = FxHashMap::<_, Vec<_>>::default();
        for (number, node) in nodes.iter().enumerate() {
            bodies.entry(node.parent).or_default().push(number);
        }
        Ok(Self {
            nodes,
            after,
            bodies,
        })
    }

    fn body(&self, parent: Option<(NodeId, usize)>) -> &[usize] {
        self.bodies.get(&parent).map_or(&[], Vec::as_slice)
    }
}
