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
//! # Scope
//!
//! | Your step | Use |
//! |---|---|
//! | depends only on its tensor inputs and on tensors that it changes in place | [`Graphed`] |
//! | has host state, or a cache that grows, as a stock language model does | [`Stepper`] |
//! | belongs inside a larger graph, or a loop on the device | [`Segments`] |
//!
//! Graphs need Linux, this crate's `cuda` feature and [`install_hooks!`]. On a CPU or Metal device
//! the runners call the step eagerly, and their reports say so.

pub mod decode;

mod buckets;
mod error;
mod graphed;
mod outputs;
mod segments;
mod stepper;
mod target;

#[cfg(any(feature = "cuda", test))]
#[cfg_attr(not(feature = "cuda"), allow(dead_code))]
mod fingerprint;
#[cfg(any(feature = "cuda", test))]
mod flat;
#[cfg(any(feature = "cuda", test))]
#[cfg_attr(not(feature = "cuda"), allow(dead_code))]
mod pins;
#[cfg(any(feature = "cuda", test))]
mod ranges;

#[cfg_attr(feature = "cuda", path = "cuda/mod.rs")]
#[cfg_attr(not(feature = "cuda"), path = "without_cuda.rs")]
mod cuda;

pub use cuda_graph::{Fallback, Mode, Report};
pub use {candle_core, candle_nn, cuda_graph};

pub use crate::buckets::Buckets;
#[cfg(feature = "cuda")]
#[doc(hidden)]
pub use crate::cuda::hooks as __hooks;
pub use crate::error::{Error, Result};
pub use crate::graphed::Graphed;
pub use crate::outputs::Outputs;
pub use crate::segments::Segments;
pub use crate::stepper::{Readback, Stepper};
pub use crate::target::{MemoryUse, Target};

/// Lets this crate see what candle asks of the driver. Write it once, in the binary's root.
///
/// It defines a few functions of the driver, cuBLAS and cuRAND in your program, so that candle's
/// calls reach them first. They forward to the real ones, except while a step is being captured or
/// a graph needs something that is being freed. Without the `cuda` feature it expands to nothing.
#[macro_export]
macro_rules! install_hooks {
    () => {
        $crate::__hooked_functions!($crate::__export_hooks);
    };
}

/// Inside a step, keeps `tensor` allocated for as long as the step's graph.
///
/// A graph finds what it uses in its kernels' arguments and its uploads. Call this only for a
/// tensor that a custom op reaches in some other way, as through a pointer stored on the device.
pub fn keep(tensor: &candle_core::Tensor) {
    cuda::keep(tensor);
}
