//! The checks that need no GPU.

use std::collections::HashSet;
use std::env;
use std::time::Instant;

use anyhow::{Context, Result, bail, ensure};
use clap::ValueEnum;
use xshell::{Cmd, cmd};

use crate::toolkit::Toolkit;
use crate::workspace::{self, CANDLE, TESTS, Workspace};
use crate::{codegen, compatibility, imports, package, programs};

/// What candle links, and the driver double stands in for.
const DOUBLED_LIBRARIES: [&str; 4] = [
    "libcuda.so.1",
    "libcublas.so.13",
    "libcudart.so.13",
    "libcurand.so.10",
];

/// The settings of ruff and mypy, for all Python in the repository.
const PYTHON_SETTINGS: &str = "tests/peers/pyproject.toml";

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Step {
    /// rustfmt
    Fmt,
    /// Lint and check the formatting of all Python
    Ruff,
    /// Type-check all Python
    Mypy,
    /// Lint the shell scripts
    Shellcheck,
    /// Lint everything that builds without the toolkit
    Clippy,
    /// Unit, integration, compile-fail, fault and doc tests
    Test,
    /// The concurrency models
    Loom,
    /// Documentation, without warnings
    Doc,
    /// The README's examples run in another crate, from the packages and by a git URL
    Package,
    /// The last release's examples and integration tests compile against today's libraries
    Compatibility,
    /// The committed bindings are what the headers give (toolkit)
    Bindings,
    /// Every bound symbol is in the stub driver (toolkit)
    Symbols,
    /// Every committed .ptx file assembles (toolkit)
    Ptx,
    /// Ignored tests with `toolkit` in their names (toolkit)
    ToolkitTests,
    /// Lint with candle's `cuda` feature (toolkit)
    CudaClippy,
    /// Lint with NCCL and cuDNN too. It links nothing, so needs neither (toolkit)
    LibrariesClippy,
    /// The same as compatibility, with candle's `cuda` feature (toolkit)
    CudaCompatibility,
    /// Compile and link the GPU tests, benchmarks and examples, but for those with NCCL or cuDNN (toolkit)
    CudaBuild,
    /// The CPU tests of that build, which include models too slow without optimisation (toolkit)
    CudaCpuTests,
    /// Stock candle and its adapter, on the driver double (toolkit)
    Traces,
    /// Every CUDA function that candle calls has a hook, or a reason to need none (toolkit)
    Imports,
    /// SmolLM2's real weights give stock candle's text (a download; runs only if named)
    RealModel,
}

#[derive(Debug)]
enum Outcome {
    Passed,
    Skipped(String),
}

/// Runs `named`, or else every step, without stopping at a failure. Returns whether none failed.
pub fn run(workspace: &Workspace, full: bool, named: &[Step]) -> bool {
    let steps = if named.is_empty() {
        Step::value_variants()
    } else {
        named
    };
    let checks = Checks {
        workspace,
        // A step that was asked for by name must not be skipped either.
        strict: full || !named.is_empty(),
        may_download: !named.is_empty(),
    };
    let mut summary = Vec::new();
    let mut passed = true;
    for &step in steps {
        let value = step.to_possible_value();
        let name = value.as_ref().map_or("", |value| value.get_name());
        eprintln!("\n== {name}");
        let start = Instant::now();
        summary.push(match checks.run(step) {
            Ok(Outcome::Passed) => format!("ok       {name} ({} s)", start.elapsed().as_secs()),
            Ok(Outcome::Skipped(why)) => format!("skipped  {name}: {why}"),
            Err(error) => {
                passed = false;
                format!("FAILED   {name}: {error:#}")
            }
        });
    }
    if named.is_empty() {
        summary.push("skipped  GPU tests: they need a GPU, and run with `cargo xtask gpu`".into());
    }
    println!("\n{}", summary.join("\n"));
    passed
}

struct Checks<'a> {
    workspace: &'a Workspace,
    /// Whether a missing tool is a failure.
    strict: bool,
    may_download: bool,
}

impl Checks<'_> {
    fn run(&self, step: Step) -> Result<Outcome> {
        let Self { workspace, .. } = *self;
        let deny = ["--all-targets", "--", "-Dwarnings"];
        match step {
            Step::Fmt => workspace.cargo("fmt").args(["--all", "--check"]).run()?,
            Step::Ruff => return self.ruff(),
            Step::Mypy => return self.mypy(),
            Step::Shellcheck => return self.lint("shellcheck", &[&["xtask/run.sh", ".ci/run"]]),
            Step::Clippy => self.cargo("clippy").args(deny).run()?,
            Step::Test => self.cargo("test").arg("--no-fail-fast").run()?,
            Step::Loom => ["cuda-graph", CANDLE]
                .into_iter()
                .try_for_each(|p| self.loom(p))?,
            Step::Doc => (self.cargo("doc").arg("--no-deps"))
                .env("RUSTDOCFLAGS", "-Dwarnings")
                .run()?,
            Step::Package => package::run(workspace, None)?,
            Step::Compatibility if !self.strict => {
                return Ok(Outcome::Skipped("needs --full".into()));
            }
            Step::Compatibility => compatibility::run(workspace, None)?,
            Step::RealModel if !self.may_download => {
                let why = "downloads 269 MB, so it runs only if named";
                return Ok(Outcome::Skipped(why.into()));
            }
            Step::RealModel => run_some_tests(|| {
                Ok((workspace.cargo("test"))
                    .args(["--locked", "--release", "--package", CANDLE])
                    .args(["--example=generate", "--", "--ignored"]))
            })?,
            _ if !self.strict => {
                return Ok(Outcome::Skipped("needs the CUDA toolkit and --full".into()));
            }
            Step::Bindings => {
                codegen::run(
                    &workspace.root,
                    &Toolkit::find()?.include(),
                    codegen::Mode::Check,
                )?;
            }
            Step::Symbols => self.symbols(&Toolkit::find()?)?,
            Step::Ptx => return self.ptx(&Toolkit::find()?),
            Step::ToolkitTests => {
                let toolkit = Toolkit::find()?;
                let args = ["--tests", "--", "--ignored", "toolkit"];
                run_some_tests(|| toolkit.with_libraries(self.cargo("test").args(args)))?;
            }
            Step::CudaClippy => Toolkit::find()?
                .cargo(workspace, "clippy")?
                .args(deny)
                .run()?,
            Step::LibrariesClippy => Toolkit::find()?
                .cargo_with_libraries(workspace, "clippy", Vec::new())?
                .args(deny)
                .run()?,
            Step::CudaCompatibility => compatibility::run(workspace, Some(&Toolkit::find()?))?,
            Step::CudaBuild => self.cuda_build(&Toolkit::find()?)?,
            Step::CudaCpuTests => self.cuda_cpu_tests(&Toolkit::find()?)?,
            Step::Traces => self.traces(&Toolkit::find()?)?,
            Step::Imports => imports::check(workspace, &Toolkit::find()?)?,
        }
        Ok(Outcome::Passed)
    }

    /// A cargo command over everything that builds without the toolkit.
    fn cargo(&self, subcommand: &str) -> Cmd<'_> {
        (self.workspace.cargo(subcommand))
            .args(["--locked", "--workspace"])
            .arg(format!("--features={TESTS}/candle,{TESTS}/nccl"))
    }

    /// Runs a `tool` that does not come with Rust, once for each list of arguments.
    fn lint(&self, tool: &str, runs: &[&[&str]]) -> Result<Outcome> {
        let sh = &self.workspace.sh;
        if cmd!(sh, "{tool} --version").output().is_err() {
            let why = format!("needs {tool} (`pip install -r .ci/requirements.txt`)");
            ensure!(!self.strict, why);
            return Ok(Outcome::Skipped(why));
        }
        for &args in runs {
            (cmd!(sh, "{tool} {args...}"))
                .env("RUFF_CACHE_DIR", self.workspace.target.join("ruff"))
                .env("MYPY_CACHE_DIR", self.workspace.target.join("mypy"))
                .run()?;
        }
        Ok(Outcome::Passed)
    }

    fn ruff(&self) -> Result<Outcome> {
        // The peers import each other, and ruff sorts such imports apart.
        let settings = ["--config", PYTHON_SETTINGS, "--config=src=['tests/peers']"];
        let runs = [&["check"][..], &["format", "--check"]].map(|run| [run, &settings].concat());
        self.lint("ruff", &[&runs[0], &runs[1]])
    }

    fn mypy(&self) -> Result<Outcome> {
        let mut args = vec!["--config-file", PYTHON_SETTINGS];
        // mypy refuses a folder that has no Python.
        for folder in ["tests/peers", "tests/python_host"] {
            let files = self.workspace.sh.read_dir(folder).unwrap_or_default();
            if (files.iter()).any(|file| file.extension().is_some_and(|end| end == "py")) {
                args.push(folder);
            }
        }
        self.lint("mypy", &[&args])
    }

    fn loom(&self, package: &str) -> Result<()> {
        // `cargo rustc` gives the flag to this crate alone. RUSTFLAGS would rebuild its dependencies.
        let build = (self.workspace.cargo("rustc")).args([
            "--locked",
            "--package",
            package,
            "--lib",
            "--profile=test",
        ]);
        let artifacts = workspace::artifacts(build, ["--", "--cfg", "cuda_graph_loom"])?;
        let models = (artifacts.into_iter())
            .find_map(|artifact| artifact.executable.filter(|_| artifact.profile.test))
            .with_context(|| format!("cargo built no test executable for {package}"))?;
        run_some_tests(|| Ok(cmd!(self.workspace.sh, "{models} loom")))
            .with_context(|| format!("in {package}"))
    }

    fn cuda_build(&self, toolkit: &Toolkit) -> Result<()> {
        // By name, since cargo refuses `--test=*` if one of the tests lacks a feature.
        let tests = (self.workspace.packages.iter())
            .filter(|package| package.name != "xtask")
            .flat_map(|package| &package.targets)
            .filter(|target| target.is_test() && !programs::needs_libraries(target))
            .map(|target| format!("--test={}", target.name));
        let build = toolkit.cargo(self.workspace, "build")?;
        Ok(build.args(["--bins", "--examples"]).args(tests).run()?)
    }

    fn cuda_cpu_tests(&self, toolkit: &Toolkit) -> Result<()> {
        let Self { workspace, .. } = *self;
        let tests = workspace::artifacts(toolkit.cargo(workspace, "build")?, ["--test=candle"])?
            .into_iter()
            .find_map(|artifact| artifact.executable.filter(|_| artifact.profile.test))
            .context("cargo did not build the tests")?;
        // The program needs a driver just to start.
        let folder = workspace.target.join("stub");
        workspace.fresh_dir(&folder)?;
        let stub = toolkit.stubs().join("libcuda.so");
        workspace.sh.copy_file(stub, folder.join("libcuda.so.1"))?;
        let path = env::join_paths([folder, toolkit.lib()])?;
        run_some_tests(|| Ok(cmd!(workspace.sh, "{tests}").env("LD_LIBRARY_PATH", &path)))
    }

    fn traces(&self, toolkit: &Toolkit) -> Result<()> {
        let Self { workspace, .. } = *self;
        let build = toolkit.cargo(workspace, "build")?;
        let targets = ["--lib", "--test=traces", "--example=python_host"];
        let artifacts = workspace::artifacts(build, targets)?;
        let built = |name: &str| {
            (artifacts.iter().filter(|built| built.target.name == name))
                .find_map(programs::linked_file)
                .with_context(|| format!("cargo did not build {name}"))
        };
        let (tests, double) = (built("traces")?, built("driver_double")?);
        let python_host = built("python_host")?;

        // The loader takes links to one file for one library, so they share the double's state.
        let folder = workspace.target.join("double");
        workspace.fresh_dir(&folder)?;
        let first = folder.join(DOUBLED_LIBRARIES[0]);
        workspace.sh.copy_file(double, &first)?;
        for name in &DOUBLED_LIBRARIES[1..] {
            workspace.sh.hard_link(&first, folder.join(name))?;
        }
        // NVRTC is the real one.
        let path = env::join_paths([folder, toolkit.lib()])?;
        run_some_tests(|| {
            Ok(cmd!(workspace.sh, "{tests}")
                .env("LD_LIBRARY_PATH", &path)
                .env("PYTHON_HOST_LIBRARY", &python_host))
        })
    }

    fn symbols(&self, toolkit: &Toolkit) -> Result<()> {
        let sh = &self.workspace.sh;
        let bindings = sh.read_file("cuda-graph-sys/src/generated/functions.rs")?;
        let bound: Vec<_> = (bindings.split("pub fn ").skip(1))
            .filter_map(|declaration| declaration.split('(').next())
            .collect();
        ensure!(!bound.is_empty(), "found no function in the bindings");

        let stub = toolkit.stubs().join("libcuda.so");
        let listing = cmd!(sh, "nm --dynamic --defined-only {stub}").read()?;
        let defined: HashSet<_> = listing.split_whitespace().collect();
        let missing: Vec<_> = bound
            .iter()
            .filter(|name| !defined.contains(*name))
            .collect();
        ensure!(missing.is_empty(), "{} lacks {missing:?}", stub.display());
        eprintln!("{} symbols resolve", bound.len());
        Ok(())
    }

    fn ptx(&self, toolkit: &Toolkit) -> Result<Outcome> {
        let sh = &self.workspace.sh;
        let files = cmd!(sh, "git ls-files -z '*.ptx'").read()?;
        if files.is_empty() {
            return Ok(Outcome::Skipped("no .ptx file is committed".into()));
        }
        let (ptxas, object) = (toolkit.ptxas(), self.workspace.target.join("ptx-check.o"));
        for file in files.split_terminator('\0') {
            cmd!(
                sh,
                "{ptxas} --gpu-name=sm_90 --warning-as-error --output-file {object} {file}"
            )
            .run()?;
        }
        Ok(Outcome::Passed)
    }
}

/// Runs a filtered libtest command, which on its own would pass if the filter matched nothing.
fn run_some_tests<'a>(tests: impl Fn() -> Result<Cmd<'a>>) -> Result<()> {
    let listing = tests()?.arg("--list").read()?;
    if !listing.lines().any(|line| line.ends_with(": test")) {
        bail!("no test matches `{}`", tests()?);
    }
    Ok(tests()?.run()?)
}
