//! One forward pass of a model without state, through `Graphed` or `Stepper`.
#![allow(unsafe_code)]

use anyhow::{Context, Result, ensure};
use candle_core::{DType, Device, Module, Tensor};
use candle_transformers::models::bert::BertModel;
use candle_transformers::models::modernbert::ModernBert;
use candle_transformers::models::{resnet, vit};
use cuda_graph_candle::{Graphed, Stepper};

use super::optimized;
use crate::bench::{Measurement, Plan, Variant};
use crate::models::{configs, noise, tokens, weights};
use crate::{bare, driver_call};

/// The calls that a profile covers.
const PROFILED: usize = 10;

/// Which runners a case times. `Stepper` is the variant `stepper`.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Runners {
    Graphed,
    Both,
}

pub(super) fn minilm(
    shape: (usize, usize),
    samples: usize,
    runners: Runners,
) -> Result<Vec<Measurement>> {
    let (device, config) = (Device::new_cuda(0)?, configs::minilm());
    let model = BertModel::load(weights(DType::F32, &device), &config)?;
    let ids = tokens(0, shape, config.vocab_size, &device)?;
    let inputs = [&ids, &ids.zeros_like()?, &ids.ones_like()?];
    measure(&device, samples, runners, inputs, |[ids, types, mask]| {
        model.forward(ids, types, Some(mask))
    })
}

pub(super) fn resnet18() -> Result<Vec<Measurement>> {
    let device = Device::new_cuda(0)?;
    let model = resnet::resnet18(1000, weights(DType::F32, &device))?;
    let image = noise(0, (1, 3, 224, 224), DType::F32, &device)?;
    measure(&device, 100, Runners::Graphed, [&image], |[image]| {
        model.forward(image)
    })
}

pub(super) fn modernbert() -> Result<Vec<Measurement>> {
    let (device, config) = (Device::new_cuda(0)?, configs::modernbert_base());
    let model = ModernBert::load(weights(DType::F32, &device), &config)?;
    let ids = tokens(0, (1, 128), config.vocab_size, &device)?;
    let inputs = [&ids, &ids.ones_like()?];
    measure(&device, 50, Runners::Graphed, inputs, |[ids, mask]| {
        model.forward(ids, mask)
    })
}

pub(super) fn vit() -> Result<Vec<Measurement>> {
    let (device, config) = (Device::new_cuda(0)?, vit::Config::vit_base_patch16_224());
    let model = vit::Model::new(&config, 1000, weights(DType::BF16, &device))?;
    let image = noise(0, (1, 3, 224, 224), DType::BF16, &device)?;
    measure(&device, 100, Runners::Graphed, [&image], |[image]| {
        model.forward(image)
    })
}

fn measure<const N: usize>(
    device: &Device,
    samples: usize,
    runners: Runners,
    inputs: [&Tensor; N],
    step: impl Fn([&Tensor; N]) -> candle_core::Result<Tensor> + Sync,
) -> Result<Vec<Measurement>> {
    let stream = device.as_cuda_device()?.cuda_stream();
    let mut graphed = Graphed::new(device, &step)?;
    graphed.prepare(inputs)?;
    // SAFETY: the runner has only this graph, and every variant waits for its own work.
    let graph = unsafe { graphed.graph() };
    let graph = graph.with_context(|| format!("there is no graph: {}", graphed.report()))?;
    let executable = graph.instantiate()?;

    let mut fused = Graphed::new(device, &step)?.optimized();
    fused.prepare(inputs)?;
    eprintln!("{}", fused.optimization());
    optimized::verify(&fused.optimization(), fused.report())?;
    let expected = step(inputs)?;
    optimized::must_be_close(&fused.run(inputs)?, &expected, expected.dtype())?;
    let tolerance = optimized::tolerance(expected.dtype());

    let finish = |output: Tensor| bare::synchronize(&stream).map(|()| output);
    let read = |output: Tensor| {
        Ok(output
            .flatten_all()?
            .to_dtype(DType::F32)?
            .to_vec1::<f32>()?)
    };
    let launch = || {
        let (executable, raw_stream) = (executable.as_raw(), stream.cu_stream().cast());
        // SAFETY: both are alive until after the wait, and so is the runner.
        unsafe { driver_call!(cuGraphLaunch(executable, raw_stream)) }?;
        bare::synchronize(&stream)
    };
    let plan = Plan {
        samples,
        ..Plan::default()
    };
    let mut stepper = Stepper::new(device)?;
    let mut variants = vec![
        Variant::new("eager", || finish(step(inputs)?), read),
        Variant::new("replay", || finish(graphed.run(inputs)?), read),
        Variant::new("optimized", || finish(fused.run(inputs)?), read).tolerance(tolerance),
        // It works on the same inputs as `replay`, and leaves its output in the runner's memory,
        // where only `replay` can read it.
        Variant::yardstick("driver", launch),
    ];
    if runners == Runners::Both {
        let stepped = || finish(stepper.run(|| step(inputs))?);
        variants.push(Variant::new("stepper", stepped, read));
    }
    let measured = optimized::measure(&plan, variants);

    let report = graphed.report();
    eprintln!("{report}\n{:?}", graphed.memory());
    let measured = measured?;
    let has_replayed = report.fallbacks.is_empty() && report.replays >= samples as u64;
    ensure!(
        has_replayed || optimized::is_alone(),
        "not every sample was a replay: {report}"
    );
    let report = stepper.report();
    ensure!(report.fallbacks.is_empty(), "`stepper` fell back: {report}");
    let report = fused.report();
    optimized::verify(&fused.optimization(), report)?;
    let has_replayed = report.replays >= samples as u64;
    ensure!(
        has_replayed,
        "`optimized` was not always a replay: {report}"
    );

    if optimized::wants_profile() {
        fused.start_profile();
        for _ in 0..PROFILED {
            finish(fused.run(inputs)?)?;
        }
        eprintln!("{}", fused.finish_profile()?);
    }
    Ok(measured)
}
