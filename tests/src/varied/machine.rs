//! Runs a program with candle.

use std::collections::BTreeMap;
use std::sync::Mutex;

use candle_core::DType::{self, F16, F32, F64, U8, U32};
use candle_core::{D, Device, Result, Tensor, bail};
use candle_nn::{ops, rotary_emb};
use fastrand::Rng;

use super::reference::allowance;
use super::weights::{SMALL, Weights};
use super::{
    Attention, Binary, CALLS_PER_LENGTH, Compare, Factor, Instruction, LARGEST, Mask, Op, Operand,
    Program, Reduction, Rope, Unary,
};

/// Large, since candle's variance of a constant row can be below zero.
const EPSILON: f32 = 0.0625;
/// The distance between two weights of one instruction.
const NEXT: usize = 1024;

/// A program with its weights and its state.
#[derive(Debug)]
pub struct Machine<'a> {
    program: &'a Program,
    weights: &'a Weights,
    /// For each instruction that writes in place, what it writes into.
    states: BTreeMap<usize, Tensor>,
    /// With this, it adds an error of a few roundings wherever narrower types would round.
    pub(super) errors: Option<Mutex<Rng>>,
}

impl<'a> Machine<'a> {
    /// Runs on the device of the weights.
    pub fn new(program: &'a Program, weights: &'a Weights) -> Result<Self> {
        let mut states = BTreeMap::new();
        for (number, Instruction { op, result, .. }) in program.instructions.iter().enumerate() {
            if matches!(op, Op::SliceSet { .. }) {
                states.insert(number, weights.random(number as u64, &[LARGEST], result.0)?);
            }
        }
        Ok(Self {
            program,
            weights,
            states,
            errors: None,
        })
    }

    /// The input of each call.
    pub fn inputs(&self) -> Result<Vec<Tensor>> {
        let Program {
            seed,
            dtype,
            shapes,
            ..
        } = self.program;
        let input = |call: usize| {
            let shape = &shapes[call / CALLS_PER_LENGTH % shapes.len()];
            self.weights.random(seed << 8 | call as u64, shape, *dtype)
        };
        (0..self.program.calls()).map(input).collect()
    }

    /// The tensors that it writes in place.
    pub fn states(&self) -> Vec<Tensor> {
        self.states.values().cloned().collect()
    }

    /// Makes one call, and returns the outputs.
    pub fn step(&self, input: &Tensor) -> Result<Vec<Tensor>> {
        let mut values = vec![input.clone()];
        for number in 0..self.program.instructions.len() {
            values.push(self.execute(number, &values)?);
        }
        let output = |&value: &usize| match self.program.instructions[value - 1].op.may_be_view() {
            true => values[value].force_contiguous(),
            false => Ok(values[value].clone()),
        };
        self.program.outputs.iter().map(output).collect()
    }

    pub(super) fn execute(&self, number: usize, values: &[Tensor]) -> Result<Tensor> {
        let Instruction {
            op,
            x,
            offset,
            result,
        } = &self.program.instructions[number];
        let execution = Execution {
            machine: self,
            values,
            state: self.states.get(&number),
            dtype: self.program.dtype_of(*x),
            offset: *offset,
        };
        if !self.weights.is_wide {
            return execution.apply(*op, &values[*x]);
        }
        let y = execution.apply(*op, &values[*x].contiguous()?)?;
        match result.0 {
            U8 => &y - ((&y / 256.0)?.floor()? * 256.0)?,
            dtype if op.rounds(execution.dtype) => self.round(&y, dtype),
            _ => Ok(y),
        }
    }

    /// Marks a value that is rounded to `dtype`.
    fn round(&self, x: &Tensor, dtype: DType) -> Result<Tensor> {
        let (Some(rng), true) = (&self.errors, dtype.is_float()) else {
            return Ok(x.clone());
        };
        let mut rng = rng.lock().unwrap();
        // Equal elements round alike, so a part of the error is common to all.
        let common = if rng.bool() { 1.0 } else { -1.0 };
        let least = if dtype == F16 { 0.5_f64.powi(14) } else { 0.0 };
        let perturb = |number: f64| {
            let size = number.signum() * number.abs().max(least);
            number + allowance(dtype) * size * (common + 3.5 * (rng.f64() - 0.5))
        };
        let numbers = x.flatten_all()?.to_vec1()?.into_iter().map(perturb);
        Tensor::from_iter(numbers, &Device::Cpu)?.reshape(x.shape())
    }
}

impl Op {
    fn may_be_view(self) -> bool {
        use Op::*;
        matches!(
            self,
            Transpose(..)
                | Narrow { .. }
                | Last { .. }
                | Broadcast { .. }
                | Merge { .. }
                | Split { .. }
                | Pad { .. }
                | SliceSet { .. }
        )
    }

    /// Whether it can be inexact on exact operands of type `dtype`.
    pub(super) fn rounds(self, dtype: DType) -> bool {
        use Unary::{Abs, Ceil, Floor, Neg, Relu, Sign};
        match self {
            Self::Cast(F32) => dtype == F64,
            Self::Cast(to) => to.is_float() && to != F64 && dtype != U8,
            Self::Unary(Neg | Abs | Relu | Floor | Ceil | Sign)
            | Self::Binary(Binary::Min | Binary::Max, _)
            | Self::Reduce {
                reduction: Reduction::Min | Reduction::Max,
                ..
            }
            | Self::Pool { is_max: true, .. }
            | Self::Compare(..)
            | Self::Where(..)
            | Self::Cat { .. }
            | Self::IndexSelect { .. } => false,
            _ => dtype.is_float() && !self.may_be_view(),
        }
    }
}

/// One instruction in one call. It fails on operands that do not suit it.
#[derive(Clone, Copy)]
struct Execution<'a> {
    machine: &'a Machine<'a>,
    values: &'a [Tensor],
    state: Option<&'a Tensor>,
    /// That of its first operand.
    dtype: DType,
    offset: usize,
}

impl Execution<'_> {
    fn weights(&self, offset: usize, shape: &[usize]) -> Result<Tensor> {
        self.machine
            .weights
            .slice(self.offset + offset, shape, self.dtype)
    }

    fn upload(&self, numbers: Vec<f64>, shape: &[usize]) -> Result<Tensor> {
        self.machine.weights.upload(numbers, shape, self.dtype)
    }

    /// Also used on the terms of a sum, whose error goes with their size even where they cancel.
    fn round(&self, x: &Tensor) -> Result<Tensor> {
        self.machine.round(x, self.dtype)
    }

    fn of_type(self, dtype: DType) -> Self {
        Self {
            dtype,
            offset: self.offset + NEXT,
            ..self
        }
    }

    fn cast(&self, x: &Tensor, to: DType) -> Result<Tensor> {
        match (self.machine.weights.is_wide, to) {
            (true, U8 | U32) => x.relu()?.floor(),
            _ => x.to_dtype(self.machine.weights.stored(to)),
        }
    }

    fn operand(&self, operand: Operand, shape: &[usize]) -> Result<Tensor> {
        let y = match operand {
            Operand::Value(value) => self.values[value].clone(),
            Operand::Weights {
                repeated,
                is_transposed,
            } => {
                let len = |(axis, &len)| if repeated >> axis & 1_u8 == 1 { 1 } else { len };
                self.matrices(
                    0,
                    &Vec::from_iter(shape.iter().enumerate().map(len)),
                    is_transposed,
                )?
            }
            Operand::Scalar(number) => self.upload(vec![number], &[])?,
            Operand::Ones => {
                let weights = self.machine.weights;
                Tensor::ones(shape, weights.stored(self.dtype), &weights.device)?
            }
        };
        y.broadcast_as(shape)
    }

    fn matrices(&self, offset: usize, shape: &[usize], is_transposed: bool) -> Result<Tensor> {
        match shape {
            [batch @ .., rows, columns] if is_transposed => self
                .weights(offset, &[batch, &[*columns, *rows]].concat())?
                .t(),
            _ => self.weights(offset, shape),
        }
    }

    fn apply(&self, op: Op, x: &Tensor) -> Result<Tensor> {
        let (shape, is_wide) = (x.dims(), self.machine.weights.is_wide);
        let with_len = |axis: usize, len| [&shape[..axis], &[len], &shape[axis + 1..]].concat();
        match op {
            Op::Unary(unary) => self.unary(unary, x),
            Op::Affine(scale, shift) => self.round(x)?.affine(scale, shift),
            Op::Binary(binary, y) => {
                let y = self.operand(y, shape)?;
                match binary {
                    Binary::Add => x + y,
                    Binary::Sub => x - y,
                    Binary::Mul => x * y,
                    Binary::Div => x / (y.abs()? + 1.0)?,
                    Binary::Min => x.minimum(&y),
                    Binary::Max => x.maximum(&y),
                }
            }
            Op::Compare(compare, y) => {
                let y = &self.operand(y, shape)?;
                let holds = match compare {
                    Compare::Eq => x.eq(y),
                    Compare::Ne => x.ne(y),
                    Compare::Lt => x.lt(y),
                    Compare::Le => x.le(y),
                    Compare::Gt => x.gt(y),
                    Compare::Ge => x.ge(y),
                };
                holds?.to_dtype(self.machine.weights.stored(U8))
            }
            Op::Where(y, condition, dtype) => {
                let condition = self.of_type(dtype).operand(condition, shape)?;
                self.select(&condition, x, &self.operand(y, shape)?)
            }
            Op::Cast(to) => self.cast(x, to),
            Op::Transpose(a, b) => x.transpose(a, b),
            Op::Narrow {
                axis,
                margins: [before, after],
            } => x.narrow(axis, before, shape[axis].saturating_sub(before + after)),
            Op::Last { axis } => x.narrow(axis, shape[axis] - 1, 1),
            Op::Broadcast { axis, len } => x
                .unsqueeze(axis)?
                .broadcast_as([&shape[..axis], &[len], &shape[axis..]].concat()),
            Op::Merge { axis } => x.flatten(axis, axis + 1),
            Op::Split { axis, parts } => x.reshape(
                [
                    &shape[..axis],
                    &[parts, shape[axis] / parts],
                    &shape[axis + 1..],
                ]
                .concat(),
            ),
            Op::Cat {
                axis,
                other,
                is_first,
                repeats,
            } => {
                let y = match other {
                    Operand::Value(value) => self.values[value].clone(),
                    _ => self.operand(other, &with_len(axis, 1 + self.offset % 5))?,
                };
                let parts = if is_first { [x, &y, x] } else { [&y, x, x] };
                Tensor::cat(&parts[..2 + usize::from(repeats)], axis)
            }
            Op::Pad {
                axis,
                margins: [before, after],
                with_zeros,
            } => match with_zeros {
                true => x.pad_with_zeros(axis, before, after),
                false => x.pad_with_same(axis, before, after),
            },
            Op::IndexSelect {
                axis,
                picks,
                dtype,
                is_uploaded,
            } => {
                let (indices, len) = (self.of_type(dtype), shape[axis].min(255));
                let indices = match is_uploaded {
                    true => indices.upload(
                        (0..picks)
                            .map(|pick| ((7 * pick + self.offset) % len) as f64)
                            .collect(),
                        &[picks],
                    )?,
                    false => indices.weights(0, &[picks])?.clamp(0.0, (len - 1) as f64)?,
                };
                x.contiguous()?.index_select(
                    &if is_wide {
                        indices.to_dtype(U32)?
                    } else {
                        indices
                    },
                    axis,
                )
            }
            Op::Reduce {
                reduction,
                axes,
                keeps_axes,
            } => {
                let axes = Vec::from_iter((0..shape.len()).filter(|axis| axes >> axis & 1 == 1));
                let y = match reduction {
                    Reduction::Sum => self.round(x)?.sum_keepdim(&*axes),
                    Reduction::Mean => self.round(x)?.mean_keepdim(&*axes),
                    Reduction::Min => axes
                        .iter()
                        .try_fold(x.clone(), |y, &axis| y.min_keepdim(axis)),
                    Reduction::Max => axes
                        .iter()
                        .try_fold(x.clone(), |y, &axis| y.max_keepdim(axis)),
                };
                axes.iter()
                    .rev()
                    .filter(|_| !keeps_axes)
                    .try_fold(y?, |y, &axis| y.squeeze(axis))
            }
            Op::Softmax => ops::softmax_last_dim(&self.round(x)?.contiguous()?),
            Op::RmsNorm => self.norm(x, false),
            Op::LayerNorm => self.norm(x, true),
            Op::Rope { rope, is_batched } => self.rope(rope, is_batched, x),
            Op::Conv {
                channels,
                window,
                padding,
                stride,
                dilation,
            } => {
                let window = &window[..shape.len() - 2];
                if (window.iter().zip(&shape[2..]))
                    .any(|(taps, len)| (taps - 1) * dilation >= len + 2 * padding)
                {
                    bail!("the window is larger than the image");
                }
                let (x, filter) = (
                    self.round(x)?,
                    self.weights(SMALL, &[&[channels, shape[1]], window].concat())?,
                );
                match window.len() {
                    1 => x.conv1d(&filter, padding, stride, dilation, 1),
                    _ => x.conv2d(&filter, padding, stride, dilation, 1),
                }
            }
            Op::Pool {
                is_max,
                window: [height, width],
                stride: [down, across],
            } => match is_max {
                true => x.max_pool2d_with_stride((height, width), (down, across)),
                false => self
                    .round(x)?
                    .avg_pool2d_with_stride((height, width), (down, across)),
            },
            Op::Matmul {
                factor,
                columns,
                is_transposed,
            } => self.matmul(x, factor, columns, is_transposed),
            Op::Attention(attention) => self.attention(attention, x),
            Op::SliceSet {
                axis,
                margins: [before, after],
                reads_first,
            } => {
                let whole = with_len(axis, before + shape[axis] + after);
                let state = self.state.expect("it was made with the machine");
                let state = state.narrow(0, 0, whole.iter().product())?.reshape(whole)?;
                let y = match reads_first {
                    true => state.maximum(0.0)?,
                    false => state.narrow(axis, 0, before + shape[axis])?,
                };
                state.slice_set(&x.contiguous()?, axis, before)?;
                Ok(y)
            }
        }
    }

    fn select(&self, condition: &Tensor, x: &Tensor, y: &Tensor) -> Result<Tensor> {
        match self.machine.weights.is_wide {
            true => condition.ne(0.0)?.where_cond(x, y),
            false => condition.where_cond(x, y),
        }
    }

    fn unary(&self, unary: Unary, x: &Tensor) -> Result<Tensor> {
        let above_one = || self.round(&(x.abs()? + 1.0)?);
        match unary {
            Unary::Neg => x.neg(),
            Unary::Abs => x.abs(),
            Unary::Relu => x.relu(),
            Unary::Floor => x.floor(),
            Unary::Ceil => x.ceil(),
            Unary::Sign => x.sign(),
            Unary::Sqr => x.sqr(),
            Unary::Sqrt => above_one()?.sqrt(),
            Unary::Recip => above_one()?.recip(),
            Unary::Exp => x.abs()?.neg()?.exp(),
            Unary::Log => above_one()?.log(),
            Unary::Power => above_one()?.powf(0.75),
            Unary::Sin => x.sin(),
            Unary::Cos => x.cos(),
            Unary::Tanh => x.tanh(),
            Unary::Erf => x.erf(),
            Unary::Gelu => self.cancelling(x, x.gelu()?),
            Unary::GeluErf => self.cancelling(x, x.gelu_erf()?),
            Unary::Silu => x.silu(),
            Unary::Sigmoid => ops::sigmoid(x),
            Unary::Elu => x.elu(0.5),
        }
    }

    /// Marks `y` as the difference of terms that are as large as `term`.
    fn cancelling(&self, term: &Tensor, y: Tensor) -> Result<Tensor> {
        match self.machine.errors {
            Some(_) => y + (self.round(term)? - term)?,
            None => Ok(y),
        }
    }

    fn norm(&self, x: &Tensor, is_centred: bool) -> Result<Tensor> {
        let (x, len) = (self.round(x)?.contiguous()?, x.dim(D::Minus1)?);
        let (scale, shift) = (self.weights(0, &[len])?, self.weights(NEXT, &[len])?);
        // candle's own norms have no f64 on the CPU.
        match (x.dtype() == F64 && x.device().is_cpu(), is_centred) {
            (true, true) => ops::layer_norm_slow(&x, &scale, &shift, EPSILON),
            (true, false) => ops::rms_norm_slow(&x, &scale, EPSILON),
            (false, true) => ops::layer_norm(&x, &scale, &shift, EPSILON),
            (false, false) => ops::rms_norm(&x, &scale, EPSILON),
        }
    }

    fn rope(&self, rope: Rope, is_batched: bool, x: &Tensor) -> Result<Tensor> {
        let (batch, second, third, width) = x.dims4()?;
        let (turn, tokens): (fn(_, _, _) -> _, _) = match rope {
            Rope::Halves => (rotary_emb::rope, third),
            Rope::Interleaved => (rotary_emb::rope_i, third),
            Rope::ByToken => (rotary_emb::rope_thd, second),
        };
        let table = &[batch, tokens, width / 2][usize::from(!is_batched)..];
        let (cos, sin) = (self.weights(0, table)?, self.weights(NEXT, table)?);
        let x = self.round(x)?.contiguous()?;
        turn(&x, &cos, &sin)
    }

    fn matmul(
        &self,
        x: &Tensor,
        factor: Factor,
        columns: usize,
        is_transposed: bool,
    ) -> Result<Tensor> {
        let x = self.round(x)?;
        // cuBLAS takes matrices that lie by rows or by columns.
        let x = if x.t()?.is_contiguous() {
            x
        } else {
            x.contiguous()?
        };
        let (batch, length) = (&x.dims()[..x.rank() - 2], x.dim(D::Minus1)?);
        let shared = |offset| {
            let matrix = self.matrices(SMALL + offset, &[length, columns], is_transposed)?;
            let shape = [&x.dims()[..x.rank() - 1], &[columns]].concat();
            x.flatten_to(D::Minus2)?.matmul(&matrix)?.reshape(shape)
        };
        match factor {
            Factor::Shared => shared(0),
            Factor::SharedWithBias => self
                .round(&shared(0)?)?
                .broadcast_add(&self.weights(0, &[columns])?),
            Factor::Gated => self.round(&shared(0)?)?.silu()? * self.round(&shared(NEXT)?)?,
            Factor::Batched => x.matmul(&self.matrices(
                SMALL,
                &[batch, &[length, columns]].concat(),
                is_transposed,
            )?),
            Factor::Itself if is_transposed => x.t()?.matmul(&x),
            Factor::Itself => x.matmul(&x.t()?),
        }
    }

    fn attention(&self, attention: Attention, x: &Tensor) -> Result<Tensor> {
        let Attention {
            repeats, cached, ..
        } = attention;
        let (batch, heads, tokens, width) = x.dims4()?;
        let (queries, keys) = (
            if attention.has_one_query { 1 } else { tokens },
            cached + tokens,
        );
        if !heads.is_multiple_of(repeats) || batch * heads * queries * keys > 4 * LARGEST {
            bail!("the heads cannot share keys, or have too many scores");
        }
        let inner = if attention.is_in_f32 {
            self.of_type(F32)
        } else {
            *self
        };
        let shared = heads / repeats;
        let for_all_heads = |first: usize, offset| {
            let mut y = x.narrow(1, first, shared)?;
            if cached > 0 {
                y = Tensor::cat(
                    &[&self.weights(offset, &[batch, shared, cached, width])?, &y],
                    2,
                )?;
            }
            let repeated = match attention.repeats_by_cat {
                true => Tensor::cat(&vec![&y; repeats], 2)?,
                false => y
                    .unsqueeze(2)?
                    .expand((batch, shared, repeats, keys, width))?,
            };
            let y = repeated.reshape((batch, heads, keys, width))?;
            inner.round(&self.cast(&y, inner.dtype)?)?.contiguous()
        };
        let q = self.cast(&x.narrow(2, tokens - queries, queries)?, inner.dtype)?;
        let (k, v) = (for_all_heads(heads - shared, 0)?, for_all_heads(0, NEXT)?);
        let scores = inner.round(&(q.contiguous()?.matmul(&k.t()?)? * 0.125)?)?;

        let causal = |execution: &Self, hidden: f64| {
            let entry = |at: usize| {
                if at % keys + queries > keys + at / keys {
                    hidden
                } else {
                    0.0
                }
            };
            execution
                .upload((0..queries * keys).map(entry).collect(), &[queries, keys])?
                .broadcast_as(scores.shape())
        };
        let scores = match attention.mask {
            Mask::None => scores.clone(),
            Mask::Bias => {
                inner.round(&scores.broadcast_add(&inner.weights(0, &[batch, 1, 1, keys])?)?)?
            }
            Mask::Added => (&scores + causal(&inner, f64::NEG_INFINITY)?)?,
            Mask::Filled => {
                let lowest = inner.operand(Operand::Scalar(f64::NEG_INFINITY), scores.dims())?;
                self.select(&causal(&self.of_type(U8), 1.0)?, &lowest, &scores)?
            }
        };
        let shares = inner.round(&ops::softmax_last_dim(&scores)?)?;
        self.cast(&shares.matmul(&v)?, self.dtype)
    }
}
