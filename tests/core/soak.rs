//! A minute of random work on eight threads.

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};
use std::{env, thread};

use anyhow::{Context, Result, ensure};
use cuda_graph::{Buffer, Graph, GraphMemory};
use cuda_graph_tests::gpu::{Gpu, values};

use crate::random::Stage;
use crate::support::{allocated_bytes, memory_returns_to};
use crate::updating::{MIB, resident_bytes};

const THREADS: usize = 8;
/// Memory is read between rounds, when all that was made must be gone.
const ROUNDS: u32 = 12;
/// Several times what the scripts hold at once. Releases must keep up while captures overlap.
const MOST_UNRELEASED: usize = 2000;
/// Both kinds of memory move in steps.
const SLACK: u64 = 8 * MIB;

/// `SOAK_SECONDS` changes it, for a quick trial or a longer hunt.
fn length() -> Result<Duration> {
    let seconds = env::var("SOAK_SECONDS").map_or(Ok(60), |text| text.parse());
    Ok(Duration::from_secs(seconds.context("SOAK_SECONDS")?))
}

struct Soak {
    gpu: Gpu,
    stage: Stage,
    next_seed: AtomicU64,
    /// Every thread adds 1 for each script, with a kernel that is not atomic.
    scripts: Buffer<i32>,
}

impl Soak {
    fn work(&self, number: usize, until: Instant) -> Result<()> {
        let context = &self.gpu.context;
        let mut streams = [context.new_stream()?, context.per_thread_stream()];
        streams.rotate_left(number % 2);
        let mut g = Graph::builder(&streams[0]);
        g.launch(self.gpu.inc(&self.scripts))?;
        let mut count = g.finish()?.instantiate()?;
        loop {
            let seed = self.next_seed.fetch_add(1, Ordering::Relaxed);
            self.stage.play(seed, &streams)?;
            count.launch()?;
            let unreleased = self.stage.unreleased();
            ensure!(unreleased < MOST_UNRELEASED, "{unreleased} graphs are held");
            if Instant::now() >= until {
                return Ok(());
            }
        }
    }

    fn round(&self, length: Duration) -> Result<()> {
        let until = Instant::now() + length;
        thread::scope(|scope| {
            let threads: [_; THREADS] =
                std::array::from_fn(|number| scope.spawn(move || self.work(number, until)));
            (threads.into_iter()).try_for_each(|thread| thread.join().expect("no panic"))
        })
    }
}

/// A leak would be in all of the last readings, and in none of the first half.
fn ensure_flat(what: &str, bytes: &[u64]) -> Result<()> {
    let early = bytes[..bytes.len() / 2]
        .iter()
        .max()
        .context("no reading")?;
    let is_flat = bytes.iter().rev().take(3).any(|&late| late < early + SLACK);
    ensure!(is_flat, "{what} memory grows: {bytes:?}");
    Ok(())
}

/// It is exclusive because only the device's free memory shows what the driver holds for itself.
#[test]
#[ignore = "needs a GPU"]
fn exclusive_eight_threads_give_right_results_in_flat_memory_for_a_minute() -> Result<()> {
    let gpu = Gpu::new()?;
    let soak = Soak {
        stage: Stage::new(&gpu)?,
        next_seed: AtomicU64::new(0),
        scripts: gpu.int(0)?,
        gpu,
    };
    let (gpu, stage) = (&soak.gpu, &soak.stage);
    let (before, mut host, mut device) = (allocated_bytes(gpu)?, Vec::new(), Vec::new());
    for round in 0..ROUNDS {
        (soak.round(length()? / ROUNDS))
            .and_then(|()| stage.empties())
            .and_then(|()| memory_returns_to(gpu, before))
            .with_context(|| format!("round {round}"))?;
        let played = soak.next_seed.load(Ordering::Relaxed);
        assert_eq!(values([&soak.scripts])?, [played as i32], "round {round}");

        GraphMemory::trim(&gpu.context)?;
        let (free, total) = gpu.context.mem_get_info()?;
        device.push((total - free) as u64);
        host.push(resident_bytes()?);
    }
    let (built, updated) = (stage.built(), stage.updated_in_place());
    println!("{built} graphs, {updated} updates in place\nhost: {host:?}\ndevice: {device:?}");
    ensure_flat("host", &host).and(ensure_flat("device", &device))
}
