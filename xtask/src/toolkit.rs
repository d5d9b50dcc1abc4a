//! Finds the CUDA toolkit, and sets up the builds that need it.

use std::env;
use std::ffi::{OsStr, OsString};
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use xshell::Cmd;

use crate::workspace::{CANDLE, TESTS, Workspace};

const MISSING: &str = "the CUDA toolkit was not found. `cargo xtask toolkit` installs one, with no \
                       root. Or set CUDA_HOME to your own";

/// The file that marks the end of an install.
pub const FINISHED: &str = "finished";

/// What candle's kernels are compiled for on a machine with no GPU to ask: Hopper.
const DEFAULT_COMPUTE_CAP: &str = "90";

#[derive(Debug, PartialEq, Eq)]
pub struct Toolkit {
    /// Holds `bin`.
    root: PathBuf,
    /// Holds `include` and the libraries. In a conda environment that is not `root`.
    home: PathBuf,
}

impl Toolkit {
    pub fn find() -> Result<Self> {
        let named = ["CUDA_HOME", "CUDA_PATH"].map(|name| env::var_os(name).map(PathBuf::from));
        let cached = env::home_dir().map(|home| home.join(".cache/cuda-graph/toolkit"));
        let path = env::var_os("PATH").unwrap_or_default();
        let installed = Self::install_dir().filter(|dir| dir.join(FINISHED).is_file());
        (named.into_iter().chain([cached]).flatten())
            .chain(env::split_paths(&path))
            .chain(["/usr/local/cuda".into(), "/opt/cuda".into()])
            .chain(installed)
            .find_map(|dir| Self::around(&dir))
            .context(MISSING)
    }

    /// Where xtask installs a toolkit, if it finds none.
    pub fn install_dir() -> Option<PathBuf> {
        Some(env::home_dir()?.join(".cache/cuda-graph/installed-toolkit"))
    }

    /// The toolkit whose root, `bin` or `targets/ARCH` folder is `dir`.
    pub fn around(dir: &Path) -> Option<Self> {
        let has_tools = |root: &&Path| {
            ["bin/nvcc", "bin/ptxas"]
                .iter()
                .all(|t| root.join(t).is_file())
        };
        let root = dir.ancestors().take(3).find(has_tools)?;
        let homes = [
            dir.to_owned(),
            root.to_owned(),
            root.join(format!("targets/{}-linux", env::consts::ARCH)),
            root.join("targets/sbsa-linux"),
        ];
        let home = homes
            .into_iter()
            .find(|home| home.join("include/cuda.h").is_file())?;
        Some(Self {
            root: root.to_owned(),
            home,
        })
    }

    pub fn include(&self) -> PathBuf {
        self.home.join("include")
    }

    /// 13 for CUDA 13.0.
    pub fn major_version(&self) -> Result<u32> {
        let header = fs::read_to_string(self.include().join("cuda.h"))?;
        let version = (header.lines())
            .find_map(|line| line.strip_prefix("#define CUDA_VERSION "))
            .and_then(|number| number.trim().parse::<u32>().ok());
        Ok(version.context("the toolkit's cuda.h names no version")? / 1000)
    }

    pub fn ptxas(&self) -> PathBuf {
        self.root.join("bin/ptxas")
    }

    /// Holds a `libcuda.so` that has every symbol and no code.
    pub fn stubs(&self) -> PathBuf {
        self.lib().join("stubs")
    }

    pub fn lib(&self) -> PathBuf {
        let lib64 = self.home.join("lib64");
        if lib64.is_dir() {
            lib64
        } else {
            self.home.join("lib")
        }
    }

    /// Lets `command` load NVRTC, cuBLAS and the like. The stub driver stays out of its reach.
    pub fn with_libraries<'a>(&self, command: Cmd<'a>) -> Result<Cmd<'a>> {
        self.with_libraries_and(command, Vec::new())
    }

    /// The same, and the libraries in `folders` too.
    pub fn with_libraries_and<'a>(
        &self,
        command: Cmd<'a>,
        folders: Vec<PathBuf>,
    ) -> Result<Cmd<'a>> {
        let folders = [self.lib()].into_iter().chain(folders);
        Ok(command.env("LD_LIBRARY_PATH", prepend("LD_LIBRARY_PATH", folders)?))
    }

    /// A cargo command with candle's `cuda` feature on.
    ///
    /// candle's kernels take minutes to compile, and compile again for another profile, folder or
    /// set of features, so every such command gets the same ones here.
    pub fn cargo<'a>(&self, workspace: &'a Workspace, subcommand: &str) -> Result<Cmd<'a>> {
        Ok((self.cargo_outside(workspace, subcommand)?)
            .args(["--workspace", "--exclude=xtask"])
            .arg(format!("--features={TESTS}/cuda,{CANDLE}/cuda")))
    }

    /// The same with NCCL and cuDNN, which the linker also looks for in `folders`.
    ///
    /// These features compile cudarc and candle again, but not candle's kernels.
    pub fn cargo_with_libraries<'a>(
        &self,
        workspace: &'a Workspace,
        subcommand: &str,
        folders: Vec<PathBuf>,
    ) -> Result<Cmd<'a>> {
        let folders = [self.lib(), self.stubs()].into_iter().chain(folders);
        Ok((self.cargo(workspace, subcommand)?)
            .arg(format!("--features={TESTS}/libraries,{CANDLE}/nccl"))
            .env("LIBRARY_PATH", prepend("LIBRARY_PATH", folders)?))
    }

    /// `cargo` for a crate that is not in the workspace, and turns the feature on itself.
    pub fn cargo_outside<'a>(&self, workspace: &'a Workspace, subcommand: &str) -> Result<Cmd<'a>> {
        let target = match env::var_os("CUDA_GRAPH_CUDA_TARGET_DIR") {
            Some(dir) if !dir.is_empty() => std::path::absolute(dir)?,
            _ => workspace.target.join("cuda"),
        };
        Ok((workspace.cargo(subcommand))
            .args(["--release", "--target-dir"])
            .arg(target)
            .envs(self.variables()?))
    }

    /// What a build with candle's `cuda` feature needs in its environment.
    pub fn variables(&self) -> Result<Vec<(&'static str, OsString)>> {
        let mut variables = self.settings();
        for (name, dirs) in self.search_paths() {
            variables.push((name, prepend(name, dirs)?));
        }
        Ok(variables)
    }

    /// The same as commands for a POSIX shell, with what the program then needs to run.
    pub fn exports(&self) -> String {
        let quoted = |text: &OsStr| format!("'{}'", text.to_string_lossy().replace('\'', r"'\''"));
        let set = |(name, value): (_, OsString)| format!("export {name}={}\n", quoted(&value));
        let extend = |(name, dirs): (&str, Vec<PathBuf>)| {
            let dirs = Vec::from_iter(dirs.iter().map(|dir| quoted(dir.as_os_str())));
            format!(
                "export {name}={}\"${{{name}:+:${name}}}\"\n",
                dirs.join(":")
            )
        };
        let paths =
            (self.search_paths().into_iter()).chain([("LD_LIBRARY_PATH", vec![self.lib()])]);
        (self.settings().into_iter().map(set))
            .chain(paths.map(extend))
            .collect()
    }

    fn settings(&self) -> Vec<(&'static str, OsString)> {
        let home = |name| (name, self.home.clone().into());
        let mut settings = vec![home("CUDA_HOME"), home("CUDA_PATH")];
        if env::var_os("CUDA_COMPUTE_CAP").is_none() && !has_gpu() {
            settings.push(("CUDA_COMPUTE_CAP", DEFAULT_COMPUTE_CAP.into()));
        }
        settings
    }

    fn search_paths(&self) -> [(&'static str, Vec<PathBuf>); 2] {
        let tools = vec![self.root.join("bin"), self.root.join("nvvm/bin")];
        let libraries = vec![self.lib(), self.stubs()];
        [("PATH", tools), ("LIBRARY_PATH", libraries)]
    }
}

/// Whether the driver lists a GPU.
pub fn has_gpu() -> bool {
    let listing = Command::new("nvidia-smi").arg("--list-gpus").output();
    listing.is_ok_and(|output| output.status.success() && output.stdout.starts_with(b"GPU"))
}

fn prepend(variable: &str, dirs: impl IntoIterator<Item = PathBuf>) -> Result<OsString> {
    let old = env::var_os(variable).unwrap_or_default();
    // An empty entry would mean the current folder.
    let old = env::split_paths(&old).filter(|dir| !dir.as_os_str().is_empty());
    env::join_paths(dirs.into_iter().chain(old))
        .with_context(|| format!("the toolkit's path cannot go into {variable}"))
}

#[cfg(test)]
mod tests {
    use xshell::{Shell, cmd};

    use super::*;

    #[test]
    fn a_shell_reads_the_exports_whatever_the_folder_is_called() -> Result<()> {
        let (sh, root) = (Shell::new()?, PathBuf::from("/it's $HOME"));
        let home = root.clone();
        let exports = Toolkit { root, home }.exports();
        let script = format!("{exports}echo \"$CUDA_HOME,$LIBRARY_PATH,$LD_LIBRARY_PATH\"");
        let shell = cmd!(sh, "sh -uc {script}").env("LIBRARY_PATH", "/a b");
        assert_eq!(
            shell.env_remove("LD_LIBRARY_PATH").read()?,
            "/it's $HOME,/it's $HOME/lib:/it's $HOME/lib/stubs:/a b,/it's $HOME/lib"
        );
        Ok(())
    }

    #[test]
    fn a_conda_toolkit_is_found_from_any_of_its_folders() -> Result<()> {
        let (sh, dir) = (Shell::new()?, tempfile::tempdir()?);
        let root = dir.path().to_owned();
        let home = root.join("targets/sbsa-linux");
        for tool in [
            root.join("bin/nvcc"),
            root.join("bin/ptxas"),
            home.join("bin/nvcc"),
        ] {
            sh.write_file(tool, "")?;
        }
        assert_eq!(Toolkit::around(&root), None, "a compiler without headers");

        sh.write_file(home.join("include/cuda.h"), "")?;
        let folders = [root.clone(), root.join("bin"), home.clone()];
        let expected = Some(Toolkit { root, home });
        for folder in folders {
            assert_eq!(Toolkit::around(&folder), expected);
        }

        let toolkit = expected.context("no toolkit")?;
        assert!(toolkit.major_version().is_err());
        sh.write_file(
            toolkit.include().join("cuda.h"),
            "#define CUDA_VERSION 12080\n",
        )?;
        assert_eq!(toolkit.major_version()?, 12);
        Ok(())
    }
}
