//! Integers, NaN, infinities, masks and random numbers are as in eager candle.

use anyhow::{Result, ensure};
use candle_core::DType::{BF16, F16, F32, I64, U8, U32};
use candle_core::{DType, Device, Tensor};
use candle_nn::ops::{layer_norm, rms_norm, sigmoid, softmax, softmax_last_dim};
use cuda_graph_candle::Graphed;
use cuda_graph_tests::models::{noise, tokens};

use super::contract::was_fused;
use super::runner::Runner;
use super::scenario::{CALLS, like_eager, pure_like_eager};
use crate::matrix::check::each;
use crate::support::{gpu, read};

const SHAPE: (usize, usize) = (8, 40);
const FLOATS: &[DType] = &[F32, F16, BF16];
const NAN: f32 = f32::NAN;
const INFINITY: f32 = f32::INFINITY;

/// Noise with these values at these flat indices.
fn noise_with(
    seed: u64,
    shape: &[usize],
    special: &[(usize, f32)],
    dtype: DType,
    device: &Device,
) -> Result<Tensor> {
    let mut values = read(&noise(seed, shape, F32, &Device::Cpu)?)?;
    for &(index, value) in special {
        values[index] = value;
    }
    Ok(Tensor::from_vec(values, shape, device)?.to_dtype(dtype)?)
}

/// Rows with NaN, each infinity, both, zeros and nothing but -inf. They move with the seed.
fn special_rows(seed: u64, dtype: DType, device: &Device) -> Result<Tensor> {
    let (rows, columns) = SHAPE;
    let at = |row: usize, column: usize| (row + seed as usize) % rows * columns + column;
    let mut special = vec![
        (at(0, 3), NAN),
        (at(1, 35), INFINITY),
        (at(2, 0), -INFINITY),
        (at(3, 7), INFINITY),
        (at(3, 39), -INFINITY),
        (at(4, 1), 0.0),
        (at(4, 2), -0.0),
    ];
    special.extend((0..columns).map(|column| (at(5, column), -INFINITY)));
    noise_with(seed, &[rows, columns], &special, dtype, device)
}

#[test]
#[ignore = "needs a GPU"]
fn integers_are_exact_beyond_the_digits_of_a_float() -> Result<()> {
    let device = gpu()?;
    // A signed product must not overflow. The unsigned types wrap.
    let ranges = [(U8, 0..256), (U32, 0..1 << 32), (I64, -(1 << 56)..1 << 56)];
    each("integers", &[0, 1, 2], |_, index| {
        let (dtype, range) = &ranges[index];
        let inputs = |seed| {
            let mut rng = fastrand::Rng::with_seed(seed);
            let mut draw = |range: std::ops::Range<i64>| {
                let values = (0..SHAPE.0 * SHAPE.1).map(|_| rng.i64(range.clone()));
                Tensor::from_vec(values.collect(), SHAPE, &device)?.to_dtype(*dtype)
            };
            Ok([draw(range.clone())?, draw(range.clone())?, draw(1..60)?])
        };
        let checked = pure_like_eager(&device, inputs, |[a, b, small]| {
            Ok(vec![
                ((a * small)? - b)?,
                ((a + b)? / small)?,
                (a.maximum(b)? - a.minimum(b)?)?,
                (a + small)?.gt(a)?.where_cond(&(a - b)?, small)?,
                (a - b)?.sum_keepdim(1)?,
                (a + b)?.t()?.max_keepdim(1)?,
                (a + b)?.min_keepdim(1)?,
                a.affine(3.0, 1.0)?.to_dtype(I64)?,
                (a - b)?.to_dtype(U8)?.to_dtype(U32)?,
            ])
        });
        checked
            .map(drop)
            .map_err(|error| error.context(format!("{dtype:?}")))
    })
}

#[test]
#[ignore = "needs a GPU"]
fn indices_pick_the_same_elements() -> Result<()> {
    let device = gpu()?;
    let inputs = |seed| {
        // candle takes the largest index for padding, and gives zeros.
        let rows = Tensor::new(&[seed as u32, 7, u32::MAX, 0, 7], &device)?;
        Ok([
            noise(seed, SHAPE, F32, &device)?,
            rows,
            tokens(seed, (8, 5), 20, &device)?,
        ])
    };
    pure_like_eager(&device, inputs, |[x, rows, columns]| {
        let (x, columns) = ((x * 8.0)?, (columns + columns)?);
        let largest = x.neg()?.argmax_keepdim(1)?;
        Ok(vec![
            (x.index_select(rows, 0)? + 1.0)?,
            x.gather(&columns, 1)?.abs()?,
            x.gather(&largest, 1)?,
            x.scatter_add(&columns, &x.narrow(1, 0, 5)?.contiguous()?, 1)?,
            x.to_dtype(I64)?,
            x.abs()?.to_dtype(U32)?,
            largest,
        ])
    })?;
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn nan_and_infinities_pass_through_elementwise_work() -> Result<()> {
    let device = gpu()?;
    each("elementwise", FLOATS, |_, dtype| {
        let inputs = |seed| {
            Ok([
                special_rows(seed, dtype, &device)?,
                special_rows(seed + 1, dtype, &device)?,
            ])
        };
        let checked = pure_like_eager(&device, inputs, |[x, y]| {
            let x = &x.neg()?;
            Ok(vec![
                x.relu()?,
                x.maximum(y)?,
                x.minimum(y)?,
                x.clamp(-1.0, 1.0)?,
                (x * 0.0)?,
                (x - x)?,
                (x / x)?,
                (x * y)?,
                x.exp()?,
                x.log()?,
                x.sqrt()?,
                x.recip()?,
                x.tanh()?,
                x.sign()?,
                x.gelu()?,
                x.gelu_erf()?,
                x.silu()?,
                sigmoid(x)?,
                x.ne(x)?,
                x.ge(y)?,
                x.lt(y)?.where_cond(x, y)?,
            ])
        });
        checked.map(drop)
    })
}

#[test]
#[ignore = "needs a GPU"]
fn nan_and_infinities_stay_in_their_rows() -> Result<()> {
    let device = gpu()?;
    each("rows", FLOATS, |_, dtype| {
        let weights = (noise(100, (24, SHAPE.1), dtype, &device)? / 8.0)?;
        let (scale, bias) = (
            noise(101, SHAPE.1, dtype, &device)?,
            noise(102, SHAPE.1, dtype, &device)?,
        );
        let inputs = |seed| Ok([special_rows(seed, dtype, &device)?]);
        let checked = pure_like_eager(&device, inputs, |[x]| {
            let x = &(x * 0.5)?;
            Ok(vec![
                x.mean_keepdim(1)?,
                x.max_keepdim(1)?,
                x.min_keepdim(1)?,
                softmax_last_dim(x)?,
                softmax(x, 1)?,
                rms_norm(x, &scale, 1e-5)?,
                layer_norm(x, &scale, &bias, 1e-5)?,
                (x.matmul(&weights.t()?)? + 1.0)?,
            ])
        });
        checked.map(drop)
    })
}

#[test]
#[ignore = "needs a GPU"]
fn an_intermediate_value_overflows_f16() -> Result<()> {
    let device = gpu()?;
    let inputs = |seed| {
        Ok([noise_with(
            seed,
            &[64],
            &[(seed as usize, 300.0)],
            F16,
            &device,
        )?])
    };
    let step = |[x]: [&Tensor; 1]| Ok(vec![x.sqr()?.sqrt()?]);
    let eager = read(&step(inputs(0)?.each_ref())?[0])?;
    ensure!(eager[0] == INFINITY, "eager gives {}", eager[0]);
    pure_like_eager(&device, inputs, step).map(drop)
}

const HEADS: usize = 2;
const LENGTH: usize = 40;
const DEPTH: usize = 32;

/// Attends under a causal mask of `masked`, which also hides one whole row, and all of another but its
/// last position. `values` are special values of V.
fn masked_attention(dtype: DType, masked: f32, values: &[(usize, f32)]) -> Result<()> {
    let device = gpu()?;
    let inputs = |seed: u64| {
        let is_hidden = |row: usize, column: usize| match (row + seed as usize) % LENGTH {
            10 => true,
            20 => column < LENGTH - 1,
            _ => column > row,
        };
        let mask = (0..LENGTH * LENGTH).map(|i| {
            if is_hidden(i / LENGTH, i % LENGTH) {
                masked
            } else {
                0.0
            }
        });
        let mask = Tensor::from_vec(mask.collect(), (LENGTH, LENGTH), &device)?.to_dtype(dtype)?;
        let heads = |index, special| {
            noise_with(
                3 * seed + index,
                &[1, HEADS, LENGTH, DEPTH],
                special,
                dtype,
                &device,
            )
        };
        Ok([heads(0, &[])?, heads(1, &[])?, heads(2, values)?, mask])
    };
    let checked = pure_like_eager(&device, inputs, |[q, k, v, mask]| {
        let scores = || q.matmul(&k.t()?)? / (DEPTH as f64).sqrt();
        let added = || scores()?.broadcast_add(mask);
        let mask = mask.broadcast_as((1, HEADS, LENGTH, LENGTH))?;
        let filled = mask.lt(0.0)?.where_cond(&mask, &scores()?)?;
        Ok(vec![
            softmax_last_dim(&added()?)?.matmul(v)?,
            softmax(&added()?, 3)?.matmul(v)?,
            softmax_last_dim(&filled)?.matmul(v)?,
        ])
    });
    checked.map(drop)
}

#[test]
#[ignore = "needs a GPU"]
fn a_row_that_is_fully_masked_by_infinity_is_as_in_eager() -> Result<()> {
    each("attention", FLOATS, |_, dtype| {
        masked_attention(dtype, -INFINITY, &[])
    })
}

#[test]
#[ignore = "needs a GPU"]
fn a_row_that_is_fully_masked_by_the_lowest_float_is_as_in_eager() -> Result<()> {
    masked_attention(F32, f32::MIN, &[])
}

/// A weight of 0 does not hide them.
#[test]
#[ignore = "needs a GPU"]
fn nan_and_infinity_at_masked_positions_are_as_in_eager() -> Result<()> {
    masked_attention(
        F32,
        -INFINITY,
        &[(38 * DEPTH, NAN), (35 * DEPTH + 1, INFINITY)],
    )
}

#[test]
#[ignore = "needs a GPU"]
fn random_draws_are_the_same() -> Result<()> {
    let device = gpu()?;
    like_eager(|way, seen| {
        device.set_seed(1)?;
        let mut runner = Runner::new(way, &device, |[x]| {
            let kept = x.rand_like(0.0, 1.0)?.ge(0.5)?.to_dtype(F32)?;
            let x = (x.sin()? * kept)?;
            Ok(vec![(x.randn_like(0.0, 1.0)? + x)?.tanh()?])
        })?;
        for call in 0..CALLS {
            seen.note_outputs(call, &runner.run([&noise(call, SHAPE, F32, &device)?])?)?;
        }
        seen.note(
            "the next draw".into(),
            &Tensor::rand(0_f32, 1.0, 8, &device)?,
        )?;
        runner.finish()
    })?;
    Ok(())
}

/// The index is just past the end of a view, where an unchecked read would succeed.
#[test]
#[ignore = "needs a GPU"]
fn a_bad_index_is_a_fault_that_ends_the_context() -> Result<()> {
    // Leaked, since the libraries' handles cannot be destroyed afterwards.
    let device = &*Box::leak(Box::new(gpu()?));
    let table = noise(0, SHAPE, F32, device)?.narrow(0, 0, 4)?;
    let mut graphed =
        Graphed::new(device, |[ids]| (table.index_select(ids, 0)? * 2.0)?.sin())?.optimized();
    let (good, bad) = (
        Tensor::new(&[3_u32], device)?,
        Tensor::new(&[4_u32], device)?,
    );
    for _ in 0..CALLS {
        read(&graphed.run([&good])?)?;
    }
    was_fused(&graphed.optimization())?;

    let result = graphed
        .run([&bad])
        .map_err(Into::into)
        .and_then(|rows| read(&rows));
    ensure!(result.is_err(), "it gives {result:?}");
    ensure!(device.synchronize().is_err(), "the context still works");
    Ok(())
}
