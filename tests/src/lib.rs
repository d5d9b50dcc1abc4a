//! Code shared by the cross-crate tests, and the benchmarks.

pub mod bare;
pub mod bench;
pub mod bystander;
pub mod communicator;
pub mod events;
pub mod gpu;
#[cfg(feature = "candle")]
pub mod models;
pub mod seeds;
#[cfg(feature = "candle")]
pub mod varied;

/// Compiles the examples in the guides.
#[cfg(all(doctest, feature = "candle"))]
mod guides {
    #[doc = include_str!("../../docs/candle.md")]
    struct Candle;
    #[doc = include_str!("../../docs/core.md")]
    struct Core;
    #[doc = include_str!("../../docs/decode.md")]
    struct Decode;
    #[doc = include_str!("../../docs/ndarray.md")]
    struct Ndarray;
    #[doc = include_str!("../../docs/serving.md")]
    struct Serving;
    #[doc = include_str!("../../docs/training.md")]
    struct Training;
    #[doc = include_str!("../../docs/profiling.md")]
    struct Profiling;
}
