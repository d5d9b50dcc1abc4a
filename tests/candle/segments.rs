//! candle steps inside a core graph.

use anyhow::Result;
use candle_core::Tensor;
use cuda_graph::{Buffer, Capture};
use cuda_graph_candle::{Error, Graphed, Segments};

use crate::support::{LARGE, full, gpu, only};

#[test]
#[ignore = "needs a GPU"]
fn a_step_is_the_body_of_a_loop_on_a_tensor() -> Result<()> {
    let device = gpu()?;
    let doubling = (Tensor::eye(32, candle_core::DType::F32, &device)? * 2.0)?;
    let x = full(1.0, 32 * 32, &device)?.reshape((32, 32))?;
    let (is_small, passes) = (full(1.0, 1, &device)?, full(0.0, 1, &device)?);
    let pass = || {
        x.slice_set(&x.matmul(&doubling.t()?)?, 0, 0)?;
        passes.slice_set(&(&passes + 1.0)?, 0, 0)?;
        is_small.slice_set(
            &x.max_all()?.lt(100.0)?.to_dtype(x.dtype())?.unsqueeze(0)?,
            0,
            0,
        )
    };
    let steps = Segments::new(&device)?;
    let mut g = steps.builder();
    steps.while_loop_capped(&mut g, &is_small, 20, |g| {
        Ok(steps.add(g, pass).map(drop)?)
    })?;
    let mut executable = g.finish()?.instantiate()?;
    drop((steps, doubling));
    assert_eq!(only(&passes)?, 0.0, "nothing runs while the graph is built");

    // From 1 it takes 7 passes, from 128 none, and from 0 it meets the cap.
    for (start, expected) in [
        (None, [128.0, 7.0]),
        (None, [128.0, 7.0]),
        (Some(0.0), [0.0, 27.0]),
    ] {
        if let Some(start) = start {
            x.slice_set(&full(start, 32 * 32, &device)?.reshape((32, 32))?, 0, 0)?;
            is_small.one_set()?;
        }
        executable.launch()?;
        assert_eq!([only(&x)?, only(&passes)?], expected);
    }
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn steps_mix_with_core_nodes_and_feed_each_other() -> Result<()> {
    let device = gpu()?;
    let (x, total) = (full(1.0, LARGE, &device)?, full(0.0, LARGE, &device)?);
    let steps = Segments::new(&device)?;
    let mut g = steps.builder();
    let taken = Buffer::<u32>::zeros(g.stream(), 1)?;
    let (_, (y, is_big)) = steps.add(&mut g, || Ok(((&x * 3.0)?, x.max_all()?.gt(1.0)?)))?;
    steps.if_then(&mut g, &is_big, |g| {
        steps.add(g, || total.slice_set(&(&total + &y)?, 0, 0))?;
        g.fill(&taken, 1).map(drop)
    })?;
    assert_eq!(only(&y)?, 0.0);
    let graph = g.finish()?;
    let mut executable = graph.instantiate()?;
    let kernel = graph
        .nodes()?
        .iter()
        .find_map(|node| graph.node::<cuda_graph::Kernel>(node.id).ok());
    let error = executable.set_enabled(kernel.unwrap(), false).unwrap_err();
    assert!(error.to_string().contains("locked"), "{error}");

    for (input, expected, was_taken) in [
        (1.0, [3.0, 0.0], 0),
        (2.0, [6.0, 6.0], 1),
        (0.5, [1.5, 6.0], 1),
    ] {
        x.slice_set(&full(input, LARGE, &device)?, 0, 0)?;
        executable.launch()?;
        assert_eq!(
            ([only(&y)?, only(&total)?], taken.to_vec()?[0]),
            (expected, was_taken)
        );
    }
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
#[allow(unsafe_code)]
fn what_a_segment_cannot_do_is_an_error_that_adds_nothing() -> Result<()> {
    let device = gpu()?;
    let (x, mut state) = (full(2.0, 1, &device)?, full(1.0, LARGE, &device)?);
    let steps = Segments::new(&device)?;
    let mut g = steps.builder();

    let read = || Ok(x.sqr()?.to_vec1::<f32>().is_ok());
    let error = steps.add(&mut g, read).unwrap_err();
    assert!(error.to_string().contains("reads a tensor"), "{error}");
    let error = steps
        .if_then(&mut g, &x, |g| Ok(steps.add(g, read).map(drop)?))
        .unwrap_err();
    assert!(matches!(error, Error::NotRecordable { .. }), "{error}");
    let error = steps.add(&mut g, || x.rand_like(0.0, 1.0)).unwrap_err();
    assert!(error.to_string().contains("random"), "{error}");
    let error = steps.if_then(&mut g, &state, |_| Ok(())).unwrap_err();
    assert!(
        matches!(error, Error::ConditionLength { len: LARGE, .. }),
        "{error}"
    );
    let error = steps
        .add(&mut g, || (&state + 1.0).map(|next| state = next))
        .unwrap_err();
    assert!(
        matches!(&error, Error::StateSpoilt { cause, .. } if cause.contains("replaces its own state")),
        "{error}"
    );
    assert_eq!(g.finish()?.nodes()?.len(), 0);

    let mut graphed = Graphed::new(&device, |[x]| x.sqr())?;
    // SAFETY: nothing is recorded.
    let capture = unsafe { Capture::begin(&device.as_cuda_device()?.cuda_stream()) }?;
    assert!(matches!(graphed.run([&x]), Err(Error::ForeignCapture)));
    drop(capture);
    assert_eq!(only(&graphed.run([&x])?)?, 4.0);
    Ok(())
}
