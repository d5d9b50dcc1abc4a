//! Very long sums, the lowest integers, arrays that cannot be allocated, and type inference.

use anyhow::Result;
use cuda_graph_ndarray::{Backend, DeviceArray, Error, Pipeline, Problem, Traced};
use ndarray::{Array1, Array2, Axis, Ix0, Ix1, Ix2, arr0, array};

on_both_backends! {
    long_sums_do_not_stall,
    the_lowest_integer_stays_negative,
    reversed_bounds_are_an_error,
    exclusive_an_array_beyond_memory_is_an_error,
}

/// A running `f32` sum of 0.1 is off by a percent after a million terms.
fn long_sums_do_not_stall(backend: &Backend) -> Result<()> {
    let mut sums = Pipeline::new(backend, |t, x: Traced<f32, Ix2>| {
        let ones = t.scalar(1.0).broadcast(x.dim().0);
        let last = x.cumsum(Axis(0)).max_axis(Axis(0));
        let whole = (x.t().sum() / 2.0).broadcast(2);
        t.stack(Axis(0), &[x.sum_axis(Axis(0)), last, whole, ones.dot(&x)])
    });
    let sums = sums.run(Array2::from_elem((1_500_000, 2), 0.1))?;
    // How a GPU adds up the product is for cuBLAS to say.
    let ours = if backend.is_gpu() { 6 } else { 8 };
    assert!(
        sums.iter()
            .take(ours)
            .all(|sum| (sum / 150_000.0 - 1.0).abs() < 1e-3),
        "{sums}"
    );
    Ok(())
}

fn the_lowest_integer_stays_negative(backend: &Backend) -> Result<()> {
    macro_rules! check {
        ($($type:ty),*) => {$(
            let mut pipeline = Pipeline::new(backend, |t, x: Traced<$type, Ix1>| {
                let of = |y: Traced<$type, Ix1>| {
                    let float = y.cast::<f64>().signum().cast();
                    [&y % 10, &y / 10, &y >> 3, y.lt(0).cast(), y.maximum(5).minimum(&x / -4), float]
                };
                t.concatenate(Axis(0), &[of(x.abs()), of(-&x)].concat())
            });
            let lowest = <$type>::MIN;
            let expected = [-8, lowest / 10, lowest >> 3, 1, 5, -1].repeat(2);
            assert_eq!(pipeline.run(array![lowest])?.to_vec(), expected);
        )*};
    }
    check!(i32, i64);
    Ok(())
}

fn reversed_bounds_are_an_error(backend: &Backend) -> Result<()> {
    let fixed = Pipeline::new(backend, |_, x: Traced<f64, Ix0>| x.clamp(2.0, 1.0)).run(0.0);
    assert!(
        matches!(
            fixed,
            Err(Error::Trace {
                problem: Problem::BadBounds,
                ..
            })
        ),
        "{fixed:?}"
    );
    let mut traced = Pipeline::new(backend, |_, x: Traced<f64, Ix0>| (&x * 9.0).clamp(&x, 1.0));
    let reversed = traced.run(2.0);
    assert!(
        matches!(
            reversed,
            Err(Error::Run {
                problem: Problem::BadBounds,
                ..
            })
        ),
        "{reversed:?}"
    );
    assert_eq!(traced.run(0.5)?, arr0(1.0));
    Ok(())
}

fn exclusive_an_array_beyond_memory_is_an_error(backend: &Backend) -> Result<()> {
    const HUGE: usize = 1 << 44;
    assert!(DeviceArray::<f64, _>::zeros(backend, HUGE).is_err());
    let one = array![1.0];
    let repeated = one.broadcast(HUGE).unwrap();
    assert!(DeviceArray::from_array(backend, &repeated).is_err());

    let mut outer = Pipeline::new(backend, |_, x: Traced<f64, Ix1>| x.insert_axis(Axis(1)) * x);
    assert!(outer.run(Array1::ones(1 << 22)).is_err());
    assert!(
        Pipeline::new(backend, |_, x: Traced<f64, Ix1>| -x)
            .run(repeated)
            .is_err()
    );
    assert!(
        Pipeline::new(backend, |_, x: Traced<f64, Ix0>| x.broadcast(HUGE))
            .run(1.0)
            .is_err()
    );
    assert_eq!(outer.run(array![3.0])?, array![[9.0]]);
    Ok(())
}

/// Nothing here names a type, and each method is called before a default could apply.
#[test]
fn literals_and_masks_need_no_annotation() -> Result<()> {
    let mut pipeline = Pipeline::new(&Backend::cpu(), |t, x: Traced<f64, Ix0>| {
        (
            (2 * t.scalar(-3)).abs(),
            (t.scalar(1) + 1).pow2(),
            x.cast().select(&x, 7.0),
        )
    });
    assert_eq!(pipeline.run(0.0)?, (arr0(6), arr0(4), arr0(7.0)));
    Ok(())
}

/// Only the operator says that these casts give masks.
#[test]
fn a_logical_operator_makes_its_operands_masks() -> Result<()> {
    let mut pipeline = Pipeline::new(&Backend::cpu(), |_, x: Traced<f64, Ix1>| {
        let y = &x - 2.0;
        let masks = [
            (x.cast() & y.cast()).cast::<f64>(),
            (x.cast() | y.cast()).cast::<f64>(),
            (&x.cast() ^ &y.cast()).cast::<f64>(),
            (!&x.cast()).cast::<f64>(),
        ];
        &masks[0] * 1000.0 + &masks[1] * 100.0 + &masks[2] * 10.0 + &masks[3]
    });
    let digits = pipeline.run(array![0.0, 2.0, 4.0])?;
    assert_eq!(digits, array![111.0, 110.0, 1100.0]);
    Ok(())
}
