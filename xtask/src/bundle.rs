//! Packs the GPU suites for a host that has neither cargo nor a network.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use xshell::cmd;

use crate::programs::{Kind, Selection};
use crate::runner;
use crate::workspace::Workspace;

const MIB: u64 = 1 << 20;
const LIMIT: u64 = 64 * MIB;

pub fn run(workspace: &Workspace, selection: &Selection) -> Result<()> {
    let bundle = workspace.target.join("gpu-bundle");
    // The old bundle goes first and the new one arrives last, so a failure leaves none to run.
    workspace.sh.remove_path(&bundle)?;
    let draft = workspace.target.join("gpu-bundle-draft");
    let kinds = [
        Kind::Test,
        Kind::Library,
        Kind::Example,
        Kind::Bench,
        Kind::Demo,
    ];
    let programs = runner::stage(workspace, &draft, &kinds, selection)?;
    pack(workspace, &draft, programs)?;

    let bytes = size(&draft)?;
    let mib = bytes as f64 / MIB as f64;
    ensure!(
        bytes <= LIMIT,
        "the bundle is {mib:.1} MiB, and the limit {}: use --no-weights or --only",
        LIMIT / MIB
    );
    fs::rename(&draft, &bundle)?;
    println!(
        "Wrote {} ({mib:.1} MiB). On the GPU host:",
        bundle.display()
    );
    println!("    bash gpu-bundle/run.sh {{test|bench|sanitize|demo}} [FILTER] --out DIR");
    Ok(())
}

/// Replaces `dir/programs` with an archive, and compresses the weights.
fn pack(workspace: &Workspace, dir: &Path, mut programs: Vec<PathBuf>) -> Result<()> {
    let sh = &workspace.sh;
    let _in_dir = sh.push_dir(dir);
    let unstripped = &programs;
    cmd!(sh, "strip {unstripped...}").quiet().run()?;

    // Most of a candle program is the same kernels. With the large programs side by side, and a
    // dictionary that reaches back over several, xz stores those once. Threads would split the
    // stream into blocks that cannot refer to each other.
    programs.sort_by_cached_key(|program| size(&dir.join(program)).unwrap_or(0));
    let largest = programs
        .last()
        .map_or(Ok(0), |last| size(&dir.join(last)))?;
    let dictionary = (4 * largest + 16 * MIB).to_string();
    cmd!(sh, "tar -cf programs.tar {programs...}")
        .quiet()
        .run()?;
    cmd!(
        sh,
        "xz --threads=1 --x86 --lzma2=preset=1,mode=normal,nice=64,depth=8,dict={dictionary} programs.tar"
    )
    .run()?;
    sh.remove_path("programs")?;

    // Half-precision numbers shrink only by their exponents, which sit in every second byte.
    let weights = "minilm/model.safetensors";
    if sh.path_exists(weights) {
        cmd!(
            sh,
            "xz --threads=0 --lzma2=preset=0,lc=0,lp=1,pb=1 {weights}"
        )
        .run()?;
    }
    Ok(())
}

/// The bytes in a file, or in all files under a folder.
fn size(path: &Path) -> Result<u64> {
    if path.is_dir() {
        fs::read_dir(path)?.map(|entry| size(&entry?.path())).sum()
    } else {
        Ok(fs::metadata(path)?.len())
    }
}
