//! Reads a Llama-architecture model's folder.

use std::collections::HashMap;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Error, Result, ensure};
use candle_core::{DType, Device, safetensors};
use candle_nn::VarBuilder;
use cuda_graph_candle::decode::LlamaConfig;
use tokenizers::Tokenizer;

use crate::hub;

const MODEL: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";

pub struct Checkpoint {
    pub folder: PathBuf,
    pub config: LlamaConfig,
    pub tokenizer: Tokenizer,
}

impl Checkpoint {
    /// Opens `folder`, or else downloads SmolLM2.
    pub fn open(folder: Option<&Path>) -> Result<Self> {
        let folder = match folder {
            Some(folder) => folder.to_owned(),
            None => download().context("cannot get the model (--model takes a folder)")?,
        };
        let config = load(&folder.join("config.json"), |bytes| {
            Ok(serde_json::from_slice(bytes)?)
        })?;
        let tokenizer = load(&folder.join("tokenizer.json"), |bytes| {
            let mut tokenizer = Tokenizer::from_bytes(bytes).map_err(Error::msg)?;
            (tokenizer.with_padding(None).with_truncation(None)).map_err(Error::msg)?;
            Ok(tokenizer)
        })?;
        Ok(Self {
            folder,
            config,
            tokenizer,
        })
    }

    /// The tensors of every safetensors file. Each goes to `device` when the model asks for it.
    pub fn weights(&self, dtype: DType, device: &Device) -> Result<VarBuilder<'static>> {
        let mut tensors = HashMap::new();
        for entry in fs::read_dir(&self.folder)? {
            let path = entry?.path();
            if path.extension().is_some_and(|end| end == "safetensors") {
                let parse = |bytes: &[u8]| Ok(safetensors::load_buffer(bytes, &Device::Cpu)?);
                tensors.extend(load(&path, parse)?);
            }
        }
        let folder = self.folder.display();
        ensure!(!tensors.is_empty(), "{folder} has no .safetensors file");
        Ok(VarBuilder::from_tensors(tensors, dtype, device))
    }

    /// The tokens of `prompt`, as a user's turn if the model has ChatML's markers and not `is_raw`.
    pub fn encode(&self, prompt: &str, is_raw: bool) -> Result<Vec<u32>> {
        let text = if !is_raw && self.tokenizer.token_to_id("<|im_start|>").is_some() {
            &format!("<|im_start|>user\n{prompt}<|im_end|>\n<|im_start|>assistant\n")
        } else {
            prompt
        };
        let encoding = self.tokenizer.encode(text, true).map_err(Error::msg)?;
        ensure!(!encoding.is_empty(), "the prompt is empty");
        Ok(encoding.get_ids().to_vec())
    }
}

fn download() -> Result<PathBuf> {
    hub::cached(MODEL, "config.json")?;
    hub::cached(MODEL, "tokenizer.json")?;
    let mut folder = hub::cached(MODEL, "model.safetensors")?;
    folder.pop();
    Ok(folder)
}

fn load<T>(path: &Path, parse: impl FnOnce(&[u8]) -> Result<T>) -> Result<T> {
    let load = || parse(&fs::read(path)?);
    load().with_context(|| format!("cannot load {}", path.display()))
}
