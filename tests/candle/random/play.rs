//! Plays every step of a program as its caller would, and notes all that the caller can see.

use std::thread;

use anyhow::{Context, Result, anyhow};
use candle_core::quantized::QMatMul;
use candle_core::{DType, Device, Tensor, Var};
use cuda_graph_candle::{Graphed, Optimization, Report, Stepper};
use cuda_graph_tests::models::noise;

use super::interpret::{Machine, draw, quantized_weights};
use super::precision::Precision;
use super::program::{INPUTS, Program, REGISTERS, Reading, STATES, STEPS, SWITCH, Source, View};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Runner {
    Stepper,
    Graphed,
}

/// A tensor's value, and which one it was.
#[derive(Debug, PartialEq)]
pub struct Observation {
    pub what: String,
    pub shape: Vec<usize>,
    pub bits: Vec<u32>,
}

type Named = Vec<(String, Tensor)>;

/// A device, and the weights that all programs share.
pub struct Player {
    pub device: Device,
    quantized: [QMatMul; 2],
    precision: Precision,
}

impl Player {
    pub fn new(device: Device) -> Result<Self> {
        Self::with_precision(device, Precision::Plain)
    }

    pub fn with_precision(device: Device, precision: Precision) -> Result<Self> {
        let quantized = quantized_weights(precision, &device)?;
        Ok(Self {
            device,
            quantized,
            precision,
        })
    }

    /// What `runner` has to give, from plain candle.
    pub fn eagerly(&self, program: &Program, runner: Runner) -> Result<Vec<Observation>> {
        self.play(program, |machine, mut caller| {
            // Plain candle does not order one thread's work before another's.
            if let Reading::OnAnotherThread = caller.reading {
                caller.reading = Reading::AtOnce;
            }
            caller.call_each(|step, inputs| {
                let outputs = machine.step(step, inputs)?;
                if runner == Runner::Stepper {
                    return Ok(outputs);
                }
                // The outputs of `Graphed` are copies, which later writes do not reach.
                outputs.iter().map(|x| Ok(x.force_contiguous()?)).collect()
            })
        })
    }

    pub fn through(&self, program: &Program, runner: Runner) -> Result<(Vec<Observation>, Report)> {
        let (seen, report, _) = self.run(program, runner, false)?;
        Ok((seen, report))
    }

    pub fn optimized(
        &self,
        program: &Program,
        runner: Runner,
    ) -> Result<(Vec<Observation>, Report, Optimization)> {
        self.run(program, runner, true)
    }

    fn run(
        &self,
        program: &Program,
        runner: Runner,
        optimizes: bool,
    ) -> Result<(Vec<Observation>, Report, Optimization)> {
        let (mut report, mut optimization) = <(Report, Optimization)>::default();
        let seen = self.play(program, |machine, caller| match runner {
            Runner::Stepper => {
                let mut stepper = Stepper::new(&self.device)?;
                if optimizes {
                    stepper = stepper.optimized();
                }
                let seen = caller
                    .call_each(|step, inputs| Ok(stepper.run(|| machine.step(step, inputs))?));
                (report, optimization) = (stepper.report().clone(), stepper.optimization());
                seen
            }
            Runner::Graphed => {
                let mut graphed = Graphed::new(&self.device, |inputs| machine.step(0, inputs))?;
                if optimizes {
                    graphed = graphed.optimized();
                }
                let seen = caller.call_each(|_, inputs| Ok(graphed.run(inputs)?));
                (report, optimization) = (graphed.report().clone(), graphed.optimization());
                seen
            }
        });
        let seen = seen.with_context(|| format!("[{report}]"))?;
        Ok((seen, report, optimization))
    }

    /// Runs `steps` from a known start, and adds what they have left behind.
    fn play(
        &self,
        program: &Program,
        steps: impl FnOnce(&mut Machine<'_>, Caller<'_>) -> Result<Vec<Observation>>,
    ) -> Result<Vec<Observation>> {
        let device = &self.device;
        if device.is_cuda() {
            device.set_seed(program.seed)?;
        }
        let mut machine = Machine::new(program, &self.quantized, self.precision, device)?;
        let caller = Caller {
            program,
            device,
            dtype: self.precision.dtype(),
            reading: program.reading,
            states: machine.states.clone(),
            same: Default::default(),
        };
        let mut seen = steps(&mut machine, caller)?;

        let mut left = vec![("the next draw".into(), draw((1, 8), false, device)?)];
        for (index, state) in machine.states.into_iter().enumerate() {
            left.push((format!("state {index}, at the end"), state));
        }
        for (index, slot) in machine.slots.into_iter().enumerate() {
            left.extend(slot.map(|kept| (format!("slot {index}, at the end"), kept)));
        }
        seen.extend(observe(left)?);
        Ok(seen)
    }
}

/// Makes the inputs of each step, and reads its results.
struct Caller<'a> {
    program: &'a Program,
    device: &'a Device,
    dtype: DType,
    reading: Reading,
    states: [Tensor; STATES],
    /// The tensors of [`Source::Same`], by input and by whether they are variables.
    same: [[Option<Tensor>; 2]; INPUTS],
}

impl Caller<'_> {
    fn call_each(
        mut self,
        mut call: impl FnMut(usize, [&Tensor; INPUTS]) -> Result<Vec<Tensor>>,
    ) -> Result<Vec<Observation>> {
        let (mut seen, mut unread) = (Vec::new(), Vec::new());
        for step in 0..STEPS {
            let (mut sources, mut inputs) = (Vec::new(), Vec::new());
            for (index, input) in self.program.inputs.iter().enumerate() {
                sources.push(self.source(step, index, &sources)?);
                inputs.push(view(&sources[index], input.view, step)?);
            }
            let outputs = call(step, std::array::from_fn(|index| &inputs[index]))
                .with_context(|| format!("step {step}"))?;

            let outputs = outputs
                .into_iter()
                .enumerate()
                .map(move |(index, x)| match index {
                    REGISTERS => (format!("step {step}, the checksum"), x),
                    _ => (format!("step {step}, register {index}"), x),
                });
            let sources = (sources.into_iter().enumerate())
                .map(|(index, x)| (format!("step {step}, the source of input {index}"), x));
            match self.reading {
                Reading::AtOnce => seen.extend(observe(outputs.chain(sources).collect())?),
                Reading::AtTheEnd => unread.extend(outputs.chain(sources)),
                Reading::OnAnotherThread => {
                    let reader = thread::spawn(|| observe(outputs.collect()));
                    seen.extend(
                        reader
                            .join()
                            .map_err(|_| anyhow!("the reader panicked"))??,
                    );
                    seen.extend(observe(sources.collect())?);
                }
            }
        }
        seen.extend(observe(unread)?);
        Ok(seen)
    }

    /// The tensor that input `index` is a view of. `earlier` has those of the inputs before it.
    fn source(&mut self, step: usize, index: usize, earlier: &[Tensor]) -> Result<Tensor> {
        let (program, dtype, device) = (self.program, self.dtype, self.device);
        let values = |extra_rows: usize| {
            let shape = (program.shape.0 + extra_rows, program.shape.1);
            noise((step * INPUTS + index) as u64, shape, dtype, device)
        };
        let new = |extra_rows, is_variable| match is_variable {
            true => Var::from_tensor(&values(extra_rows)?).map(Var::into_inner),
            false => values(extra_rows),
        };
        Ok(
            match program.inputs[index].sources[usize::from(step >= SWITCH)] {
                Source::Fresh { is_variable } => {
                    new(if program.grows { step } else { 0 }, is_variable)?
                }
                Source::Same { is_variable } => {
                    match &mut self.same[index][usize::from(is_variable)] {
                        Some(same) if step.is_multiple_of(3) => same.clone(),
                        Some(same) => same.slice_set(&values(0)?, 0, 0).map(|()| same.clone())?,
                        none => none.insert(new(0, is_variable)?).clone(),
                    }
                }
                Source::Input(other) => earlier[other].clone(),
                Source::State(state) => self.states[state].clone(),
            },
        )
    }
}

fn view(source: &Tensor, view: View, step: usize) -> candle_core::Result<Tensor> {
    let (rows, columns) = source.dims2()?;
    match view {
        View::Whole => Ok(source.clone()),
        View::Transposed => source.t(),
        View::LaterRows => source.narrow(0, 1, rows - 1),
        View::Columns(first) => (source.reshape((rows, columns / 2, 2))?)
            .narrow(2, first, 1)?
            .squeeze(2),
        View::Broadcast => source.narrow(0, 1, 1)?.broadcast_as((rows, columns)),
        View::Sliding => source.narrow(0, step % 2, rows - 1),
    }
}

fn observe(tensors: Named) -> Result<Vec<Observation>> {
    let read = |(what, tensor): (String, Tensor)| {
        let values = tensor
            .flatten_all()
            .and_then(|flat| flat.to_dtype(DType::F32)?.to_vec1());
        let values = values.with_context(|| format!("reading {what}"))?;
        Ok(Observation {
            what,
            shape: tensor.dims().to_vec(),
            bits: values.into_iter().map(f32::to_bits).collect(),
        })
    };
    tensors.into_iter().map(read).collect()
}
