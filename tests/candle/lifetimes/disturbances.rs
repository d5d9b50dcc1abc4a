//! Drops, forks, waits and other runners that meet a step, and steps that change their form.

use std::sync::{Mutex, mpsc};
use std::thread;

use anyhow::Result;
use candle_core::Tensor;
use cuda_graph::{BoxError, Buffer};
use cuda_graph_candle::{Error, Graphed, Mode, Stepper};

use crate::support::{
    CALLS, LARGE, assert_fell_back, assert_replayed, full, gpu, only, pool_bytes, pool_shrinks_to,
    spoil_open_captures,
};

#[test]
#[ignore = "needs a GPU"]
fn old_tensors_runners_and_devices_can_be_dropped_in_mid_capture() -> Result<()> {
    let device = gpu()?;
    let before = pool_bytes(&device)?;
    let (mut stepper, mut x) = (Stepper::new(&device)?, full(0.0, LARGE, &device)?);
    for round in 0..1000 {
        let tensor = full(1.0, LARGE, &device)?;
        let (mut runner, mut other_device) = (None, None);
        if round % 49 == 1 {
            let graphed = Graphed::new(&device, |[x]| x.sqr())?;
            runner.insert(graphed).prepare([&tensor])?;
        }
        if matches!(round, 500 | 501) {
            let other = other_device.insert(gpu()?);
            assert_eq!(only(&full(3.0, 1, other)?.sqr()?)?, 9.0);
        }
        let old = (tensor, runner, other_device);
        x = stepper.run(|| {
            let y = (&x + 2.0)?;
            match round % 2 {
                0 => drop(old),
                _ => thread::spawn(|| drop(old)).join().expect("no panic"),
            }
            y - 1.0
        })?;
    }
    let report = stepper.report();
    assert_eq!((only(&x)?, report.captures), (1000.0, 999), "{report}");
    drop((stepper, x));
    pool_shrinks_to(&device, before)
}

//          +-> joined ---+
// origin --+-------------+-> end
//          +-> unjoined
#[test]
#[ignore = "needs a GPU"]
fn an_unjoined_fork_makes_one_call_eager_and_all_three_streams_recover() -> Result<()> {
    // A stream made from the device's own context object would make the device a shared one.
    let (device, context) = (gpu()?, cuda_graph::context(0)?);
    let origin = device.as_cuda_device()?.cuda_stream();
    let sides = [context.new_stream()?, context.new_stream()?];
    let marks = [
        Buffer::from_slice(&sides[0], &[7_u8])?,
        Buffer::from_slice(&sides[1], &[7_u8])?,
    ];
    let fork = || -> Result<(), BoxError> {
        for (side, mark) in sides.iter().zip(&marks) {
            side.join(&origin)?;
            side.memset_zeros(&mut mark.write(side)?)?;
        }
        Ok(origin.join(&sides[0])?)
    };
    let mut calls = 0..;
    let mut graphed = Graphed::new(&device, |[x]| {
        let y = (x * 2.0)?;
        if calls.next() == Some(1) {
            fork().map_err(candle_core::Error::msg)?;
        }
        Ok(y)
    })?;
    for call in 0..=CALLS {
        let y = graphed.run([&full(call as f32, LARGE, &device)?])?;
        assert_eq!(only(&y)?, 2.0 * call as f32);
        if call == 1 {
            assert_fell_back(graphed.report(), "not joined");
        }
    }
    assert_eq!(graphed.report().last, Some(Mode::Replayed));
    for (side, mark) in sides.iter().zip(&marks) {
        assert_eq!(mark.to_vec()?, [7], "the lost capture has run");
        side.memset_zeros(&mut mark.write(side)?)?;
        assert_eq!(mark.to_vec()?, [0]);
    }
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn a_lost_capture_that_filled_a_cache_is_not_run_again_and_zeroes_it() -> Result<()> {
    let device = gpu()?;
    let (x, cache, mut calls) = (full(3.0, LARGE, &device)?, Mutex::new(None), 0..);
    let mut graphed = Graphed::new(&device, |[x]| {
        let y = (x + 1.0)?;
        if calls.next() == Some(1) {
            *cache.lock().unwrap() = Some((x * 3.0)?);
            spoil_open_captures(&device);
        }
        Ok(y)
    })?;
    graphed.run([&x])?;
    let lost = graphed.run([&x]);
    assert!(matches!(lost, Err(Error::StateSpoilt { .. })), "{lost:?}");
    assert_eq!(only(&cache.lock().unwrap().take().unwrap())?, 0.0);

    for _ in 0..CALLS {
        assert_eq!(only(&graphed.run([&x])?)?, 4.0);
    }
    assert_eq!(graphed.report().last, Some(Mode::Replayed));
    Ok(())
}

// this thread's stream:  gate -> the first runner
// another thread's:                               the second, which shares no tensor with it
#[test]
#[ignore = "needs a GPU"]
fn runners_on_one_device_take_turns_across_threads() -> Result<()> {
    let (device, fixture) = (gpu()?, cuda_graph_tests::gpu::Gpu::new()?);
    let stream = device.as_cuda_device()?.cuda_stream();
    let (a, b) = (full(0.0, 1, &device)?, full(0.0, 1, &device)?);
    let mut first = Graphed::new(&device, |[]| a.slice_set(&(&a + 1.0)?, 0, 0))?;
    let mut second = Graphed::new(&device, |[]| b.slice_set(&(&b + 1.0)?, 0, 0))?;
    for _ in 0..CALLS {
        first.run([]).and(second.run([]))?;
    }
    device.synchronize()?;

    let gate = fixture.close_gate(&stream)?;
    first.run([])?;
    let (sender, launched) = mpsc::channel();
    thread::scope(|scope| {
        let worker = scope.spawn(|| -> Result<()> {
            let sender = sender;
            second.run([])?;
            let end = stream.record_event(None)?;
            // Time enough for a launch that does not wait. One that does is never done.
            thread::sleep(std::time::Duration::from_millis(50));
            sender.send(end.try_is_complete()?)?;
            Ok(end.synchronize()?)
        });
        let was_done = launched.recv();
        gate.open()?;
        worker.join().expect("no panic")?;
        assert!(!was_done?, "the second runner did not wait");
        anyhow::Ok(())
    })?;
    assert_replayed(second.report());
    assert_eq!([only(&a)?, only(&b)?], [CALLS as f32 + 1.0; 2]);
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn a_step_with_another_number_of_kernels_is_instantiated_anew_and_counted() -> Result<()> {
    let device = gpu()?;
    let (mut stepper, zeros) = (Stepper::new(&device)?, full(0.0, LARGE, &device)?);
    for (incs, expected) in [(3, [0, 0]), (3, [1, 0]), (3, [1, 1]), (4, [2, 1])] {
        let x = stepper.run(|| (0..incs).try_fold(zeros.clone(), |x, _| x + 1.0))?;
        assert_eq!(only(&x)?, incs as f32);
        let report = stepper.report();
        assert_eq!(
            [report.instantiations, report.updates],
            expected,
            "{report}"
        );
    }
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn inputs_and_outputs_of_length_zero_replay() -> Result<()> {
    let device = gpu()?;
    let source = Tensor::new(&[1.0_f32, 2.0], &device)?;
    let mut graphed = Graphed::new(&device, |[x, passed]| Ok(((x + 1.0)?, passed.clone())))?;
    for len in [0, 2, 0] {
        for call in 0..CALLS {
            let x = full(call as f32, 4, &device)?;
            let (y, passed) = graphed.run([&x, &source.narrow(0, 0, len)?])?;
            assert_eq!((only(&y)?, passed.dims()), (call as f32 + 1.0, &[len][..]));
            if len > 0 {
                assert_eq!(passed.to_vec1::<f32>()?, [1.0, 2.0]);
            }
        }
        assert_replayed(graphed.report());
    }
    Ok(())
}
