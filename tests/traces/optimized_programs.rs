//! The programs of [`cuda_graph_tests::varied`] are lifted to what candle computes on the CPU, and
//! their kernels compile.
//!
//! `RANDOM_SEEDS=FIRST..END` plays those seeds instead of a test's own.

use anyhow::{Context, Result, ensure};
use candle_core::Device;
use cuda_graph_tests::seeds::chosen_seeds;
use cuda_graph_tests::varied::{Machine, Program, Reference, Weights, observe};

use crate::double::{isolated, settle};
use crate::evaluator::{Evaluator, STAGES, ensure_optimized, warm_stepper};

#[test]
fn first_half() -> Result<()> {
    isolated(|| check_all(0..23))
}

#[test]
fn second_half() -> Result<()> {
    // The last has a `where_cond` of scalars, which is rare.
    isolated(|| check_all((23..45).chain([298])))
}

fn check_all(seeds: impl Iterator<Item = u64>) -> Result<()> {
    let (mut evaluator, device) = (Evaluator::new(), Device::new_cuda(0)?);
    let (weights, wide) = (Weights::new(&device)?, Weights::wide()?);
    let (mut failures, mut reuses) = (Vec::new(), 0);
    for seed in chosen_seeds()?.map_or_else(|| Vec::from_iter(seeds), Vec::from_iter) {
        let program = Program::generate(seed, &wide);
        let reference = Reference::new(&program, &wide)?;
        match check(&program, &weights, &reference, &device, &mut evaluator) {
            Ok(plans) => reuses += usize::from(plans < program.lengths()),
            Err(error) => failures.push(format!("{program}\n{error:#}")),
        }
        settle();
        evaluator.skip()?;
    }
    ensure!(failures.is_empty(), "{}", failures.join("\n\n"));
    ensure!(reuses > 0, "no plan has served two lengths");
    Ok(())
}

/// Returns how many plans it has taken.
fn check(
    program: &Program,
    weights: &Weights,
    reference: &Reference,
    device: &Device,
    evaluator: &mut Evaluator,
) -> Result<usize> {
    let (machine, mut stepper) = (Machine::new(program, weights)?, warm_stepper(device)?);
    let step = |input: &_| {
        let outputs = stepper.run(|| machine.step(input))?;
        ensure_optimized(&stepper.optimization())?;
        Ok(outputs)
    };
    let stages = observe(&machine, step, |tensor| evaluator.read(tensor));
    let stages = stages.with_context(|| format!("[{}]", stepper.optimization()))?;
    for (stage, seen) in STAGES.iter().zip(stages) {
        for (series, elements) in reference.0.iter().zip(seen) {
            let (error, allowed) = (series.error(&elements), series.roundings);
            (error <= allowed).then_some(()).with_context(|| {
                format!(
                    "{stage}, {} has an error of {error:.2e}, above {allowed:.2e}",
                    series.name
                )
            })?;
        }
    }
    Ok(stepper.optimization().plans as usize)
}
