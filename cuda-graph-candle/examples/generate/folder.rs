//! Reads the files of a model's folder, with errors that name them.

use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use serde::de::DeserializeOwned;

pub struct Folder(pub PathBuf);

impl Folder {
    /// A broken link counts, so that reading it is an error instead of a silent default.
    pub fn has(&self, name: &str) -> bool {
        self.0.join(name).symlink_metadata().is_ok()
    }

    pub fn read<T>(&self, name: &str, parse: impl FnOnce(&[u8]) -> Result<T>) -> Result<T> {
        let path = self.0.join(name);
        let load = || parse(&fs::read(&path)?);
        load().with_context(|| format!("cannot load {}", path.display()))
    }

    /// Reads UTF-8, or what a byte order mark says.
    pub fn text<T>(&self, name: &str, parse: impl FnOnce(&str) -> Result<T>) -> Result<T> {
        self.read(name, |bytes| {
            let (text, encoding, is_malformed) = encoding_rs::UTF_8.decode(bytes);
            ensure!(!is_malformed, "it is not valid {}", encoding.name());
            parse(&text)
        })
    }

    pub fn json<T: DeserializeOwned>(&self, name: &str) -> Result<T> {
        self.text(name, |text| Ok(serde_json::from_str(text)?))
    }

    /// For a file that a model need not have.
    pub fn json_or_default<T: DeserializeOwned + Default>(&self, name: &str) -> Result<T> {
        if self.has(name) {
            self.json(name)
        } else {
            Ok(T::default())
        }
    }
}
