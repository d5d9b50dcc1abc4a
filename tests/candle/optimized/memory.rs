//! In-place writes, tensors that outlive the step, and weights that change.

use anyhow::{Context, Result};
use candle_core::DType::F32;
use candle_core::{Module, Tensor};
use candle_nn::Linear;
use cuda_graph_candle::Stepper;
use cuda_graph_tests::models::noise;

use super::runner::{self, Runner};
use super::scenario::{CALLS, like_eager, must_match};
use crate::support::gpu;

/// Square, so that a tensor can take its own transpose, and larger than one block of threads.
const SHAPE: (usize, usize) = (96, 96);

/// Calls a step that may write its input and a state, and compares both after each call.
fn writes_like_eager(
    step: impl Fn(&Tensor, &Tensor) -> candle_core::Result<Vec<Tensor>> + Sync,
) -> Result<()> {
    let device = gpu()?;
    like_eager(|way, seen| {
        let state = noise(100, SHAPE, F32, &device)?;
        let mut runner = Runner::new(way, &device, |[x]| step(x, &state))?;
        for call in 0..CALLS {
            let x = noise(call, SHAPE, F32, &device)?;
            seen.note_outputs(call, &runner.run([&x])?)?;
            seen.note(format!("the input after call {call}"), &x)?;
            seen.note(format!("the state after call {call}"), &state)?;
        }
        runner.finish()
    })?;
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn a_value_from_before_a_write_is_not_recomputed_after_it() -> Result<()> {
    writes_like_eager(|x, state| {
        let before = (state * 0.5)?;
        state.slice_set(&(x + &before)?.sin()?, 0, 0)?;
        let after = (state * 0.5)?;
        x.slice_set(&(&before - &after)?, 0, 0)?;
        Ok(vec![(before + &after)?, (after * x)?])
    })
}

#[test]
#[ignore = "needs a GPU"]
fn a_tensor_takes_its_own_transpose_and_its_shifted_rows() -> Result<()> {
    writes_like_eager(|x, state| {
        state.slice_set(&(state.t()? + x)?.sin()?, 0, 0)?;
        x.slice_set(&x.narrow(0, 0, SHAPE.0 - 1)?.neg()?, 0, 1)?;
        state.slice_set(&(state.matmul(x)? / 16.0)?.tanh()?, 0, 0)?;
        Ok(vec![(x + state)?])
    })
}

#[test]
#[ignore = "needs a GPU"]
fn overlapping_writes_to_a_temporary_keep_their_order_and_reach_its_views() -> Result<()> {
    writes_like_eager(|x, state| {
        let temporary = (x + state)?.cos()?;
        let (view, copy) = (temporary.t()?, temporary.copy()?);
        temporary.slice_set(&x.narrow(0, 0, 40)?.neg()?, 0, 10)?;
        let between = view.mean_keepdim(1)?;
        temporary.slice_set(&state.narrow(1, 5, 30)?.abs()?, 1, 20)?;
        temporary.narrow(1, 25, 2)?.one_set()?;
        temporary.narrow(0, 12, 3)?.zero_set()?;
        Ok(vec![view.broadcast_add(&between)?, (temporary - copy)?])
    })
}

#[test]
#[ignore = "needs a GPU"]
fn a_scatter_into_the_state_comes_between_its_readers() -> Result<()> {
    writes_like_eager(|x, state| {
        let before = state.abs()?;
        let columns = x.neg()?.argmax_keepdim(1)?;
        state.scatter_set(&columns, &x.mean_keepdim(1)?, 1)?;
        Ok(vec![(state.abs()? - before)?])
    })
}

#[test]
#[ignore = "needs a GPU"]
fn intermediate_tensors_that_outlive_the_step_and_the_runner_are_stored() -> Result<()> {
    let device = gpu()?;
    // Each kept value has a consumer that it could be fused into, and the next step reads one.
    let step = |kept: &mut Vec<Tensor>, x: &Tensor| {
        let sum = (x + kept.last().unwrap_or(x))?;
        let (mean, sine) = (sum.mean_keepdim(1)?, sum.sin()?);
        let result = sine.broadcast_sub(&mean)?.tanh()?;
        kept.extend([sum.narrow(1, 3, 5)?, mean, sine]);
        Ok(result)
    };
    let mut stepper = Stepper::new(&device)?.optimized();
    let (mut kept, mut eager) = (Vec::new(), Vec::new());
    for call in 0..CALLS {
        let x = noise(call, SHAPE, F32, &device)?;
        let result = stepper.run(|| step(&mut kept, &x))?;
        must_match(&result, &step(&mut eager, &x)?).with_context(|| format!("call {call}"))?;
    }
    runner::finish(&stepper)?;
    drop(stepper);
    for (index, (kept, eager)) in kept.iter().zip(&eager).enumerate() {
        must_match(kept, eager).with_context(|| format!("kept tensor {index}"))?;
    }
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn later_calls_leave_earlier_outputs_as_they_are() -> Result<()> {
    let device = gpu()?;
    like_eager(|way, seen| {
        let mut runner = Runner::new(way, &device, |[x]| {
            let inner = (x * 2.0)?.sin()?;
            Ok(vec![(&inner + x)?.mean_keepdim(0)?, inner.t()?, inner])
        })?;
        let outputs = (0..CALLS).map(|call| runner.run([&noise(call, SHAPE, F32, &device)?]));
        let outputs = outputs.collect::<Result<Vec<_>>>()?;
        let optimization = runner.finish()?;
        for (call, outputs) in (0..).zip(&outputs) {
            seen.note_outputs(call, outputs)?;
        }
        Ok(optimization)
    })?;
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn weights_that_are_written_between_calls_take_effect() -> Result<()> {
    let device = gpu()?;
    like_eager(|way, seen| {
        let weights = |seed| noise(seed, (48, 64), F32, &device)? / 8.0;
        let (matrix, bias) = (weights(100)?, noise(101, 48, F32, &device)?);
        let (scale, temperature) = (
            noise(102, 48, F32, &device)?,
            Tensor::new(&[2_f32], &device)?,
        );
        let linear = Linear::new(matrix.clone(), Some(bias.clone()));
        let mut runner = Runner::new(way, &device, |[x]| {
            // This depends on weights alone, as a constant would.
            let factor = scale.abs()?.broadcast_div(&temperature.sqrt()?)?;
            Ok(vec![candle_nn::ops::rms_norm(
                &linear.forward(x)?.gelu_erf()?,
                &factor,
                1e-5,
            )?])
        })?;
        let x = noise(0, (4, 64), F32, &device)?;
        for call in 0..CALLS + 4 {
            // One at a time, once the runner has settled.
            match call.checked_sub(CALLS) {
                Some(0) => matrix.slice_set(&weights(call)?, 0, 0)?,
                Some(1) => bias.zero_set()?,
                Some(2) => scale.slice_set(&noise(call, 48, F32, &device)?, 0, 0)?,
                Some(_) => temperature.one_set()?,
                None => {}
            }
            seen.note_outputs(call, &runner.run([&x])?)?;
        }
        runner.finish()
    })?;
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn inputs_that_become_one_tensor_see_each_others_writes() -> Result<()> {
    let device = gpu()?;
    like_eager(|way, seen| {
        let mut runner = Runner::new(way, &device, |[a, b]| {
            a.slice_set(&(a + b.t()?)?.sin()?, 0, 0)?;
            Ok(vec![(b * 2.0)?.cos()?])
        })?;
        for call in 0..2 * CALLS {
            let a = noise(call, SHAPE, F32, &device)?;
            let b = if call < CALLS {
                noise(!call, SHAPE, F32, &device)?
            } else {
                a.clone()
            };
            seen.note_outputs(call, &runner.run([&a, &b])?)?;
            seen.note(format!("the input after call {call}"), &a)?;
        }
        runner.finish()
    })?;
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn a_stepper_follows_new_weights_host_scalars_and_uploads() -> Result<()> {
    let device = gpu()?;
    let (mut stepper, x) = (
        Stepper::new(&device)?.optimized(),
        noise(0, (4, 64), F32, &device)?,
    );
    let mut weights = Vec::new();
    for call in 0..3 * CALLS {
        // The old ones stay alive, and all stay the same for long enough to look constant.
        let epoch = call / CALLS;
        if call.is_multiple_of(CALLS) {
            weights.push((noise(100 + epoch, (48, 64), F32, &device)? / 8.0)?);
        }
        let step = || {
            let scaled = (x.matmul(&weights[epoch as usize].t()?)? * (1.0 + epoch as f64))?;
            scaled
                .broadcast_add(&Tensor::new(epoch as f32, &device)?)?
                .tanh()
        };
        must_match(&stepper.run(step)?, &step()?).with_context(|| format!("call {call}"))?;
    }
    runner::finish(&stepper).map(drop)
}
