//! Starts a kernel at each product and reduction, and finds what can follow in the same kernel.
//!
//! One pass runs from the inputs to the results. Of the kernels that a value depends on, the last is
//! its *home*. The home can compute it if each of its elements needs only what one thread of that
//! kernel has: the thread's own element of a product, or the totals of its own row.

use super::Problem;
use super::attention::Attention;
use super::few_rows::FewRows;
use super::graph::Graph;
use super::index::Index;
use super::tiled::Tiled;
use crate::program::{Op, Value};
use crate::size::Size;

/// Bounds the code of one kernel, and the depth of recursion in generating it.
const MAX_FOLLOWERS: usize = 96;
const MAX_REDUCTIONS: usize = 6;
/// A block takes a whole row. With a few rows this long, most of the GPU has nothing to do.
const LONG_ROW: i64 = 1 << 14;

/// What a kernel's threads are spread over.
#[derive(Debug)]
pub(super) enum Frame {
    Sweep {
        count: Size,
    },
    Rows {
        rows: Size,
        len: Size,
        /// Most of the GPU is then idle, so the kernel does little more than the reduction.
        has_few_long_rows: bool,
    },
    FewRows(FewRows),
    Tiled(Tiled),
    Attention(Attention),
    /// A product that cuBLAS computes.
    Library {
        dot: Value,
    },
}

#[derive(Debug)]
pub(super) struct Kernel {
    pub(super) frame: Frame,
    /// Sorting by this gives an order in which kernels can run: by the value that each is anchored
    /// at, and with a sweep just before the kernel that needs it.
    pub(super) position: (usize, usize),
    /// The thread's own element, as the one variable of the kernel's indices.
    pub(super) own: Index,
    pub(super) reductions: Vec<Value>,
    /// Each with the place of the thread's own element in it.
    pub(super) stores: Vec<(Value, Index)>,
    /// How many values it computes.
    pub(super) size: usize,
}

impl Kernel {
    pub(super) fn new(frame: Frame, position: (usize, usize), count: &Size) -> Self {
        Self {
            frame,
            position,
            own: Index::variable("own", count),
            reductions: Vec::new(),
            stores: Vec::new(),
            size: 0,
        }
    }
}

pub(super) struct Anchors {
    pub(super) kernels: Vec<Kernel>,
    pub(super) homes: Vec<Option<usize>>,
    /// For each value that its home can store, the place of the thread's own element in it.
    pub(super) places: Vec<Option<Index>>,
    /// How many rounds of its home's reductions each value has to wait for.
    pub(super) rounds: Vec<usize>,
}

impl Anchors {
    pub(super) fn new(graph: &Graph<'_>, problem: &Problem<'_>) -> Self {
        let mut anchors = Self {
            kernels: Vec::new(),
            homes: vec![None; graph.len()],
            places: vec![None; graph.len()],
            rounds: vec![0; graph.len()],
        };
        let live = || graph.program.values().filter(|&value| graph.is_live(value));
        for value in live() {
            if let Some((attention, inner)) = Attention::find(graph, value, &problem.gpu)
                && inner.iter().all(|value| anchors.homes[value.0].is_none())
            {
                let kernel = anchors.start(graph, value, Frame::Attention(attention));
                inner
                    .iter()
                    .for_each(|value| anchors.homes[value.0] = Some(kernel));
            }
        }
        let mut followers = vec![0; graph.len()];
        let mut latest = None;
        for value in live() {
            let operands = graph.operands(value);
            if anchors.homes[value.0].is_none() {
                let homes = operands
                    .iter()
                    .filter_map(|operand| anchors.homes[operand.0]);
                let home = homes.max_by_key(|&home| anchors.kernels[home].position);
                anchors.homes[value.0] = home;
                match (&graph.program[value].op, home) {
                    (Op::Dot(_), _) => {
                        let frame = (FewRows::find(graph, value, problem).map(Frame::FewRows))
                            .or_else(|| Tiled::find(graph, value, problem).map(Frame::Tiled))
                            .unwrap_or(Frame::Library { dot: value });
                        latest = Some(anchors.start(graph, value, frame));
                    }
                    (Op::Reduce { .. }, _) => latest = Some(anchors.reduce(graph, value, latest)),
                    (_, Some(home)) if followers[home] < MAX_FOLLOWERS => {
                        anchors.places[value.0] = anchors.follow(graph, value, home);
                        followers[home] += usize::from(anchors.places[value.0].is_some());
                    }
                    _ => {}
                }
            }
            let is_at_home = |operand: &&Value| anchors.homes[operand.0] == anchors.homes[value.0];
            let waits = operands
                .iter()
                .filter(is_at_home)
                .map(|operand| anchors.rounds[operand.0]);
            let is_reduction = matches!(graph.program[value].op, Op::Reduce { .. });
            anchors.rounds[value.0] = waits.max().unwrap_or(0) + usize::from(is_reduction);
        }
        anchors
    }

    fn start(&mut self, graph: &Graph<'_>, value: Value, frame: Frame) -> usize {
        let count = match &frame {
            Frame::Rows { rows, len, .. } => &(rows * len),
            _ => graph.count(value),
        };
        let kernel = Kernel::new(frame, (value.0, usize::MAX), count);
        self.homes[value.0] = Some(self.kernels.len());
        self.places[value.0] = Some(kernel.own.clone());
        self.kernels.push(kernel);
        self.kernels.len() - 1
    }

    /// Gives a reduction to the kernel that its source comes from, or to the `latest` if that has the
    /// same rows, or else to a new one.
    fn reduce(&mut self, graph: &Graph<'_>, value: Value, latest: Option<usize>) -> usize {
        let (source, [rows, len]) = (graph.operands(value)[0], graph.rows(value));
        let home = self.homes[source.0];
        let can_take = |&number: &usize| {
            let kernel = &self.kernels[number];
            matches!(&kernel.frame, Frame::Rows { rows: a, len: b, .. } if [a, b] == [rows, len])
                && kernel.size < MAX_REDUCTIONS
                && home.is_none_or(|home| self.kernels[home].position <= kernel.position)
                && self.is_local(graph, source, &kernel.own, number, &mut 64)
        };
        let number = home
            .filter(can_take)
            .or(latest.filter(can_take))
            .unwrap_or_else(|| {
                let frame = Frame::Rows {
                    rows: rows.clone(),
                    len: len.clone(),
                    has_few_long_rows: graph.estimate(len) > LONG_ROW && graph.estimate(rows) < 64,
                };
                self.start(graph, value, frame)
            });
        let kernel = &mut self.kernels[number];
        kernel.size += 1;
        self.homes[value.0] = Some(number);
        self.places[value.0] = Some(kernel.own.split([rows, len], graph.assumptions).0);
        number
    }

    /// The place of the thread's own element in `value`, if `home` can compute that.
    fn follow(&self, graph: &Graph<'_>, value: Value, home: usize) -> Option<Index> {
        let kernel = &self.kernels[home];
        let whole = match &kernel.frame {
            Frame::Library { .. } => return None,
            Frame::Rows {
                rows,
                len,
                has_few_long_rows,
            } => (!has_few_long_rows && *graph.count(value) == rows * len)
                .then(|| kernel.own.clone()),
            _ => None,
        };
        let at_home = graph
            .operands(value)
            .into_iter()
            .filter(|operand| self.homes[operand.0] == Some(home));
        let inherited = at_home
            .filter_map(|operand| self.places[operand.0].as_ref())
            .next();
        let place = match graph.program[value].op {
            Op::Map(..) | Op::Reshape(_) => inherited.cloned(),
            _ => inherited.and_then(|place| graph.permuted(value, place)),
        };
        place
            .or(whole)
            .filter(|place| !place.is_too_deep())
            .filter(|place| {
                let mut reads = graph.reads(value, place).into_iter();
                reads.all(|read| self.is_local(graph, read.value, &read.index, home, &mut 64))
            })
    }

    /// Whether a thread of `kernel` can have the element at `index`. It looks at up to `fuel` values.
    fn is_local(
        &self,
        graph: &Graph<'_>,
        value: Value,
        index: &Index,
        kernel: usize,
        fuel: &mut u32,
    ) -> bool {
        if self.homes[value.0] != Some(kernel) {
            return true;
        }
        if let Some(place) = &self.places[value.0] {
            return place == index;
        }
        if index.is_too_deep() {
            return false;
        }
        *fuel = fuel.saturating_sub(1);
        let mut reads = graph.reads(value, index).into_iter();
        *fuel > 0 && reads.all(|read| self.is_local(graph, read.value, &read.index, kernel, fuel))
    }
}
