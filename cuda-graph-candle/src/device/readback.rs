//! Reads the nodes that an open capture has caught back as ops.

use std::sync::Arc;
use std::{ptr, slice};

use cuda_graph::Result;
use cuda_graph::sys::{
    CU_LAUNCH_PARAM_BUFFER_POINTER_AS_INT, CU_LAUNCH_PARAM_BUFFER_SIZE_AS_INT,
    CU_LAUNCH_PARAM_END_AS_INT, CUDA_KERNEL_NODE_PARAMS, CUDA_MEMCPY3D, CUDA_MEMSET_NODE_PARAMS,
    CUgraph, CUgraphEdgeData, CUgraphNode, CUgraphNodeType as Type, CUkernelNodeAttrID as Id,
    CUkernelNodeAttrValue, CUmemorytype,
};

use super::raw::{Progress, call};
use crate::trace::{Attributes, Function, Kernel, Op};

/// The port of an edge that lets a kernel start once the one before it has signalled.
const PROGRAMMATIC_PORT: u8 = 1;

pub(crate) enum Catch {
    /// Kernels, copies and fills, one after another.
    Chain(Vec<Op>),
    /// Other work that is complete, and so can be split off as a segment.
    Closed,
    /// Work that later calls may have to complete, by a join or a free.
    Open,
}

/// Describes a function by its handle.
pub(crate) type Describe<'a> = dyn FnMut(usize) -> Result<Arc<Function>> + 'a;

/// # Safety
///
/// `graph` must be that of a capture that is open.
pub(crate) unsafe fn count_nodes(graph: usize) -> Result<usize> {
    let (graph, mut count) = (ptr::with_exposed_provenance_mut(graph), 0);
    // SAFETY: by the caller's contract. A null array asks for the count.
    unsafe { call!(cuGraphGetNodes(graph, ptr::null_mut(), &mut count)) }.map(|()| count)
}

/// # Safety
///
/// `progress` must be where this thread's capture stands now, and its kernels must be loaded.
pub(crate) unsafe fn read(progress: &Progress, describe: &mut Describe<'_>) -> Result<Catch> {
    let graph: CUgraph = ptr::with_exposed_provenance_mut(progress.graph);
    // SAFETY: by the caller's contract.
    let mut count = unsafe { count_nodes(progress.graph) }?;
    let mut nodes = vec![Node(ptr::null_mut()); count];
    // SAFETY: the array has `count` entries, and a `Node` is a handle.
    unsafe {
        call!(cuGraphGetNodes(
            graph,
            nodes.as_mut_ptr().cast(),
            &mut count
        ))
    }?;
    let kinds = nodes
        .iter()
        .map(|node| node.kind())
        .collect::<Result<Vec<_>>>()?;
    let edges = if count > 1 {
        // SAFETY: by the caller's contract.
        unsafe { edges(graph) }?
    } else {
        Vec::new()
    };

    let sources = rustc_hash::FxHashSet::from_iter(edges.iter().map(|(from, ..)| from.0));
    let allocates = |kind| {
        [
            Type::CU_GRAPH_NODE_TYPE_MEM_ALLOC,
            Type::CU_GRAPH_NODE_TYPE_MEM_FREE,
        ]
        .contains(kind)
    };
    if count - sources.len() > progress.tails || kinds.iter().any(allocates) {
        return Ok(Catch::Open);
    }
    let links = nodes.windows(2).zip(&edges);
    let is_link = |(pair, (from, to, data)): (&[Node], &Edge)| {
        pair == [*from, *to] && data.from_port <= PROGRAMMATIC_PORT
    };
    if edges.len() + 1 != count || !links.into_iter().all(is_link) {
        return Ok(Catch::Closed);
    }
    let mut ops = Vec::with_capacity(count);
    for (index, (node, kind)) in nodes.iter().zip(kinds).enumerate() {
        // The first kernel has no edge to tell whether it may start early, so it does not.
        let programmatic = index > 0 && edges[index - 1].2.from_port == PROGRAMMATIC_PORT;
        let op = match kind {
            Type::CU_GRAPH_NODE_TYPE_KERNEL => node.kernel(programmatic, describe)?,
            Type::CU_GRAPH_NODE_TYPE_MEMCPY => node.copy()?,
            Type::CU_GRAPH_NODE_TYPE_MEMSET => node.fill()?,
            _ => None,
        };
        match op {
            Some(op) => ops.push(op),
            None => return Ok(Catch::Closed),
        }
    }
    Ok(Catch::Chain(ops))
}

type Edge = (Node, Node, CUgraphEdgeData);

/// # Safety
///
/// `graph` must be alive.
unsafe fn edges(graph: CUgraph) -> Result<Vec<Edge>> {
    let (none, mut count) = (ptr::null_mut(), 0);
    // SAFETY: null arrays ask for the count.
    unsafe {
        call!(cuGraphGetEdges_v2(
            graph,
            none,
            none,
            ptr::null_mut(),
            &mut count
        ))
    }?;
    let [mut from, mut to] = [(); 2].map(|()| vec![ptr::null_mut(); count]);
    let mut data = vec![CUgraphEdgeData::default(); count];
    if count > 0 {
        let (from, to, data) = (from.as_mut_ptr(), to.as_mut_ptr(), data.as_mut_ptr());
        // SAFETY: each array has `count` entries.
        unsafe { call!(cuGraphGetEdges_v2(graph, from, to, data, &mut count)) }?;
    }
    let edges = from.into_iter().zip(to).zip(data);
    Ok(edges
        .map(|((from, to), data)| (Node(from), Node(to), data))
        .collect())
}

/// A node of the graph that [`read`] was given. None leaves that function.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(transparent)]
struct Node(CUgraphNode);

impl Node {
    fn kind(self) -> Result<Type> {
        let mut kind = Type(0);
        // SAFETY: the node is alive.
        unsafe { call!(cuGraphNodeGetType(self.0, &mut kind)) }.map(|()| kind)
    }

    fn attribute(self, id: Id) -> Result<[u32; 16]> {
        let mut value = CUkernelNodeAttrValue::default();
        // SAFETY: the node is alive, and `pad` spans the zeroed union.
        unsafe {
            call!(cuGraphKernelNodeGetAttribute(self.0, id, &mut value))?;
            Ok(cuda_graph::bytemuck::cast(value.pad))
        }
    }

    fn kernel(self, programmatic: bool, describe: &mut Describe<'_>) -> Result<Option<Op>> {
        let mut launch = CUDA_KERNEL_NODE_PARAMS::default();
        // SAFETY: the node is alive. One without a function names a kernel of a loaded library.
        unsafe {
            call!(cuGraphKernelNodeGetParams_v2(self.0, &mut launch))?;
            if launch.func.is_null() {
                call!(cuKernelGetFunction(&mut launch.func, launch.kern))?;
            }
        }
        let function = describe(launch.func.expose_provenance())?;
        let sizes = &function.parameter_sizes;
        // SAFETY: the node lends its function's arguments in one of these two ways.
        let arguments = unsafe {
            pack(launch.kernelParams, sizes).or_else(|| pack_from_buffer(&launch, sizes))
        };
        let Some(arguments) = arguments else {
            return Ok(None);
        };
        let [x, y, z, ..] = self.attribute(Id::CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION)?;
        Ok(Some(Op::Kernel(Kernel {
            function,
            grid: [launch.gridDimX, launch.gridDimY, launch.gridDimZ],
            block: [launch.blockDimX, launch.blockDimY, launch.blockDimZ],
            shared_bytes: launch.sharedMemBytes,
            attributes: Attributes {
                cluster: (x != 0).then_some([x, y, z]),
                cooperative: self.attribute(Id::CU_LAUNCH_ATTRIBUTE_COOPERATIVE)?[0] != 0,
                programmatic,
                is_beside: false,
            },
            arguments,
        })))
    }

    fn copy(self) -> Result<Option<Op>> {
        let mut copy = CUDA_MEMCPY3D::default();
        // SAFETY: the node is alive.
        unsafe { call!(cuGraphMemcpyNodeGetParams(self.0, &mut copy)) }?;
        let is_plain = [copy.srcMemoryType, copy.dstMemoryType]
            == [CUmemorytype::CU_MEMORYTYPE_DEVICE; 2]
            && [copy.Height, copy.Depth] == [1; 2]
            && [copy.srcY, copy.srcZ, copy.dstY, copy.dstZ] == [0; 4];
        Ok(is_plain.then(|| Op::Copy {
            to: copy.dstDevice + copy.dstXInBytes as u64,
            from: copy.srcDevice + copy.srcXInBytes as u64,
            bytes: copy.WidthInBytes,
        }))
    }

    fn fill(self) -> Result<Option<Op>> {
        let mut fill = CUDA_MEMSET_NODE_PARAMS::default();
        // SAFETY: the node is alive.
        unsafe { call!(cuGraphMemsetNodeGetParams(self.0, &mut fill)) }?;
        let (element, bytes) = (fill.elementSize as usize, fill.value.to_le_bytes());
        let is_plain = fill.height == 1 && bytes.iter().take(element).all(|byte| *byte == bytes[0]);
        Ok(is_plain.then(|| Op::Fill {
            to: fill.dst,
            value: bytes[0],
            bytes: fill.width * element,
        }))
    }
}

/// A launch's arguments, back to back. `None` if they were passed in some other way.
///
/// # Safety
///
/// `places` must be null, or point to a pointer to each argument of these sizes.
pub(crate) unsafe fn pack(places: *mut *mut std::ffi::c_void, sizes: &[usize]) -> Option<Vec<u8>> {
    if places.is_null() && !sizes.is_empty() {
        return None;
    }
    let mut arguments = Vec::with_capacity(sizes.iter().sum());
    for (index, &size) in sizes.iter().enumerate() {
        // SAFETY: by the caller's contract.
        arguments.extend_from_slice(unsafe {
            slice::from_raw_parts(places.add(index).read().cast(), size)
        });
    }
    Some(arguments)
}

/// Like [`pack`], for a launch that has its arguments in one buffer, as cuBLAS's kernels for half
/// types do.
///
/// # Safety
///
/// `launch` must be lent by a live node, and its function have parameters of these sizes.
unsafe fn pack_from_buffer(launch: &CUDA_KERNEL_NODE_PARAMS, sizes: &[usize]) -> Option<Vec<u8>> {
    let option = |wanted: u32| {
        // SAFETY: the list is null, or has pairs of a key and a value up to its end marker.
        unsafe {
            let mut pair = launch.extra;
            while !pair.is_null() && pair.read().addr() != CU_LAUNCH_PARAM_END_AS_INT as usize {
                if pair.read().addr() == wanted as usize {
                    return Some(pair.add(1).read());
                }
                pair = pair.add(2);
            }
            None
        }
    };
    let (start, bytes) = (
        option(CU_LAUNCH_PARAM_BUFFER_POINTER_AS_INT)?,
        option(CU_LAUNCH_PARAM_BUFFER_SIZE_AS_INT)?,
    );
    // SAFETY: those are the buffer and its size.
    let buffer = unsafe { slice::from_raw_parts(start.cast::<u8>(), bytes.cast::<usize>().read()) };
    let mut arguments = Vec::with_capacity(buffer.len());
    for index in 0..sizes.len() {
        let (mut offset, mut size) = (0, 0);
        // SAFETY: the function is loaded, and has this parameter.
        let asked: Result<()> = unsafe {
            call!(cuFuncGetParamInfo(
                launch.func,
                index,
                &mut offset,
                &mut size
            ))
        };
        arguments.extend_from_slice(asked.ok().and(buffer.get(offset..offset + size))?);
    }
    Some(arguments)
}
