//! Streams text from a Llama-architecture model, with the generation loop on the GPU.
//!
//! Run it with `cargo xtask demo generate`, which picks the features for this machine.

mod checkpoint;
#[path = "../common/hub.rs"]
mod hub;

use std::io::{self, ErrorKind, Write};
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Instant;

use anyhow::{Context, Error, Result};
use candle_core::{DType, Device};
use clap::{Parser, ValueEnum};
use cuda_graph_candle::decode::{Generator, GeneratorOptions, Llama, Sampling, Stop};

use crate::checkpoint::Checkpoint;

cuda_graph_candle::install_hooks!();

/// Generates text with SmolLM2-135M-Instruct, or another model of the Llama architecture.
#[derive(Debug, Parser)]
#[command(name = "generate", allow_negative_numbers = true)]
struct Args {
    /// What to ask
    #[arg(default_value = "Explain why the sky is blue.")]
    prompt: String,
    /// Continue the prompt as it is, even if the model knows ChatML's turns
    #[arg(long)]
    raw: bool,
    /// A folder with config.json, tokenizer.json and safetensors [default: download SmolLM2]
    #[arg(long, value_name = "DIR")]
    model: Option<PathBuf>,
    /// The most tokens to generate
    #[arg(long, value_name = "N", default_value_t = 256)]
    max_tokens: usize,
    /// How random the text is; 0 always takes the likeliest token
    #[arg(long, value_name = "T", default_value_t = 0.0)]
    temperature: f32,
    /// Draw from the K likeliest tokens
    #[arg(long, value_name = "K", requires = "temperature")]
    top_k: Option<usize>,
    /// Draw from the likeliest tokens whose probabilities add up to P
    #[arg(long, value_name = "P", requires = "temperature")]
    top_p: Option<f32>,
    /// The start of the random numbers
    #[arg(long, default_value_t = 0)]
    seed: u64,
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
    match run(&Args::parse(), &mut io::stdout()) {
        Err(error) if !error.downcast_ref().is_some_and(is_closed_pipe) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
        _ => ExitCode::SUCCESS,
    }
}

/// Writes the text to `out`, and the figures to standard error.
fn run(args: &Args, out: &mut impl Write) -> Result<()> {
    let device = open_device(args.device)?;
    let checkpoint = Checkpoint::open(args.model.as_deref())?;
    let (config, prompt) = (
        &checkpoint.config,
        checkpoint.encode(&args.prompt, args.raw)?,
    );
    let dtype = args.dtype.unwrap_or(device.bf16_default_to_f32());
    let model = Llama::load(&checkpoint.weights(dtype, &device)?, config)?;

    let capacity = (prompt.len().saturating_add(args.max_tokens)).min(config.max_positions());
    let options = GeneratorOptions::default()
        .sampling(sampling(args))
        .end_tokens(config.end_tokens())
        .chunk(if device.is_cuda() { 16 } else { 1 });
    let mut generator = Generator::new(&device, &model, model.cache(1, capacity)?, &options)?;

    let began = Instant::now();
    generator.start(&[&prompt], args.max_tokens)?;
    let reading = began.elapsed();
    let (mut decoder, mut count) = (checkpoint.tokenizer.decode_stream(true), 0);
    while let Some(chunk) = generator.next_chunk()? {
        for &token in &chunk[0] {
            let text = decoder.step(token).map_err(Error::msg)?;
            write!(out, "{}", text.unwrap_or_default())?;
        }
        out.flush()?;
        count += chunk[0].len();
    }
    let writing = began.elapsed() - reading;
    writeln!(out)?;

    let end = match generator.stops()[0] {
        Some(Stop::EndToken) => "an end token",
        Some(Stop::CacheFull) => "the end of the model's context",
        _ => "--max-tokens",
    };
    eprintln!("\nPrompt tokens: {}, read in {reading:.1?}.", prompt.len());
    eprint!("New tokens: {count}, up to {end}");
    // The first token comes with the prompt.
    if count > 1 {
        let speed = (count - 1) as f64 / writing.as_secs_f64();
        eprint!(", at {speed:.1} tokens a second");
    }
    eprintln!(".\n{}", generator.report());
    Ok(())
}

fn sampling(args: &Args) -> Sampling {
    let sampling = Sampling::default()
        .temperature(args.temperature)
        .seed(args.seed);
    let sampling = args.top_k.map_or(sampling, |k| sampling.top_k(k));
    args.top_p.map_or(sampling, |p| sampling.top_p(p))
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

#[cfg(test)]
mod tests {
    use std::fs;

    use candle_core::{D, Tensor};
    use candle_transformers::models::llama as stock;

    use super::*;

    #[test]
    fn a_folder_without_a_model_is_an_error_that_names_the_file() -> Result<()> {
        let folder = tempfile::tempdir()?;
        let mut args = Args::parse_from(["generate", "--device=cpu"]);
        args.model = Some(folder.path().into());
        let error = run(&args, &mut Vec::new()).unwrap_err();
        assert!(error.to_string().contains("config.json"), "{error}");
        Ok(())
    }

    #[test]
    #[ignore = "downloads SmolLM2, 269 MB"]
    fn smollm2_gives_the_64_greedy_tokens_of_stock_candle() -> Result<()> {
        const COUNT: usize = 64;
        let (checkpoint, device) = (Checkpoint::open(None)?, Device::Cpu);
        let prompt = checkpoint.encode("Tell me a long story about a lighthouse.", false)?;
        let weights = checkpoint.weights(DType::F32, &device)?;

        let model = Llama::load(&weights, &checkpoint.config)?;
        let cache = model.cache(1, prompt.len() + COUNT)?;
        let mut generator = Generator::new(&device, model, cache, &GeneratorOptions::default())?;
        let text = generator.generate(&[&prompt], COUNT)?.remove(0);

        let config = fs::read(checkpoint.folder.join("config.json"))?;
        let config = serde_json::from_slice::<stock::LlamaConfig>(&config)?.into_config(false);
        let model = stock::Llama::load(weights, &config)?;
        let mut cache = stock::Cache::new(true, DType::F32, &config, &device)?;
        let mut input = Tensor::new(&prompt[..], &device)?.unsqueeze(0)?;
        let (mut expected, mut position) = (Vec::new(), 0);
        for _ in 0..COUNT {
            let logits = model.forward(&input, position, &mut cache)?;
            position += input.dim(1)?;
            input = logits.argmax_keepdim(D::Minus1)?;
            expected.push(input.reshape(())?.to_scalar::<u32>()?);
        }
        assert_eq!(text, expected);
        Ok(())
    }
}
