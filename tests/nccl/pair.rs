//! Runs a test as two ranks, each a copy of this program that runs only that test.

use std::ffi::OsString;
use std::os::unix::process::parent_id;
use std::sync::Arc;
use std::time::Duration;
use std::{env, fs, process, thread};

use anyhow::{Context, Result, anyhow, ensure};
use cudarc::driver::CudaStream;
use cudarc::nccl::Comm;

pub use crate::ranks::Rank;
use crate::ranks::{Options, run};

pub const TIME_LIMIT: Duration = Duration::from_secs(40);

/// The running test's name, which the harness gives to its thread.
fn test_name() -> Result<String> {
    let name = thread::current().name().map(str::to_owned);
    name.context("this is not a test's thread")
}

/// The arguments with which this program runs only the running test.
pub fn own_arguments() -> Result<Vec<OsString>> {
    let arguments = ["--ignored", "--exact", &test_name()?, "--nocapture"];
    Ok(arguments.map(OsString::from).into())
}

/// Fails unless `work` succeeds on both ranks.
pub fn on_two_ranks(work: impl FnOnce(&Rank) -> Result<()>) -> Result<()> {
    on_two_ranks_within(TIME_LIMIT, work)
}

pub fn on_two_ranks_within(
    time_limit: Duration,
    work: impl FnOnce(&Rank) -> Result<()>,
) -> Result<()> {
    let options = Options {
        ranks: Some(2),
        time_limit,
        child_arguments: own_arguments()?,
    };
    // A copy that finds no such test also ends with success, so each rank leaves a receipt.
    let name = test_name()?;
    let receipt = |launcher: u32, rank: usize| {
        env::temp_dir().join(format!("cuda-graph-{launcher}-{name}-{rank}"))
    };
    let outcome = run(&options, |rank| {
        work(rank).map_err(|error| format!("{error:#}"))?;
        Ok(fs::write(receipt(parent_id(), rank.index), "")?)
    });
    let outcome = outcome.map_err(|error| anyhow!(error));
    if env::var_os("RANK").is_some() {
        return outcome;
    }
    let ran = [0, 1].map(|rank| fs::remove_file(receipt(process::id(), rank)).is_ok());
    outcome?;
    ensure!(ran == [true; 2], "not every rank ran {name}: {ran:?}");
    Ok(())
}

pub fn connect(rank: &Rank, stream: &Arc<CudaStream>) -> Result<Comm> {
    rank.connect(stream.clone()).map_err(|error| anyhow!(error))
}

/// Comes before a communicator's end, which could cut off what the other rank has yet to receive.
pub fn barrier(rank: &Rank) -> Result<()> {
    rank.barrier().map_err(|error| anyhow!(error))
}
