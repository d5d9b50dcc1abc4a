//! Generates with candle's own Llama, unchanged, through a `Stepper`.

use std::io::{self, Write};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use candle_core::{DType, Tensor};
use candle_nn::VarBuilder;
use candle_transformers::models::llama::{Cache, Config, Llama};
use cuda_graph_candle::Stepper;
use cuda_graph_candle::decode::{Sampler, Stop};

use crate::job::{Job, Outcome};
use crate::stock_config;
use crate::text::TextWriter;

/// Writes the text to `out`, and returns the figures. On a GPU they include eager candle's speed.
pub fn run(job: &Job, out: impl Write) -> Result<String> {
    let model = Model::load(job)?;
    let mut stepper = Stepper::new(&job.device)?.optimized();
    if job.device.is_cuda() {
        // The first step of all is eager. A whole rehearsal then keeps compiling out of the speed.
        for tokens in [1, job.max_tokens] {
            model.generate(Some(&mut stepper), tokens, io::sink())?;
        }
    }
    let (tokens, outcome) = model.generate(Some(&mut stepper), job.max_tokens, out)?;
    let mut figures = format!("{outcome}\n");
    if job.device.is_cuda() {
        figures += &model.compare_with_eager(&tokens, &outcome)?;
        figures += &format!("{}\n", stepper.optimization());
    }
    Ok(format!("{figures}{}", stepper.report()))
}

struct Model<'a> {
    job: &'a Job,
    config: Config,
    llama: Llama,
}

impl<'a> Model<'a> {
    fn load(job: &'a Job) -> Result<Self> {
        let refusal = "candle's own Llama cannot run this model";
        let mut config = stock_config::read(&job.checkpoint.folder).context(refusal)?;
        let (length, context) = (job.prompt.len(), config.max_position_embeddings);
        ensure!(
            length <= context,
            "the prompt has {length} tokens, and the model's context only {context}"
        );
        ensure!(
            (job.prompt.iter()).all(|&token| (token as usize) < config.vocab_size),
            "the prompt has a token beyond the model's `vocab_size`"
        );
        // This sizes the table of rotary angles.
        config.max_position_embeddings = job.capacity();
        let mut tensors = job.checkpoint.tensors()?;
        stock_config::fit(&mut config, &mut tensors).context(refusal)?;
        let weights = VarBuilder::from_tensors(tensors, job.dtype, &job.device);
        let llama = Llama::load(weights, &config)?;
        Ok(Self { job, config, llama })
    }

    /// The ordinary loop of a candle program, in which only the call of the model is wrapped.
    fn generate(
        &self,
        mut stepper: Option<&mut Stepper>,
        max_tokens: usize,
        out: impl Write,
    ) -> Result<(Vec<u32>, Outcome)> {
        let Self { job, config, llama } = self;
        let mut cache = Cache::new(true, job.dtype, config, &job.device)?;
        // The sampler of the other loop, so that a seed means the same in both.
        let sampler = Sampler::new(job.sampling, 1, DType::F32, &job.device)?;
        let mut text = TextWriter::new(&job.checkpoint.tokenizer, out);
        let mut input = Tensor::new(&job.prompt[..], &job.device)?.unsqueeze(0)?;
        let (mut tokens, mut position) = (Vec::new(), 0);

        let (began, mut reading) = (Instant::now(), None);
        let stop = loop {
            if (tokens.last()).is_some_and(|last| job.checkpoint.end_tokens().contains(last)) {
                break Stop::EndToken;
            } else if tokens.len() == max_tokens {
                break Stop::TokenLimit;
            } else if position == config.max_position_embeddings {
                break Stop::CacheFull;
            }
            let mut step = || llama.forward(&input, position, &mut cache);
            let logits = match &mut stepper {
                Some(stepper) => stepper.run(step)?,
                None => step()?,
            };
            position += input.dim(1)?;
            input = sampler.sample(&logits)?;
            let token = input.reshape(())?.to_scalar()?;
            reading.get_or_insert_with(|| began.elapsed());
            tokens.push(token);
            text.write(&[token])?;
        };
        let reading = reading.unwrap_or_default();
        let outcome = Outcome {
            prompt_tokens: job.prompt.len(),
            new_tokens: tokens.len(),
            stop: Some(stop),
            reading,
            writing: began.elapsed() - reading,
        };
        text.finish()?;
        Ok((tokens, outcome))
    }

    /// Generates the text again without a `Stepper`, and returns a line on how the two compare.
    fn compare_with_eager(&self, tokens: &[u32], outcome: &Outcome) -> Result<String> {
        let (expected, eager) = self.generate(None, tokens.len(), io::sink())?;
        let (Some(speed), Some(eager)) = (outcome.speed(), eager.speed()) else {
            return Ok(String::new());
        };
        let text = match tokens.iter().zip(&expected).position(|(a, b)| a != b) {
            Some(index) => format!("The two texts part at token {}", index + 1),
            None => "Both give the same text".into(),
        };
        let gain = speed / eager;
        Ok(format!(
            "That is {gain:.1} times eager candle's {eager:.1} tokens a second. {text}.\n"
        ))
    }
}
