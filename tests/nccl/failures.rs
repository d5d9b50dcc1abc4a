//! NCCL waits for ever for a rank that has gone. The other rank must end, and say why.

use std::process::{self, Command};
use std::time::Duration;
use std::{env, thread};

use anyhow::{Result, bail, ensure};
use cuda_graph::Communicator;
use cuda_graph_tests::gpu::Gpu;

use crate::pair::{Rank, TIME_LIMIT, barrier, connect, on_two_ranks_within, own_arguments};
use crate::support::Sum;

/// Marks the copy of this program that launches the ranks, and whose output the test reads.
const LAUNCHER: &str = "NCCL_TEST_LAUNCHER";

/// Fails unless the launcher gets an error, and rank 0 ends by itself because of `cause`.
fn rank_0_stops(
    cause: &str,
    time_limit: Duration,
    work: impl FnOnce(&Rank) -> Result<()>,
) -> Result<()> {
    if env::var_os(LAUNCHER).is_some() {
        return on_two_ranks_within(time_limit, work);
    }
    let mut launcher = Command::new(env::current_exe()?);
    let output = launcher
        .args(own_arguments()?)
        .env(LAUNCHER, "1")
        .output()?;
    let text = [output.stdout, output.stderr].concat();
    let text = String::from_utf8_lossy(&text);
    // Quoted, so that these expected failures are not taken for this program's own.
    println!("{text:?}");
    ensure!(!output.status.success(), "the launcher got no error");
    for expected in [
        "rank 0 is about to wait",
        &format!("rank 0 stops: {cause}"),
        "rank 0 ended with exit status: 1",
    ] {
        ensure!(text.contains(expected), "the output lacks {expected:?}");
    }
    ensure!(!text.contains("had to be killed"), "a rank was frozen");
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn a_rank_that_exits_early_ends_the_other() -> Result<()> {
    rank_0_stops("rank 1 died", TIME_LIMIT, |rank| {
        let gpu = Gpu::new()?;
        let comm = Communicator::new(connect(rank, &gpu.stream)?);
        let sum = Sum::new(&gpu, rank.index)?;
        let mut executable = sum.graph(&comm)?.instantiate()?;
        sum.load(1)?;
        executable.launch()?;
        sum.check(1)?;
        if rank.index == 0 {
            executable.launch()?;
            println!("rank 0 is about to wait");
        }
        barrier(rank)?;
        if rank.index == 1 {
            process::exit(0);
        }
        executable.synchronize()?;
        bail!("the collective ended without rank 1")
    })
}

#[test]
#[ignore = "needs a GPU"]
fn a_rank_that_never_connects_ends_the_other() -> Result<()> {
    let time_limit = Duration::from_secs(8);
    rank_0_stops("rank 0 made no progress", time_limit, |rank| {
        if rank.index == 1 {
            // It stays healthy, so that only rank 0's own limit can end the wait.
            for _ in 0..30 {
                thread::sleep(time_limit / 8);
                rank.progress();
            }
            bail!("rank 0 is still waiting");
        }
        let stream = cuda_graph::context(rank.device)?.new_stream()?;
        println!("rank 0 is about to wait");
        connect(rank, &stream)?;
        bail!("it connected without rank 1")
    })
}
