//! Inputs, outputs and arrays that stay on the backend.

use anyhow::Result;
use cuda_graph_ndarray::{Backend, DeviceArray, Pipeline, Traced};
use ndarray::{Array1, Array2, Axis, Ix0, Ix1, Ix2, arr0, array, s};

use crate::whole_numbers;

on_both_backends! {
    every_kind_of_host_array_is_an_input,
    outputs_are_filled_in_place_in_any_layout,
    a_scalar_changes_without_a_trace,
    arrays_stay_on_the_device_between_pipelines,
    a_result_on_the_device_outlives_later_runs,
    inputs_and_constants_can_be_outputs,
    a_shape_can_change_and_change_back,
    a_pipeline_moves_to_another_thread,
}

fn every_kind_of_host_array_is_an_input(backend: &Backend) -> Result<()> {
    let mut double = Pipeline::new(backend, |_, x: Traced<f64, Ix2>| x * 2.0);
    let x = whole_numbers((6, 8));
    let row = x.row(1);
    for view in [
        x.view(),
        x.t(),
        x.slice(s![..;-1, 1..;3]),
        x.slice(s![2..2, ..]),
        row.broadcast((3, 8)).unwrap(),
    ] {
        assert_eq!(double.run(view)?, &view * 2.0);
    }
    assert_eq!(double.run(&x)?, &x * 2.0);
    assert_eq!(double.run(&*x)?, &x * 2.0);
    assert_eq!(double.run(x.to_shared())?, &x * 2.0);
    Ok(())
}

fn outputs_are_filled_in_place_in_any_layout(backend: &Backend) -> Result<()> {
    let mut pipeline = Pipeline::new(backend, |_, x: Traced<f64, Ix2>| {
        (&x + 1.0, x.gt(0.0), x.sum_axis(Axis(0)))
    });
    let x = whole_numbers((3, 4));
    let (mut canvas, mut mask) = (Array2::from_elem((8, 3), 99.0), Array2::default((3, 4)));
    let mut sums = DeviceArray::zeros(backend, 4)?;
    pipeline.run_into(
        &x,
        (
            canvas.slice_mut(s![..;-2, ..]).reversed_axes(),
            &mut mask,
            &mut sums,
        ),
    )?;

    assert_eq!(canvas.slice(s![..;-2, ..]).t(), &x + 1.0);
    assert_eq!(canvas.slice(s![..;2, ..]), Array2::from_elem((4, 3), 99.0));
    assert_eq!(mask, x.mapv(|x| x > 0.0));
    assert_eq!(sums.to_array()?, x.sum_axis(Axis(0)));
    Ok(())
}

fn a_scalar_changes_without_a_trace(backend: &Backend) -> Result<()> {
    let mut step = Pipeline::new(
        backend,
        |_, (w, rate): (Traced<f32, Ix0>, Traced<f32, Ix0>)| w - rate,
    );
    let mut w = DeviceArray::from_array(backend, &arr0(10.0))?;
    for (run, rate) in [1.0, 0.5, 0.25].into_iter().enumerate() {
        w = step.run_on_device((&w, rate))?;
        assert_eq!(step.report().traces, 1, "run {run}");
    }
    assert_eq!(w.to_array()?, arr0(8.25));
    Ok(())
}

fn arrays_stay_on_the_device_between_pipelines(backend: &Backend) -> Result<()> {
    let mut shift = Pipeline::new(backend, |_, x: Traced<f64, Ix1>| {
        x.slice(s![..-1]).pad(&[(1, 0)], 0.0)
    });
    let mut total = Pipeline::new(backend, |_, x: Traced<f64, Ix1>| x.sum());
    let x = whole_numbers(5000);
    let (mut now, mut next) = (
        DeviceArray::from_array(backend, &x)?,
        DeviceArray::zeros(backend, 5000)?,
    );
    for _ in 0..25 {
        shift.run_into(&now, &mut next)?;
        std::mem::swap(&mut now, &mut next);
    }
    assert_eq!(total.run(&now)?.into_scalar(), x.slice(s![..-25]).sum());
    assert_eq!(now.to_array()?.slice(s![25..]), x.slice(s![..-25]));
    Ok(())
}

fn a_result_on_the_device_outlives_later_runs(backend: &Backend) -> Result<()> {
    let mut increment = Pipeline::new(backend, |_, x: Traced<i32, Ix1>| x + 1);
    let results = (0..20)
        .map(|n| increment.run_on_device(Array1::from_elem(1000, n)))
        .collect::<Result<Vec<_>, _>>()?;
    drop(increment);
    for (result, n) in results.iter().zip(1..) {
        assert_eq!(result.to_array()?, Array1::from_elem(1000, n));
    }
    Ok(())
}

fn inputs_and_constants_can_be_outputs(backend: &Backend) -> Result<()> {
    let mut pipeline = Pipeline::new(
        backend,
        |t, (x, _): (Traced<i32, Ix1>, Traced<f32, Ix0>)| {
            let twice = &x * 2;
            (
                x,
                twice.clone(),
                twice,
                t.constant(&array![[1, 2], [3, 4]].t()),
                t.scalar(true),
            )
        },
    );
    let expected = (
        array![5],
        array![10],
        array![10],
        array![[1, 3], [2, 4]],
        arr0(true),
    );
    assert_eq!(pipeline.run((array![5], 0.0))?, expected);
    Ok(())
}

fn a_shape_can_change_and_change_back(backend: &Backend) -> Result<()> {
    let mut gram = Pipeline::new(backend, |_, x: Traced<f64, Ix2>| {
        x.t().dot(&x) + x.len() as f64
    });
    for shape in [(3, 2), (700, 300), (0, 2), (1, 1), (3, 2)] {
        let x = whole_numbers(shape);
        let traces = gram.report().traces;
        assert_eq!(gram.run(&x)?, x.t().dot(&x) + x.len() as f64);
        assert_eq!(gram.report().traces, traces + 1);
    }
    Ok(())
}

fn a_pipeline_moves_to_another_thread(backend: &Backend) -> Result<()> {
    let mut negate = Pipeline::new(backend, |_, x: Traced<i32, Ix1>| -x);
    let negative = negate.run_on_device(array![1, 2])?;
    let positive = std::thread::spawn(move || negate.run_on_device(&negative))
        .join()
        .unwrap()?;
    assert_eq!(positive.to_array()?, array![1, 2]);
    Ok(())
}
