//! Device memory stays within a small multiple of what the program holds.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use candle_core::{DType, Device, Tensor};
use cuda_graph_candle::Stepper;

use super::with_each_runner;
use crate::support::{
    CALLS, LARGE, MIB, free_bytes, full, gpu, leave_free, on_another_thread, only, pool_bytes,
};

/// Watches how much of the whole device is taken, beyond what was at the start.
struct Peak<'a> {
    device: &'a Device,
    free_at_start: usize,
    least_free: AtomicUsize,
}

impl<'a> Peak<'a> {
    fn new(device: &'a Device) -> Result<Self> {
        // Kernels, and a runner's first graph, take some memory for good.
        let mut stepper = Stepper::new(device)?;
        for _ in 0..3 {
            stepper.run(|| full(0.0, 1, device)? + 1.0)?;
        }
        drop(stepper);
        pool_bytes(device)?;
        let free = free_bytes(device)?;
        Ok(Self {
            device,
            free_at_start: free,
            least_free: free.into(),
        })
    }

    fn mebibytes(&self) -> usize {
        (self.free_at_start - self.least_free.load(Ordering::Relaxed)) / MIB
    }

    /// Takes a sample, and fails if any so far was above the limit.
    fn is_within(&self, mebibytes: usize) -> Result<()> {
        (self.least_free).fetch_min(free_bytes(self.device)?, Ordering::Relaxed);
        let taken = self.mebibytes();
        ensure!(
            taken <= mebibytes,
            "{taken} MiB are taken, and the limit is {mebibytes}"
        );
        Ok(())
    }
}

/// At the end the two temporaries take 62 MiB.
#[test]
#[ignore = "needs a GPU"]
fn exclusive_kept_results_do_not_hold_on_to_growing_temporaries() -> Result<()> {
    let device = gpu()?;
    let (peak, row) = (Peak::new(&device)?, full(1.0, 1024, &device)?);
    let (mut stepper, mut kept) = (Stepper::new(&device)?, Vec::new());
    for step in 1..=1000 {
        let rows = 8 * step;
        kept.push(stepper.run(|| {
            let scaled = (row.broadcast_as((rows, 1024))? * step as f64)?;
            (&scaled + 1.0)?.get(rows - 1)?.force_contiguous()
        })?);
        if step % 20 == 0 {
            (peak.is_within(5 * 64))
                .with_context(|| format!("step {step}, {:?}", stepper.memory()))?;
        }
    }
    for (step, result) in (1..).zip(&kept) {
        assert_eq!(only(result)?, (step + 1) as f32, "step {step}");
    }
    assert_eq!(stepper.report().captures, 999, "{}", stepper.report());
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn exclusive_what_another_thread_frees_in_mid_step_is_not_held() -> Result<()> {
    let device = gpu()?;
    let peak = Peak::new(&device)?;
    let churn = || {
        (0..100).try_for_each(|tensor| {
            Tensor::zeros(64 * MIB, DType::U8, &device)?;
            (peak.is_within(5 * 96)).with_context(|| format!("tensor {tensor}"))
        })
    };
    let step = |[x]: [&Tensor; 1]| {
        let y = (x + 1.0)?;
        on_another_thread(churn).map_err(|error| candle_core::Error::msg(format!("{error:#}")))?;
        y * 2.0
    };
    with_each_runner(&device, step, |runner| {
        for call in 0..3 {
            let y = runner.run([&full(call as f32, LARGE, &device)?]);
            let y = only(&y.with_context(|| format!("call {call}"))?)?;
            ensure!(y == 2.0 * (call + 1) as f32, "call {call}: {y}");
        }
        Ok(())
    })
}

/// The threads hold 1 GiB between them.
#[test]
#[ignore = "needs a GPU"]
fn exclusive_busy_threads_and_a_stepper_run_side_by_side() -> Result<()> {
    const LIMIT: usize = 4096;
    const STEPS: u32 = 1000;
    let (device, is_done) = (gpu()?, AtomicBool::new(false));
    let peak = Peak::new(&device)?;
    let add_and_wait = || -> Result<()> {
        let x = Tensor::zeros(16 * MIB, DType::F32, &device)?;
        for round in (0..2000).take_while(|_| !is_done.load(Ordering::Relaxed)) {
            let _sum = (&x + &x)?;
            device.synchronize()?;
            (peak.is_within(LIMIT)).with_context(|| format!("a busy thread's round {round}"))?;
        }
        Ok(())
    };
    let count = || -> Result<()> {
        let (mut stepper, mut x) = (Stepper::new(&device)?, full(0.0, 1, &device)?);
        for _ in 0..STEPS {
            x = stepper.run(|| {
                thread::sleep(Duration::from_micros(200));
                &x + 1.0
            })?;
        }
        let (x, report) = (only(&x)?, stepper.report());
        ensure!(
            x == STEPS as f32 && report.fallbacks.is_empty(),
            "{x} [{report}]"
        );
        Ok(())
    };
    thread::scope(|scope| {
        let busy = [(); 8].map(|()| scope.spawn(add_and_wait));
        let counted = count();
        is_done.store(true, Ordering::Relaxed);
        (busy.into_iter()).try_for_each(|thread| thread.join().unwrap())?;
        println!("at most {} MiB were taken", peak.mebibytes());
        counted
    })
}

/// Some step is open at every moment, so memory that waits for a quiet one would never be freed.
#[test]
#[ignore = "needs a GPU"]
fn exclusive_steppers_whose_steps_overlap_keep_flat_memory() -> Result<()> {
    const STEPS: usize = 120;
    const HOST_WORK: Duration = Duration::from_millis(15);
    let device = gpu()?;
    let peak = Peak::new(&device)?;
    let run = |index: u32| -> Result<()> {
        let mut stepper = Stepper::new(&device)?;
        let mut state = Tensor::zeros(2 * MIB, DType::F32, &device)?;
        let mut reserved = Vec::new();
        thread::sleep(HOST_WORK * index / 3);
        for step in 0..STEPS {
            stepper.run(|| {
                state = (&state + 1.0)?;
                thread::sleep(HOST_WORK);
                Ok(())
            })?;
            reserved.push(stepper.memory().reserved / MIB);
            (peak.is_within(3 * 128)).with_context(|| format!("step {step}, MiB: {reserved:?}"))?;
        }
        ensure!(
            reserved.iter().all(|&mebibytes| mebibytes <= 5 * 8),
            "it grows, in MiB: {reserved:?}"
        );
        let (value, report) = (only(&state)?, stepper.report());
        ensure!(
            value == STEPS as f32 && report.fallbacks.is_empty(),
            "{value} [{report}]"
        );
        Ok(())
    };
    thread::scope(|scope| {
        let threads = [0, 1, 2].map(|index| scope.spawn(move || run(index)));
        (threads.into_iter()).try_for_each(|thread| thread.join().unwrap())
    })
}

/// Calls `step` on 512 MiB of ones, with room for one more such tensor but not for two.
fn doubles_on_a_nearly_full_card(
    step: impl Fn([&Tensor; 1]) -> candle_core::Result<Tensor> + Sync,
) -> Result<()> {
    let device = gpu()?;
    let x = Tensor::ones((16_384, 8192), DType::F32, &device)?;
    let doubles = |result: Tensor| {
        let extremes = [only(&result.min(1)?)?, only(&result.max(1)?)?];
        ensure!(extremes == [2.0; 2], "its values lie in {extremes:?}");
        Ok(())
    };
    let _ballast = leave_free(800 * MIB, &device)?;
    doubles(step([&x])?).context("eager")?;
    with_each_runner(&device, &step, |runner| {
        for call in 0..2 * CALLS {
            let result = runner.run([&x]).map_err(anyhow::Error::from);
            (result.and_then(doubles)).with_context(|| format!("call {call}"))?;
        }
        let report = runner.report();
        println!("{report}");
        ensure!(
            report.warm_ups <= 1 || !report.fallbacks.is_empty(),
            "no reason is given"
        );
        Ok(())
    })
}

#[test]
#[ignore = "needs a GPU"]
fn exclusive_a_large_input_and_temporary_run_on_a_nearly_full_card() -> Result<()> {
    doubles_on_a_nearly_full_card(|[x]| (x * 2.0)?.max_keepdim(1))
}

#[test]
#[ignore = "needs a GPU"]
fn exclusive_a_dropped_input_makes_room_for_the_next_on_a_nearly_full_card() -> Result<()> {
    let device = gpu()?;
    let _ballast = leave_free(900 * MIB, &device)?;
    with_each_runner(
        &device,
        |[x]| x.max_keepdim(1),
        |runner| {
            for call in 0..2 * CALLS {
                let x = Tensor::ones((16_384, 8192), DType::F32, &device)
                    .with_context(|| format!("call {call}"))?;
                ensure!(only(&runner.run([&x])?)? == 1.0, "call {call}");
            }
            Ok(())
        },
    )
}

#[test]
#[ignore = "needs a GPU"]
fn exclusive_a_large_input_and_output_run_on_a_nearly_full_card() -> Result<()> {
    doubles_on_a_nearly_full_card(|[x]| x * 2.0)
}
