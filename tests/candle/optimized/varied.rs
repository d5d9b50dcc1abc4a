//! The programs of [`cuda_graph_tests::varied`] keep the contract, under both runners.
//!
//! `RANDOM_SEEDS=FIRST..END` plays those seeds instead of a test's own.

use std::ops::Range;

use anyhow::{Context, Result, ensure};
use candle_core::{DType, Device};
use cuda_graph_candle::Optimization;
use cuda_graph_tests::seeds::chosen_seeds;
use cuda_graph_tests::varied::{Machine, Program, Reference, Weights, observe};

use super::contract::{Errors, magnitude, worst_element};
use super::runner::{Runner, Way};

const SEEDS_PER_SHARD: u64 = 22;

macro_rules! shards {
    ($($test:ident: $number:literal),*) => {$(
        #[test]
        #[ignore = "needs a GPU"]
        fn $test() -> Result<()> {
            on_the_gpu($number * SEEDS_PER_SHARD..($number + 1) * SEEDS_PER_SHARD)
        }
    )*};
}

shards! {
    shard_00: 0, shard_01: 1, shard_02: 2, shard_03: 3, shard_04: 4, shard_05: 5, shard_06: 6,
    shard_07: 7, shard_08: 8, shard_09: 9, shard_10: 10, shard_11: 11, shard_12: 12, shard_13: 13
}

fn on_the_gpu(seeds: Range<u64>) -> Result<()> {
    let device = Device::new_cuda(0)?;
    let (weights, wide) = (Weights::new(&device)?, Weights::wide()?);
    let (mut failures, mut ops, mut kernels, mut compiled) = (Vec::new(), 0, 0, 0);
    for seed in chosen_seeds()?.unwrap_or(seeds) {
        let program = Program::generate(seed, &wide);
        // Now, in case this one takes the process down.
        println!("{program}");
        let mut check = || -> Result<()> {
            let reference = Reference::new(&program, &wide).context("the reference")?;
            let (eager, _) = play(Way::Eager, &program, &weights, &device).context("eager")?;
            for way in [Way::Graphed, Way::Stepper] {
                let (seen, optimization) =
                    play(way, &program, &weights, &device).with_context(|| format!("{way:?}"))?;
                compare(&seen, &eager, &reference)
                    .with_context(|| format!("{way:?} [{optimization}]"))?;
                ops += optimization.ops;
                kernels += optimization.kernels;
                compiled += optimization.compiled;
            }
            Ok(())
        };
        if let Err(error) = check() {
            println!("FAILED: {error:#}");
            failures.push(format!("{program}\n{error:#}"));
        }
    }
    println!("{ops} ops became {kernels} kernels, and {compiled} were compiled");
    ensure!(failures.is_empty(), "{}", failures.join("\n\n"));
    ensure!((1..ops).contains(&kernels), "nothing was fused");
    Ok(())
}

fn play(
    way: Way,
    program: &Program,
    weights: &Weights,
    device: &Device,
) -> Result<(Vec<Vec<f64>>, Optimization)> {
    let machine = Machine::new(program, weights)?;
    let mut runner = Runner::new(way, device, |[input]| machine.step(input))?;
    let [seen] = observe(
        &machine,
        |input| runner.run([input]),
        |tensor| Ok([tensor.to_device(&Device::Cpu)?]),
    )?;
    Ok((seen, runner.finish_fused_or_not()?))
}

fn compare(optimized: &[Vec<f64>], eager: &[Vec<f64>], reference: &Reference) -> Result<()> {
    for (number, series) in reference.0.iter().enumerate() {
        let (optimized, eager) = (&optimized[number], &eager[number]);
        let errors = Errors {
            optimized: series.error(optimized),
            eager: series.error(eager),
            roundings: series.roundings,
        };
        let explain = || {
            format!(
                "{}: {}",
                series.name,
                worst_element(optimized, eager, &series.exact)
            )
        };
        errors.check().with_context(explain)?;
        ensure!(
            series.roundings > 0.0 || optimized == eager,
            "nothing rounds in {}",
            explain()
        );
    }
    Ok(())
}

/// Otherwise the GPU tests would fail a right optimiser, or pass one that lowers the precision.
#[test]
fn a_few_roundings_cover_plain_f32_and_mostly_not_f16() -> Result<()> {
    let (weights, wide) = (Weights::new(&Device::Cpu)?, Weights::wide()?);
    let programs = (0..).map(|seed| Program::generate(seed, &wide));
    let (mut sharp, mut total) = (0, 0);
    for program in programs
        .filter(|program| program.dtypes().all(|dtype| dtype == DType::F32))
        .take(6)
    {
        let reference = Reference::new(&program, &wide)?;
        let (plain, _) = play(Way::Eager, &program, &weights, &Device::Cpu)?;
        let exact = Vec::from_iter(reference.0.iter().map(|series| series.exact.clone()));
        compare(&plain, &exact, &reference).with_context(|| program.to_string())?;
        for series in &reference.0 {
            sharp += usize::from(series.roundings <= 5e-5 * magnitude(&series.exact));
            total += 1;
        }
    }
    ensure!(
        4 * sharp >= 3 * total,
        "only {sharp} of {total} bounds are sharp"
    );
    Ok(())
}
