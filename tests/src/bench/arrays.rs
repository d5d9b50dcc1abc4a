//! The cases of cuda-graph-ndarray. `tests/peers/array_peer.py` does the same work.

#![allow(
    clippy::reversed_empty_ranges,
    reason = "in `s![]`, -1 counts from the end"
)]

use std::cell::RefCell;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use cuda_graph::Buffer;
use cuda_graph_ndarray::{Backend, DeviceArray, Pipeline, Traced};
use ndarray::{Array, Array1, Array2, Dimension, Ix1, Ix2, ShapeBuilder, Zip, s};

use super::{Case, Measurement, Plan, Variant};

pub(super) const CASES: &[Case] = &[
    Case::new("cg-256", || cg_case(256)),
    Case::new("cg-1024", || cg_case(1024)),
    Case::new("fused-map", map_case),
];

type Grid = Traced<f64, Ix2>;

/// Never met, but both sides must test it on every pass.
pub(super) const CONVERGED: f64 = 1e-200;

/// Seeded numbers in `[0, 1)`.
pub fn uniform<D: Dimension>(shape: impl ShapeBuilder<Dim = D>) -> Array<f64, D> {
    let mut rng = fastrand::Rng::with_seed(0);
    Array::from_shape_simple_fn(shape, || rng.f64())
}

/// Conjugate gradient on a five-point Poisson problem, for `passes` passes.
pub fn cg_pipeline(backend: &Backend, passes: i32) -> Pipeline<Grid, Grid> {
    fn laplacian(p: &Grid) -> Grid {
        let q = p.pad(&[(1, 1), (1, 1)], 0.0);
        4.0 * p
            - q.slice(s![..-2, 1..-1])
            - q.slice(s![2.., 1..-1])
            - q.slice(s![1..-1, ..-2])
            - q.slice(s![1..-1, 2..])
    }
    Pipeline::new(backend, move |t, b: Grid| {
        let (_, x, ..) = t.while_loop(
            (
                t.scalar(0),
                t.zeros_like(&b),
                b.clone(),
                b.clone(),
                (&b * &b).sum(),
            ),
            |(i, .., rs)| i.lt(passes) & rs.gt(CONVERGED),
            |(i, x, r, p, rs)| {
                let ap = laplacian(&p);
                let alpha = &rs / (&p * &ap).sum();
                let r = r - &alpha * ap;
                let next = (&r * &r).sum();
                (i + 1, x + alpha * &p, r.clone(), r + &next / rs * p, next)
            },
        );
        x
    })
}

/// The same with ndarray on one core, in place and without temporaries.
pub fn cg_eager(b: &Array2<f64>, passes: i32) -> Array2<f64> {
    let dot = |a: &Array2<f64>, b: &Array2<f64>| a.flatten().dot(&b.flatten());
    let (mut x, mut r, mut p, mut ap) = (Array2::zeros(b.dim()), b.clone(), b.clone(), b.clone());
    let mut rs = dot(b, b);
    for _ in 0..passes {
        if rs <= CONVERGED {
            break;
        }
        ap.zip_mut_with(&p, |ap, p| *ap = 4.0 * p);
        for (to, from) in [
            (s![1.., ..], s![..-1, ..]),
            (s![..-1, ..], s![1.., ..]),
            (s![.., 1..], s![.., ..-1]),
            (s![.., ..-1], s![.., 1..]),
        ] {
            ap.slice_mut(to)
                .zip_mut_with(&p.slice(from), |ap, p| *ap -= p);
        }
        let alpha = rs / dot(&p, &ap);
        x.scaled_add(alpha, &p);
        r.scaled_add(-alpha, &ap);
        let next = dot(&r, &r);
        let beta = next / rs;
        p.zip_mut_with(&r, |p, r| *p = r + beta * *p);
        rs = next;
    }
    x
}

fn cg_case(n: usize) -> Result<Vec<Measurement>> {
    const PASSES: i32 = 500;
    let backend = Backend::gpu(0)?;
    let b = uniform((n, n));

    // One solve on the CPU takes seconds, so it is both the reference and its only sample.
    let start = Instant::now();
    let expected = cg_eager(&b, PASSES);
    let us = start.elapsed().as_secs_f64() * 1e6 / f64::from(PASSES);
    let eager = Measurement::of("eager", vec![us]);
    let checked = |x: Array2<f64>| {
        let error = ((&x - &expected).pow2().sum() / expected.pow2().sum()).sqrt();
        ensure!(
            error < 1e-8,
            "the solution is off by {error:e} of ndarray's"
        );
        Ok(x.into_iter().collect::<Vec<_>>())
    };

    let (mut resident, mut transferring) =
        (cg_pipeline(&backend, PASSES), cg_pipeline(&backend, PASSES));
    let (on_device, x) = (
        DeviceArray::from_array(&backend, &b)?,
        RefCell::new(DeviceArray::zeros(&backend, (n, n))?),
    );
    let replay = || {
        resident.run_into(&on_device, &mut *x.borrow_mut())?;
        Ok(backend.synchronize()?)
    };
    let plan = Plan {
        samples: 30,
        warm_up: 3,
        divisor: PASSES.cast_unsigned(),
        ..Plan::default()
    };
    let timed = plan.measure([
        Variant::new("replay", replay, |()| checked(x.borrow().to_array()?)),
        Variant::new("replay-host", || Ok(transferring.run(&b)?), checked),
    ])?;
    Ok([vec![eager], timed].concat())
}

/// Eight elementwise operations.
pub fn map_pipeline(backend: &Backend) -> Pipeline<Traced<f32, Ix1>, Traced<f32, Ix1>> {
    Pipeline::new(backend, |_, x: Traced<f32, Ix1>| {
        ((&x * 1.5 - 0.25).abs().sqrt() * x - 0.5).maximum(-0.4) * 2.0
    })
}

/// The same with ndarray on one core, in one pass.
pub fn map_eager(x: &Array1<f32>, y: &mut Array1<f32>) {
    Zip::from(y)
        .and(x)
        .for_each(|y, &x| *y = ((x * 1.5 - 0.25).abs().sqrt() * x - 0.5).max(-0.4) * 2.0);
}

fn map_case() -> Result<Vec<Measurement>> {
    const LEN: usize = 1 << 26;
    let backend = Backend::gpu(0)?;
    let stream = backend.stream().context("a GPU has a stream")?;
    let x = uniform(LEN).mapv(|x| x as f32);
    // Spread over every lane and block, and few enough to compare quickly.
    let probes = |y: &Array1<f32>| y.slice(s![..;-61]).to_vec();

    let on_host = RefCell::new(Array1::zeros(LEN));
    let eager = || {
        map_eager(&x, &mut on_host.borrow_mut());
        Ok(())
    };

    let mut pipeline = map_pipeline(&backend);
    let (input, output) = (
        DeviceArray::from_array(&backend, &x)?,
        RefCell::new(DeviceArray::zeros(&backend, LEN)?),
    );
    let replay = || {
        pipeline.run_into(&input, &mut *output.borrow_mut())?;
        Ok(backend.synchronize()?)
    };

    let (from, to) = (input.buffer()?, Buffer::<f32>::zeros(stream, LEN)?);
    let copy = || {
        stream.memcpy_dtod(&from.read(stream)?, &mut to.write(stream)?)?;
        Ok(stream.synchronize()?)
    };

    Plan {
        samples: 40,
        warm_up: 2,
        ..Plan::default()
    }
    .measure([
        Variant::new("eager", eager, |()| Ok(probes(&on_host.borrow()))),
        Variant::new("replay", replay, |()| {
            Ok(probes(&output.borrow().to_array()?))
        }),
        Variant::yardstick("copy", copy),
    ])
}
