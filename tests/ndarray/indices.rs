//! Bad indices, and scatters, running sums and random numbers at sizes that the random tests lack.

use anyhow::Result;
use cuda_graph::Graph;
use cuda_graph_ndarray::{Backend, DeviceArray, Error, Pipeline, Problem, Traced};
use ndarray::{Array1, Array2, Axis, Ix0, Ix1, Ix2, Ix3, array, s};

use crate::whole_numbers;

on_both_backends! {
    a_bad_index_names_its_operation_and_the_pipeline_works_again,
    only_the_branches_and_passes_that_run_are_checked,
    a_bad_index_ends_the_loops_around_it,
    a_part_of_a_view_is_read_without_writing_the_view_out,
    a_loop_reads_the_parts_that_it_has_assigned,
    a_batch_is_multiplied_by_one_matrix_on_either_side,
    a_scatter_repeats_bit_for_bit_and_is_accurate,
    running_sums_cross_blocks_along_every_axis,
    random_numbers_have_their_distribution_and_never_repeat,
}

type Vector = Traced<f64, Ix1>;

/// The operation, and the length of its axis.
fn bad_index<T: std::fmt::Debug>(result: Result<T, Error>) -> (&'static str, usize) {
    match result {
        Err(Error::Run {
            operation,
            problem: Problem::BadIndex { len, .. },
            location,
            ..
        }) => {
            assert_eq!(location.file(), file!());
            (operation, len)
        }
        other => panic!("{other:?}"),
    }
}

fn a_bad_index_names_its_operation_and_the_pipeline_works_again(backend: &Backend) -> Result<()> {
    let mut pipeline = Pipeline::new(backend, |_, (mut x, at): (Vector, Traced<i64, Ix1>)| {
        let read =
            x.select(Axis(0), &at.slice(s![..1])) + x.index_axis_at(Axis(0), &at.slice(s![1]));
        x.assign_at(Axis(0), &at.slice(s![2]), 0.5);
        x.scatter_add(Axis(0), &at.slice(s![3..]), read);
        x
    });
    let x = array![1.0, 2.0, 4.0];
    for (position, operation) in ["select", "index_axis_at", "assign_at", "scatter_add"]
        .into_iter()
        .enumerate()
    {
        for bad in [3, -1, 1 << 32, i64::MIN, i64::MAX] {
            let mut at = array![0, 1, 2, 0];
            at.slice_mut(s![position..]).fill(bad);
            assert_eq!(bad_index(pipeline.run((&x, &at))), (operation, 3), "{at}");
            assert_eq!(
                bad_index(pipeline.run_on_device((&x, &at))),
                (operation, 3),
                "{at}"
            );
        }
    }
    assert_eq!(
        bad_index(pipeline.run((Array1::zeros(0), Array1::zeros(4)))),
        ("select", 0)
    );
    assert_eq!(
        pipeline.run((&x, array![0, 1, 2, 0]))?,
        array![4.0, 2.0, 0.5]
    );
    Ok(())
}

fn only_the_branches_and_passes_that_run_are_checked(backend: &Backend) -> Result<()> {
    let mut pipeline = Pipeline::new(backend, |t, (x, count): (Vector, Traced<i32, Ix0>)| {
        let beyond = t.scalar(9);
        t.for_loop(count, t.scalar(0.0), |i, total| {
            total + t.cond(&i.lt(2), || x.sum(), || x.index_axis_at(Axis(0), &beyond))
        })
    });
    assert_eq!(pipeline.run((array![1.0], 0))?.into_scalar(), 0.0);
    assert_eq!(pipeline.run((array![1.0], 2))?.into_scalar(), 2.0);
    assert_eq!(
        bad_index(pipeline.run((array![1.0], 3))),
        ("index_axis_at", 1)
    );
    Ok(())
}

/// The outputs are no result, but they do show how far the loops got.
fn a_bad_index_ends_the_loops_around_it(backend: &Backend) -> Result<()> {
    let mut pipeline = Pipeline::new(backend, |t, x: Vector| {
        let start = (t.scalar(0), t.scalar(0.0));
        let inner = |state| {
            t.for_loop(
                100,
                state,
                |i, (n, total): (Traced<i32, Ix0>, Traced<f64, Ix0>)| {
                    (n + 1, total + x.index_axis_at(Axis(0), &i))
                },
            )
        };
        inner(t.for_loop(100, start, |_, state| inner(state))).0
    });
    let mut passes = ndarray::arr0(0);
    assert_eq!(
        bad_index(pipeline.run_into(array![1.0, 2.0], &mut passes)),
        ("index_axis_at", 2)
    );
    assert_eq!(passes.into_scalar(), 3);
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn a_bad_index_in_a_child_graph_is_kept_until_it_is_asked_for() -> Result<()> {
    let stream = cuda_graph::context(0)?.new_stream()?;
    let backend = Backend::on_stream(&stream)?;
    let mut follow = Pipeline::new(&backend, |_, x: Traced<i32, Ix1>| x.select(Axis(0), &x));
    let (x, mut y) = (
        DeviceArray::from_array(&backend, &array![0, 7])?,
        DeviceArray::zeros(&backend, 2)?,
    );
    let mut g = Graph::builder(&stream);
    g.add(follow.graph(&x, &mut y)?)?;
    g.fill(&x.buffer()?, 1)?;
    let mut executable = g.finish()?.instantiate()?;
    executable.launch()?;
    executable.launch()?;
    assert_eq!(follow.run(array![2, 0, 1])?, array![1, 2, 0]);
    assert_eq!(bad_index(follow.check()), ("select", 2));
    executable.launch()?;
    follow.check()?;
    assert_eq!(y.to_array()?, array![1, 1]);
    Ok(())
}

fn a_part_of_a_view_is_read_without_writing_the_view_out(backend: &Backend) -> Result<()> {
    let mut parts = Pipeline::new(backend, |t, x: Traced<f64, Ix2>| {
        let (at, huge) = (t.scalar(1), x.broadcast((1 << 40, 2, 3)));
        (
            x.t().index_axis_at(Axis(0), &at),
            huge.index_axis_at(Axis(0), &at),
        )
    });
    let x = whole_numbers((2, 3));
    assert_eq!(parts.run(&x)?, (x.column(1).to_owned(), x));

    let mut batch = Pipeline::new(
        backend,
        |_, (x, at): (Traced<f64, Ix2>, Traced<u8, Ix1>)| {
            let huge = x.broadcast((1 << 30, 3, 100));
            (x.t().select(Axis(0), &at), huge.select(Axis(0), &at))
        },
    );
    let x = whole_numbers((3, 100));
    let (columns, copies) = batch.run((&x, array![99, 0]))?;
    assert_eq!(columns, x.t().select(Axis(0), &[99, 0]));
    assert_eq!(copies, ndarray::stack![Axis(0), x, x]);
    assert!(batch.run((&x, array![100, 0])).is_err());
    Ok(())
}

fn a_loop_reads_the_parts_that_it_has_assigned(backend: &Backend) -> Result<()> {
    let mut recurrence = Pipeline::new(backend, |t, x: Traced<f64, Ix2>| {
        t.for_loop(8, x, |i, mut x| {
            let [a, b] = [0, 1].map(|ahead| x.index_axis_at(Axis(0), &(&i + ahead)));
            x.assign_at(Axis(0), &(i + 2), a + b.slice(s![..;-1]));
            x
        })
    });
    let mut x = whole_numbers((10, 5000));
    let found = recurrence.run(&x)?;
    for i in 0..8 {
        let next = &x.row(i) + &x.slice(s![i + 1, ..;-1]);
        x.row_mut(i + 2).assign(&next);
    }
    assert_eq!(found, x);
    Ok(())
}

fn a_batch_is_multiplied_by_one_matrix_on_either_side(backend: &Backend) -> Result<()> {
    type Inputs = (Traced<f64, Ix3>, Traced<f64, Ix2>);
    let mut products = Pipeline::new(backend, |_, (batch, w): Inputs| {
        let right = batch.dot(&w);
        (w.dot(&right.permuted_axes([0, 2, 1])), right)
    });
    for (count, m, k, n) in [(3, 4, 5, 2), (1, 1, 1, 1), (0, 4, 5, 2), (3, 4, 0, 2)] {
        let (batch, w) = (whole_numbers((count, m, k)), whole_numbers((k, n)));
        let (left, right) = products.run((&batch, &w))?;
        assert_eq!((left.dim(), right.dim()), ((count, k, m), (count, m, n)));
        for (index, matrix) in batch.outer_iter().enumerate() {
            let expected = matrix.dot(&w);
            assert_eq!(right.index_axis(Axis(0), index), expected);
            assert_eq!(left.index_axis(Axis(0), index), w.dot(&expected.t()));
        }
    }
    let mismatched = (whole_numbers((3, 4, 5)), whole_numbers((4, 2)));
    assert!(products.run(mismatched).is_err());
    Ok(())
}

fn a_scatter_repeats_bit_for_bit_and_is_accurate(backend: &Backend) -> Result<()> {
    let mut rng = fastrand::Rng::with_seed(1);
    let at = Array1::from_shape_simple_fn(200_000, || rng.u8(..7));
    // Each bin has a scale of its own.
    let x = at.mapv(|bin| rng.f64() * 1e-80_f64.powi(i32::from(bin) - 3));
    let mut expected = Array1::<f64>::zeros(8);
    at.iter()
        .zip(&x)
        .for_each(|(&bin, x)| expected[usize::from(bin)] += x);

    let mut bins = Pipeline::new(backend, |t, (x, at): (Vector, Traced<u8, Ix1>)| {
        let mut bins = t.zeros(8);
        bins.scatter_add(Axis(0), &at, x);
        bins
    });
    let first = bins.run((&x, &at))?;
    let is_close = |(a, b): (&f64, &f64)| (a - b).abs() <= 1e-12 * b;
    assert!(
        first.iter().zip(&expected).all(is_close),
        "{first:e}, not {expected:e}"
    );
    for _ in 0..5 {
        assert_eq!(bins.run((&x, &at))?, first);
    }
    Ok(())
}

fn running_sums_cross_blocks_along_every_axis(backend: &Backend) -> Result<()> {
    let mut sums = Pipeline::new(backend, |_, x: Traced<f64, Ix2>| {
        (x.cumsum(Axis(0)), x.cumsum(Axis(1)))
    });
    for shape in [(1, 300_001), (100_003, 3), (700, 530), (0, 2)] {
        let x = whole_numbers(shape);
        let along = |axis| {
            let mut sums: Array2<f64> = x.clone();
            sums.accumulate_axis_inplace(Axis(axis), |before, own| *own += before);
            sums
        };
        assert_eq!(sums.run(&x)?, (along(0), along(1)), "{shape:?}");
    }
    Ok(())
}

fn random_numbers_have_their_distribution_and_never_repeat(backend: &Backend) -> Result<()> {
    let mut draw = Pipeline::new(backend, |t, seed: Traced<i64, Ix0>| {
        let pair = || t.stack(Axis(0), &[(); 2].map(|()| t.uniform::<f64, _>(&seed, 500)));
        let inner = || t.scan(3, seed.clone(), |_, unused| (unused, pair())).1;
        let uniform = t.scan(4, seed.clone(), |_, unused| (unused, inner())).1;
        (uniform.flatten(), t.normal::<f32, _>(&seed, 40_000))
    });
    let ((uniform, normal), other) = (draw.run(1)?, draw.run(2)?.0);
    assert_eq!(draw.run(1)?, (uniform.clone(), normal.clone()));
    let distinct: std::collections::HashSet<_> =
        uniform.iter().chain(&other).map(|x| x.to_bits()).collect();
    assert_eq!(distinct.len(), 2 * 12_000);
    assert!(uniform.iter().all(|x| (0.0..1.0).contains(x)));
    let mean = uniform.mean().unwrap();
    assert!(
        (mean - 0.5).abs() < 0.01 && (uniform.var(0.0) * 12.0 - 1.0).abs() < 0.04,
        "{mean}"
    );
    let moments = [1, 2, 4].map(|power| normal.powi(power).mean().unwrap());
    assert!(
        moments[0].abs() < 0.02
            && (moments[1] - 1.0).abs() < 0.03
            && (moments[2] - 3.0).abs() < 0.2,
        "{moments:?}"
    );
    Ok(())
}
