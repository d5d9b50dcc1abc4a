//! Runs a test again in a child process that finds the double in place of the driver.
//!
//! The loader reads `LD_LIBRARY_PATH` only at start-up, and the core's state is process-wide.

use std::os::unix::fs::symlink;
use std::process::Command;
use std::{env, fs, thread};

use driver_double::Controls;
use tempfile::TempDir;

const TASK: &str = "CUDA_GRAPH_FAULTS_TASK";
const ANSWER: &str = "answer: ";
/// The names under which cudarc and our loader look for the driver.
const LIBRARIES: [&str; 2] = ["libcuda.so", "libcuda.so.1"];

/// A folder to put first on a child's library path.
pub struct Installation(TempDir);

impl Installation {
    pub fn of_the_double() -> Self {
        let double = env::current_exe()
            .unwrap()
            .with_file_name("libdriver_double.so");
        assert!(double.exists(), "cargo has not built {}", double.display());
        let folder = TempDir::new().unwrap();
        for name in LIBRARIES {
            symlink(&double, folder.path().join(name)).unwrap();
        }
        Self(folder)
    }

    /// Files that do not load, which end the search before it finds the machine's own driver.
    pub fn of_no_driver() -> Self {
        let folder = TempDir::new().unwrap();
        for name in LIBRARIES {
            fs::write(folder.path().join(name), "").unwrap();
        }
        Self(folder)
    }

    /// Runs the calling test with `task`. Returns its answer, or else all that it complained of.
    pub fn run(&self, task: &str) -> Result<String, String> {
        let test = thread::current().name().unwrap().to_owned();
        let output = Command::new(env::current_exe().unwrap())
            .args(["--exact", &test, "--nocapture"])
            .env("LD_LIBRARY_PATH", self.0.path())
            .env(TASK, task)
            .env_remove("CUDA_GRAPH_DISABLE")
            .output()
            .unwrap();
        let (stdout, stderr) = (&output.stdout, String::from_utf8_lossy(&output.stderr));
        match String::from_utf8_lossy(stdout).split_once(ANSWER) {
            Some((_, rest)) if output.status.success() => Ok(rest.lines().next().unwrap().into()),
            _ => Err(format!("{}\n{stderr}", output.status)),
        }
    }
}

/// In a child, does its task with `work`, and says so.
pub fn serve(work: impl FnOnce(&str) -> String) -> bool {
    let answer = env::var(TASK).map(|task| println!("{ANSWER}{}", work(&task)));
    answer.is_ok()
}

/// Runs `test` in one child. The result is `None` in that child.
pub fn isolated(install: fn() -> Installation, test: impl FnOnce()) -> Option<Result<(), String>> {
    let is_child = serve(|_| {
        test();
        "passed".into()
    });
    (!is_child).then(|| install().run("run").map(drop))
}

/// Runs `test` in one child, and fails if that does.
pub fn passes(install: fn() -> Installation, test: impl FnOnce()) {
    if let Some(Err(complaint)) = isolated(install, test) {
        panic!("{complaint}");
    }
}

/// Loads the double, for good. Only a child may call this.
pub fn load_double(version: i32) -> &'static Controls {
    // SAFETY: the double has no initialisers. The static comes from the same compilation as our
    // copy of its type, and its library is never unloaded.
    let controls = unsafe {
        let library = Box::leak(Box::new(libloading::Library::new(LIBRARIES[1]).unwrap()));
        &**library.get::<*const Controls>("DRIVER_DOUBLE").unwrap()
    };
    (controls.set_version)(version);
    controls
}
