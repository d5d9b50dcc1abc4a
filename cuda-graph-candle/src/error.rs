//! What can go wrong, and what to do about it.

/// The result of this crate's operations.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// An error of this crate. After any of them the device is still usable, unless a kernel faulted.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message shows what its fields are")]
pub enum Error {
    /// The step failed, or candle did.
    #[error(transparent)]
    Candle(#[from] candle_core::Error),
    /// The core or the driver failed.
    #[error(transparent)]
    Graph(#[from] cuda_graph::Error),
    /// candle's calls do not reach this crate.
    #[error(
        "the hooks are missing: add `cuda_graph_candle::install_hooks!();` to the binary's main.rs"
    )]
    MissingHooks,
    /// candle was built with CUDA, and this crate without.
    #[error("this is a CUDA device: enable the `cuda` feature of cuda-graph-candle")]
    MissingFeature,
    /// The device cannot do what was asked.
    #[error("the device cannot be used: {0}")]
    Unsupported(&'static str),
    /// Another thread's work could enter a capture.
    #[error(
        "the device shares its stream between threads: create it with `Device::new_cuda`, or use \
         `Target::exclusive`"
    )]
    SharedStream,
    /// A tensor is not on the runner's device.
    #[error("{what} is on another device than the runner: move it with `to_device`")]
    #[non_exhaustive]
    WrongDevice { what: String },
    /// Two captures of a step differ. This call has had its effects, and later ones are traced anew.
    #[error(
        "the step depends on a host value that a replay would freeze: {difference}. Pass the value \
         as a tensor or a key, or use `Stepper`"
    )]
    #[non_exhaustive]
    FrozenValue { difference: String },
    /// A step swaps tensors for new ones. In a [`Graphed`](crate::Graphed), this call has had its
    /// effects, and later ones are traced anew.
    #[error(
        "the step replaces its own state with new tensors, which a replay cannot do: use `Stepper`, \
         or write the state in place with `slice_set`"
    )]
    ReplacesState,
    /// The step ran on the host, but its work never reached the device.
    #[error(
        "the step's work was lost and the tensors that it made are zeros, so the model's state is \
         spoilt: reset its caches and start again ({cause})"
    )]
    #[non_exhaustive]
    StateSpoilt { cause: String },
    /// A segment did something that needs the host.
    #[error("a segment cannot be recorded because {reason}: do that outside the graph")]
    #[non_exhaustive]
    NotRecordable { reason: &'static str },
    /// A runner was called inside a capture that is not one of this crate's.
    #[error("the device's stream is being captured: add candle steps to a graph with `Segments`")]
    ForeignCapture,
    /// An input is longer than the largest bucket.
    #[error("input {input} has {size} along dimension {dim}, but the largest bucket is {largest}")]
    #[non_exhaustive]
    NoBucket {
        input: usize,
        dim: usize,
        size: usize,
        largest: usize,
    },
    /// The buckets do not fit the step.
    #[error("the buckets do not fit: {0}")]
    Buckets(String),
    /// A condition is not a single value.
    #[error("a condition is a tensor of one element, not {len}")]
    #[non_exhaustive]
    ConditionLength { len: usize },
    /// A tensor or a parameter does not suit a runner, or a block of [`decode`](crate::decode).
    #[error("{what} must be {expected}, not {found}")]
    #[non_exhaustive]
    Invalid {
        what: &'static str,
        expected: String,
        found: String,
    },
    /// There are more tokens than a cache can hold.
    #[error("the prompt has {tokens} tokens, but the cache holds {capacity}: make a larger one")]
    #[non_exhaustive]
    PromptTooLong { tokens: usize, capacity: usize },
    /// The attention kernel does not take heads of this size.
    #[error(
        "a head of {size} elements (`head_dim`) is not supported: it must be a multiple of 16, up \
         to 256. A stock model under `Stepper` has no such limit"
    )]
    #[non_exhaustive]
    HeadSize { size: usize },
}

impl Error {
    /// Whether a kernel has faulted. The context is then lost, and no retry or fallback can work.
    pub fn is_device_fault(&self) -> bool {
        match self {
            Self::Graph(error) => error.is_device_fault(),
            Self::Candle(error) => has_cause(error, cuda_graph::Error::is_device_fault),
            _ => false,
        }
    }

    /// Whether candle has found no device memory.
    pub(crate) fn is_out_of_memory(&self) -> bool {
        let is_match = |error: &_| {
            let out_of_memory = cuda_graph::sys::CUresult::CUDA_ERROR_OUT_OF_MEMORY;
            matches!(error, cuda_graph::Error::Driver(error) if error.code == out_of_memory.0)
        };
        matches!(self, Self::Candle(error) if has_cause(error, is_match))
    }
}

/// Whether `error` wraps an error of the driver or the core for which `is_match` holds.
fn has_cause(error: &candle_core::Error, is_match: fn(&cuda_graph::Error) -> bool) -> bool {
    use candle_core::Error::{Context, WithBacktrace, WithPath};
    match error {
        Context { inner, .. } | WithBacktrace { inner, .. } | WithPath { inner, .. } => {
            has_cause(inner, is_match)
        }
        candle_core::Error::Cuda(error) => {
            #[cfg(feature = "cuda")]
            if let Some(candle_core::cuda::CudaError::Cuda(error)) = error.downcast_ref() {
                return is_match(&(*error).into());
            }
            error.downcast_ref().is_some_and(is_match)
        }
        _ => false,
    }
}

/// Lets `?` work on a runner inside another's step.
impl From<Error> for candle_core::Error {
    fn from(error: Error) -> Self {
        match error {
            Error::Candle(error) => error,
            Error::Graph(error) => Self::Cuda(Box::new(error)),
            other => Self::wrap(other),
        }
    }
}

/// Lets `?` work on [`Segments`](crate::Segments) inside a fork or a conditional body.
impl From<Error> for cuda_graph::Error {
    fn from(error: Error) -> Self {
        match error {
            Error::Graph(error) => error,
            other => Self::External(Box::new(other)),
        }
    }
}

#[cfg(test)]
mod tests {
    use cuda_graph::sys::CUresult;

    use super::*;

    #[test]
    fn a_fault_is_still_one_after_it_has_passed_through_a_step() {
        for (status, is_fault) in [
            (CUresult::CUDA_ERROR_ILLEGAL_ADDRESS, true),
            (CUresult::CUDA_ERROR_OUT_OF_MEMORY, false),
        ] {
            let inner = Error::Graph(cuda_graph::DriverError::new("a launch", status).into());
            let outer = Error::Candle(inner.into());
            assert_eq!(outer.is_device_fault(), is_fault, "{outer}");
        }
    }
}
