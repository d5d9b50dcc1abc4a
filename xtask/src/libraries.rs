//! Finds or installs NCCL and cuDNN, which a few tests and examples link and no toolkit includes.

use std::env;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, bail, ensure};

use crate::install::{self, Client};
use crate::toolkit::{FINISHED, Toolkit};

#[derive(Debug)]
struct Library {
    /// As the linker knows it.
    name: &'static str,
    /// The version of NVIDIA's wheel.
    version: &'static str,
    conda_package: &'static str,
}

const LIBRARIES: [Library; 2] = [
    Library {
        name: "nccl",
        version: "2.28.9",
        conda_package: "nccl>=2.28,<3",
    },
    Library {
        name: "cudnn",
        version: "9.15.1.9",
        conda_package: "libcudnn=9",
    },
];

/// Installs each library that the toolkit and the system lack. Returns the folders of our copies.
pub fn ensure(toolkit: &Toolkit) -> Result<Vec<PathBuf>> {
    let cuda = toolkit.major_version()?;
    let missing = LIBRARIES.iter().filter(|l| !l.is_provided(toolkit));
    missing.map(|library| library.ensure(cuda)).collect()
}

/// The same folders, as far as they are installed already.
pub fn installed(toolkit: &Toolkit) -> Result<Vec<PathBuf>> {
    let cuda = toolkit.major_version()?;
    Ok((LIBRARIES.iter().filter(|l| !l.is_provided(toolkit)))
        .filter_map(|library| library.dir(cuda))
        .filter(|dir| dir.join(FINISHED).is_file())
        .map(|dir| dir.join("lib"))
        .collect())
}

impl Library {
    /// The file that the linker looks for, and the one that the loader does.
    fn files(&self) -> [String; 2] {
        let (major, _) = self.version.split_once('.').unwrap_or_default();
        let name = self.name;
        [format!("lib{name}.so"), format!("lib{name}.so.{major}")]
    }

    fn is_in(&self, folder: &Path) -> bool {
        self.files().iter().all(|file| folder.join(file).is_file())
    }

    fn is_provided(&self, toolkit: &Toolkit) -> bool {
        // The compiler prints the bare name of a file that it does not find.
        let linker_finds = |file: &String| {
            let query = format!("-print-file-name={file}");
            (Command::new("cc").arg(query).output()).is_ok_and(|o| o.stdout.starts_with(b"/"))
        };
        self.is_in(&toolkit.lib()) || self.files().iter().all(linker_finds)
    }

    fn wheel(&self, cuda: u32) -> String {
        format!("nvidia-{}-cu{cuda}=={}", self.name, self.version)
    }

    fn dir(&self, cuda: u32) -> Option<PathBuf> {
        let folder = format!(".cache/cuda-graph/{}-cu{cuda}", self.name);
        Some(env::home_dir()?.join(folder))
    }

    fn ensure(&self, cuda: u32) -> Result<PathBuf> {
        let name = self.name;
        let dir = (self.dir(cuda)).context("there is no home folder to install libraries in")?;
        let shown = dir.display();
        let _lock = install::lock(&dir).with_context(|| format!("cannot write beside {shown}"))?;
        if fs::read_to_string(dir.join(FINISHED)).is_ok_and(|version| version == self.version) {
            return Ok(dir.join("lib"));
        }
        let mut failures = Vec::new();
        for client in [Client::Pip, Client::Micromamba] {
            let source = client.name();
            eprintln!("Installing lib{name} from {source} into {shown}, which takes up to 1 GB.");
            match self.install(client, cuda, &dir) {
                Ok(()) => return Ok(dir.join("lib")),
                Err(error) => failures.push(format!("from {source} ({error:#})")),
            }
            install::remove(&dir)?;
        }
        bail!(
            "cannot install lib{name} {}. Get it from NVIDIA, or leave out what needs it with --only",
            failures.join(", nor ")
        )
    }

    /// Leaves out the packages' dependencies, which would hide the toolkit's own cuBLAS.
    fn install(&self, client: Client, cuda: u32, dir: &Path) -> Result<()> {
        install::remove(dir)?;
        let lib = dir.join("lib");
        match client {
            Client::Pip => {
                let wheels = dir.join("wheels");
                install::run(
                    client
                        .install_into(&wheels)
                        .arg("--no-deps")
                        .arg(self.wheel(cuda)),
                )?;
                fs::rename(wheels.join("nvidia").join(self.name).join("lib"), &lib)
                    .context("the wheel has no libraries")?;
                install::remove(&wheels)?;
            }
            Client::Micromamba => {
                let version = format!("cuda-version={cuda}");
                let args = ["--no-deps", self.conda_package, &version];
                install::run(client.install_into(dir).args(args))?;
            }
        }
        install::link_plain_names(&lib)?;
        ensure!(self.is_in(&lib), "the package lacks {:?}", self.files());
        Ok(fs::write(dir.join(FINISHED), self.version)?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_wheel_can_be_linked_once_it_has_its_plain_names() -> Result<()> {
        let ([nccl, cudnn], dir) = (&LIBRARIES, tempfile::tempdir()?);
        assert_eq!(nccl.wheel(12), "nvidia-nccl-cu12==2.28.9");
        for file in ["libnccl.so.2", "libcudnn.so.8"] {
            fs::write(dir.path().join(file), "")?;
        }
        assert!(!nccl.is_in(dir.path()));
        install::link_plain_names(dir.path())?;
        assert!(nccl.is_in(dir.path()));
        assert!(!cudnn.is_in(dir.path()), "another major version");
        Ok(())
    }
}
