//! `argmax` and `argmin` of long rows, such as a language model's logits.
//!
//! candle gives a row to one block. Each thread keeps the best of every 1,024th element, and then the
//! upper half of the threads is merged into the lower, again and again. A value is replaced only by a
//! better one. That order breaks ties, and loses any value that is merged into a NaN, so it is
//! reproduced here.

use cuda_graph_compiler::element::Kind;
use cuda_graph_compiler::program::{Binary, Compare, Function, Op, Reduction, Value};
use cuda_graph_compiler::size::Size;

use super::{Lifted, Lifter, UNUSUAL};

const THREAD_BITS: u32 = 10;
const THREADS: i64 = 1 << THREAD_BITS;
/// A position and its thread share one `u32`.
const LONGEST_ROW: i64 = 1 << (u32::BITS - THREAD_BITS);

impl Lifter<'_, '_> {
    pub(super) fn position(&mut self, reduction: Reduction, kind: Kind) -> Lifted<Value> {
        let [_, len, rank, threads] = self.numbers()?;
        let [shape, strides] = self.layout(rank, 0, 1)?;
        let (last, outer) = shape.split_last().ok_or(UNUSUAL)?;
        if !(len.known()).is_some_and(|len| (THREADS..LONGEST_ROW).contains(&len)) {
            return Err("its rows are short, very long, or change in length");
        }
        self.require(threads, THREADS)?;
        self.require(last, len)?;
        let rows = &[outer.iter().product::<Size>(), len.clone()];
        self.memory
            .check_shape(&[rows[0].clone(), &rows[1] + THREADS])?;

        let source = self.read(0, kind, shape, strides)?;
        let mut x = self.widen(source);
        x = self.memory.program.shaped(x, rows);
        if kind.is_float() {
            let is_nan = self.map(Function::Compare(Compare::Ne), &[x, x]);
            let is_hidden = self.hidden_by(is_nan, rows);
            let sign = if reduction == Reduction::Max {
                -1.0
            } else {
                1.0
            };
            let worst = self.number(x, sign * f64::INFINITY);
            x = self.map(Function::Select, &[is_hidden, worst, x]);
        }
        let best = self.total(reduction, x, rows);
        let best = self.broadcast_rows(best, rows);
        let is_best = self.map(Function::Compare(Compare::Eq), &[x, best]);
        let rank = self.ranks(rows);
        let last = self.number(rank, f64::INFINITY);
        let candidates = self.map(Function::Select, &[is_best, rank, last]);
        let first = self.total(Reduction::Min, candidates, rows);
        Ok(self.with_number(Binary::BitAnd, first, (LONGEST_ROW - 1) as f64))
    }

    /// Gives each element its thread's entry of `table`, whose rows are `pitch` apart.
    fn by_thread(&mut self, table: Value, pitch: i64, rows: &[Size; 2]) -> Value {
        let rounds = (self.memory.assume_constant(&rows[1]) + THREADS - 1) / THREADS;
        let shape = [rows[0].clone(), rounds.into(), THREADS.into()];
        let repeated = self.view(table, &shape, &[pitch, 0, 1].map(Size::from));
        self.view(repeated, rows, &[rounds * THREADS, 1].map(Size::from))
    }

    /// The NaNs, and all that is merged into a thread which began with one.
    fn hidden_by(&mut self, is_nan: Value, rows: &[Size; 2]) -> Value {
        let mut on_the_way = |bits: u32| {
            let shape = [
                rows[0].clone(),
                (THREADS >> bits).into(),
                (1 << bits).into(),
            ];
            self.view(is_nan, &shape, &[rows[1].clone(), 0.into(), 1.into()])
        };
        let (first, others) = (
            on_the_way(0),
            Vec::from_iter((1..=THREAD_BITS).map(on_the_way)),
        );
        let threads =
            (others.into_iter()).fold(first, |any, other| self.binary(Binary::BitOr, any, other));
        let is_merged = self.by_thread(threads, THREADS, rows);
        self.binary(Binary::BitOr, is_nan, is_merged)
    }

    /// Lowest for the element that wins a tie: its thread's number backwards, and then its position.
    fn ranks(&mut self, rows: &[Size; 2]) -> Value {
        let positions = self.memory.program.push(Op::Iota, Kind::U32, &rows[1..]);
        let strides = Vec::from_iter((0..THREAD_BITS).map(|bit| Size::from(1 << bit)));
        let reversed = self.view(positions, &vec![2.into(); strides.len()], &strides);
        let reversed = self.by_thread(reversed, 0, rows);
        let high = self.with_number(Binary::Mul, reversed, LONGEST_ROW as f64);
        let low = self.view(positions, rows, &[0, 1].map(Size::from));
        self.binary(Binary::Add, high, low)
    }
}
