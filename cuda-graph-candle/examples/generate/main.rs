//! Streams text from a Llama-architecture model, with the generation loop on the GPU.
//!
//! That loop is in `fixed.rs`. With `--stock`, `stock.rs` runs candle's own model instead.
//!
//! Run it with `cargo xtask demo generate`, which picks the features for this machine.

mod chat;
mod checkpoint;
mod download;
mod fixed;
mod folder;
mod generation;
#[path = "../common/hub.rs"]
mod hub;
mod job;
mod stock;
mod stock_config;
#[cfg(test)]
mod tests;
mod text;

use std::io::{self, ErrorKind, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result};
use candle_core::{DType, Device};
use clap::{Parser, ValueEnum};

use crate::checkpoint::Checkpoint;
use crate::generation::SamplingArgs;
use crate::job::Job;

cuda_graph_candle::install_hooks!();

/// Generates text with SmolLM2-135M-Instruct, or another model of the Llama architecture.
#[derive(Debug, Parser)]
#[command(name = "generate", allow_negative_numbers = true)]
struct Args {
    /// What to ask
    #[arg(default_value = "Explain why the sky is blue.")]
    prompt: String,
    /// Continue the prompt as it is, even if the model has a chat template
    #[arg(long)]
    raw: bool,
    /// A model's folder, as transformers saves it [default: download SmolLM2]
    #[arg(long, value_name = "DIR")]
    model: Option<PathBuf>,
    /// Run candle's own Llama through a `Stepper`, instead of the one in `decode`
    #[arg(long)]
    stock: bool,
    /// The most tokens to generate
    #[arg(long, value_name = "N", default_value_t = 256)]
    max_tokens: usize,
    #[command(flatten)]
    sampling: SamplingArgs,
    /// Where to run [default: the GPU if there is one]
    #[arg(long)]
    device: Option<DeviceKind>,
    /// f32, f16 or bf16 [default: bf16 on a GPU, f32 on the CPU]
    #[arg(long)]
    dtype: Option<DType>,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
enum DeviceKind {
    Cpu,
    Gpu,
}

fn main() -> ExitCode {
    let is_closed_pipe = |error: &io::Error| error.kind() == ErrorKind::BrokenPipe;
    match run(&Args::parse(), io::stdout()) {
        Ok(figures) => eprintln!("\n{figures}"),
        Err(error) if error.downcast_ref().is_some_and(is_closed_pipe) => {}
        Err(error) => {
            eprintln!("error: {error:#}");
            return ExitCode::FAILURE;
        }
    }
    ExitCode::SUCCESS
}

/// Writes the text to `out`, and returns the figures.
fn run(args: &Args, out: impl Write) -> Result<String> {
    let device = open_device(args.device)?;
    let checkpoint = Checkpoint::open(args.model.as_deref())?;
    for key in checkpoint.generation.unapplied() {
        eprintln!("note: `{key}` of generation_config.json is not applied");
    }
    let job = Job {
        prompt: checkpoint.encode(&args.prompt, args.raw)?,
        max_tokens: args.max_tokens,
        sampling: checkpoint.generation.sampling(&args.sampling),
        dtype: args.dtype.unwrap_or(device.bf16_default_to_f32()),
        checkpoint,
        device,
    };
    if args.stock {
        stock::run(&job, out)
    } else {
        fixed::run(&job, out)
    }
}

fn open_device(wanted: Option<DeviceKind>) -> Result<Device> {
    match wanted {
        Some(DeviceKind::Gpu) => Device::new_cuda(0).context("cannot use the GPU"),
        None if cfg!(feature = "cuda") => Device::new_cuda(0).or_else(|error| {
            eprintln!("note: cannot use the GPU: {error}");
            Ok(Device::Cpu)
        }),
        Some(DeviceKind::Cpu) | None => Ok(Device::Cpu),
    }
}
