//! The frequencies of a Llama's rotary embedding.

use std::f32::consts::TAU;

use serde::Deserialize;
use serde::de::IgnoredAny;

use super::config::{LlamaConfig, only, positive};
use super::must_be;
use crate::Result;

/// The value of `rope_scaling` or `rope_parameters`.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
pub(super) struct Rope {
    rope_type: Option<String>,
    #[serde(rename = "type")]
    older_type: Option<String>,
    rope_theta: Option<f32>,
    partial_rotary_factor: Option<f32>,
    factor: Option<f32>,
    low_freq_factor: Option<f32>,
    high_freq_factor: Option<f32>,
    original_max_position_embeddings: Option<f32>,
    /// Present if there are parameters for each type of layer.
    full_attention: Option<IgnoredAny>,
}

/// One frequency for each pair of a head's `size` elements.
pub(super) fn frequencies(config: &LlamaConfig, size: usize) -> Result<Vec<f32>> {
    // As in transformers, a `rope_scaling` that is not empty replaces all of `rope_parameters`.
    let empty = Rope::default();
    let scaling = config.rope_scaling.as_ref().filter(|&rope| *rope != empty);
    let rope = (scaling.or(config.rope_parameters.as_ref())).unwrap_or(&empty);
    if rope.full_attention.is_some() {
        let found = "given for each type of layer";
        return Err(must_be(
            "`rope_parameters`",
            "the same for all layers",
            found,
        ));
    }
    let share = rope.partial_rotary_factor.or(config.partial_rotary_factor);
    only("`partial_rotary_factor`", share, 1.0)?;
    let theta = rope.rope_theta.or(config.rope_theta).unwrap_or(10_000.0);
    let theta = positive("`rope_theta`", theta)?;
    let plain = |pair| 1.0 / theta.powf((2 * pair) as f32 / size as f32);
    (0..size / 2)
        .map(|pair| rope.scale(plain(pair), config))
        .collect()
}

impl Rope {
    fn scale(&self, frequency: f32, config: &LlamaConfig) -> Result<f32> {
        let given = |key, value: Option<f32>| {
            positive(
                key,
                value.ok_or_else(|| must_be(key, "a number", "missing"))?,
            )
        };
        let slowed = || given("the rotary `factor`", self.factor).map(|factor| frequency / factor);
        match self.rope_type.as_deref().or(self.older_type.as_deref()) {
            // Dynamic scaling starts beyond `max_position_embeddings`, where no cache reaches.
            None | Some("default" | "dynamic") => Ok(frequency),
            Some("linear") => slowed(),
            // Pairs that turned often within the original context keep their speed.
            Some("llama3") => {
                let low = given("`low_freq_factor`", self.low_freq_factor)?;
                let high = given("`high_freq_factor`", self.high_freq_factor)?;
                let context = (config.original_max_position_embeddings)
                    .or(self.original_max_position_embeddings)
                    .unwrap_or(config.max_positions() as f32);
                let context = positive("`original_max_position_embeddings`", context)?;
                let kept = match context * frequency / TAU {
                    turns if turns < low => 0.0,
                    turns if turns >= high => 1.0,
                    turns => (turns - low) / (high - low),
                };
                Ok(kept * frequency + (1.0 - kept) * slowed()?)
            }
            Some(other) => {
                let expected = "default, linear, dynamic or llama3";
                Err(must_be("`rope_type`", expected, other))
            }
        }
    }
}
