//! `AutoGraph`: when it captures, updates and replays, and that each call counts once.

mod fallback;
mod trace;

use std::cell::Cell;
use std::hash::Hash;
use std::num::NonZeroUsize;

use anyhow::{Context, Result};
use cuda_graph::Mode::{Captured, Inlined, Replayed, WarmUp};
use cuda_graph::cudarc::driver::sys::{CUgraphInstantiate_flags, CUstreamCaptureMode};
use cuda_graph::cudarc::driver::{LaunchConfig, PushKernelArg};
use cuda_graph::{AutoGraph, Buffer, Graph, Mode};
use cuda_graph_tests::gpu::{Gpu, ONE_THREAD, values};

use crate::updating::{MIB, Pool, Probes, mebibyte, resident_bytes, run};

/// One call that adds 1 to `value`.
fn inc<K: Hash + Eq + Clone>(
    gpu: &Gpu,
    auto: &mut AutoGraph<K>,
    key: K,
    value: &Buffer<i32>,
) -> cuda_graph::Result<Mode> {
    // SAFETY: the closure opens its buffer, and `gpu` keeps the module until the test ends.
    unsafe { auto.run(&key, &[value.writes()], |s| gpu.inc_on(s, value)) }
}

fn repeat<T, E>(calls: usize, mut call: impl FnMut() -> Result<T, E>) -> Result<Vec<T>, E> {
    (0..calls).map(|_| call()).collect()
}

#[test]
#[ignore = "needs a GPU"]
fn each_call_has_its_effect_once_through_warm_up_capture_and_replay() -> Result<()> {
    let gpu = Gpu::new()?;
    for stream in [gpu.stream.clone(), gpu.context.per_thread_stream()] {
        let (mut auto, a, closure_calls) = (AutoGraph::new(&stream), gpu.int(0)?, Cell::new(0));
        for (call, expected) in (1..).zip([WarmUp, Captured, Replayed, Replayed, Replayed]) {
            // SAFETY: the closure opens its buffer, and `gpu` keeps the module.
            let mode = unsafe {
                auto.run(&(), &[a.writes()], |s| {
                    closure_calls.set(closure_calls.get() + 1);
                    gpu.inc_on(s, &a)
                })
            }?;
            assert_eq!((mode, values([&a])?), (expected, [call]), "{stream:?}");
            assert_eq!(auto.graph().is_some(), call > 1);
        }
        assert_eq!(
            (closure_calls.get(), &auto.report().last),
            (2, &Some(Replayed))
        );
        assert_eq!(
            auto.report().to_string(),
            "replays: 3, captures: 1 (updates: 0, instantiations: 1), warm-ups: 1, inlined: 0, \
             evictions: 0"
        );
    }
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn a_moved_or_resized_buffer_is_captured_into_an_update() -> Result<()> {
    let gpu = Gpu::new()?;
    let (affine, mut auto) = (gpu.function("affine")?, AutoGraph::new(&gpu.stream));
    // Past 1,024 elements the work has another shape, which no update can take on.
    let mut double = |x: &Buffer<f32>, y: &Buffer<f32>| {
        let n = x.len() as u32;
        // SAFETY: `affine` reads `n` elements and writes as many, of buffers that the closure opens.
        let mode = unsafe {
            auto.run(&(), &[x.reads(), y.writes()], |s| {
                let (x, mut y) = (x.read(s)?, y.write(s)?);
                if n > 1024 {
                    s.memset_zeros(&mut y)?;
                }
                let mut launch = s.launch_builder(&affine);
                launch
                    .arg(&x)
                    .arg(&mut y)
                    .arg(&2.0_f32)
                    .arg(&0.0_f32)
                    .arg(&n);
                Ok(launch.launch(LaunchConfig::for_num_elems(n)).map(drop)?)
            })
        }?;
        anyhow::Ok((mode, auto.report().updates, auto.report().instantiations))
    };
    let filled = |value: f32, len| Buffer::from_slice(&gpu.stream, &vec![value; len]);
    let (ones, fives, long) = (filled(1.0, 8)?, filled(5.0, 8)?, filled(3.0, 1500)?);
    let (y, z, long_y) = (filled(0.0, 8)?, filled(0.0, 8)?, filled(0.0, 1500)?);
    let steps = [
        ("first", ones.slice(..4)?, y.slice(..4)?, (WarmUp, 0, 0)),
        ("second", ones.slice(..4)?, y.slice(..4)?, (Captured, 0, 1)),
        ("resized", ones.clone(), y.clone(), (Captured, 1, 1)),
        ("input moved", fives.clone(), y.clone(), (Captured, 2, 1)),
        ("output moved", fives.clone(), z.clone(), (Captured, 3, 1)),
        ("unchanged", fives, z, (Replayed, 3, 1)),
        (
            "other nodes",
            long.clone(),
            long_y.clone(),
            (Captured, 3, 2),
        ),
        ("unchanged again", long, long_y, (Replayed, 3, 2)),
    ];
    for (step, x, y, expected) in steps {
        y.copy_from_slice(&vec![-1.0; y.len()])?;
        assert_eq!(double(&x, &y)?, expected, "{step}");
        assert_eq!(y.to_vec()?, vec![2.0 * x.to_vec()?[0]; x.len()], "{step}");
    }
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn alternating_buffers_settle_into_replay() -> Result<()> {
    let gpu = Gpu::new()?;
    for sets in [2, 4] {
        let (mut auto, buffers) = (AutoGraph::new(&gpu.stream), repeat(sets, || gpu.int(0))?);
        let mut round = || {
            let calls = buffers.iter().map(|value| inc(&gpu, &mut auto, (), value));
            calls.collect::<Result<Vec<_>, _>>()
        };
        let rounds = repeat(20, &mut round)?;
        let is_settled = rounds[3..].iter().flatten().all(|mode| *mode == Replayed);
        assert!(is_settled, "{sets} sets: {rounds:?}");
        assert_eq!(auto.report().instantiations, sets as u64, "{rounds:?}");
        for value in &buffers {
            assert_eq!(values([value])?, [20], "{sets} sets");
        }
    }
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn each_launch_in_flight_sees_the_parameter_of_its_own_call() -> Result<()> {
    let gpu = Gpu::new()?;
    let append_digit = Probes::new(&gpu)?.function("append_digit")?;
    let side = gpu.context.new_stream()?;
    for (uploads, upload_stream) in [("its own", &gpu.stream), ("another", &side)] {
        let digit = Buffer::<u32>::zeros(upload_stream, 1)?;
        let number = Buffer::<u32>::zeros(&gpu.stream, 1)?;
        let mut auto = AutoGraph::new(&gpu.stream);
        let mut append = |value: u32| {
            digit.copy_from_slice(&[value])?;
            // SAFETY: the kernel reads one integer and updates another, and the closure opens both.
            unsafe {
                auto.run(&(), &[digit.reads(), number.writes()], |s| {
                    let (digit, mut number) = (digit.read(s)?, number.write(s)?);
                    let mut launch = s.launch_builder(&append_digit);
                    Ok(launch
                        .arg(&digit)
                        .arg(&mut number)
                        .launch(ONE_THREAD)
                        .map(drop)?)
                })
            }
        };
        assert_eq!([append(1)?, append(2)?], [WarmUp, Captured]);

        let gate = gpu.close_gate(&gpu.stream)?;
        for value in 3..=40 {
            assert_eq!(append(value)?, Replayed, "uploads on {uploads} stream");
        }
        gate.open()
            .with_context(|| format!("uploads on {uploads} stream"))?;
        let expected = (1..=40).fold(0_u32, |n, digit| n.wrapping_mul(31).wrapping_add(digit));
        assert_eq!(number.to_vec()?, [expected], "uploads on {uploads} stream");
    }
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn a_cache_of_8_keeps_its_busiest_key_and_flat_memory_over_2000_others() -> Result<()> {
    const BUSY: usize = 0;
    let gpu = Gpu::new()?;
    let mut auto = AutoGraph::new(&gpu.stream).capacity(NonZeroUsize::new(8).unwrap());
    let (busy, total) = (gpu.int(0)?, gpu.int(0)?);
    repeat(2, || inc(&gpu, &mut auto, BUSY, &busy))?;
    let mut host = Vec::new();
    for key in 1..=2000 {
        let fresh = mebibyte(&gpu)?;
        // SAFETY: the closure opens its buffers, and `gpu` keeps the module.
        let modes = repeat(3, || unsafe {
            auto.run(&key, &[], |s| {
                gpu.inc_on(s, &fresh).and_then(|()| gpu.inc_on(s, &total))
            })
        })?;
        assert_eq!(modes, [WarmUp, Captured, Replayed], "key {key}");
        assert_eq!(
            inc(&gpu, &mut auto, BUSY, &busy)?,
            Replayed,
            "after key {key}"
        );
        drop(fresh);
        if key % 200 == 0 {
            Pool::settles_at(&gpu, 7).with_context(|| format!("after key {key}"))?;
            host.push(resident_bytes()?);
        }
    }

    println!("resident on the host: {host:?}\n{:?}", Pool::of(&gpu)?);
    assert_eq!(values([&busy, &total])?, [2002, 6000]);
    let report = auto.report();
    assert_eq!(
        [report.instantiations, report.evictions],
        [2001, 1993],
        "{report}"
    );
    let is_flat = host[7..].iter().any(|&bytes| bytes < host[2] + 4 * MIB);
    assert!(is_flat, "resident on the host: {host:?}");
    auto.clear();
    Pool::settles_at(&gpu, 0)
}

#[test]
#[ignore = "needs a GPU"]
fn an_evicted_graph_keeps_its_buffer_until_its_launch_has_ended() -> Result<()> {
    let gpu = Gpu::new()?;
    let mut auto = AutoGraph::new(&gpu.stream).capacity(NonZeroUsize::MIN);
    let (large, small) = (mebibyte(&gpu)?, gpu.int(0)?);
    repeat(2, || inc(&gpu, &mut auto, "large", &large))?;
    inc(&gpu, &mut auto, "small", &small)?;
    gpu.stream.synchronize()?;

    let gate = gpu.close_gate(&gpu.stream)?;
    assert_eq!(inc(&gpu, &mut auto, "large", &large)?, Replayed);
    drop(large);
    assert_eq!(inc(&gpu, &mut auto, "small", &small)?, Captured);
    cuda_graph::reclaim();
    assert_eq!(
        [auto.report().evictions, Pool::of(&gpu)?.used / MIB],
        [1, 1]
    );
    gate.open()?;
    assert_eq!(values([&small])?, [2]);
    Pool::settles_at(&gpu, 0)
}

#[test]
#[ignore = "needs a GPU"]
fn a_call_inside_a_capture_becomes_part_of_that_graph() -> Result<()> {
    let gpu = Gpu::new()?;
    let (mut auto, a) = (AutoGraph::new(&gpu.stream), gpu.int(0)?);
    repeat(2, || inc(&gpu, &mut auto, (), &a))?;

    let (mut g, mut modes) = (Graph::builder(&gpu.stream), Vec::new());
    // SAFETY: `inc` opens its buffer, and `gpu` keeps the module.
    unsafe {
        g.capture(|_| {
            modes = repeat(3, || inc(&gpu, &mut auto, (), &a))?;
            Ok(())
        })
    }?;
    assert_eq!((modes, values([&a])?), (vec![Inlined; 3], [2]));
    run(&mut g.finish()?.instantiate()?)?;
    assert_eq!(
        (inc(&gpu, &mut auto, (), &a)?, values([&a])?),
        (Replayed, [6])
    );

    let mut outer = AutoGraph::new(&gpu.stream);
    // SAFETY: as above.
    let modes = repeat(3, || unsafe {
        outer.run(&(), &[], |_| Ok(inc(&gpu, &mut auto, (), &a).map(drop)?))
    })?;
    assert_eq!(
        (modes, values([&a])?),
        (vec![WarmUp, Captured, Replayed], [9])
    );
    assert_eq!(auto.report().inlined, 4, "{}", auto.report());
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn a_call_inside_a_cudarc_capture_joins_it_and_that_graph_keeps_the_buffers() -> Result<()> {
    let gpu = Gpu::new()?;
    let (mut auto, a, large) = (AutoGraph::new(&gpu.stream), gpu.int(0)?, mebibyte(&gpu)?);
    repeat(2, || inc(&gpu, &mut auto, (), &a))?;

    gpu.stream
        .begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)?;
    let modes = [
        inc(&gpu, &mut auto, (), &a)?,
        inc(&gpu, &mut auto, (), &large)?,
    ];
    let flags = CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH;
    let graph = gpu
        .stream
        .end_capture(flags)?
        .context("nothing was captured")?;
    assert_eq!((modes, values([&a])?), ([Inlined, Inlined], [2]));

    drop((auto, large));
    Pool::settles_at(&gpu, 1)?;
    repeat(3, || graph.launch())?;
    assert_eq!(values([&a])?, [5]);
    drop(graph);
    Pool::settles_at(&gpu, 0)
}
