//! Bad input. Tracing is the same for both backends, so most of this runs on the CPU.

use std::cell::RefCell;

use anyhow::Result;
use cuda_graph_ndarray::{Arrays, Backend, DeviceArray, Error, Mode, Pipeline, Traced, Tracer};
use ndarray::{Array1, Array2, Axis, Ix1, Ix2, Ix3, IxDyn, SliceInfoElem, array, s};

on_both_backends! {
    a_pipeline_works_again_after_an_error_or_a_panic,
    an_output_of_the_wrong_shape_is_left_alone,
    an_impossible_device_array_is_refused,
}

/// The error for an input of shape `[2, 3]`, without its location, which must be in this file.
fn refusal<O: Arrays>(
    function: impl Fn(&Tracer, Traced<f64, Ix2>) -> O + Send + 'static,
) -> String {
    let error = Pipeline::new(&Backend::cpu(), function)
        .run(Array2::zeros((2, 3)))
        .err()
        .expect("it should fail");
    let Error::Trace { location, .. } = &error else {
        panic!("{error}")
    };
    assert_eq!(location.file(), file!());
    error.to_string().replace(&format!(" at {location}"), "")
}

#[test]
fn a_mismatch_names_the_operation_and_the_shapes() {
    let mismatch = |text: &str| format!("{text}: the shapes do not fit together");
    assert_eq!(
        refusal(|_, x| &x + x.t()),
        mismatch("`add` on the shapes [2, 3] and [3, 2]")
    );
    assert_eq!(
        refusal(|_, x| x.dot(&x)),
        mismatch("`dot` on the shapes [2, 3] and [2, 3]")
    );
    assert_eq!(
        refusal(|_, x| x.gt(0.0).select(x.t(), 1.0)),
        mismatch("`select` on the shapes [2, 3], [3, 2] and []")
    );
    assert_eq!(
        refusal(|t, x| t.concatenate(Axis(0), &[x.t(), x])),
        mismatch("`concatenate` on the shapes [3, 2] and [2, 3]")
    );
    assert_eq!(
        refusal(|_, x| x.broadcast((2, 6))),
        "`broadcast` on the shape [2, 3]: cannot broadcast to [2, 6]"
    );
    assert_eq!(
        refusal(|_, x| x.to_shape(5)),
        "`to_shape` on the shape [2, 3]: the shape [5] has another number of elements"
    );
    let grow = |_: &Tracer, x: Traced<f64, Ix2>| {
        let mut row = x.slice(s![..1, ..]);
        row += x;
        row
    };
    assert_eq!(
        refusal(grow),
        "`add_assign` on the shapes [1, 3] and [2, 3]: cannot broadcast to [1, 3]"
    );
}

#[test]
fn a_bad_slice_is_named() {
    let bad = |slice: &str, axis| {
        format!("`slice` on the shape [2, 3]: the slice `{slice}` does not fit axis {axis}")
    };
    assert_eq!(refusal(|_, x| x.slice(s![.., 1..4])), bad("1..4", 1));
    assert_eq!(refusal(|_, x| x.slice(s![-3.., ..])), bad("-3..", 0));
    assert_eq!(refusal(|_, x| x.slice(s![2, ..])), bad("2", 0));
    const STILL: SliceInfoElem = SliceInfoElem::Slice {
        start: 0,
        end: None,
        step: 0,
    };
    assert_eq!(
        refusal(|_, x| x.into_dyn().slice(&[STILL; 2][..])),
        bad("..;0", 0)
    );
    assert_eq!(
        refusal(|_, x| x.into_dyn().slice(s![..])),
        "`slice` on the shape [2, 3]: expected 2 axes, found 1"
    );
    let assign = |_: &Tracer, mut x: Traced<f64, Ix2>| {
        let whole = x.clone();
        x.slice_mut(s![0, ..]).assign(&whole);
        x
    };
    assert_eq!(
        refusal(assign),
        "`assign` on the shapes [2, 3] and [2, 3]: cannot broadcast to [3]"
    );
}

#[test]
fn bad_axes_and_sizes_are_named() {
    assert_eq!(
        refusal(|_, x| x.sum_axis(Axis(2))),
        "`sum_axis` on the shape [2, 3]: there is no axis 2"
    );
    assert_eq!(
        refusal(|_, x| x.insert_axis(Axis(3))),
        "`insert_axis` on the shape [2, 3]: there is no axis 3"
    );
    assert!(refusal(|_, x| x.index_axis(Axis(0), usize::MAX)).contains("does not fit axis 0"));
    assert!(refusal(|_, x| x.permuted_axes([1, 1])).ends_with("must name each axis once"));
    assert!(refusal(|_, x| x.into_dimensionality::<Ix3>()).ends_with("expected 3 axes, found 2"));
    assert!(refusal(|_, x| x.pad(&[(1, 1)], 0.0)).ends_with("expected 2 axes, found 1"));
    assert!(refusal(|_, x| x.pad(&[(usize::MAX, 1); 2], 0.0)).ends_with("too large"));
    assert!(refusal(|t, _| t.zeros::<f32, _>((0, usize::MAX, 2))).ends_with("too large"));
    assert_eq!(
        refusal(|_, x| x.slice(s![..0, ..]).max()),
        "`max` on the shape [0, 3]: there is nothing to take a result from"
    );
    assert_eq!(
        refusal(|t, _| t.concatenate::<f32, IxDyn>(Axis(0), &[])),
        "`concatenate`: there is nothing to take a result from"
    );
}

#[test]
fn control_flow_must_keep_its_shapes() {
    let changed = "on the shapes [2, 3] and [3, 2]: the body changes the shape of array 1 of the loop's state";
    assert_eq!(
        refusal(|t, x| t.while_loop((t.scalar(0), x), |(i, _)| i.lt(3), |(i, x)| (i + 1, x.t()))),
        format!("`while_loop` {changed}")
    );
    assert_eq!(
        refusal(|t, x| t.for_loop(3, (x.clone(), x), |_, (x, y)| (x, y.t()))),
        format!("`for_loop` {changed}")
    );
    assert_eq!(
        refusal(|t, x| t.cond(&t.scalar(true), || x.t(), || x.clone())),
        "`cond` on the shapes [3, 2] and [2, 3]: the branches give different shapes for their result 0"
    );
}

#[test]
fn an_array_cannot_leave_its_loop() {
    let leak = |t: &Tracer, x: Traced<f64, Ix2>| {
        let mut leaked = x.clone();
        let x = t.for_loop(2, x, |_, x| {
            leaked = x.exp();
            x
        });
        x + leaked
    };
    assert!(
        refusal(leak).starts_with(
            "`add` on the shapes [2, 3] and [2, 3]: an operand was made inside a loop"
        )
    );
}

#[test]
fn an_array_cannot_leave_its_trace() -> Result<()> {
    thread_local!(static STALE: RefCell<Option<Traced<f64, Ix1>>> = const { RefCell::new(None) });
    let stale = || STALE.with_borrow(|stale| stale.clone().unwrap());
    let mut keep = Pipeline::new(&Backend::cpu(), |_, x: Traced<f64, Ix1>| {
        STALE.set(Some(x.clone()));
        x
    });
    keep.run(Array1::zeros(3))?;

    let foreign = |text: &str| format!("{text}: an operand belongs to another trace");
    assert!(
        refusal(move |_, x| x * stale())
            .starts_with(&foreign("`mul` on the shapes [2, 3] and [3]"))
    );
    assert!(
        refusal(move |_, x| stale() * x)
            .starts_with(&foreign("`mul` on the shapes [3] and [2, 3]"))
    );
    assert!(refusal(move |_, _| stale().exp()).starts_with(&foreign("`output` on the shape [3]")));
    assert!(
        refusal(move |t, _| t.for_loop(1, stale(), |_, x| x))
            .starts_with(&foreign("`for_loop` on the shape [3]"))
    );
    Ok(())
}

#[test]
fn only_the_first_error_is_reported() {
    let message =
        refusal(|t, x| t.for_loop(2, x.to_shape((4, 4)), |_, y| y.dot(&x).slice(s![9.., ..])));
    assert!(message.starts_with("`to_shape`"), "{message}");
}

#[test]
fn the_best_backend_says_what_it_is() -> Result<()> {
    let backend = Backend::best();
    assert_eq!(backend.is_gpu(), Backend::gpu(0).is_ok());
    assert_eq!(backend.is_gpu(), backend.fallback_reason().is_none());
    assert!(
        backend
            .to_string()
            .starts_with(if backend.is_gpu() { "GPU 0 (" } else { "CPU (" })
    );
    let mut negate = Pipeline::new(&backend, |_, x: Traced<i32, Ix1>| -x);
    assert_eq!(negate.run(array![1])?, array![-1]);
    assert_eq!(negate.report().last == Some(Mode::Cpu), !backend.is_gpu());
    assert!(matches!(Backend::gpu(usize::MAX), Err(Error::Graph(_))));
    Ok(())
}

#[test]
fn the_cpu_backend_has_no_buffers() -> Result<()> {
    let array = DeviceArray::<f32, _>::zeros(&Backend::cpu(), 3)?;
    assert!(matches!(array.buffer(), Err(Error::NotOnGpu)));
    Ok(())
}

fn a_pipeline_works_again_after_an_error_or_a_panic(backend: &Backend) -> Result<()> {
    let mut pipeline = Pipeline::new(backend, |_, x: Traced<i32, Ix1>| {
        assert_ne!(x.len(), 3, "the closure's own check");
        x.slice(s![1]) + x
    });
    assert_eq!(pipeline.run(array![1, 2])?, array![3, 4]);
    let report_before = pipeline.report().clone();
    assert!(matches!(
        pipeline.run(array![1]),
        Err(Error::Trace {
            operation: "slice",
            ..
        })
    ));
    assert_eq!(pipeline.report(), &report_before);
    assert!(
        std::panic::catch_unwind(std::panic::AssertUnwindSafe(
            || pipeline.run(array![1, 2, 3])
        ))
        .is_err()
    );
    assert_eq!(pipeline.run(array![5, 6])?, array![11, 12]);
    Ok(())
}

fn an_output_of_the_wrong_shape_is_left_alone(backend: &Backend) -> Result<()> {
    let mut pipeline = Pipeline::new(backend, |_, x: Traced<i32, Ix1>| (&x + 1, x));
    let (mut right, mut wrong) = (array![0, 0], array![0, 0, 0]);
    let error = pipeline
        .run_into(array![1, 2], (&mut right, &mut wrong))
        .unwrap_err();
    assert_eq!(
        error.to_string(),
        "output 1 has the shape [2], but the array to fill has [3]"
    );
    assert_eq!((right, wrong), (array![0, 0], array![0, 0, 0]));
    Ok(())
}

fn an_impossible_device_array_is_refused(backend: &Backend) -> Result<()> {
    let error = DeviceArray::<f64, _>::zeros(backend, (usize::MAX, 2)).unwrap_err();
    assert!(matches!(error, Error::TooLarge { .. }), "{error}");
    Ok(())
}
