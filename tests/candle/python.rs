//! Runners in a library that Python loads, alone and beside PyTorch.
//!
//! Where torch is loaded, it takes turns with the runners, and its results are checked too.

#[path = "../python_host/launch.rs"]
mod launch;

use anyhow::Result;

use self::launch::python;

#[test]
#[ignore = "needs a GPU"]
fn runners_work_without_torch() -> Result<()> {
    python("without_torch")
}

#[test]
#[ignore = "needs a GPU"]
fn torch_may_use_the_gpu_before_the_library_is_loaded() -> Result<()> {
    python("torch_first")
}

#[test]
#[ignore = "needs a GPU"]
fn torch_may_be_imported_between_the_load_and_the_first_call() -> Result<()> {
    python("torch_before_the_first_call")
}

#[test]
#[ignore = "needs a GPU"]
fn torch_may_be_imported_after_graphs_were_made() -> Result<()> {
    python("torch_last")
}

#[test]
#[ignore = "needs a GPU"]
fn the_library_may_be_loaded_globally_after_torch() -> Result<()> {
    python("torch_first_global")
}

#[test]
#[ignore = "needs a GPU"]
fn the_library_may_be_loaded_globally_before_torch() -> Result<()> {
    python("torch_last_global")
}

#[test]
#[ignore = "needs a GPU"]
fn a_second_python_thread_may_call_the_runners() -> Result<()> {
    python("second_thread")
}

#[test]
#[ignore = "needs a GPU"]
fn python_exits_cleanly_with_live_runners() -> Result<()> {
    python("exit_with_live_runners")
}
