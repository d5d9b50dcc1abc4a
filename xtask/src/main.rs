//! The project's tasks, run as `cargo xtask TASK`. `docs/development.md` describes them.

mod bench;
mod bundle;
mod ci;
mod codegen;
mod compatibility;
mod demo;
#[path = "../../cuda-graph-candle/examples/embed/download.rs"]
mod download;
mod imports;
mod install;
mod libraries;
mod package;
mod programs;
mod runner;
mod timeline;
mod toolkit;
mod weights;
mod workspace;

use std::ffi::OsString;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use clap::Parser;

use crate::programs::Selection;
use crate::runner::{RunArgs, Suite};
use crate::toolkit::Toolkit;
use crate::workspace::Workspace;

/// Builds, checks and measures cuda-graph.
#[derive(Debug, Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Embed sentences with MiniLM, or with `demo generate` stream text from SmolLM2
    #[command(disable_help_flag = true)]
    Demo {
        /// Passed to the example: see `cargo xtask demo [generate] --help`
        #[arg(allow_hyphen_values = true, trailing_var_arg = true)]
        args: Vec<OsString>,
    },
    /// Install a CUDA toolkit unless there is one, and print the variables that a build needs
    Toolkit,
    /// Run every check that needs no GPU
    Ci {
        /// Also run the checks that need the CUDA toolkit, and fail if a tool is missing
        #[arg(long)]
        full: bool,
        /// Run only these steps
        steps: Vec<ci::Step>,
    },
    /// Run the GPU tests on this machine
    Gpu {
        /// Run them under compute-sanitizer's memcheck
        #[arg(long)]
        sanitize: bool,
        #[command(flatten)]
        run: RunArgs,
    },
    /// Run the benchmarks on this machine, and write the tables in docs/benchmarks.md
    Bench {
        /// Run nothing, and take the figures from this bench.jsonl
        #[arg(long, value_name = "FILE", exclusive = true)]
        from: Option<PathBuf>,
        #[command(flatten)]
        run: RunArgs,
    },
    /// Draw the start of a profile's timeline as docs/images/profile.svg
    Timeline {
        /// What `Profile::to_trace_json` gave, as from the solver example's --profile
        trace: PathBuf,
        /// How many runs of nodes to draw
        #[arg(long, default_value_t = 30)]
        runs: usize,
    },
    /// Pack the GPU suites into target/gpu-bundle, for a host without cargo or a network
    Bundle {
        #[command(flatten)]
        selection: Selection,
    },
    /// Package the libraries, and run the README's examples from a crate outside the checkout
    Package {
        /// With candle's `cuda` feature. Needs the toolkit to build, and a GPU to run
        #[arg(long)]
        cuda: bool,
    },
    /// Generate cuda-graph-sys's bindings from the toolkit's headers
    Codegen {
        /// Write nothing, and fail if the committed bindings differ
        #[arg(long)]
        check: bool,
    },
}

fn main() -> ExitCode {
    run(Task::parse()).unwrap_or_else(|error| {
        eprintln!("error: {error:#}");
        ExitCode::FAILURE
    })
}

fn run(task: Task) -> Result<ExitCode> {
    let workspace = Workspace::load()?;
    let passed = match task {
        Task::Demo { args } => demo::run(&workspace, &args)?,
        Task::Toolkit => {
            print!("{}", install::ensure_toolkit()?.exports());
            true
        }
        Task::Ci { full, steps } => ci::run(&workspace, full, &steps),
        Task::Gpu { sanitize, run } => {
            let suite = if sanitize {
                Suite::Sanitize
            } else {
                Suite::Test
            };
            runner::run_in_place(&workspace, suite, &run)?
        }
        Task::Bench { from, run } => bench::run(&workspace, from.as_deref(), &run)?,
        Task::Timeline { trace, runs } => {
            timeline::run(&workspace, &trace, runs)?;
            true
        }
        Task::Bundle { selection } => {
            bundle::run(&workspace, &selection)?;
            true
        }
        Task::Package { cuda } => {
            package::run(&workspace, cuda.then(Toolkit::find).transpose()?.as_ref())?;
            true
        }
        Task::Codegen { check } => {
            let mode = if check {
                codegen::Mode::Check
            } else {
                codegen::Mode::Write
            };
            codegen::run(&workspace.root, &Toolkit::find()?.include(), mode)?;
            true
        }
    };
    Ok(ExitCode::from(u8::from(!passed)))
}
