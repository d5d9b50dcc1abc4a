//! What the `optimized` variants share.

use anyhow::{Result, bail, ensure};
use candle_core::{DType, Tensor};
use cuda_graph_candle::{Optimization, Report};

use crate::bench::{Measurement, Plan, Variant, harness};

/// How far a result may be from eager's, as a share of its largest magnitude. This only keeps a
/// wrong result from being timed: the GPU tests check the numerical contract.
pub(super) fn tolerance(dtype: DType) -> f64 {
    match dtype {
        DType::F16 | DType::BF16 => 0.1,
        _ => 1e-4,
    }
}

/// Compares the outputs of a model that computes in `dtype`.
pub(super) fn must_be_close(actual: &Tensor, eager: &Tensor, dtype: DType) -> Result<()> {
    let read = |x: &Tensor| x.flatten_all()?.to_dtype(DType::F64)?.to_vec1::<f64>();
    let (actual, eager) = (read(actual)?, read(eager)?);
    harness::compare(("optimized", &actual), ("eager", &eager), tolerance(dtype))
}

/// Fails unless the latest step ran optimised, and no step fell back.
pub(super) fn verify(optimization: &Optimization, report: &Report) -> Result<()> {
    if let Some(failure) = &optimization.failure {
        bail!("`optimized` ran unoptimised: {failure}");
    }
    ensure!(optimization.plans > 0, "`optimized` made no plan: {report}");
    let is_graphs = report.fallbacks.is_empty();
    ensure!(is_graphs, "`optimized` fell back: {report}");
    Ok(())
}

/// Whether to print the time of each node, after the samples.
pub(super) fn wants_profile() -> bool {
    is_set("BENCH_PROFILE")
}

/// Whether to leave the other variants out, as `run.sh bench --tune` asks.
pub(super) fn is_alone() -> bool {
    is_set("BENCH_ONLY_OPTIMIZED")
}

/// Times the variants that are wanted. `optimized` must have been checked against eager already.
pub(super) fn measure(plan: &Plan, variants: Vec<Variant<'_>>) -> Result<Vec<Measurement>> {
    if is_alone() {
        plan.measure_alone("optimized", variants)
    } else {
        plan.measure(variants)
    }
}

fn is_set(variable: &str) -> bool {
    std::env::var_os(variable).is_some_and(|value| value == "1")
}
