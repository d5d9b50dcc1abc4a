//! Makes the branches of a captured graph run one after another.

use super::work::in_order;
use super::{NodeRef, edges_between};
use crate::Result;
use crate::driver::{GraphRef, Handle};
use crate::node::Kind;

/// Turns `graph`, and each graph nested in it, into a chain. One that is a chain keeps its edges.
///
/// After an error its nodes may be in no order, so it must not be launched.
pub(crate) fn make_chain(graph: GraphRef<'_>) -> Result<()> {
    let nodes = NodeRef::all(graph)?;
    for node in &nodes {
        if node.kind()? == Kind::CapturedChild {
            make_chain(node.child()?)?;
        }
    }
    let edges = edges_between(graph, &nodes)?;
    let order = in_order(nodes.len(), &edges)?;
    let mut present = Vec::from_iter(edges.iter().map(|&(from, to, _)| (from, to)));
    let mut wanted = Vec::from_iter(order.windows(2).map(|pair| (pair[0], pair[1])));
    present.dedup();
    wanted.sort_unstable();
    if present == wanted {
        return Ok(());
    }
    graph.remove_edges()?;
    wanted.into_iter().try_for_each(|(from, to)| {
        // SAFETY: both are nodes of `graph`. With all of these, every removed edge has a path again.
        unsafe { graph.add_edge(Handle(nodes[from].0), Handle(nodes[to].0)) }
    })
}
