//! The kernels that work on whole rows: reductions, softmax, norms and rotary embeddings.

use cuda_graph_compiler::element::Kind;
use cuda_graph_compiler::program::{Binary, Function, Math, Reduction, Value, dense_strides};
use cuda_graph_compiler::size::Size;

use super::{Lifted, Lifter, UNUSUAL};
use crate::optimize::reading::Pointer;

impl Lifter<'_, '_> {
    /// candle has moved the axes to reduce to the end.
    pub(super) fn reduce(&mut self, reduction: Reduction, kind: Kind) -> Lifted<Value> {
        let [_, len, rank] = self.numbers()?;
        let [shape, strides] = self.layout(rank, 0, 1)?;
        let split =
            |axis| [&shape[..axis], &shape[axis..]].map(|part| part.iter().product::<Size>());
        let splits = || (0..=shape.len()).map(split);
        let rows = (splits().find(|rows| rows[1] == *len))
            .or_else(|| splits().find(|rows| self.memory.are_equal(&rows[1], len)))
            .ok_or(UNUSUAL)?;

        let source = self.read(0, kind, shape, strides)?;
        let mut x = self.widen(source);
        // candle starts from an infinity, and passes over a NaN except in half precision.
        x = match (reduction, kind) {
            (Reduction::Max, Kind::F32 | Kind::F64) => {
                self.with_number(Binary::MaxNumber, x, f64::NEG_INFINITY)
            }
            (Reduction::Min, Kind::F32 | Kind::F64) => {
                self.with_number(Binary::MinNumber, x, f64::INFINITY)
            }
            _ => x,
        };
        let total = self.total(reduction, x, &rows);
        Ok(self.cast(total, kind))
    }

    pub(super) fn total(&mut self, reduction: Reduction, x: Value, rows: &[Size; 2]) -> Value {
        match rows[1] == 1 {
            true => x,
            false => self.memory.program.reduce_rows(reduction, x, rows),
        }
    }

    /// Repeats each row's number along the row.
    pub(super) fn broadcast_rows(&mut self, per_row: Value, rows: &[Size; 2]) -> Value {
        self.view(per_row, rows, &[1, 0].map(Size::from))
    }

    pub(super) fn softmax(&mut self, kind: Kind) -> Lifted<Value> {
        let [len, count] = self.numbers()?;
        let rows = &[count, len].map(Size::clone);
        let source = self.read_dense(0, kind, rows)?;
        let x = self.widen(source);
        let largest = self.total(Reduction::Max, x, rows);
        let largest = self.broadcast_rows(largest, rows);
        let lowered = self.binary(Binary::Sub, x, largest);
        let power = self.math(Math::Exp, lowered);
        let sum = self.total(Reduction::Sum, power, rows);
        let scale = self.reciprocal(sum);
        let scale = self.broadcast_rows(scale, rows);
        let result = self.binary(Binary::Mul, power, scale);
        Ok(self.cast(result, kind))
    }

    pub(super) fn norm(&mut self, kind: Kind, is_centred: bool) -> Lifted<Value> {
        let [len, _, epsilon, count] = self.numbers()?;
        let rows = &[count, len].map(Size::clone);
        let source = self.read_dense(0, kind, rows)?;
        let mut x = self.widen(source);
        if is_centred {
            let mean = self.total(Reduction::Mean, x, rows);
            let mean = self.broadcast_rows(mean, rows);
            x = self.binary(Binary::Sub, x, mean);
        }
        let square = self.binary(Binary::Mul, x, x);
        let variance = self.total(Reduction::Mean, square, rows);
        let epsilon = self.memory.program.bits(Kind::F32, epsilon);
        let epsilon = self.cast(epsilon, self.kind(x));
        let raised = self.binary(Binary::Add, variance, epsilon);
        let scale = self.math(Math::Rsqrt, raised);
        let scale = self.broadcast_rows(scale, rows);
        x = self.binary(Binary::Mul, x, scale);
        for (source, binary) in (1..self.pointers.len() - 1).zip([Binary::Mul, Binary::Add]) {
            if self.pointers[source] != Pointer::Null {
                let weight = self.read(source, kind, rows, &[0, 1].map(Size::from))?;
                let weight = self.widen(weight);
                x = self.binary(binary, x, weight);
            }
        }
        Ok(self.cast(x, kind))
    }

    /// The batch and its heads, and the distance between the members' tables. `member` is the size
    /// of one member, or zero if all share a table.
    fn batch(&self, heads: &Size, head: &Size, member: &Size) -> Lifted<[Size; 3]> {
        if self.require(member, 0).is_ok() {
            return Ok([1.into(), heads.clone(), 0.into()]);
        }
        let own_heads = self.memory.divide(member, head)?;
        Ok([
            self.memory.divide(heads, &own_heads)?,
            own_heads,
            self.memory.divide(head, 2)?,
        ])
    }

    pub(super) fn rope(&mut self, kind: Kind) -> Lifted<Value> {
        let [heads, head, width, member] = self.numbers()?;
        let [batch, heads, table] = self.batch(heads, head, member)?;
        let (tokens, half) = (
            self.memory.divide(head, width)?,
            self.memory.divide(width, 2)?,
        );
        let strides = [table, 0.into(), half.clone(), 0.into(), 1.into()];
        self.rotate(kind, &[batch, heads, tokens, 2.into(), half], 3, &strides)
    }

    pub(super) fn rope_interleaved(&mut self, kind: Kind) -> Lifted<Value> {
        let [heads, head, member] = self.numbers()?;
        let [batch, heads, table] = self.batch(heads, head, member)?;
        let shape = [batch, heads, self.memory.divide(head, 2)?, 2.into()];
        self.rotate(kind, &shape, 3, &[table, 0.into(), 1.into(), 0.into()])
    }

    pub(super) fn rope_by_token(&mut self, kind: Kind) -> Lifted<Value> {
        let [batch, tokens, heads, width, member] = self.numbers()?;
        let half = self.memory.divide(width, 2)?;
        let table = match self.require(member, 0) {
            Ok(()) => 0.into(),
            Err(_) => self
                .require(member, tokens * heads * width)
                .map(|()| tokens * &half)?,
        };
        let strides = [table, half.clone(), 0.into(), 0.into(), 1.into()];
        let shape = [batch.clone(), tokens.clone(), heads.clone(), 2.into(), half];
        self.rotate(kind, &shape, 3, &strides)
    }

    /// Turns the pairs that lie along `axis`, by angles whose tables have `table_strides`.
    fn rotate(
        &mut self,
        kind: Kind,
        shape: &[Size],
        axis: usize,
        table_strides: &[Size],
    ) -> Lifted<Value> {
        let x = self.read_dense(0, kind, shape)?;
        let cos = self.read(1, kind, shape, table_strides)?;
        let sin = self.read(2, kind, shape, table_strides)?;
        let mut strides = dense_strides(shape);
        let distance = strides[axis].clone();
        strides[axis] = &distance * -1;
        let partner = self.memory.program.strided(x, distance, shape, &strides);
        let [x, cos, sin, partner] = [x, cos, sin, partner].map(|value| self.widen(value));

        let signs = [-1.0, 1.0].map(|sign| (self.number(x, sign), 1.into()));
        let signs = self.memory.program.concatenate(&1.into(), &signs);
        let strides = Vec::from_iter((0..shape.len()).map(|other| i64::from(other == axis).into()));
        let signs = self.view(signs, shape, &strides);
        let sin = self.binary(Binary::Mul, sin, signs);
        let turned = self.binary(Binary::Mul, partner, sin);
        let result = self.map(Function::MulAdd, &[x, cos, turned]);
        Ok(self.cast(result, kind))
    }
}
