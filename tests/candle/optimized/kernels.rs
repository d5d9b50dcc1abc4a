//! The kernels that only certain sizes select, at sizes that leave parts of their tiles empty.

use anyhow::{Result, ensure};
use candle_core::DType::{BF16, F16, F32, U32};
use candle_core::{D, Tensor};
use candle_nn::ops::softmax_last_dim;
use cuda_graph_candle::Stepper;
use cuda_graph_tests::models::noise;

use super::contract::{Errors, was_optimized};
use super::scenario::{must_match, pure_like_eager};
use crate::matrix::check::each;
use crate::random::precision::rounding;
use crate::support::gpu;

/// Runs `step` for each size, and requires a kernel whose name starts with `stem` in the last.
fn follows_eager(
    stem: &str,
    sizes: &[usize],
    step: impl Fn(usize) -> Result<Box<dyn Fn() -> candle_core::Result<Tensor>>>,
    device: &candle_core::Device,
) -> Result<()> {
    let mut stepper = Stepper::new(device)?.optimized();
    for &size in sizes {
        let step = step(size)?;
        must_match(&stepper.run(&step)?, &step()?)
            .map_err(|error| error.context(format!("size {size}")))?;
    }
    let summary = stepper.summary().unwrap_or_default();
    ensure!(
        summary.contains(stem),
        "{summary}\n{}",
        stepper.optimization()
    );
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn a_product_in_tiles_takes_any_rows_and_columns() -> Result<()> {
    let device = gpu()?;
    each(
        "tiles",
        &[(4, 1), (132, 77), (516, 1031)],
        |_, (inputs, outputs)| {
            let weights = (noise(0, (outputs, inputs), F32, &device)? / (inputs as f64).sqrt())?;
            let bias = noise(1, outputs, F32, &device)?;
            let step = |rows: usize| {
                let x = noise(rows as u64, (rows, inputs), F32, &device)?;
                let (weights, bias) = (weights.clone(), bias.clone());
                let step = move || {
                    x.matmul(&weights.t()?)?
                        .broadcast_add(&bias)?
                        .tanh()?
                        .t()?
                        .contiguous()
                };
                Ok(Box::new(step) as _)
            };
            follows_eager("tiles_", &[70, 70, 65, 127, 129, 201], step, &device)
        },
    )
}

#[test]
#[ignore = "needs a GPU"]
fn attention_on_tensor_cores_takes_any_length() -> Result<()> {
    let device = gpu()?;
    each(
        "attention",
        &[(F16, 24), (BF16, 64), (BF16, 20)],
        |_, (dtype, width)| {
            let step = |length: usize| {
                let part = |seed| noise(seed, (70, length, width), dtype, &device);
                let (query, key, value) = (part(0)?, part(1)?, part(2)?);
                let step =
                    move || softmax_last_dim(&(query.matmul(&key.t()?)? * 0.1)?)?.matmul(&value);
                Ok(Box::new(step) as _)
            };
            follows_eager("attention_", &[33, 33, 17, 61, 131], step, &device)
        },
    )
}

#[test]
#[ignore = "needs a GPU"]
fn the_argmax_of_a_long_row_settles_ties_and_nan_as_eager_does() -> Result<()> {
    let device = gpu()?;
    each(
        "argmax",
        &[(F32, 1024), (BF16, 3001), (U32, 2500), (F32, 50_257)],
        |_, (dtype, length)| {
            let inputs = |seed| {
                let mut rng = fastrand::Rng::with_seed(seed);
                let mut values = Vec::from_iter((0..6 * length).map(|_| f32::from(rng.u8(..50))));
                // Later rows have more, and in the last the first thread starts with one.
                for row in (1..6).filter(|_| dtype.is_float()) {
                    (0..1 << (2 * row)).for_each(|_| {
                        values[row * length + rng.usize(..length.min(1500))] = f32::NAN
                    });
                    values[5 * length] = f32::NAN;
                }
                Ok([Tensor::from_vec(values, (6, length), &device)?.to_dtype(dtype)?])
            };
            let reports = pure_like_eager(&device, inputs, |[x]| {
                let x = (0..16).try_fold(x.clone(), |x, _| x + 1.0)?;
                Ok(vec![x.argmax(D::Minus1)?, x.argmin(D::Minus1)?])
            })?;
            ensure!(
                reports.iter().all(|report| report.left_alone.is_empty()),
                "{reports:?}"
            );
            Ok(())
        },
    )
}

#[test]
#[ignore = "needs a GPU"]
fn a_long_sum_of_odd_length_is_as_exact_as_eager() -> Result<()> {
    let device = gpu()?;
    each("sum", &[8191, 50_021, 1_000_003], |_, length| {
        let x = Tensor::full(0.1_f32, length, &device)?.contiguous()?;
        let sum = || Ok([f64::from(x.sum_all()?.to_scalar::<f32>()?)]);
        let mut stepper = Stepper::new(&device)?.optimized();
        let eager = stepper.run(sum)?;
        let (optimized, exact) = (stepper.run(sum)?, [f64::from(0.1_f32) * length as f64]);
        was_optimized(&stepper.optimization())?;
        Errors::new(&optimized, &eager, &exact, rounding(F32)).check()
    })
}
