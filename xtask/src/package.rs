//! Uses the libraries as another project would: from their packages, and by a git URL.

use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use cargo_metadata::Package;
use xshell::cmd;

use crate::toolkit::{self, Toolkit};
use crate::workspace::{self, CANDLE, Workspace};

/// What the README's examples use besides our own crates.
const OTHERS: [&str; 4] = ["candle-core", "candle-nn", "candle-transformers", "ndarray"];
const LICENCES: [&str; 2] = ["LICENSE-APACHE", "LICENSE-MIT"];

/// Builds and runs the README's examples in a new crate, with candle's `cuda` given a `toolkit`.
pub fn run(workspace: &Workspace, toolkit: Option<&Toolkit>) -> Result<()> {
    let sh = &workspace.sh;
    let libraries = Vec::from_iter(workspace.libraries());
    let outside = tempfile::tempdir()?;
    let dir = outside.path();

    let patches = unpack(workspace, &libraries, dir)?;
    let readme = sh.read_file("README.md")?;
    let examples = examples(&readme);
    ensure!(!examples.is_empty(), "the README has no example");
    for (index, example) in examples.iter().enumerate() {
        sh.write_file(dir.join(format!("src/bin/readme{index}.rs")), example)?;
    }

    let git = format!("git = {:?}", format!("file://{}", workspace.root.display()));
    let version = format!("version = \"{}\"", libraries[0].version);
    for (source, patches) in [(git, ""), (version, &patches)] {
        let mut manifest = manifest(workspace, &libraries, &source, toolkit.is_some())?;
        manifest += patches;
        sh.write_file(dir.join("Cargo.toml"), manifest)?;
        // The same versions as ours, so that what has been compiled is used again.
        sh.copy_file("Cargo.lock", dir)?;
        let build = match toolkit {
            Some(toolkit) => toolkit.cargo_outside(workspace, "build")?,
            None => (workspace.cargo("build").arg("--target-dir")).arg(&workspace.target),
        };
        let build = build.arg("--manifest-path").arg(dir.join("Cargo.toml"));
        let artifacts = workspace::artifacts(build, ["--bins"])?;
        let programs = Vec::from_iter(artifacts.into_iter().filter_map(|a| a.executable));
        ensure!(programs.len() == examples.len(), "built {programs:?}");
        for program in programs {
            let command = cmd!(sh, "{program}");
            match toolkit {
                None => run_example(command.into())?,
                Some(toolkit) if toolkit::has_gpu() => toolkit.with_libraries(command)?.run()?,
                Some(_) => println!("Built {program}, which needs a GPU to run"),
            }
        }
    }
    Ok(())
}

/// Packages `libraries`, unpacks them in `dir`, and returns the manifest lines that select them.
fn unpack(workspace: &Workspace, libraries: &[&Package], dir: &Path) -> Result<String> {
    // Building the examples verifies them, and candle is then compiled only once.
    (workspace.cargo("package"))
        .args(["--locked", "--allow-dirty", "--no-verify"])
        .args(libraries.iter().map(|p| format!("--package={}", p.name)))
        .run()?;
    let mut patches = String::from("[patch.crates-io]\n");
    for Package { name, version, .. } in libraries {
        let stem = format!("{name}-{version}");
        let archive = workspace.target.join(format!("package/{stem}.crate"));
        // Packaged files all have one date, so cargo would take an older build of them for current.
        cmd!(workspace.sh, "tar -xzmf {archive} -C {dir}").run()?;
        for file in LICENCES.into_iter().chain(["README.md"]) {
            let packed = workspace.sh.read_file(dir.join(&stem).join(file))?;
            ensure!(
                packed == workspace.sh.read_file(file)?,
                "{stem} has another {file}"
            );
        }
        patches += &format!("{name} = {{ path = \"{stem}\" }}\n");
    }
    Ok(patches)
}

fn manifest(
    workspace: &Workspace,
    libraries: &[&Package],
    source: &str,
    cuda: bool,
) -> Result<String> {
    let mut lines = vec![
        "[package]\nname = \"downstream\"\nedition = \"2024\"".to_owned(),
        "[profile.dev.package.\"*\"]\ndebug = false".to_owned(),
        "[dependencies]".to_owned(),
    ];
    let mut depend = |name: &str, source: &str| {
        let has_cuda = cuda && (name == CANDLE || name.starts_with("candle"));
        let features = if has_cuda { "\"cuda\"" } else { "" };
        lines.push(format!("{name} = {{ {source}, features = [{features}] }}"));
    };
    libraries.iter().for_each(|p| depend(&p.name, source));
    for name in OTHERS {
        let mut known = workspace.packages.iter().flat_map(|p| &p.dependencies);
        let known = known.find(|dependency| dependency.name == name);
        let known = known.with_context(|| format!("the workspace does not use {name}"))?;
        depend(name, &format!("version = \"{}\"", known.req));
    }
    Ok(lines.join("\n") + "\n")
}

/// An example that needs a GPU must say so where there is none.
fn run_example(mut example: Command) -> Result<()> {
    let output = example.output()?;
    let message = String::from_utf8_lossy(&output.stderr);
    let lacks_gpu = output.status.code() == Some(1)
        && message.starts_with("Error: Load(")
        && !toolkit::has_gpu();
    ensure!(
        output.status.success() || lacks_gpu,
        "{example:?} failed: {message}"
    );
    eprint!("{}{message}", String::from_utf8_lossy(&output.stdout));
    Ok(())
}

/// The code of a page's Rust blocks.
fn examples(page: &str) -> Vec<&str> {
    let blocks = page.split("```").skip(1).step_by(2);
    let blocks = blocks.filter_map(|block| block.split_once('\n'));
    let rust = blocks.filter(|(language, _)| language.starts_with("rust"));
    rust.map(|(_, code)| code).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_rust_blocks_are_examples() {
        let page = "rust\n```rust\na\n```\nrust\n```sh\nb\n```\n```rust,no_run\nc\n```\n";
        assert_eq!(examples(page), ["a\n", "c\n"]);
    }
}
