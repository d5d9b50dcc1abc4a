//! The wait for MiniLM's first optimised result, in a process that has compiled nothing.

use std::env;
use std::process::{Command, Stdio};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use candle_core::{DType, Device, Tensor};
use candle_transformers::models::bert::BertModel;
use cuda_graph_candle::Graphed;

use super::optimized;
use crate::bench::Measurement;
use crate::models::{configs, tokens, weights};

pub(super) const NAME: &str = "minilm-cold";
/// Turns off the disk cache of NVRTC, and with it the driver's.
const NO_CACHE: &str = "CUDA_CACHE_DISABLE";

pub(super) fn minilm() -> Result<Vec<Measurement>> {
    let micros = match env::var_os(NO_CACHE) {
        Some(value) if value == "1" => first_result()?,
        _ => in_a_process_without_caches()?,
    };
    Ok(vec![Measurement::of("optimized", vec![micros])])
}

fn in_a_process_without_caches() -> Result<f64> {
    let mut command = Command::new(env::current_exe()?);
    command.arg(NAME).env(NO_CACHE, "1");
    let output = command.stderr(Stdio::inherit()).output()?;
    ensure!(output.status.success(), "it ended with {}", output.status);
    let line: serde_json::Value = serde_json::from_slice(&output.stdout)?;
    line["median_us"].as_f64().context("it gave no time")
}

fn first_result() -> Result<f64> {
    let (device, config) = (Device::new_cuda(0)?, configs::minilm());
    let model = BertModel::load(weights(DType::F32, &device), &config)?;
    let ids = tokens(0, (1, 32), config.vocab_size, &device)?;
    let inputs = [&ids, &ids.zeros_like()?, &ids.ones_like()?];
    let step = |[ids, types, mask]: [&Tensor; 3]| model.forward(ids, types, Some(mask));
    // Untimed, since without its cache the driver compiles candle's own kernels here.
    let expected = step(inputs)?;
    device.synchronize()?;

    let start = Instant::now();
    let mut graphed = Graphed::new(&device, step)?.optimized();
    let _warm_up = graphed.run(inputs)?;
    let actual = graphed.run(inputs)?;
    device.synchronize()?;
    let elapsed = start.elapsed();

    eprintln!("{}", graphed.optimization());
    optimized::verify(&graphed.optimization(), graphed.report())?;
    optimized::must_be_close(&actual, &expected, DType::F32)?;
    Ok(elapsed.as_secs_f64() * 1e6)
}
