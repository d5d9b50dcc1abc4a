//! What can go wrong, and what to do about it.

use std::ffi::CStr;

use cuda_graph_sys::{CUresult, Driver, LoadError, Version};

/// The result of this crate's operations.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Any error, as a closure that calls foreign code returns it.
pub type BoxError = Box<dyn std::error::Error + Send + Sync>;

/// An error of this crate. Nodes are named by kind and label, or by kind and position.
///
/// Each function lists the errors that are particular to it. Besides those, any that calls the driver
/// can return [`Driver`](Self::Driver), perhaps for an earlier launch, and in a host callback
/// [`InCallback`](Self::InCallback). One that waits, launches or updates returns
/// [`InCapture`](Self::InCapture) while its thread is capturing. A [`Problem`] comes inside
/// [`Node`](Self::Node), and a [`CaptureError`] inside [`Capture`](Self::Capture).
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message shows what its fields are")]
pub enum Error {
    /// There is no usable driver.
    #[error(transparent)]
    Load(#[from] LoadError),
    /// A driver call failed.
    #[error(transparent)]
    Driver(#[from] DriverError),
    /// A node cannot be built as described.
    #[error("{node}: {problem}")]
    #[non_exhaustive]
    Node { node: String, problem: Problem },
    /// Two nodes could run at once on the same bytes, one of them writing.
    #[error(
        "{first} and {second} touch the same memory, one of them writing, in no fixed order: \
         make one depend on the other"
    )]
    #[non_exhaustive]
    Hazard { first: String, second: String },
    /// A capture could not start, or recorded something that cannot be replayed.
    #[error(transparent)]
    Capture(#[from] CaptureError),
    /// An update was refused, and has changed nothing.
    #[error("cannot update {}: {reason}", node.as_deref().unwrap_or("the graph"))]
    #[non_exhaustive]
    Update {
        node: Option<String>,
        reason: Refusal,
    },
    /// A handle is not one of this graph's.
    #[error("the node is not in this graph: use a handle from the graph itself, or from `nested`")]
    ForeignNode,
    /// No node, or more than one, fits a search.
    #[error("expected one {wanted}, but the graph has {found}")]
    #[non_exhaustive]
    Lookup { wanted: String, found: usize },
    /// A stream or a graph belongs to another context.
    #[error("the stream, buffer or graph belongs to another context: create them all on one")]
    ForeignContext,
    /// A range does not lie within its buffer.
    #[error("the range {start}..{end} does not fit a buffer of {}", count(*len, "element"))]
    #[non_exhaustive]
    OutOfBounds {
        start: usize,
        end: usize,
        len: usize,
    },
    /// Host data is not as long as the buffer.
    #[error("the buffer has {}, but {}", count(*expected, "element"), given(*found))]
    #[non_exhaustive]
    Length { expected: usize, found: usize },
    /// Memory cannot hold the element type.
    #[error("the memory is not a whole, aligned and addressable run of `{element}`")]
    #[non_exhaustive]
    Layout { element: &'static str },
    /// A guard is open on a buffer that the operation needs.
    #[error("a buffer is open on the host or on another stream: drop its guard first")]
    Busy,
    /// Another guard is open on an NCCL communicator.
    #[error("the communicator is in use: drop its other guard first")]
    CommunicatorBusy,
    /// The stream, or one that the operation must wait for, is being captured elsewhere.
    #[error(
        "the stream is being captured: wait until the capture has ended, or use another stream"
    )]
    StreamCapturing,
    /// The operation cannot be recorded.
    #[error("this cannot be done while the thread is capturing: do it before or after the capture")]
    InCapture,
    /// CUDA was called from a host callback.
    #[error("a host callback cannot call CUDA: hand the work to another thread")]
    InCallback,
    /// A host callback panicked in an earlier launch. The rest of that launch still ran.
    #[error("{node} panicked: {message:?}")]
    #[non_exhaustive]
    CallbackPanicked { node: String, message: String },
    /// The builder was used in a way that its scopes do not allow.
    #[error("{0}")]
    Builder(&'static str),
    /// The system refused a temporary file or a thread.
    #[error("the system refused a temporary file or a thread: {0}")]
    Io(#[source] std::io::Error),
    /// A closure of yours failed.
    #[error(transparent)]
    External(BoxError),
    /// A buffer cannot give up its memory.
    #[error("the buffer cannot become a cudarc slice: {0}")]
    NotSoleOwner(&'static str),
}

fn article(noun: &str) -> &'static str {
    if noun.starts_with(['a', 'e', 'i', 'o', 'u']) {
        "an"
    } else {
        "a"
    }
}

fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

fn given(number: usize) -> String {
    format!(
        "{number} {} given",
        if number == 1 { "was" } else { "were" }
    )
}

impl Error {
    /// Whether a kernel has faulted. The context is then lost, and no retry or fallback can work.
    pub fn is_device_fault(&self) -> bool {
        match self {
            Self::Driver(error)
            | Self::Capture(CaptureError::Hidden(error))
            | Self::Node {
                problem: Problem::Driver(error),
                ..
            } => error.is_device_fault(),
            _ => false,
        }
    }
}

impl From<BoxError> for Error {
    fn from(error: BoxError) -> Self {
        match error.downcast::<Self>() {
            Ok(ours) => *ours,
            Err(other) => match other.downcast::<cudarc::driver::DriverError>() {
                Ok(driver) => (*driver).into(),
                Err(other) => Self::External(other),
            },
        }
    }
}

impl From<cudarc::driver::DriverError> for Error {
    fn from(error: cudarc::driver::DriverError) -> Self {
        DriverError::new("a cudarc call", CUresult(error.0 as u32)).into()
    }
}

/// A failed driver call. The failure may stem from earlier, asynchronous work.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{call} failed: {description} (CUDA error {code})")]
#[non_exhaustive]
pub struct DriverError {
    /// The function that failed.
    pub call: &'static str,
    /// Its `CUresult`.
    pub code: u32,
    /// The driver's words for the code.
    pub description: String,
}

impl DriverError {
    /// The error for a failed call of your own through [`sys`](crate::sys).
    #[cold]
    pub fn new(call: &'static str, status: CUresult) -> Self {
        let description = error_text(status).unwrap_or_else(|| "unknown error".into());
        Self {
            call,
            code: status.0,
            description,
        }
    }

    fn is_device_fault(&self) -> bool {
        const FAULTS: [CUresult; 10] = [
            CUresult::CUDA_ERROR_ECC_UNCORRECTABLE,
            CUresult::CUDA_ERROR_ILLEGAL_ADDRESS,
            CUresult::CUDA_ERROR_LAUNCH_TIMEOUT,
            CUresult::CUDA_ERROR_ASSERT,
            CUresult::CUDA_ERROR_HARDWARE_STACK_ERROR,
            CUresult::CUDA_ERROR_ILLEGAL_INSTRUCTION,
            CUresult::CUDA_ERROR_MISALIGNED_ADDRESS,
            CUresult::CUDA_ERROR_INVALID_ADDRESS_SPACE,
            CUresult::CUDA_ERROR_INVALID_PC,
            CUresult::CUDA_ERROR_LAUNCH_FAILED,
        ];
        FAULTS.contains(&CUresult(self.code))
    }
}

/// The only driver call outside `driver/`. It is here because that layer's errors need the text.
#[allow(unsafe_code)]
fn error_text(status: CUresult) -> Option<String> {
    let (driver, mut text) = (Driver::get().ok()?, std::ptr::null());
    // SAFETY: the driver writes a static string, or null for a code that it does not know.
    unsafe {
        driver.cuGetErrorString(status, &mut text);
        (!text.is_null()).then(|| CStr::from_ptr(text).to_string_lossy().into())
    }
}

/// What is wrong with one node.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the messages are the documentation")]
pub enum Problem {
    #[error("the kernel takes {}, but {}", count(*expected, "argument"), given(*found))]
    ArgumentCount { expected: usize, found: usize },
    #[error("argument {index} takes {}, but {}", count(*expected, "byte"), given(*found))]
    ArgumentSize {
        index: usize,
        expected: usize,
        found: usize,
    },
    #[error("{0}")]
    LaunchShape(String),
    #[error("the source has {} and the destination {to}: slice them to one length", count(*from, "element"))]
    LengthMismatch { from: usize, to: usize },
    #[error("the extent and pitch do not fit a buffer of {}, or make rows overlap", count(*len, "element"))]
    OutOfBounds { len: usize },
    #[error("the source and the destination overlap: copy through a temporary")]
    Overlap,
    #[error("a fill takes elements of 1, 2, 4 or 8 bytes, aligned to that, but these have {0}")]
    ElementSize(usize),
    #[error("a condition is one element, not {0}: slice the buffer")]
    ConditionLength(usize),
    #[error("a switch needs at least one case")]
    NoCases,
    #[error("a conditional body cannot hold {} {} node: move it outside the conditional", article(.0), .0)]
    IllegalInBody(&'static str),
    #[error("it takes a loop's handle, but is not inside a while loop")]
    NoLoop,
    #[error("it uses a buffer, kernel, event or graph of another context: create them all on one")]
    ForeignContext,
    #[error("it is in another body or child than the node that it would be ordered with")]
    OtherScope,
    #[error("the edge would close a cycle: remove an edge on the way back first")]
    Cycle,
    #[error("it has no such edge")]
    NoEdge,
    #[error("it was captured, so it can be changed but not removed or rewired: capture it anew")]
    Captured,
    #[error(
        "it uses a temporary that is not allocated at that point: order it between the \
         allocation and the free, in the same body or one nested in it"
    )]
    DeadTemporary,
    #[error("the temporary is never freed: free it, or instantiate with `auto_free`")]
    UnfreedTemporary,
    #[error(
        "it captured allocations or conditionals, so the driver cannot copy it and it serves one \
         executable only: capture it again, or allocate outside the capture"
    )]
    SingleUse,
    #[error("{feature} needs a driver for CUDA {needed}, but this one supports {found}")]
    Unsupported {
        feature: &'static str,
        needed: Version,
        found: Version,
    },
    #[error("a graph holds at most {limit} {what}: split it into several")]
    Limit { what: &'static str, limit: usize },
    #[error(transparent)]
    Driver(DriverError),
    #[error(
        "it captured allocations, conditionals or semaphores, which only a driver graph can run: \
         add them with the builder, or move them outside the capture"
    )]
    NeedsDriverGraph,
}

impl Problem {
    pub(crate) fn at(self, node: String) -> Error {
        Error::Node {
            node,
            problem: self,
        }
    }

    /// Refuses `feature` on a driver that is older than `needed`.
    pub(crate) fn require(
        feature: &'static str,
        needed: Version,
        found: Version,
    ) -> Result<(), Self> {
        if found >= needed {
            return Ok(());
        }
        Err(Self::Unsupported {
            feature,
            needed,
            found,
        })
    }
}

/// Names the node in an error that has none yet.
pub(crate) fn blame(error: Error, name: impl FnOnce() -> String) -> Error {
    match error {
        Error::Driver(error) => Problem::Driver(error).at(name()),
        Error::Node { node, problem } if node.is_empty() => problem.at(name()),
        Error::Update { node: None, reason } => reason.of(name()),
        other => other,
    }
}

/// Leaves the node's name for the caller that knows it to fill in.
pub(crate) fn unnamed(problem: Problem) -> Error {
    problem.at(String::new())
}

/// Why a capture failed. The stream is usable again afterwards.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the messages are the documentation")]
pub enum CaptureError {
    #[error("the default stream cannot be captured: use `new_stream` or `per_thread_stream`")]
    LegacyStream,
    #[error("a capture cannot start in the destructor of a value that a graph kept")]
    InDestructor,
    #[error(
        "the capture was invalidated, by a wait for the device or by another thread synchronising \
         the context: remove the wait, or try again"
    )]
    Invalidated,
    #[error(
        "a stream was forked in the capture and not joined: join it before the closure returns"
    )]
    Unjoined,
    #[error("the capture recorded nothing: the work must go to the stream that is being captured")]
    Empty,
    #[error("the stream is not being captured: launch the graph instead")]
    NotCapturing,
    #[error(
        "the capture copies {} to or from ordinary host memory, which every replay \
         would touch again: use a `PinnedBuffer`, or copy outside the capture",
        count(*bytes, "byte")
    )]
    PageableCopy { bytes: usize },
    #[error(
        "the capture allocates {} that it does not free: drop the slice inside the \
         closure, or use a `Buffer`",
        count(*bytes, "byte")
    )]
    UnfreedAllocation { bytes: usize },
    #[error("a buffer was opened on a stream outside the capture, where its work is not recorded")]
    OtherStream,
    #[error(
        "work on a buffer went to another stream and has run instead of being recorded: give every library the stream that is captured"
    )]
    StrayWork,
    #[error("cudarc hid an error in the capture, most likely from dropping an older slice: {0}")]
    Hidden(DriverError),
}

/// Why an executable cannot take on a change.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the messages are the documentation")]
pub enum Refusal {
    #[error("the nodes or edges differ")]
    Topology,
    #[error("the driver would need another kind of node, as between a zero and a non-zero length")]
    NodeKind,
    #[error("the cluster size changed, which the driver would ignore")]
    ClusterSize,
    #[error("a launch attribute changed, such as priority, or cooperative or programmatic launch")]
    LaunchAttributes,
    #[error("the driver does not accept this change of kernel")]
    Function,
    #[error("the driver does not accept this change of parameters")]
    Parameters,
    #[error("the graph has unfreed temporaries, or mixes captured allocations with other nodes")]
    Allocations,
    #[error("a callback inside a captured segment cannot be given a buffer")]
    CapturedCallback,
    #[error("a programmatic kernel cannot be disabled, since later nodes rely on its wait")]
    Programmatic,
    #[error("its segment is locked, and can only be replaced as a whole")]
    Locked,
}

impl Refusal {
    pub(crate) fn of(self, node: String) -> Error {
        Error::Update {
            node: Some(node),
            reason: self,
        }
    }

    pub(crate) fn of_graph(self) -> Error {
        Error::Update {
            node: None,
            reason: self,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn articles_and_numbers_agree_with_their_nouns() {
        let in_body = |kind| Problem::IllegalInBody(kind).to_string();
        assert!(in_body("event record").contains("hold an event record node"));
        assert!(in_body("alloc").contains("hold an alloc node"));
        assert!(in_body("callback").contains("hold a callback node"));
        let length = |expected, found| Error::Length { expected, found }.to_string();
        assert_eq!(length(1, 2), "the buffer has 1 element, but 2 were given");
        assert_eq!(length(2, 1), "the buffer has 2 elements, but 1 was given");
    }
}
