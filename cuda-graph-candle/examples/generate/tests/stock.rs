//! `--stock`, against the other loop.

use anyhow::Result;
use candle_core::safetensors;
use serde_json::json;

use super::{Tiny, assert_refused, tensors};
use crate::stock_config;

const STOCK: &[&str] = &["a", "--stock"];

#[test]
fn both_loops_give_the_same_text_and_stop_for_the_same_reason() -> Result<()> {
    let tiny = Tiny::new()?;
    tiny.configure(json!({"max_position_embeddings": 8}))?;
    for (args, words) in [
        (&["a"][..], "4, up to an end token"),
        (&["a", "--max-tokens=2"], "2, up to --max-tokens"),
        (&["a", "--max-tokens=0"], "0, up to --max-tokens"),
        (&["e"], "7, up to the end of the model's context"),
        (&["a a a a a a a"], "1, up to the end"),
        (&["e", "--temperature=2", "--seed=3"], "New tokens"),
    ] {
        let (text, figures) = tiny.run(args)?;
        let stock = tiny.run(&[args, &["--stock"]].concat())?;
        assert_eq!(stock.0, text, "{args:?}");
        assert!(figures.contains(words), "{figures}");
        assert!(stock.1.contains(words), "{}", stock.1);
    }
    assert_refused(tiny.text(&["a a a a a a a a", "--stock"]), "9 tokens");
    Ok(())
}

#[test]
fn a_head_size_that_decode_refuses_runs() -> Result<()> {
    let tiny = Tiny::new()?;
    tiny.configure(json!({"num_attention_heads": 2}))?;
    assert_refused(tiny.text(&["a"]), "`Stepper`");
    assert_eq!(tiny.text(STOCK)?, "b c d\n");
    Ok(())
}

#[test]
fn the_newer_rotary_keys_reach_candle() -> Result<()> {
    let tiny = Tiny::new()?;
    tiny.configure(json!({"rope_scaling": null, "rope_parameters": {
        "rope_type": "llama3", "rope_theta": 50,
        "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4,
    }}))?;
    let config = stock_config::read(&tiny.open()?.folder)?;
    assert_eq!(config.rope_theta.to_bits(), 50_f32.to_bits());
    let context = (config.rope_scaling).map(|rope| rope.original_max_position_embeddings);
    assert_eq!(context, Some(2048));
    Ok(())
}

#[test]
fn a_key_that_candle_would_ignore_or_panic_at_is_refused() -> Result<()> {
    let tiny = Tiny::new()?;
    for (key, value, words) in [
        ("hidden_act", json!("gelu"), "`hidden_act`"),
        ("quantization_config", json!({"bits": 4}), "`quantization"),
        ("rope_parameters", json!({"type": "yarn"}), "yarn"),
        ("num_attention_heads", json!(0), "`num_attention_heads`"),
        ("num_key_value_heads", json!(0), "`num_key_value_heads`"),
        ("num_hidden_layers", json!(2), "`model.layers.1."),
        ("intermediate_size", json!(8), "not [8, 16]"),
        ("vocab_size", json!(1), "`vocab_size`"),
    ] {
        tiny.configure(json!({key: value}))?;
        assert_refused(tiny.text(STOCK), words);
    }
    Ok(())
}

#[test]
fn tensors_are_tied_or_refused_as_in_the_other_loop() -> Result<()> {
    let (tiny, mut tensors) = (Tiny::new()?, tensors()?);
    tiny.configure(json!({"tie_word_embeddings": true}))?;
    assert_eq!(tiny.text(STOCK)?, "b c d\n");

    tensors.remove("model.embed_tokens.weight");
    safetensors::save(&tensors, tiny.path("model.safetensors"))?;
    assert_eq!(tiny.text(&["a", "--stock", "--max-tokens=2"])?, "a a\n");

    let bias = "model.layers.0.self_attn.q_proj.bias";
    tensors.insert(bias.into(), tensors["model.norm.weight"].clone());
    safetensors::save(&tensors, tiny.path("model.safetensors"))?;
    assert_refused(tiny.text(STOCK), bias);
    Ok(())
}
