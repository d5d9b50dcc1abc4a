//! Lays out the folder that `run.sh` works from, and runs it on this machine.

use std::ffi::OsString;
use std::path::{self, Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use xshell::cmd;

use crate::programs::{self, Kind, Selection};
use crate::toolkit::{self, Toolkit};
use crate::workspace::Workspace;
use crate::{libraries, weights};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Suite {
    Test,
    Sanitize,
    Bench,
}

#[derive(Debug, clap::Args)]
pub struct RunArgs {
    /// Comma-separated substrings of test or case names
    filter: Option<String>,
    /// The folder for the result files [default: target/gpu-results]
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
    #[command(flatten)]
    selection: Selection,
    /// Options for run.sh: --jobs N, --time-limit S, --show-output, --no-peers, --peers LIST,
    /// --optimized, --tune, --profile
    #[arg(last = true, value_name = "OPTIONS")]
    options: Vec<OsString>,
}

impl RunArgs {
    pub fn out(&self, workspace: &Workspace) -> Result<PathBuf> {
        match &self.out {
            Some(out) => path::absolute(out).context("--out is not a usable path"),
            None => Ok(workspace.target.join("gpu-results")),
        }
    }
}

/// Builds the programs of the given `kinds` and fills `dir` with all that `run.sh` needs for them.
/// Returns the programs' paths within `dir`.
pub fn stage(
    workspace: &Workspace,
    dir: &Path,
    kinds: &[Kind],
    selection: &Selection,
) -> Result<Vec<PathBuf>> {
    let sh = &workspace.sh;
    workspace.fresh_dir(dir)?;
    sh.write_file(dir.join("commit"), workspace.commit() + "\n")?;
    sh.copy_file("xtask/run.sh", dir)?;
    sh.copy_file("xtask/test-classes.txt", dir)?;

    let programs = programs::select(workspace, kinds, selection)?;
    if programs.iter().any(|program| program.kind == Kind::Bench) {
        let peers = sh.create_dir(dir.join("peers"))?;
        for file in sh.read_dir("tests/peers")? {
            if file.extension().is_some_and(|extension| extension == "py") {
                sh.copy_file(file, &peers)?;
            }
        }
    }
    let needs_weights = (programs.iter()).any(|p| p.uses_candle && p.kind != Kind::Bench);
    if needs_weights && !selection.no_weights {
        weights::write_minilm(&dir.join("minilm"))?;
    }

    sh.create_dir(dir.join("programs/tests"))?;
    sh.create_dir(dir.join("programs/examples"))?;
    let mut places = Vec::new();
    for (program, file) in programs::build(workspace, programs, selection)? {
        let place = Path::new("programs").join(program.place());
        sh.copy_file(file, dir.join(&place))?;
        places.push(place);
    }
    Ok(places)
}

/// Returns whether the suite passed.
pub fn run_in_place(workspace: &Workspace, suite: Suite, args: &RunArgs) -> Result<bool> {
    ensure!(
        toolkit::has_gpu(),
        "nvidia-smi lists no GPU here. `cargo xtask bundle` packs the suites for another machine"
    );
    let tests = [Kind::Test, Kind::Library, Kind::Example];
    let (name, kinds): (_, &[_]) = match suite {
        Suite::Test => ("test", &tests),
        Suite::Sanitize => ("sanitize", &tests),
        Suite::Bench => ("bench", &[Kind::Bench]),
    };
    let dir = workspace.target.join("gpu-run");
    stage(workspace, &dir, kinds, &args.selection)?;

    let (filter, out, options) = (&args.filter, args.out(workspace)?, &args.options);
    let mut run = cmd!(
        workspace.sh,
        "bash {dir}/run.sh {name} {filter...} --out {out} {options...}"
    );
    if let Ok(toolkit) = Toolkit::find() {
        run = toolkit.with_libraries_and(run, libraries::installed(&toolkit)?)?;
    }
    eprintln!("The results go to {}", out.display());
    let status = Command::from(run).status().context("cannot start bash")?;
    Ok(status.success())
}
