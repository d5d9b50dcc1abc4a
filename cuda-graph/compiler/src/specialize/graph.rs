//! A program as the planner sees it: without reshapes, and with each value's reads as indices.

use super::index::{Base, Index, Presence};
use super::{Destination, Problem};
use crate::program::{Node, Op, Program, Value};
use crate::size::{Assumptions, Size};

pub(super) struct Graph<'a> {
    pub(super) program: &'a Program<Size>,
    pub(super) assumptions: &'a Assumptions,
    counts: Vec<Size>,
    /// For each value, the one that it is a reshape of, or else itself. A reshape that maps to
    /// itself is a copy into an output.
    aliases: Vec<Value>,
    outputs: Vec<Option<usize>>,
    /// `None` if no result depends on it, and past the end for an output.
    last_users: Vec<Option<Value>>,
}

/// An element that another is made from.
pub(super) struct Read {
    pub(super) value: Value,
    pub(super) index: Index,
    pub(super) presence: Presence,
}

impl<'a> Graph<'a> {
    pub(super) fn new(problem: &Problem<'a>) -> Self {
        let program = problem.program;
        let mut graph = Self {
            program,
            assumptions: problem.assumptions,
            counts: program.nodes.iter().map(Node::count).collect(),
            aliases: Vec::new(),
            outputs: vec![None; program.nodes.len()],
            last_users: vec![None; program.nodes.len()],
        };
        graph.aliases = program
            .values()
            .map(|value| program.without_reshapes(value))
            .collect();
        for (number, (&copy, destination)) in
            program.outputs().iter().zip(problem.outputs).enumerate()
        {
            let source = graph.aliases[copy.0];
            let can_live_there = matches!(destination, Destination { rows: None, .. })
                && graph.outputs[source.0].is_none()
                && !matches!(program[source].op, Op::Input(_));
            let value = if can_live_there { source } else { copy };
            graph.aliases[copy.0] = value;
            graph.outputs[value.0] = Some(number);
            graph.last_users[value.0] = Some(Value(usize::MAX));
        }
        for user in program.values().rev() {
            if graph.is_live(user) {
                for operand in graph.operands(user) {
                    graph.last_users[operand.0].get_or_insert(user);
                }
            }
        }
        graph
    }

    pub(super) fn len(&self) -> usize {
        self.counts.len()
    }

    pub(super) fn count(&self, value: Value) -> &Size {
        &self.counts[value.0]
    }

    pub(super) fn estimate(&self, size: &Size) -> i64 {
        self.assumptions.estimate(size)
    }

    pub(super) fn output(&self, value: Value) -> Option<usize> {
        self.outputs[value.0]
    }

    pub(super) fn is_live(&self, value: Value) -> bool {
        self.last_users[value.0].is_some()
    }

    pub(super) fn is_used_after(&self, value: Value, user: Value) -> bool {
        self.last_users[value.0] > Some(user)
    }

    pub(super) fn operands(&self, value: Value) -> Vec<Value> {
        let operands = self.program.operands(value).into_iter();
        operands.map(|operand| self.aliases[operand.0]).collect()
    }

    /// Whether it only picks elements of one array, or constants.
    pub(super) fn is_view(&self, value: Value) -> bool {
        match self.program[value].op {
            Op::Strided { .. } | Op::Reshape(_) => true,
            Op::Concatenate(_) => {
                let parts = self.operands(value).into_iter();
                parts.filter(|&part| !self.is_constant(part)).count() <= 1
            }
            _ => false,
        }
    }

    fn is_constant(&self, value: Value) -> bool {
        match self.program[value].op {
            Op::Strided { .. } => self.is_constant(self.operands(value)[0]),
            ref op => matches!(op, Op::Literal(_) | Op::Bits(_)),
        }
    }

    /// The axes of a strided view with their strides, outermost first and as few as can be.
    fn merged_axes(&self, value: Value, strides: &[Size]) -> Vec<(Size, Size)> {
        let mut axes: Vec<(Size, Size)> = Vec::new();
        for (len, stride) in self.program[value].shape.iter().zip(strides) {
            match axes.last_mut() {
                _ if *len == 1 => {}
                Some(outer) if outer.1 == len * stride => *outer = (&outer.0 * len, stride.clone()),
                _ => axes.push((len.clone(), stride.clone())),
            }
        }
        axes
    }

    /// What the element of `value` at `index` is made from, unless it is a reduction or a product.
    pub(super) fn reads(&self, value: Value, index: &Index) -> Vec<Read> {
        let (node, operands) = (&self.program[value], self.operands(value));
        let always = |value, index| Read {
            value,
            index,
            presence: Presence::Always,
        };
        match &node.op {
            Op::Strided {
                offset, strides, ..
            } => {
                let (shape, strides): (Vec<_>, Vec<_>) =
                    self.merged_axes(value, strides).into_iter().unzip();
                let axes = index
                    .axes(&shape, self.assumptions)
                    .into_iter()
                    .zip(&strides);
                let index = axes.fold(Index::default(), |sum, (along, stride)| {
                    sum + along * stride
                });
                vec![always(operands[0], index.plus(offset))]
            }
            Op::Concatenate(parts) => {
                let (row, mut column) =
                    index.split([&node.shape[0], &node.shape[1]], self.assumptions);
                let read = |(&shaped, value): (&Value, Value)| {
                    let width = &self.program[shaped].shape[1];
                    let (presence, inside) = column.confined(width, self.assumptions);
                    column = column.clone().plus(width * -1);
                    Read {
                        value,
                        index: row.clone() * width + inside,
                        presence,
                    }
                };
                parts.iter().zip(operands).map(read).collect()
            }
            Op::Gather { .. } => {
                let (which, source) = self.gather(value, index, "unknown");
                vec![always(operands[0], source), always(operands[1], which)]
            }
            _ => (operands.into_iter())
                .map(|operand| always(operand, index.clone()))
                .collect(),
        }
    }

    /// For a gather along the middle of three axes: the place in its indices, and the place in its
    /// source if `variable` holds what is there.
    pub(super) fn gather(&self, value: Value, index: &Index, variable: &str) -> (Index, Index) {
        let (shape, len) = (&self.program[value].shape, self.gathered_len(value));
        let [outer, which, inner] = <[Index; 3]>::try_from(index.axes(shape, self.assumptions))
            .expect("a gather has three axes");
        let picked = Index::of(Base::Gathered(variable.into()), len);
        (which, (outer * len + picked) * &shape[2] + inner)
    }

    pub(super) fn gathered_len(&self, value: Value) -> &Size {
        &self.program[self.program.operands(value)[0]].shape[1]
    }

    /// Where the element at `index` of its source ends up, if `value` only permutes axes.
    pub(super) fn permuted(&self, value: Value, index: &Index) -> Option<Index> {
        let Op::Strided {
            source,
            offset,
            strides,
        } = &self.program[value].op
        else {
            return None;
        };
        if *offset != 0 || self.count(*source) != self.count(value) {
            return None;
        }
        let axes = self.merged_axes(value, strides);
        // The source's axes from the innermost on, each as one of the view's.
        let (mut order, mut stride) = (Vec::new(), Size::from(1));
        for _ in 0..axes.len() {
            let axis = axes.iter().position(|axis| axis.1 == stride)?;
            stride = stride * &axes[axis].0;
            order.insert(0, axis);
        }
        let shape = Vec::from_iter(order.iter().map(|&axis| axes[axis].0.clone()));
        let terms = index.axes(&shape, self.assumptions).into_iter().zip(order);
        Some(terms.fold(Index::default(), |sum, (along, axis)| {
            sum + along * &axes[axis + 1..].iter().map(|inner| &inner.0).product()
        }))
    }

    /// The rows of a reduction, and their length.
    pub(super) fn rows(&self, reduction: Value) -> [&Size; 2] {
        let shape = &self.program[self.program.operands(reduction)[0]].shape;
        [&shape[0], &shape[1]]
    }

    /// A product's batch, its rows, the length of its sums, and its columns.
    pub(super) fn product(&self, dot: Value) -> [&Size; 4] {
        let left = &self.program[self.program.operands(dot)[0]].shape;
        [&left[0], &left[1], &left[2], &self.program[dot].shape[2]]
    }

    /// The array that a product's factor looks at, with the factor's offset and strides.
    pub(super) fn factor(&self, factor: Value) -> (Value, &'a Size, &'a [Size]) {
        match &self.program[factor].op {
            Op::Strided {
                offset, strides, ..
            } => (self.operands(factor)[0], offset, strides),
            op => unreachable!("{op:?} is no factor"),
        }
    }
}
