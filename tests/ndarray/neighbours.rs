//! Pipelines beside other users of the GPU: their captures, waits and contexts.
#![allow(unsafe_code)]

use std::sync::Barrier;
use std::{ptr, thread};

use anyhow::{Context, Result};
use cuda_graph::cudarc::driver::{CudaContext, sys as driver};
use cuda_graph::{Buffer, CaptureError, Graph, Problem};
use cuda_graph_ndarray::{Backend, DeviceArray, Error, Pipeline, Traced};
use cuda_graph_tests::events::OnEvent;
use cuda_graph_tests::gpu::{Gpu, values};
use ndarray::{Ix1, Ix2, array};

use crate::whole_numbers;

/// Has a generated kernel, and a captured product in the body of a loop.
fn squaring(backend: &Backend) -> Pipeline<Traced<f64, Ix2>, Traced<f64, Ix2>> {
    Pipeline::new(backend, |t, x: Traced<f64, Ix2>| {
        t.for_loop(1, x, |_, x| x.dot(&x)) + 1.0
    })
}

#[test]
#[ignore = "needs a GPU"]
fn pipelines_arrays_and_backends_can_be_dropped_in_mid_capture() -> Result<()> {
    let gpu = Gpu::new()?;
    let (a, x) = (gpu.int(0)?, whole_numbers((8, 8)));
    let drop_in_capture = |old: Box<dyn Send>, elsewhere: bool| -> Result<()> {
        let mut g = Graph::builder(&gpu.stream);
        // SAFETY: the only work is an inc of `a`, and `gpu` outlives the launch.
        unsafe {
            g.capture(|s| {
                gpu.inc_on(s, &a)?;
                match elsewhere {
                    true => thread::spawn(|| drop(old)).join().expect("no panic"),
                    false => drop(old),
                }
                gpu.inc_on(s, &a)
            })
        }?;
        let mut executable = g.finish()?.instantiate()?;
        Ok(executable.launch().and(executable.synchronize())?)
    };
    for elsewhere in [false, true] {
        let backend = Backend::gpu(0)?;
        let mut pipeline = squaring(&backend);
        let result = pipeline.run_on_device(&x)?;
        assert_eq!(result.to_array()?, x.dot(&x) + 1.0);
        // The backend goes last, as the only owner of its modules and its cuBLAS handle.
        let olds: [(_, Box<dyn Send>); 3] = [
            ("pipeline", Box::new(pipeline)),
            ("array", Box::new(result)),
            ("backend", Box::new(backend)),
        ];
        for (name, old) in olds {
            drop_in_capture(old, elsewhere)
                .with_context(|| format!("the {name}, on another thread: {elsewhere}"))?;
        }
    }
    assert_eq!(values([&a])?, [2 * 2 * 3]);
    Ok(())
}

/// The slower thread's module is of no use, and must not be unloaded before the capture ends.
#[test]
#[ignore = "needs a GPU"]
fn two_threads_can_compile_the_same_kernel_beside_a_capture() -> Result<()> {
    let (gpu, backend) = (Gpu::new()?, Backend::gpu(0)?);
    let (a, x) = (gpu.int(0)?, DeviceArray::from_array(&backend, &array![1])?);
    let start = Barrier::new(2);
    let negate = || {
        let mut pipeline = Pipeline::new(&backend, |_, x: Traced<i32, Ix1>| -x);
        start.wait();
        pipeline.run_on_device(&x)
    };
    let (mut g, mut results) = (Graph::builder(&gpu.stream), Vec::new());
    // SAFETY: the only work is an inc of `a`, and `gpu` outlives the launch.
    unsafe {
        g.capture(|s| {
            thread::scope(|scope| {
                let threads = [scope.spawn(negate), scope.spawn(negate)];
                results.extend(threads.map(|thread| thread.join().expect("no panic")));
            });
            gpu.inc_on(s, &a)
        })
    }?;
    g.finish()?.instantiate()?.launch()?;
    assert_eq!(values([&a])?, [1]);
    for result in results {
        assert_eq!(result?.to_array()?, array![-1]);
    }
    Ok(())
}

/// A pipeline runs no code of ours in its captures, so the core's trace is the only way to meet one
/// for certain.
#[test]
#[ignore = "needs a GPU"]
fn a_wait_that_spoils_the_capture_of_a_product_is_an_error_and_a_retry_works() -> Result<()> {
    let (mut pipeline, x) = (squaring(&Backend::gpu(0)?), whole_numbers((8, 8)));
    let context = cuda_graph::context(0)?;
    let intruder = OnEvent(move |_: &str, line: String| {
        if line.contains("capture began") {
            thread::scope(|scope| _ = scope.spawn(|| context.synchronize()));
        }
    });
    let spoilt = tracing::subscriber::with_default(intruder, || pipeline.run(&x));
    assert!(
        matches!(
            spoilt,
            Err(Error::Graph(cuda_graph::Error::Capture(
                CaptureError::Invalidated
            )))
        ),
        "{spoilt:?}"
    );
    assert_eq!(pipeline.run(&x)?, x.dot(&x) + 1.0);
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn buffers_and_arrays_of_another_context_are_refused() -> Result<()> {
    let ours = Backend::gpu(0)?;
    let device = ours.stream().context("a GPU")?.context().cu_device();
    let mut raw = ptr::null_mut();
    // SAFETY: cudarc takes over the context that has just been made.
    let context = unsafe {
        driver::cuCtxCreate_v4(&mut raw, ptr::null_mut(), 0, device).result()?;
        CudaContext::from_raw_context(0, device, raw)?
    };
    let stream = context.new_stream()?;
    let buffer = Buffer::from_slice(&stream, &[1, 2])?;

    let viewed = DeviceArray::<i32, Ix1>::from_buffer(&ours, buffer.clone(), 2);
    assert!(
        matches!(viewed, Err(Error::Graph(cuda_graph::Error::ForeignContext))),
        "{viewed:?}"
    );
    let theirs = DeviceArray::<i32, Ix1>::from_buffer(&Backend::on_stream(&stream)?, buffer, 2)?;
    let mut negate = Pipeline::new(&ours, |_, x: Traced<i32, Ix1>| -x);
    let refused = negate.run(&theirs);
    assert!(
        matches!(
            refused,
            Err(Error::Graph(cuda_graph::Error::Node {
                problem: Problem::ForeignContext,
                ..
            }))
        ),
        "{refused:?}"
    );
    assert_eq!(negate.run(array![3, 4])?, array![-3, -4]);
    Ok(())
}
