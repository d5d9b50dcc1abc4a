//! Runs whole [ndarray] pipelines, loops included, as one CUDA graph launch.
//!
//! You write a closure over [`Traced`] arrays, which read like ndarray's. A [`Pipeline`] traces it,
//! fuses it into a few kernels and replays them as a graph. There is no CUDA C to write, and no
//! `unsafe`. Without a GPU, the same trace runs on ndarray.
//!
//! ```
//! use cuda_graph_ndarray::{Backend, Pipeline, Traced};
//! use ndarray::{Ix1, array};
//!
//! // Newton's method for square roots. A GPU decides by itself when to stop.
//! let mut roots = Pipeline::new(&Backend::best(), |t, a: Traced<f64, Ix1>| {
//!     let start = (t.scalar(0), a.clone());
//!     let (_, x) = t.while_loop(
//!         start,
//!         |(pass, x)| pass.lt(50) & (x * x - &a).abs().max().gt(1e-12),
//!         |(pass, x)| (pass + 1, (&x + &a / &x) / 2.0),
//!     );
//!     x
//! });
//! assert_eq!(roots.run(&array![4.0, 9.0, 16.0])?.round(), array![2.0, 3.0, 4.0]);
//! # Ok::<(), cuda_graph_ndarray::Error>(())
//! ```
//!
//! # Where to look
//!
//! | to | see |
//! |---|---|
//! | move your own code over | [the guide](guide::ndarray) |
//! | find an operation | [`Traced`] |
//! | loop, branch, or make a constant or random numbers | [`Tracer`] |
//! | choose the CPU or a GPU | [`Backend`] |
//! | keep data on the GPU, or use it in your own kernels | [`DeviceArray`] |
//! | see what was compiled, updated or fused | [`Report`], [`Plan`] |
//!
//! # Limits
//!
//! The closure sees shapes but no elements. So nothing that hands an element to Rust code can be
//! traced: not `mapv`, `Zip` or `fold` with their closures, not `x[[i, j]]`, and not an `if` on a
//! result. Write the function with array operations, [`select`](Traced::select) and
//! [`cond`](Tracer::cond) instead. Shapes cannot depend on elements either. There are no
//! gradients, sorting, FFTs or linear solvers.
//!
//! A GPU needs NVRTC at run time, and cuBLAS if the pipeline multiplies matrices. Building needs
//! neither.
//!
//! # Numbers
//!
//! - A pipeline gives the same bits on every run with the same shapes, data and backend.
//! - Arithmetic and `sqrt` follow IEEE 754 and are never contracted, so both backends agree on them.
//!   Other functions, sums and products can differ between backends by rounding.
//! - NaN and infinities flow through as in Rust, except that `min`, `max`, `minimum`, `maximum` and
//!   `clamp` return a NaN that they meet. Of `0.0` and `-0.0`, they may return either.
//! - Integer arithmetic wraps, and both backends agree on it exactly. Division and remainder by zero give 0.

#[cfg(doc)]
pub mod guide;

mod backend;
mod device_array;
mod element;
mod error;
mod gpu;
mod pipeline;
#[cfg(test)]
mod plans;
mod report;
mod signature;
mod trace;

pub use {cuda_graph, ndarray};

pub use crate::backend::Backend;
pub use crate::device_array::DeviceArray;
pub use crate::element::{Element, Float, Integer, Number};
pub use crate::error::{Error, Problem, Result};
pub use crate::pipeline::Pipeline;
pub use crate::report::{Mode, Plan, Report};
pub use crate::signature::{Arrays, Input, Output};
pub use crate::trace::{Operand, SliceMut, Traced, TracedRef, Tracer};
