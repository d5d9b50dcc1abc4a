//! `KvCache`: its edges on each device, and the kernels against the CPU.

use anyhow::Result;
use candle_core::{DType, Device, IndexOp, Tensor};
use cuda_graph_candle::Error;
use cuda_graph_candle::decode::{AttentionConfig, KvCache};
use cuda_graph_tests::models::noise;

use super::{assert_refused, ensure_close, values};

on_each_device!(
    tokens_past_the_capacity_get_nan_and_harm_no_other_row,
    a_reset_forgets_everything,
    mistakes_are_errors,
);

fn attention(heads: usize, kv_heads: usize, size: usize) -> AttentionConfig {
    let frequencies = (0..size / 2).map(|pair| 0.7_f32.powi(pair as i32));
    AttentionConfig::new(2, heads, kv_heads, size).rotary(frequencies)
}

fn feed(cache: &KvCache, qkv: &Tensor) -> Result<Tensor> {
    let y = cache.attend(1, qkv)?;
    cache.advance(qkv.dim(1)?)?;
    Ok(y)
}

fn tokens_past_the_capacity_get_nan_and_harm_no_other_row(device: &Device) -> Result<()> {
    let new =
        |rows, capacity| KvCache::new(&attention(2, 1, 16), rows, capacity, DType::F32, device);
    let qkv = noise(0, (2, 6, 64), DType::F32, device)?;
    let expected = feed(&new(2, 6)?, &qkv)?;
    let of = |row: usize, token: usize| values(&expected.i((row, token))?);
    let nan = || vec![f32::NAN; 32];

    let cache = new(2, 4)?;
    feed(&cache.row(0)?, &qkv.i((..1, ..3))?)?;
    feed(&cache.row(1)?, &qkv.i((1.., ..1))?)?;
    let two = Tensor::stack(&[qkv.i((0, 3..5))?, qkv.i((1, 1..3))?], 0)?;
    let expected = [of(0, 3)?, nan(), of(1, 1)?, of(1, 2)?];
    ensure_close(&feed(&cache, &two)?, &expected.concat())?;
    assert_eq!(cache.lengths()?, [4, 3]);
    ensure_close(
        &feed(&cache, &qkv.i((.., 3..4))?)?,
        &[nan(), of(1, 3)?].concat(),
    )?;
    assert_eq!(cache.lengths()?, [4, 4]);
    Ok(())
}

fn a_reset_forgets_everything(device: &Device) -> Result<()> {
    let cache = KvCache::new(&attention(2, 1, 16), 2, 8, DType::F32, device)?;
    let qkv = noise(0, (2, 3, 64), DType::F32, device)?;
    let first = values(&feed(&cache, &qkv)?)?;
    feed(&cache, &Tensor::full(f32::NAN, (2, 5, 64), device)?)?;
    cache.row(1)?.reset()?;
    assert_eq!(cache.lengths()?, [8, 0]);
    cache.reset()?;
    assert_eq!(values(&feed(&cache, &qkv)?)?, first);
    Ok(())
}

fn mistakes_are_errors(device: &Device) -> Result<()> {
    let new =
        |attention, rows, capacity| KvCache::new(&attention, rows, capacity, DType::F32, device);
    for size in [0, 24, 272] {
        let result = new(attention(2, 1, size), 1, 4);
        assert!(matches!(result, Err(Error::HeadSize { .. })));
    }
    let small = || attention(2, 1, 16);
    assert_refused(new(attention(3, 2, 16), 1, 4), "a divisor of 3");
    assert_refused(new(attention(3, 0, 16), 1, 4), "a divisor of 3");
    assert_refused(new(small().rotary([1.0]), 1, 4), "frequencies");
    assert_refused(new(small().rotary([f32::NAN; 8]), 1, 4), "finite");
    assert_refused(new(small(), 0, 4), "rows");
    assert_refused(new(small(), 1, usize::MAX), "capacity");
    assert_refused(new(small(), 60_000, 1 << 24), "size of the cache");

    let cache = new(small(), 2, 4)?;
    let qkv = noise(0, (2, 5, 64), DType::F32, device)?;
    assert_refused(cache.attend(0, &qkv), "5 tokens, but the cache holds 4");
    assert_refused(cache.attend(2, &qkv.i((.., ..1))?), "the layer");
    assert_refused(cache.attend(0, &qkv.i((..1, ..1))?), "[2, tokens, 64]");
    assert_refused(cache.attend(0, &qkv.to_dtype(DType::F16)?), "not f16");
    assert_refused(cache.advance(0), "number of tokens");
    assert_refused(cache.row(2), "the row");
    assert_eq!(cache.lengths()?, [0, 0]);
    Ok(())
}

/// Reads prompts of these lengths, and then takes steps until the longest row is full.
#[cfg(feature = "cuda")]
fn compare_with_cpu([heads, kv_heads, size]: [usize; 3], lengths: &[usize]) -> Result<()> {
    const STEPS: usize = 3;
    let (device, attention) = (crate::support::gpu()?, attention(heads, kv_heads, size));
    let (rows, capacity) = (lengths.len(), lengths.iter().max().unwrap() + STEPS);
    for dtype in super::FLOATS {
        let on_gpu = KvCache::new(&attention, rows, capacity, dtype, &device)?;
        let on_cpu = KvCache::new(&attention, rows, capacity, dtype, &Device::Cpu)?;
        let mut seed = 0;
        let mut compare = |on_gpu: &KvCache, on_cpu: &KvCache, tokens| {
            seed += 1;
            let shape = (on_gpu.rows(), tokens, (heads + 2 * kv_heads) * size);
            let qkv = noise(seed, shape, dtype, &Device::Cpu)?;
            let expected = values(&feed(on_cpu, &qkv)?)?;
            ensure_close(&feed(on_gpu, &qkv.to_device(&device)?)?, &expected)
        };
        for (row, &length) in lengths.iter().enumerate() {
            for start in (0..length).step_by(500) {
                compare(
                    &on_gpu.row(row)?,
                    &on_cpu.row(row)?,
                    (length - start).min(500),
                )?;
            }
        }
        for _ in 0..STEPS {
            compare(&on_gpu, &on_cpu, 1)?;
        }
    }
    Ok(())
}

#[cfg(feature = "cuda")]
mod against_cpu {
    use super::{Result, compare_with_cpu};

    #[test]
    #[ignore = "needs a GPU"]
    fn rows_of_different_lengths_share_keys() -> Result<()> {
        compare_with_cpu([16, 4, 64], &[0, 1, 31, 127, 255, 256, 300, 511])
    }

    #[test]
    #[ignore = "needs a GPU"]
    fn a_row_has_more_spans_than_blocks() -> Result<()> {
        compare_with_cpu([2, 1, 256], &[1200, 70])
    }

    #[test]
    #[ignore = "needs a GPU"]
    fn heads_do_not_fill_their_lanes() -> Result<()> {
        compare_with_cpu([3, 3, 80], &[200, 0])
    }
}
