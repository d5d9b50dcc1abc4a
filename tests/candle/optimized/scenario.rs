//! Plays a scenario eagerly and through both optimised runners, and compares what its caller sees.

use anyhow::{Context, Result, bail, ensure};
use candle_core::{DType, Device, Tensor};
use cuda_graph_candle::Optimization;

use super::runner::{Runner, Way};
use crate::matrix::check::each;
use crate::random::precision::rounding;

/// A warm-up, two traces, and some replays.
pub const CALLS: u64 = 7;

/// Copies of tensors on the host, each with its name.
#[derive(Default)]
pub struct Seen(Vec<(String, Tensor)>);

impl Seen {
    pub fn note(&mut self, name: String, tensor: &Tensor) -> Result<()> {
        let copy = tensor
            .to_device(&Device::Cpu)
            .with_context(|| format!("reading {name}"))?;
        self.0.push((name, copy));
        Ok(())
    }

    pub fn note_outputs(&mut self, call: u64, outputs: &[Tensor]) -> Result<()> {
        let mut outputs = outputs.iter().enumerate();
        outputs.try_for_each(|(index, output)| {
            self.note(format!("call {call}, output {index}"), output)
        })
    }
}

/// Checks both runners, and returns their reports. `scenario` ends in [`Runner::finish`].
pub fn like_eager(
    scenario: impl Fn(Way, &mut Seen) -> Result<Optimization>,
) -> Result<Vec<Optimization>> {
    let mut eager = Seen::default();
    scenario(Way::Eager, &mut eager).context("eager")?;
    ensure!(!eager.0.is_empty(), "the scenario has noted nothing");
    let mut optimizations = Vec::new();
    each("optimised", &[Way::Graphed, Way::Stepper], |label, way| {
        let mut seen = Seen::default();
        let optimization = scenario(way, &mut seen)?;
        println!("{label}: {optimization}");
        optimizations.push(optimization);
        ensure!(
            seen.0.len() == eager.0.len(),
            "it has noted another number of tensors"
        );
        // Each output can go wrong in its own way, so one log shows several.
        let errors = seen
            .0
            .iter()
            .zip(&eager.0)
            .filter_map(|((name, actual), (_, eager))| {
                must_match(actual, eager)
                    .err()
                    .map(|error| format!("\n  {name}: {error:#}"))
            });
        let errors = String::from_iter(errors.take(12));
        ensure!(errors.is_empty(), "{errors}");
        Ok(())
    })?;
    Ok(optimizations)
}

/// The same for a pure `step`, on the `inputs` of several seeds.
pub fn pure_like_eager<const N: usize>(
    device: &Device,
    inputs: impl Fn(u64) -> Result<[Tensor; N]>,
    step: impl Fn([&Tensor; N]) -> candle_core::Result<Vec<Tensor>> + Sync,
) -> Result<Vec<Optimization>> {
    like_eager(|way, seen| {
        let mut runner = Runner::new(way, device, &step)?;
        for call in 0..CALLS {
            seen.note_outputs(call, &runner.run(inputs(call)?.each_ref())?)?;
        }
        runner.finish()
    })
}

/// Integers, NaN and infinities must be the same, and other numbers close. Numbers near 1 are assumed.
pub fn must_match(actual: &Tensor, eager: &Tensor) -> Result<()> {
    let [form, eager_form] = [actual, eager].map(|x| (x.dtype(), x.dims()));
    ensure!(form == eager_form, "it is {form:?}, eager {eager_form:?}");
    let tolerance = match eager.dtype() {
        dtype if dtype.is_int() => return all_match(actual, eager, |a: i64, b| a == b),
        DType::F32 => 1e-5,
        half => 16.0 * rounding(half),
    };
    all_match(actual, eager, |a: f64, b| match b {
        _ if b.is_nan() => a.is_nan(),
        _ if b.is_infinite() => a == b,
        _ => (a - b).abs() <= tolerance * b.abs().max(1.0),
    })
}

fn all_match<T: candle_core::WithDType>(
    actual: &Tensor,
    eager: &Tensor,
    matches: impl Fn(T, T) -> bool,
) -> Result<()> {
    let read = |x: &Tensor| {
        x.to_device(&Device::Cpu)?
            .flatten_all()?
            .to_dtype(T::DTYPE)?
            .to_vec1::<T>()
    };
    let (shape, actual, eager) = (eager.shape(), read(actual)?, read(eager)?);
    let mut wrong = (0..eager.len()).filter(|&i| !matches(actual[i], eager[i]));
    if let Some(first) = wrong.next() {
        bail!(
            "{} values of {shape:?} differ; at {first} it is {}, eager {}",
            wrong.count() + 1,
            actual[first],
            eager[first]
        );
    }
    Ok(())
}
