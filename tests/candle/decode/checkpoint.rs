//! `Llama::load` computes what transformers does with a checkpoint, or refuses it.

use std::collections::HashMap;

use anyhow::Result;
use candle_core::{DType, Device, Tensor};
use candle_nn::{VarBuilder, VarMap};
use cuda_graph_candle::Error;
use cuda_graph_candle::decode::{Llama, LlamaConfig, Model};
use cuda_graph_tests::models::{configs, tokens, weights};
use serde_json::{Value, json};

use super::{assert_refused, values};

on_each_device!(tied_weights_load_however_they_are_stored);

const EMBEDDINGS: &str = "model.embed_tokens.weight";
const HEAD: &str = "lm_head.weight";

/// A small Llama with an output layer of its own.
#[derive(Clone)]
struct Checkpoint {
    config: Value,
    tensors: HashMap<String, Tensor>,
    device: Device,
}

impl Checkpoint {
    fn new(device: &Device) -> Result<Self> {
        let mut config = configs::llama_json(&configs::small_llama());
        config["tie_word_embeddings"] = json!(false);
        // A `VarMap` learns the names and shapes from the model.
        let names = VarMap::new();
        let blank = VarBuilder::from_varmap(&names, DType::F32, &Device::Cpu);
        Llama::load(&blank, &serde_json::from_value(config.clone())?)?;
        let (seeded, mut tensors) = (weights(DType::F32, &Device::Cpu), HashMap::new());
        for (name, blank) in names.data().lock().unwrap().iter() {
            tensors.insert(name.clone(), seeded.get(blank.shape(), name)?);
        }
        Ok(Self {
            config,
            tensors,
            device: device.clone(),
        })
    }

    fn with(&self, keys: Value) -> Self {
        let mut changed = self.clone();
        for (key, value) in keys.as_object().unwrap() {
            changed.config[key] = value.clone();
        }
        changed
    }

    fn with_copy(&self, from: &str, to: &str) -> Self {
        let mut changed = self.clone();
        (changed.tensors).insert(to.into(), self.tensors[from].clone());
        changed
    }

    /// Leaves out a key or a tensor.
    fn without(&self, name: &str) -> Self {
        let mut changed = self.clone();
        changed.config.as_object_mut().unwrap().remove(name);
        changed.tensors.remove(name);
        changed
    }

    fn config(&self) -> LlamaConfig {
        serde_json::from_value(self.config.clone()).unwrap()
    }

    fn load(&self) -> cuda_graph_candle::Result<Llama> {
        let weights = VarBuilder::from_tensors(self.tensors.clone(), DType::F32, &self.device);
        Llama::load(&weights, &self.config())
    }

    fn logits(&self) -> Result<Vec<f32>> {
        let model = self.load()?;
        let text = tokens(0, (1, 9), configs::VOCABULARY, &self.device)?;
        values(&model.forward(&text, &model.cache(1, 9)?)?)
    }

    #[track_caller]
    fn assert_refused(&self, words: &str) {
        let result = self.load();
        let is_typed = matches!(result, Err(Error::Invalid { .. } | Error::HeadSize { .. }));
        assert!(is_typed, "expected {words:?}, but got {:?}", result.err());
        assert_refused(result, words);
        assert_refused(self.load(), "`Stepper`");
    }
}

fn tied_weights_load_however_they_are_stored(device: &Device) -> Result<()> {
    let untied = Checkpoint::new(device)?;
    let expected = untied.with_copy(EMBEDDINGS, HEAD).logits()?;
    let tied = untied.with(json!({"tie_word_embeddings": true}));
    let both = tied.with_copy(EMBEDDINGS, HEAD);
    for stored in [both.without(HEAD), both.without(EMBEDDINGS), both] {
        super::ensure_close(&Tensor::new(stored.logits()?, &Device::Cpu)?, &expected)?;
    }
    // Two that differ are not tied.
    assert_eq!(tied.logits()?, untied.logits()?);
    assert_ne!(tied.logits()?, expected);
    assert_refused(untied.without(HEAD).load(), HEAD);
    Ok(())
}

#[test]
fn a_model_that_was_saved_without_its_output_layer_loads_if_tied() -> Result<()> {
    let tied = Checkpoint::new(&Device::Cpu)?.with(json!({"tie_word_embeddings": true}));
    let mut bare = tied.without(HEAD);
    let expected = bare.logits()?;
    let unprefixed = |(name, tensor): (String, _)| (name.replace("model.", ""), tensor);
    bare.tensors = bare.tensors.into_iter().map(unprefixed).collect();
    assert_eq!(bare.logits()?, expected);
    Ok(())
}

#[test]
fn missing_keys_have_the_defaults_of_transformers() -> Result<()> {
    let stated = Checkpoint::new(&Device::Cpu)?.with(json!({
        "rms_norm_eps": 1e-6, "rope_theta": 10_000, "eos_token_id": null,
    }));
    let bare = (stated.without("rms_norm_eps").without("rope_theta"))
        .without("max_position_embeddings")
        .without("tie_word_embeddings")
        .without("eos_token_id");
    assert_eq!(bare.logits()?, stated.logits()?);
    assert_eq!(bare.config().max_positions(), 2048);
    assert_eq!(bare.config().end_tokens(), [2]);
    assert!(stated.config().end_tokens().is_empty());
    Ok(())
}

#[test]
fn the_rotary_keys_have_the_precedence_of_transformers() -> Result<()> {
    let checkpoint = Checkpoint::new(&Device::Cpu)?;
    let logits = |keys| checkpoint.with(keys).logits();
    let newer = json!({"rope_type": "default", "rope_theta": 50.0});
    let linear = json!({"type": "linear", "factor": 4.0});
    let (plain, fast) = (checkpoint.logits()?, logits(json!({"rope_theta": 50}))?);
    let scaled = logits(json!({"rope_scaling": linear}))?;
    assert!(plain != fast && plain != scaled);
    for (keys, expected) in [
        (json!({"rope_parameters": newer}), &fast),
        (json!({"rope_parameters": linear}), &scaled),
        (
            json!({"rope_parameters": newer, "rope_scaling": linear}),
            &scaled,
        ),
        (json!({"rope_parameters": newer, "rope_scaling": {}}), &fast),
        (
            json!({"rope_parameters": newer, "rope_scaling": null}),
            &fast,
        ),
        (
            json!({"rope_scaling": {"type": "dynamic", "factor": 2}}),
            &plain,
        ),
    ] {
        assert_eq!(&logits(keys.clone())?, expected, "{keys}");
    }
    Ok(())
}

#[test]
fn what_does_not_change_the_result_is_accepted() -> Result<()> {
    let checkpoint = Checkpoint::new(&Device::Cpu)?;
    let keys = json!({
        "hidden_act": "swish", "quantization_config": null, "sliding_window": 256,
        "layer_types": ["full_attention", "full_attention"], "partial_rotary_factor": 1.0,
        "pretraining_tp": 2, "torch_dtype": "bfloat16",
    });
    let stale = "model.layers.0.self_attn.rotary_emb.inv_freq";
    let changed = checkpoint.with(keys).with_copy(HEAD, stale);
    assert_eq!(changed.logits()?, checkpoint.logits()?);
    Ok(())
}

#[test]
fn a_config_that_cannot_be_honoured_is_refused() -> Result<()> {
    let checkpoint = Checkpoint::new(&Device::Cpu)?;
    for (key, value) in [
        ("model_type", json!("qwen2")),
        ("hidden_act", json!("gelu")),
        ("attention_bias", json!(true)),
        ("mlp_bias", json!(true)),
        ("is_causal", json!(false)),
        ("quantization_config", json!({"quant_method": "fp8"})),
        ("sliding_window", json!(255)),
        ("attention_chunk_size", json!(8)),
        ("layer_types", json!(["sliding_attention"])),
        ("per_layer_config", json!({"1": {}})),
        ("partial_rotary_factor", json!(0.5)),
        ("rope_parameters", json!({"full_attention": {}})),
        ("rope_theta", json!(0)),
        ("rms_norm_eps", json!(-1)),
        ("head_dim", json!(20)),
        ("hidden_size", json!(68)),
        ("num_attention_heads", json!(0)),
        ("num_key_value_heads", json!(0)),
        ("num_hidden_layers", json!(usize::MAX)),
        ("max_position_embeddings", json!(0)),
        ("vocab_size", json!(0)),
    ] {
        (checkpoint.with(json!({key: value}))).assert_refused(&format!("`{key}`"));
    }
    for (scaling, words) in [
        (json!({"type": "yarn"}), "not yarn"),
        (json!({"type": "linear"}), "`factor`"),
        (json!({"type": "linear", "factor": 0}), "`factor`"),
        (json!({"type": "llama3", "factor": 8}), "`low_freq_factor`"),
    ] {
        (checkpoint.with(json!({"rope_scaling": scaling}))).assert_refused(words);
    }
    assert_refused(checkpoint.load()?.cache(1, 257), "to 256");
    Ok(())
}

#[test]
fn a_tensor_that_would_be_ignored_is_refused() -> Result<()> {
    let checkpoint = Checkpoint::new(&Device::Cpu)?;
    for name in [
        "model.layers.1.mlp.down_proj.weight_scale",
        "model.layers.0.self_attn.q_proj.weight_scale_inv",
        "model.layers.0.self_attn.k_proj.bias",
        "model.layers.1.self_attn.q_norm.weight",
        "model.norm.bias",
        "lm_head.weight_scale",
    ] {
        checkpoint.with_copy(HEAD, name).assert_refused(name);
    }
    Ok(())
}
