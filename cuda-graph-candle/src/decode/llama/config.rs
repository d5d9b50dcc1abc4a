//! A Llama's `config.json`, read as transformers reads it.

use std::collections::BTreeMap;
use std::fmt::Display;

use serde::Deserialize;
use serde::de::IgnoredAny;

use super::must_be;
use super::rotary::{self, Rope};
use crate::Result;
use crate::decode::AttentionConfig;
use crate::decode::kernel::MAX_GRID;

/// A Llama's `config.json`, to be read with serde. [`Llama::load`](super::Llama::load) checks it.
///
/// A key that is left out has the default that transformers gives it.
#[derive(Clone, Debug, Deserialize)]
pub struct LlamaConfig {
    #[serde(default = "number::<4096>")]
    pub(super) hidden_size: usize,
    #[serde(default = "number::<11_008>")]
    pub(super) intermediate_size: usize,
    #[serde(default = "number::<32_000>")]
    pub(super) vocab_size: usize,
    #[serde(default = "number::<32>")]
    pub(super) num_hidden_layers: usize,
    #[serde(default = "number::<32>")]
    num_attention_heads: usize,
    num_key_value_heads: Option<usize>,
    head_dim: Option<usize>,
    #[serde(default = "number::<2048>")]
    max_position_embeddings: usize,
    #[serde(default = "default_epsilon")]
    pub(super) rms_norm_eps: f64,
    pub(super) tie_word_embeddings: Option<bool>,
    /// An explicit `null` means that there is none.
    #[serde(default = "default_end_token")]
    eos_token_id: Option<EndTokens>,

    pub(super) rope_theta: Option<f32>,
    pub(super) rope_scaling: Option<Rope>,
    /// Newer files have this in place of the two above.
    pub(super) rope_parameters: Option<Rope>,
    pub(super) original_max_position_embeddings: Option<f32>,
    pub(super) partial_rotary_factor: Option<f32>,

    // These are read only to refuse them.
    model_type: Option<String>,
    hidden_act: Option<String>,
    attention_bias: Option<bool>,
    mlp_bias: Option<bool>,
    is_causal: Option<bool>,
    sliding_window: Option<usize>,
    attention_chunk_size: Option<usize>,
    layer_types: Option<Vec<String>>,
    per_layer_config: Option<BTreeMap<String, IgnoredAny>>,
    quantization_config: Option<IgnoredAny>,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(
    untagged,
    expecting = "`eos_token_id` must be a token or a list of tokens"
)]
enum EndTokens {
    One(u32),
    Several(Vec<u32>),
}

fn number<const N: usize>() -> usize {
    N
}

fn default_epsilon() -> f64 {
    1e-6
}

fn default_end_token() -> Option<EndTokens> {
    Some(EndTokens::One(2))
}

impl LlamaConfig {
    /// The tokens that end a text. Those of a `generation_config.json` take their place.
    pub fn end_tokens(&self) -> &[u32] {
        match &self.eos_token_id {
            None => &[],
            Some(EndTokens::One(token)) => std::slice::from_ref(token),
            Some(EndTokens::Several(tokens)) => tokens,
        }
    }

    /// The longest sequence that the model was made for.
    pub fn max_positions(&self) -> usize {
        self.max_position_embeddings
    }

    /// Refuses what would give other results than transformers, or does not fit the kernels.
    pub(super) fn check(&self) -> Result<()> {
        self.check_architecture()?;
        self.check_numbers()
    }

    fn check_architecture(&self) -> Result<()> {
        only("`model_type`", self.model_type.as_deref(), "llama")?;
        // Swish is another name for SiLU.
        let activation = self.hidden_act.as_deref().filter(|&name| name != "swish");
        only("`hidden_act`", activation, "silu")?;
        only("`attention_bias`", self.attention_bias, false)?;
        only("`mlp_bias`", self.mlp_bias, false)?;
        only("`is_causal`", self.is_causal, true)?;
        for kind in self.layer_types.iter().flatten() {
            only("`layer_types`", Some(kind.as_str()), "full_attention")?;
        }
        for (key, window) in [
            ("`sliding_window`", self.sliding_window),
            ("`attention_chunk_size`", self.attention_chunk_size),
        ] {
            if let Some(window) = window.filter(|&window| window < self.max_positions()) {
                return Err(must_be(key, "at least the whole context", window));
            }
        }
        if (self.per_layer_config.as_ref()).is_some_and(|layers| !layers.is_empty()) {
            return Err(must_be("`per_layer_config`", "empty", "layers that differ"));
        }
        if self.quantization_config.is_some() {
            return Err(must_be(
                "`quantization_config`",
                "absent",
                "set for quantized weights",
            ));
        }
        Ok(())
    }

    fn check_numbers(&self) -> Result<()> {
        for (key, size, most) in [
            ("`hidden_size`", self.hidden_size, 1 << 20),
            ("`intermediate_size`", self.intermediate_size, 1 << 20),
            ("`vocab_size`", self.vocab_size, 1 << 23),
            ("`num_hidden_layers`", self.num_hidden_layers, MAX_GRID),
            ("`num_attention_heads`", self.num_attention_heads, MAX_GRID),
        ] {
            if !(1..=most).contains(&size) {
                return Err(must_be(key, format_args!("from 1 to {most}"), size));
            }
        }
        for (key, width) in [
            ("`hidden_size`", self.hidden_size),
            ("`intermediate_size`", self.intermediate_size),
        ] {
            if !width.is_multiple_of(8) {
                return Err(must_be(key, "a multiple of 8", width));
            }
        }
        positive("`max_position_embeddings`", self.max_positions() as f32)?;
        positive("`rms_norm_eps`", self.rms_norm_eps as f32).map(drop)
    }

    /// Takes a config that has passed [`check`](Self::check).
    pub(super) fn attention(&self) -> Result<AttentionConfig> {
        let heads = self.num_attention_heads;
        let size = self.head_dim.unwrap_or(self.hidden_size / heads);
        let kv_heads = self.num_key_value_heads.unwrap_or(heads);
        if !heads.is_multiple_of(kv_heads) {
            let expected = format_args!("a divisor of {heads}");
            return Err(must_be("`num_key_value_heads`", expected, kv_heads));
        }
        let attention = AttentionConfig::new(self.num_hidden_layers, heads, kv_heads, size);
        attention.check()?;
        let attention = attention.rotary(rotary::frequencies(self, size)?);
        attention.check().map(|()| attention)
    }
}

/// Refuses a key that is given, and is not `expected`.
pub(super) fn only<T: PartialEq + Display>(
    key: &'static str,
    found: Option<T>,
    expected: T,
) -> Result<()> {
    match found {
        Some(other) if other != expected => Err(must_be(key, expected, other)),
        _ => Ok(()),
    }
}

pub(super) fn positive(key: &'static str, value: f32) -> Result<f32> {
    if value.is_normal() && value > 0.0 {
        return Ok(value);
    }
    Err(must_be(key, "positive and finite", value))
}
