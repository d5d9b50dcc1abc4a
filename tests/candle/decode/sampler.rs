//! What the samplers draw, and how often.

use anyhow::Result;
use candle_core::{DType, Device, Tensor};
use cuda_graph_candle::decode::{Sampler, Sampling};

use super::{FLOATS, assert_refused};

on_each_device!(
    draws_follow_the_distribution,
    greedy_takes_the_first_of_the_largest,
    odd_logits_give_a_token_of_the_vocabulary,
    a_seed_repeats_its_draws,
    mistakes_are_errors,
);

fn draw(sampler: &Sampler, logits: &Tensor) -> Result<Vec<u32>> {
    Ok(sampler.sample(logits)?.flatten_all()?.to_vec1()?)
}

/// Pearson's test, on tokens that lie in different blocks. The logits are exact in every type.
fn draws_follow_the_distribution(device: &Device) -> Result<()> {
    const LOGITS: [f32; 8] = [2.0, 1.5, 1.0, 0.25, 0.25, 0.0, -0.5, -1.0];
    const ROWS: usize = 50;
    // A fair sampler exceeds this once in 10,000 times, with 7 degrees of freedom.
    const LIMIT: f64 = 29.9;
    let (spacing, calls) = if device.is_cuda() {
        (300, 400)
    } else {
        (2, 80)
    };
    let mut row = vec![-100.0_f32; LOGITS.len() * spacing];
    for (index, logit) in LOGITS.into_iter().enumerate() {
        row[index * spacing] = logit;
    }
    let at = |temperature| Sampling::default().temperature(temperature);
    let cases = [
        (1.0, at(1.0), 8),
        (2.0, at(2.0), 8),
        (1.0, at(1.0).top_k(3), 3),
        // The fifth ties with the fourth.
        (1.0, at(1.0).top_k(4), 5),
        // The running sums are 0.386, 0.620, 0.762 and so on.
        (1.0, at(1.0).top_p(0.7), 3),
        // Among three, they are 0.506 and 0.814.
        (1.0, at(1.0).top_k(3).top_p(0.8), 2),
        (0.5, at(0.5).top_p(0.7), 2),
    ];
    for (seed, dtype) in (0..).zip(FLOATS) {
        let logits = Tensor::new(&row[..], device)?
            .to_dtype(dtype)?
            .broadcast_left(ROWS)?;
        for (temperature, sampling, kept) in cases {
            let sampler = Sampler::new(sampling.seed(seed), ROWS, dtype, device)?;
            let mut counts = vec![0.0; row.len()];
            for _ in 0..calls {
                for token in draw(&sampler, &logits)? {
                    counts[token as usize] += 1.0;
                }
            }
            let counts: Vec<f64> = counts.into_iter().step_by(spacing).take(kept).collect();
            let draws = (ROWS * calls) as f64;
            assert_eq!(
                counts.iter().sum::<f64>(),
                draws,
                "{sampling:?}: {counts:?}"
            );

            let weights = LOGITS.map(|logit| (f64::from(logit) / temperature).exp());
            let scale = draws / weights[..kept].iter().sum::<f64>();
            let terms = counts.iter().zip(weights.map(|weight| weight * scale));
            let statistic: f64 = terms.map(|(n, mean)| (n - mean).powi(2) / mean).sum();
            assert!(
                statistic < LIMIT,
                "{sampling:?}: {statistic} for {counts:?}"
            );
        }
    }
    Ok(())
}

fn greedy_takes_the_first_of_the_largest(device: &Device) -> Result<()> {
    let mut rows = vec![vec![-3.0_f32; 5000]; 3];
    (rows[0][4999], rows[1][1500], rows[1][4000]) = (-2.0, 7.0, 7.0);
    (rows[2][0], rows[2][8], rows[2][9]) = (f32::NAN, -0.0, 0.0);
    for dtype in FLOATS {
        let logits = Tensor::new(rows.clone(), device)?.to_dtype(dtype)?;
        let sampler = Sampler::new(Sampling::greedy(), 3, dtype, device)?;
        assert_eq!(draw(&sampler, &logits)?, [4999, 1500, 8]);
    }
    Ok(())
}

fn odd_logits_give_a_token_of_the_vocabulary(device: &Device) -> Result<()> {
    let (nan, infinite) = (f32::NAN, f32::INFINITY);
    let logits = [
        [nan; 3],
        [-infinite; 3],
        [1.0, infinite, nan],
        [nan, -infinite, -1e30],
    ];
    let logits = Tensor::new(&logits, device)?;
    for temperature in [1e-30, 1.0, 1e6] {
        let plain = Sampling::default().temperature(temperature);
        for sampling in [plain, plain.top_k(2).top_p(1e-30), plain.top_k(usize::MAX)] {
            let sampler = Sampler::new(sampling, 4, DType::F32, device)?;
            assert_eq!(draw(&sampler, &logits)?, [0, 0, 1, 2], "{sampling:?}");
        }
    }
    Ok(())
}

fn a_seed_repeats_its_draws(device: &Device) -> Result<()> {
    let logits = Tensor::zeros((2, 3000), DType::F32, device)?;
    let sampler = Sampler::new(
        Sampling::default().temperature(1.0).seed(5),
        2,
        DType::F32,
        device,
    )?;
    let two = || anyhow::Ok([draw(&sampler, &logits)?, draw(&sampler, &logits)?]);
    let first = two()?;
    assert!(
        first[0] != first[1] && first[0][0] != first[0][1],
        "{first:?}"
    );
    sampler.reseed(5)?;
    assert_eq!(two()?, first);
    sampler.reseed(5 + (1 << 32))?;
    assert_ne!(two()?, first);
    Ok(())
}

fn mistakes_are_errors(device: &Device) -> Result<()> {
    let new = |sampling| Sampler::new(sampling, 2, DType::F32, device);
    for bad in [-1.0, f32::NAN, f32::INFINITY] {
        assert_refused(new(Sampling::default().temperature(bad)), "the temperature");
    }
    for bad in [0.0, 1.5, f32::NAN] {
        assert_refused(
            new(Sampling::default().temperature(1.0).top_p(bad)),
            "top-p",
        );
    }
    assert_refused(new(Sampling::default().temperature(1.0).top_k(0)), "top-k");

    let sampler = new(Sampling::greedy())?;
    let logits = Tensor::zeros((2, 5), DType::F32, device)?;
    assert_refused(sampler.sample(&logits.t()?), "[2, vocabulary]");
    assert_refused(sampler.sample(&logits.narrow(1, 0, 0)?), "the vocabulary");
    assert_refused(sampler.sample(&logits.to_dtype(DType::F16)?), "not f16");
    Ok(())
}

#[cfg(feature = "cuda")]
#[test]
#[ignore = "needs a GPU"]
fn a_gpu_draws_what_the_cpu_draws_from_a_large_vocabulary() -> Result<()> {
    let (device, plain) = (
        crate::support::gpu()?,
        Sampling::default().temperature(0.8).seed(3),
    );
    for dtype in FLOATS {
        let noise = cuda_graph_tests::models::noise(0, (2, 128_256), dtype, &Device::Cpu)?;
        let logits = (noise.sqr()? * noise)?;
        for sampling in [
            plain,
            plain.top_k(50),
            plain.top_p(0.5),
            plain.top_k(900).top_p(0.3),
        ] {
            let draws = |device| {
                let (sampler, logits) = (
                    Sampler::new(sampling, 2, dtype, device)?,
                    logits.to_device(device)?,
                );
                (0..8)
                    .map(|_| draw(&sampler, &logits))
                    .collect::<Result<Vec<_>>>()
            };
            assert_eq!(draws(&device)?, draws(&Device::Cpu)?, "{sampling:?}");
        }
    }
    Ok(())
}
