//! Builds a demo for the best device that this machine can use, and runs it.

use std::env;
use std::ffi::OsString;
use std::process::Command;

use anyhow::{Context, Result};
use xshell::cmd;

use crate::install;
use crate::programs::{DEMO_EXAMPLE, GENERATE_EXAMPLE};
use crate::toolkit::{self, Toolkit};
use crate::workspace::{self, CANDLE, Workspace};

/// Returns whether the demo succeeded.
pub fn run(workspace: &Workspace, args: &[OsString]) -> Result<bool> {
    let (example, args) = match args {
        [first, rest @ ..] if first == GENERATE_EXAMPLE => (GENERATE_EXAMPLE, rest),
        _ => (DEMO_EXAMPLE, args),
    };
    let toolkit = usable_toolkit(args);
    // Not `cargo run`, which cannot select the packages that every `cuda` build shares.
    let build = match &toolkit {
        Some(toolkit) => toolkit.cargo(workspace, "build")?,
        None => workspace
            .cargo("build")
            .args(["--release", "--package", CANDLE]),
    };
    let executable = workspace::artifacts(build, ["--example", example])?
        .into_iter()
        .find_map(|artifact| artifact.executable)
        .context("cargo built no executable for the demo")?;

    let mut demo = cmd!(workspace.sh, "{executable} {args...}");
    if let Some(toolkit) = &toolkit {
        demo = toolkit.with_libraries(demo)?;
    }
    // Paths among the arguments are relative to where the user is, not to the workspace.
    let status = Command::from(demo)
        .current_dir(env::current_dir()?)
        .status();
    let status = status.context("cannot start the demo")?;
    // The demo explains its own errors, but cannot if a signal ends it.
    let code = status
        .code()
        .with_context(|| format!("the demo ended with {status}"))?;
    Ok(code == 0)
}

/// The toolkit, if there is a GPU to build for. Tells the user which build that means.
fn usable_toolkit(args: &[OsString]) -> Option<Toolkit> {
    if !toolkit::has_gpu() {
        eprintln!("nvidia-smi lists no GPU, so the demo is built for the CPU.");
        return None;
    }
    if !uses_gpu(args) {
        return Toolkit::find().ok();
    }
    let toolkit = install::ensure_toolkit();
    match &toolkit {
        Ok(_) => eprintln!("Building for the GPU. The first time, candle's kernels take minutes."),
        Err(error) => eprintln!("There is a GPU but no toolkit, so the CPU is used: {error:#}"),
    }
    toolkit.ok()
}

/// Whether a demo with these arguments is worth installing a toolkit for.
fn uses_gpu(args: &[OsString]) -> bool {
    let is_off = |arg: &OsString| arg == "-h" || arg == "--help" || arg == "--device=cpu";
    !args.iter().any(is_off) && !args.windows(2).any(|pair| pair == ["--device", "cpu"])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn neither_help_nor_a_run_on_the_cpu_installs_a_toolkit() {
        let uses = |line: &str| uses_gpu(&Vec::from_iter(line.split(' ').map(OsString::from)));
        assert!(uses("cpu") && uses("--device gpu"));
        assert!(!uses("a --help") && !uses("--device cpu a") && !uses("--device=cpu"));
    }
}
