//! The checkout, and how to call cargo in it.

use std::env;
use std::ffi::OsStr;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use cargo_metadata::{Artifact, Message, MetadataCommand, Package};
use xshell::{Cmd, Shell, cmd};

/// The package of cross-crate tests and benchmarks.
pub const TESTS: &str = "cuda-graph-tests";
/// The adapter whose `cuda` feature needs the toolkit.
pub const CANDLE: &str = "cuda-graph-candle";

#[derive(Debug)]
pub struct Workspace {
    /// Runs commands in `root`.
    pub sh: Shell,
    pub root: PathBuf,
    pub target: PathBuf,
    pub packages: Vec<Package>,
}

impl Workspace {
    pub fn load() -> Result<Self> {
        let metadata = MetadataCommand::new().no_deps().exec();
        let metadata = metadata.context("cannot read the workspace")?;
        let sh = Shell::new()?;
        sh.change_dir(&metadata.workspace_root);
        Ok(Self {
            sh,
            root: metadata.workspace_root.into(),
            target: metadata.target_directory.into(),
            packages: metadata.packages,
        })
    }

    pub fn cargo(&self, subcommand: &str) -> Cmd<'_> {
        let cargo = env::var_os("CARGO").unwrap_or_else(|| "cargo".into());
        // `cargo run` describes xtask's own package in these. Some build scripts watch them, and
        // would run again whenever a plain cargo command came in between.
        let inherited = env::vars_os().map(|(name, _)| name).filter(|name| {
            let name = name.to_string_lossy();
            name.starts_with("CARGO_PKG_") || name.starts_with("CARGO_MANIFEST_")
        });
        inherited.fold(cmd!(self.sh, "{cargo} {subcommand}"), Cmd::env_remove)
    }

    /// The packages that are published.
    pub fn libraries(&self) -> impl Iterator<Item = &Package> {
        self.packages.iter().filter(|p| p.publish.is_none())
    }

    /// The short hash of `HEAD`, marked if the working tree differs from it.
    pub fn commit(&self) -> String {
        let git = |args: &[&str]| cmd!(self.sh, "git {args...}").ignore_stderr().read();
        // The benchmarks rewrite pages of their own, which changes nothing that they measure.
        let changes = git(&["status", "--porcelain", "--", ".", ":!docs"]);
        match (git(&["rev-parse", "--short=12", "HEAD"]), changes) {
            (Ok(hash), Ok(changes)) if changes.is_empty() => hash,
            (Ok(hash), _) => format!("{hash}-dirty"),
            (Err(_), _) => "unknown".into(),
        }
    }

    /// Leaves `path` as an empty folder.
    pub fn fresh_dir(&self, path: &Path) -> Result<()> {
        self.sh.remove_path(path)?;
        self.sh.create_dir(path)?;
        Ok(())
    }
}

/// Runs a cargo build that ends in `last_args`, and returns what it says it built.
pub fn artifacts(
    build: Cmd<'_>,
    last_args: impl IntoIterator<Item: AsRef<OsStr>>,
) -> Result<Vec<Artifact>> {
    let build = build.arg("--message-format=json-render-diagnostics");
    let messages = build.args(last_args).read()?;
    let mut artifacts = Vec::new();
    for message in Message::parse_stream(messages.as_bytes()) {
        if let Message::CompilerArtifact(artifact) = message? {
            artifacts.push(artifact);
        }
    }
    Ok(artifacts)
}
