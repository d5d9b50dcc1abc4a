//! What can go wrong, and what to do about it.

use std::panic::Location;

use cuda_graph::sys::Version;
use cuda_graph_compiler::host::OutOfMemory;
use cuda_graph_compiler::nvrtc;
use ndarray::SliceInfoElem;

/// The result of this crate's operations.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// An error of this crate.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// An operation in a pipeline's closure cannot be done.
    #[error("`{operation}`{} at {location}: {problem}", operands(shapes))]
    #[non_exhaustive]
    Trace {
        /// The method's name. For an operator it is that of its trait's method, such as `add`.
        operation: &'static str,
        /// The shapes of the operands.
        shapes: Vec<Vec<usize>>,
        /// What is wrong with them.
        problem: Problem,
        /// Where the operation was called.
        location: &'static Location<'static>,
    },
    /// An operation met elements that it cannot work on. The run's outputs hold no result.
    #[error("`{operation}` at {location}: {problem}")]
    #[non_exhaustive]
    Run {
        /// The method's name.
        operation: &'static str,
        /// What is wrong with the elements.
        problem: Problem,
        /// Where the operation was called.
        location: &'static Location<'static>,
    },
    /// An array given to [`run_into`](crate::Pipeline::run_into) has the wrong shape.
    #[error("output {index} has the shape {expected:?}, but the array to fill has {found:?}")]
    #[non_exhaustive]
    OutputShape {
        /// The output's position, with nested tuples flattened.
        index: usize,
        /// The shape that the pipeline yields.
        expected: Vec<usize>,
        /// The shape of the array given.
        found: Vec<usize>,
    },
    /// A device array to fill overlaps another array of the same run.
    #[error(
        "output {index} shares memory with another array of this run: give it a buffer of its own"
    )]
    #[non_exhaustive]
    Overlap {
        /// The output's position, with nested tuples flattened.
        index: usize,
    },
    /// A buffer does not have one element for each position of a shape.
    #[error("a buffer of {len} elements cannot have the shape {shape:?}")]
    #[non_exhaustive]
    BufferLength {
        /// The buffer's length.
        len: usize,
        /// The shape asked for.
        shape: Vec<usize>,
    },
    /// An array cannot be this large, or the host has no memory for it.
    #[error("an array of the shape {shape:?} is too large")]
    #[non_exhaustive]
    TooLarge {
        /// The shape asked for.
        shape: Vec<usize>,
    },
    /// A device array of the CPU backend met a GPU backend, or the reverse.
    #[error(
        "the array belongs to another backend: move it with `to_array` and `DeviceArray::from_array`"
    )]
    WrongBackend,
    /// The CPU backend was asked for something that only a GPU has.
    #[error("the CPU backend has no device buffers, and no graph to profile or step through")]
    NotOnGpu,
    /// A run that is to be part of another graph was given an array on the host.
    #[error(
        "a pipeline can be part of a graph or a capture only if every input and output is a `DeviceArray`"
    )]
    HostArray,
    /// A pipeline with a loop or a branch was run in a capture.
    #[error(
        "the driver cannot record a pipeline's loops or branches in a capture: add `Pipeline::graph` to the builder instead"
    )]
    ControlFlowInCapture,
    /// NVRTC cannot be loaded.
    #[error(
        "NVRTC, which compiles the kernels, was not found: install the CUDA toolkit or just NVRTC (`cuda-nvrtc` on \
         conda-forge, `nvidia-cuda-nvrtc` on PyPI), and put its folder on the library search path"
    )]
    MissingNvrtc,
    /// cuBLAS cannot be loaded.
    #[error(
        "cuBLAS, which `dot` needs, was not found: install the CUDA toolkit or just cuBLAS (`libcublas` on \
         conda-forge, `nvidia-cublas` on PyPI), and put its folder on the library search path"
    )]
    MissingCublas,
    /// NVRTC cannot compile for this GPU.
    #[error(
        "the installed NVRTC cannot compile for compute capability {major}.{minor}: install a version that can"
    )]
    #[non_exhaustive]
    UnsupportedGpu {
        /// The GPU's major compute capability.
        major: i32,
        /// The GPU's minor compute capability.
        minor: i32,
    },
    /// The driver cannot load what NVRTC compiles.
    #[error(
        "the installed NVRTC needs a driver for CUDA {needed}, but this one supports {found}: update the driver, or put an older NVRTC first on the library search path"
    )]
    #[non_exhaustive]
    NvrtcTooNew {
        /// The oldest driver that would do.
        needed: Version,
        /// The installed driver.
        found: Version,
    },
    /// A call to NVRTC or cuBLAS failed.
    #[error("{library} failed: {message}")]
    #[non_exhaustive]
    Library {
        /// The library's name.
        library: &'static str,
        /// Its status, and for NVRTC its log.
        message: String,
    },
    /// There is no usable GPU, or the driver refused something.
    #[error(transparent)]
    Graph(#[from] cuda_graph::Error),
}

/// Why an operation cannot be traced or run.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[allow(
    missing_docs,
    reason = "each message says what its variant and fields are"
)]
pub enum Problem {
    #[error("the shapes do not fit together")]
    ShapeMismatch,
    #[error("cannot broadcast to {target:?}")]
    #[non_exhaustive]
    BadBroadcast { target: Vec<usize> },
    #[error("the slice `{slice}` does not fit axis {axis}")]
    #[non_exhaustive]
    BadSlice { axis: usize, slice: SliceInfoElem },
    #[error("there is no axis {axis}")]
    #[non_exhaustive]
    BadAxis { axis: usize },
    #[error("expected {expected} axes, found {found}")]
    #[non_exhaustive]
    AxisCount { expected: usize, found: usize },
    #[error("the order must name each axis once")]
    BadPermutation,
    #[error("the shape {requested:?} has another number of elements")]
    #[non_exhaustive]
    DifferentLength { requested: Vec<usize> },
    #[error("there is nothing to take a result from")]
    NoElements,
    #[error("the array would be too large")]
    TooLarge,
    #[error("the body changes the shape of array {index} of the loop's state")]
    #[non_exhaustive]
    StateChanged { index: usize },
    #[error("the branches give different shapes for their result {index}")]
    #[non_exhaustive]
    BranchesDiffer { index: usize },
    #[error(
        "an operand belongs to another trace: pass data between pipelines as inputs and outputs"
    )]
    ForeignArray,
    #[error(
        "an operand was made inside a loop or branch that has ended: return it from there instead"
    )]
    OutOfScope,
    #[error("an index is out of range for an axis of length {len}")]
    #[non_exhaustive]
    BadIndex { len: usize },
    #[error("the lower bound is above the upper one")]
    BadBounds,
}

fn operands(shapes: &[Vec<usize>]) -> String {
    let listed: Vec<_> = shapes.iter().map(|shape| format!("{shape:?}")).collect();
    match &listed[..] {
        [] => String::new(),
        [only] => format!(" on the shape {only}"),
        [others @ .., last] => format!(" on the shapes {} and {last}", others.join(", ")),
    }
}

impl Error {
    /// Whether a kernel has faulted. The context is then lost, and no retry or fallback can work.
    pub fn is_device_fault(&self) -> bool {
        matches!(self, Self::Graph(error) if error.is_device_fault())
    }
}

impl From<cudarc::driver::DriverError> for Error {
    fn from(error: cudarc::driver::DriverError) -> Self {
        Self::Graph(error.into())
    }
}

/// Not `From`, which would put the compiler's error in the public API.
pub(crate) fn from_nvrtc(error: nvrtc::Error) -> Error {
    match error {
        nvrtc::Error::Missing => Error::MissingNvrtc,
        nvrtc::Error::UnsupportedGpu { major, minor } => Error::UnsupportedGpu { major, minor },
        nvrtc::Error::Failed(message) => Error::Library {
            library: "NVRTC",
            message,
        },
    }
}

/// Not `From`, which would put the compiler's error in the public API.
pub(crate) fn too_large(OutOfMemory(shape): OutOfMemory) -> Error {
    Error::TooLarge { shape }
}
