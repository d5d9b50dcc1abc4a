//! The kinds of work in a trace.

use std::ops::Range;
use std::sync::Arc;

use cuda_graph::RawFunction;
use cuda_graph_compiler::element::Kind;
use serde::{Deserialize, Serialize};

use super::{Collective, Meaning};

/// Where the driver puts allocations.
pub(super) const DEVICE_ADDRESSES: Range<u64> = 1 << 32..1 << 48;
/// Larger uploads are data, not tables of pointers.
const MAX_SCANNED_BYTES: usize = 64 << 10;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Op {
    Kernel(Kernel),
    /// A cuBLAS call, and the kernels that cuBLAS makes of it. There are none until it is asked.
    Product(Box<Product>, #[serde(skip)] Arc<[Op]>),
    /// A call of cuDNN, and its kernels. Without any, a foreign op behind it has its work.
    Convolution(Box<Convolution>, #[serde(skip)] Arc<[Op]>),
    Copy {
        to: u64,
        from: u64,
        bytes: usize,
    },
    Fill {
        to: u64,
        value: u8,
        bytes: usize,
    },
    Upload {
        to: u64,
        bytes: Arc<[u8]>,
        /// Nothing before it in the piece uses `to`, so it may happen earlier.
        is_fresh: bool,
    },
    Draw(Draw),
    /// One call of NCCL, or those of one group.
    Collectives(Vec<Collective>),
    Alloc {
        address: u64,
        bytes: u64,
    },
    Free {
        address: u64,
    },
    /// Captured work that is more than a chain of kernels, copies and fills.
    Foreign(Vec<ForeignNode>),
    /// Memory that the user has asked to [`keep`](crate::keep).
    Keep {
        address: u64,
    },
    /// Where the step has left a result. `what` has its number, type and shape.
    Output {
        address: u64,
        what: String,
    },
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Function {
    pub(crate) name: String,
    pub(crate) handle: usize,
    pub(crate) parameter_sizes: Vec<usize>,
    /// Keeps the module loaded. A trace that was read from text has none, and cannot run.
    #[serde(skip)]
    pub(crate) loaded: Option<RawFunction>,
    /// Only candle's own kernels have one.
    #[serde(skip)]
    pub(crate) meaning: Option<Meaning>,
}

impl PartialEq for Function {
    fn eq(&self, other: &Self) -> bool {
        self.handle == other.handle
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Kernel {
    pub(crate) function: Arc<Function>,
    pub(crate) grid: [u32; 3],
    pub(crate) block: [u32; 3],
    pub(crate) shared_bytes: u32,
    pub(crate) attributes: Attributes,
    /// Back to back, with the function's sizes.
    pub(crate) arguments: Vec<u8>,
}

/// A launch as its caller has described it.
pub(crate) struct Launch {
    pub(crate) function: *mut std::ffi::c_void,
    pub(crate) grid: [u32; 3],
    pub(crate) block: [u32; 3],
    pub(crate) shared_bytes: u32,
    pub(crate) programmatic: bool,
    /// Null if they are passed in some other way.
    pub(crate) arguments: *mut *mut std::ffi::c_void,
}

/// The settings of a launch that a patch cannot change.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct Attributes {
    pub(crate) cluster: Option<[u32; 3]>,
    pub(crate) cooperative: bool,
    pub(crate) programmatic: bool,
    /// A graph may run it at the same time as the kernel before it.
    pub(crate) is_beside: bool,
}

impl Kernel {
    /// Becomes a copy of `other`, reusing its own allocation for the arguments.
    pub(crate) fn assign(&mut self, other: &Self) {
        let mut arguments = std::mem::take(&mut self.arguments);
        arguments.clone_from(&other.arguments);
        *self = Self {
            function: other.function.clone(),
            arguments,
            ..*other
        };
    }

    pub(crate) fn each_argument(&self) -> impl Iterator<Item = &[u8]> {
        let mut rest = &self.arguments[..];
        (self.function.parameter_sizes.iter()).map_while(move |&size| rest.split_off(..size))
    }
}

/// The arguments of a batched matrix product, in cuBLAS's own numbering.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct Product {
    /// The two factors, and the result.
    pub(crate) matrices: [Matrix; 3],
    pub(crate) transposes: [u32; 2],
    /// m, n and k.
    pub(crate) size: [i32; 3],
    pub(crate) batch: i32,
    /// The bits of alpha and beta.
    pub(crate) scales: [u64; 2],
    /// The compute type and the algorithm. The routine for `f64` takes neither.
    pub(crate) method: Option<(u32, i32)>,
}

impl Product {
    /// The type of its elements, if it only writes a product of valid matrices to contiguous memory.
    pub(crate) fn plain_kind(&self) -> Option<Kind> {
        let ([a, b, c], [m, n, k]) = (&self.matrices, self.size);
        let kind = match c.element {
            0 => Kind::F32,
            1 => Kind::F64,
            2 => Kind::F16,
            14 => Kind::BF16,
            _ => return None,
        };
        let one = match (self.method.map(|(compute_type, _)| compute_type), kind) {
            (None | Some(70), Kind::F64) => 1_f64.to_bits(),
            (_, Kind::F64) => return None,
            (Some(64), Kind::F16) => half::f16::ONE.to_bits().into(),
            (Some(68 | 74 | 75 | 77), _) => 1_f32.to_bits().into(),
            _ => return None,
        };
        let is_valid = |matrix: &Matrix, transpose: u32, rows: [i32; 2]| {
            matrix.element == c.element
                && (rows.get(transpose as usize)).is_some_and(|&rows| matrix.leading >= rows)
        };
        let is_plain = self.scales == [one, 0]
            && [m, n, k, self.batch].iter().all(|&size| size > 0)
            && is_valid(a, self.transposes[0], [m, k])
            && is_valid(b, self.transposes[1], [k, n])
            && c.leading == m
            && (self.batch == 1 || c.stride == i64::from(m) * i64::from(n));
        is_plain.then_some(kind)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct Matrix {
    pub(crate) address: u64,
    pub(crate) element: u32,
    pub(crate) leading: i32,
    pub(crate) stride: i64,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Convolution {
    /// The contents of its descriptors, its scales, its algorithm and the size of its workspace.
    pub(crate) settings: Vec<i64>,
    /// The input, the filter, the result and the workspace.
    pub(crate) addresses: [u64; 4],
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Draw {
    pub(crate) generator: usize,
    pub(crate) to: u64,
    pub(crate) count: usize,
    pub(crate) distribution: Distribution,
    /// The bits of the mean and the spread, as `f64`.
    pub(crate) parameters: [u64; 2],
}

/// Each is named as the end of its function, `curandGenerate…`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Distribution {
    Bits,
    Uniform,
    UniformDouble,
    Normal,
    NormalDouble,
    LogNormal,
    LogNormalDouble,
}

impl Draw {
    pub(crate) fn bytes(&self) -> usize {
        use Distribution::{LogNormalDouble, NormalDouble, UniformDouble};
        match self.distribution {
            UniformDouble | NormalDouble | LogNormalDouble => self.count * size_of::<f64>(),
            _ => self.count * size_of::<f32>(),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct ForeignNode {
    /// What it is, with its sizes but no addresses.
    pub(crate) name: String,
    /// `None` if its use of memory cannot be seen.
    pub(crate) arguments: Option<Vec<Vec<u8>>>,
    /// It allocates, at an address that differs in each capture.
    pub(crate) allocates: bool,
}

pub(crate) fn word_at(chunk: &[u8]) -> u64 {
    let mut word = [0; 8];
    word[..chunk.len()].copy_from_slice(chunk);
    u64::from_ne_bytes(word)
}

fn visit_bytes(bytes: &[u8], visit: &mut impl FnMut(u64)) {
    if bytes.len() <= MAX_SCANNED_BYTES {
        bytes.chunks_exact(8).map(word_at).for_each(visit);
    }
}

/// Shows `visit` the aligned words of arguments that lie back to back.
pub(crate) fn visit_arguments(mut arguments: &[u8], sizes: &[usize], mut visit: impl FnMut(u64)) {
    let each = sizes.iter().map_while(|&size| arguments.split_off(..size));
    each.for_each(|bytes| visit_bytes(bytes, &mut visit));
}

impl Op {
    /// Whether the device has anything to do for it.
    pub(crate) fn is_work(&self) -> bool {
        !matches!(
            self,
            Self::Alloc { .. } | Self::Free { .. } | Self::Keep { .. } | Self::Output { .. }
        )
    }

    /// Whether the optimiser may have a use for it. Any other op runs as it is.
    pub(crate) fn is_understood(&self) -> bool {
        match self {
            Self::Kernel(kernel) => kernel.function.meaning.is_some(),
            Self::Product(product, _) => product.plain_kind().is_some(),
            Self::Copy { .. }
            | Self::Fill { value: 0, .. }
            | Self::Upload { is_fresh: true, .. } => true,
            _ => !self.is_work(),
        }
    }

    /// Where it writes, if it is of a kind with which candle can change an existing tensor.
    pub(crate) fn target(&self) -> Option<u64> {
        const WRITERS: [&str; 5] = ["copy2d_", "ucopy_", "const_set_", "s_", "sa_"];
        match self {
            &Self::Copy { to, .. } | &Self::Fill { to, .. } | &Self::Upload { to, .. } => Some(to),
            Self::Kernel(kernel)
                if WRITERS
                    .iter()
                    .any(|start| kernel.function.name.starts_with(start)) =>
            {
                // Their last pointer is the target.
                let words = kernel
                    .each_argument()
                    .filter(|bytes| bytes.len() == 8)
                    .map(word_at);
                words.filter(|word| DEVICE_ADDRESSES.contains(word)).last()
            }
            _ => None,
        }
    }

    pub(crate) fn uses_communicator(&self, handle: usize) -> bool {
        matches!(self, Self::Collectives(calls) if calls.iter().any(|call| call.communicator == handle))
    }

    pub(crate) fn is_opaque(&self) -> bool {
        matches!(self, Self::Foreign(nodes) if nodes.iter().any(|node| node.arguments.is_none()))
    }

    /// Shows `visit` every aligned word that could point to memory that the op uses.
    pub(crate) fn visit_words(&self, visit: &mut impl FnMut(u64)) {
        match self {
            Self::Kernel(kernel) => {
                visit_arguments(&kernel.arguments, &kernel.function.parameter_sizes, visit)
            }
            Self::Product(product, _) => product.matrices.iter().for_each(|m| visit(m.address)),
            Self::Convolution(call, _) => call.addresses.into_iter().for_each(visit),
            &Self::Copy { to, from, .. } => [to, from].into_iter().for_each(visit),
            Self::Upload { to, bytes, .. } => {
                visit(*to);
                visit_bytes(bytes, visit);
            }
            &Self::Fill { to, .. } | &Self::Draw(Draw { to, .. }) => visit(to),
            Self::Collectives(calls) => (calls.iter())
                .flat_map(|call| [call.from, call.to])
                .for_each(visit),
            &Self::Keep { address } | &Self::Output { address, .. } => visit(address),
            Self::Foreign(nodes) => {
                let arguments = nodes.iter().flat_map(|node| &node.arguments).flatten();
                arguments.for_each(|bytes| visit_bytes(bytes, visit));
            }
            Self::Alloc { .. } | Self::Free { .. } => {}
        }
    }

    /// The same op on other memory, if a graph's node can be changed to it. A product loses its
    /// kernels, which cuBLAS has to choose again.
    pub(crate) fn relocated(&self, moved: impl Fn(u64) -> u64) -> Option<Self> {
        let mut op = self.clone();
        match &mut op {
            Self::Kernel(kernel) => {
                let mut rest = &mut kernel.arguments[..];
                for &size in &kernel.function.parameter_sizes {
                    for word in rest.split_off_mut(..size)?.chunks_exact_mut(8) {
                        word.copy_from_slice(&moved(word_at(word)).to_ne_bytes());
                    }
                }
            }
            Self::Product(product, kernels) => {
                (product.matrices.iter_mut()).for_each(|m| m.address = moved(m.address));
                *kernels = Arc::default();
            }
            Self::Copy { to, from, .. } => (*to, *from) = (moved(*to), moved(*from)),
            Self::Collectives(calls) => (calls.iter_mut())
                .for_each(|call| (call.from, call.to) = (moved(call.from), moved(call.to))),
            Self::Fill { to: address, .. }
            | Self::Keep { address }
            | Self::Output { address, .. } => *address = moved(*address),
            _ => return None,
        }
        Some(op)
    }
}
