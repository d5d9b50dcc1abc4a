//! Driver graphs: creating them and adding to them.

use std::ffi::CStr;
use std::marker::PhantomData;
use std::sync::Arc;
use std::{ptr, slice};

use cuda_graph_sys::{
    CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC, CUDA_MEM_ALLOC_NODE_PARAMS, CUgraph, CUgraph_st,
    CUgraphChildGraphNodeOwnership, CUgraphConditionalNodeType, CUgraphDependencyType,
    CUgraphEdgeData, CUgraphNode, CUgraphNodeParams, CUgraphNodeType, CUmemAllocationType,
    CUmemLocationType,
};
use cudarc::driver::CudaContext;

use super::node::Target;
use super::{Handle, NodeHandle, NodeParams, destroy, links, raw_context};
use crate::Result;

pub(crate) struct RawGraph {
    handle: Handle<CUgraph_st>,
    context: Arc<CudaContext>,
    /// False once a parent graph has taken it over.
    owned: bool,
}

impl RawGraph {
    pub(crate) fn new(context: &Arc<CudaContext>) -> Result<Self> {
        let mut graph = ptr::null_mut();
        // SAFETY: on success the graph is ours alone.
        unsafe {
            call!(cuGraphCreate(&mut graph, 0))?;
            Ok(Self::adopt(graph, context))
        }
    }

    /// # Safety
    ///
    /// The caller must own `graph`, and gives it up.
    pub(crate) unsafe fn adopt(graph: CUgraph, context: &Arc<CudaContext>) -> Self {
        Self {
            handle: Handle(graph),
            context: context.clone(),
            owned: true,
        }
    }

    /// Takes `&mut self` because the driver does no locking, not even for reads.
    ///
    /// The result is `None` after the graph has been moved into a parent.
    pub(crate) fn get(&mut self) -> Option<GraphRef<'_>> {
        self.owned.then_some(GraphRef {
            handle: self.handle.0,
            context: &self.context,
            exclusive: PhantomData,
        })
    }
}

impl Drop for RawGraph {
    fn drop(&mut self) {
        if self.owned {
            // SAFETY: we own the graph, and executables do not depend on it.
            destroy(&self.context, || unsafe {
                links::cutting(|| call!(cuGraphDestroy(self.handle.0)))
            });
        }
    }
}

/// A graph, or a child or body inside one, that this thread has to itself.
///
/// The `unsafe` methods share one contract: each [`NodeHandle`] must be a node of this graph, of
/// the kind that the method expects. Some add to it.
#[derive(Clone, Copy)]
pub(crate) struct GraphRef<'a> {
    pub(super) handle: CUgraph,
    pub(super) context: &'a Arc<CudaContext>,
    exclusive: PhantomData<&'a mut RawGraph>,
}

type Edges = (Vec<CUgraphNode>, Vec<CUgraphNode>, Vec<CUgraphEdgeData>);

/// The driver wants every unused byte to be zero, so fields are then set one at a time.
fn zeroed_params(type_: CUgraphNodeType) -> CUgraphNodeParams {
    CUgraphNodeParams {
        type_,
        ..Default::default()
    }
}

fn raw_nodes(nodes: &[NodeHandle]) -> Vec<CUgraphNode> {
    nodes.iter().map(|node| node.0).collect()
}

impl GraphRef<'_> {
    pub(crate) fn try_clone(self) -> Result<RawGraph> {
        let mut clone = ptr::null_mut();
        // SAFETY: the graph is borrowed, and on success the clone is ours alone.
        unsafe {
            links::following(|| call!(cuGraphClone(&mut clone, self.handle)))?;
            Ok(RawGraph::adopt(clone, self.context))
        }
    }

    /// The nodes in the order of their creation, which clones keep.
    pub(crate) fn nodes(self) -> Result<Vec<NodeHandle>> {
        let mut count = 0;
        // SAFETY: a null array asks for the count.
        unsafe { call!(cuGraphGetNodes(self.handle, ptr::null_mut(), &mut count)) }?;
        let mut nodes = vec![ptr::null_mut(); count];
        if count > 0 {
            // SAFETY: the array has `count` entries.
            unsafe { call!(cuGraphGetNodes(self.handle, nodes.as_mut_ptr(), &mut count)) }?;
        }
        Ok(nodes.into_iter().map(Handle).collect())
    }

    pub(crate) fn handle(self) -> Handle<CUgraph_st> {
        Handle(self.handle)
    }

    /// Where each edge starts, where it ends, and of which kind it is.
    pub(super) fn edges(self) -> Result<Edges> {
        let (none, no_data, mut count) = (ptr::null_mut(), ptr::null_mut(), 0);
        // SAFETY: null arrays ask for the count.
        unsafe {
            call!(cuGraphGetEdges_v2(
                self.handle,
                none,
                none,
                no_data,
                &mut count
            ))
        }?;
        let (mut from, mut to) = (vec![ptr::null_mut(); count], vec![ptr::null_mut(); count]);
        let mut data = vec![CUgraphEdgeData::default(); count];
        if count > 0 {
            let (from, to, data) = (from.as_mut_ptr(), to.as_mut_ptr(), data.as_mut_ptr());
            // SAFETY: each array has `count` entries.
            unsafe { call!(cuGraphGetEdges_v2(self.handle, from, to, data, &mut count)) }?;
        }
        Ok((from, to, data))
    }

    /// Leaves the nodes in no order. The caller must order them again before any launch.
    pub(crate) fn remove_edges(self) -> Result<()> {
        let (from, to, data) = self.edges()?;
        if from.is_empty() {
            return Ok(());
        }
        let (count, from, to, data) = (from.len(), from.as_ptr(), to.as_ptr(), data.as_ptr());
        // SAFETY: these are the graph's own edges, and each array has `count` entries.
        unsafe {
            call!(cuGraphRemoveDependencies_v2(
                self.handle,
                from,
                to,
                data,
                count
            ))
        }
    }

    /// # Safety
    ///
    /// The type's contract.
    pub(crate) unsafe fn add_edge(self, from: NodeHandle, to: NodeHandle) -> Result<()> {
        // SAFETY: by the caller's contract; each array has one entry, and the data is optional.
        unsafe {
            call!(cuGraphAddDependencies_v2(
                self.handle,
                &from.0,
                &to.0,
                ptr::null(),
                1
            ))
        }
    }

    /// The graph and its executables hold `object` until their launches have ended.
    pub(crate) fn attach(self, object: &super::UserObject) -> Result<()> {
        // SAFETY: the graph is borrowed.
        unsafe { object.retain_in(self.handle) }
    }

    pub(crate) fn write_dot(self, path: &CStr, flags: u32) -> Result<()> {
        // SAFETY: the graph is borrowed, and the path is a C string.
        unsafe { call!(cuGraphDebugDotPrint(self.handle, path.as_ptr(), flags)) }
    }

    pub(crate) fn new_condition(self) -> Result<u64> {
        let (mut handle, context) = (0, raw_context(self.context));
        // SAFETY: the graph and its context are alive.
        unsafe {
            call!(cuGraphConditionalHandleCreate(
                &mut handle,
                self.handle,
                context,
                0,
                0
            ))
        }?;
        Ok(handle)
    }

    /// # Safety
    ///
    /// The type's contract, and that of [`NodeParams::apply`] for the parameters.
    pub(crate) unsafe fn add(
        self,
        after: &[NodeHandle],
        params: &NodeParams<'_>,
    ) -> Result<NodeHandle> {
        let after = raw_nodes(after);
        // SAFETY: by the caller's contract.
        unsafe { params.apply(Target::New(self.handle, &after), raw_context(self.context)) }
    }

    /// # Safety
    ///
    /// As for [`add`](Self::add).
    pub(crate) unsafe fn set(self, node: NodeHandle, params: &NodeParams<'_>) -> Result<()> {
        // SAFETY: by the caller's contract.
        unsafe { params.apply(Target::Definition(node.0), raw_context(self.context)) }.map(drop)
    }

    /// # Safety
    ///
    /// The type's contract, and `to` must wait for `from` before it touches memory.
    pub(crate) unsafe fn add_programmatic_edge(
        self,
        from: NodeHandle,
        to: NodeHandle,
    ) -> Result<()> {
        let data = CUgraphEdgeData {
            from_port: CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC as u8,
            type_: CUgraphDependencyType::CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC.0 as u8,
            ..Default::default()
        };
        // SAFETY: by the caller's contract; each array has one entry.
        unsafe {
            call!(cuGraphAddDependencies_v2(
                self.handle,
                &from.0,
                &to.0,
                &data,
                1
            ))
        }
    }

    /// Returns the node and the address that it allocates.
    ///
    /// # Safety
    ///
    /// The type's contract.
    pub(crate) unsafe fn add_alloc(
        self,
        after: &[NodeHandle],
        bytes: usize,
    ) -> Result<(NodeHandle, u64)> {
        let mut params = CUDA_MEM_ALLOC_NODE_PARAMS::default();
        params.poolProps.allocType = CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED;
        params.poolProps.location.type_ = CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE;
        params.poolProps.location.id = self.context.cu_device();
        params.bytesize = bytes.max(1);
        let (mut node, after) = (ptr::null_mut(), raw_nodes(after));
        let (first, count) = (after.as_ptr(), after.len());
        // SAFETY: by the caller's contract.
        unsafe {
            call!(cuGraphAddMemAllocNode(
                &mut node,
                self.handle,
                first,
                count,
                &mut params
            ))
        }?;
        Ok((Handle(node), params.dptr))
    }

    /// # Safety
    ///
    /// The type's contract, and the node must come after every use of the allocation.
    pub(crate) unsafe fn add_free(self, after: &[NodeHandle], address: u64) -> Result<NodeHandle> {
        let (mut node, after) = (ptr::null_mut(), raw_nodes(after));
        let (first, count) = (after.as_ptr(), after.len());
        // SAFETY: by the caller's contract.
        unsafe {
            call!(cuGraphAddMemFreeNode(
                &mut node,
                self.handle,
                first,
                count,
                address
            ))
        }?;
        Ok(Handle(node))
    }

    /// # Safety
    ///
    /// The type's contract, and what `child` uses must outlive every launch of this graph.
    pub(crate) unsafe fn add_cloned_child(
        self,
        after: &[NodeHandle],
        child: GraphRef<'_>,
    ) -> Result<NodeHandle> {
        let (mut node, after) = (ptr::null_mut(), raw_nodes(after));
        let (first, count) = (after.as_ptr(), after.len());
        // SAFETY: by the caller's contract.
        links::following(|| unsafe {
            call!(cuGraphAddChildGraphNode(
                &mut node,
                self.handle,
                first,
                count,
                child.handle
            ))
        })?;
        Ok(Handle(node))
    }

    /// # Safety
    ///
    /// As for [`add_cloned_child`](Self::add_cloned_child). `child` must not have been moved or
    /// instantiated, and the driver must be 12.9 or later.
    pub(crate) unsafe fn add_moved_child(
        self,
        after: &[NodeHandle],
        child: &mut RawGraph,
    ) -> Result<NodeHandle> {
        let mut params = zeroed_params(CUgraphNodeType::CU_GRAPH_NODE_TYPE_GRAPH);
        params.__bindgen_anon_1.graph.graph = child.handle.0;
        params.__bindgen_anon_1.graph.ownership =
            CUgraphChildGraphNodeOwnership::CU_GRAPH_CHILD_GRAPH_OWNERSHIP_MOVE;
        // SAFETY: by the caller's contract.
        let node = unsafe { self.add_general(after, &mut params) }?;
        child.owned = false;
        Ok(node)
    }

    /// Returns the node and its empty bodies.
    ///
    /// # Safety
    ///
    /// The type's contract, and `condition` must be this graph's and serve no other node.
    pub(crate) unsafe fn add_conditional(
        self,
        after: &[NodeHandle],
        condition: u64,
        kind: CUgraphConditionalNodeType,
        bodies: usize,
    ) -> Result<(NodeHandle, Vec<Self>)> {
        let mut params = zeroed_params(CUgraphNodeType::CU_GRAPH_NODE_TYPE_CONDITIONAL);
        params.__bindgen_anon_1.conditional.handle = condition;
        params.__bindgen_anon_1.conditional.type_ = kind;
        params.__bindgen_anon_1.conditional.size = bodies as u32;
        params.__bindgen_anon_1.conditional.ctx = raw_context(self.context);
        // SAFETY: on success the driver lends an array of `bodies` graphs that live with the node.
        unsafe {
            let node = self.add_general(after, &mut params)?;
            let bodies =
                slice::from_raw_parts(params.__bindgen_anon_1.conditional.phGraph_out, bodies);
            Ok((
                node,
                bodies
                    .iter()
                    .map(|&handle| Self { handle, ..self })
                    .collect(),
            ))
        }
    }

    /// # Safety
    ///
    /// The type's contract, and `params` must be valid, and zero in every unused byte.
    unsafe fn add_general(
        self,
        after: &[NodeHandle],
        params: &mut CUgraphNodeParams,
    ) -> Result<NodeHandle> {
        let (mut node, after) = (ptr::null_mut(), raw_nodes(after));
        let (first, count) = (after.as_ptr(), after.len());
        // SAFETY: by the caller's contract.
        unsafe {
            call!(cuGraphAddNode_v2(
                &mut node,
                self.handle,
                first,
                ptr::null(),
                count,
                params
            ))
        }?;
        Ok(Handle(node))
    }

    /// The graph inside a child node.
    ///
    /// # Safety
    ///
    /// `node` must be a child node of this graph, at any depth.
    pub(crate) unsafe fn child(self, node: NodeHandle) -> Result<Self> {
        let mut handle = ptr::null_mut();
        // SAFETY: by the caller's contract. The embedded graph lives as long as this one.
        unsafe { call!(cuGraphChildGraphNodeGetGraph(node.0, &mut handle)) }?;
        Ok(Self { handle, ..self })
    }
}
