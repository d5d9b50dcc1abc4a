//! Checks that the last release's examples and integration tests compile against today's libraries.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use xshell::cmd;

use crate::toolkit::Toolkit;
use crate::workspace::{CANDLE, TESTS, Workspace};

/// The last release. Nothing that is public in it may break.
const RELEASE: &str = "7f9126c";

/// Compiles all that needs no toolkit, or with a `toolkit` all that is behind candle's `cuda`.
///
/// The release's tests and examples form a workspace of their own, which depends on this checkout's
/// libraries. They are compiled into the same folders and with the same versions and features as
/// `clippy` and `cuda-clippy` use, so that candle is not compiled again. Nothing is linked.
pub fn run(workspace: &Workspace, toolkit: Option<&Toolkit>) -> Result<()> {
    let dir = unpack(workspace)?;
    let (check, features) = match toolkit {
        Some(toolkit) => (toolkit.cargo_outside(workspace, "check")?, "cuda"),
        None => {
            let check = workspace.cargo("check").arg("--target-dir");
            (check.arg(&workspace.target), "candle,nccl")
        }
    };
    (check.arg("--manifest-path").arg(dir.join("Cargo.toml")))
        .args(["--workspace", "--all-targets"])
        .arg(format!("--features={}", features_of(features)))
        .run()
        .with_context(|| format!("code that compiled at {RELEASE} no longer does"))
}

/// `features` of the tests, and `cuda` of the candle examples along with theirs.
fn features_of(features: &str) -> String {
    let ours = features.split(',').map(|name| format!("{TESTS}/{name}"));
    let candle = (features == "cuda").then(|| format!("{}/cuda", examples_of(CANDLE)));
    Vec::from_iter(ours.chain(candle)).join(",")
}

/// The package that holds a library's examples.
fn examples_of(library: &str) -> String {
    format!("{library}-examples")
}

fn unpack(workspace: &Workspace) -> Result<PathBuf> {
    let (sh, root) = (&workspace.sh, &workspace.root);
    let dir = workspace.target.join("compatibility");
    let archive = dir.join("release.tar");
    workspace.fresh_dir(&dir)?;
    (cmd!(sh, "git archive --output {archive} {RELEASE}").run())
        .with_context(|| format!("the checkout needs its history back to {RELEASE}"))?;
    cmd!(sh, "tar -xf {archive} -C {dir}").run()?;

    let mut manifest = sh.read_file(dir.join("Cargo.toml"))?;
    manifest = replace(&manifest, "    \"xtask\",\n", "")?;
    for library in workspace.libraries() {
        let name = library.name.as_str();
        // A library that is newer than the release has nothing to keep.
        if !dir.join(name).exists() {
            continue;
        }
        let today = format!("path = {:?}", root.join(name));
        manifest = replace(&manifest, &format!("path = \"{name}\""), &today)?;
        keep_only_examples(workspace, &dir.join(name), name)?;
    }
    sh.write_file(dir.join("Cargo.toml"), manifest)?;
    sh.copy_file("Cargo.lock", &dir)?;
    Ok(dir)
}

/// Turns the release's copy of a library into an empty one, whose examples use today's.
fn keep_only_examples(workspace: &Workspace, dir: &Path, name: &str) -> Result<()> {
    let sh = &workspace.sh;
    sh.remove_path(dir.join("src"))?;
    sh.write_file(dir.join("src/lib.rs"), "//! Only the examples are left.\n")?;
    let manifest = examples_manifest(&sh.read_file(dir.join("Cargo.toml"))?, name)?;
    Ok(sh.write_file(dir.join("Cargo.toml"), manifest)?)
}

fn examples_manifest(manifest: &str, name: &str) -> Result<String> {
    let package = |name: &str| format!("[package]\nname = \"{name}\"");
    let renamed = replace(manifest, &package(name), &package(&examples_of(name)))?;
    let dependency = format!("[dependencies]\n{name}.workspace = true\n");
    replace(&renamed, "[dependencies]\n", &dependency)
}

fn replace(manifest: &str, old: &str, new: &str) -> Result<String> {
    let (before, after) = (manifest.split_once(old))
        .with_context(|| format!("a manifest of {RELEASE} lacks {old:?}"))?;
    Ok(format!("{before}{new}{after}"))
}
