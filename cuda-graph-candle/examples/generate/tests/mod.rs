//! The example's tests, most of them on a model so small that its text is known.

mod chat;
mod folders;
mod hub;
mod smollm2;
mod stock;

use std::collections::HashMap;
use std::fs;
use std::path::PathBuf;

use anyhow::Result;
use candle_core::{DType, Device, Tensor, safetensors};
use clap::Parser;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::Args;
use crate::checkpoint::Checkpoint;

/// The vocabulary. After each token the model gives the next one in this list.
const TOKENS: [&str; 16] = [
    "<s>", "▁a", "▁b", "▁c", "▁d", "</s>", "▁e", "<0x0A>", "<0xF0>", "▁f", "<0xE2>", "<0x82>",
    "<0xAC>", "<mark>", "▁g", "▁h",
];

/// A model's folder.
struct Tiny(TempDir);

impl Tiny {
    fn new() -> Result<Self> {
        let tiny = Self(tempfile::tempdir()?);
        tiny.configure(json!({}))?;
        tiny.write("tokenizer.json", tokenizer())?;
        safetensors::save(&tensors()?, tiny.path("model.safetensors"))?;
        Ok(tiny)
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn write(&self, name: &str, content: impl ToString) -> Result<()> {
        Ok(fs::write(self.path(name), content.to_string())?)
    }

    /// Writes `config.json`, with `changes` to the usual keys.
    fn configure(&self, changes: Value) -> Result<()> {
        let mut config = json!({
            "hidden_size": 16, "intermediate_size": 16, "vocab_size": 16,
            "num_hidden_layers": 1, "num_attention_heads": 1, "eos_token_id": 5,
        });
        for (key, value) in changes.as_object().into_iter().flatten() {
            config[key] = value.clone();
        }
        self.write("config.json", config)
    }

    fn open(&self) -> Result<Checkpoint> {
        Checkpoint::open(Some(self.0.path()))
    }

    /// The text and the figures of a run with these arguments.
    fn run(&self, args: &[&str]) -> Result<(String, String)> {
        let mut args = Args::try_parse_from([&["generate", "--device=cpu"], args].concat())?;
        args.model = Some(self.0.path().into());
        let mut text = Vec::new();
        let figures = crate::run(&args, &mut text)?;
        Ok((String::from_utf8(text)?, figures))
    }

    fn text(&self, args: &[&str]) -> Result<String> {
        Ok(self.run(args)?.0)
    }
}

/// A tokenizer like Llama 2's: it starts a text with `<s>`, and has tokens for single bytes.
fn tokenizer() -> Value {
    let vocabulary: HashMap<_, _> = TOKENS.into_iter().zip(0..).collect();
    let special = |text: &str| {
        json!({
            "id": vocabulary[text], "content": text, "special": true, "normalized": false,
            "single_word": false, "lstrip": false, "rstrip": false,
        })
    };
    let text = json!({"Sequence": {"id": "A", "type_id": 0}});
    json!({
        "added_tokens": (["<s>", "</s>", "<mark>"].map(special)),
        "pre_tokenizer": {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always"},
        "model": {"type": "WordLevel", "vocab": vocabulary, "unk_token": "<mark>"},
        "post_processor": {
            "type": "TemplateProcessing",
            "single": [{"SpecialToken": {"id": "<s>", "type_id": 0}}, text],
            "pair": [text],
            "special_tokens": {"<s>": {"id": "<s>", "ids": [0], "tokens": ["<s>"]}},
        },
        "decoder": {"type": "Sequence", "decoders": [
            {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
            {"type": "ByteFallback"},
            {"type": "Fuse"},
            {"type": "Strip", "content": " ", "start": 1, "stop": 0},
        ]},
    })
}

/// The layer adds nothing, and the output layer is the embedding moved on by one token.
fn tensors() -> Result<HashMap<String, Tensor>> {
    let identity = Tensor::eye(TOKENS.len(), DType::F32, &Device::Cpu)?;
    let (zeros, ones) = (identity.zeros_like()?, identity.sum(0)?);
    let mut tensors = HashMap::from([
        ("lm_head.weight".into(), identity.roll(1, 0)?),
        ("model.embed_tokens.weight".into(), identity),
        ("model.norm.weight".into(), ones.clone()),
    ]);
    let attention = ["q", "k", "v", "o"].map(|name| (format!("self_attn.{name}_proj"), &zeros));
    let mlp = ["gate", "up", "down"].map(|name| (format!("mlp.{name}_proj"), &zeros));
    let norms = ["input", "post_attention"].map(|name| (format!("{name}_layernorm"), &ones));
    for (name, tensor) in attention.into_iter().chain(mlp).chain(norms) {
        tensors.insert(format!("model.layers.0.{name}.weight"), tensor.clone());
    }
    Ok(tensors)
}

#[track_caller]
fn assert_refused<T>(result: Result<T>, words: &str) {
    let message = result.err().map(|error| format!("{error:#}"));
    let has_words = message.as_ref().is_some_and(|text| text.contains(words));
    assert!(has_words, "expected {words:?}, but got {message:?}");
}
