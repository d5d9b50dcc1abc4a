//! Asking for more memory than the device has is an error, and nothing worse.
//!
//! The tests are exclusive because the driver may take all that is free before it gives up.

use std::fmt::Debug;

use anyhow::{Context, Result};
use cuda_graph::sys::CUresult;
use cuda_graph::{Buffer, Builder, Error, Graph, GraphMemory, Problem};
use cuda_graph_tests::gpu::{Gpu, values};

use crate::support::{How, MIB, allocated_bytes, build, memory_returns_to, run, settles_at};

/// A GiB more than the device has, in integers.
fn too_many(gpu: &Gpu) -> Result<usize> {
    Ok((gpu.context.mem_get_info()?.1 + 1024 * MIB) / size_of::<i32>())
}

#[track_caller]
fn assert_out_of_memory(result: cuda_graph::Result<impl Debug>) {
    match result {
        Err(
            Error::Driver(error)
            | Error::Node {
                problem: Problem::Driver(error),
                ..
            },
        ) if error.code == CUresult::CUDA_ERROR_OUT_OF_MEMORY.0 => {}
        other => panic!("expected to run out of memory, but got {other:?}"),
    }
}

/// Adds nodes that pass `value` to `out` through a temporary of `len` elements.
fn stage(g: &mut Builder, len: usize, value: i32, out: &Buffer<i32>) -> cuda_graph::Result<()> {
    let temporary = g.alloc(len)?;
    let first = temporary.slice(..1)?;
    g.fill(&first, value)?;
    g.copy(&first, out)?;
    g.free(&temporary).map(drop)
}

#[test]
#[ignore = "needs a GPU"]
fn exclusive_a_buffer_that_does_not_fit_is_an_error_in_and_out_of_a_capture() -> Result<()> {
    let gpu = Gpu::new()?;
    let (a, len) = (gpu.int(0)?, too_many(&gpu)?);
    let before = allocated_bytes(&gpu)?;
    assert_out_of_memory(Buffer::<i32>::zeros(&gpu.stream, len));

    let mut g = Graph::builder(&gpu.stream);
    // SAFETY: the capture fails, so nothing that it records ever runs.
    assert_out_of_memory(unsafe { g.capture(|s| gpu.inc_on(s, &Buffer::zeros(s, len)?)) });
    How::Captured.incs(&gpu, &mut g, &a, 2)?;
    run(&g.finish()?, 1)?;
    assert_eq!(values([&a, &gpu.int(5)?])?, [2, 5]);
    memory_returns_to(&gpu, before)
}

#[test]
#[ignore = "needs a GPU"]
fn exclusive_a_body_that_does_not_fit_fails_instantiation_and_updates_nothing() -> Result<()> {
    let gpu = Gpu::new()?;
    let (out, yes) = (gpu.int(0)?, gpu.int(1)?);
    let before = allocated_bytes(&gpu)?;
    let graph = |len, value| build(&gpu, |g| g.if_then(&yes, |g| stage(g, len, value, &out)));
    let (huge, mut executable) = (graph(too_many(&gpu)?, 9)?, graph(1, 1)?.instantiate()?);
    assert_out_of_memory(huge.instantiate());
    assert_out_of_memory(executable.update_or_reinstantiate(&huge));
    executable.launch()?;
    assert_eq!(values([&out])?, [1]);

    executable.update(&graph(MIB, 2)?)?;
    executable.launch()?;
    assert_eq!(values([&out])?, [2]);
    drop((huge, executable));
    memory_returns_to(&gpu, before)
}

#[test]
#[ignore = "needs a GPU"]
fn exclusive_a_temporary_that_does_not_fit_is_an_error_and_runs_nothing() -> Result<()> {
    let gpu = Gpu::new()?;
    let (out, len) = (gpu.int(0)?, too_many(&gpu)?);
    assert_out_of_memory(run(&build(&gpu, |g| stage(g, len, 9, &out))?, 1));
    assert_eq!(values([&out])?, [0]);

    run(&build(&gpu, |g| stage(g, MIB, 1, &out))?, 1).context("a temporary that fits")?;
    assert_eq!(values([&out])?, [1]);
    settles_at(&gpu, "reserved after a trim", 0, || {
        GraphMemory::trim(&gpu.context)?;
        Ok(GraphMemory::of(&gpu.context)?.reserved)
    })
}
