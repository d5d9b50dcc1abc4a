//! A Llama-architecture model's folder, read as transformers reads it.

use std::collections::{BTreeSet, HashMap};
use std::fs;
use std::path::Path;

use anyhow::{Context, Error, Result, ensure};
use candle_core::{Device, Tensor, safetensors};
use cuda_graph_candle::decode::LlamaConfig;
use serde::Deserialize;
use tokenizers::Tokenizer;

use crate::folder::Folder;
use crate::generation::GenerationConfig;
use crate::{chat, download};

const WEIGHTS: &str = "model.safetensors";
const INDEX: &str = "model.safetensors.index.json";

pub struct Checkpoint {
    pub folder: Folder,
    pub config: LlamaConfig,
    pub generation: GenerationConfig,
    pub tokenizer: Tokenizer,
}

#[derive(Deserialize)]
struct Index {
    /// The file of each tensor.
    weight_map: HashMap<String, String>,
}

impl Checkpoint {
    /// Opens `folder`, or else downloads SmolLM2.
    pub fn open(folder: Option<&Path>) -> Result<Self> {
        let folder = Folder(match folder {
            Some(folder) => folder.to_owned(),
            None => download::folder().context("cannot get the model (--model takes a folder)")?,
        });
        Ok(Self {
            config: folder.json("config.json")?,
            generation: folder.json_or_default("generation_config.json")?,
            tokenizer: folder.text("tokenizer.json", |text| {
                let mut tokenizer = Tokenizer::from_bytes(text).map_err(Error::msg)?;
                (tokenizer.with_padding(None).with_truncation(None)).map_err(Error::msg)?;
                Ok(tokenizer)
            })?,
            folder,
        })
    }

    pub fn end_tokens(&self) -> &[u32] {
        (self.generation.end_tokens()).unwrap_or(self.config.end_tokens())
    }

    /// The model's tensors, on the CPU.
    pub fn tensors(&self) -> Result<HashMap<String, Tensor>> {
        let parse = |bytes: &[u8]| {
            ensure!(
                !bytes.starts_with(b"version https://git-lfs"),
                "it is only a Git LFS pointer: run `git lfs pull`"
            );
            Ok(safetensors::load_buffer(bytes, &Device::Cpu)?)
        };
        let mut tensors = HashMap::new();
        for name in self.weight_files()? {
            for (key, tensor) in self.folder.read(&name, parse)? {
                ensure!(
                    !tensors.contains_key(&key),
                    "`{key}` is in {name} and in another file"
                );
                tensors.insert(key, tensor);
            }
        }
        Ok(tensors)
    }

    /// The usual file, or else the shards of the index. Others count only if there is neither, since
    /// they may be from an older save.
    fn weight_files(&self) -> Result<BTreeSet<String>> {
        let folder = self.folder.0.display();
        if self.folder.has(WEIGHTS) {
            return Ok([WEIGHTS.into()].into());
        }
        if !self.folder.has(INDEX) {
            let mut names = BTreeSet::new();
            for entry in fs::read_dir(&self.folder.0)? {
                names.insert(entry?.file_name().to_string_lossy().into_owned());
            }
            // macOS leaves a hidden companion beside each file that it copies.
            names.retain(|name| name.ends_with(".safetensors") && !name.starts_with('.'));
            ensure!(
                !names.is_empty(),
                "{folder} has no {WEIGHTS}, nor any other .safetensors file"
            );
            return Ok(names);
        }
        let index: Index = self.folder.json(INDEX)?;
        let shards: BTreeSet<_> = index.weight_map.into_values().collect();
        for shard in &shards {
            let is_beside = Path::new(shard).file_name() == Some(shard.as_ref());
            ensure!(is_beside, "{INDEX} names {shard:?}, outside {folder}");
        }
        Ok(shards)
    }

    /// The tokens of `prompt`, as a user's turn if the model has a chat template and not `is_raw`.
    pub fn encode(&self, prompt: &str, is_raw: bool) -> Result<Vec<u32>> {
        let turn = if is_raw {
            None
        } else {
            chat::user_turn(&self.folder, prompt)
                .context("cannot apply the chat template (--raw does without it)")?
        };
        if turn.is_none() && !is_raw {
            eprintln!("note: the model has no chat template, so it continues the prompt");
        }
        // A template writes the special tokens itself.
        let encoding = (self.tokenizer).encode(turn.as_deref().unwrap_or(prompt), turn.is_none());
        let encoding = encoding.map_err(Error::msg)?;
        ensure!(!encoding.is_empty(), "the prompt is empty");
        Ok(encoding.get_ids().to_vec())
    }
}
