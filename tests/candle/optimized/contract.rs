//! Measures errors, and says which are allowed.

use std::fmt;

use anyhow::{Result, bail, ensure};
use cuda_graph_candle::Optimization;

/// How many roundings of the result are "a few".
const FEW: f64 = 4.0;

/// The root mean square of the differences. It is NaN or infinite if a value is.
pub fn distance(values: &[f64], reference: &[f64]) -> f64 {
    assert_eq!(values.len(), reference.len());
    let squares = values.iter().zip(reference).map(|(a, b)| (a - b).powi(2));
    (squares.sum::<f64>() / values.len() as f64).sqrt()
}

/// The root mean square of the values.
pub fn magnitude(values: &[f64]) -> f64 {
    distance(values, &vec![0.0; values.len()])
}

/// Distances from one reference.
#[derive(Clone, Copy, Debug)]
pub struct Errors {
    pub optimized: f64,
    pub eager: f64,
    /// What a few roundings amount to.
    pub roundings: f64,
}

impl Errors {
    /// `rounding` is the relative error of one rounding.
    pub fn new(optimized: &[f64], eager: &[f64], reference: &[f64], rounding: f64) -> Self {
        Self {
            optimized: distance(optimized, reference),
            eager: distance(eager, reference),
            roundings: FEW * rounding * magnitude(reference),
        }
    }

    pub fn allowed(&self) -> f64 {
        (2.0 * self.eager).max(self.roundings)
    }

    pub fn check(&self) -> Result<()> {
        let is_usable = self.eager.is_finite() && self.roundings.is_finite();
        ensure!(is_usable, "eager or the reference is not finite: {self}");
        ensure!(
            self.optimized <= self.allowed(),
            "the error is too large: {self}"
        );
        Ok(())
    }
}

impl fmt::Display for Errors {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self {
            optimized,
            eager,
            roundings,
        } = self;
        write!(
            f,
            "optimised {optimized:.2e}, eager {eager:.2e}, a few roundings {roundings:.2e}"
        )
    }
}

/// Describes the element that is furthest from the reference.
pub fn worst_element(optimized: &[f64], eager: &[f64], reference: &[f64]) -> String {
    let error = |&index: &usize| (optimized[index] - reference[index]).abs();
    let worst = (0..reference.len()).max_by(|a, b| error(a).total_cmp(&error(b)));
    worst.map_or_else(String::new, |at| {
        format!(
            "element {at} of {} is {:.8e}, eager {:.8e}, the reference {:.8e}",
            reference.len(),
            optimized[at],
            eager[at],
            reference[at]
        )
    })
}

/// Fails unless steps have run optimised.
pub fn was_optimized(optimization: &Optimization) -> Result<()> {
    if let Some(failure) = &optimization.failure {
        bail!("it ran unoptimised: {failure}");
    }
    ensure!(optimization.plans > 0, "it made no plan: {optimization}");
    Ok(())
}

/// Also fails unless the latest step has fewer kernels than ops.
pub fn was_fused(optimization: &Optimization) -> Result<()> {
    was_optimized(optimization)?;
    let is_fused = (1..optimization.ops).contains(&optimization.kernels);
    ensure!(is_fused, "nothing was fused: {optimization}");
    Ok(())
}

#[test]
fn twice_the_eager_error_or_a_few_roundings_pass_and_nothing_else() {
    let passes = |optimized, eager| {
        Errors::new(&[optimized], &[eager], &[1.0], 0.001)
            .check()
            .is_ok()
    };
    assert!(passes(1.19, 0.9) && !passes(1.21, 0.9));
    assert!(passes(1.003, 1.0) && !passes(1.005, 1.0));
    assert!(!passes(f64::NAN, 0.9) && !passes(1.0, f64::INFINITY));
}
