//! Generates with `decode`'s Llama, whose step has a fixed shape and loops on the GPU.

use std::io::Write;
use std::time::Instant;

use anyhow::Result;
use candle_nn::VarBuilder;
use cuda_graph_candle::decode::{Generator, GeneratorOptions, Llama};

use crate::job::{Job, Outcome};
use crate::text::TextWriter;

/// Writes the text to `out`, and returns the figures.
pub fn run(job: &Job, out: impl Write) -> Result<String> {
    let (checkpoint, device) = (&job.checkpoint, &job.device);
    let weights = VarBuilder::from_tensors(checkpoint.tensors()?, job.dtype, device);
    let model = Llama::load(&weights, &checkpoint.config)?;
    drop(weights);
    let options = GeneratorOptions::default()
        .sampling(job.sampling)
        .end_tokens(checkpoint.end_tokens())
        .chunk(if device.is_cuda() { 16 } else { 1 });
    let mut generator = Generator::new(device, &model, model.cache(1, job.capacity())?, &options)?;

    let began = Instant::now();
    generator.start(&[&job.prompt], job.max_tokens)?;
    let reading = began.elapsed();
    let (mut text, mut count) = (TextWriter::new(&checkpoint.tokenizer, out), 0);
    while let Some(chunk) = generator.next_chunk()? {
        text.write(&chunk[0])?;
        count += chunk[0].len();
    }
    let outcome = Outcome {
        prompt_tokens: job.prompt.len(),
        new_tokens: count,
        stop: generator.stops()[0],
        reading,
        writing: began.elapsed() - reading,
    };
    text.finish()?;
    Ok(format!("{outcome}\n{}", generator.report()))
}
