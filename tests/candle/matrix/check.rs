//! Runs a model through a runner and eagerly, and compares the two.
//!
//! The runner goes first, so that eager calls have loaded nothing for it. Its outputs are read only
//! after its last step, so that steps overlap, and an output that a later step overwrites is found.

use std::fmt::Debug;

use anyhow::{Context, Result, bail, ensure};
use candle_core::{DType, Device, Shape, Tensor};
use candle_nn::VarBuilder;
use cuda_graph_candle::{Fallback, Graphed, Report, Stepper};
use cuda_graph_tests::models;

pub const STEPS: usize = 10;

/// Checks every dtype, even after a failure, so that one log shows them all.
pub fn each<T: Copy + Debug>(
    model: &str,
    dtypes: &[T],
    mut check: impl FnMut(&str, T) -> Result<()>,
) -> Result<()> {
    let mut failures = Vec::new();
    for &dtype in dtypes {
        let label = format!("{model}, {dtype:?}");
        if let Err(error) = check(&label, dtype) {
            // Now, in case the next dtype takes the process down.
            println!("{label}: FAILED: {error:#}");
            failures.push(format!("{label}: {error:#}"));
        }
    }
    ensure!(failures.is_empty(), "{}", failures.join("\n"));
    Ok(())
}

/// What a test does with each part of a model.
pub trait Check {
    /// Takes a pure `step`, and its `inputs` for any seed.
    fn graphed<const N: usize>(
        &self,
        device: &Device,
        inputs: impl Fn(u64) -> Result<[Tensor; N]>,
        step: impl FnMut([&Tensor; N]) -> candle_core::Result<Tensor> + Send,
    ) -> Result<()>;

    /// Takes a stateful model. `load` makes a new one, which takes a step's number.
    fn stepped<S: FnMut(usize) -> candle_core::Result<Tensor>>(
        &self,
        device: &Device,
        load: impl Fn() -> Result<S>,
    ) -> Result<()>;

    /// Does work on the device that a part needs, but that is not its own.
    fn prepare<T>(&self, work: impl FnOnce() -> candle_core::Result<T>) -> Result<T> {
        Ok(work()?)
    }

    /// The type that the weights and inputs of a model in `dtype` are rounded to.
    fn precision(&self, dtype: DType) -> DType {
        dtype
    }

    fn weights(&self, dtype: DType, device: &Device) -> VarBuilder<'static> {
        models::widened_weights(self.precision(dtype), dtype, device)
    }

    fn noise(
        &self,
        seed: u64,
        shape: impl Into<Shape>,
        dtype: DType,
        device: &Device,
    ) -> candle_core::Result<Tensor> {
        models::noise(seed, shape, self.precision(dtype), device)?.to_dtype(dtype)
    }
}

/// Requires eager's bits, and prints the reports under this label.
pub struct SameBits<'a>(pub &'a str);

impl Check for SameBits<'_> {
    fn graphed<const N: usize>(
        &self,
        device: &Device,
        inputs: impl Fn(u64) -> Result<[Tensor; N]>,
        step: impl FnMut([&Tensor; N]) -> candle_core::Result<Tensor> + Send,
    ) -> Result<()> {
        graphed(self.0, device, inputs, step)
    }

    fn stepped<S: FnMut(usize) -> candle_core::Result<Tensor>>(
        &self,
        device: &Device,
        load: impl Fn() -> Result<S>,
    ) -> Result<()> {
        stepped(self.0, device, load)
    }
}

fn graphed<const N: usize>(
    label: &str,
    device: &Device,
    inputs: impl Fn(u64) -> Result<[Tensor; N]>,
    mut step: impl FnMut([&Tensor; N]) -> candle_core::Result<Tensor> + Send,
) -> Result<()> {
    let inputs = steps(|index| inputs(index as u64))?;
    let mut runner = Graphed::new(device, &mut step)?;
    let actual = steps(|index| Ok(runner.run(inputs[index].each_ref())?));
    let actual = actual.and_then(|actual| steps(|index| bits(&actual[index])));
    let (report, memory) = (runner.report().clone(), runner.memory());
    println!("{label}, Graphed: {report}; {memory:?}");
    drop(runner);
    let checked = actual.and_then(|actual| {
        compare(&actual, |index| step(inputs[index].each_ref()))?;
        if device.is_cuda() {
            ensure!(report.replays > 0, "nothing was replayed");
            ensure!(memory.peak_live > 0, "no temporaries were counted");
        }
        all_launched(device, &report)?;
        ensure!(
            memory.arena <= memory.peak_live + memory.peak_live / 4 + memory.largest_chunk,
            "the arena is too large: {memory:?}"
        );
        Ok(())
    });
    checked.with_context(|| format!("Graphed [{report}]"))
}

fn stepped<S: FnMut(usize) -> candle_core::Result<Tensor>>(
    label: &str,
    device: &Device,
    load: impl Fn() -> Result<S>,
) -> Result<()> {
    let (mut runner, mut step) = (Stepper::new(device)?, load().context("loading")?);
    let actual = steps(|index| Ok(runner.run(|| step(index))?));
    let report = runner.report();
    println!("{label}, Stepper: {report}; {:?}", runner.memory());
    actual
        .and_then(|actual| compare(&steps(|index| bits(&actual[index]))?, load()?))
        .and_then(|()| all_launched(device, report))
        .with_context(|| format!("Stepper [{report}]"))
}

pub fn steps<T>(mut step: impl FnMut(usize) -> Result<T>) -> Result<Vec<T>> {
    let results = (0..STEPS).map(|index| step(index).with_context(|| format!("step {index}")));
    results.collect()
}

fn all_launched(device: &Device, report: &Report) -> Result<()> {
    if device.is_cuda() {
        ensure!(report.fallbacks.is_empty(), "it fell back");
        let launches = report.captures + report.replays;
        ensure!(launches == STEPS as u64 - 1, "only {launches} launches");
    } else {
        ensure!(report.fallbacks == [(Fallback::NotCuda, STEPS as u64)]);
    }
    Ok(())
}

fn compare(
    actual: &[Bits],
    mut eager: impl FnMut(usize) -> candle_core::Result<Tensor>,
) -> Result<()> {
    let expected = steps(|index| bits(&eager(index)?)).context("eager")?;
    steps(|index| {
        ensure!(
            !expected[..index].contains(&expected[index]),
            "eager repeats an earlier output, which proves nothing"
        );
        actual[index].must_equal(&expected[index])
    })?;
    Ok(())
}

/// A tensor on the host. Widening to f32 keeps distinct values distinct.
#[derive(PartialEq)]
pub struct Bits {
    form: (DType, Vec<usize>),
    values: Vec<u32>,
}

pub fn bits(tensor: &Tensor) -> Result<Bits> {
    let values = tensor.flatten_all()?.to_dtype(DType::F32)?.to_vec1()?;
    Ok(Bits {
        form: (tensor.dtype(), tensor.dims().to_vec()),
        values: values.into_iter().map(f32::to_bits).collect(),
    })
}

impl Bits {
    pub fn must_equal(&self, eager: &Self) -> Result<()> {
        let (actual, expected) = (&self.values, &eager.values);
        let is_finite = expected.iter().all(|&x| f32::from_bits(x).is_finite());
        ensure!(is_finite, "eager's output is not finite");
        let varies = expected.iter().any(|&x| x != expected[0]);
        ensure!(varies, "eager's output is constant");
        let (form, eager_form) = (&self.form, &eager.form);
        ensure!(form == eager_form, "got {form:?}, eager {eager_form:?}");

        let mut wrong = (0..expected.len()).filter(|&i| actual[i] != expected[i]);
        if let Some(first) = wrong.next() {
            bail!(
                "{} of {} values differ; at {first} it is {:e}, eager {:e}",
                wrong.count() + 1,
                expected.len(),
                f32::from_bits(actual[first]),
                f32::from_bits(expected[first]),
            );
        }
        Ok(())
    }
}
