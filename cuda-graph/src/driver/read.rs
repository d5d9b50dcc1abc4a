//! Reads captured graphs back: for the audit, for comparing two of them, and for display.
//!
//! The modules of a graph's kernels must be loaded, which a capture's contract sees to.

use std::collections::hash_map::Entry;
use std::ffi::c_void;
use std::hash::Hasher;
use std::ops::Range;
use std::slice;

use cuda_graph_sys::{
    CU_LAUNCH_PARAM_BUFFER_POINTER_AS_INT, CU_LAUNCH_PARAM_END_AS_INT, CUDA_KERNEL_NODE_PARAMS,
    CUDA_MEM_ALLOC_NODE_PARAMS, CUDA_MEMCPY3D, CUDA_MEMSET_NODE_PARAMS, CUfunction, CUgraphNode,
    CUgraphNodeType as Type, CUkernelNodeAttrID as Id, CUkernelNodeAttrValue, CUmemorytype,
    CUresult,
};
use rustc_hash::{FxHashMap, FxHasher};

use super::function::required_cluster;
use super::{FunctionFacts, GraphRef, Handle, is_known_to_driver};
use crate::node::{Attributes, Form, KernelParameters, Kind, Parameters, Place};
use crate::{Error, Result};

/// A node of a borrowed graph.
#[derive(Clone, Copy)]
struct NodeRef<'a>(CUgraphNode, GraphRef<'a>);

type RequiredClusters = FxHashMap<CUfunction, Option<[u32; 3]>>;

/// Makes a getter that fills a zeroed struct from a node.
macro_rules! getter {
    ($name:ident, $call:ident, $type:ty) => {
        fn $name(self) -> Result<$type> {
            let mut value = <$type>::default();
            // SAFETY: the node is borrowed with its graph, and the driver checks its kind.
            unsafe { call!($call(self.0, &mut value)) }?;
            Ok(value)
        }
    };
}

mod chain;
// It uses the macro above.
mod work;

pub(crate) use self::chain::make_chain;
pub(crate) use self::work::{NodeWork, work_in_order, work_of};

impl<'a> NodeRef<'a> {
    fn all(graph: GraphRef<'a>) -> Result<Vec<Self>> {
        Ok(graph
            .nodes()?
            .iter()
            .map(|node| Self(node.0, graph))
            .collect())
    }

    getter!(copy, cuGraphMemcpyNodeGetParams, CUDA_MEMCPY3D);
    getter!(fill, cuGraphMemsetNodeGetParams, CUDA_MEMSET_NODE_PARAMS);
    getter!(
        alloc,
        cuGraphMemAllocNodeGetParams,
        CUDA_MEM_ALLOC_NODE_PARAMS
    );
    getter!(free, cuGraphMemFreeNodeGetParams, u64);
    getter!(
        launch,
        cuGraphKernelNodeGetParams_v2,
        CUDA_KERNEL_NODE_PARAMS
    );

    fn kind(self) -> Result<Kind> {
        let mut raw = Type(0);
        // SAFETY: the node is borrowed with its graph.
        unsafe { call!(cuGraphNodeGetType(self.0, &mut raw)) }?;
        Ok(match raw {
            Type::CU_GRAPH_NODE_TYPE_KERNEL => Kind::Kernel,
            Type::CU_GRAPH_NODE_TYPE_MEMCPY => Kind::Copy,
            Type::CU_GRAPH_NODE_TYPE_MEMSET => Kind::Fill,
            Type::CU_GRAPH_NODE_TYPE_HOST => Kind::Callback,
            Type::CU_GRAPH_NODE_TYPE_GRAPH => Kind::CapturedChild,
            Type::CU_GRAPH_NODE_TYPE_EMPTY => Kind::Empty,
            Type::CU_GRAPH_NODE_TYPE_WAIT_EVENT => Kind::WaitEvent,
            Type::CU_GRAPH_NODE_TYPE_EVENT_RECORD => Kind::RecordEvent,
            Type::CU_GRAPH_NODE_TYPE_MEM_ALLOC => Kind::Alloc,
            Type::CU_GRAPH_NODE_TYPE_MEM_FREE => Kind::Free,
            Type::CU_GRAPH_NODE_TYPE_CONDITIONAL => Kind::Conditional,
            _ => Kind::Other,
        })
    }

    fn child(self) -> Result<GraphRef<'a>> {
        // SAFETY: the node belongs to this graph, and the driver checks its kind.
        unsafe { self.1.child(Handle(self.0)) }
    }

    fn attribute(self, id: Id) -> Result<[u32; 16]> {
        let mut value = CUkernelNodeAttrValue::default();
        // SAFETY: the node is borrowed with its graph, and `pad` spans the zeroed union.
        unsafe {
            call!(cuGraphKernelNodeGetAttribute(self.0, id, &mut value))?;
            Ok(bytemuck::cast(value.pad))
        }
    }

    /// The size that the launch gives, or else the one that the function was compiled for.
    fn cluster(self, required: &mut RequiredClusters) -> Result<Option<[u32; 3]>> {
        let [x, y, z, ..] = self.attribute(Id::CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION)?;
        if x != 0 {
            return Ok(Some([x, y, z]));
        }
        let function = function_of(&self.launch()?)?;
        Ok(match required.entry(function) {
            Entry::Occupied(known) => *known.get(),
            // SAFETY: the module is loaded.
            Entry::Vacant(new) => *new.insert(unsafe { required_cluster(function) }?),
        })
    }

    fn attributes(self, required: &mut RequiredClusters) -> Result<Attributes> {
        Ok(Attributes {
            cluster: self.cluster(required)?,
            cooperative: self.attribute(Id::CU_LAUNCH_ATTRIBUTE_COOPERATIVE)?[0] != 0,
            priority: self.attribute(Id::CU_LAUNCH_ATTRIBUTE_PRIORITY)?[0].cast_signed(),
            ..Attributes::default()
        })
    }

    /// Hashes the attributes that only foreign code sets, each up to its last byte of content.
    ///
    /// The shared-memory carveout is left out, since updates are known to apply it.
    fn hash_other_attributes(self, has_cluster: bool, hasher: &mut FxHasher) -> Result<()> {
        const UNKNOWN: [CUresult; 2] = [
            CUresult::CUDA_ERROR_INVALID_VALUE,
            CUresult::CUDA_ERROR_NOT_SUPPORTED,
        ];
        let of_any = [
            (Id::CU_LAUNCH_ATTRIBUTE_ACCESS_POLICY_WINDOW, 28),
            (Id::CU_LAUNCH_ATTRIBUTE_MEM_SYNC_DOMAIN_MAP, 2),
            (Id::CU_LAUNCH_ATTRIBUTE_MEM_SYNC_DOMAIN, 4),
        ];
        // Asking for one that the driver does not know is slow, since it formats a message.
        let of_clusters = [
            (
                Id::CU_LAUNCH_ATTRIBUTE_CLUSTER_SCHEDULING_POLICY_PREFERENCE,
                4,
            ),
            (Id::CU_LAUNCH_ATTRIBUTE_PREFERRED_CLUSTER_DIMENSION, 12),
        ];
        let of_clusters = of_clusters.into_iter().filter(|_| has_cluster);
        for (id, bytes) in of_any.into_iter().chain(of_clusters) {
            match self.attribute(id) {
                // A driver that does not know an attribute cannot have it set either.
                Err(Error::Driver(error)) if UNKNOWN.contains(&CUresult(error.code)) => {}
                value => hasher.write(&bytemuck::bytes_of(&value?)[..bytes]),
            }
        }
        Ok(())
    }
}

fn function_of(launch: &CUDA_KERNEL_NODE_PARAMS) -> Result<CUfunction> {
    let mut function = launch.func;
    if function.is_null() {
        // SAFETY: a node without a function names a kernel of a loaded library.
        unsafe { call!(cuKernelGetFunction(&mut function, launch.kern)) }?;
    }
    Ok(function)
}

/// What a captured graph holds that limits its use.
#[derive(Debug, Default)]
pub(crate) struct Audit {
    pub(crate) nodes: usize,
    /// The size of the first copy to or from ordinary host memory.
    pub(crate) pageable_copy: Option<usize>,
    /// The size of an allocation that the graph does not free.
    pub(crate) unfreed: Option<usize>,
    pub(crate) allocations: Vec<Range<u64>>,
    /// The driver clones no graph with allocations, frees or conditionals.
    pub(crate) single_use: bool,
    pub(crate) illegal_in_body: Option<Kind>,
}

pub(crate) fn audit(graph: GraphRef<'_>) -> Result<Audit> {
    let mut audit = Audit::default();
    let mut allocated: Vec<Range<u64>> = Vec::new();
    let (mut freed, mut copies) = (Vec::new(), Vec::new());
    let mut unread = vec![graph];
    while let Some(graph) = unread.pop() {
        for node in NodeRef::all(graph)? {
            let kind = node.kind()?;
            audit.nodes += 1;
            audit.single_use |= matches!(kind, Kind::Alloc | Kind::Free | Kind::Conditional);
            if !kind.is_legal_in_body() || matches!(kind, Kind::Alloc | Kind::Free) {
                audit.illegal_in_body.get_or_insert(kind);
            }
            match kind {
                Kind::CapturedChild => unread.push(node.child()?),
                Kind::Copy => copies.push(node.copy()?),
                Kind::Free => freed.push(node.free()?),
                Kind::Alloc => {
                    let alloc = node.alloc()?;
                    allocated.push(alloc.dptr..alloc.dptr + alloc.bytesize as u64);
                }
                _ => {}
            }
        }
    }

    // The driver cannot look up a graph's allocations before the graph runs.
    let mut reaches = Vec::from_iter(allocated.iter().map(|range| (range.start, range.end)));
    reaches.sort_unstable();
    (1..reaches.len()).for_each(|at| reaches[at].1 = reaches[at].1.max(reaches[at - 1].1));
    let is_allocated = |address: u64| {
        let below = &reaches[..reaches.partition_point(|&(start, _)| start <= address)];
        below.last().is_some_and(|&(_, end)| address < end)
    };
    for copy in &copies {
        let types = [copy.srcMemoryType, copy.dstMemoryType];
        for (place, kind) in places(copy).iter().zip(types) {
            if let Some(address) = place.address
                && kind != CUmemorytype::CU_MEMORYTYPE_DEVICE
                && !is_allocated(address)
                && !is_known_to_driver(address)?
            {
                let bytes = copy.WidthInBytes * copy.Height * copy.Depth;
                audit.pageable_copy.get_or_insert(bytes);
            }
        }
    }

    // Addresses repeat, so each free cancels one allocation.
    let mut frees = FxHashMap::<u64, usize>::default();
    for address in freed {
        *frees.entry(address).or_default() += 1;
    }
    for range in &allocated {
        match frees.get_mut(&range.start) {
            Some(count @ 1..) => *count -= 1,
            _ => audit.unfreed = Some((range.end - range.start) as usize),
        }
    }
    audit.allocations = allocated;
    Ok(audit)
}

/// The part of a captured graph that an update must leave alone.
#[derive(Debug, Default)]
pub(crate) struct Outline {
    pub(crate) forms: Vec<Form>,
    /// From, to, and whether the edge is programmatic.
    pub(crate) edges: Vec<(usize, usize, bool)>,
    /// For each node, a hash of its other attributes, or of the graph nested in it.
    pub(crate) details: Vec<u64>,
}

pub(crate) fn outline(graph: GraphRef<'_>) -> Result<Outline> {
    let nodes = NodeRef::all(graph)?;
    let mut outline = Outline::default();
    let mut clusters = FxHashMap::default();
    for node in &nodes {
        let (mut form, mut details) = (Form::of(node.kind()?), FxHasher::default());
        if form.kind == Kind::Kernel {
            form.attributes = node.attributes(&mut clusters)?;
            node.hash_other_attributes(form.attributes.cluster.is_some(), &mut details)?;
        } else if form.kind == Kind::CapturedChild {
            details.write(format!("{:?}", self::outline(node.child()?)?).as_bytes());
        }
        outline.forms.push(form);
        outline.details.push(details.finish());
    }

    outline.edges = edges_between(graph, &nodes)?;
    for &(_, to, programmatic) in &outline.edges {
        outline.forms[to].attributes.programmatic |= programmatic;
    }
    Ok(outline)
}

/// The edges of `graph` as in an [`Outline`], in ascending order. `nodes` are all of its nodes.
fn edges_between(graph: GraphRef<'_>, nodes: &[NodeRef<'_>]) -> Result<Vec<(usize, usize, bool)>> {
    let (from, to, data) = graph.edges()?;
    let index: FxHashMap<_, _> = nodes
        .iter()
        .enumerate()
        .map(|(i, node)| (node.0, i))
        .collect();
    let mut edges = Vec::new();
    for ((from, to), data) in from.iter().zip(&to).zip(&data) {
        if let (Some(&from), Some(&to)) = (index.get(from), index.get(to)) {
            edges.push((from, to, data.type_ != 0));
        }
    }
    edges.sort_unstable();
    Ok(edges)
}

/// The position and the size of each cluster launch. `None` if a nested graph could hide one.
///
/// This takes a fraction of the driver calls of an [`outline`].
pub(crate) fn clusters(graph: GraphRef<'_>) -> Result<Option<Clusters>> {
    let (mut clusters, mut required) = (Vec::new(), RequiredClusters::default());
    for (index, node) in NodeRef::all(graph)?.into_iter().enumerate() {
        match node.kind()? {
            Kind::Kernel => clusters.extend(node.cluster(&mut required)?.map(|size| (index, size))),
            Kind::CapturedChild | Kind::Conditional => return Ok(None),
            _ => {}
        }
    }
    Ok(Some(clusters))
}

pub(crate) type Clusters = Vec<(usize, [u32; 3])>;

/// An owned copy of every node's parameters.
pub(crate) fn parameters(graph: GraphRef<'_>) -> Result<Vec<Parameters>> {
    let mut functions = FxHashMap::default();
    let read = |node: NodeRef<'_>| {
        Ok(match node.kind()? {
            Kind::Kernel => Parameters::Kernel(kernel(node, &mut functions)?),
            Kind::Copy => {
                let copy = node.copy()?;
                let [source, destination] = places(&copy);
                Parameters::Copy {
                    source,
                    destination,
                    extent: [copy.WidthInBytes, copy.Height, copy.Depth],
                }
            }
            Kind::Fill => {
                let fill = node.fill()?;
                Parameters::Fill {
                    destination: Place::new(Some(fill.dst), false, fill.pitch, fill.height),
                    value: fill.value.into(),
                    element_bytes: fill.elementSize as usize,
                    extent: [fill.width, fill.height],
                }
            }
            Kind::Alloc => Parameters::Alloc {
                bytes: node.alloc()?.bytesize,
            },
            Kind::Free => Parameters::Free,
            Kind::Callback => Parameters::Callback,
            Kind::RecordEvent => Parameters::RecordEvent,
            Kind::WaitEvent => Parameters::WaitEvent,
            Kind::Empty => Parameters::Empty,
            _ => Parameters::Opaque,
        })
    };
    NodeRef::all(graph)?.into_iter().map(read).collect()
}

fn places(copy: &CUDA_MEMCPY3D) -> [Place; 2] {
    let place = |kind, host: usize, device: u64, [x, y, z, pitch, rows]: [usize; 5]| {
        let on_host = kind == CUmemorytype::CU_MEMORYTYPE_HOST;
        let base = if on_host { host as u64 } else { device };
        let address = base + (x + pitch * (y + rows * z)) as u64;
        let address = (kind != CUmemorytype::CU_MEMORYTYPE_ARRAY).then_some(address);
        Place::new(address, on_host, pitch, copy.Height * copy.Depth)
    };
    let source = [
        copy.srcXInBytes,
        copy.srcY,
        copy.srcZ,
        copy.srcPitch,
        copy.srcHeight,
    ];
    let destination = [
        copy.dstXInBytes,
        copy.dstY,
        copy.dstZ,
        copy.dstPitch,
        copy.dstHeight,
    ];
    [
        place(
            copy.srcMemoryType,
            copy.srcHost.addr(),
            copy.srcDevice,
            source,
        ),
        place(
            copy.dstMemoryType,
            copy.dstHost.addr(),
            copy.dstDevice,
            destination,
        ),
    ]
}

fn kernel(
    node: NodeRef<'_>,
    functions: &mut FxHashMap<CUfunction, FunctionFacts>,
) -> Result<KernelParameters> {
    let launch = node.launch()?;
    let function = function_of(&launch)?;
    let facts = match functions.entry(function) {
        Entry::Occupied(known) => known.into_mut(),
        // SAFETY: the module is loaded.
        Entry::Vacant(new) => new.insert(unsafe { FunctionFacts::query(function) }?),
    };
    let layout = facts.parameter_offsets.iter().zip(&facts.parameter_sizes);
    // SAFETY: the node lends either a pointer to each argument or one buffer with them all, laid
    // out as the function says, until it changes.
    let arguments = layout.enumerate().map(|(index, (&offset, &size))| unsafe {
        let start = if launch.kernelParams.is_null() {
            packed_arguments(launch.extra).map(|buffer| buffer.add(offset))
        } else {
            Some(launch.kernelParams.add(index).read().cast::<u8>())
        };
        start.map_or_else(Vec::new, |start| {
            slice::from_raw_parts(start, size).to_vec()
        })
    });
    let config = cudarc::driver::LaunchConfig {
        grid_dim: (launch.gridDimX, launch.gridDimY, launch.gridDimZ),
        block_dim: (launch.blockDimX, launch.blockDimY, launch.blockDimZ),
        shared_mem_bytes: launch.sharedMemBytes,
    };
    let attributes = node.attributes(&mut [(function, facts.cluster)].into_iter().collect())?;
    Ok(KernelParameters::new(
        &facts.mangled_name,
        &config,
        &attributes,
        arguments.collect(),
    ))
}

/// # Safety
///
/// `extra` must be null or a terminated list of launch options.
unsafe fn packed_arguments(mut extra: *mut *mut c_void) -> Option<*mut u8> {
    // SAFETY: the list holds pairs of a key and a value, up to its end marker.
    unsafe {
        while !extra.is_null() && extra.read().addr() != CU_LAUNCH_PARAM_END_AS_INT as usize {
            if extra.read().addr() == CU_LAUNCH_PARAM_BUFFER_POINTER_AS_INT as usize {
                return Some(extra.add(1).read().cast());
            }
            extra = extra.add(2);
        }
    }
    None
}
