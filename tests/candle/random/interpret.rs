//! Runs one step of a program, in plain candle.

use candle_core::quantized::{GgmlDType, QMatMul, QTensor};
use candle_core::{DType, Device, Module, Result, Tensor};
use cuda_graph_tests::models::noise;

use super::precision::{Precision, Rounder};
use super::program::{INPUTS, Instruction, Op, Program, REGISTERS, SLOTS, STATES};

/// The columns of the quantized weights: one block of the k-quants.
const BLOCK: usize = 256;
/// A concatenation stops growing at this size.
const LONGEST: usize = 96;

/// All that a step holds from call to call.
pub struct Machine<'a> {
    program: &'a Program,
    device: Device,
    quantized: &'a [QMatMul; 2],
    rounder: Rounder,
    pub states: [Tensor; STATES],
    pub slots: [Option<Tensor>; SLOTS],
}

pub fn quantized_weights(precision: Precision, device: &Device) -> Result<[QMatMul; 2]> {
    let weights = (noise(0, (64, BLOCK), DType::F32, &Device::Cpu)? / 16.0)?;
    let quantize = |format| {
        let quantized = QTensor::quantize_onto(&weights, format, device)?;
        match precision {
            Precision::Plain => QMatMul::from_qtensor(quantized),
            _ => Ok(QMatMul::Tensor(
                quantized.dequantize(device)?.to_dtype(DType::F64)?,
            )),
        }
    };
    Ok([quantize(GgmlDType::Q4K)?, quantize(GgmlDType::Q8_0)?])
}

/// What one step has computed so far.
struct Frame<'a> {
    step: usize,
    inputs: [&'a Tensor; INPUTS],
    /// The sum of every value that has left the registers, so that no work goes unchecked.
    checksum: Tensor,
    rounder: Rounder,
}

impl Frame<'_> {
    fn replace(&mut self, old: &Tensor, new: Tensor) -> Result<Tensor> {
        self.checksum = (&self.checksum + self.rounder.sum_all(&old.detach())?)?;
        Ok(new)
    }
}

impl<'a> Machine<'a> {
    pub fn new(
        program: &'a Program,
        quantized: &'a [QMatMul; 2],
        precision: Precision,
        device: &Device,
    ) -> Result<Self> {
        let state = |seed| noise(seed, program.shape, precision.dtype(), device);
        Ok(Self {
            program,
            device: device.clone(),
            quantized,
            rounder: Rounder::new(precision),
            states: [state(!0)?, state(!1)?],
            slots: Default::default(),
        })
    }

    /// Returns the registers, and then the checksum. A pure program does not use `step`.
    pub fn step(&mut self, step: usize, inputs: [&Tensor; INPUTS]) -> Result<Vec<Tensor>> {
        let mut registers = Vec::from_iter(inputs.into_iter().chain(&self.states).cloned());
        assert_eq!(registers.len(), REGISTERS);
        let mut frame = Frame {
            step,
            inputs,
            checksum: Tensor::zeros((), self.rounder.dtype(), &self.device)?,
            rounder: self.rounder.clone(),
        };
        for (index, instruction) in self.program.instructions.iter().enumerate() {
            let &Instruction {
                op,
                target,
                other,
                period,
            } = instruction;
            if step.is_multiple_of(period) {
                registers[target] =
                    (self.apply(op, &registers[target], &registers[other], &mut frame)).map_err(
                        |error| error.context(format!("instruction {index}, {instruction:?}")),
                    )?;
            }
        }
        registers.push(frame.checksum);
        Ok(registers)
    }

    /// Arithmetic that could grow ends in a sine, which keeps values finite and loses no difference.
    fn apply(&mut self, op: Op, x: &Tensor, y: &Tensor, frame: &mut Frame<'_>) -> Result<Tensor> {
        let (shape @ (rows, columns), device) = (x.dims2()?, &self.device);
        let (rounder, dtype) = (&self.rounder, self.rounder.dtype());
        let sine = |x: Tensor| rounder.round(rounder.round(x)?.sin()?);
        let with_size = |dim, size| {
            if dim == 0 {
                (size, columns)
            } else {
                (rows, size)
            }
        };
        match op {
            Op::Cosine => rounder.round(x.cos()?),
            Op::Affine(offset) => rounder.round(x.affine(-0.9, offset)?),
            Op::Add => sine((x + fit(y, shape)?)?),
            Op::Multiply => sine((x * (fit(y, shape)? + 2.0)?)?),
            Op::Select => x.gt(0.0)?.where_cond(x, &fit(y, shape)?),
            Op::Larger => {
                let y = fit(y, shape)?;
                x.gt(&y)?.where_cond(x, &y)
            }
            Op::Softmax => {
                x - rounder.round(candle_nn::ops::softmax_last_dim(&x.contiguous()?)?)?
            }
            Op::Centre(dim) => rounder.round(x.broadcast_sub(&x.mean_keepdim(dim)?)?.cos()?),
            Op::Round => rounder.cast(x, DType::BF16)?.to_dtype(dtype),
            Op::Concatenate(dim) => {
                let size = y.dim(dim)?.min(LONGEST.saturating_sub(x.dim(dim)?)).max(1);
                Tensor::cat(&[x, &fit(y, with_size(dim, size))?], dim)
            }
            Op::Product {
                columns: n,
                is_transposed,
                is_half,
            } => {
                let narrow = if is_half { DType::F16 } else { DType::F32 };
                let operand =
                    |x: &Tensor, shape| rounder.cast(&fit(x, shape)?, narrow)?.contiguous();
                let y = if is_transposed {
                    operand(y, (n, columns))?.t()?
                } else {
                    operand(y, (columns, n))?
                };
                sine(
                    rounder
                        .cast(&operand(x, shape)?.matmul(&y)?, narrow)?
                        .to_dtype(dtype)?,
                )
            }
            Op::QuantizedProduct { rows, weights } => {
                // The kernels load whole vectors, so they cannot take an arbitrary offset.
                let aligned = fit(x, (rows, BLOCK))?.force_contiguous()?;
                // They quantize it to 8 bits, which is as many as bf16 has.
                let aligned = rounder.round_like(aligned, DType::BF16)?;
                frame.replace(x, sine(self.quantized[weights].forward(&aligned)?)?)
            }
            Op::Gradient(input) => {
                let input = frame.inputs[input];
                let loss = (input.sqr()? * fit(&y.detach(), input.dims2()?)?)?.sum_all()?;
                match loss.backward()?.get(input) {
                    Some(gradient) => sine((x + fit(gradient, shape)?)?),
                    None => Ok(x.clone()),
                }
            }
            Op::Temporary(rows) => {
                // Detached and copied, or a variable's history would keep the temporary alive.
                let large = (fit(&x.detach(), (1, 1024))?.broadcast_as((rows, 1024))? + 0.5)?;
                let last_row = large.narrow(0, rows - 1, 1)?.force_contiguous()?;
                sine((x + fit(&last_row, shape)?)?)
            }

            Op::Transpose => x.t(),
            Op::Narrow(dim) => {
                let size = x.dim(dim)?;
                frame.replace(x, x.narrow(dim, size / 3, size - size / 3)?)
            }
            Op::Broadcast(dim) => {
                let line = x.narrow(dim, x.dim(dim)? / 2, 1)?;
                frame.replace(x, line.broadcast_as(with_size(dim, 7))?)
            }
            Op::Reshape => x.reshape((columns, rows)),
            Op::Alias => frame.replace(x, y.clone()),
            Op::LoadInput(input) => frame.replace(x, frame.inputs[input].clone()),
            Op::LoadState(state) => frame.replace(x, self.states[state].clone()),

            Op::Write(dim) => {
                // A strided target gets a copy, which must leave the original as it is.
                let target = x.contiguous()?;
                write(&target, y, dim).map(|()| target)
            }
            Op::WriteState(state) => write(&self.states[state], x, 0).map(|()| x.clone()),
            Op::Fill(dim) => x
                .narrow(dim, x.dim(dim)? - 1, 1)?
                .one_set()
                .map(|()| x.clone()),
            Op::Upload { shape, seed } => frame.replace(x, noise(seed, shape, dtype, device)?),
            Op::Draw { shape, is_normal } => frame.replace(x, draw(shape, is_normal, device)?),

            Op::Read => {
                let corner = x.get(rows - 1)?.get(columns - 1)?;
                let corner = corner.to_dtype(DType::F32)?.to_scalar::<f32>()?;
                sine((x + f64::from(corner))?)
            }
            Op::Wait => device.synchronize().map(|()| x.clone()),

            Op::AddStepNumber => sine((x + (frame.step + 1) as f64)?),
            Op::UploadForStep(width) => {
                let new = noise(frame.step as u64, (frame.step + 1, width), dtype, device)?;
                frame.replace(x, new)
            }
            Op::Keep(slot) => {
                self.slots[slot] = Some(x.detach());
                Ok(x.clone())
            }
            Op::Recall(slot) => frame.replace(x, self.slots[slot].as_ref().unwrap_or(y).clone()),
            Op::Forget(slot) => {
                self.slots[slot] = None;
                Ok(x.clone())
            }
            Op::Append(slot) => {
                let old = self.slots[slot].take().unwrap_or_else(|| y.detach());
                let longer = Tensor::cat(&[&old, &fit(&x.detach(), (1, old.dim(1)?))?], 0)?;
                frame.replace(x, self.slots[slot].insert(longer).clone())
            }
        }
    }
}

/// Random numbers, or ones on the CPU, whose generator cannot be seeded.
pub fn draw(shape: (usize, usize), is_normal: bool, device: &Device) -> Result<Tensor> {
    let drawn = if is_normal {
        Tensor::randn(0_f32, 0.5, shape, device)?
    } else {
        Tensor::rand(-1_f32, 1.0, shape, device)?
    };
    if device.is_cpu() {
        drawn.ones_like()
    } else {
        Ok(drawn)
    }
}

/// Gives `x` the shape, as a view where it can, and otherwise by repeating it.
fn fit(x: &Tensor, (rows, columns): (usize, usize)) -> Result<Tensor> {
    let mut x = x.clone();
    for (dim, wanted) in [rows, columns].into_iter().enumerate() {
        let size = x.dim(dim)?;
        if size > wanted {
            x = x.narrow(dim, (size - wanted) / 2, wanted)?;
        } else if (2..wanted).contains(&size) {
            let indices = Tensor::from_iter((0..wanted).map(|i| (i % size) as u32), x.device())?;
            x = x.contiguous()?.index_select(&indices, dim)?;
        }
    }
    x.broadcast_as((rows, columns))
}

/// Overwrites the second half of `target` along `dim`.
fn write(target: &Tensor, source: &Tensor, dim: usize) -> Result<()> {
    let (mut shape, start) = (target.dims().to_vec(), target.dim(dim)? / 2);
    shape[dim] -= start;
    target.slice_set(
        &fit(source, (shape[0], shape[1]))?.force_contiguous()?,
        dim,
        start,
    )
}
