//! Kernel calls, checked against what the kernel declares.
#![allow(unsafe_code)]

use bytemuck::{NoUninit, Pod};
use cudarc::driver::{CudaFunction, LaunchConfig};

use super::{Describe, Functions, Operation, RawFunction};
use crate::describe::{KernelCall, LateArgument, Op, Work};
use crate::driver::{self, FunctionFacts};
use crate::error::unnamed;
use crate::node::{Attributes, Kind};
use crate::own::{Activity, Owner};
use crate::{Access, Graph, Operand, Problem, Result};

const MAX_GRID: [u32; 3] = [i32::MAX as u32, 65_535, 65_535];
const MAX_BLOCK: [u32; 3] = [1024, 1024, 64];

/// A kernel call: its function, launch shape and arguments, in order.
///
/// The number and sizes of the arguments are checked against the kernel. The graph keeps the
/// function's module and the buffers alive. A grid of size zero does nothing.
///
/// ```no_run
/// # use cuda_graph::{Buffer, Graph, Kernel, cudarc::driver::{CudaFunction, LaunchConfig}};
/// # fn add(g: &mut cuda_graph::Builder, axpy: &CudaFunction, x: &Buffer<f32>, y: &Buffer<f32>) -> cuda_graph::Result<()> {
/// let n = x.len() as u32;
/// // SAFETY: `axpy(a, x, y, n)` reads `n` elements of `x` and updates as many of `y`.
/// let call = unsafe { Kernel::new(axpy, LaunchConfig::for_num_elems(n)) };
/// g.launch(call.arg(2.0_f32).reads(x).writes(y).arg(n))?;
/// # Ok(()) }
/// ```
#[derive(Clone, Debug)]
#[must_use = "a kernel call does nothing until it is added to a graph"]
pub struct Kernel {
    function: Callee,
    config: LaunchConfig,
    attributes: Attributes,
    arguments: Vec<u8>,
    sizes: Vec<usize>,
    late: Vec<(usize, LateArgument)>,
    accesses: Vec<Access>,
    owners: Vec<Owner>,
}

#[derive(Clone, Debug)]
enum Callee {
    Cudarc(CudaFunction),
    /// Its arguments came as one run of bytes, so only their total size is known.
    Raw(RawFunction),
}

impl Kernel {
    /// Starts describing a call of `function`.
    ///
    /// # Safety
    ///
    /// For the call as it is finally added to a graph or set on a node:
    ///
    /// - Each argument must be a valid value of its parameter's type.
    /// - The kernel must read only the buffers declared to it, and write only those declared as
    ///   written, within their bounds. Any other memory must stay valid, and ordered, by your care.
    /// - Where it is declared to accumulate, it must use only atomic operations, on elements of the
    ///   size that the other accumulating nodes use.
    /// - That must hold for any contents that the program gives those buffers, and after any
    ///   change that the program makes to the graph's other nodes.
    /// - It must do what [`programmatic`](Self::programmatic) and
    ///   [`loop_handle`](Self::loop_handle) ask, if they are used.
    pub unsafe fn new(function: &CudaFunction, config: LaunchConfig) -> Self {
        Self::calling(Callee::Cudarc(function.clone()), config, Vec::new())
    }

    /// Describes a call of a function that cudarc did not load.
    ///
    /// `arguments` holds the bytes of the arguments back to back, without padding between them.
    /// [`keep`](Self::keep) ties the memory that they point to to the graph.
    ///
    /// # Safety
    ///
    /// That of [`new`](Self::new).
    pub unsafe fn from_raw(function: &RawFunction, config: LaunchConfig, arguments: &[u8]) -> Self {
        Self::calling(Callee::Raw(function.clone()), config, arguments.to_vec())
    }

    fn calling(function: Callee, config: LaunchConfig, arguments: Vec<u8>) -> Self {
        Self {
            function,
            config,
            attributes: Attributes::default(),
            arguments,
            sizes: Vec::new(),
            late: Vec::new(),
            accesses: Vec::new(),
            owners: Vec::new(),
        }
    }

    /// Passes a value.
    pub fn arg(mut self, value: impl NoUninit) -> Self {
        self.arguments.extend_from_slice(bytemuck::bytes_of(&value));
        self.sizes.push(size_of_val(&value));
        self
    }

    /// Passes a pointer to memory that the kernel only reads.
    pub fn reads<T: Pod>(self, buffer: &impl Operand<T>) -> Self {
        self.pointer(buffer.access(false))
    }

    /// Passes a pointer to memory that the kernel writes, and perhaps reads.
    pub fn writes<T: Pod>(self, buffer: &impl Operand<T>) -> Self {
        self.pointer(buffer.access(true))
    }

    /// Passes a pointer to memory that the kernel touches only with atomic operations, such as
    /// `atomicAdd`.
    ///
    /// Nodes that accumulate into the same bytes need no order among themselves, so parallel
    /// branches can assemble one vector. To every other node, launch and guard it is a write. The
    /// order of the updates varies, and with it the rounding of a floating-point sum.
    #[doc(alias = "atomic")]
    pub fn accumulates<T: Pod>(self, buffer: &impl Operand<T>) -> Self {
        self.pointer(buffer.access(true).accumulating())
    }

    fn pointer(mut self, access: Access) -> Self {
        let address = access.address().unwrap_or_else(|| {
            self.late.push((
                self.arguments.len(),
                LateArgument::Address(self.accesses.len()),
            ));
            0
        });
        self.also(access).arg(address)
    }

    /// Declares memory that the kernel reaches some other way, as through a table of pointers.
    pub fn also(mut self, access: Access) -> Self {
        self.accesses.push(access);
        self
    }

    /// Passes the `cudaGraphConditionalHandle` of the innermost while loop.
    ///
    /// One thread must call `cudaGraphSetConditional` on it to end the loop, with no other setter
    /// running. The loop's condition buffer then decides only whether it is entered, which saves a
    /// kernel in each pass of a loop without a cap. With NVRTC, declare the function yourself:
    /// `extern "C" __device__ void cudaGraphSetConditional(unsigned long long, unsigned);`
    pub fn loop_handle(mut self) -> Self {
        self.attributes.sets_loop = true;
        self.late
            .push((self.arguments.len(), LateArgument::LoopHandle));
        self.arg(0_u64)
    }

    /// Lets the kernel start before the kernels that it directly follows have ended.
    ///
    /// It must execute `griddepcontrol.wait` (`cudaGridDependencySynchronize`) before it touches
    /// any buffer, and before it ends. This needs compute capability 9.0.
    pub fn programmatic(mut self) -> Self {
        self.attributes.programmatic = true;
        self
    }

    /// Groups the blocks into clusters of this size. This needs compute capability 9.0.
    pub fn cluster(mut self, size: (u32, u32, u32)) -> Self {
        self.attributes.cluster = Some(size.into());
        self
    }

    /// Makes all blocks run at the same time, so that they can synchronise.
    pub fn cooperative(mut self) -> Self {
        self.attributes.cooperative = true;
        self
    }

    /// Sets the priority, lower numbers first. It counts only with
    /// [`InstantiateOptions::node_priority`](crate::InstantiateOptions::node_priority).
    pub fn priority(mut self, priority: i32) -> Self {
        self.attributes.priority = priority;
        self
    }

    /// Keeps `value` alive for as long as any graph, executable or launch has this call.
    pub fn keep(mut self, value: impl Send + 'static) -> Self {
        self.owners.push(Owner::new(value));
        self
    }
}

impl Operation for Kernel {}

impl Describe for Kernel {
    const KIND: Kind = Kind::Kernel;

    fn describe(mut self, functions: &mut Functions) -> Result<(Op, Option<Graph>)> {
        Activity::allow_driver()?;
        let (function, checked) = match self.function {
            Callee::Cudarc(function) => {
                let function = functions.look_up(&function)?;
                let checked = check_arguments(&function.facts.parameter_sizes, &self.sizes);
                (function, checked)
            }
            Callee::Raw(RawFunction(function)) => {
                let checked = check_length(&function.facts.parameter_sizes, self.arguments.len());
                (function, checked)
            }
        };
        checked.map_err(unnamed)?;
        let facts = &function.facts;
        let max_shared_bytes = match self.config.shared_mem_bytes {
            0 => 0,
            // SAFETY: `function` keeps its module loaded.
            _ => unsafe { driver::max_dynamic_shared_bytes(function.handle.0) }?,
        };
        self.attributes.cluster = self.attributes.cluster.or(facts.cluster);
        check_shape(
            &self.config,
            self.attributes.cluster,
            facts,
            max_shared_bytes,
        )
        .map_err(|mistake| unnamed(Problem::LaunchShape(mistake)))?;
        let call = KernelCall {
            function,
            config: self.config,
            attributes: self.attributes,
            arguments: self.arguments,
            late: self.late,
        };
        let op = Op {
            work: Work::Kernel(call),
            accesses: self.accesses,
            owners: self.owners,
        };
        Ok((op, None))
    }
}

fn check_arguments(expected: &[usize], found: &[usize]) -> Result<(), Problem> {
    if expected.len() != found.len() {
        let (expected, found) = (expected.len(), found.len());
        return Err(Problem::ArgumentCount { expected, found });
    }
    match expected
        .iter()
        .zip(found)
        .position(|(expected, found)| expected != found)
    {
        Some(index) => {
            let (expected, found) = (expected[index], found[index]);
            Err(Problem::ArgumentSize {
                index,
                expected,
                found,
            })
        }
        None => Ok(()),
    }
}

/// Cuts `bytes` up as the kernel would, to name the argument that is short, missing or extra.
fn check_length(expected: &[usize], mut bytes: usize) -> Result<(), Problem> {
    if expected.iter().sum::<usize>() == bytes {
        return Ok(());
    }
    let found = expected.iter().chain([&usize::MAX]).map_while(|&size| {
        let taken = size.min(bytes);
        bytes -= taken;
        (taken > 0).then_some(taken)
    });
    check_arguments(expected, &Vec::from_iter(found))
}

fn check_shape(
    config: &LaunchConfig,
    cluster: Option<[u32; 3]>,
    facts: &FunctionFacts,
    max_shared_bytes: u32,
) -> Result<(), String> {
    let (grid, block): ([u32; 3], [u32; 3]) = (config.grid_dim.into(), config.block_dim.into());
    let exceeds = |size: [u32; 3], limit: [u32; 3]| size.iter().zip(limit).any(|(n, max)| *n > max);
    if exceeds(grid, MAX_GRID) {
        return Err(format!("the grid {grid:?} exceeds {MAX_GRID:?}"));
    }
    if exceeds(block, MAX_BLOCK) || !(1..=facts.max_threads).contains(&block.iter().product()) {
        let max = facts.max_threads;
        return Err(format!(
            "the block {block:?} must have 1 to {max} threads, within {MAX_BLOCK:?}"
        ));
    }
    if config.shared_mem_bytes > max_shared_bytes {
        return Err(format!(
            "{} bytes of dynamic shared memory exceed the kernel's {max_shared_bytes}: raise its \
             `CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES`",
            config.shared_mem_bytes
        ));
    }
    match (cluster, facts.cluster) {
        (Some(cluster), Some(fixed)) if cluster != fixed => Err(format!(
            "the kernel was compiled for clusters of {fixed:?}, not {cluster:?}"
        )),
        (Some(cluster), _)
            if grid
                .iter()
                .zip(cluster)
                .any(|(n, c)| n.checked_rem(c) != Some(0)) =>
        {
            Err(format!(
                "the grid {grid:?} must be a multiple of the cluster {cluster:?}"
            ))
        }
        _ => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn arguments_must_match_in_number_and_size() {
        let message = |found: &[usize]| check_arguments(&[8, 4], found).unwrap_err().to_string();
        assert_eq!(
            message(&[8]),
            "the kernel takes 2 arguments, but 1 was given"
        );
        assert_eq!(
            message(&[8, 8]),
            "argument 1 takes 4 bytes, but 8 were given"
        );
        assert_eq!(check_arguments(&[8, 4], &[8, 4]), Ok(()));
    }

    #[test]
    fn packed_arguments_must_have_the_right_length() {
        let message = |bytes| check_length(&[8, 4], bytes).map_err(|e| e.to_string());
        assert_eq!(message(12), Ok(()));
        assert!(message(8).unwrap_err().contains("but 1 was given"));
        assert!(message(10).unwrap_err().starts_with("argument 1 takes 4"));
        assert!(message(13).unwrap_err().contains("but 3 were given"));
    }

    #[test]
    fn impossible_launch_shapes_are_explained() {
        let facts = FunctionFacts {
            max_threads: 256,
            ..Default::default()
        };
        let check = |grid_dim, block_dim, shared_mem_bytes, cluster| {
            let config = LaunchConfig {
                grid_dim,
                block_dim,
                shared_mem_bytes,
            };
            check_shape(&config, cluster, &facts, 100)
                .err()
                .unwrap_or_default()
        };
        assert_eq!(check((4, 1, 1), (16, 16, 1), 100, Some([2, 1, 1])), "");
        assert_eq!(check((0, 1, 1), (1, 1, 1), 0, None), "");
        assert!(check((1, 65_536, 1), (1, 1, 1), 0, None).contains("grid"));
        assert!(check((1, 1, 1), (257, 1, 1), 0, None).contains("1 to 256 threads"));
        assert!(check((1, 1, 1), (0, 1, 1), 0, None).contains("1 to 256 threads"));
        assert!(check((1, 1, 1), (u32::MAX, u32::MAX, 1), 0, None).contains("block"));
        assert!(check((1, 1, 1), (1, 1, 1), 101, None).contains("shared memory"));
        assert!(check((3, 1, 1), (1, 1, 1), 0, Some([2, 1, 1])).contains("multiple"));
        assert!(check((3, 1, 1), (1, 1, 1), 0, Some([0, 1, 1])).contains("multiple"));
    }
}
