//! Embeds sentences with candle's stock BERT, by replaying it as a CUDA graph, plain and optimised.
//!
//! Run it with `cargo xtask demo`, which picks the features for this machine.

mod download;
mod input;
mod model;
mod similarity;

use std::collections::HashSet;
use std::io::{self, ErrorKind, Write};
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use candle_core::{Device, Tensor};
use clap::{Parser, ValueEnum};
use cuda_graph_candle::Graphed;
use encoding_rs::Encoding;
use indicatif::ProgressIterator;

use crate::model::Model;

cuda_graph_candle::install_hooks!();

const SENTENCES: &str = "\
The cat is asleep on the sofa.
A kitten naps on the couch.
Launching many small kernels keeps the GPU waiting.
The graphics card idles while the processor submits work.
Bread needs flour, water and time.";

/// How far an element of an optimised embedding may be from eager's.
const TOLERANCE: f32 = 1e-4;

/// Embeds sentences with all-MiniLM-L6-v2, and compares eager execution, replay and optimised replay.
#[derive(Debug, Parser)]
#[command(name = "embed")]
struct Args {
    /// A text file with one sentence a line [default: five built-in sentences]
    file: Option<PathBuf>,
    /// The file's encoding, if it is not UTF-8 and has no byte order mark
    #[arg(long, value_parser = encoding, requires = "file")]
    encoding: Option<&'static Encoding>,
    /// A folder with config.json, tokenizer.json and model.safetensors [default: download them]
    #[arg(long, value_name = "DIR", env = "MINILM_DIR")]
    model: Option<PathBuf>,
    /// Where to run [default: the GPU if there is one]
    #[arg(long)]
    device: Option<DeviceKind>,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
enum DeviceKind {
    Cpu,
    Gpu,
}

fn main() -> ExitCode {
    match run(&Args::parse(), &mut io::stdout()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) if is_closed_pipe(&error) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn run(args: &Args, out: &mut impl Write) -> Result<()> {
    let sentences = match &args.file {
        Some(file) => input::read(file, args.encoding)?,
        None => input::sentences(SENTENCES)?,
    };
    let device = open_device(args.device)?;
    let model = Model::load(args.model.as_deref(), &device)?;
    let eager = |[ids, types, mask]: [&Tensor; 3]| model.bert.forward(ids, types, Some(mask));

    // This is all that replay takes. From here on, `embed.run` stands in for `eager`.
    let mut embed = Graphed::new(&device, eager)?;
    // One more call fuses the kernels too, which changes the last bits of the result.
    let mut optimized = Graphed::new(&device, eager)?.optimized();

    let mut embeddings = Vec::new();
    let mut lengths = HashSet::new();
    let mut largest_difference = 0.0_f32;
    for sentence in sentences.iter().progress() {
        let inputs = model.encode(sentence)?;
        let inputs @ [_, _, mask] = inputs.each_ref();
        // Plain calls would capture in time too. This makes even the first line a replay, to check.
        if device.is_cuda() && lengths.insert(mask.elem_count()) {
            embed.prepare(inputs)?;
            optimized.prepare(inputs)?;
        }
        let replays = embed.report().replays;
        let hidden = embed.run(inputs)?;
        let embedding = model::pool(&hidden, mask)?;
        if device.is_cuda() {
            let (line, report) = (sentence.line, embed.report());
            ensure!(
                report.replays > replays,
                "line {line} was not replayed: {report}"
            );
            ensure!(
                bits(&hidden)? == bits(&eager(inputs)?)?,
                "replay differs from eager on line {line}"
            );
            let difference = distance(&model::pool(&optimized.run(inputs)?, mask)?, &embedding)?;
            ensure!(
                difference <= TOLERANCE,
                "the optimised embedding of line {line} is {difference:e} from eager's"
            );
            largest_difference = largest_difference.max(difference);
        }
        embeddings.push(embedding);
    }
    similarity::print(out, &sentences, &Tensor::cat(&embeddings, 0)?)?;

    let inputs = model.encode(&sentences[0])?;
    let inputs = inputs.each_ref();
    let work = format!(
        "Line {}, padded to {} tokens",
        sentences[0].line,
        inputs[0].elem_count()
    );
    let eager_time = median_time(&device, || Ok(eager(inputs)?))?;
    if !device.is_cuda() {
        writeln!(out, "\n{}\n{work}: eager {eager_time:.1?}", embed.report())?;
        writeln!(
            out,
            "This ran on the CPU, so no graph was captured or replayed."
        )?;
        return Ok(());
    }
    let replay_time = median_time(&device, || Ok(embed.run(inputs)?))?;
    let optimized_time = median_time(&device, || Ok(optimized.run(inputs)?))?;
    let graph = embed.summary().context("no graph was kept")?;
    writeln!(out, "\n{graph}\n{}", embed.report())?;
    writeln!(out, "\nOptimised: {}", optimized.optimization())?;
    writeln!(out, "\n{work}:\n  eager     {eager_time:>9.1?}")?;
    let within = format!("within {largest_difference:.1e} of eager");
    for (name, time, result) in [
        ("replay", replay_time, "equal to eager bit for bit"),
        ("optimised", optimized_time, within.as_str()),
    ] {
        let speedup = eager_time.div_duration_f64(time);
        writeln!(
            out,
            "  {name:<9} {time:>9.1?} {speedup:>5.1} times as fast, {result} on every line"
        )?;
    }
    Ok(())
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

fn encoding(label: &str) -> Result<&'static Encoding> {
    Encoding::for_label_no_replacement(label.as_bytes())
        .context("use a name such as utf-16le, windows-1252 or shift_jis")
}

fn bits(tensor: &Tensor) -> Result<Vec<u32>> {
    let values = tensor.flatten_all()?.to_vec1::<f32>()?;
    Ok(values.into_iter().map(f32::to_bits).collect())
}

/// The largest difference between two elements, which is NaN if any is.
fn distance(a: &Tensor, b: &Tensor) -> Result<f32> {
    let differences = (a - b)?.flatten_all()?.to_vec1::<f32>()?;
    let largest = differences.into_iter().map(f32::abs).max_by(f32::total_cmp);
    largest.context("the embedding is empty")
}

/// From the call until the device has finished.
fn median_time(device: &Device, mut call: impl FnMut() -> Result<Tensor>) -> Result<Duration> {
    let samples = if device.is_cuda() { 101 } else { 3 };
    let mut times = Vec::new();
    for _ in 0..samples {
        let start = Instant::now();
        let _output = call()?;
        device.synchronize()?;
        times.push(start.elapsed());
    }
    times.sort();
    Ok(times[samples / 2])
}

/// Whether the reader went away, as `head` does.
fn is_closed_pipe(error: &anyhow::Error) -> bool {
    error
        .downcast_ref::<io::Error>()
        .is_some_and(|error| error.kind() == ErrorKind::BrokenPipe)
}
