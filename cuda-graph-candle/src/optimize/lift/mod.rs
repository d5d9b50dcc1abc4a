//! Says what each of candle's kernels computes, in the compiler's operations.
//!
//! A result in half precision is rounded where candle's kernel ends, as in eager. Inside one kernel
//! the work is in `f32`.

mod elementwise;
mod position;
mod rows;
mod windows;

use cuda_graph_compiler::element::Kind;
use cuda_graph_compiler::program::{Binary, Compare, Function, Math, Op, Value, dense_strides};
use cuda_graph_compiler::size::Size;

use super::memory::{Lifted, Memory, UNUSUAL};
use super::reading::{Item, Pointer, Work};
use crate::trace::{Meaning, Operation};

const UNKNOWN: &str = "it is not a computation that the optimiser knows";
const UNTYPED: &str = "no fused operation uses its result";

struct Lifter<'a, 'b> {
    memory: &'b mut Memory<'a>,
    /// Its sources, and then its target.
    pointers: &'a [Pointer],
    numbers: &'a [Size],
    layout: &'a [Size],
}

pub(super) fn lift(memory: &mut Memory<'_>, item: &Item) -> Lifted<()> {
    let facts = memory.facts;
    let mut lifter = Lifter {
        pointers: &facts.reading.structure.pointers[item.pointers.clone()],
        numbers: &facts.sizes[item.numbers.clone()],
        layout: &facts.sizes[item.layout.clone()],
        memory,
    };
    let value = match item.work {
        Work::Other => return Err(UNKNOWN),
        Work::Kernel(Meaning {
            operation: Operation::CopyRows,
            kind,
        }) => return lifter.copy_rows(kind),
        Work::Kernel(meaning) => lifter.kernel(meaning)?,
        Work::Product(kind) => lifter.product(kind)?,
        Work::Copy | Work::Zero => lifter.transfer(item.work)?,
    };
    lifter.memory.write(lifter.target(), value)
}

/// What an element of `kind` is computed in.
fn wide(kind: Kind) -> Kind {
    if kind.is_half() { Kind::F32 } else { kind }
}

impl<'a> Lifter<'a, '_> {
    fn kernel(&mut self, Meaning { operation, kind }: Meaning) -> Lifted<Value> {
        match operation {
            Operation::Select { indices } => self.select_rows(indices, kind),
            Operation::Reduce(reduction) => self.reduce(reduction, kind),
            Operation::Position(reduction) => self.position(reduction, kind),
            Operation::Softmax => self.softmax(kind),
            Operation::RmsNorm => self.norm(kind, false),
            Operation::LayerNorm => self.norm(kind, true),
            Operation::Rope => self.rope(kind),
            Operation::RopeInterleaved => self.rope_interleaved(kind),
            Operation::RopeByToken => self.rope_by_token(kind),
            Operation::Patches1d => self.patches::<1>(kind),
            Operation::Patches2d => self.patches::<2>(kind),
            Operation::MaxPool => self.pool(kind, true),
            Operation::MeanPool => self.pool(kind, false),
            _ => self.elementwise(operation, kind),
        }
    }

    fn target(&self) -> Pointer {
        self.pointers[self.pointers.len() - 1]
    }

    fn numbers<const N: usize>(&self) -> Lifted<&'a [Size; N]> {
        self.numbers.first_chunk().ok_or(UNUSUAL)
    }

    fn require(&self, a: &Size, b: impl Into<Size>) -> Lifted<()> {
        self.memory
            .are_equal(a, &b.into())
            .then_some(())
            .ok_or(UNUSUAL)
    }

    /// The shape in its layout, and the strides of `source`, which is one of so many `sources`.
    fn layout(&self, rank: &Size, source: usize, sources: usize) -> Lifted<[&'a [Size]; 2]> {
        let axes = self.layout.len() / (1 + sources);
        self.require(rank, axes as i64)?;
        Ok([0, 1 + source].map(|part| &self.layout[part * axes..][..axes]))
    }

    fn read(
        &mut self,
        source: usize,
        kind: Kind,
        shape: &[Size],
        strides: &[Size],
    ) -> Lifted<Value> {
        self.memory
            .read(self.pointers[source], kind, shape, strides)
    }

    fn read_dense(&mut self, source: usize, kind: Kind, shape: &[Size]) -> Lifted<Value> {
        self.read(source, kind, shape, &dense_strides(shape))
    }

    fn kind(&self, value: Value) -> Kind {
        self.memory.program[value].kind
    }

    fn cast(&mut self, value: Value, kind: Kind) -> Value {
        self.memory.program.cast(value, kind)
    }

    fn widen(&mut self, value: Value) -> Value {
        self.cast(value, wide(self.kind(value)))
    }

    fn view(&mut self, source: Value, shape: &[Size], strides: &[Size]) -> Value {
        self.memory
            .program
            .strided(source, 0.into(), shape, strides)
    }

    /// A constant of the type of `like`.
    fn number(&mut self, like: Value, number: f64) -> Value {
        self.memory.program.literal(self.kind(like), number)
    }

    fn map(&mut self, function: Function, operands: &[Value]) -> Value {
        let kind = match function {
            Function::Compare(_) => Kind::Bool,
            _ => self.kind(operands[operands.len() - 1]),
        };
        self.memory.program.map(function, kind, operands)
    }

    fn math(&mut self, math: Math, x: Value) -> Value {
        self.map(Function::Math(math), &[x])
    }

    fn binary(&mut self, binary: Binary, x: Value, y: Value) -> Value {
        self.map(Function::Binary(binary), &[x, y])
    }

    fn with_number(&mut self, binary: Binary, x: Value, number: f64) -> Value {
        let number = self.number(x, number);
        self.binary(binary, x, number)
    }

    fn compare_with_zero(&mut self, compare: Compare, x: Value) -> Value {
        let zero = self.number(x, 0.0);
        self.map(Function::Compare(compare), &[x, zero])
    }

    fn product(&mut self, kind: Kind) -> Lifted<Value> {
        let [batch, rows, length, columns, strides @ ..] = self.numbers::<10>()?;
        self.memory
            .check_shape(&[batch, rows, columns].map(Size::clone))?;
        let left = self.read(
            0,
            kind,
            &[batch, rows, length].map(Size::clone),
            &strides[..3],
        )?;
        let right = self.read(
            1,
            kind,
            &[batch, length, columns].map(Size::clone),
            &strides[3..],
        )?;
        Ok(self.memory.program.dot(left, right))
    }

    fn transfer(&mut self, work: Work) -> Lifted<Value> {
        let kind_at = |pointer: &Pointer| self.memory.facts.kinds[pointer.base()?];
        let kind = self.pointers.iter().find_map(kind_at).ok_or(UNTYPED)?;
        let shape = [self.memory.divide(&self.numbers[0], kind.bytes() as i64)?];
        if work == Work::Copy {
            return self.read_dense(0, kind, &shape);
        }
        self.memory.check_shape(&shape)?;
        let zero = self.memory.program.literal(kind, 0.0);
        Ok(self.memory.program.shaped(zero, &shape))
    }

    fn copy_rows(&mut self, kind: Kind) -> Lifted<()> {
        let [rows, width, source_pitch, pitch] = self.numbers()?;
        let shape = [rows, width].map(Size::clone);
        let value = self.read(0, kind, &shape, &[source_pitch.clone(), 1.into()])?;
        self.memory
            .write_rows(self.target(), value, rows, width, pitch)
    }

    /// `index_select`, in which the largest index stands for zeros.
    fn select_rows(&mut self, index_kind: Kind, kind: Kind) -> Lifted<Value> {
        let [count, rank, outer, len, picks, inner] = self.numbers()?;
        let [shape, strides] = self.layout(rank, 0, 1)?;
        for ((len, stride), dense) in shape.iter().zip(strides).zip(dense_strides(shape)) {
            self.require(stride, dense)
                .or_else(|_| self.require(len, 1))?;
        }
        let shape = [outer, picks, inner].map(Size::clone);
        self.memory.check_shape(&shape)?;
        self.require(count, shape.iter().product::<Size>())?;
        let indices = self.read_dense(0, index_kind, &shape[1..2])?;
        let source = self.read_dense(1, kind, &[outer, len, inner].map(Size::clone))?;

        let largest = self.number(indices, f64::INFINITY);
        let is_skipped = self.map(Function::Compare(Compare::Eq), &[indices, largest]);
        let first = self.number(indices, 0.0);
        let gather = Op::Gather {
            source,
            indices: self.map(Function::Select, &[is_skipped, first, indices]),
            axis: 1,
        };
        let picked = self.memory.program.push(gather, kind, &shape);
        let is_skipped = self.view(is_skipped, &shape, &[0, 1, 0].map(Size::from));
        let zero = self.number(picked, 0.0);
        Ok(self.map(Function::Select, &[is_skipped, zero, picked]))
    }
}
