//! Solves a Poisson problem by conjugate gradients, with the grid's rows split between GPUs.
//!
//! A pass is one graph: its kernels, a halo exchange and two all-reduces. NCCL cannot be in the body
//! of a loop on the device, so the host replays the pass until it converges. Each rank then checks
//! its rows against the same solve on one rank.
//!
//! On one machine this starts a rank for each GPU, and at least two, or as many as you ask for.
//! Ranks that share a GPU talk over loopback, which is correct but slow.
//!
//! ```sh
//! cargo run --release -p cuda-graph --features nccl --example split_domain
//! cargo run --release -p cuda-graph --features nccl --example split_domain -- --ranks 3
//! ```
//!
//! On several machines, start each rank yourself, all within a minute. `LOCAL_RANK` is its GPU, and
//! `MASTER_ADDR` an address of rank 0's machine that the others can reach.
//!
//! ```sh
//! export WORLD_SIZE=2 MASTER_ADDR=<address> MASTER_PORT=29500   # on both
//! RANK=0 LOCAL_RANK=0 target/release/examples/split_domain      # on the first
//! RANK=1 LOCAL_RANK=0 target/release/examples/split_domain      # on the second
//! ```
#![allow(unsafe_code)]

#[path = "../common/mod.rs"]
mod common;
#[path = "../common/ranks.rs"]
mod ranks;
mod strip;

use std::process::ExitCode;
use std::sync::Arc;

use cuda_graph::cudarc::driver::CudaStream;
use cuda_graph::{BoxError, Communicator, Graph};

use crate::ranks::{Options, Rank};
use crate::strip::{SIDE, Strip};

const TOLERANCE: f64 = 1e-6;
const MAX_PASSES: u32 = 200;

fn main() -> ExitCode {
    common::exit_code(run())
}

fn run() -> Result<(), BoxError> {
    let options = Options::from_arguments()?;
    options.ranks.map_or(Ok(()), check_count)?;
    ranks::run(&options, work)
}

fn check_count(count: usize) -> Result<(), String> {
    match count <= SIDE {
        true => Ok(()),
        false => Err(format!("{SIDE} rows cannot be split between {count} ranks")),
    }
}

fn work(rank: &Rank) -> Result<(), BoxError> {
    check_count(rank.count)?;
    let context = cuda_graph::context(rank.device)?;
    let stream = context.new_stream()?;
    let module = common::compile(&context, include_str!("kernels.cu"))?;
    let b: Vec<_> = (0..SIDE * SIDE).map(|i| (i % 5) as f64).collect();

    let whole = Strip::new(&stream, &module, None, &b)?;
    let expected_passes = solve(rank, &stream, &whole)?;
    let expected = whole.solution()?;
    let residual = residual_on_cpu(&expected, &b);
    if residual.is_nan() || residual > 10.0 * TOLERANCE {
        return Err(format!("the CPU finds a residual of {residual:.1e} on one rank").into());
    }

    let communicator = Communicator::new(rank.connect(stream.clone())?);
    let strip = Strip::new(&stream, &module, Some(communicator), &b)?;
    let passes = solve(rank, &stream, &strip)?;
    let (rows, found) = (strip.rows(), strip.solution()?);
    let expected = &expected[rows.start * SIDE..rows.end * SIDE];
    if passes != expected_passes || found != expected {
        let differences = found.iter().zip(expected).map(|(a, b)| (a - b).abs());
        let worst = differences.fold(0.0, f64::max);
        return Err(format!(
            "rows {rows:?} differ from one rank's by up to {worst:.1e}, after {passes} passes \
             against {expected_passes}"
        )
        .into());
    }
    println!(
        "rank {} of {}, on GPU {}: rows {rows:?} are bit-equal to one rank's, after {passes} \
         passes to a residual of {residual:.1e}",
        rank.index, rank.count, rank.device
    );
    rank.barrier()
}

/// Runs passes until the residual is small, and returns how many.
fn solve(rank: &Rank, stream: &Arc<CudaStream>, strip: &Strip) -> Result<u32, BoxError> {
    // The first pass is eager, because NCCL makes its connections when they are first used.
    strip.pass(stream)?;
    stream.synchronize()?;

    let mut g = Graph::builder(stream);
    // SAFETY: a pass uses this stream only, and opens its buffers and its communicator. All else
    // that it needs is the module, which the graph keeps.
    unsafe { g.label("one pass").capture(|stream| strip.pass(stream)) }?;
    g.keep(strip.module());
    let mut executable = g.finish()?.instantiate()?;

    for passes in 2..=MAX_PASSES {
        executable.launch()?;
        // Every rank reads the same number, so none is left alone in a collective.
        if strip.residual()? <= TOLERANCE {
            return Ok(passes);
        }
        rank.progress();
    }
    let residual = strip.residual()?;
    Err(format!("the residual is still {residual:.1e} after {MAX_PASSES} passes").into())
}

/// The norm of `b - A x`.
fn residual_on_cpu(x: &[f64], b: &[f64]) -> f64 {
    let squared = |i: usize| {
        let (row, column) = (i / SIDE, i % SIDE);
        let neighbours = [
            (row > 0).then(|| x[i - SIDE]),
            (row + 1 < SIDE).then(|| x[i + SIDE]),
            (column > 0).then(|| x[i - 1]),
            (column + 1 < SIDE).then(|| x[i + 1]),
        ];
        (b[i] - 4.0 * x[i] + neighbours.iter().flatten().sum::<f64>()).powi(2)
    };
    (0..b.len()).map(squared).sum::<f64>().sqrt()
}
