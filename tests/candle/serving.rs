//! Buckets, budgets, threads and skipping the copies.

use std::num::NonZeroUsize;
use std::sync::mpsc;
use std::thread;

use anyhow::Result;
use candle_core::{Device, Tensor};
use cuda_graph_candle::{Buckets, Error, Graphed, Mode, Stepper};

use crate::support::{
    CALLS, LARGE, assert_fell_back, assert_replayed, full, gpu, only, pool_bytes, read,
};

#[test]
#[ignore = "needs a GPU"]
fn prepared_buckets_replay_every_length_with_fresh_padding() -> Result<()> {
    let device = gpu()?;
    let rows = Buckets::new([1, 4]).pad(0, 0, 0.0).trim(0, 0).trim(1, 0);
    let lengths = Buckets::new([100, 400, 1600]).pad(0, 1, -1.0).trim(0, 1);
    let step = |[x]: [&Tensor; 1]| Ok(((x * 2.0)?, x.sum(1)?));
    let mut graphed = Graphed::new(&device, step)?.buckets(rows).buckets(lengths);
    let input = |rows: usize, len: usize| full(3.0, rows * len, &device)?.reshape((rows, len));
    graphed.prepare([&input(1, 1)?])?;
    assert_eq!(graphed.report().captures, 12);
    assert_eq!(
        graphed.memory().arena,
        2 << 20,
        "the buckets share one chunk"
    );

    for (rows, len, bucket) in [
        (4, 1600, 1600),
        (3, 401, 1600),
        (1, 400, 400),
        (1, 101, 400),
        (2, 1, 100),
    ] {
        let (doubled, sums) = graphed.run([&input(rows, len)?])?;
        assert_eq!((doubled.dims(), only(&doubled)?), (&[rows, len][..], 6.0));
        assert_eq!(
            read(&sums)?,
            vec![(3 * len) as f32 - (bucket - len) as f32; rows]
        );
        assert_replayed(graphed.report());
    }
    assert!(matches!(
        graphed.run([&input(1, 1601)?]),
        Err(Error::NoBucket { largest: 1600, .. })
    ));
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn ten_thousand_calls_over_two_hundred_shapes_stay_within_the_budget_lengthy() -> Result<()> {
    const BUDGET: usize = 24 << 20;
    let device = gpu()?;
    let (source, total) = (full(1.0, 200 * 4096, &device)?, full(0.0, 1, &device)?);
    let step = |[x]: [&Tensor; 1]| {
        let sum = (x.reshape(((), 2))?.t()? * 2.0)?.mean_all()?;
        total.slice_set(&total.broadcast_add(&sum.round()?)?, 0, 0)
    };
    let mut graphed = Graphed::new(&device, step)?
        .memory_budget(BUDGET)
        .capacity(NonZeroUsize::new(160).unwrap());
    let (mut random, mut marks) = (fastrand::Rng::with_seed(1), Vec::new());
    for call in 1..=10_000 {
        graphed.run([&source.narrow(0, 0, 4096 * random.usize(1..=200))?])?;
        assert!(
            graphed.memory().reserved <= BUDGET,
            "call {call}: {:?}",
            graphed.memory()
        );
        if call % 5000 == 0 {
            marks.push(pool_bytes(&device)?);
        }
    }
    let report = graphed.report();
    println!("{report}\n{:?}", graphed.memory());
    assert_eq!(only(&total)?, 20_000.0);
    assert_eq!(marks[0], marks[1]);
    assert!(report.evictions > 0 && report.replays > 2000, "{report}");
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn a_shape_that_can_never_fit_the_budget_is_eager() -> Result<()> {
    let device = gpu()?;
    let mut graphed = Graphed::new(&device, |[x]| x + 1.0)?.memory_budget(8 << 20);
    // Inputs take no room in the budget, but this one's output has 16 MiB.
    let (huge, small) = (full(1.0, 4 << 20, &device)?, full(1.0, LARGE, &device)?);
    for _ in 0..CALLS {
        assert_eq!(only(&graphed.run([&huge])?)?, 2.0);
    }
    assert_fell_back(graphed.report(), "memory budget");
    graphed.prepare([&small])?;
    assert_eq!(
        (only(&graphed.run([&small])?)?, &graphed.report().last),
        (2.0, &Some(Mode::Replayed))
    );
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn runners_move_between_threads_and_outlive_them() -> Result<()> {
    const LEN: usize = 1 << 22;
    let device = gpu()?;
    let (state, mut carried) = (full(0.0, LEN, &device)?, full(0.0, LEN, &device)?);
    device.synchronize()?;
    let slow_increment = |x: &Tensor| (0..10).try_fold((x + 1.0)?, |x, _| x * 1.0);
    let mut graphed = Graphed::new(&device, |[]| {
        state.slice_set(&slow_increment(&state)?, 0, 0)
    })?;
    let mut stepper = Stepper::new(&device)?;
    // No thread waits for its work, so only the runners order one call after the other.
    for _ in 0..12 {
        let call = || -> Result<()> {
            graphed.run([])?;
            Ok(stepper.run(|| slow_increment(&carried).map(|next| carried = next))?)
        };
        thread::scope(|scope| scope.spawn(call).join().unwrap())?;
    }
    graphed.run([])?;
    assert_eq!([only(&state)?, only(&carried)?], [13.0, 12.0]);
    assert_replayed(graphed.report());
    assert_eq!(stepper.report().captures, 11, "{}", stepper.report());
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn several_runners_work_at_once() -> Result<()> {
    serve_on_six_threads(ThreadsEnd::InTurnAfterAllWork)
}

#[test]
#[ignore = "needs a GPU"]
fn a_runners_thread_may_end_while_others_work() -> Result<()> {
    serve_on_six_threads(ThreadsEnd::WhenDone)
}

#[derive(Clone, Copy, PartialEq)]
enum ThreadsEnd {
    InTurnAfterAllWork,
    WhenDone,
}

fn serve_on_six_threads(end: ThreadsEnd) -> Result<()> {
    let shared = gpu()?;
    let serve = |device: Device, scale: f32| -> Result<()> {
        let weights = full(scale, 64 * 64, &device)?.reshape((64, 64))?;
        let mut graphed = Graphed::new(&device, |[x]| x.matmul(&weights)?.relu())?;
        for call in 0..300 {
            let rows = 1 + call % 7;
            let x = full(call as f32, rows * 64, &device)?.reshape((rows, 64))?;
            assert_eq!(only(&graphed.run([&x])?)?, 64.0 * scale * call as f32);
        }
        assert_replayed(graphed.report());
        Ok(())
    };
    // Three threads share one device, and three have one each.
    let devices = [
        shared.clone(),
        shared.clone(),
        shared.clone(),
        gpu()?,
        gpu()?,
        gpu()?,
    ];
    thread::scope(|scope| {
        // Both channels only ever close, which a thread that panics does too.
        let (working, all_done) = mpsc::channel::<()>();
        let mut threads = Vec::new();
        for (device, scale) in devices.iter().zip(1_u8..) {
            let (stay, dismissed) = mpsc::channel::<()>();
            let working = working.clone();
            let thread = scope.spawn(move || {
                let outcome = serve(device.clone(), scale.into());
                drop(working);
                if end == ThreadsEnd::InTurnAfterAllWork {
                    dismissed.recv().unwrap_err();
                }
                outcome
            });
            threads.push((stay, thread));
        }
        drop(working);
        all_done.recv().unwrap_err();
        threads.into_iter().try_for_each(|(stay, thread)| {
            drop(stay);
            thread.join().unwrap()
        })
    })
}

#[test]
#[ignore = "needs a GPU"]
fn without_copies_a_graph_works_on_the_callers_own_tensors() -> Result<()> {
    let device = gpu()?;
    let mut graphed =
        Graphed::new(&device, |[x]| Ok((((x + 1.0)? * 2.0)?, x.sum_all()?)))?.without_copies();
    let (x, other) = (full(0.0, LARGE, &device)?, full(100.0, LARGE, &device)?);
    let mut results = Vec::new();
    for call in 0..CALLS + 1 {
        x.slice_set(&full(call as f32, LARGE, &device)?, 0, 0)?;
        let (y, sum) = graphed.run([&x])?;
        assert_eq!(only(&graphed.run([&other])?.0)?, 202.0);
        assert_eq!(
            [only(&y)?, only(&sum)?],
            [2.0 * (call + 1) as f32, (call * LARGE) as f32]
        );
        results.push(y);
    }
    assert_replayed(graphed.report());
    assert_eq!(only(&results[3])?, 12.0, "replays share their outputs");
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn the_arena_stays_near_its_peak_while_shapes_grow() -> Result<()> {
    let device = gpu()?;
    let mut graphed = Graphed::new(&device, |[x]| (x + 1.0)? * 2.0)?;
    for mebibytes in (2..=40).step_by(2) {
        let x = full(1.0, mebibytes << 18, &device)?;
        for _ in 0..CALLS {
            assert_eq!(graphed.run([&x])?.max_all()?.to_scalar::<f32>()?, 4.0);
        }
        assert_replayed(graphed.report());
        pool_bytes(&device)?;
        let memory = graphed.memory();
        assert!(
            memory.arena <= memory.peak_live * 5 / 4 + memory.largest_chunk,
            "{memory:?}"
        );
        assert!(
            memory.reserved <= memory.arena + (2 << 20),
            "an old arena is still held: {memory:?}"
        );
    }
    Ok(())
}
