//! What `install_hooks!` costs eager candle, on the host-bound work of `minilm-1x32`.
//!
//! The hooks are put in by the linker, so the comparison needs two programs: `bench` itself and
//! `bench_unhooked`. Host-bound timings differ between processes by far more than the hooks cost.
//! So each program runs as several long-lived workers, all on one CPU, which take turns.
#![allow(unsafe_code)]

use std::cell::RefCell;
use std::collections::VecDeque;
use std::io::{self, BufRead, BufReader, Write};
use std::path::Path;
use std::process::{Child, ChildStdout, Command, Stdio};

use anyhow::{Context, Result, bail, ensure};
use candle_core::{DType, Device};
use candle_transformers::models::bert::BertModel;
use cuda_graph_candle::{Error, Stepper};

use crate::bench::{Measurement, Plan, Variant};
use crate::models::{configs, tokens, weights};

const WORKERS: usize = 8;
/// In a sample. Enough to make the trip through the pipes negligible.
const PASSES: u32 = 5;

pub(super) fn overhead() -> Result<Vec<Measurement>> {
    let hooked = std::env::current_exe()?;
    let unhooked = hooked.with_file_name("bench_unhooked");
    let [unhooked, hooked] = [unhooked, hooked].map(|program| {
        let workers = (0..WORKERS).map(|_| Worker::start(&program));
        workers.collect::<Result<_>>().map(RefCell::new)
    });
    let (unhooked, hooked) = (unhooked?, hooked?);
    let plan = Plan {
        warm_up: WORKERS,
        samples: 20 * WORKERS,
        divisor: PASSES,
        ..Plan::default()
    };
    let measured = plan.measure([variant("eager", &unhooked), variant("hooked", &hooked)])?;
    // Only now, since asking makes a runner, whose streams and handles are not the hooks' cost.
    for (workers, has_hooks) in [(unhooked, false), (hooked, true)] {
        for mut worker in workers.into_inner() {
            let is_right = worker.ask("hooks")? == has_hooks.to_string();
            ensure!(is_right, "a worker is running the wrong program");
        }
    }
    Ok(measured)
}

fn variant<'a>(name: &'static str, workers: &'a RefCell<VecDeque<Worker>>) -> Variant<'a> {
    let ask = |request| workers.borrow_mut()[0].ask(request);
    let read = move |_| Ok(serde_json::from_str::<Vec<f64>>(&ask("read")?)?);
    // An untimed pass pays for the GPU's switch to the next process.
    let next_worker = move || {
        workers.borrow_mut().rotate_left(1);
        ask("warm").map(drop)
    };
    Variant::new(name, move || ask("run"), read).before(next_worker)
}

struct Worker {
    process: Child,
    replies: BufReader<ChildStdout>,
}

impl Worker {
    fn start(program: &Path) -> Result<Self> {
        let mut command = Command::new(program);
        command.arg("--serve");
        let process = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn();
        let mut process = process.with_context(|| format!("cannot start {}", program.display()))?;
        let replies = BufReader::new(process.stdout.take().context("it has no output")?);
        Ok(Self { process, replies })
    }

    fn ask(&mut self, request: &str) -> Result<String> {
        let requests = self.process.stdin.as_mut().context("it has no input")?;
        requests.write_all(format!("{request}\n").as_bytes())?;
        let mut reply = String::new();
        ensure!(self.replies.read_line(&mut reply)? > 0, "a worker has died");
        Ok(reply.trim_end().to_owned())
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        // This closes its input first, which ends it.
        let _ = self.process.wait();
    }
}

/// A worker of the `hooks-overhead` case. It answers each line of its input with one line.
pub fn serve() -> Result<()> {
    let (device, config) = (Device::new_cuda(0)?, configs::minilm());
    let model = BertModel::load(weights(DType::F32, &device), &config)?;
    let ids = tokens(0, (1, 32), config.vocab_size, &device)?;
    let (types, mask) = (ids.zeros_like()?, ids.ones_like()?);
    let pass = || {
        let output = model.forward(&ids, &types, Some(&mask))?;
        device.synchronize().map(|()| output)
    };
    pass()?;
    stay_on_one_cpu().context("cannot choose a CPU")?;

    for request in io::stdin().lines() {
        let reply = match request?.as_str() {
            "hooks" => match Stepper::new(&device) {
                Err(Error::MissingHooks) => false.to_string(),
                other => other.map(|_| true.to_string())?,
            },
            "warm" => pass().map(|_| String::new())?,
            "run" => (0..PASSES).try_fold(String::new(), |reply, _| pass().map(|_| reply))?,
            "read" => serde_json::to_string(&pass()?.flatten_all()?.to_vec1::<f32>()?)?,
            other => bail!("`{other}` is not a request"),
        };
        println!("{reply}");
    }
    Ok(())
}

/// Moves this thread to the last CPU that it may use, which is the same one in every worker.
fn stay_on_one_cpu() -> Result<()> {
    type CpuSet = [u64; 64];
    unsafe extern "C" {
        fn sched_getaffinity(thread: i32, bytes: usize, set: *mut CpuSet) -> i32;
        fn sched_setaffinity(thread: i32, bytes: usize, set: *const CpuSet) -> i32;
    }
    let (mut allowed, mut chosen) = ([0; 64], [0; 64]);
    // SAFETY: the set is as large as stated. Thread 0 is the calling one.
    let status = unsafe { sched_getaffinity(0, size_of::<CpuSet>(), &mut allowed) };
    ensure!(status == 0, io::Error::last_os_error());
    let word = allowed.iter().rposition(|&word| word != 0);
    let word = word.context("none is allowed")?;
    chosen[word] = 1 << allowed[word].ilog2();
    // SAFETY: as above.
    let status = unsafe { sched_setaffinity(0, size_of::<CpuSet>(), &chosen) };
    ensure!(status == 0, io::Error::last_os_error());
    Ok(())
}
