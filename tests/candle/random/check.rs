//! Compares a runner with eager candle, and narrows a difference down to one instruction.

use std::ops::Range;

use anyhow::{Context, Result, bail, ensure};
use cuda_graph_candle::Report;
use cuda_graph_tests::seeds::chosen_seeds;

use super::generate::{Profile, generate};
use super::play::{Observation, Player, Runner};
use super::program::Program;

/// More than one shows a pattern, and a few do not take long to narrow down.
pub const MOST_FAILURES: usize = 3;

/// Checks the program of each seed, and hands its report to `judge`.
///
/// `RANDOM_SEEDS=FIRST..END` plays those seeds instead.
pub fn each_seed(
    player: &Player,
    runner: Runner,
    profile: &Profile,
    seeds: Range<u64>,
    mut judge: impl FnMut(&Program, &Report) -> Result<()>,
) -> Result<()> {
    let mut failures = Vec::new();
    for seed in chosen_seeds()?.unwrap_or(seeds) {
        // Now, in case this one takes the process down.
        println!("{runner:?}, seed {seed}");
        let program = generate(seed, profile);
        let verdict = match compare(player, runner, &program) {
            Ok(report) => judge(&program, &report).with_context(|| format!("[{report}]")),
            Err(error) => {
                println!("{error:#}\n{}", diagnose(player, runner, &program));
                Err(error)
            }
        };
        if let Err(error) = verdict {
            let (shape, grows, reading) = (program.shape, program.grows, program.reading);
            failures.push(format!(
                "{runner:?}, seed {seed}: {error:#}\n  {shape:?}, grows: {grows}, {reading:?}, {:?}",
                program.inputs
            ));
        }
        if failures.len() == MOST_FAILURES {
            break;
        }
    }
    ensure!(failures.is_empty(), "{}", failures.join("\n"));
    Ok(())
}

/// The runner goes first, so that eager calls have loaded nothing for it.
fn compare(player: &Player, runner: Runner, program: &Program) -> Result<Report> {
    let (actual, report) = player.through(program, runner)?;
    let expected = player.eagerly(program, runner).context("eager")?;
    must_equal(&actual, &expected).with_context(|| format!("[{report}]"))?;
    Ok(report)
}

pub fn must_equal(actual: &[Observation], expected: &[Observation]) -> Result<()> {
    for (actual, expected) in actual.iter().zip(expected) {
        let (what, shape) = (&expected.what, &expected.shape);
        let is_finite = |&bits: &u32| f32::from_bits(bits).is_finite();
        ensure!(
            expected.bits.iter().all(is_finite),
            "{what}: eager's is not finite"
        );
        ensure!(
            (&actual.what, &actual.shape) == (what, shape),
            "{} has shape {:?}, where eager has {what} of shape {shape:?}",
            actual.what,
            actual.shape
        );
        let mut wrong = (0..expected.bits.len()).filter(|&i| actual.bits[i] != expected.bits[i]);
        if let Some(first) = wrong.next() {
            bail!(
                "{what}: {} values of {shape:?} differ; at {first} it is {:e}, eager {:e}",
                wrong.count() + 1,
                f32::from_bits(actual.bits[first]),
                f32::from_bits(expected.bits[first]),
            );
        }
    }
    let (count, expected) = (actual.len(), expected.len());
    ensure!(count == expected, "{count} tensors, eager {expected}");
    Ok(())
}

fn diagnose(player: &Player, runner: Runner, program: &Program) -> String {
    let eager = || player.eagerly(program, runner);
    if let Err(error) = eager().and_then(|first| must_equal(&first, &eager()?)) {
        return format!("eager candle fails or differs from itself: {error:#}");
    }
    bisect(program, |prefix| compare(player, runner, prefix).err())
}

/// Finds the instruction at which a failing program starts to fail.
pub fn bisect(program: &Program, failure_of: impl Fn(&Program) -> Option<anyhow::Error>) -> String {
    let failure_of_first = |count: usize| {
        let mut prefix = program.clone();
        prefix.instructions.truncate(count);
        failure_of(&prefix)
    };
    let (mut low, mut high) = (0, program.instructions.len());
    let Some(mut failure) = failure_of_first(high) else {
        return "it passed when it was played again".into();
    };
    while low < high {
        let middle = low.midpoint(high);
        match failure_of_first(middle) {
            Some(error) => (high, failure) = (middle, error),
            None => low = middle + 1,
        }
    }
    let last = (program.instructions[..high].iter().enumerate()).skip(high.saturating_sub(12));
    let last = last.map(|(index, instruction)| format!("\n  {index}: {instruction:?}"));
    format!(
        "its first {high} instructions are enough to fail: {failure:#}\nthey end in:{}",
        String::from_iter(last)
    )
}
