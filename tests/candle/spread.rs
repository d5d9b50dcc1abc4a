//! Elementwise kernels are replayed in smaller blocks, and give the same bits.
#![allow(unsafe_code)]

use anyhow::{Context, Result};
use candle_core::{DType, Tensor};
use cuda_graph::Parameters;
use cuda_graph_candle::Graphed;

use crate::support::{CALLS, assert_replayed, gpu, read};

#[test]
#[ignore = "needs a GPU"]
fn every_elementwise_module_is_spread_and_a_reduction_is_not() -> Result<()> {
    let device = gpu()?;
    let order = Tensor::new(&[2_u32, 0, 1], &device)?;
    let step = |x: &Tensor| {
        let y = x.gt(0.0)?.where_cond(&x.affine(2.0, 1.0)?, &x.exp()?)?;
        let y = y.index_select(&order, 1)?.max_pool2d(2)?;
        let y = Tensor::cat(&[&y, &y.to_dtype(DType::F64)?.to_dtype(DType::F32)?], 3)?;
        y.broadcast_add(&y.flatten_all()?.max(0)?)
    };
    let mut graphed = Graphed::new(&device, |[x]| step(x))?;
    for _ in 0..CALLS {
        let x = Tensor::randn(0_f32, 1.0, (1, 3, 61, 67), &device)?;
        assert_eq!(read(&graphed.run([&x])?)?, read(&step(&x)?)?);
    }
    assert_replayed(graphed.report());

    // SAFETY: it is only read.
    let graph = unsafe { graphed.graph() }.context("no graph")?;
    let threads = |prefix: &str| -> Result<u32> {
        let find = |node: cuda_graph::NodeInfo| match node.parameters {
            Parameters::Kernel(k) if k.mangled_name.starts_with(prefix) => Some(k.block.0),
            _ => None,
        };
        let found = graph.nodes()?.into_iter().find_map(find);
        found.with_context(|| format!("no {prefix} in {graph:#}"))
    };
    for kernel in "affine badd cast max_pool2d copy2d is_u32 where uexp".split(' ') {
        assert_eq!(threads(kernel)?, 256, "{kernel}");
    }
    assert_eq!(threads("fast_max")?, 1024);
    Ok(())
}
