//! Checks that every CUDA function which candle calls has a hook, or a reason to need none.

use std::collections::{BTreeSet, HashSet};

use anyhow::{Result, ensure};
use xshell::cmd;

use crate::toolkit::Toolkit;
use crate::workspace::{self, Workspace};

const HOOKS: &str = "cuda-graph-candle/src/intercept/exports.rs";
const UNHOOKED: &str = "xtask/imports.txt";
/// The prefixes of CUDA's functions. NVRTC is left out, since it never reaches the device.
const LIBRARIES: [&str; 5] = ["cu", "cuda", "cublas", "curand", "cudnn"];

pub fn check(workspace: &Workspace, toolkit: &Toolkit) -> Result<()> {
    let artifacts = workspace::artifacts(toolkit.cargo(workspace, "build")?, ["--test=candle"])?;
    // cudarc's library names every function there is, so what candle calls through it shows only in
    // a linked program. candle's own libraries add the calls of its C++ code.
    let is_candles = |name: &str| name == "candle" || name.starts_with("candle_");
    let files = (artifacts.iter())
        .filter(|artifact| is_candles(&artifact.target.name))
        .flat_map(|artifact| &artifact.filenames)
        .filter(|file| matches!(file.extension(), None | Some("rlib")));
    let sh = &workspace.sh;
    let listing = cmd!(sh, "nm --undefined-only {files...}")
        .ignore_stderr()
        .read()?;
    let imported = cuda_functions(&listing);
    ensure!(
        imported.contains("cuInit"),
        "found no imports of the driver"
    );

    let missing = unclassified(&imported, &sh.read_file(HOOKS)?, &sh.read_file(UNHOOKED)?);
    ensure!(
        missing.is_empty(),
        "candle imports {missing:?}: hook each in {HOOKS}, or say in {UNHOOKED} why it needs none"
    );
    eprintln!("{} imports are classified", imported.len());
    Ok(())
}

fn cuda_functions(listing: &str) -> BTreeSet<&str> {
    let is_cudas = |name: &&str| {
        let mut rests = LIBRARIES
            .iter()
            .filter_map(|library| name.trim_start_matches('_').strip_prefix(library));
        rests.any(|rest| rest.starts_with(char::is_uppercase))
    };
    listing.split([' ', '\n', '@']).filter(is_cudas).collect()
}

fn unclassified<'a>(imported: &BTreeSet<&'a str>, hooks: &str, unhooked: &str) -> Vec<&'a str> {
    let hooked = hooks
        .lines()
        .filter_map(|line| Some(line.trim().split_once('(')?.0));
    let listed = unhooked.lines().filter(|line| !line.starts_with('#'));
    let known: HashSet<_> = hooked
        .chain(listed.flat_map(str::split_whitespace))
        .collect();
    (imported.iter().copied())
        .filter(|name| !known.contains(name))
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_import_without_a_hook_or_a_reason_is_reported() {
        let listing = "  U cuInit\n  U cudaMemcpy@libcudart.so.13\n  U cuMemFree_v2\n  U curl\n  U __cudaNew\n";
        let hooks = "    cuMemFree_v2(address: u64);";
        let missing = unclassified(&cuda_functions(listing), hooks, "# Not cudaMemcpy\ncuInit");
        assert_eq!(missing, ["__cudaNew", "cudaMemcpy"]);
    }
}
