//! Solves a Poisson problem by conjugate gradient. On a GPU, each solve is one graph launch.
//!
//! ```sh
//! cargo run --release -p cuda-graph-ndarray --example poisson
//! ```

#![allow(
    clippy::reversed_empty_ranges,
    reason = "in `s![]`, -1 counts from the end"
)]

use std::time::Instant;

use anyhow::{Result, ensure};
use cuda_graph_ndarray::{Backend, Pipeline, Traced, Tracer};
use ndarray::{Array2, Ix0, Ix2, s};

type Grid = Traced<f64, Ix2>;

const MAX_PASSES: i32 = 5000;

/// The five-point operator for `-∇²` on the unit square, which is zero on its boundary.
fn operator(u: &Grid) -> Grid {
    let spacing = 1.0 / (u.dim().0 + 1) as f64;
    let padded = u.pad(&[(1, 1), (1, 1)], 0.0);
    let vertical = padded.slice(s![..-2, 1..-1]) + padded.slice(s![2.., 1..-1]);
    let horizontal = padded.slice(s![1..-1, ..-2]) + padded.slice(s![1..-1, 2..]);
    (4.0 * u - vertical - horizontal) * spacing.powi(-2)
}

/// Returns the solution of `operator(x) == b`, and the passes that it took.
fn solve(t: &Tracer, (b, tolerance): (Grid, Traced<f64, Ix0>)) -> (Grid, Traced<i32, Ix0>) {
    let norm = b.pow2().sum();
    let enough = tolerance.pow2() * &norm;
    let (passes, x, ..) = t.while_loop(
        (t.scalar(0), t.zeros_like(&b), b.clone(), b, norm),
        |(passes, .., norm)| passes.lt(MAX_PASSES) & norm.gt(&enough),
        |(passes, mut x, mut residual, direction, norm)| {
            let image = operator(&direction);
            let step = &norm / (&direction * &image).sum();
            x += &step * &direction;
            residual -= step * image;
            let next_norm = residual.pow2().sum();
            let direction = &residual + &next_norm / norm * direction;
            (passes + 1, x, residual, direction, next_norm)
        },
    );
    (x, passes)
}

fn main() -> Result<()> {
    let backend = Backend::best();
    println!("backend: {backend}");
    let mut solver = Pipeline::new(&backend, solve);

    for n in [48, 64, 128] {
        // The operator is exact for this solution, so the only error is the solver's.
        let bump = |i: usize| (i + 1) as f64 * (n - i) as f64 / ((n + 1) as f64).powi(2);
        let exact = Array2::from_shape_fn((n, n), |(i, j)| bump(i) * bump(j));
        let b = Array2::from_shape_fn((n, n), |(i, j)| 2.0 * (bump(i) + bump(j)));

        let start = Instant::now();
        let (x, passes) = solver.run((&b, 1e-10))?;
        let elapsed = start.elapsed();

        let error = (x - exact).pow2().mean().unwrap_or_default().sqrt();
        println!("{n} x {n}: {passes} passes in {elapsed:.1?}, RMS error {error:.1e}");
        println!("  {}", solver.report());
        ensure!(error < 1e-9, "the solution is wrong");
    }
    Ok(())
}
