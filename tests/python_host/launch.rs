//! Runs `host.py` for a test.

use std::env;
use std::process::Command;

use anyhow::{Context, Result, ensure};

/// Runs the script's function of this name, in an interpreter of its own, which must exit cleanly.
pub fn python(scenario: &str) -> Result<()> {
    let library = env::var_os("PYTHON_HOST_LIBRARY")
        .context("set PYTHON_HOST_LIBRARY to the library that the example `python_host` builds")?;
    let output = Command::new("python3")
        .args(["-u", "-c", include_str!("host.py"), scenario])
        .arg(library)
        .env_remove("CUDA_GRAPH_DISABLE")
        .output()
        .context("starting python3")?;
    let printed = String::from_utf8_lossy(&output.stdout);
    let complaints = String::from_utf8_lossy(&output.stderr);
    println!("{printed}{complaints}");
    ensure!(
        output.status.success(),
        "Python ended with {}",
        output.status
    );
    ensure!(
        printed.contains(&format!("{scenario} has passed")),
        "the script ended early"
    );
    ensure!(!complaints.contains("panicked"), "the library panicked");
    Ok(())
}
