//! Generates tokens from a small Llama whose heads and MLP are split between GPUs.
//!
//! The model is ordinary candle code, with a cache that grows and NCCL's all-reduce as a custom op.
//! It runs through a `Stepper`, plain and then optimised, and each rank checks its logits against
//! the whole model on one rank. The weights are made up, so the tokens mean nothing.
//!
//! On one machine this starts a rank for each GPU, and at least two, or as many as you ask for:
//! 1, 2, 4 or 8. Ranks that share a GPU talk over loopback, which is correct but slow.
//!
//! ```sh
//! cargo run --release -p cuda-graph-candle --features nccl --example tensor_parallel
//! cargo run --release -p cuda-graph-candle --features nccl --example tensor_parallel -- --ranks 4
//! ```
//!
//! On several machines, start each rank yourself, all within a minute. `LOCAL_RANK` is its GPU, and
//! `MASTER_ADDR` an address of rank 0's machine that the others can reach.
//!
//! ```sh
//! export WORLD_SIZE=2 MASTER_ADDR=<address> MASTER_PORT=29500   # on both
//! RANK=0 LOCAL_RANK=0 target/release/examples/tensor_parallel   # on the first
//! RANK=1 LOCAL_RANK=0 target/release/examples/tensor_parallel   # on the second
//! ```

mod all_reduce;
mod model;
#[path = "../common/ranks.rs"]
mod ranks;

use std::process::ExitCode;

use candle_core::{Device, Tensor};
use cuda_graph::{BoxError, Communicator};
use cuda_graph_candle::Stepper;

use crate::all_reduce::AllReduce;
use crate::model::{Cache, Llama};
use crate::ranks::{Options, Rank};

cuda_graph_candle::install_hooks!();

const PROMPT: [u32; 4] = [7, 200, 31, 96];
const NEW_TOKENS: usize = 16;
/// Logits are about 1. Splitting a sum, or fusing kernels, changes only their rounding.
const TOLERANCE: f32 = 1e-3;

fn main() -> ExitCode {
    match run() {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        }
    }
}

fn run() -> Result<(), BoxError> {
    let options = Options::from_arguments()?;
    options.ranks.map_or(Ok(()), model::check_count)?;
    ranks::run(&options, work)
}

fn work(rank: &Rank) -> Result<(), BoxError> {
    model::check_count(rank.count)?;
    let device = Device::new_cuda(rank.device)?;
    let whole = Llama::new(0, 1, &device)?;
    let expected = generate(rank, &device, |tokens, cache| {
        Ok(whole.forward(tokens, cache, Ok)?)
    })?;

    let share = Llama::new(rank.index, rank.count, &device)?;
    let comm = rank.connect(device.as_cuda_device()?.cuda_stream())?;
    let all_reduce = AllReduce(Communicator::new(comm));
    let sum = |part: Tensor| part.apply_op1_no_bwd(&all_reduce);
    for (name, optimized) in [("plain", false), ("optimised", true)] {
        let mut stepper = Stepper::new(&device)?;
        if optimized {
            stepper = stepper.optimized();
        }
        let found = generate(rank, &device, |tokens, cache| {
            Ok(stepper.run(|| share.forward(tokens, cache, sum))?)
        })?;

        let (report, optimization) = (stepper.report(), stepper.optimization());
        if rank.index == 0 {
            println!("{name}: tokens {:?}\n{report}", found.tokens);
            if optimized {
                println!("{optimization}");
            }
        }
        let error = check(&found, &expected).map_err(|error| format!("{name}: {error}"))?;
        if !report.fallbacks.is_empty() || report.pieces == 0 {
            return Err(format!("{name}: some steps did not run as graphs: {report}").into());
        }
        if let Some(failure) = optimization.failure {
            return Err(format!("the step was not optimised: {failure}").into());
        }
        println!(
            "{name}: rank {} of {}, on GPU {}, has logits within {error:.1e} of one rank's",
            rank.index, rank.count, rank.device
        );
    }
    rank.barrier()
}

struct Generated {
    tokens: Vec<u32>,
    /// What each token was chosen from.
    logits: Vec<Vec<f32>>,
}

/// Takes the likeliest token at each step. `forward` gives the logits that follow the new tokens.
fn generate(
    rank: &Rank,
    device: &Device,
    mut forward: impl FnMut(&Tensor, &mut Cache) -> Result<Tensor, BoxError>,
) -> Result<Generated, BoxError> {
    let (mut tokens, mut logits) = (Vec::new(), Vec::new());
    let (mut input, mut cache) = (Tensor::new(&PROMPT, device)?, Cache::default());
    for _ in 0..NEW_TOKENS {
        let next = forward(&input, &mut cache)?;
        input = next.argmax_keepdim(0)?;
        tokens.extend(input.to_vec1::<u32>()?);
        logits.push(next.to_vec1()?);
        rank.progress();
    }
    Ok(Generated { tokens, logits })
}

/// The largest difference between the logits, if it is within the tolerance.
fn check(found: &Generated, expected: &Generated) -> Result<f32, String> {
    let mut worst = 0.0_f32;
    for (step, (found, expected)) in found.logits.iter().zip(&expected.logits).enumerate() {
        for (token, (found, expected)) in found.iter().zip(expected).enumerate() {
            let error = (found - expected).abs();
            if error.is_nan() || error > TOLERANCE {
                return Err(format!(
                    "at step {step}, logit {token} is {found}, but {expected} on one rank"
                ));
            }
            worst = worst.max(error);
        }
    }
    Ok(worst)
}
