//! Appends nodes to a program and checks their shapes. Nothing here is generic.

use cuda_graph_compiler::element::{Kind, Scalar};
use cuda_graph_compiler::program::{
    AxisMap, Binary, Block, BlockId, Compare, Factor, Function, Node, Op, Program,
};
use cuda_graph_compiler::program::{Purpose, Reduction, Span, Value, View};
use ndarray::SliceInfoElem;

use super::checks::Sites;
use super::shape::{self, Slicing};
use crate::error::Problem;

pub(super) type Built = Result<Value, Problem>;

#[derive(Debug)]
pub(super) struct Builder {
    pub(super) program: Program,
    /// The blocks being traced, outermost first.
    pub(super) open: Vec<Scope>,
    /// The sites of the checks that are made at run time.
    pub(super) sites: Sites,
    /// How many random arrays have been drawn.
    pub(super) draws: i64,
}

/// A block that is being traced, with the hidden scalars that it carries.
#[derive(Clone, Copy, Debug)]
pub(super) struct Scope {
    pub(super) block: BlockId,
    pub(super) is_loop: bool,
    /// The code of its first check that fails, or 0. `None` until it has a check.
    pub(super) failure: Option<Value>,
    /// A state that counts a loop's passes, once something needs one.
    pub(super) pass: Option<Value>,
}

impl Scope {
    fn new(block: BlockId, is_loop: bool) -> Self {
        Self {
            block,
            is_loop,
            failure: None,
            pass: None,
        }
    }
}

impl Builder {
    pub(super) fn new(sites: Sites) -> Self {
        Self {
            program: Program::default(),
            open: vec![Scope::new(BlockId::ROOT, false)],
            sites,
            draws: 0,
        }
    }

    pub(super) fn shape(&self, value: Value) -> Vec<usize> {
        self.program[value].shape.clone()
    }

    pub(super) fn kind(&self, value: Value) -> Kind {
        self.program[value].kind
    }

    pub(super) fn is_in_scope(&self, value: Value) -> bool {
        let block = self.program[value].block;
        // The root stays in scope after the trace has ended, so that a leaked array keeps its
        // shape until it meets a running trace, which reports it.
        block == BlockId::ROOT || self.open.iter().any(|scope| scope.block == block)
    }

    fn current(&self) -> BlockId {
        self.open.last().map_or(BlockId::ROOT, |scope| scope.block)
    }

    /// Appends a node whose shape is known to be of a valid size.
    pub(super) fn push(&mut self, op: Op, kind: Kind, shape: Vec<usize>) -> Value {
        let block = self.current();
        self.program.nodes.push(Node {
            op,
            kind,
            shape,
            block,
        });
        Value(self.program.nodes.len() - 1)
    }

    pub(super) fn push_checked(&mut self, op: Op, kind: Kind, shape: Vec<usize>) -> Built {
        shape::checked_len(&shape)?;
        Ok(self.push(op, kind, shape))
    }

    pub(super) fn literal(&mut self, scalar: Scalar) -> Value {
        self.push(Op::Literal(scalar), scalar.kind(), Vec::new())
    }

    pub(super) fn zeros(&mut self, kind: Kind, shape: &[usize]) -> Built {
        let zero = self.literal(Scalar::of(kind, 0.0));
        self.broadcast(zero, shape)
    }

    pub(super) fn copy(&mut self, value: Value) -> Value {
        self.cast(value, self.kind(value))
    }

    pub(super) fn map(&mut self, function: Function, kind: Kind, operands: &[Value]) -> Built {
        let mut shape = Vec::new();
        for &operand in operands {
            shape = shape::co_broadcast(&shape, &self.program[operand].shape)?;
        }
        let operands = operands
            .iter()
            .map(|&operand| self.broadcast(operand, &shape));
        let operands = operands.collect::<Result<_, _>>()?;
        Ok(self.push(Op::Map(function, operands), kind, shape))
    }

    pub(super) fn binary(&mut self, binary: Binary, left: Value, right: Value) -> Built {
        self.map(Function::Binary(binary), self.kind(left), &[left, right])
    }

    pub(super) fn compare(&mut self, comparison: Compare, left: Value, right: Value) -> Built {
        self.map(Function::Compare(comparison), Kind::Bool, &[left, right])
    }

    pub(super) fn cast(&mut self, value: Value, kind: Kind) -> Value {
        self.push(
            Op::Map(Function::Cast, vec![value]),
            kind,
            self.shape(value),
        )
    }

    pub(super) fn iota(&mut self, kind: Kind, shape: &[usize]) -> Built {
        self.push_checked(Op::Iota, kind, shape.to_vec())
    }

    pub(super) fn insert_axis(&mut self, source: Value, axis: usize) -> Built {
        let mut info = vec![SliceInfoElem::from(..); self.program[source].shape.len() + 1];
        *info.get_mut(axis).ok_or(Problem::BadAxis { axis })? = SliceInfoElem::NewAxis;
        self.slice(source, &info)
    }

    fn view(
        &mut self,
        source: Value,
        axes: Vec<AxisMap>,
        purpose: Purpose,
        shape: Vec<usize>,
    ) -> Built {
        self.push_checked(
            Op::View(View {
                source,
                axes,
                purpose,
            }),
            self.kind(source),
            shape,
        )
    }

    pub(super) fn broadcast(&mut self, source: Value, shape: &[usize]) -> Built {
        if self.program[source].shape == shape {
            return Ok(source);
        }
        let axes = shape::broadcast_axes(&self.program[source].shape, shape)?;
        self.view(source, axes, Purpose::Broadcast, shape.to_vec())
    }

    pub(super) fn slice(&mut self, source: Value, info: &[SliceInfoElem]) -> Built {
        let Slicing { axes, shape } = Slicing::new(&self.program[source].shape, info)?;
        self.view(source, axes, Purpose::Slice, shape)
    }

    /// Axis `i` of the result is axis `order[i]` of the source.
    pub(super) fn permute(&mut self, source: Value, order: &[usize]) -> Built {
        let from = self.shape(source);
        if order.len() != from.len() {
            return Err(Problem::BadPermutation);
        }
        let axes = (0..from.len()).map(|axis| {
            order
                .iter()
                .position(|&taken| taken == axis)
                .map(AxisMap::Same)
        });
        let axes = axes.collect::<Option<_>>().ok_or(Problem::BadPermutation)?;
        if order.is_sorted() {
            return Ok(source);
        }
        self.view(
            source,
            axes,
            Purpose::Transpose,
            order.iter().map(|&axis| from[axis]).collect(),
        )
    }

    pub(super) fn reshape(&mut self, source: Value, shape: &[usize]) -> Built {
        if shape::checked_len(shape)? != self.program[source].len() {
            return Err(Problem::DifferentLength {
                requested: shape.to_vec(),
            });
        }
        Ok(self.push(Op::Reshape(source), self.kind(source), shape.to_vec()))
    }

    fn overlay(&mut self, base: Value, patch: Value, region: Vec<Span>) -> Value {
        self.push(
            Op::Overlay {
                base,
                patch,
                region,
            },
            self.kind(base),
            self.shape(base),
        )
    }

    pub(super) fn assign(&mut self, base: Value, info: &[SliceInfoElem], values: Value) -> Built {
        let slicing = Slicing::new(&self.program[base].shape, info)?;
        let mut patch = self.broadcast(values, &slicing.shape)?;
        let (region, inverse) = slicing.invert();
        if !inverse.is_identity() {
            patch = self.view(patch, inverse.axes, Purpose::Slice, inverse.shape)?;
        }
        Ok(self.overlay(base, patch, region))
    }

    pub(super) fn pad(&mut self, source: Value, widths: &[(usize, usize)], fill: Value) -> Built {
        let inner = self.shape(source);
        shape::expect_axes(inner.len(), widths.len())?;
        let padded = inner
            .iter()
            .zip(widths)
            .map(|(len, &(before, after))| len.saturating_add(before).saturating_add(after));
        let base = self.broadcast(fill, &padded.collect::<Vec<_>>())?;
        let region = widths
            .iter()
            .map(|&(start, _)| Span { start, step: 1 })
            .collect();
        Ok(self.overlay(base, source, region))
    }

    pub(super) fn concatenate(&mut self, axis: usize, parts: &[Value]) -> Built {
        let &first = parts.first().ok_or(Problem::NoElements)?;
        let mut shape = self.shape(first);
        shape::check_axis(&shape, axis)?;
        shape[axis] = 0;
        for &part in parts {
            let own = &self.program[part].shape;
            if own.len() != shape.len() || (0..own.len()).any(|i| i != axis && own[i] != shape[i]) {
                return Err(Problem::ShapeMismatch);
            }
            shape[axis] = shape[axis].saturating_add(own[axis]);
        }
        let mut joined = self.zeros(self.kind(first), &shape)?;
        let mut region = vec![Span { start: 0, step: 1 }; shape.len()];
        for &part in parts {
            joined = self.overlay(joined, part, region.clone());
            region[axis].start += self.program[part].shape[axis];
        }
        Ok(joined)
    }

    pub(super) fn reduce(
        &mut self,
        reduction: Reduction,
        source: Value,
        axis: Option<usize>,
    ) -> Built {
        let (kind, mut shape) = (self.kind(source), self.shape(source));
        let count = match axis {
            Some(axis) => {
                shape::check_axis(&shape, axis)?;
                shape.remove(axis)
            }
            None if shape.is_empty() => return Ok(source),
            None => shape.drain(..).product(),
        };
        if count == 0 && kind != Kind::Bool && matches!(reduction, Reduction::Min | Reduction::Max)
        {
            return Err(Problem::NoElements);
        }
        // Reducing the only axis is reducing the whole array, which fuses better.
        let axis = axis.filter(|_| !shape.is_empty());
        Ok(self.push(
            Op::Reduce {
                reduction,
                source,
                axis,
            },
            kind,
            shape,
        ))
    }

    pub(super) fn dot(&mut self, left: Value, right: Value) -> Built {
        let (a, b) = (self.shape(left), self.shape(right));
        let (shape, factors) = match (&a[..], &b[..]) {
            ([k], [inner]) if k == inner => {
                let products = self.binary(Binary::Mul, left, right)?;
                return self.reduce(Reduction::Sum, products, None);
            }
            ([m, k], [inner]) if k == inner => (vec![*m], [self.factor(left), self.factor(right)]),
            ([k], [inner, n]) if k == inner => {
                let Factor { value, transposed } = self.factor(right);
                (
                    vec![*n],
                    [
                        Factor {
                            value,
                            transposed: !transposed,
                        },
                        self.factor(left),
                    ],
                )
            }
            // One tall product, so that the matrix is not copied for each member of the batch.
            ([outer @ .., k], [inner, n]) if k == inner && outer.len() > 1 => {
                let rows = self.reshape(left, &[outer.iter().product(), *k])?;
                let product = self.dot(rows, right)?;
                return self.reshape(product, &[outer, &[*n]].concat());
            }
            ([first @ .., m, k], [second @ .., inner, n]) if k == inner => {
                let batch = shape::co_broadcast(first, second)?;
                let left = self.broadcast(left, &[&batch[..], &[*m, *k]].concat())?;
                let right = self.broadcast(right, &[&batch[..], &[*k, *n]].concat())?;
                if i32::try_from(batch.iter().product::<usize>()).is_err() {
                    return Err(Problem::TooLarge);
                }
                (
                    [&batch[..], &[*m, *n]].concat(),
                    [self.factor(left), self.factor(right)],
                )
            }
            _ => return Err(Problem::ShapeMismatch),
        };
        if a.contains(&0) || b.contains(&0) {
            return self.zeros(self.kind(left), &shape);
        }
        // cuBLAS takes 32-bit dimensions.
        if a.iter().chain(&b).any(|&len| i32::try_from(len).is_err()) {
            return Err(Problem::TooLarge);
        }
        self.push_checked(Op::Dot(factors), self.kind(left), shape)
    }

    /// Looks through a swap of the last two axes, which cuBLAS does for free.
    fn factor(&self, value: Value) -> Factor {
        let swaps_last_two = |axes: &[AxisMap]| {
            let batch = axes.len() - 2;
            (0..batch)
                .chain([batch + 1, batch])
                .map(AxisMap::Same)
                .eq(axes.iter().copied())
        };
        match self.program[value].op {
            Op::View(View {
                source,
                ref axes,
                purpose: Purpose::Transpose,
            }) if swaps_last_two(axes) => Factor {
                value: source,
                transposed: true,
            },
            _ => Factor {
                value,
                transposed: false,
            },
        }
    }

    /// Appends nodes to `block`, which encloses the current one or has no owner yet.
    pub(super) fn within<R>(&mut self, block: BlockId, build: impl FnOnce(&mut Self) -> R) -> R {
        self.open.push(Scope::new(block, false));
        let built = build(self);
        self.open.pop();
        built
    }

    pub(super) fn open_block(&mut self, is_loop: bool) {
        self.open
            .push(Scope::new(BlockId(self.program.blocks.len()), is_loop));
        self.program.blocks.push(Block::default());
    }

    /// Ends the innermost block.
    pub(super) fn close_block(&mut self, yielded: &[Value]) -> Scope {
        let scope = self.open.pop().expect("each block is closed once");
        yielded
            .iter()
            .for_each(|&value| self.add_result(scope.block, value));
        scope
    }

    /// Makes `block` yield `value` too, or a copy if it does not compute that itself.
    pub(super) fn add_result(&mut self, block: BlockId, value: Value) {
        let node = &self.program[value];
        let given = matches!(node.op, Op::Input(_) | Op::State | Op::Constant(_));
        let is_own = node.block == block && !given && !self.program[block].results.contains(&value);
        let result = if is_own {
            value
        } else {
            self.within(block, |builder| builder.copy(value))
        };
        self.program.blocks[block.0].results.push(result);
    }

    /// Appends a control node that owns `blocks`, and returns its outcomes.
    pub(super) fn control(&mut self, op: Op, blocks: &[BlockId]) -> Vec<Value> {
        let control = self.push(op, Kind::Bool, Vec::new());
        for block in blocks {
            self.program.blocks[block.0].owner = Some(control);
        }
        let results = self.program[blocks[0]].results.clone();
        let outcome = |(index, result)| {
            self.push(
                Op::Outcome { control, index },
                self.kind(result),
                self.shape(result),
            )
        };
        results.into_iter().enumerate().map(outcome).collect()
    }
}
