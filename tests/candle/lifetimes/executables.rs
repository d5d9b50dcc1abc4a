//! What a core executable keeps of the candle steps in it.

use anyhow::Result;
use cuda_graph_candle::{Error, Segments};

use super::{assert_intact, canaries};
use crate::support::{LARGE, full, gpu, only, pool_bytes, pool_shrinks_to};

#[test]
#[ignore = "needs a GPU"]
fn an_executable_keeps_a_dropped_tensor_and_spares_later_ones() -> Result<()> {
    let device = gpu()?;
    let (a, steps) = (full(1.0, LARGE, &device)?, Segments::new(&device)?);
    let mut g = steps.builder();
    let (_, b) = steps.add(&mut g, || (&a * 2.0)? + 1.0)?;
    let mut executable = g.finish()?.instantiate()?;
    drop(steps);
    let held = pool_bytes(&device)?;
    drop(a);
    assert_eq!(pool_bytes(&device)?, held, "the input must be held");

    let canaries = canaries(LARGE, &device)?;
    executable.launch()?;
    assert_eq!(only(&b)?, 3.0);
    assert_intact(&canaries)?;
    drop((executable, b, canaries));
    pool_shrinks_to(&device, held - 4 * LARGE)
}

// if { } -> if { count = one + count, by the kernels of `other` }
#[test]
#[ignore = "needs a GPU"]
fn kernels_used_only_in_a_body_outlive_their_device_and_their_executable() -> Result<()> {
    let (device, other) = (gpu()?, gpu()?);
    let (count, yes) = (full(0.0, 1, &device)?, full(1.0, 1, &device)?);
    let (one, steps) = (full(1.0, 1, &other)?, Segments::new(&device)?);
    let mut g = steps.builder();
    steps.if_then(&mut g, &yes, |_| Ok(()))?;
    steps.if_then(&mut g, &yes, |g| {
        steps.add(g, || count.slice_set(&(&one + &count)?, 0, 0))?;
        Ok(())
    })?;
    let mut executable = g.finish()?.instantiate()?;
    drop((one, other, yes, steps));

    (0..3).try_for_each(|_| executable.launch())?;
    drop(executable);
    assert_eq!(only(&count)?, 3.0);
    Ok(())
}

/// It is exclusive because an arena shows only in the device's free memory.
#[test]
#[ignore = "needs a GPU"]
fn exclusive_a_kept_result_costs_the_same_for_any_number_of_launches() -> Result<()> {
    const BYTES: usize = 8 << 20;
    let device = gpu()?;
    let context = device.as_cuda_device()?.cuda_stream().context().clone();
    let free = || pool_bytes(&device).and_then(|_| Ok(context.mem_get_info()?.0));
    let mut readings = Vec::new();
    // The first round loads the modules.
    for launches in [1, 1, 1000, 0] {
        let (count, steps) = (full(0.0, 1, &device)?, Segments::new(&device)?);
        let mut g = steps.builder();
        let (_, kept) = steps.add(&mut g, || {
            count.slice_set(&(&count + 1.0)?, 0, 0)?;
            count.broadcast_as(BYTES / 4)? * 2.0
        })?;
        let mut executable = g.finish()?.instantiate()?;
        (0..launches).try_for_each(|_| executable.launch())?;
        let while_held = free()?;
        drop((executable, steps));
        assert_eq!(only(&kept)?, 2.0 * launches as f32);
        drop((kept, count));
        readings.push([while_held, free()?]);
    }
    let [while_held, afterwards] = readings[1];
    assert!(afterwards >= while_held + BYTES, "{readings:?}");
    for later in &readings[2..] {
        let is_flat = later[0] + BYTES > while_held && later[1] + BYTES > afterwards;
        assert!(is_flat, "{readings:?}");
    }
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn a_step_without_work_and_steps_side_by_side_are_refused() -> Result<()> {
    let device = gpu()?;
    let (x, steps) = (full(2.0, LARGE, &device)?, Segments::new(&device)?);
    let mut g = steps.builder();
    let nothing = steps.add(&mut g, || x.unsqueeze(0).map(drop));
    assert!(
        matches!(nothing, Err(Error::NotRecordable { reason, .. }) if reason.contains("no work")),
        "{nothing:?}"
    );

    // They share no tensor that either writes, only the device's workspace.
    g.fork(|fork| {
        fork.branch(|g| Ok(steps.add(g, || x.sqr().map(drop))?))?;
        fork.branch(|g| Ok(steps.add(g, || x.sqrt().map(drop))?))
    })?;
    let racing = g.finish();
    assert!(
        matches!(racing, Err(cuda_graph::Error::Hazard { .. })),
        "{racing:?}"
    );
    Ok(())
}
