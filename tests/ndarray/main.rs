//! Tests of cuda-graph-ndarray through its public API.

/// Runs each `fn(&Backend) -> Result<()>` of this module on the CPU backend, and on a GPU.
macro_rules! on_both_backends {
    ($($name:ident,)*) => {
        mod cpu {$(
            #[test]
            fn $name() -> anyhow::Result<()> {
                super::$name(&cuda_graph_ndarray::Backend::cpu())
            }
        )*}

        mod gpu {$(
            #[test]
            #[ignore = "needs a GPU"]
            fn $name() -> anyhow::Result<()> {
                super::$name(&cuda_graph_ndarray::Backend::gpu(0)?)
            }
        )*}
    };
}

mod compatibility;
mod composition;
mod data;
mod device;
mod errors;
mod flow;
mod indices;
mod lifetimes;
mod limits;
mod neighbours;
mod numbers;
mod random;
mod rows;

use ndarray::{Array, Dimension, ShapeBuilder};

/// Small whole numbers in no simple order. Their sums and products are exact, in any order.
fn whole_numbers<D: Dimension>(shape: impl ShapeBuilder<Dim = D>) -> Array<f64, D> {
    let mut rng = fastrand::Rng::with_seed(7);
    Array::from_shape_simple_fn(shape, || f64::from(rng.i8(-9..10)))
}
