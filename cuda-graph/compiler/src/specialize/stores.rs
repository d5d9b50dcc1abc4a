//! Decides which values are stored, and by which kernel.
//!
//! One pass runs from the results back to the inputs, so each value is met after all its uses. One
//! that is not stored is computed wherever it is used.

use super::anchors::{Anchors, Frame, Kernel};
use super::graph::Graph;
use super::index::Index;
use crate::program::{Binary, Function, Op, Value};
use crate::size::Size;

/// Bounds the code of one kernel, and the depth of recursion in generating it.
const MAX_KERNEL_SIZE: usize = 256;
const MAX_COPIES: usize = 16;
const MAX_VIEW_REPEATS: i64 = 4;

// Costs are in additions.
const LOAD: i64 = 2;
/// Recomputing at this cost is no slower than loading the result.
const FREE: i64 = 4;
const MAX_REPEATED_COST: i64 = 64;
/// What the GPU gets done in the time that another kernel would add.
const LAUNCH: i64 = 16 << 20;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Use {
    kernel: usize,
    index: Index,
    /// About how many elements the kernel evaluates.
    count: i64,
}

pub(super) struct Stores {
    pub(super) anchors: Anchors,
    pub(super) writers: Vec<Option<usize>>,
    /// The kernels that load each stored value.
    pub(super) readers: Vec<Vec<usize>>,
}

struct Pass<'a> {
    graph: &'a Graph<'a>,
    stores: Stores,
    costs: Vec<i64>,
    uses: Vec<Vec<Use>>,
}

impl Stores {
    pub(super) fn new(graph: &Graph<'_>, anchors: Anchors) -> Self {
        let mut pass = Pass {
            graph,
            costs: costs(graph, &anchors),
            stores: Self {
                anchors,
                writers: vec![None; graph.len()],
                readers: vec![Vec::new(); graph.len()],
            },
            uses: vec![Vec::new(); graph.len()],
        };
        graph
            .program
            .values()
            .rev()
            .for_each(|value| pass.visit(value));
        pass.stores
    }
}

/// What an element of each value costs, if nothing but anchors and what follows them is stored.
fn costs(graph: &Graph<'_>, anchors: &Anchors) -> Vec<i64> {
    let mut costs: Vec<i64> = Vec::with_capacity(graph.len());
    for value in graph.program.values() {
        let mut operands = graph.operands(value);
        operands.dedup();
        let inner = (operands.iter()).fold(0, |sum, operand| costs[operand.0].saturating_add(sum));
        let is_larger =
            || graph.estimate(graph.count(value)) > graph.estimate(graph.count(operands[0]));
        costs.push(match &graph.program[value].op {
            _ if anchors.places[value.0].is_some() || graph.output(value).is_some() => LOAD,
            Op::Input(_) | Op::Dot(_) | Op::Reduce { .. } => LOAD,
            // What is broadcast comes from the cache.
            Op::Strided { .. } if inner == LOAD && is_larger() => 1,
            Op::Map(Function::Math(_) | Function::Binary(Binary::Div | Binary::Pow), _) => {
                inner.saturating_add(8)
            }
            Op::Map(..) | Op::Gather { .. } => inner.saturating_add(1),
            _ => inner,
        });
    }
    costs
}

impl Pass<'_> {
    fn kernels(&self) -> &[Kernel] {
        &self.stores.anchors.kernels
    }

    fn visit(&mut self, value: Value) {
        let graph = self.graph;
        let mut uses = std::mem::take(&mut self.uses[value.0]);
        uses.sort();
        uses.dedup_by(|a, b| (a.kernel, &a.index) == (b.kernel, &b.index));
        let is_required = graph.output(value).is_some() || !self.stores.readers[value.0].is_empty();
        let op = &graph.program[value].op;
        if (uses.is_empty() && !is_required) || matches!(op, Op::Input(_)) {
            return;
        }
        // Uses in its home kernel are always inlined, since that kernel cannot wait for the store.
        let home = self.stores.anchors.homes[value.0];
        let (mut inlined, others): (Vec<_>, Vec<_>) =
            uses.into_iter().partition(|read| Some(read.kernel) == home);
        if is_required || !self.should_inline(value, &others) {
            let (writer, place) = self.choose_writer(value, &others);
            self.stores.writers[value.0] = Some(writer);
            self.stores.anchors.kernels[writer]
                .stores
                .insert(0, (value, place.clone()));
            let (own, loaded): (Vec<_>, Vec<_>) =
                others.into_iter().partition(|read| read.kernel == writer);
            self.stores.readers[value.0].extend(loaded.iter().map(|read| read.kernel));
            inlined.extend(own);
            inlined.retain(|read| (read.kernel, &read.index) != (writer, &place));
            inlined.push(Use {
                kernel: writer,
                index: place,
                count: graph.estimate(graph.count(value)),
            });
        } else {
            inlined.extend(others);
        }
        match (op, home) {
            (Op::Reduce { .. }, Some(home)) => self.demand_row(value, home),
            (Op::Dot(_), Some(home)) => self.demand_factors(value, home),
            _ => inlined
                .iter()
                .for_each(|read| self.demand_operands(value, read)),
        }
    }

    fn should_inline(&self, value: Value, uses: &[Use]) -> bool {
        let graph = self.graph;
        if uses.is_empty() || graph.operands(value).is_empty() {
            return true;
        }
        if uses.iter().any(|read| {
            self.kernels()[read.kernel].size >= MAX_KERNEL_SIZE || read.index.is_too_deep()
        }) {
            return false;
        }
        if graph.is_view(value) {
            return true;
        }
        if self.stores.anchors.places[value.0].is_some() || uses.len() > MAX_COPIES {
            return false;
        }
        let evaluations = uses
            .iter()
            .fold(0, |sum, read| read.count.saturating_add(sum));
        let repeats = (evaluations - graph.estimate(graph.count(value))).max(0);
        let cost = self.costs[value.0];
        let is_shared = uses.iter().any(|read| read.kernel != uses[0].kernel);
        match uses {
            _ if cost <= FREE => true,
            [_] if repeats == 0 => true,
            _ if is_shared && self.user_that_can_store(value, uses).is_some() => false,
            _ => cost <= MAX_REPEATED_COST && repeats.saturating_mul(cost) <= LAUNCH,
        }
    }

    /// The first kernel that needs `value`, if that meets each of its elements once anyway.
    fn user_that_can_store(&self, value: Value, uses: &[Use]) -> Option<usize> {
        let first = self.first_user(value, uses)?;
        let (kernel, whole) = (
            &self.kernels()[first],
            Index::variable("own", self.graph.count(value)),
        );
        let meets_all =
            |read: &Use| read.kernel == first && read.index == whole && kernel.own == whole;
        (kernel.size < MAX_KERNEL_SIZE
            && uses.iter().any(meets_all)
            && !self.stores.readers[value.0].contains(&first))
        .then_some(first)
    }

    fn first_user(&self, value: Value, uses: &[Use]) -> Option<usize> {
        let users = uses.iter().map(|read| read.kernel);
        let users = users.chain(self.stores.readers[value.0].iter().copied());
        users.min_by_key(|&kernel| self.kernels()[kernel].position)
    }

    fn choose_writer(&mut self, value: Value, uses: &[Use]) -> (usize, Index) {
        let home = self.stores.anchors.homes[value.0];
        if let (Some(home), Some(place)) = (home, &self.stores.anchors.places[value.0]) {
            return (home, place.clone());
        }
        let writer = self.user_that_can_store(value, uses).unwrap_or_else(|| {
            // As late as can be, so that its memory is not held for long.
            let before = self
                .first_user(value, uses)
                .map_or(value.0, |user| self.kernels()[user].position.0);
            let count = self.graph.count(value);
            let frame = Frame::Sweep {
                count: count.clone(),
            };
            self.stores
                .anchors
                .kernels
                .push(Kernel::new(frame, (before, value.0), count));
            self.kernels().len() - 1
        });
        (writer, self.kernels()[writer].own.clone())
    }

    fn demand_operands(&mut self, value: Value, user: &Use) {
        self.stores.anchors.kernels[user.kernel].size += 1;
        for read in self.graph.reads(value, &user.index) {
            self.uses[read.value.0].push(Use {
                index: read.index,
                ..*user
            });
        }
    }

    /// Notes that `kernel` reads all of `value`, `times` times over, at `index` or else in an order
    /// of its own.
    fn demand(&mut self, kernel: usize, value: Value, index: Option<Index>, times: i64) {
        let count: &Size = self.graph.count(value);
        self.uses[value.0].push(Use {
            kernel,
            index: index.unwrap_or_else(|| Index::variable(&format!("in{}", value.0), count)),
            count: self.graph.estimate(count).saturating_mul(times),
        });
    }

    fn demand_row(&mut self, reduction: Value, home: usize) {
        let kernel = &mut self.stores.anchors.kernels[home];
        kernel.reductions.insert(0, reduction);
        let (index, times) = match &kernel.frame {
            Frame::Attention(attention) => (Some(attention.score.clone()), 1),
            // With so few blocks most of the GPU is idle, so work costs as much as if every
            // multiprocessor did it.
            Frame::Rows {
                has_few_long_rows: true,
                ..
            } => (None, 64),
            _ => (Some(kernel.own.clone()), 1),
        };
        self.demand(home, self.graph.operands(reduction)[0], index, times);
    }

    fn demand_factors(&mut self, dot: Value, home: usize) {
        let graph = self.graph;
        let [left, right] = [0, 1].map(|side| graph.operands(dot)[side]);
        let in_memory = match &self.kernels()[home].frame {
            Frame::Attention(attention) => {
                let (tiles, score) = (attention.tiles(), attention.score.clone());
                self.demand(home, left, (dot == attention.dot).then_some(score), 1);
                self.demand(home, right, None, tiles);
                &[][..]
            }
            Frame::FewRows(product) => {
                self.demand(home, left, None, product.blocks);
                &[right]
            }
            Frame::Tiled(product) => {
                let [down, across] = product.grid;
                self.demand(home, left, None, across);
                self.demand(home, right, None, down);
                // A view is computed wherever it is read, one element at a time. That is slower than
                // a pass of its own if it is read often, or is made of other views, as padded patches are.
                let source = graph.factor(left).0;
                let is_nested = || {
                    graph
                        .operands(source)
                        .iter()
                        .any(|&inner| graph.is_view(inner))
                };
                let is_costly = graph.is_view(source) && (across > MAX_VIEW_REPEATS || is_nested());
                &[right, left][..1 + usize::from(is_costly)]
            }
            _ => &[left, right],
        };
        for &factor in in_memory {
            self.stores.readers[graph.factor(factor).0.0].push(home);
        }
    }
}
