//! Replays stock [candle](candle_core) models as CUDA graphs, from safe code.
//!
//! ```
//! use candle_core::{Device, Tensor};
//! use cuda_graph_candle::Graphed;
//!
//! cuda_graph_candle::install_hooks!(); // once in the binary
//!
//! # fn main() -> anyhow::Result<()> {
//! let device = Device::cuda_if_available(0)?;
//! let weights = Tensor::new(&[[1.0_f32, 2.0], [3.0, 4.0]], &device)?;
//! let mut layer = Graphed::new(&device, |[x]| x.matmul(&weights)?.relu())?;
//!
//! let x = Tensor::new(&[[1.0_f32, 1.0]], &device)?;
//! for _ in 0..10 {
//!     assert_eq!(layer.run([&x])?.to_vec2::<f32>()?, [[4.0, 6.0]]);
//! }
//! println!("{}", layer.report());
//! # Ok(()) }
//! ```
//!
//! Start with [the guide](guide::candle). Others cover [the optimiser](guide::optimizer),
//! [serving](guide::serving), [training](guide::training), [Python and cuDNN](guide::hosts) and
//! [generating text in one launch](guide::decode).
//!
//! # Scope
//!
//! [`Stepper`] is right for any step. [`Graphed`] also skips the host code of a pure one.
//!
//! | Your step | Use |
//! |---|---|
//! | is any candle code, such as a stock language model with its growing cache | [`Stepper`] |
//! | depends only on its tensor inputs and on tensors that it changes in place | [`Graphed`] |
//! | belongs inside a larger graph, or a loop on the device | [`Segments`] |
//!
//! By itself a runner launches candle's own kernels, and gives the same bits as eager candle. With
//! [`optimized`](Stepper::optimized) it fuses them into fewer, which round differently.
//!
//! Graphs need Linux, this crate's `cuda` feature and [`install_hooks!`]. On a CPU or Metal device
//! the runners call the step eagerly, and their reports say so.

pub mod decode;
#[cfg(doc)]
pub mod guide;

// Each of these imports only from the ones above it.
#[cfg_attr(not(feature = "cuda"), allow(dead_code, unused_imports))]
mod trace;

#[cfg_attr(not(feature = "cuda"), allow(dead_code, unused_imports))]
mod optimize;

#[cfg(feature = "cuda")]
mod device;

#[cfg(any(feature = "cuda", test))]
#[cfg_attr(not(feature = "cuda"), allow(dead_code))]
mod memory;

#[cfg(feature = "cuda")]
mod intercept;

#[cfg_attr(feature = "cuda", path = "execute/mod.rs")]
#[cfg_attr(not(feature = "cuda"), path = "without_cuda.rs")]
mod execute;

mod buckets;
mod error;
mod graphed;
mod inspect;
mod optimization;
mod options;
mod outputs;
mod segments;
mod stepper;
#[cfg(any(feature = "cuda", test))]
mod sync;
mod target;

pub use cuda_graph::{Fallback, Mode, Profile, Report};
pub use {candle_core, candle_nn, cuda_graph};

pub use crate::buckets::Buckets;
pub use crate::error::{Error, Result};
pub use crate::graphed::{Graphed, LocalGraphed};
#[cfg(feature = "cuda")]
#[doc(hidden)]
pub use crate::intercept::hooks as __hooks;
pub use crate::optimization::{LeftAlone, Optimization};
pub use crate::outputs::Outputs;
pub use crate::segments::Segments;
pub use crate::stepper::{Readback, Stepper};
pub use crate::target::{MemoryUse, Target};

/// Lets this crate see what candle asks of the driver. Write it once, in the binary's root.
///
/// It defines a few functions of the driver, the runtime and CUDA's libraries in your program, so that
/// candle's calls reach them first. They forward to the real ones, except while a step is being traced
/// or a graph needs something that is being freed. Without the `cuda` feature it expands to nothing.
#[macro_export]
macro_rules! install_hooks {
    () => {
        $crate::__install_hooks!();
    };
}

/// Inside a step, keeps `tensor` allocated for as long as the step's graph.
///
/// A graph finds what it uses in its kernels' arguments and its uploads. Call this only for a
/// tensor that a custom op reaches in some other way, as through a pointer stored on the device.
pub fn keep(tensor: &candle_core::Tensor) {
    execute::keep(tensor);
}
