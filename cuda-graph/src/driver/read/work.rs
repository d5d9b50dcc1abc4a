//! Reads a captured graph as work that a stream can do, one node at a time.

use std::borrow::Cow;
use std::cmp::Reverse;
use std::collections::BinaryHeap;

use cuda_graph_sys::{CUDA_HOST_NODE_PARAMS, CUevent, CUfunction};
use cudarc::driver::LaunchConfig;
use rustc_hash::FxHashMap;

use super::{NodeRef, function_of, kernel, outline};
use crate::driver::{FunctionFacts, GraphRef, Handle, NodeHandle, NodeParams};
use crate::error::unnamed;
use crate::node::{Attributes, Kind};
use crate::{Problem, Result};

/// The work of one captured node.
pub(crate) struct NodeWork {
    /// The position of the node, or of the captured child that holds it.
    pub(crate) part: usize,
    /// For a kernel this lacks the sizes of the arguments, which it can only borrow from `sizes`.
    params: NodeParams<'static>,
    sizes: Vec<usize>,
}

impl NodeWork {
    pub(crate) fn params(&self) -> NodeParams<'_> {
        match self.params {
            NodeParams::Kernel {
                function,
                config,
                ref arguments,
                attributes,
                ..
            } => NodeParams::Kernel {
                function,
                config,
                arguments: Cow::Borrowed(arguments),
                sizes: &self.sizes,
                attributes,
            },
            ref other => other.clone(),
        }
    }
}

impl NodeRef<'_> {
    getter!(host, cuGraphHostNodeGetParams, CUDA_HOST_NODE_PARAMS);
    getter!(recorded_event, cuGraphEventRecordNodeGetEvent, CUevent);
    getter!(awaited_event, cuGraphEventWaitNodeGetEvent, CUevent);
}

/// Every node at every depth, in an order that respects the edges.
pub(crate) fn work_in_order(graph: GraphRef<'_>) -> Result<Vec<NodeWork>> {
    let (nodes, mut functions) = (NodeRef::all(graph)?, FxHashMap::default());
    let mut all = Vec::new();
    for part in in_order(nodes.len(), &outline(graph)?.edges)? {
        let node = nodes[part];
        if node.kind()? == Kind::CapturedChild {
            let inner = self::work_in_order(node.child()?)?;
            all.extend(inner.into_iter().map(|work| NodeWork { part, ..work }));
        } else {
            all.push(read_work(node, part, &mut functions)?);
        }
    }
    Ok(all)
}

/// The work of `node`, which is at position `part` of `graph`.
///
/// # Safety
///
/// `node` must be a node of `graph`, at any depth.
pub(crate) unsafe fn work_of(
    graph: GraphRef<'_>,
    node: NodeHandle,
    part: usize,
) -> Result<NodeWork> {
    read_work(NodeRef(node.0, graph), part, &mut FxHashMap::default())
}

fn read_work(
    node: NodeRef<'_>,
    part: usize,
    functions: &mut FxHashMap<CUfunction, FunctionFacts>,
) -> Result<NodeWork> {
    let mut sizes = Vec::new();
    let params = match node.kind()? {
        Kind::Kernel => {
            let call = kernel(node, functions)?;
            sizes.extend(call.arguments.iter().map(Vec::len));
            NodeParams::Kernel {
                function: Handle(function_of(&node.launch()?)?),
                config: LaunchConfig {
                    grid_dim: call.grid,
                    block_dim: call.block,
                    shared_mem_bytes: call.shared_bytes,
                },
                arguments: call.arguments.concat().into(),
                sizes: &[],
                attributes: Attributes {
                    cluster: call.cluster.map(Into::into),
                    cooperative: call.cooperative,
                    ..Attributes::default()
                },
            }
        }
        Kind::Copy => NodeParams::Copy(node.copy()?),
        Kind::Fill => NodeParams::Fill(node.fill()?),
        Kind::Callback => NodeParams::Host(node.host()?),
        Kind::RecordEvent => NodeParams::RecordEvent(Handle(node.recorded_event()?)),
        Kind::WaitEvent => NodeParams::WaitEvent(Handle(node.awaited_event()?)),
        Kind::Empty => NodeParams::Empty,
        _ => return Err(unnamed(Problem::NeedsDriverGraph)),
    };
    if sizes.contains(&0) {
        // The driver has lent the arguments in no form that we know.
        return Err(unnamed(Problem::NeedsDriverGraph));
    }
    Ok(NodeWork {
        part,
        params,
        sizes,
    })
}

/// Sorts the nodes topologically. A graph that was built by hand need not have its nodes in order,
/// and can even have a cycle.
pub(super) fn in_order(nodes: usize, edges: &[(usize, usize, bool)]) -> Result<Vec<usize>> {
    let (mut waiting_for, mut followers) = (vec![0; nodes], vec![Vec::new(); nodes]);
    for &(from, to, _) in edges {
        waiting_for[to] += 1;
        followers[from].push(to);
    }
    let roots = (0..nodes).filter(|&node| waiting_for[node] == 0);
    let (mut ready, mut order) = (BinaryHeap::from_iter(roots.map(Reverse)), Vec::new());
    while let Some(Reverse(node)) = ready.pop() {
        order.push(node);
        for &follower in &followers[node] {
            waiting_for[follower] -= 1;
            if waiting_for[follower] == 0 {
                ready.push(Reverse(follower));
            }
        }
    }
    match order.len() == nodes {
        true => Ok(order),
        false => Err(unnamed(Problem::Cycle)),
    }
}

#[cfg(test)]
mod tests {
    use super::in_order;

    #[test]
    fn nodes_keep_their_order_unless_an_edge_points_back() {
        assert_eq!(in_order(3, &[(0, 2, false)]).unwrap(), [0, 1, 2]);
        assert_eq!(in_order(3, &[(2, 0, false)]).unwrap(), [1, 2, 0]);
        assert!(in_order(3, &[(1, 2, false), (2, 1, false)]).is_err());
    }
}
