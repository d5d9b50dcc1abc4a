//! Downloads a model's files from Hugging Face, once, into the cache that its own clients use.
//!
//! `hf-hub` is no fit: from 1.0 it brings an async runtime and a second HTTP stack, and before that
//! it fails behind mirrors that send no ETag with a range.

use std::ffi::OsString;
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{env, fs};

use anyhow::{Context, Result, bail, ensure};
use aws_lc_rs::digest::{SHA256, digest};
use indicatif::{ProgressBar, ProgressStyle};
use ureq::config::RedirectAuthHeaders;
use ureq::tls::{RootCerts, TlsConfig};
use ureq::{Agent, Proxy};

/// A model at one commit, so that its files never change.
pub struct Model {
    pub name: &'static str,
    pub revision: &'static str,
    pub files: &'static [File],
}

pub struct File {
    pub name: &'static str,
    pub size: u64,
    pub sha256: &'static str,
}

impl File {
    fn matches(&self, bytes: &[u8]) -> bool {
        let sum = digest(&SHA256, bytes);
        let digits = sum.as_ref().iter().map(|byte| format!("{byte:02x}"));
        digits.collect::<String>() == self.sha256
    }
}

pub struct Hub {
    agent: Agent,
    endpoint: String,
    cache: PathBuf,
    token: Option<String>,
    is_offline: bool,
}

impl Hub {
    pub fn from_env() -> Result<Self> {
        Self::new(|name| env::var_os(name), Proxy::try_from_env())
    }

    /// `lookup` gives the environment's variables, which mean what they do to `huggingface_hub`.
    pub fn new(lookup: impl Fn(&str) -> Option<OsString>, proxy: Option<Proxy>) -> Result<Self> {
        let variable = |name: &str| lookup(name).filter(|value| !value.is_empty());
        let text = |name| variable(name).map(|value| value.to_string_lossy().trim().to_owned());
        let path = |name| variable(name).map(expand_home);
        let cache = (path("HF_HUB_CACHE"))
            .or_else(|| Some(path("HF_HOME")?.join("hub")))
            .or_else(|| Some(path("XDG_CACHE_HOME")?.join("huggingface/hub")))
            .or_else(|| Some(env::home_dir()?.join(".cache/huggingface/hub")))
            .context("there is no home folder to keep the model in: set HF_HOME")?;
        let seconds = text("HF_HUB_DOWNLOAD_TIMEOUT").map_or(Some(30), |text| text.parse().ok());
        let seconds: u32 = (seconds.filter(|&seconds| seconds > 0))
            .context("HF_HUB_DOWNLOAD_TIMEOUT must be a whole number of seconds, from 1 up")?;
        let offline = text("HF_HUB_OFFLINE").unwrap_or_default().to_lowercase();
        Ok(Self {
            agent: agent(Duration::from_secs(seconds.into()), proxy),
            endpoint: text("HF_ENDPOINT").unwrap_or_else(|| "https://huggingface.co".into()),
            cache,
            token: text("HF_TOKEN"),
            is_offline: ["1", "on", "yes", "true"].contains(&offline.as_str()),
        })
    }

    /// Where the files of `model` are kept.
    pub fn folder(&self, model: &Model) -> PathBuf {
        let repository = format!("models--{}", model.name.replace('/', "--"));
        (self.cache.join(repository).join("snapshots")).join(model.revision)
    }

    /// The local copy of the file `name`, downloaded first if it is missing or damaged.
    pub fn cached(&self, model: &Model, name: &str) -> Result<PathBuf> {
        let file = (model.files.iter().find(|file| file.name == name))
            .with_context(|| format!("{name} is not listed for {}", model.name))?;
        let folder = self.folder(model);
        let path = folder.join(name);
        if fs::read(&path).is_ok_and(|bytes| file.matches(&bytes)) {
            return Ok(path);
        }
        let shown = path.display();
        ensure!(
            !self.is_offline,
            "{shown} is missing or damaged, and HF_HUB_OFFLINE forbids a download"
        );
        let endpoint = self.endpoint.trim_end_matches('/');
        let url = format!(
            "{endpoint}/{}/resolve/{}/{name}",
            model.name, model.revision
        );
        eprintln!("Downloading {name} to {}", folder.display());
        let bytes = (self.fetch(&url, file)).with_context(|| format!("cannot download {url}"))?;
        store(&folder, name, &bytes).with_context(|| format!("cannot write {shown}"))?;
        Ok(path)
    }

    /// Downloads to memory, so that neither a failure nor Ctrl-C leaves a part of the file behind.
    fn fetch(&self, url: &str, file: &File) -> Result<Vec<u8>> {
        let mut request = self.agent.get(url);
        if let Some(token) = &self.token {
            request = request.header("Authorization", format!("Bearer {token}"));
        }
        let body = match request.call() {
            Err(ureq::Error::StatusCode(status @ (401 | 403))) => {
                bail!("the server refuses access, with status {status}: check HF_TOKEN")
            }
            response => response?.into_body(),
        };
        let style = "{wide_bar} {bytes} of {total_bytes}, {eta} left";
        let bar = ProgressBar::new(file.size).with_style(ProgressStyle::with_template(style)?);
        let mut bytes = Vec::new();
        // One byte more shows that an answer is too long, even one that never ends.
        (bar.wrap_read(body.into_reader().take(file.size + 1))).read_to_end(&mut bytes)?;
        ensure!(
            file.matches(&bytes),
            "the answer is not the file, of {} bytes with SHA-256 {}: check HF_ENDPOINT, and \
             whether a proxy or a login page is in the way",
            file.size,
            file.sha256
        );
        Ok(bytes)
    }
}

/// A client that gives up after `patience` without progress, however long the file takes.
fn agent(patience: Duration, proxy: Option<Proxy>) -> Agent {
    // The system's certificates, since company networks often add their own.
    let tls = TlsConfig::builder().root_certs(RootCerts::PlatformVerifier);
    Agent::config_builder()
        .tls_config(tls.build())
        .proxy(proxy)
        .redirect_auth_headers(RedirectAuthHeaders::SameHost)
        .timeout_resolve(Some(patience))
        .timeout_connect(Some(patience))
        .timeout_send_request(Some(patience))
        .timeout_recv_response(Some(patience))
        .timeout_per_read(Some(patience))
        .build()
        .new_agent()
}

/// The file gets its name only when it is whole, since other programs may read the cache.
fn store(folder: &Path, name: &str, bytes: &[u8]) -> io::Result<()> {
    fs::create_dir_all(folder)?;
    // Unlike a plain temporary file, this one has the usual permissions.
    let mut partial =
        tempfile::Builder::new().make_in(folder, |path| fs::File::create_new(path))?;
    partial.write_all(bytes)?;
    partial.persist(folder.join(name))?;
    Ok(())
}

/// No shell expands a `~` that is set in a Dockerfile or a service's unit.
fn expand_home(path: OsString) -> PathBuf {
    match (Path::new(&path).strip_prefix("~"), env::home_dir()) {
        (Ok(rest), Some(home)) => home.join(rest),
        _ => path.into(),
    }
}
