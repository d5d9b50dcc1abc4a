//! Seeded random candle programs give eager's bits through both runners.

pub mod check;
pub mod generate;
mod interpret;
pub mod play;
pub mod precision;
pub mod program;

use std::collections::HashSet;
use std::fmt::Debug;
use std::ops::Range;

use anyhow::{Result, ensure};
use candle_core::Device;
use cuda_graph_candle::{Fallback, Report};

use self::check::{each_seed, must_equal};
use self::generate::{Profile, generate};
use self::play::{Player, Runner};
use self::program::{Input, Program, STEPS, Source, View};

const SEEDS: Range<u64> = 0..24;

const PURE: Profile = Profile {
    instructions: 10..50,
    is_pure: true,
    needs_the_host: false,
    temporary_rows: 64,
};
const CHANGING: Profile = Profile {
    is_pure: false,
    ..PURE
};
/// An instruction has about three kernels, so these have far more than 300.
const LONG: Range<usize> = 250..400;

fn on_the_gpu(runner: Runner, profile: &Profile, seeds: Range<u64>) -> Result<()> {
    let player = Player::new(Device::new_cuda(0)?)?;
    each_seed(&player, runner, profile, seeds, |program, report| {
        ran_as_graphs(runner, program, report)
    })
}

pub fn ran_as_graphs(runner: Runner, program: &Program, report: &Report) -> Result<()> {
    if runner == Runner::Graphed && program.needs_the_host() {
        ensure!(
            report.replays == 0,
            "a step that needs the host was replayed"
        );
        ensure!(!report.fallbacks.is_empty(), "no reason is given");
        return Ok(());
    }
    ensure!(report.fallbacks.is_empty(), "it fell back");
    match runner {
        Runner::Stepper => ensure!(report.captures >= STEPS as u64 - 1, "too few graphs ran"),
        // A view that moves within the step's own state is traced at every call.
        Runner::Graphed if program.inputs.iter().any(slides_over_state) => {}
        // Before the inputs switch, each of up to two layouts has five calls.
        Runner::Graphed => ensure!(report.replays >= 2, "too few calls were replays"),
    }
    Ok(())
}

fn slides_over_state(input: &Input) -> bool {
    matches!(
        (input.view, input.sources[0]),
        (View::Sliding, Source::State(_))
    )
}

fn with_reads(profile: Profile) -> Profile {
    Profile {
        needs_the_host: true,
        ..profile
    }
}

fn long(profile: Profile) -> Profile {
    Profile {
        instructions: LONG,
        ..profile
    }
}

#[test]
#[ignore = "needs a GPU"]
fn pure_programs_replay_under_graphed() -> Result<()> {
    on_the_gpu(Runner::Graphed, &PURE, SEEDS)
}

#[test]
#[ignore = "needs a GPU"]
fn programs_that_read_are_right_under_graphed() -> Result<()> {
    on_the_gpu(Runner::Graphed, &with_reads(PURE), 100..109)
}

#[test]
#[ignore = "needs a GPU"]
fn long_programs_replay_under_graphed_lengthy() -> Result<()> {
    on_the_gpu(Runner::Graphed, &long(PURE), 200..203)
}

#[test]
#[ignore = "needs a GPU"]
fn changing_programs_run_as_graphs_under_stepper() -> Result<()> {
    on_the_gpu(Runner::Stepper, &CHANGING, SEEDS)
}

#[test]
#[ignore = "needs a GPU"]
fn programs_that_read_run_as_graphs_under_stepper() -> Result<()> {
    on_the_gpu(Runner::Stepper, &with_reads(CHANGING), 100..115)
}

#[test]
#[ignore = "needs a GPU"]
fn long_programs_run_as_graphs_under_stepper_lengthy() -> Result<()> {
    on_the_gpu(Runner::Stepper, &long(CHANGING), 200..203)?;
    on_the_gpu(Runner::Stepper, &with_reads(long(CHANGING)), 203..204)
}

/// There is room for one of a program's large temporaries, which is all that eager candle needs.
#[cfg(feature = "cuda")]
#[test]
#[ignore = "needs a GPU"]
fn exclusive_programs_that_fit_eagerly_run_on_a_nearly_full_card() -> Result<()> {
    use crate::support::{MIB, free_bytes, leave_free};

    let player = Player::new(Device::new_cuda(0)?)?;
    // Kernels take device memory when they are first used, and so does a device's first runner.
    let _runner = cuda_graph_candle::Stepper::new(&player.device)?;
    for seed in [0].into_iter().chain(300..306) {
        player.through(&generate(seed, &long(CHANGING)), Runner::Stepper)?;
    }
    let _ballast = leave_free(448 * MIB, &player.device)?;
    let verdicts =
        [(Runner::Graphed, PURE), (Runner::Stepper, CHANGING)].map(|(runner, profile)| {
            let profile = Profile {
                temporary_rows: 256 * MIB / 4096,
                ..profile
            };
            let mut launches = 0;
            each_seed(&player, runner, &profile, 300..306, |_, report| {
                println!(
                    "{report}\n{} MiB are free",
                    free_bytes(&player.device)? / MIB
                );
                launches += report.captures + report.replays;
                Ok(())
            })?;
            ensure!(launches > 0, "{runner:?} never ran a graph");
            Ok(())
        });
    verdicts.into_iter().collect()
}

#[test]
fn a_few_programs_run_on_the_cpu() -> Result<()> {
    let player = Player::new(Device::Cpu)?;
    for (runner, profile) in [
        (Runner::Graphed, PURE),
        (Runner::Stepper, with_reads(CHANGING)),
    ] {
        each_seed(&player, runner, &profile, 0..3, |_, report| {
            ensure!(report.fallbacks == [(Fallback::NotCuda, STEPS as u64)]);
            Ok(())
        })?;
    }
    Ok(())
}

/// Otherwise a runner could skip work and still pass.
#[test]
fn leaving_an_instruction_out_nearly_always_changes_the_result() -> Result<()> {
    let player = Player::new(Device::Cpu)?;
    let profile = Profile {
        instructions: 8..9,
        temporary_rows: 2,
        ..CHANGING
    };
    let (mut noticed, mut total) = (0, 0);
    for seed in 0..4 {
        let program = generate(seed, &profile);
        let expected = player.eagerly(&program, Runner::Stepper)?;
        for index in 0..program.instructions.len() {
            let mut shorter = program.clone();
            shorter.instructions.remove(index);
            let actual = player.eagerly(&shorter, Runner::Stepper)?;
            noticed += usize::from(must_equal(&actual, &expected).is_err());
            total += 1;
        }
    }
    ensure!(4 * noticed >= 3 * total, "only {noticed} of {total} did");
    Ok(())
}

#[test]
fn the_seeds_of_the_gpu_tests_reach_every_op_source_and_view() {
    // The name of a variant with its flags, and without its numbers.
    fn kind(value: impl Debug) -> String {
        format!("{value:?}").replace(|c: char| !c.is_alphabetic(), "")
    }
    let kinds = |profile: &Profile, seeds: Range<u64>| {
        let mut kinds = HashSet::new();
        for program in seeds.map(|seed| generate(seed, profile)) {
            kinds.extend(program.instructions.iter().map(|each| kind(each.op)));
            for input in program.inputs {
                kinds.extend(input.sources.map(kind));
                kinds.insert(format!("{} view", kind(input.view)));
            }
        }
        kinds
    };
    for profile in [PURE, CHANGING] {
        let (all, reached) = (kinds(&profile, 0..1000), kinds(&profile, SEEDS));
        let missed = Vec::from_iter(all.difference(&reached));
        assert!(missed.is_empty(), "{profile:?} misses {missed:?}");
    }
}
