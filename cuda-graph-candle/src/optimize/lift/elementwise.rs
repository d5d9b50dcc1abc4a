//! The kernels that compute each element from one element of each source.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};

use cuda_graph_compiler::element::Kind;
use cuda_graph_compiler::program::{Binary, Compare, Function, Math, Value};
use cuda_graph_compiler::size::Size;

use super::{Lifted, Lifter, UNUSUAL};
use crate::trace::{self, Operation, Unary};

const GELU_CUBIC: f64 = 0.044_715;

/// candle's minimum and maximum pass over a NaN, except in half precision.
pub(super) fn extreme(kind: Kind, is_max: bool) -> Binary {
    match (matches!(kind, Kind::F32 | Kind::F64), is_max) {
        (true, true) => Binary::MaxNumber,
        (true, false) => Binary::MinNumber,
        (false, true) => Binary::Max,
        (false, false) => Binary::Min,
    }
}

impl Lifter<'_, '_> {
    pub(super) fn elementwise(&mut self, operation: Operation, kind: Kind) -> Lifted<Value> {
        if operation == Operation::Constant {
            return self.constant(kind);
        }
        let mut sources = Vec::new();
        for source in 0..self.pointers.len() - 1 {
            sources.push(match operation {
                Operation::Where { condition } if source == 0 => self.operand(source, condition)?,
                _ => self.operand(source, kind)?,
            });
        }
        let scalars = self.numbers[2..].iter();
        let scalars = Vec::from_iter(scalars.map(|bits| self.memory.program.bits(kind, bits)));
        let x = sources[0];
        Ok(match operation {
            Operation::Unary(unary) => self.unary(unary, x),
            Operation::Elu => self.elu(x, scalars[0]),
            Operation::Power => self.binary(Binary::Pow, x, scalars[0]),
            Operation::Affine if kind.is_float() => {
                self.map(Function::MulAdd, &[x, scalars[0], scalars[1]])
            }
            Operation::Affine => {
                let scaled = self.binary(Binary::Mul, x, scalars[0]);
                self.binary(Binary::Add, scaled, scalars[1])
            }
            Operation::Cast { to: Kind::U8 } if kind.is_float() => {
                let whole = self.cast(x, Kind::U32);
                self.cast(whole, Kind::U8)
            }
            Operation::Cast { to } => self.cast(x, to),
            Operation::Binary(binary) => {
                let binary = match binary {
                    trace::Binary::Add => Binary::Add,
                    trace::Binary::Sub => Binary::Sub,
                    trace::Binary::Mul => Binary::Mul,
                    trace::Binary::Div => Binary::Div,
                    trace::Binary::Min => extreme(kind, false),
                    trace::Binary::Max => extreme(kind, true),
                };
                self.binary(binary, x, sources[1])
            }
            Operation::Compare(compare) => {
                let holds = self.map(Function::Compare(compare), &sources);
                self.cast(holds, Kind::U8)
            }
            Operation::Where { .. } => {
                sources[0] = self.compare_with_zero(Compare::Ne, x);
                self.map(Function::Select, &sources)
            }
            _ => return Err(UNUSUAL),
        })
    }

    fn operand(&mut self, source: usize, kind: Kind) -> Lifted<Value> {
        let [count, rank] = self.numbers()?;
        if self.layout.is_empty() {
            return self.read_dense(source, kind, std::slice::from_ref(count));
        }
        let [shape, strides] = self.layout(rank, source, self.pointers.len() - 1)?;
        self.require(count, shape.iter().product::<Size>())?;
        self.read(source, kind, shape, strides)
    }

    fn constant(&mut self, kind: Kind) -> Lifted<Value> {
        let [count, _, bits] = self.numbers()?;
        if !self.layout.is_empty() {
            return Err("it writes through a strided view");
        }
        let shape = [count.clone()];
        self.memory.check_shape(&shape)?;
        let scalar = self.memory.program.bits(kind, bits);
        Ok(self.memory.program.shaped(scalar, &shape))
    }

    fn unary(&mut self, unary: Unary, narrow: Value) -> Value {
        let (kind, x) = (self.kind(narrow), self.widen(narrow));
        let result = match unary {
            Unary::Copy => return narrow,
            Unary::Math(math) => self.math(math, x),
            Unary::Neg => self.map(Function::Neg, &[x]),
            Unary::Abs => self.map(Function::Abs, &[x]),
            Unary::Recip => self.reciprocal(x),
            Unary::Square => self.binary(Binary::Mul, x, x),
            Unary::Relu => self.with_number(extreme(kind, true), x, 0.0),
            Unary::Sign => {
                let [above, below] = [Compare::Gt, Compare::Lt].map(|compare| {
                    let holds = self.compare_with_zero(compare, x);
                    self.cast(holds, self.kind(x))
                });
                self.binary(Binary::Sub, above, below)
            }
            Unary::Gelu => self.gelu(x),
            Unary::GeluErf => {
                let share = self.math(Math::NormCdf, x);
                self.binary(Binary::Mul, x, share)
            }
            Unary::Silu => {
                let divisor = self.one_over_sigmoid(x);
                self.binary(Binary::Div, x, divisor)
            }
            Unary::Sigmoid => {
                let divisor = self.one_over_sigmoid(x);
                self.reciprocal(divisor)
            }
        };
        self.cast(result, kind)
    }

    pub(super) fn reciprocal(&mut self, x: Value) -> Value {
        let one = self.number(x, 1.0);
        self.binary(Binary::Div, one, x)
    }

    fn one_over_sigmoid(&mut self, x: Value) -> Value {
        let negated = self.map(Function::Neg, &[x]);
        let power = self.math(Math::Exp, negated);
        self.with_number(Binary::Add, power, 1.0)
    }

    fn gelu(&mut self, x: Value) -> Value {
        let square = self.binary(Binary::Mul, x, x);
        let cube = self.binary(Binary::Mul, square, x);
        let cubic = self.number(x, GELU_CUBIC);
        let polynomial = self.map(Function::MulAdd, &[cubic, cube, x]);
        let scaled = self.with_number(Binary::Mul, polynomial, FRAC_2_SQRT_PI * FRAC_1_SQRT_2);
        let tanh = self.math(Math::Tanh, scaled);
        let twice_the_share = self.with_number(Binary::Add, tanh, 1.0);
        let half = self.with_number(Binary::Mul, x, 0.5);
        self.binary(Binary::Mul, half, twice_the_share)
    }

    fn elu(&mut self, narrow: Value, alpha: Value) -> Value {
        let [x, alpha] = [narrow, alpha].map(|value| self.widen(value));
        let power = self.math(Math::Exp, x);
        let lowered = self.with_number(Binary::Sub, power, 1.0);
        let tail = self.binary(Binary::Mul, alpha, lowered);
        let is_positive = self.compare_with_zero(Compare::Gt, x);
        let result = self.map(Function::Select, &[is_positive, x, tail]);
        self.cast(result, self.kind(narrow))
    }
}
