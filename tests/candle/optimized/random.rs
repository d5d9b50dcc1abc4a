//! Seeded random programs keep the contract.
//!
//! The reference is the same program in f64, on the CPU. Some programs amplify an error greatly, so
//! "a few roundings" are measured too: they are made in f64 at every instruction, and followed to the
//! result. `RANDOM_SEEDS=FIRST..END` plays those seeds instead of a test's own.

use std::collections::BTreeMap;
use std::ops::Range;

use anyhow::{Context, Result, ensure};
use candle_core::{DType, Device};
use cuda_graph_candle::Optimization;
use cuda_graph_tests::seeds::chosen_seeds;

use super::contract::{Errors, distance, was_optimized, worst_element};
use crate::random::check::{MOST_FAILURES, bisect, must_equal};
use crate::random::generate::{Profile, generate};
use crate::random::play::{Observation, Player, Runner};
use crate::random::precision::{Precision, rounding};
use crate::random::program::{Op, Program};
use crate::random::ran_as_graphs;

/// Short, since the time goes into compiling their kernels.
const PURE: Profile = Profile {
    instructions: 3..11,
    is_pure: true,
    needs_the_host: false,
    temporary_rows: 4,
};
const CHANGING: Profile = Profile {
    is_pure: false,
    ..PURE
};
const READING: Profile = Profile {
    needs_the_host: true,
    ..CHANGING
};
/// Long enough to run in several pieces.
const LONG: Profile = Profile {
    instructions: 40..60,
    ..PURE
};

const BOTH: &[Runner] = &[Runner::Graphed, Runner::Stepper];
const STEPPER: &[Runner] = &[Runner::Stepper];

/// The programs of one seed in this many are run twice, and must repeat bit for bit.
const REPEAT_STRIDE: u64 = 4;

macro_rules! shards {
    ($($test:ident: $profile:ident, $runners:ident, $seeds:expr;)*) => {$(
        #[test]
        #[ignore = "needs a GPU"]
        fn $test() -> Result<()> {
            on_the_gpu(&$profile, $runners, $seeds)
        }
    )*};
}

shards! {
    pure_00: PURE, BOTH, 0..25;
    pure_01: PURE, BOTH, 25..50;
    pure_02: PURE, BOTH, 50..75;
    pure_03: PURE, BOTH, 75..100;
    pure_04: PURE, BOTH, 100..125;
    pure_05: PURE, BOTH, 125..150;
    pure_06: PURE, BOTH, 150..175;
    pure_07: PURE, BOTH, 175..200;
    pure_08: PURE, BOTH, 200..225;
    pure_09: PURE, BOTH, 225..250;
    pure_10: PURE, BOTH, 250..275;
    pure_11: PURE, BOTH, 275..300;
    pure_12: PURE, BOTH, 300..325;
    pure_13: PURE, BOTH, 325..350;
    pure_14: PURE, BOTH, 350..375;
    pure_15: PURE, BOTH, 375..400;
    pure_16: PURE, BOTH, 400..425;
    pure_17: PURE, BOTH, 425..450;
    pure_18: PURE, BOTH, 450..475;
    pure_19: PURE, BOTH, 475..500;
    changing_0: CHANGING, STEPPER, 1000..1012;
    changing_1: CHANGING, STEPPER, 1012..1024;
    changing_2: CHANGING, STEPPER, 1024..1036;
    changing_3: CHANGING, STEPPER, 1036..1048;
    reading: READING, STEPPER, 2000..2012;
    long_lengthy: LONG, BOTH, 3000..3003;
}

fn on_the_gpu(profile: &Profile, runners: &[Runner], seeds: Range<u64>) -> Result<()> {
    let judge = Judge::new(Device::new_cuda(0)?)?;
    let (mut failures, mut ops, mut kernels, mut compiled) = (Vec::new(), 0, 0, 0);
    for seed in chosen_seeds()?.unwrap_or(seeds) {
        let program = continuous(generate(seed, profile));
        for &runner in runners {
            // Now, in case this one takes the process down.
            println!("{runner:?}, seed {seed}");
            match judge.check(&program, runner) {
                Ok(optimization) => {
                    ops += optimization.ops;
                    kernels += optimization.kernels;
                    compiled += optimization.compiled;
                }
                Err(error) => {
                    println!("{error:#}\n{}", text(&program));
                    println!(
                        "{}",
                        bisect(&program, |prefix| judge.compare(prefix, runner).err())
                    );
                    failures.push(format!("{runner:?}, seed {seed}: {error:#}"));
                    break;
                }
            }
        }
        if failures.len() == MOST_FAILURES {
            break;
        }
    }
    println!("{ops} ops became {kernels} kernels, and {compiled} were compiled");
    ensure!(failures.is_empty(), "{}", failures.join("\n"));
    ensure!((1..ops).contains(&kernels), "nothing was fused");
    Ok(())
}

/// Replaces what has no reference: a choice that a rounding error can flip, and the GPU's random numbers.
fn continuous(mut program: Program) -> Program {
    for (seed, instruction) in (0..).zip(&mut program.instructions) {
        instruction.op = match instruction.op {
            Op::Select => Op::Larger,
            Op::Draw { shape, .. } => Op::Upload { shape, seed },
            other => other,
        };
    }
    program
}

fn text(program: &Program) -> String {
    let Program {
        shape,
        grows,
        reading,
        inputs,
        ..
    } = program;
    let lines = program.instructions.iter().enumerate();
    let lines = lines.map(|(index, instruction)| format!("\n  {index}: {instruction:?}"));
    format!(
        "{shape:?}, grows: {grows}, {reading:?}, {inputs:?}{}",
        String::from_iter(lines)
    )
}

struct Judge {
    plain: Player,
    exact: Player,
    perturbed: [Player; 3],
}

impl Judge {
    fn new(device: Device) -> Result<Self> {
        let on_the_cpu = |precision| Player::with_precision(Device::Cpu, precision);
        let perturbed = |seed| on_the_cpu(Precision::Perturbed(seed));
        Ok(Self {
            plain: Player::new(device)?,
            exact: on_the_cpu(Precision::Exact)?,
            perturbed: [perturbed(1)?, perturbed(2)?, perturbed(3)?],
        })
    }

    fn check(&self, program: &Program, runner: Runner) -> Result<Optimization> {
        let (seen, report, optimization) = self.plain.optimized(program, runner)?;
        let check = || -> Result<()> {
            was_optimized(&optimization)?;
            self.must_be_close(&seen, program, runner)?;
            ran_as_graphs(runner, program, &report)?;
            if program.seed.is_multiple_of(REPEAT_STRIDE) {
                let again = self.plain.optimized(program, runner)?.0;
                must_equal(&again, &seen)
                    .context("a second run differs from the first (\"eager\")")?;
            }
            Ok(())
        };
        check().with_context(|| format!("[{report}]\n[{optimization}]\n"))?;
        Ok(optimization)
    }

    /// Leaves out the checks that a part of a program can fail by being too short.
    fn compare(&self, program: &Program, runner: Runner) -> Result<()> {
        let (seen, _, optimization) = self.plain.optimized(program, runner)?;
        ensure!(optimization.failure.is_none(), "{optimization}");
        self.must_be_close(&seen, program, runner)
            .with_context(|| format!("[{optimization}]\n"))
    }

    fn must_be_close(&self, seen: &[Observation], program: &Program, runner: Runner) -> Result<()> {
        let eager = self.plain.eagerly(program, runner).context("eager")?;
        let forms = |seen: &[Observation]| {
            Vec::from_iter(seen.iter().map(|x| (x.what.clone(), x.shape.clone())))
        };
        ensure!(
            forms(seen) == forms(&eager),
            "it gives {:?}, eager {:?}",
            forms(seen),
            forms(&eager)
        );

        let reference = self.reference(program, runner)?;
        for (name, errors) in reference.errors(seen, &eager) {
            errors
                .check()
                .with_context(|| reference.explain(&name, &errors, seen, &eager))?;
        }
        Ok(())
    }

    fn reference(&self, program: &Program, runner: Runner) -> Result<Reference> {
        let play = |player: &Player| player.eagerly(program, runner).context("the reference");
        Ok(Reference {
            exact: play(&self.exact)?,
            perturbed: self.perturbed.iter().map(play).collect::<Result<_>>()?,
        })
    }
}

struct Reference {
    exact: Vec<Observation>,
    perturbed: Vec<Vec<Observation>>,
}

impl Reference {
    /// The errors of each series.
    fn errors(&self, optimized: &[Observation], eager: &[Observation]) -> Vec<(String, Errors)> {
        let [optimized, eager, exact] = [optimized, eager, &self.exact].map(series);
        let perturbed = Vec::from_iter(self.perturbed.iter().map(|seen| series(seen)));
        let measure = |(&name, exact): (&&str, &Vec<f64>)| {
            let mut errors =
                Errors::new(&optimized[name], &eager[name], exact, rounding(DType::F32));
            let amplified = perturbed
                .iter()
                .map(|series| distance(&series[name], exact));
            errors.roundings += amplified.fold(0.0, f64::max);
            (name.to_owned(), errors)
        };
        exact.iter().map(measure).collect()
    }

    /// Describes the first tensor of a series that is further off than the series may be.
    fn explain(
        &self,
        name: &str,
        errors: &Errors,
        optimized: &[Observation],
        eager: &[Observation],
    ) -> String {
        for (index, tensor) in self.exact.iter().enumerate() {
            let [optimized, eager, exact] = [&optimized[index], &eager[index], tensor].map(values);
            let error = distance(&optimized, &exact);
            if series_name(tensor) == name && (error.is_nan() || error > errors.allowed()) {
                let worst = worst_element(&optimized, &eager, &exact);
                return format!(
                    "{} of shape {:?}: {worst}; over all steps",
                    tensor.what, tensor.shape
                );
            }
        }
        name.to_owned()
    }
}

/// The values of each register, source or state over all steps. One tensor may have a single element,
/// whose error says little.
fn series(seen: &[Observation]) -> BTreeMap<&str, Vec<f64>> {
    let mut series = BTreeMap::<_, Vec<_>>::new();
    for tensor in seen {
        series
            .entry(series_name(tensor))
            .or_default()
            .extend(values(tensor));
    }
    series
}

fn series_name(tensor: &Observation) -> &str {
    match tensor.what.split_once(", ") {
        Some((step, name)) if step.starts_with("step") => name,
        _ => &tensor.what,
    }
}

fn values(tensor: &Observation) -> Vec<f64> {
    Vec::from_iter(
        tensor
            .bits
            .iter()
            .map(|&bits| f64::from(f32::from_bits(bits))),
    )
}

/// Otherwise the GPU tests would fail a right optimiser, or pass one that lowers the precision.
#[test]
fn a_few_roundings_cover_plain_f32_and_mostly_not_f16() -> Result<()> {
    let judge = Judge::new(Device::Cpu)?;
    let (mut sharp, mut total) = (0, 0);
    for (profile, runner) in [(PURE, Runner::Graphed), (READING, Runner::Stepper)] {
        for seed in 0..8 {
            let program = continuous(generate(seed, &profile));
            let reference = judge.reference(&program, runner)?;
            let plain = judge.plain.eagerly(&program, runner)?;
            for (name, errors) in reference.errors(&plain, &reference.exact) {
                errors
                    .check()
                    .with_context(|| format!("seed {seed}, {name}: {}", text(&program)))?;
                sharp += usize::from(errors.allowed() < rounding(DType::F16) / 10.0);
                total += 1;
            }
        }
    }
    ensure!(
        4 * sharp >= 3 * total,
        "only {sharp} of {total} bounds are sharp"
    );
    Ok(())
}
