//! Greedy generation with a stock Llama and its growing cache, through `Stepper`.

use std::cell::Cell;

use anyhow::{Context, Result, ensure};
use candle_core::quantized::GgmlDType;
use candle_core::{D, DType, Device, Tensor};
use candle_transformers::models::llama::{Cache, Config, Llama};
use cuda_graph_candle::Stepper;

use super::optimized;
use crate::bench::{Measurement, Plan, Variant};
use crate::models::{self, tokens, weights};

const PROMPT: usize = 128;
const TOKENS: usize = 128;
const DTYPE: DType = DType::BF16;

/// When `replay` reads a token. `eager` always reads it at once.
#[derive(Clone, Copy)]
pub(super) enum Read {
    /// As soon as its step returns.
    AtOnce,
    /// With `read_later`, once the next step is queued.
    Later,
}

/// A model with a cache of its own. It takes tokens and their position, and gives logits.
type Forward<'a> = Box<dyn FnMut(&Tensor, usize) -> candle_core::Result<Tensor> + 'a>;

struct Sequence<'a> {
    forward: Forward<'a>,
    position: usize,
    /// What the next step takes: the prompt at first, and then the latest token.
    input: Tensor,
    logits: Option<Tensor>,
}

impl Sequence<'_> {
    fn advance(&mut self) -> candle_core::Result<()> {
        let logits = (self.forward)(&self.input, self.position)?;
        self.position += self.input.dim(1)?;
        self.input = logits.argmax_keepdim(D::Minus1)?;
        self.logits = Some(logits);
        Ok(())
    }

    fn token(&self) -> candle_core::Result<Vec<u32>> {
        self.input.flatten_all()?.to_vec1()
    }
}

/// Random weights can settle on one token, so the last logits are checked as well as the text.
fn result((sequence, text): (Sequence<'_>, Vec<u32>)) -> Result<Vec<f64>> {
    let logits = sequence.logits.context("no step has run")?;
    let logits = logits.flatten_all()?.to_vec1::<f32>()?;
    let text = text.into_iter().map(f64::from);
    Ok(text.chain(logits.into_iter().map(f64::from)).collect())
}

pub(super) fn llama(config: &Config, read: Read) -> Result<Vec<Measurement>> {
    let device = Device::new_cuda(0)?;
    let model = &Llama::load(weights(DTYPE, &device), config)?;
    let optimizes = matches!(read, Read::AtOnce);
    measure(&device, config, read, optimizes, || {
        let mut cache = Cache::new(true, DTYPE, config, &device)?;
        Ok(Box::new(move |ids, position| {
            model.forward(ids, position, &mut cache)
        }))
    })
}

pub(super) fn quantized_llama(config: &Config) -> Result<Vec<Measurement>> {
    let device = Device::new_cuda(0)?;
    let model = models::quantized_llama_of(config, GgmlDType::Q4K, &device)?;
    measure(&device, config, Read::AtOnce, false, || {
        // A clone shares the weights, and has its own cache.
        let mut model = model.clone();
        Ok(Box::new(move |ids, position| model.forward(ids, position)))
    })
}

fn measure<'a>(
    device: &Device,
    config: &Config,
    read: Read,
    optimizes: bool,
    with_empty_cache: impl Fn() -> Result<Forward<'a>>,
) -> Result<Vec<Measurement>> {
    let mut stepper = Stepper::new(device)?;

    let prefilled = Cell::new(None);
    let prefill = || {
        let mut sequence = Sequence {
            forward: with_empty_cache()?,
            position: 0,
            input: tokens(0, (1, PROMPT), config.vocab_size, device)?,
            logits: None,
        };
        sequence.advance()?;
        prefilled.set(Some(sequence));
        Ok(device.synchronize()?)
    };
    let start = || prefilled.take().context("the prompt has not been read");

    let eager = || {
        let (mut sequence, mut text) = (start()?, Vec::new());
        for _ in 0..TOKENS {
            sequence.advance()?;
            text.extend(sequence.token()?);
        }
        device.synchronize()?;
        Ok((sequence, text))
    };
    let replay = || {
        let mut sequence = start()?;
        let text = match read {
            Read::AtOnce => read_at_once(&mut stepper, &mut sequence)?,
            Read::Later => read_later(&mut stepper, &mut sequence)?,
        };
        device.synchronize()?;
        Ok((sequence, text))
    };
    let plan = Plan {
        // The run for the first check is warm-up enough.
        warm_up: 0,
        samples: 4,
        divisor: TOKENS as u32,
        ..Plan::default()
    };
    let mut fused = optimizes
        .then(|| Stepper::new(device).map(Stepper::optimized))
        .transpose()?;
    let mut variants = vec![
        Variant::new("eager", eager, result).before(prefill),
        Variant::new("replay", replay, result).before(prefill),
    ];
    let after_the_prompt = || prefill().and_then(|()| start());
    if let Some(fused) = &mut fused {
        let checked = follow_eager(fused, after_the_prompt()?, after_the_prompt()?);
        eprintln!("{}", fused.optimization());
        checked?;
        let generate = || {
            let mut sequence = start()?;
            read_at_once(fused, &mut sequence)?;
            device.synchronize()?;
            Ok(sequence)
        };
        variants.push(Variant::yardstick("optimized", generate).before(prefill));
    }
    let measured = optimized::measure(&plan, variants);

    let report = stepper.report();
    eprintln!("{report}\n{:?}", stepper.memory());
    let measured = measured?;
    ensure!(report.fallbacks.is_empty(), "it fell back: {report}");
    if let Some(fused) = &mut fused {
        follow_eager(fused, after_the_prompt()?, after_the_prompt()?)
            .context("after the last sample")?;
        eprintln!(
            "after the last sample: {}\n{}",
            fused.optimization(),
            fused.report()
        );
        if optimized::wants_profile() {
            profile(fused, after_the_prompt()?)?;
        }
    }
    Ok(measured)
}

/// Checks an optimised runner's logits on eager's text. On its own it could pick another token at a
/// near tie, and nothing after that would compare.
fn follow_eager(
    stepper: &mut Stepper,
    mut ours: Sequence<'_>,
    mut eager: Sequence<'_>,
) -> Result<()> {
    for token in 0..TOKENS {
        ours.input = eager.input.clone();
        eager.advance()?;
        stepper.run(|| ours.advance())?;
        // The first call of all is the warm-up.
        if token > 0 {
            optimized::verify(&stepper.optimization(), stepper.report())?;
        }
        let (actual, expected) =
            (ours.logits.as_ref().zip(eager.logits.as_ref())).context("no step has run")?;
        optimized::must_be_close(actual, expected, DTYPE)
            .with_context(|| format!("token {token}"))?;
    }
    Ok(())
}

/// Prints the nodes of one token from the middle of the text.
fn profile(stepper: &mut Stepper, mut sequence: Sequence<'_>) -> Result<()> {
    for _ in 0..TOKENS / 2 {
        stepper.run(|| sequence.advance())?;
    }
    stepper.start_profile();
    stepper.run(|| sequence.advance())?;
    eprintln!("{}", stepper.finish_profile()?);
    Ok(())
}

fn read_at_once(stepper: &mut Stepper, sequence: &mut Sequence<'_>) -> Result<Vec<u32>> {
    let mut text = Vec::new();
    for _ in 0..TOKENS {
        stepper.run(|| sequence.advance())?;
        text.extend(sequence.token()?);
    }
    Ok(text)
}

fn read_later(stepper: &mut Stepper, sequence: &mut Sequence<'_>) -> Result<Vec<u32>> {
    let mut text = Vec::new();
    stepper.run(|| sequence.advance())?;
    for _ in 1..TOKENS {
        let previous = stepper.read_later(&sequence.input)?;
        stepper.run(|| sequence.advance())?;
        text.extend(previous.to_vec::<u32>()?);
    }
    text.extend(stepper.read_later(&sequence.input)?.to_vec::<u32>()?);
    Ok(text)
}
