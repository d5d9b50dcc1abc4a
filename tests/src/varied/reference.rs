//! What a program should give, and how far roundings can move that.

use candle_core::{DType, Tensor};
use fastrand::Rng;

use super::{Machine, Op, Program, Weights};

/// The reference of each output and then of each state, in the order of [`observe`].
#[derive(Debug)]
pub struct Reference(pub Vec<Series>);

/// The elements of one tensor over all calls. One call may have a single element, whose error says little.
#[derive(Debug)]
pub struct Series {
    /// Says which tensor it is.
    pub name: String,
    /// Computed in f64.
    pub exact: Vec<f64>,
    /// The root mean square error that a few roundings in each instruction cause. It is zero where
    /// nothing rounds, as for all integers.
    pub roundings: f64,
}

/// The relative error that is allowed wherever a value is rounded to `dtype`.
///
/// For the half types it is one rounding, since their sums are made in f32. The others need a few,
/// for the order of a sum and for the library's functions. The reference has as many as f64.
pub(super) fn allowance(dtype: DType) -> f64 {
    match dtype {
        DType::BF16 => 0.5_f64.powi(8),
        DType::F16 => 0.5_f64.powi(11),
        DType::F32 => 6.0 * 0.5_f64.powi(24),
        _ => 12.0 * 0.5_f64.powi(53),
    }
}

/// Makes all of a machine's calls through `step`, and returns a series for each output and state.
/// `read` brings a tensor to the CPU, in `N` versions.
pub fn observe<const N: usize>(
    machine: &Machine<'_>,
    mut step: impl FnMut(&Tensor) -> anyhow::Result<Vec<Tensor>>,
    mut read: impl FnMut(&Tensor) -> anyhow::Result<[Tensor; N]>,
) -> anyhow::Result<[Vec<Vec<f64>>; N]> {
    let mut versions = std::array::from_fn(|_| Vec::new());
    let mut append = |first: usize, tensors: Vec<Tensor>| {
        for (number, tensor) in (first..).zip(&tensors) {
            for (series, tensor) in versions.iter_mut().zip(read(tensor)?) {
                series.resize(series.len().max(number + 1), Vec::new());
                series[number].extend(
                    tensor
                        .flatten_all()?
                        .to_dtype(DType::F64)?
                        .to_vec1::<f64>()?,
                );
            }
        }
        anyhow::Ok(tensors.len())
    };
    let mut outputs = 0;
    for input in machine.inputs()? {
        outputs = append(0, step(&input)?)?;
    }
    append(outputs, machine.states())?;
    Ok(versions)
}

impl Reference {
    /// Takes the [wide](Weights::wide) weights.
    pub fn new(program: &Program, weights: &Weights) -> anyhow::Result<Self> {
        let play = |errors: Option<u64>| {
            let mut machine = Machine::new(program, weights)?;
            machine.errors = errors.map(|seed| Rng::with_seed(seed).into());
            observe(
                &machine,
                |input| Ok(machine.step(input)?),
                |tensor| Ok([tensor.clone()]),
            )
            .map(|[seen]| seen)
        };
        let perturbed = [play(Some(1))?, play(Some(2))?];
        let outputs = program.outputs.iter().map(|value| format!("v{value}"));
        let states = (1..)
            .zip(&program.instructions)
            .filter(|(_, it)| matches!(it.op, Op::SliceSet { .. }));
        let names = outputs.chain(states.map(|(value, _)| format!("the state of v{value}")));
        let series = |(number, (name, exact)): (usize, (String, Vec<f64>))| {
            let mut series = Series {
                name,
                exact,
                roundings: 0.0,
            };
            let errors = perturbed.iter().map(|all| series.error(&all[number]));
            series.roundings = errors.fold(0.0, f64::max);
            series
        };
        Ok(Self(
            names.zip(play(None)?).enumerate().map(series).collect(),
        ))
    }
}

impl Series {
    /// The root mean square of the differences from the exact elements.
    pub fn error(&self, elements: &[f64]) -> f64 {
        assert_eq!(elements.len(), self.exact.len(), "in {}", self.name);
        let squares = elements
            .iter()
            .zip(&self.exact)
            .map(|(a, b)| (a - b).powi(2));
        (squares.sum::<f64>() / elements.len() as f64).sqrt()
    }
}
