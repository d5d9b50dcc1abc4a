//! Graphs and their nodes: building them, reading them back and destroying them.

use std::ffi::c_void;
use std::{mem, ptr};

use cuda_graph_sys::{
    CUDA_HOST_NODE_PARAMS, CUDA_KERNEL_NODE_PARAMS, CUDA_MEM_ALLOC_NODE_PARAMS, CUDA_MEMCPY3D,
    CUDA_MEMSET_NODE_PARAMS, CUgraphConditionalNodeType, CUgraphNodeParams,
    CUgraphNodeType as Type, CUkernelNodeAttrID, CUmemorytype, CUresult,
};

use crate::device::{HostFunction, Work};
use crate::{Driver, Kind, array};

#[derive(Default)]
pub(crate) struct Graph {
    pub(crate) nodes: Vec<u64>,
    pub(crate) user_objects: Vec<u64>,
}

pub(crate) struct Node {
    pub(crate) work: Work,
    after: Vec<u64>,
}

impl Work {
    pub(crate) fn inner_graphs(&self) -> &[u64] {
        match self {
            Self::Child(graph) => std::slice::from_ref(graph),
            Self::Conditional(bodies) => bodies,
            _ => &[],
        }
    }

    pub(crate) fn copy(params: &CUDA_MEMCPY3D) -> Self {
        // Each side sets one of its two addresses.
        Self::Copy {
            from: params.srcDevice | params.srcHost.addr() as u64,
            to: params.dstDevice | params.dstHost.addr() as u64,
        }
    }

    /// # Safety
    ///
    /// That of [`HostFunction::new`].
    pub(crate) unsafe fn host(params: &CUDA_HOST_NODE_PARAMS) -> Self {
        // SAFETY: by the caller's contract.
        Self::Host(unsafe { HostFunction::new(params.fn_, params.userData) })
    }

    pub(crate) fn replace(&mut self, new: Self) {
        let is_alike = mem::discriminant(self) == mem::discriminant(&new);
        require!(is_alike, "{self:x?} cannot become {new:x?}");
        *self = new;
    }
}

impl Driver {
    pub(crate) fn new_graph(&mut self) -> u64 {
        let graph = self.objects.create(Kind::Graph);
        self.graphs.insert(graph, Graph::default());
        graph
    }

    pub(crate) fn graph(&mut self, handle: u64) -> &mut Graph {
        self.objects.check(handle, Kind::Graph);
        self.graphs.get_mut(&handle).unwrap()
    }

    fn work(&mut self, node: u64) -> &mut Work {
        self.objects.check(node, Kind::Node);
        &mut self.nodes.get_mut(&node).unwrap().work
    }

    pub(crate) fn add_node(&mut self, graph: u64, after: &[u64], work: Work) -> u64 {
        let node = self.objects.create(Kind::Node);
        let nodes = &mut self.graph(graph).nodes;
        require!(
            after.iter().all(|other| nodes.contains(other)),
            "an edge leaves the graph"
        );
        nodes.push(node);
        let after = after.to_vec();
        self.nodes.insert(node, Node { work, after });
        node
    }

    /// Only captured graphs are cloned, and those are chains.
    fn clone_graph(&mut self, original: u64) -> u64 {
        let (clone, mut last) = (self.new_graph(), None);
        for node in self.graph(original).nodes.clone() {
            let work = self.work(node).clone();
            require!(
                !matches!(work, Work::Alloc(_)),
                "allocations cannot be cloned"
            );
            last = Some(self.add_node(clone, last.as_slice(), work));
        }
        self.graph(clone).user_objects = self.retain_user_objects_of(original);
        clone
    }

    pub(crate) fn destroy_graph(&mut self, handle: u64) {
        let graph = mem::take(self.graph(handle));
        self.objects.release(handle, Kind::Graph);
        for node in graph.nodes {
            for inner in self.work(node).inner_graphs().to_vec() {
                self.destroy_graph(inner);
            }
            self.objects.release(node, Kind::Node);
        }
        self.release_user_objects(&graph.user_objects);
    }

    /// # Safety
    ///
    /// `params` must hold the variant that its type names.
    unsafe fn general_work(&mut self, params: &mut CUgraphNodeParams) -> Work {
        if params.type_ == Type::CU_GRAPH_NODE_TYPE_GRAPH {
            self.require_version(12090, "moving a child");
            // SAFETY: by the caller's contract.
            return Work::Child(unsafe { params.__bindgen_anon_1.graph.graph }.addr() as u64);
        }
        require!(
            params.type_ == Type::CU_GRAPH_NODE_TYPE_CONDITIONAL,
            "it is not modelled"
        );
        // SAFETY: by the caller's contract.
        let params = unsafe { &mut params.__bindgen_anon_1.conditional };
        if params.size > 1 || params.type_ == CUgraphConditionalNodeType::CU_GRAPH_COND_TYPE_SWITCH
        {
            self.require_version(12080, "an else or a switch");
        }
        let bodies = Vec::from_iter((0..params.size).map(|_| self.new_graph()));
        params.phGraph_out = bodies.clone().leak().as_mut_ptr().cast();
        Work::Conditional(bodies)
    }
}

/// Exports the functions that add a node. They differ only after the list of dependencies.
macro_rules! adders {
    ($($name:ident($driver:ident $(, $argument:tt: $type:ty)*) $work:block)*) => {
        entry_points! {$(
            fn $name(
                $driver, node: &mut u64, graph: u64, after: *const u64, count: usize
                $(, $argument: $type)*
            ) {
                let work = $work;
                // SAFETY: the caller passes `count` dependencies.
                *node = $driver.add_node(graph, unsafe { array(after, count) }, work);
            }
        )*}
    };
}

adders! {
    cuGraphAddKernelNode_v2(driver, params: &CUDA_KERNEL_NODE_PARAMS) {
        // SAFETY: the caller passes the function's arguments.
        unsafe { driver.kernel(params.func.addr() as u64, params.kernelParams) }
    }
    cuGraphAddHostNode(driver, params: &CUDA_HOST_NODE_PARAMS) {
        // SAFETY: the caller keeps the callback's data for its launches.
        unsafe { Work::host(params) }
    }
    cuGraphAddMemcpyNode(driver, params: &CUDA_MEMCPY3D, _: u64) { Work::copy(params) }
    cuGraphAddMemsetNode(driver, params: &CUDA_MEMSET_NODE_PARAMS, _: u64) {
        Work::Fill(params.dst)
    }
    cuGraphAddEventRecordNode(driver, event: u64) { Work::RecordEvent(event) }
    cuGraphAddEventWaitNode(driver, event: u64) { Work::WaitEvent(event) }
    cuGraphAddEmptyNode(driver) { Work::Empty }
    cuGraphAddChildGraphNode(driver, child: u64) { Work::Child(driver.clone_graph(child)) }
    cuGraphAddMemFreeNode(driver, address: u64) { Work::Free(address) }
    cuGraphAddMemAllocNode(driver, params: &mut CUDA_MEM_ALLOC_NODE_PARAMS) {
        params.dptr = driver.objects.reserve();
        Work::Alloc(params.dptr)
    }
}

/// Answers a query for a list: with its length if `out` is null, and otherwise with its items too.
///
/// # Safety
///
/// `out` must be null, or have room for `count` items.
unsafe fn list(items: &[u64], out: *mut u64, count: &mut usize) {
    if !out.is_null() {
        // SAFETY: by the caller's contract.
        unsafe { ptr::copy_nonoverlapping(items.as_ptr(), out, items.len().min(*count)) };
    }
    *count = items.len();
}

const WRONG_KIND: Result<(), CUresult> = Err(CUresult::CUDA_ERROR_INVALID_VALUE);

entry_points! {
    fn cuGraphCreate(driver, graph: &mut u64, _: u32) { *graph = driver.new_graph() }
    fn cuGraphClone(driver, clone: &mut u64, graph: u64) { *clone = driver.clone_graph(graph) }
    fn cuGraphDestroy(driver, graph: u64) { driver.destroy_graph(graph) }
    fn cuGraphAddNode_v2(
        driver, node: &mut u64, graph: u64, after: *const u64, _: usize, count: usize,
        params: &mut CUgraphNodeParams,
    ) {
        // SAFETY: the caller passes valid parameters and `count` dependencies.
        let (work, after) = unsafe { (driver.general_work(params), array(after, count)) };
        *node = driver.add_node(graph, after, work);
    }
    fn cuGraphConditionalHandleCreate(driver, out: &mut u64, graph: u64, _: u64, _: u32, _: u32) {
        *out = driver.graph(graph).nodes.len() as u64 + 1;
    }
    fn cuGraphAddDependencies_v2(driver, graph: u64, from: &u64, to: &u64, _: usize, count: usize) {
        let nodes = &driver.graph(graph).nodes;
        require!(count == 1, "several edges at once are not modelled");
        require!(nodes.contains(from) && nodes.contains(to), "an edge leaves the graph");
        driver.nodes.get_mut(to).unwrap().after.push(*from);
    }
    fn cuGraphKernelNodeSetAttribute(driver, node: u64, _: u32, _: usize) { driver.work(node); }
    fn cuGraphKernelNodeSetParams_v2(driver, node: u64, params: &CUDA_KERNEL_NODE_PARAMS) {
        // SAFETY: the caller passes the function's arguments.
        let work = unsafe { driver.kernel(params.func.addr() as u64, params.kernelParams) };
        driver.work(node).replace(work);
    }

    fn cuGraphGetNodes(driver, graph: u64, nodes: *mut u64, count: &mut usize) {
        // SAFETY: the caller gives room for `count` nodes, if for any.
        unsafe { list(&driver.graph(graph).nodes, nodes, count) };
    }
    fn cuGraphGetEdges_v2(
        driver, graph: u64, from: *mut u64, to: *mut u64, _: usize, count: &mut usize,
    ) {
        let nodes = driver.graph(graph).nodes.clone();
        let edges = |to: u64| driver.nodes[&to].after.iter().map(move |&from| (from, to));
        let (starts, ends): (Vec<_>, Vec<_>) = nodes.into_iter().flat_map(edges).unzip();
        // SAFETY: the caller gives room for `count` edges, if for any.
        unsafe {
            list(&starts, from, &mut count.clone());
            list(&ends, to, count);
        }
    }
    fn cuGraphNodeGetType(driver, node: u64, kind: &mut Type) {
        *kind = match driver.work(node) {
            Work::Kernel { .. } => Type::CU_GRAPH_NODE_TYPE_KERNEL,
            Work::Copy { .. } => Type::CU_GRAPH_NODE_TYPE_MEMCPY,
            Work::Fill(_) => Type::CU_GRAPH_NODE_TYPE_MEMSET,
            Work::Alloc(_) => Type::CU_GRAPH_NODE_TYPE_MEM_ALLOC,
            Work::Free(_) => Type::CU_GRAPH_NODE_TYPE_MEM_FREE,
            other => crate::misuse(format_args!("reading {other:x?} back is not modelled")),
        };
    }
    fn cuGraphChildGraphNodeGetGraph(driver, node: u64, graph: &mut u64) {
        let Work::Child(child) = *driver.work(node) else { return WRONG_KIND };
        *graph = child;
    }
    fn cuGraphKernelNodeGetParams_v2(driver, node: u64, params: &mut CUDA_KERNEL_NODE_PARAMS) {
        let Work::Kernel { function, arguments } = driver.work(node) else { return WRONG_KIND };
        let pointers = arguments.iter_mut().map(|word| ptr::from_mut(word).cast::<c_void>());
        params.kernelParams = Vec::from_iter(pointers).leak().as_mut_ptr();
        params.func = ptr::without_provenance_mut(*function as usize);
        (params.gridDimX, params.gridDimY, params.gridDimZ) = (1, 1, 1);
    }
    // No capture sets an attribute, and the caller has zeroed the value.
    fn cuGraphKernelNodeGetAttribute(driver, node: u64, id: CUkernelNodeAttrID, _: usize) {
        driver.work(node);
        let is_recent = id == CUkernelNodeAttrID::CU_LAUNCH_ATTRIBUTE_PREFERRED_CLUSTER_DIMENSION;
        if is_recent && driver.version < 12080 {
            return Err(CUresult::CUDA_ERROR_INVALID_VALUE);
        }
    }
    fn cuGraphMemcpyNodeGetParams(driver, node: u64, params: &mut CUDA_MEMCPY3D) {
        let Work::Copy { from, to } = *driver.work(node) else { return WRONG_KIND };
        (params.srcMemoryType, params.srcDevice) = (CUmemorytype::CU_MEMORYTYPE_UNIFIED, from);
        (params.dstMemoryType, params.dstDevice) = (CUmemorytype::CU_MEMORYTYPE_UNIFIED, to);
    }
    fn cuGraphMemsetNodeGetParams(driver, node: u64, params: &mut CUDA_MEMSET_NODE_PARAMS) {
        let Work::Fill(to) = *driver.work(node) else { return WRONG_KIND };
        (params.dst, params.elementSize, params.width, params.height) = (to, 4, 1, 1);
    }
    fn cuGraphMemAllocNodeGetParams(driver, node: u64, params: &mut CUDA_MEM_ALLOC_NODE_PARAMS) {
        let Work::Alloc(address) = *driver.work(node) else { return WRONG_KIND };
        params.dptr = address;
    }
    fn cuGraphMemFreeNodeGetParams(driver, node: u64, freed: &mut u64) {
        let Work::Free(address) = *driver.work(node) else { return WRONG_KIND };
        *freed = address;
    }
}
