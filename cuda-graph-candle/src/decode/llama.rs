//! The Llama architecture, built from this module's public blocks alone.

mod config;
mod rotary;
mod tensors;

use std::fmt::Display;

use candle_core::{DType, Device, IndexOp, Tensor};
use candle_nn::VarBuilder;

pub use self::config::LlamaConfig;
use self::tensors::Tensors;
use super::{AttentionConfig, KvCache, Linear, Model, check};
use crate::{Error, Result};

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
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`] or [`Error::HeadSize`] names a key or a tensor with which this model would
    /// not compute what transformers does. [`Stepper`](crate::Stepper) runs any of candle's own
    /// models instead. A missing or misshapen tensor is an [`Error::Candle`].
    pub fn load(weights: &VarBuilder, config: &LlamaConfig) -> Result<Self> {
        config.check()?;
        let attention = config.attention()?;
        let tensors = Tensors::new(weights);
        let (table, output) = tensors.vocabulary(config)?;
        let gains = tensors.weight(&tensors.body.pp("norm"), config.hidden_size)?;
        let head = Linear::joined(&[output.as_ref().unwrap_or(&table)]);
        let head = head.rms_norm(&gains, config.rms_norm_eps).build()?;
        let embeddings = match output {
            Some(_) => Linear::joined(&[&table]).build()?,
            None => head.clone(),
        };
        let layer = |index| Layer::load(&tensors, index, config, &attention);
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
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`] if `capacity` exceeds the model's context, and those of [`KvCache::new`].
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

/// Refuses a checkpoint, and says how else to run it.
fn must_be(what: &'static str, expected: impl Display, found: impl Display) -> Error {
    let remedy = "If candle has a model for this checkpoint, run that through `Stepper`";
    check::invalid(what, expected, format_args!("{found}. {remedy}"))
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
        tensors: &Tensors,
        index: usize,
        config: &LlamaConfig,
        attention: &AttentionConfig,
    ) -> Result<Self> {
        let (hidden, inner) = (config.hidden_size, config.intermediate_size);
        let queries = attention.heads * attention.head_size;
        let keys = attention.kv_heads * attention.head_size;
        let layer = tensors.layer(index)?;
        let matrix = |name, shape: (usize, usize)| tensors.weight(&layer.pp(name), shape);
        let gains = |name| tensors.weight(&layer.pp(name), hidden);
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
