//! Builds a program without control flow, whose sizes may change from call to call.
//!
//! Arrays are treated like flat memory: only an operand's elements in row-major order matter, and
//! it is reshaped to whatever its user needs.

use super::{Block, BlockId, Factor, Function, Node, Op, Program, Reduction, Value};
use crate::element::{Kind, Scalar};
use crate::size::Size;

impl<S> Default for Program<S> {
    fn default() -> Self {
        Self {
            nodes: Vec::new(),
            blocks: vec![Block::default()],
            inputs: Vec::new(),
        }
    }
}

/// The strides of an array that lies in row-major order.
pub fn dense_strides(shape: &[Size]) -> Vec<Size> {
    (1..=shape.len())
        .map(|axis| shape[axis..].iter().product())
        .collect()
}

impl Node<Size> {
    pub fn count(&self) -> Size {
        self.shape.iter().product()
    }
}

impl Program<Size> {
    pub fn push(&mut self, op: Op<Size>, kind: Kind, shape: &[Size]) -> Value {
        self.nodes.push(Node {
            op,
            kind,
            shape: shape.into(),
            block: BlockId::ROOT,
        });
        Value(self.nodes.len() - 1)
    }

    pub fn input(&mut self, kind: Kind, count: Size) -> Value {
        let input = self.push(Op::Input(self.inputs.len()), kind, &[count]);
        self.inputs.push(input);
        input
    }

    /// `value` may be any value, also one that is an input or an output already.
    pub fn output(&mut self, value: Value) {
        let copy = self.push(Op::Reshape(value), self[value].kind, &[self[value].count()]);
        self.blocks[BlockId::ROOT.0].results.push(copy);
    }

    pub fn literal(&mut self, kind: Kind, number: f64) -> Value {
        self.push(Op::Literal(Scalar::of(kind, number)), kind, &[])
    }

    /// A scalar with these bits.
    pub fn bits(&mut self, kind: Kind, bits: &Size) -> Value {
        let op = match bits.known() {
            Some(bits) => Op::Literal(Scalar::from_bits(kind, bits.cast_unsigned())),
            None => Op::Bits(bits.clone()),
        };
        self.push(op, kind, &[])
    }

    pub fn strided(
        &mut self,
        source: Value,
        offset: Size,
        shape: &[Size],
        strides: &[Size],
    ) -> Value {
        let op = Op::Strided {
            source,
            offset,
            strides: strides.into(),
        };
        self.push(op, self[source].kind, shape)
    }

    /// `value` reshaped to `shape`, or broadcast to it if it is a scalar.
    pub fn shaped(&mut self, value: Value, shape: &[Size]) -> Value {
        match &self[value].shape[..] {
            own if own == shape => value,
            [] => self.strided(value, 0.into(), shape, &vec![0.into(); shape.len()]),
            _ => self.push(Op::Reshape(value), self[value].kind, shape),
        }
    }

    /// The operands that are not scalars have equally many elements.
    pub fn map(&mut self, function: Function, kind: Kind, operands: &[Value]) -> Value {
        let mut shapes = operands.iter().map(|&operand| &self[operand].shape);
        let shape = shapes
            .find(|shape| !shape.is_empty())
            .cloned()
            .unwrap_or_default();
        let operands = operands
            .iter()
            .map(|&operand| self.shaped(operand, &shape))
            .collect();
        self.push(Op::Map(function, operands), kind, &shape)
    }

    pub fn cast(&mut self, value: Value, kind: Kind) -> Value {
        match self[value].kind == kind {
            true => value,
            false => self.map(Function::Cast, kind, &[value]),
        }
    }

    /// Joins each of the `rows` rows of the parts, which come with their widths.
    pub fn concatenate(&mut self, rows: &Size, parts: &[(Value, Size)]) -> Value {
        let width = (parts.iter()).fold(Size::default(), |sum, (_, width)| sum + width);
        let shaped =
            |(part, width): &(Value, Size)| self.shaped(*part, &[rows.clone(), width.clone()]);
        let op = Op::Concatenate(parts.iter().map(shaped).collect());
        self.push(op, self[parts[0].0].kind, &[rows.clone(), width])
    }

    pub fn reduce_rows(&mut self, reduction: Reduction, source: Value, shape: &[Size; 2]) -> Value {
        let op = Op::Reduce {
            reduction,
            source: self.shaped(source, shape),
            axis: Some(1),
        };
        self.push(op, self[source].kind, &shape[..1])
    }

    /// The factors are [`Op::Strided`] with three axes, in a layout that cuBLAS can read.
    pub fn dot(&mut self, left: Value, right: Value) -> Value {
        let shape = [&self[left].shape[..2], &self[right].shape[2..]].concat();
        let factors = [left, right].map(|value| Factor {
            value,
            transposed: false,
        });
        self.push(Op::Dot(factors), self[left].kind, &shape)
    }

    /// The program of one call, for the evaluator.
    pub fn at(&self, symbols: &[i64]) -> Program {
        // A negative stride wraps, as the evaluator expects.
        let number = |size: &Size| size.at(symbols) as usize;
        let numbers = |sizes: &[Size]| sizes.iter().map(number).collect();
        let node = |node: &Node<Size>| Node {
            op: match node.op.clone() {
                Op::Bits(bits) => Op::Literal(Scalar::from_bits(node.kind, number(&bits) as u64)),
                Op::Strided {
                    source,
                    offset,
                    strides,
                } => Op::Strided {
                    source,
                    offset: number(&offset),
                    strides: numbers(&strides),
                },
                Op::Input(index) => Op::Input(index),
                Op::Literal(scalar) => Op::Literal(scalar),
                Op::Iota => Op::Iota,
                Op::Map(function, operands) => Op::Map(function, operands),
                Op::Reshape(source) => Op::Reshape(source),
                Op::Concatenate(parts) => Op::Concatenate(parts),
                Op::Dot(factors) => Op::Dot(factors),
                Op::Gather {
                    source,
                    indices,
                    axis,
                } => Op::Gather {
                    source,
                    indices,
                    axis,
                },
                Op::Reduce {
                    reduction,
                    source,
                    axis,
                } => Op::Reduce {
                    reduction,
                    source,
                    axis,
                },
                op => unreachable!("{op:?} needs known sizes"),
            },
            kind: node.kind,
            shape: numbers(&node.shape),
            block: node.block,
        };
        Program {
            nodes: self.nodes.iter().map(node).collect(),
            blocks: self.blocks.clone(),
            inputs: self.inputs.clone(),
        }
    }
}
