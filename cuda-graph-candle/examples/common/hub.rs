//! Downloads a model's files from Hugging Face, once.
//!
//! `hf-hub` is no fit: its blocking client fails behind mirrors that send no ETag with a range, and
//! from 1.0 it brings an async runtime.

use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{env, fs, io};

use anyhow::{Context, Result};
use indicatif::{ProgressBar, ProgressStyle};
use tempfile::NamedTempFile;
use ureq::Agent;
use ureq::tls::{RootCerts, TlsConfig};

/// The local copy of `model`'s file `name`, fetched first if there is none.
pub fn cached(model: &str, name: &str) -> Result<PathBuf> {
    let home = env::home_dir().context("there is no home folder to keep the model in")?;
    let folder = home.join(".cache/cuda-graph/models").join(model);
    if !folder.join(name).is_file() {
        let hub = env::var("HF_ENDPOINT").unwrap_or_else(|_| "https://huggingface.co".into());
        let url = format!("{}/{model}/resolve/main/{name}", hub.trim_end_matches('/'));
        eprintln!("Downloading {name} to {}", folder.display());
        fetch(&url, &folder, name).with_context(|| format!("cannot download {url}"))?;
    }
    Ok(folder.join(name))
}

fn fetch(url: &str, folder: &Path, name: &str) -> Result<()> {
    // The system's certificates, since company networks often add their own.
    let tls = TlsConfig::builder()
        .root_certs(RootCerts::PlatformVerifier)
        .build();
    let config = Agent::config_builder()
        .tls_config(tls)
        .timeout_connect(Some(Duration::from_secs(30)))
        .timeout_recv_body(Some(Duration::from_secs(3600)))
        .build();
    let body = config.new_agent().get(url).call()?.into_body();

    let style = ProgressStyle::with_template("{wide_bar} {bytes} of {total_bytes}, {eta} left")?;
    let bar = (body.content_length())
        .map_or_else(ProgressBar::no_length, ProgressBar::new)
        .with_style(style);
    fs::create_dir_all(folder)?;
    // The file gets its name only when it is whole.
    let mut partial = NamedTempFile::new_in(folder)?;
    io::copy(&mut bar.wrap_read(body.into_reader()), &mut partial)?;
    partial.persist(folder.join(name))?;
    Ok(())
}
