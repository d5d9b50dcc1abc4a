//! Finds a Llama's tensors as transformers does, and refuses those that the model would ignore.
//!
//! A `VarBuilder` cannot list its tensors, so the unwanted ones are asked for by name.

use candle_core::{Shape, Tensor};
use candle_nn::VarBuilder;

use super::{LlamaConfig, must_be};
use crate::Result;

/// What the usual quantization formats store beside a weight, or in its place.
const QUANTIZED: [&str; 9] = [
    "weight_scale",
    "weight_scale_inv",
    "weight_packed",
    "weight.absmax",
    "scale_weight",
    "scale",
    "scales",
    "qweight",
    "SCB",
];

/// What related architectures add to a layer.
const FOREIGN: [&str; 5] = [
    "self_attn.q_norm.weight",
    "self_attn.k_norm.weight",
    "self_attn.sinks",
    "pre_feedforward_layernorm.weight",
    "post_feedforward_layernorm.weight",
];

pub(super) struct Tensors<'a> {
    /// Everything but the output layer.
    pub(super) body: VarBuilder<'a>,
    head: VarBuilder<'a>,
    /// Whether the backend makes up any tensor that it is asked for, as `VarBuilder::zeros` does.
    is_made_up: bool,
}

impl<'a> Tensors<'a> {
    pub(super) fn new(weights: &VarBuilder<'a>) -> Self {
        let mut tensors = Self {
            body: weights.pp("model"),
            head: weights.pp("lm_head"),
            is_made_up: weights.contains_tensor("in_no_checkpoint.weight"),
        };
        // A model that was saved without its output layer has no prefix.
        if tensors.has(weights, "norm.weight") && !tensors.has(&tensors.body, "norm.weight") {
            tensors.body = weights.clone();
        }
        tensors
    }

    /// The embeddings, and the weight of the output layer unless it is the same.
    pub(super) fn vocabulary(&self, config: &LlamaConfig) -> Result<(Tensor, Option<Tensor>)> {
        let embeddings = self.body.pp("embed_tokens");
        let load = |module| self.weight(module, (config.vocab_size, config.hidden_size));
        if config.tie_word_embeddings != Some(true) {
            return Ok((load(&embeddings)?, Some(load(&self.head)?)));
        }
        if !self.has(&self.head, "weight") {
            return Ok((load(&embeddings)?, None));
        }
        if !self.has(&embeddings, "weight") {
            return Ok((load(&self.head)?, None));
        }
        // transformers unties the two if both are stored, and they differ.
        let (table, output) = (load(&embeddings)?, load(&self.head)?);
        let rows_differ = table.ne(&output)?.max(1)?.to_vec1::<u8>()?;
        Ok((table, rows_differ.contains(&1).then_some(output)))
    }

    pub(super) fn layer(&self, index: usize) -> Result<VarBuilder<'a>> {
        let layer = self.body.pp("layers").pp(index);
        self.refuse(&layer, &FOREIGN, "is of another architecture")?;
        Ok(layer)
    }

    /// The weight of `module`, which must be all that there is to it.
    pub(super) fn weight(&self, module: &VarBuilder, shape: impl Into<Shape>) -> Result<Tensor> {
        self.refuse(module, &QUANTIZED, "belongs to a quantized weight")?;
        self.refuse(module, &["bias"], "is a bias")?;
        Ok(module.get(shape, "weight")?)
    }

    fn refuse(&self, module: &VarBuilder, names: &[&str], problem: &str) -> Result<()> {
        let Some(name) = names.iter().find(|name| self.has(module, name)) else {
            return Ok(());
        };
        let found = format!("`{}`, which {problem}", module.pp(name).prefix());
        Err(must_be("each tensor", "a plain Llama's", found))
    }

    fn has(&self, module: &VarBuilder, name: &str) -> bool {
        !self.is_made_up && module.contains_tensor(name)
    }
}
