//! Finds two products with only work on the first one's rows between them, as in attention.
//!
//! One kernel does all three, and keeps whole rows in shared memory. So the work between can be any
//! that a kernel for rows can do, and treats a NaN or a fully masked row as it is written.

use std::collections::{BTreeSet, HashSet};

use super::graph::Graph;
use super::index::Index;
use super::{Gpu, div_ceil};
use crate::element::Kind;
use crate::program::{Op, Value};
use crate::size::Size;

/// How many nodes before the second product are searched for the first.
const REACH: usize = 1024;
const MAX_INNER: usize = 128;
const MAX_REDUCTIONS: usize = 4;
const MAX_HEAD: i64 = 256;
/// The most numbers in a tile of keys or values, or in a block's results. They pass through registers.
const TILE: i64 = 8192;
/// With rows so long that a block takes fewer queries than this, cuBLAS is faster.
const MIN_QUERIES: i64 = 8;

#[derive(Debug)]
pub(super) struct Attention {
    pub(super) scores: Value,
    pub(super) dot: Value,
    /// The element of the scores that a thread works on.
    pub(super) score: Index,
    /// How many queries a block takes, and how many keys at a time.
    pub(super) queries: i64,
    pub(super) keys: i64,
    /// The lengths of a query and of a value.
    pub(super) head: i64,
    pub(super) width: i64,
    /// Bounds on the batch, on its queries and on its keys.
    pub(super) bounds: [i64; 3],
}

fn power_of_two(least: i64) -> i64 {
    least.cast_unsigned().next_power_of_two().cast_signed()
}

impl Attention {
    /// Also returns the values that stay inside the kernel.
    pub(super) fn find(
        graph: &Graph<'_>,
        dot: Value,
        gpu: &Gpu,
    ) -> Option<(Self, BTreeSet<Value>)> {
        let program = graph.program;
        let is_dot =
            |value: &Value| matches!(program[*value].op, Op::Dot(_)) && graph.is_live(*value);
        if !is_dot(&dot) {
            return None;
        }
        let shape = &program[graph.operands(dot)[0]].shape;
        let before = (dot.0.saturating_sub(REACH)..dot.0).rev().map(Value);
        let candidates = before
            .filter(is_dot)
            .filter(|&value| program[value].shape == *shape);
        let (scores, inner) = candidates
            .take(2)
            .find_map(|scores| Some((scores, between(graph, scores, dot)?)))?;
        let is_float =
            |value: Value| program[value].kind.is_half() || program[value].kind == Kind::F32;
        if !is_float(scores) || !is_float(dot) {
            return None;
        }

        let [batch, rows, length, width] = graph.product(dot);
        let is_suitable = |len: &i64| len % 4 == 0 && *len <= MAX_HEAD;
        let head = graph.product(scores)[2].known().filter(is_suitable)?;
        let width = width.known().filter(is_suitable)?;
        let bound = |size, least| graph.assumptions.bound(size, least);
        // A high bound on the keys, so that a growing cache needs no new kernel for a long time.
        let least_keys = if *rows == 1 { 4096 } else { 128 };
        let bounds = [bound(batch, 1), bound(rows, 16), bound(length, least_keys)];
        let mut attention = Self {
            scores,
            dot,
            score: Index::variable("score", graph.count(scores)),
            queries: power_of_two(bounds[1]).min(64),
            keys: 0,
            head,
            width,
            bounds,
        };
        let widest = power_of_two(head.max(width));
        attention.keys = (TILE / widest).min(power_of_two(bounds[2])).clamp(32, 256);
        let fewest = attention.queries.min(MIN_QUERIES);
        while attention.shared_bytes() > gpu.shared_bytes || attention.queries * widest > TILE {
            if attention.queries == fewest {
                return None;
            }
            attention.queries /= 2;
        }
        while attention.queries > 1 && attention.blocks() * 2 <= gpu.multiprocessors {
            attention.queries /= 2;
        }
        Some((attention, inner))
    }

    /// How many blocks share the queries of one member of the batch.
    pub(super) fn tiles(&self) -> i64 {
        div_ceil(self.bounds[1], self.queries)
    }

    pub(super) fn blocks(&self) -> i64 {
        self.bounds[0] * self.tiles()
    }

    pub(super) fn padded_width(&self) -> i64 {
        power_of_two(self.width.max(8))
    }

    /// The distance between rows of scores. This and other paddings spread rows over the banks.
    pub(super) fn pitch(&self) -> i64 {
        div_ceil(self.bounds[2], 32) * 32 + 4
    }

    pub(super) fn shared_bytes(&self) -> i64 {
        let tile = (self.keys * (self.head + 4)).max(self.padded_width() * (self.keys + 4));
        4 * (self.queries * (self.head + 4 + self.pitch()) + tile)
    }
}

/// All that follows from `scores` before `dot`, if that works row by row and nothing else needs it.
fn between(graph: &Graph<'_>, scores: Value, dot: Value) -> Option<BTreeSet<Value>> {
    let mut inner = BTreeSet::from([scores]);
    for value in (scores.0 + 1..dot.0)
        .map(Value)
        .filter(|&value| graph.is_live(value))
    {
        if graph
            .operands(value)
            .iter()
            .any(|operand| inner.contains(operand))
        {
            inner.insert(value);
        }
    }
    let is_reduction = |value: &&Value| matches!(graph.program[**value].op, Op::Reduce { .. });
    let [weights, values] = graph.operands(dot)[..] else {
        return None;
    };
    if inner.len() > MAX_INNER
        || !(1..=MAX_REDUCTIONS).contains(&inner.iter().filter(is_reduction).count())
        || inner.iter().any(|&value| graph.is_used_after(value, dot))
        || inner.contains(&values)
    {
        return None;
    }

    let [batch, queries, length, _] = graph.product(dot);
    let rows: [&Size; 2] = [&(batch * queries), length];
    let score = Index::variable("score", graph.count(scores));
    let row = score.split(rows, graph.assumptions).0;
    let (mut open, mut seen) = (vec![(weights, score.clone())], HashSet::new());
    while let Some((value, index)) = open.pop() {
        if !inner.contains(&value) || !seen.insert((value, index.clone())) {
            continue;
        }
        match graph.program[value].op {
            _ if seen.len() > 2 * MAX_INNER || index.is_too_deep() => return None,
            Op::Dot(_) if value == scores && index == score => {}
            Op::Reduce { .. } if graph.rows(value) == rows && index == row => {
                open.push((graph.operands(value)[0], score.clone()));
            }
            Op::Dot(_) | Op::Reduce { .. } => return None,
            _ => open.extend(
                graph
                    .reads(value, &index)
                    .into_iter()
                    .map(|read| (read.value, read.index)),
            ),
        }
    }
    Some(inner)
}
