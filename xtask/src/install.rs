//! Installs a CUDA toolkit that suits the driver, with no root.
//!
//! The machine's own pip or micromamba downloads it, so the user's mirror settings apply.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::os::unix::fs::symlink;
use std::path::Path;
use std::process::{Command, Stdio};
use std::{env, io};

use anyhow::{Context, Result, bail, ensure};

use crate::toolkit::{FINISHED, Toolkit};

/// Each CUDA version, newest first, with the first series of drivers that runs its PTX.
const VERSIONS: [(&str, u32); 6] = [
    ("13.0", 580),
    ("12.9", 575),
    ("12.8", 570),
    ("12.6", 560),
    ("12.5", 555),
    ("12.4", 550),
];
/// The version that the project is developed with, and the only one whose wheels have nvcc.
const PREFERRED: &str = VERSIONS[0].0;
/// The oldest compute capability that it compiles for.
const OLDEST_GPU: f32 = 7.5;

/// What candle links, besides the driver.
const LIBRARIES: [&str; 5] = ["cublas", "cublasLt", "cudart", "curand", "nvrtc"];

/// The toolkit that is already there, or else a new one.
pub fn ensure_toolkit() -> Result<Toolkit> {
    if let Ok(toolkit) = Toolkit::find() {
        return Ok(toolkit);
    }
    let version = version_for(&list_gpus())?;
    let clients = clients_for(version)?;
    let dir = Toolkit::install_dir().context("there is no home folder to install it in")?;
    let _lock = lock(&dir).with_context(|| format!("cannot write beside {}", dir.display()))?;
    // Another process may have held the lock.
    if let Ok(toolkit) = Toolkit::find() {
        return Ok(toolkit);
    }
    let mut failures = Vec::new();
    for client in clients {
        let (name, shown) = (client.name(), dir.display());
        eprintln!("Installing CUDA {version} from {name} into {shown}, which takes up to 3 GB.");
        match install(client, version, &dir) {
            Ok(toolkit) => return Ok(toolkit),
            Err(error) => failures.push(format!("from {name}: {error:#}")),
        }
        remove(&dir)?;
    }
    bail!("cannot install CUDA {version} {}", failures.join(", nor "))
}

/// A line for each GPU, as `580.65.06, 9.0`: the driver's version and the compute capability.
fn list_gpus() -> String {
    let query = ["--query-gpu=driver_version,compute_cap", "--format=csv"];
    let output = Command::new("nvidia-smi").args(query).output();
    let listing = output.map(|output| output.stdout).unwrap_or_default();
    String::from_utf8_lossy(&listing).into_owned()
}

/// The newest version that works with all of `gpus`. candle ships PTX, which an older driver refuses.
fn version_for(gpus: &str) -> Result<&'static str> {
    let (mut series, mut has_old_gpu) = (u32::MAX, false);
    for (driver, capability) in gpus.lines().filter_map(|line| line.split_once(", ")) {
        let (major, _) = driver.split_once('.').unwrap_or_default();
        series = major.parse().unwrap_or(series);
        has_old_gpu |= (capability.trim().parse()).is_ok_and(|found: f32| found < OLDEST_GPU);
    }
    let mut versions = VERSIONS.into_iter().skip(has_old_gpu.into());
    let [.., (_, oldest)] = VERSIONS;
    let (version, _) = (versions.find(|&(_, first)| series >= first)).with_context(|| {
        format!("the NVIDIA driver is of series {series}: install {oldest} or later")
    })?;
    Ok(version)
}

/// The clients here that have `version`. Fails before any download if it could not be used.
fn clients_for(version: &str) -> Result<Vec<Client>> {
    ensure!(cfg!(target_os = "linux"), "candle's graphs need Linux");
    ensure!(
        env::var_os("NVCC_CCBIN").is_some() || is_present(Command::new("g++")),
        "nvcc needs a C++ compiler: install g++"
    );
    let (clients, names): (&[_], _) = match version {
        PREFERRED => (&[Client::Pip, Client::Micromamba], "pip or micromamba"),
        _ => (&[Client::Micromamba], "micromamba"),
    };
    let present = Vec::from_iter((clients.iter().copied()).filter(|c| is_present(c.command())));
    ensure!(
        !present.is_empty(),
        "it takes {names} to install CUDA {version}. Or get that from NVIDIA, and set CUDA_HOME"
    );
    Ok(present)
}

#[derive(Clone, Copy, Debug)]
pub enum Client {
    Pip,
    Micromamba,
}

impl Client {
    pub fn name(self) -> &'static str {
        match self {
            Self::Pip => "NVIDIA's wheels",
            Self::Micromamba => "conda-forge",
        }
    }

    fn command(self) -> Command {
        let (program, args): (_, &[&str]) = match self {
            Self::Pip => ("python3", &["-m", "pip"]),
            Self::Micromamba => ("micromamba", &[]),
        };
        let mut command = Command::new(program);
        command.args(args);
        command
    }

    /// A command that installs into `dir` the packages that are added to it.
    pub fn install_into(self, dir: &Path) -> Command {
        let mut command = self.command();
        command.args(match self {
            Self::Pip => ["install", "--only-binary=:all:", "--no-user", "--target"],
            Self::Micromamba => ["create", "--yes", "--channel=conda-forge", "--prefix"],
        });
        command.arg(dir);
        command
    }
}

/// Until the last line has run, `dir` is not taken for a toolkit, so Ctrl-C is safe at any time.
fn install(client: Client, version: &str, dir: &Path) -> Result<Toolkit> {
    remove(dir)?;
    match client {
        Client::Pip => from_wheels(version, dir)?,
        Client::Micromamba => run(client.install_into(dir).args(conda_packages(version)))?,
    }
    let toolkit = Toolkit::around(dir).context("the packages have no nvcc, or no headers")?;
    try_out(&toolkit).context("the toolkit does not work here")?;
    fs::write(dir.join(FINISHED), version)?;
    Ok(toolkit)
}

fn conda_packages(version: &str) -> impl Iterator<Item = String> {
    let lines = include_str!("../toolkit.txt").lines();
    (lines.filter(|line| !line.starts_with('#'))).map(move |line| line.replace(PREFERRED, version))
}

/// Lays the wheels out as a toolkit. They are made for running, and lack what a linker looks for.
fn from_wheels(version: &str, dir: &Path) -> Result<()> {
    let wheels = dir.join("wheels");
    let parts = "cccl,crt,cublas,cudart,curand,nvcc,nvrtc,nvvm";
    run((Client::Pip.install_into(&wheels)).arg(format!("cuda-toolkit[{parts}]=={version}.*")))?;
    for entry in fs::read_dir(wheels.join("nvidia/cu13")).context("the wheels have no toolkit")? {
        let entry = entry?;
        fs::rename(entry.path(), dir.join(entry.file_name()))?;
    }
    remove(&wheels)?;

    let lib = dir.join("lib");
    link_plain_names(&lib)?;

    // The driver cannot serve instead: a container often has it only as `libcuda.so.1`.
    let stubs = lib.join("stubs");
    fs::create_dir_all(&stubs)?;
    let header = fs::read_to_string(dir.join("include/cuda.h")).context("cannot read cuda.h")?;
    fs::write(stubs.join("cuda.c"), stub_driver(&header))?;
    run(Command::new("cc")
        .args(["-shared", "-fPIC", "-Wl,-soname,libcuda.so.1"])
        .args(["-o", "libcuda.so", "cuda.c"])
        .current_dir(stubs))
}

/// Gives each `libNAME.so.N` in `lib` the name `libNAME.so` too, which a linker looks for.
pub fn link_plain_names(lib: &Path) -> Result<()> {
    for entry in fs::read_dir(lib)? {
        let name = entry?.file_name();
        if let Some((stem, _)) = name.to_string_lossy().split_once(".so.") {
            let plain = lib.join(format!("{stem}.so"));
            if !plain.exists() {
                symlink(&name, plain)?;
            }
        }
    }
    Ok(())
}

/// C source in which each function of `header` returns `CUDA_ERROR_STUB_LIBRARY`.
fn stub_driver(header: &str) -> String {
    let is_function = |word: &&str| {
        (word.strip_prefix("cu")).is_some_and(|rest| rest.starts_with(char::is_uppercase))
    };
    let words = header.split(|c: char| !c.is_ascii_alphanumeric() && c != '_');
    // The header's macros add the suffixes of the per-thread default stream.
    let variants = |name| ["", "_ptds", "_ptsz"].map(|suffix| format!("{name}{suffix}"));
    let names = BTreeSet::from_iter(words.filter(is_function).flat_map(variants));
    let define = |name| format!("int {name}(void) {{ return 34; }}\n");
    names.into_iter().map(define).collect()
}

/// Compiles a kernel and links what candle does. A C++ compiler that nvcc does not accept, say,
/// shows here in seconds instead of minutes into a build.
fn try_out(toolkit: &Toolkit) -> Result<()> {
    let dir = tempfile::tempdir()?;
    let source = "#include <cuda.h>\n#include <cuda_bf16.h>\n#include <cuda/std/limits>\n\
                  __global__ void twice(__nv_bfloat16 *x) { *x = __float2bfloat16(2); }\n\
                  int main() { return cuInit(0); }\n";
    fs::write(dir.path().join("trial.cu"), source)?;
    let mut nvcc = Command::new("nvcc");
    nvcc.args(["trial.cu", "-lcuda"]);
    nvcc.args(LIBRARIES.map(|library| format!("-l{library}")));
    run(nvcc.envs(toolkit.variables()?).current_dir(&dir))
}

/// Shows the command's progress on standard error, since standard output is for `eval`.
pub fn run(command: &mut Command) -> Result<()> {
    let program = command.get_program().display().to_string();
    let status = command.stdin(Stdio::null()).stdout(io::stderr()).status();
    let status = status.with_context(|| format!("cannot start {program}"))?;
    ensure!(status.success(), "{program} ended with {status}");
    Ok(())
}

fn is_present(mut command: Command) -> bool {
    (command.arg("--version").output()).is_ok_and(|output| output.status.success())
}

/// Waits until no other process is installing into `dir`.
pub fn lock(dir: &Path) -> io::Result<File> {
    dir.parent().map_or(Ok(()), fs::create_dir_all)?;
    let file = File::create(dir.with_extension("lock"))?;
    if file.try_lock().is_err() {
        eprintln!("Waiting for another install into {}.", dir.display());
        file.lock()?;
    }
    Ok(file)
}

pub fn remove(dir: &Path) -> Result<()> {
    match fs::remove_dir_all(dir) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        result => result.with_context(|| format!("cannot remove {}", dir.display())),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_version_is_the_newest_that_the_driver_and_every_gpu_can_run() -> Result<()> {
        for (gpus, expected) in [
            ("", "13.0"),
            ("No devices were found\n", "13.0"),
            ("driver_version, compute_cap\n610.12, 12.0\n", "13.0"),
            ("580.65.06, 7.5\n", "13.0"),
            ("580.65.06, 7.0\n580.65.06, 9.0\n", "12.9"),
            ("570.172.08, [N/A]\n", "12.8"),
            ("565.57.01, 8.6\n", "12.6"),
            ("550.54.14, 7.0\n", "12.4"),
        ] {
            assert_eq!(version_for(gpus)?, expected, "{gpus}");
        }
        let error = version_for("535.104.05, 8.0\n").unwrap_err().to_string();
        assert!(error.contains("535: install 550"), "{error}");
        Ok(())
    }

    #[test]
    fn conda_is_asked_for_the_chosen_version() {
        let packages = Vec::from_iter(conda_packages("12.8"));
        assert_eq!(packages[..2], ["cuda-version=12.8", "cuda-cccl"]);
    }

    #[test]
    fn the_stub_driver_defines_each_function_once() {
        let header = "#define cuMemcpy __CUDA_API_PTDS(cuMemcpy_v2)\n\
                      CUresult CUDAAPI cuMemcpy(cuuint64_t size); // ::cuMemcpy, current";
        let source = stub_driver(header);
        assert_eq!(source.lines().count(), 6, "{source}");
        assert!(source.contains("int cuMemcpy_v2_ptds(void)"), "{source}");
    }
}
