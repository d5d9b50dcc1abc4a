//! What a graph uses stays alive, and goes when the graph does.

mod disturbances;
mod executables;
mod growth;

use std::sync::Mutex;
use std::thread;

use anyhow::Result;
use candle_core::quantized::{GgmlDType, QMatMul, QTensor};
use candle_core::{Device, Module, Tensor};
use cuda_graph_candle::{Graphed, Mode, Stepper};

use crate::support::{
    CALLS, LARGE, assert_replayed, full, gpu, only, pool_bytes, pool_shrinks_to, read,
};

const WEIGHTS: usize = 1 << 20;

fn canaries(len: usize, device: &Device) -> Result<Vec<Tensor>> {
    Ok((0..16)
        .map(|_| full(7.0, len, device))
        .collect::<Result<_, _>>()?)
}

fn assert_intact(canaries: &[Tensor]) -> Result<()> {
    assert_eq!(only(&Tensor::cat(canaries, 0)?)?, 7.0);
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn a_model_outlives_its_other_owners_and_goes_with_the_runner() -> Result<()> {
    let device = gpu()?;
    let x = full(1.0, WEIGHTS, &device)?;
    let before = pool_bytes(&device)?;
    let weights = full(2.0, WEIGHTS, &device)?;
    let ours = weights.clone();
    let mut graphed = Graphed::new(&device, move |[x]| x * &ours)?;
    graphed.prepare([&x])?;
    drop(weights);

    let canaries = canaries(WEIGHTS, &device)?;
    assert_eq!(only(&graphed.run([&x])?)?, 2.0);
    assert_replayed(graphed.report());
    assert_intact(&canaries)?;
    drop((graphed, canaries));
    pool_shrinks_to(&device, before)
}

#[test]
#[ignore = "needs a GPU"]
fn a_swapped_weight_is_held_until_the_next_call_has_captured_again() -> Result<()> {
    let device = gpu()?;
    let (x, weights) = (
        full(1.0, WEIGHTS, &device)?,
        Mutex::new(full(2.0, WEIGHTS, &device)?),
    );
    let mut graphed = Graphed::new(&device, |[x]| x * &*weights.lock().unwrap())?;
    graphed.prepare([&x])?;
    let with_one = pool_bytes(&device)?;

    for (value, elsewhere) in [(3.0, false), (4.0, true)] {
        let old = std::mem::replace(
            &mut *weights.lock().unwrap(),
            full(value, WEIGHTS, &device)?,
        );
        if elsewhere {
            thread::spawn(|| drop(old)).join().unwrap()
        } else {
            drop(old)
        }
        assert_eq!(
            pool_bytes(&device)?,
            with_one + 4 * WEIGHTS,
            "the old weight must be held"
        );
        for mode in [Mode::Captured, Mode::Replayed] {
            assert_eq!(only(&graphed.run([&x])?)?, value);
            assert_eq!(graphed.report().last, Some(mode));
        }
        pool_shrinks_to(&device, with_one)?;
    }
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn another_threads_free_in_mid_capture_is_held_back() -> Result<()> {
    let device = gpu()?;
    let mut stepper = Stepper::new(&device)?;
    for call in 0..CALLS {
        let (used, device) = (full(call as f32, WEIGHTS, &device)?, &device);
        device.synchronize()?;
        let (result, canaries) = stepper.run(|| {
            let result = (&used + 1.0)?;
            if call == 0 {
                device.synchronize()?;
            }
            let overwrite = move || {
                // cudarc frees without binding its context, which a new thread does not have yet.
                Tensor::zeros(1, candle_core::DType::U8, device)?;
                drop(used);
                let canaries = canaries(WEIGHTS, device).unwrap();
                device.synchronize().map(|()| canaries)
            };
            Ok((
                result,
                thread::scope(|scope| scope.spawn(overwrite).join().unwrap())?,
            ))
        })?;
        assert_eq!(only(&result)?, call as f32 + 1.0);
        assert_intact(&canaries)?;
    }
    assert_eq!(
        stepper.report().captures,
        CALLS as u64 - 1,
        "{}",
        stepper.report()
    );
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn quantized_scratch_that_grows_makes_the_next_call_capture_again() -> Result<()> {
    let device = gpu()?;
    let weights = Tensor::arange(0_f32, 256.0 * 256.0, &Device::Cpu)?
        .sin()?
        .reshape((256, 256))?;
    let layer = QMatMul::from_qtensor(QTensor::quantize_onto(&weights, GgmlDType::Q8_0, &device)?)?;
    let rows = |count| Tensor::randn(0_f32, 1.0, (count, 256), &device);
    let mut graphed = Graphed::new(&device, |[x]| layer.forward(x))?;
    graphed.prepare([&rows(1)?])?;

    layer.forward(&rows(8)?)?;
    let canaries = canaries(144, &device)?;
    for mode in [Mode::Captured, Mode::Replayed] {
        let x = rows(1)?;
        assert_eq!(read(&graphed.run([&x])?)?, read(&layer.forward(&x)?)?);
        assert_eq!(graphed.report().last, Some(mode));
    }
    assert_intact(&canaries)
}

#[test]
#[ignore = "needs a GPU"]
fn a_tensor_left_in_the_arena_is_safe_from_the_runners_other_graphs() -> Result<()> {
    let device = gpu()?;
    let left = Mutex::new(None);
    let mut calls_of_second = 0;
    let mut graphed = Graphed::keyed(&device, |&is_second: &bool, [x]| {
        let y = (x + 1.0)?;
        calls_of_second += usize::from(is_second);
        if is_second && calls_of_second == 2 {
            *left.lock().unwrap() = Some(y.clone());
        }
        (y * 2.0)? + 1.0
    })?;
    let (ones, tens) = (full(1.0, LARGE, &device)?, full(10.0, LARGE, &device)?);
    graphed.prepare_keyed(&false, [&ones])?;
    for _ in 0..CALLS + 1 {
        assert_eq!(only(&graphed.run_keyed(&true, [&tens])?)?, 23.0);
        assert_eq!(only(&graphed.run_keyed(&false, [&ones])?)?, 5.0);
    }
    assert_replayed(graphed.report());
    drop(graphed);
    assert_eq!(only(&left.into_inner()?.unwrap())?, 11.0);
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn a_second_device_that_a_step_used_may_be_dropped() -> Result<()> {
    let device = gpu()?;
    let other = gpu()?;
    let x = full(2.0, 32 * 32, &other)?.reshape((32, 32))?;
    let (weights, total) = (Mutex::new(Some(x)), full(0.0, 1, &device)?);
    let mut graphed = Graphed::new(&device, |[]| {
        // The other device's modules and cuBLAS handle do this work.
        if let Some(x) = &*weights.lock().unwrap() {
            total.slice_set(&x.matmul(x)?.sum_all()?.unsqueeze(0)?, 0, 0)?;
        }
        &total + 1.0
    })?;
    for _ in 0..CALLS {
        assert_eq!(only(&graphed.run([])?)?, 131_073.0);
    }
    drop((other, weights.lock().unwrap().take()));
    assert_eq!(only(&graphed.run([])?)?, 131_073.0);
    assert_eq!(graphed.report().last, Some(Mode::Captured));
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn a_kept_tensor_is_held_though_no_node_names_it() -> Result<()> {
    let device = gpu()?;
    let hidden = Mutex::new(Some(full(1.0, WEIGHTS, &device)?));
    let mut graphed = Graphed::new(&device, |[x]| {
        hidden
            .lock()
            .unwrap()
            .iter()
            .for_each(cuda_graph_candle::keep);
        x + 1.0
    })?;
    graphed.prepare([&full(1.0, 4, &device)?])?;
    let with_it = pool_bytes(&device)?;
    hidden.lock().unwrap().take();
    assert_eq!(pool_bytes(&device)?, with_it);
    graphed.clear();
    assert_eq!(graphed.memory().reserved, 0);
    pool_shrinks_to(&device, with_it - 4 * WEIGHTS)
}
