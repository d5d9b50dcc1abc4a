//! What a run uses stays alive, stays apart from other memory, and is no larger than it must be.

use anyhow::Result;
use cuda_graph::Buffer;
use cuda_graph_ndarray::{Backend, DeviceArray, Pipeline, Traced};
use cuda_graph_tests::gpu::Gpu;
use ndarray::{Array1, Array2, Ix0, Ix1, Ix2};

const LEN: usize = 1024;

on_both_backends! {
    inputs_can_be_dropped_at_once_and_a_temporary_spares_later_arrays,
    a_sum_is_right_on_both_sides_of_1024_elements,
}

fn inputs_can_be_dropped_at_once_and_a_temporary_spares_later_arrays(
    backend: &Backend,
) -> Result<()> {
    let mut pipeline = Pipeline::new(backend, |t, x: Traced<f32, Ix1>| {
        t.for_loop(2, x, |_, x| x * 2.0) + 1.0
    });
    let plan = pipeline.plan(Array1::zeros(LEN))?;
    assert!(plan.workspace_bytes >= 4 * LEN, "there is no temporary");

    let filled = |value| DeviceArray::from_array(backend, &Array1::from_elem(LEN, value));
    let mut expectations = Vec::new();
    for value in [1.0, 2.0, 3.0] {
        let result = pipeline.run_on_device(&filled(value)?)?;
        expectations.extend([(result, 4.0 * value + 1.0), (filled(7.0)?, 7.0)]);
    }
    drop(pipeline);
    for (array, value) in expectations {
        assert_eq!(array.to_array()?, Array1::from_elem(LEN, value));
    }
    Ok(())
}

fn a_sum_is_right_on_both_sides_of_1024_elements(backend: &Backend) -> Result<()> {
    let mut sum = Pipeline::new(backend, |_, x: Traced<f32, Ix1>| x.sum());
    for len in [1000, 1000, 1500, 100_000, 1000] {
        assert_eq!(sum.run(Array1::ones(len))?.into_scalar(), len as f32);
    }
    Ok(())
}

// gate -> 3 runs of: if { b = a + 1 }, with all but b's buffer dropped meanwhile
#[test]
#[ignore = "needs a GPU"]
fn runs_in_flight_outlive_their_input_pipeline_and_backend() -> Result<()> {
    let gpu = Gpu::new()?;
    let (backend, side) = (Backend::on_stream(&gpu.stream)?, gpu.context.new_stream()?);
    let filled = |value: f32| Buffer::from_slice(&side, &[value; LEN]);
    let mut pipeline = Pipeline::new(&backend, |t, a: Traced<f32, Ix1>| {
        t.cond(&a.sum().gt(0.0), || &a + 1.0, || -&a)
    });
    let result = filled(0.0)?;
    let a = DeviceArray::<f32, Ix1>::from_buffer(&backend, filled(1.0)?, LEN)?;
    let mut b = DeviceArray::<f32, Ix1>::from_buffer(&backend, result.clone(), LEN)?;
    pipeline.run_into(&a, &mut b)?;
    result.copy_from_slice(&[0.0; LEN])?;
    gpu.context.synchronize()?;

    let gate = gpu.close_gate(&gpu.stream)?;
    (0..3).try_for_each(|_| pipeline.run_into(&a, &mut b))?;
    drop((a, b, pipeline, backend));
    let canaries = (0..64).map(|_| filled(7.0));
    let canaries = canaries.collect::<Result<Vec<_>, _>>()?;
    gate.open()?;

    assert_eq!(result.to_vec()?, [2.0; LEN]);
    for canary in canaries {
        assert_eq!(canary.to_vec()?, [7.0; LEN]);
    }
    Ok(())
}

/// The product of these two shapes is 256 MiB.
const FACTORS: [(usize, usize); 2] = [(8192, 2), (2, 4096)];

type Matrices = (Traced<f64, Ix2>, Traced<f64, Ix2>);

/// The sum of three products, which cuBLAS has to store. Each needs the sum of the one before:
/// independent sums would be fused into one kernel, which needs all three products at once.
fn three_products(backend: &Backend) -> Pipeline<Matrices, Traced<f64, Ix0>> {
    Pipeline::new(backend, |_, (a, b): Matrices| {
        let half_of_first = (a.len() * b.shape()[1] / 2) as f64;
        let doubled = |earlier: &Traced<f64, Ix0>| (&a * (earlier / half_of_first)).dot(&b).sum();
        let first = a.dot(&b).sum();
        let second = doubled(&first);
        doubled(&second) + second + first
    })
}

#[test]
fn consecutive_temporaries_are_planned_into_the_same_memory() -> Result<()> {
    let [a, b] = FACTORS.map(Array2::ones);
    let plan = three_products(&Backend::cpu()).plan((&a, &b))?;
    assert_eq!((plan.products, plan.workspace_bytes >> 20), (3, 256));
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn consecutive_temporaries_of_256_mib_give_right_sums() -> Result<()> {
    let [a, b] = FACTORS.map(Array2::ones);
    let total = three_products(&Backend::gpu(0)?).run((&a, &b))?;
    assert_eq!(total.into_scalar(), (7 * a.len() * b.ncols()) as f64);
    Ok(())
}
