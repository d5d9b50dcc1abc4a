//! What is to be generated, and how that went.

use std::fmt;
use std::time::Duration;

use candle_core::{DType, Device};
use cuda_graph_candle::decode::{Sampling, Stop};

use crate::checkpoint::Checkpoint;

pub struct Job {
    pub checkpoint: Checkpoint,
    pub prompt: Vec<u32>,
    pub max_tokens: usize,
    pub sampling: Sampling,
    pub dtype: DType,
    pub device: Device,
}

impl Job {
    /// How many positions the text may take.
    pub fn capacity(&self) -> usize {
        let wanted = self.prompt.len().saturating_add(self.max_tokens);
        wanted.min(self.checkpoint.config.max_positions())
    }
}

pub struct Outcome {
    pub prompt_tokens: usize,
    pub new_tokens: usize,
    pub stop: Option<Stop>,
    /// The time until the first token.
    pub reading: Duration,
    /// The time for all the others.
    pub writing: Duration,
}

impl Outcome {
    /// Tokens a second, unless there was only the one that comes with the prompt.
    pub fn speed(&self) -> Option<f64> {
        let count = self.new_tokens;
        (count > 1).then(|| (count - 1) as f64 / self.writing.as_secs_f64())
    }
}

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let end = match self.stop {
            Some(Stop::EndToken) => "an end token",
            Some(Stop::CacheFull) => "the end of the model's context",
            _ => "--max-tokens",
        };
        let (count, time) = (self.prompt_tokens, self.reading);
        writeln!(f, "Prompt tokens: {count}, read in {time:.1?}.")?;
        write!(f, "New tokens: {}, up to {end}", self.new_tokens)?;
        match self.speed() {
            Some(speed) => write!(f, ", at {speed:.1} tokens a second."),
            None => write!(f, "."),
        }
    }
}
