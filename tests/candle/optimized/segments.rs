//! Optimised steps inside a core graph.

use anyhow::{Context, Result};
use candle_core::DType::F32;
use candle_core::Tensor;
use candle_nn::ops::softmax_last_dim;
use cuda_graph_candle::Segments;
use cuda_graph_tests::models::noise;

use super::contract::was_fused;
use super::scenario::must_match;
use crate::support::{LARGE, full, gpu, only};

#[test]
#[ignore = "needs a GPU"]
fn a_fused_step_is_the_body_of_a_loop() -> Result<()> {
    let device = gpu()?;
    let (x, passes) = (full(0.0, LARGE, &device)?, full(0.0, 1, &device)?);
    let is_small = full(1.0, 1, &device)?;
    let pass = || {
        x.slice_set(&((&x + &x)? + 1.0)?, 0, 0)?;
        passes.slice_set(&(&passes + 1.0)?, 0, 0)?;
        is_small.slice_set(&x.max_keepdim(0)?.lt(100.0)?.to_dtype(F32)?, 0, 0)
    };
    let steps = Segments::new(&device)?.optimized();
    let mut g = steps.builder();
    steps.while_loop_capped(&mut g, &is_small, 20, |g| {
        steps.add(g, pass)?;
        was_fused(&steps.optimization()).map_err(|error| cuda_graph::Error::External(error.into()))
    })?;
    let mut executable = g.finish()?.instantiate()?;
    drop(steps);
    assert_eq!(only(&passes)?, 0.0, "nothing runs while the graph is built");

    // From 0 it takes 7 passes, and from 30 two more.
    for (start, expected) in [(0.0, [127.0, 7.0]), (30.0, [123.0, 9.0])] {
        x.slice_set(&full(start, LARGE, &device)?, 0, 0)?;
        is_small.one_set()?;
        executable.launch()?;
        assert_eq!([only(&x)?, only(&passes)?], expected);
    }
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn fused_steps_feed_each_other_and_see_new_inputs_and_weights() -> Result<()> {
    let device = gpu()?;
    let new_weights = |seed| noise(seed, (48, 64), F32, &device)? / 8.0;
    let (x, weights) = (noise(0, (4, 64), F32, &device)?, new_weights(100)?);
    let first = || (x.matmul(&weights.t()?)? + 0.5)?.gelu_erf();
    let second = |hidden: &Tensor| softmax_last_dim(&(hidden * 2.0)?)?.matmul(&weights)?.tanh();
    second(&first()?)?;

    let steps = Segments::new(&device)?.optimized();
    let mut g = steps.builder();
    let (_, hidden) = steps.add(&mut g, first)?;
    was_fused(&steps.optimization()).context("the first step")?;
    let (_, output) = steps.add(&mut g, || second(&hidden))?;
    was_fused(&steps.optimization()).context("the second step")?;
    let mut executable = g.finish()?.instantiate()?;
    drop(steps);

    for launch in 1..4 {
        x.slice_set(&noise(launch, x.shape(), F32, &device)?, 0, 0)?;
        weights.slice_set(&new_weights(100 + launch)?, 0, 0)?;
        executable.launch()?;
        must_match(&hidden, &first()?)
            .with_context(|| format!("the first step of launch {launch}"))?;
        must_match(&output, &second(&first()?)?)
            .with_context(|| format!("the second step of launch {launch}"))?;
    }
    Ok(())
}
