//! Finds and builds the programs that run on a GPU.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use cargo_metadata::{Artifact, CrateType, Target};
use xshell::Cmd;

use crate::libraries;
use crate::toolkit::Toolkit;
use crate::workspace::{self, CANDLE, TESTS, Workspace};

/// The example that `demo` runs by default. It needs a download, so is not part of the test suite.
pub const DEMO_EXAMPLE: &str = "embed";
/// The other demo, whose weights are too large for a bundle.
pub const GENERATE_EXAMPLE: &str = "generate";

/// What to leave out, for a quicker build.
#[derive(Debug, Default, clap::Args)]
pub struct Selection {
    /// Leave out candle's `cuda` feature and what uses it. Needs no toolkit to build
    #[arg(long)]
    pub no_candle: bool,
    /// Leave out the MiniLM weights
    #[arg(long)]
    pub no_weights: bool,
    /// Build only these test targets or examples, `bench` or `demo`
    #[arg(long, value_name = "NAMES", value_delimiter = ',')]
    pub only: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    Test,
    /// A shared library that a test of the `candle` target loads. Cargo builds it as an example.
    Library,
    Example,
    Bench,
    Demo,
}

#[derive(Debug)]
pub struct Program<'a> {
    pub kind: Kind,
    target: &'a Target,
    pub uses_candle: bool,
}

impl<'a> Program<'a> {
    fn new(package: &str, target: &'a Target) -> Option<Self> {
        let name = target.name.as_str();
        let kind = match package {
            CANDLE if target.is_example() && name == DEMO_EXAMPLE => Kind::Demo,
            CANDLE if target.is_example() && name == GENERATE_EXAMPLE => return None,
            TESTS if target.is_example() && target.crate_types.contains(&CrateType::CDyLib) => {
                Kind::Library
            }
            _ if target.is_example() => Kind::Example,
            // Neither has a GPU test: one calls cargo, and the other needs the driver double.
            TESTS if name == "compile_fail" || name == "traces" => return None,
            TESTS if target.is_test() => Kind::Test,
            TESTS if target.is_bin() && name.starts_with("bench") => Kind::Bench,
            _ => return None,
        };
        let gated = requires_any(target, &["candle", "cuda", "libraries"]);
        let uses_candle = gated || package == CANDLE || name == "candle";
        Some(Self {
            kind,
            target,
            uses_candle,
        })
    }

    fn name(&self) -> &str {
        if self.kind == Kind::Demo {
            "demo"
        } else {
            &self.target.name
        }
    }

    /// What selects it in `--only`. `bench` comes with the program that it starts.
    fn group(&self) -> &str {
        match self.kind {
            Kind::Bench => "bench",
            Kind::Library => "candle",
            _ => self.name(),
        }
    }

    /// Where `run.sh` looks for it, under `programs/`.
    pub fn place(&self) -> PathBuf {
        let folder = match self.kind {
            Kind::Test => "tests",
            Kind::Example => "examples",
            Kind::Library => return format!("lib{}.so", self.name()).into(),
            Kind::Bench | Kind::Demo => "",
        };
        Path::new(folder).join(self.name())
    }

    fn cargo_flag(&self) -> String {
        let flag = match self.kind {
            Kind::Test => "test",
            Kind::Library | Kind::Example | Kind::Demo => "example",
            Kind::Bench => "bin",
        };
        format!("--{flag}={}", self.target.name)
    }
}

fn requires_any(target: &Target, features: &[&str]) -> bool {
    (target.required_features.iter()).any(|feature| features.contains(&feature.as_str()))
}

/// Whether `target` links NCCL or cuDNN when candle's `cuda` feature is on.
pub fn needs_libraries(target: &Target) -> bool {
    requires_any(target, &["nccl", "libraries"])
}

/// The executable of `artifact`, or else its shared library.
pub fn linked_file(artifact: &Artifact) -> Option<PathBuf> {
    let shared = (artifact.filenames.iter()).find(|file| file.extension() == Some("so"));
    artifact.executable.as_ref().or(shared).map(PathBuf::from)
}

/// The workspace's programs of the given `kinds` that `selection` leaves in.
pub fn select<'a>(
    workspace: &'a Workspace,
    kinds: &[Kind],
    selection: &Selection,
) -> Result<Vec<Program<'a>>> {
    let mut programs: Vec<_> = (workspace.packages.iter())
        .flat_map(|p| p.targets.iter().filter_map(|t| Program::new(&p.name, t)))
        .filter(|p| kinds.contains(&p.kind) && !(selection.no_candle && p.uses_candle))
        .collect();
    let mut names: Vec<_> = programs.iter().map(Program::group).collect();
    names.sort_unstable();
    names.dedup();
    for name in &selection.only {
        ensure!(
            names.contains(&name.as_str()),
            "--only {name}: choose from {}",
            names.join(", ")
        );
    }
    if !selection.only.is_empty() {
        programs.retain(|p| selection.only.iter().any(|name| name == p.group()));
    }
    ensure!(!programs.is_empty(), "there is nothing to build");
    Ok(programs)
}

/// Builds `programs`, and pairs each with its file.
pub fn build<'a>(
    workspace: &Workspace,
    programs: Vec<Program<'a>>,
    selection: &Selection,
) -> Result<Vec<(Program<'a>, PathBuf)>> {
    if selection.no_candle {
        return build_without_candle(workspace, programs);
    }
    let toolkit = Toolkit::find()?;
    // Two builds, since under cuDNN candle runs other kernels, and every program would need both
    // libraries to start. This one goes first: it also links the benchmarks, at the same paths.
    let (linking, others): (Vec<_>, Vec<_>) =
        (programs.into_iter()).partition(|p| needs_libraries(p.target));
    let mut built = Vec::new();
    if !linking.is_empty() {
        let folders = libraries::ensure(&toolkit)?;
        built = build_with(
            toolkit.cargo_with_libraries(workspace, "build", folders)?,
            linking,
        )?;
    }
    let mut cargo = toolkit.cargo(workspace, "build")?;
    if others.iter().all(|p| p.kind == Kind::Bench) {
        // Without a test or an example cargo resolves features without the dev-dependencies,
        // and would build candle a second time.
        cargo = cargo.arg("--examples");
    }
    built.extend(build_with(cargo, others)?);
    Ok(built)
}

/// Here cudarc loads its libraries at run time, NCCL too.
fn build_without_candle<'a>(
    workspace: &Workspace,
    programs: Vec<Program<'a>>,
) -> Result<Vec<(Program<'a>, PathBuf)>> {
    let cargo = || {
        (workspace.cargo("build"))
            .args(["--workspace", "--exclude=xtask", "--exclude", CANDLE])
            .arg(format!("--features={TESTS}/nccl"))
    };
    // The dev profile is quicker to build and keeps debug assertions, but its timings mean nothing.
    let (timed, checked) = programs.into_iter().partition(|p| p.kind == Kind::Bench);
    let mut built = build_with(cargo(), checked)?;
    built.extend(build_with(cargo().arg("--release"), timed)?);
    Ok(built)
}

fn build_with<'a>(
    cargo: Cmd<'_>,
    programs: Vec<Program<'a>>,
) -> Result<Vec<(Program<'a>, PathBuf)>> {
    if programs.is_empty() {
        return Ok(Vec::new());
    }
    let artifacts = workspace::artifacts(cargo, programs.iter().map(Program::cargo_flag))?;
    let locate = |program: Program<'a>| {
        let file = (artifacts.iter())
            .filter(|artifact| artifact.target.src_path == program.target.src_path)
            .find_map(linked_file)
            .with_context(|| format!("cargo did not build {}", program.name()))?;
        Ok((program, file))
    };
    programs.into_iter().map(locate).collect()
}
