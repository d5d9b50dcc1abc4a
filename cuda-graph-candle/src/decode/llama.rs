//! The Llama architecture, built from this module's public blocks alone.

use std::f32::consts::TAU;

use candle_core::{DType, Device, IndexOp, Tensor};
use candle_nn::VarBuilder;
use serde::Deserialize;

use super::{AttentionConfig, KvCache, Linear, Model, check};
use crate::Result;

/// A Llama's `config.json`, to be read with serde. [`Llama::load`] checks it.
#[derive(Clone, Debug, Deserialize)]
pub struct LlamaConfig {
    hidden_size: usize,
    intermediate_size: usize,
    vocab_size: usize,
    num_hidden_layers: usize,
    num_attention_heads: usize,
    num_key_value_heads: Option<usize>,
    head_dim: Option<usize>,
    max_position_embeddings: usize,
    rms_norm_eps: f64,
    rope_theta: Option<f32>,
    rope_scaling: Option<Rope>,
    /// Newer files have this in place of the two above.
    rope_parameters: Option<Rope>,
    tie_word_embeddings: Option<bool>,
    attention_bias: Option<bool>,
    mlp_bias: Option<bool>,
    hidden_act: Option<String>,
    model_type: Option<String>,
    eos_token_id: Option<EndTokens>,
}

#[derive(Clone, Debug, Default, Deserialize)]
struct Rope {
    rope_type: Option<String>,
    #[serde(rename = "type")]
    older_type: Option<String>,
    rope_theta: Option<f32>,
    factor: Option<f32>,
    low_freq_factor: Option<f32>,
    high_freq_factor: Option<f32>,
    original_max_position_embeddings: Option<f32>,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(untagged)]
enum EndTokens {
    One(u32),
    Several(Vec<u32>),
}

impl LlamaConfig {
    /// The tokens that end a text.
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

    /// Refuses what would load, but give other results than the model's authors meant.
    fn check(&self) -> Result<()> {
        for (what, found, expected) in [
            ("`model_type`", &self.model_type, "llama"),
            ("`hidden_act`", &self.hidden_act, "silu"),
        ] {
            if let Some(other) = found.as_ref().filter(|&found| found != expected) {
                return Err(check::invalid(what, expected, other));
            }
        }
        if self.attention_bias == Some(true) || self.mlp_bias == Some(true) {
            return Err(check::invalid(
                "`attention_bias` and `mlp_bias`",
                false,
                true,
            ));
        }
        check::within("`hidden_size`", self.hidden_size, 1..=1 << 20)?;
        check::within("`intermediate_size`", self.intermediate_size, 1..=1 << 20)?;
        check::within("`vocab_size`", self.vocab_size, 1..=1 << 23)
    }

    fn attention(&self) -> Result<AttentionConfig> {
        let heads = self.num_attention_heads;
        let size = (self.head_dim).unwrap_or(self.hidden_size / heads.max(1));
        let kv_heads = self.num_key_value_heads.unwrap_or(heads);
        let attention = AttentionConfig::new(self.num_hidden_layers, heads, kv_heads, size);
        attention.check()?;

        let rope = self.rope_parameters.as_ref().or(self.rope_scaling.as_ref());
        let rope = rope.cloned().unwrap_or_default();
        let theta = rope.rope_theta.or(self.rope_theta).unwrap_or(10_000.0);
        let frequency = |pair| rope.scale(1.0 / theta.powf((2 * pair) as f32 / size as f32));
        let frequencies = (0..size / 2).map(frequency).collect::<Result<Vec<_>>>()?;
        let attention = attention.rotary(frequencies);
        attention.check().map(|()| attention)
    }
}

impl Rope {
    fn scale(&self, frequency: f32) -> Result<f32> {
        let given = |value: Option<f32>, what| {
            value.ok_or_else(|| check::invalid(what, "a number", "missing"))
        };
        let slowed = || given(self.factor, "the rotary `factor`").map(|by| frequency / by);
        match self.rope_type.as_deref().or(self.older_type.as_deref()) {
            None | Some("default") => Ok(frequency),
            Some("linear") => slowed(),
            // Pairs that turned often within the original context keep their speed.
            Some("llama3") => {
                let low = given(self.low_freq_factor, "`low_freq_factor`")?;
                let high = given(self.high_freq_factor, "`high_freq_factor`")?;
                let context = self.original_max_position_embeddings;
                let turns = given(context, "`original_max_position_embeddings`")? * frequency / TAU;
                let kept = ((turns - low) / (high - low)).clamp(0.0, 1.0);
                Ok(kept * frequency + (1.0 - kept) * slowed()?)
            }
            Some(other) => {
                let expected = "default, linear or llama3";
                Err(check::invalid("`rope_type`", expected, other))
            }
        }
    }
}

/// A Llama-architecture model, such as Llama 2 and 3 or SmolLM2, with five kernels to a layer.
#[derive(Clone, Debug)]
pub struct Llama {
    embeddings: Linear,
    layers: Vec<Layer>,
    head: Linear,
    attention: AttentionConfig,
    max_positions: usize,
    dtype: DType,
    device: Device,
}

impl Llama {
    /// Loads weights with Hugging Face's names, in the type and on the device of `weights`.
    pub fn load(weights: &VarBuilder, config: &LlamaConfig) -> Result<Self> {
        config.check()?;
        let attention = config.attention()?;
        let shape = (config.vocab_size, config.hidden_size);
        let table = weights.get(shape, "model.embed_tokens.weight")?;
        let gains = weights.get(config.hidden_size, "model.norm.weight")?;
        let head = |weight| {
            let head = Linear::joined(&[weight]).rms_norm(&gains, config.rms_norm_eps);
            head.build()
        };
        let (embeddings, head) = if config.tie_word_embeddings == Some(true) {
            let both = head(&table)?;
            (both.clone(), both)
        } else {
            let own = weights.get(shape, "lm_head.weight")?;
            (Linear::joined(&[&table]).build()?, head(&own)?)
        };
        let layer = |index| Layer::load(&weights.pp("model.layers").pp(index), config, &attention);
        Ok(Self {
            embeddings,
            layers: ((0..config.num_hidden_layers).map(layer)).collect::<Result<_>>()?,
            head,
            attention,
            max_positions: config.max_positions(),
            dtype: weights.dtype(),
            device: weights.device().clone(),
        })
    }

    /// An empty cache for `rows` sequences of up to `capacity` tokens each.
    pub fn cache(&self, rows: usize, capacity: usize) -> Result<KvCache> {
        check::within("the capacity", capacity, 1..=self.max_positions)?;
        KvCache::new(&self.attention, rows, capacity, self.dtype, &self.device)
    }
}

impl Model for Llama {
    fn forward(&self, tokens: &Tensor, cache: &KvCache) -> candle_core::Result<Tensor> {
        let (_, count) = tokens.dims2()?;
        let mut x = self.embeddings.embed(tokens)?;
        for (index, layer) in self.layers.iter().enumerate() {
            let mixed = cache.attend(index, &layer.qkv.forward(&x)?)?;
            x = layer.output.forward_onto(&mixed, &x)?;
            x = layer.down.forward_onto(&layer.gate_up.forward(&x)?, &x)?;
        }
        let logits = self.head.forward(&x.i((.., count - 1))?)?;
        cache.advance(count)?;
        Ok(logits)
    }
}

#[derive(Clone, Debug)]
struct Layer {
    qkv: Linear,
    output: Linear,
    gate_up: Linear,
    down: Linear,
}

impl Layer {
    fn load(
        weights: &VarBuilder,
        config: &LlamaConfig,
        attention: &AttentionConfig,
    ) -> Result<Self> {
        let (hidden, inner) = (config.hidden_size, config.intermediate_size);
        let queries = attention.heads * attention.head_size;
        let keys = attention.kv_heads * attention.head_size;
        let matrix = |name, shape: (usize, usize)| weights.pp(name).get(shape, "weight");
        let gains = |name| weights.pp(name).get(hidden, "weight");
        let qkv = Linear::joined(&[
            &matrix("self_attn.q_proj", (queries, hidden))?,
            &matrix("self_attn.k_proj", (keys, hidden))?,
            &matrix("self_attn.v_proj", (keys, hidden))?,
        ]);
        let gate_up = Linear::gated(
            &matrix("mlp.gate_proj", (inner, hidden))?,
            &matrix("mlp.up_proj", (inner, hidden))?,
        );
        let epsilon = config.rms_norm_eps;
        Ok(Self {
            qkv: qkv.rms_norm(&gains("input_layernorm")?, epsilon).build()?,
            output: Linear::joined(&[&matrix("self_attn.o_proj", (hidden, queries))?]).build()?,
            gate_up: (gate_up.rms_norm(&gains("post_attention_layernorm")?, epsilon)).build()?,
            down: Linear::joined(&[&matrix("mlp.down_proj", (hidden, inner))?]).build()?,
        })
    }
}
