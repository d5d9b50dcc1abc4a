//! A process that ends while its graphs are alive and running.

use std::cell::RefCell;
use std::process::{self, Command, Stdio};
use std::{env, mem};

use anyhow::{Result, bail, ensure};
use cuda_graph::{Callback, Executable, PinnedBuffer};
use cuda_graph_tests::gpu::Gpu;

use crate::support::{How, build};

const NAME: &str = "exit::the_process_exits_cleanly_with_graphs_alive_and_in_flight";
/// Set in a child, to the way in which it ends.
const VARIABLE: &str = "CUDA_GRAPH_TEST_ENDING";
const ENDINGS: [&str; 4] = ["exit", "leak", "drop", "thread-local"];
const LAST_WORDS: &str = "ending with launches in flight";

thread_local! {
    static KEPT: RefCell<Option<Executable>> = const { RefCell::new(None) };
}

// gate -> captured inc -> if { inc, in a temporary } -> copy to the host -> callback
fn end_in_flight(ending: &str) -> Result<()> {
    let gpu = Gpu::new()?;
    let (a, pinned) = (gpu.int(0)?, PinnedBuffer::<i32>::zeros(&gpu.stream, 1)?);
    let graph = build(&gpu, |g| {
        How::Captured.incs(&gpu, g, &a, 1)?;
        g.if_then(&a, |g| {
            let temporary = g.alloc(1)?;
            g.copy(&a, &temporary)?;
            g.launch(gpu.inc(&temporary))?;
            g.copy(&temporary, &a)?;
            g.free(&temporary).map(drop)
        })?;
        g.copy(&a, &pinned)?;
        g.add(Callback::with_buffer(&pinned, |value| {
            value[0].update(|value| value * 10)
        }))
    })?;
    let mut executable = graph.instantiate()?;
    executable.launch()?;
    assert_eq!(pinned.host()?.to_vec(), [20]);

    // The gate is never opened, so the launch is still queued when the process ends.
    mem::forget(gpu.close_gate(&gpu.stream)?);
    executable.launch()?;
    ensure!(!executable.completion()?.is_done()?, "the launch has ended");
    println!("{LAST_WORDS}");
    match ending {
        "exit" => process::exit(0),
        "leak" => mem::forget((graph, executable)),
        "drop" => drop((graph, executable)),
        "thread-local" => KEPT.set(Some(executable)),
        other => bail!("{VARIABLE} is {other:?}, not one of {ENDINGS:?}"),
    }
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn the_process_exits_cleanly_with_graphs_alive_and_in_flight() -> Result<()> {
    if let Ok(ending) = env::var(VARIABLE) {
        return end_in_flight(&ending);
    }
    let program = env::current_exe()?;
    let children = ENDINGS.map(|ending| {
        Command::new(&program)
            .args(["--ignored", "--exact", NAME, "--nocapture"])
            .env(VARIABLE, ending)
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
    });
    let outputs = children.map(|child| child?.wait_with_output());
    for (ending, output) in ENDINGS.into_iter().zip(outputs) {
        let output = output?;
        let [stdout, stderr] = [&output.stdout, &output.stderr].map(|b| String::from_utf8_lossy(b));
        ensure!(
            output.status.success() && stdout.contains(LAST_WORDS) && !stderr.contains("panicked"),
            "{ending}: {}\n{stdout}{stderr}",
            output.status
        );
    }
    Ok(())
}
