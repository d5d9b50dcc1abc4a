//! Greedy generation with the fixed-shape Llama, and its matrix products against cuBLAS's.

use std::cell::RefCell;

use anyhow::{Context, Result, ensure};
use candle_core::{DType, Device, Tensor};
use candle_transformers::models::llama::Config;
use cuda_graph_candle::Graphed;
use cuda_graph_candle::decode::{Generator, GeneratorOptions, Linear, Llama};

use crate::bench::{Measurement, Plan, Variant};
use crate::models::{configs, noise, tokens, weights};

const TOKENS: usize = 128;

/// A step of all `rows`, over the last 128 positions of the cache.
pub(super) fn llama(config: &Config, rows: usize, capacity: usize) -> Result<Vec<Measurement>> {
    let device = Device::new_cuda(0)?;
    let weights = weights(DType::BF16, &device);
    let model = Llama::load(&weights, &configs::fixed_shape(config)?)?;
    let shape = (rows, capacity - TOKENS);
    let prompts = tokens(0, shape, config.vocab_size, &Device::Cpu)?.to_vec2::<u32>()?;

    let generator = |has_graph| -> Result<_> {
        let (cache, options) = (model.cache(rows, capacity)?, GeneratorOptions::default());
        let mut generator = Generator::new(&device, &model, cache, &options.chunk(TOKENS))?;
        generator.set_enabled(has_graph);
        Ok(RefCell::new(generator))
    };
    let (eager, replay) = (generator(false)?, generator(true)?);
    let plan = Plan {
        // The run for the first check is warm-up enough.
        warm_up: 0,
        samples: 5,
        divisor: TOKENS as u32,
        ..Plan::default()
    };
    let measured = plan.measure([
        variant("eager", &eager, &prompts),
        variant("replay", &replay, &prompts),
    ])?;

    let report = replay.borrow().report().clone();
    ensure!(report.fallbacks.is_empty(), "it fell back: {report}");
    Ok(measured)
}

fn variant<'a>(
    name: &'static str,
    generator: &'a RefCell<Generator<&Llama>>,
    prompts: &'a [Vec<u32>],
) -> Variant<'a> {
    let next_chunk = || (generator.borrow_mut().next_chunk()?).context("the text has ended");
    let read = |chunk: Vec<Vec<u32>>| {
        ensure!(
            chunk.iter().all(|row| row.len() == TOKENS),
            "a row is short"
        );
        Ok(chunk.concat())
    };
    Variant::new(name, next_chunk, read).before(move || {
        generator.borrow_mut().start(prompts, usize::MAX)?;
        next_chunk().map(drop)
    })
}

/// The four products of every layer, with nothing fused, as one graph on either side.
pub(super) fn products(config: &Config, rows: usize) -> Result<Vec<Measurement>> {
    let device = Device::new_cuda(0)?;
    let (hidden, inner) = (config.hidden_size, config.intermediate_size);
    let keys = hidden / config.num_attention_heads * config.num_key_value_heads;
    let shapes = [
        (hidden + 2 * keys, hidden),
        (hidden, hidden),
        (2 * inner, hidden),
        (hidden, inner),
    ];
    let (weights, mut work) = (weights(DType::BF16, &device), Vec::new());
    for (index, shape) in shapes
        .repeat(config.num_hidden_layers)
        .into_iter()
        .enumerate()
    {
        let weight = weights.pp(index).get(shape, "weight")?;
        let x = noise(index as u64, (rows, shape.1), DType::BF16, &device)?;
        work.push((x, Linear::joined(&[&weight]).build()?, weight));
    }

    let variant = |name, is_ours: bool| -> Result<_> {
        let (work, device) = (&work, &device);
        let mut graphed = Graphed::new(device, move |[]| {
            let product = |(x, linear, weight): &(Tensor, Linear, Tensor)| {
                if is_ours {
                    Ok(linear.forward(x)?)
                } else {
                    x.matmul(&weight.t()?)
                }
            };
            let mut all = (work.iter().map(product)).collect::<candle_core::Result<Vec<_>>>()?;
            Ok(all.split_off(all.len() - shapes.len()))
        })?;
        graphed.prepare([])?;
        let run = move || {
            let last_layer = graphed.run([])?;
            device.synchronize()?;
            let report = graphed.report();
            ensure!(report.fallbacks.is_empty(), "it fell back: {report}");
            Ok(last_layer)
        };
        Ok(Variant::new(name, run, |last_layer: Vec<Tensor>| {
            let all = Tensor::cat(&last_layer, 1)?.to_dtype(DType::F32)?;
            Ok(all.flatten_all()?.to_vec1::<f32>()?)
        }))
    };
    let plan = Plan {
        tolerance: 0.01,
        ..Plan::default()
    };
    plan.measure([variant("cublas-graph", false)?, variant("replay", true)?])
}
