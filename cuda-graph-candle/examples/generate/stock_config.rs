//! Fits a checkpoint to candle's own Llama, or refuses it.
//!
//! That model ignores the keys and tensors that it does not know, and panics if a layer lacks one.

use std::collections::HashMap;

use anyhow::{Context, Result, bail, ensure};
use candle_core::Tensor;
use candle_transformers::models::llama::{Config, LlamaConfig};
use serde_json::{Map, Value, json};

use crate::folder::Folder;

const EMBEDDINGS: &str = "model.embed_tokens.weight";
const HEAD: &str = "lm_head.weight";

/// Reads `config.json`, with the defaults that transformers has.
pub fn read(folder: &Folder) -> Result<Config> {
    let mut keys = json!({
        "hidden_size": 4096, "intermediate_size": 11_008, "vocab_size": 32_000,
        "num_hidden_layers": 32, "num_attention_heads": 32,
        "max_position_embeddings": 2048, "rms_norm_eps": 1e-6,
    });
    for (key, value) in folder.json::<Map<_, _>>("config.json")? {
        if !value.is_null() && value != json!({}) {
            keys[key] = value;
        }
    }
    flatten_rotary(&mut keys)?;
    for (key, harmless) in [
        ("model_type", vec![json!("llama")]),
        ("hidden_act", vec![json!("silu"), json!("swish")]),
        ("is_causal", vec![json!(true)]),
        ("partial_rotary_factor", vec![json!(1), json!(1.0)]),
        ("quantization_config", vec![]),
        ("sliding_window", vec![]),
        ("attention_chunk_size", vec![]),
        ("per_layer_config", vec![]),
    ] {
        if let Some(value) = keys.get(key).filter(|value| !harmless.contains(value)) {
            bail!("it would ignore that `{key}` is {value}");
        }
    }
    let config = serde_json::from_value::<LlamaConfig>(keys)?.into_config(false);
    let heads = config.num_attention_heads;
    ensure!(
        heads > 0 && heads.is_multiple_of(config.num_key_value_heads),
        "`num_attention_heads` must be a positive multiple of `num_key_value_heads`"
    );
    Ok(config)
}

/// Rewrites the rotary keys in the one form that candle reads.
fn flatten_rotary(keys: &mut Value) -> Result<()> {
    let Some(mut rope) = (keys.get("rope_scaling").or(keys.get("rope_parameters"))).cloned() else {
        return Ok(());
    };
    ensure!(
        rope.get("full_attention").is_none(),
        "it has no `rope_parameters` for each type of layer"
    );
    for key in ["rope_theta", "partial_rotary_factor"] {
        if !rope[key].is_null() {
            keys[key] = rope[key].clone();
        }
    }
    keys["rope_scaling"] = match rope["rope_type"].as_str().or(rope["type"].as_str()) {
        // Dynamic scaling starts beyond the model's context.
        None | Some("default" | "dynamic") => Value::Null,
        Some("llama3") => {
            let key = "original_max_position_embeddings";
            let context = keys.get(key).or(rope.get(key));
            rope[key] = context.unwrap_or(&keys["max_position_embeddings"]).clone();
            rope["rope_type"] = "llama3".into();
            rope
        }
        Some(other) => bail!("it has no `rope_type` {other}"),
    };
    Ok(())
}

/// Ties the weights as transformers does, and checks that `tensors` are just what the model reads.
pub fn fit(config: &mut Config, tensors: &mut HashMap<String, Tensor>) -> Result<()> {
    if config.tie_word_embeddings && tensors.contains_key(HEAD) {
        if tensors.contains_key(EMBEDDINGS) {
            config.tie_word_embeddings = false;
        } else {
            let table = tensors.remove(HEAD);
            tensors.extend(table.map(|table| (EMBEDDINGS.into(), table)));
        }
    }
    let mut unread: HashMap<_, _> = tensors.iter().collect();
    // Older files store the rotary frequencies, which follow from the config.
    unread.retain(|name, _| !name.ends_with("rotary_emb.inv_freq"));
    let mut expect = |name: &str, shape: &[usize]| {
        let tensor = unread.remove(&name.to_owned());
        let found = (tensor.with_context(|| format!("`{name}` is missing"))?).dims();
        ensure!(found == shape, "`{name}` is {found:?}, not {shape:?}");
        Ok(())
    };
    let (hidden, inner) = (config.hidden_size, config.intermediate_size);
    let keys = hidden / config.num_attention_heads * config.num_key_value_heads;
    expect(EMBEDDINGS, &[config.vocab_size, hidden])?;
    expect("model.norm.weight", &[hidden])?;
    if !config.tie_word_embeddings {
        expect(HEAD, &[config.vocab_size, hidden])?;
    }
    for layer in 0..config.num_hidden_layers {
        for (module, shape) in [
            ("input_layernorm", &[hidden][..]),
            ("self_attn.q_proj", &[hidden, hidden]),
            ("self_attn.k_proj", &[keys, hidden]),
            ("self_attn.v_proj", &[keys, hidden]),
            ("self_attn.o_proj", &[hidden, hidden]),
            ("post_attention_layernorm", &[hidden]),
            ("mlp.gate_proj", &[inner, hidden]),
            ("mlp.up_proj", &[inner, hidden]),
            ("mlp.down_proj", &[hidden, inner]),
        ] {
            expect(&format!("model.layers.{layer}.{module}.weight"), shape)?;
        }
    }
    match unread.keys().min() {
        Some(name) => bail!("it would ignore the tensor `{name}`"),
        None => Ok(()),
    }
}
