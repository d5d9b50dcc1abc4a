//! Writes out the short axes of large arrays that are made from broadcasts.
//!
//! The squared distances of all pairs of points are a sum over two or three coordinates. Written as
//! additions, they are cheap to recompute and never stored. A later reduction that keeps the short
//! axis becomes one for each coordinate, and those share a pass and the distances.

use std::collections::HashMap;

use super::Expansions;
use crate::element::Scalar;
use crate::program::{AxisMap, Binary, BlockId, Function, Node, Op, Program};
use crate::program::{Purpose, Reduction, Span, Value, View};

const SHORT: std::ops::RangeInclusive<usize> = 1..=4;
/// Smaller arrays cost little to store, and keep kernels that suit every length of the axis.
const LARGE: usize = 1 << 16;
/// Bounds the recursion. Beyond it, a component is a plain slice.
const MAX_DEPTH: usize = 64;

pub fn unroll_short_axes(program: &Program) -> Program {
    let mut unroller = Unroller {
        program: Program {
            nodes: Vec::new(),
            blocks: program.blocks.clone(),
            inputs: Vec::new(),
        },
        expansions: Expansions::default(),
        follows_unrolled: Vec::new(),
        components: HashMap::new(),
        block: BlockId::ROOT,
    };
    let mut renamed: Vec<Value> = Vec::with_capacity(program.nodes.len());
    for node in &program.nodes {
        let mut node = node.clone();
        node.op.for_each_value(|value| *value = renamed[value.0]);
        unroller.block = node.block;
        renamed.push(
            unroller
                .unroll(&node)
                .unwrap_or_else(|| unroller.push(node)),
        );
    }
    let mut rewritten = unroller.program;
    rewritten.inputs = program
        .inputs
        .iter()
        .map(|input| renamed[input.0])
        .collect();
    for block in &mut rewritten.blocks {
        for value in block.results.iter_mut().chain(&mut block.owner) {
            *value = renamed[value.0];
        }
    }
    rewritten
}

struct Unroller {
    program: Program,
    expansions: Expansions,
    /// For each value, whether it is computed element by element from an unrolled reduction.
    follows_unrolled: Vec<bool>,
    /// By block, value, axis and index.
    components: HashMap<(BlockId, Value, usize, usize), Value>,
    /// Where new nodes go.
    block: BlockId,
}

impl Unroller {
    fn push(&mut self, node: Node) -> Value {
        let follows = |value: &Value| self.follows_unrolled[value.0];
        self.follows_unrolled.push(match &node.op {
            Op::Map(_, operands) => operands.iter().any(follows),
            Op::View(view) => follows(&view.source),
            _ => false,
        });
        self.program.nodes.push(node);
        self.expansions.catch_up(&self.program);
        Value(self.program.nodes.len() - 1)
    }

    /// Appends a node with the element type of `like`.
    fn add(&mut self, op: Op, like: Value, shape: &[usize]) -> Value {
        let kind = self.program[like].kind;
        self.push(Node {
            op,
            kind,
            shape: shape.to_vec(),
            block: self.block,
        })
    }

    fn view(
        &mut self,
        source: Value,
        axes: Vec<AxisMap>,
        purpose: Purpose,
        shape: &[usize],
    ) -> Value {
        self.add(
            Op::View(View {
                source,
                axes,
                purpose,
            }),
            source,
            shape,
        )
    }

    fn uniform(&mut self, number: usize, like: Value, shape: &[usize]) -> Value {
        let scalar = Scalar::of(self.program[like].kind, number as f64);
        let literal = self.add(Op::Literal(scalar), like, &[]);
        self.view(literal, Vec::new(), Purpose::Broadcast, shape)
    }

    fn binary(&mut self, binary: Binary, left: Value, right: Value) -> Value {
        let shape = self.program[left].shape.clone();
        self.add(
            Op::Map(Function::Binary(binary), vec![left, right]),
            left,
            &shape,
        )
    }

    /// A new value that takes the place of `node`, if a rule applies.
    fn unroll(&mut self, node: &Node) -> Option<Value> {
        let Op::Reduce {
            reduction,
            source,
            axis: Some(axis),
        } = node.op
        else {
            return None;
        };
        let shape = self.program[source].shape.clone();
        if shape.len() < 3 || self.program[source].len() < LARGE {
            return None;
        }
        if SHORT.contains(&shape[axis]) {
            return (self.expansions.contains(source)).then(|| self.fold(reduction, source, axis));
        }
        let short = shape
            .iter()
            .rposition(|len| *len > 1 && SHORT.contains(len))?;
        self.follows_unrolled[source.0].then(|| self.split(reduction, source, [axis, short]))
    }

    /// The reduction as a chain of elementwise operations.
    fn fold(&mut self, reduction: Reduction, source: Value, axis: usize) -> Value {
        let len = self.program[source].shape[axis];
        let shape = without(&self.program[source].shape, axis);
        let (join, mut total) = match reduction {
            Reduction::Sum | Reduction::Mean => (Binary::Add, self.uniform(0, source, &shape)),
            Reduction::Min => (Binary::Min, self.component(source, axis, 0, 0)),
            Reduction::Max => (Binary::Max, self.component(source, axis, 0, 0)),
        };
        for index in 0..len {
            let component = self.component(source, axis, index, 0);
            total = self.binary(join, total, component);
        }
        if reduction == Reduction::Mean {
            let count = self.uniform(len, source, &shape);
            total = self.binary(Binary::Div, total, count);
        }
        self.follows_unrolled[total.0] = true;
        total
    }

    /// One reduction along `axis` for each index along `short`, stacked.
    fn split(&mut self, reduction: Reduction, source: Value, [axis, short]: [usize; 2]) -> Value {
        let shape = without(&self.program[source].shape, axis);
        let (axis, kept) = (
            axis - usize::from(short < axis),
            short - usize::from(axis < short),
        );
        let mut thin = shape.clone();
        thin[kept] = 1;
        let mut stacked = self.uniform(0, source, &shape);
        for index in 0..shape[kept] {
            let source = self.component(source, short, index, 0);
            let op = Op::Reduce {
                reduction,
                source,
                axis: Some(axis),
            };
            let part = self.add(op, source, &without(&shape, kept));
            let axes = (0..shape.len()).filter(|&other| other != kept);
            let patch = self.view(
                part,
                axes.map(AxisMap::Same).collect(),
                Purpose::Slice,
                &thin,
            );
            let mut region = vec![Span { start: 0, step: 1 }; shape.len()];
            region[kept].start = index;
            stacked = self.add(
                Op::Overlay {
                    base: stacked,
                    patch,
                    region,
                },
                source,
                &shape,
            );
        }
        stacked
    }

    /// `value` at `index` along `axis`, computed from the matching components of its operands.
    fn component(&mut self, value: Value, axis: usize, index: usize, depth: usize) -> Value {
        let key = (self.block, value, axis, index);
        if let Some(&known) = self.components.get(&key) {
            return known;
        }
        let node = self.program[value].clone();
        let shape = without(&node.shape, axis);
        let opens = depth < MAX_DEPTH
            && (self.expansions.contains(value) || self.follows_unrolled[value.0]);
        let lower = |other: usize| other - usize::from(other > axis);
        let component = match node.op {
            Op::Map(function, mut operands) if opens => {
                for operand in &mut operands {
                    *operand = self.component(*operand, axis, index, depth + 1);
                }
                self.add(Op::Map(function, operands), value, &shape)
            }
            Op::View(view) if opens => {
                let (mut source, mut axes) = (view.source, Vec::new());
                for map in view.axes {
                    let along = axes.len();
                    match map {
                        AxisMap::Same(other) if other == axis => {
                            source = self.component(source, along, index, depth + 1);
                        }
                        AxisMap::Stepped {
                            axis: other,
                            start,
                            step,
                        } if other == axis => {
                            let index = start.wrapping_add_signed(step * index as isize);
                            source = self.component(source, along, index, depth + 1);
                        }
                        AxisMap::Same(other) => axes.push(AxisMap::Same(lower(other))),
                        AxisMap::Stepped { axis, start, step } => {
                            axes.push(AxisMap::Stepped {
                                axis: lower(axis),
                                start,
                                step,
                            });
                        }
                        AxisMap::Fixed(_) => axes.push(map),
                    }
                }
                self.view(source, axes, view.purpose, &shape)
            }
            _ => {
                let mut axes: Vec<_> = (0..shape.len()).map(AxisMap::Same).collect();
                axes.insert(axis, AxisMap::Fixed(index));
                self.view(value, axes, Purpose::Slice, &shape)
            }
        };
        self.components.insert(key, component);
        component
    }
}

fn without(shape: &[usize], axis: usize) -> Vec<usize> {
    [&shape[..axis], &shape[axis + 1..]].concat()
}
