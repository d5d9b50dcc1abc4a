//! What tracing produces and both backends consume: nodes in single assignment, in nested blocks.
//!
//! A node comes after its operands, and a control node after all nodes of its blocks. Broadcasting
//! is explicit, so the operands of an elementwise node have that node's shape.

mod build;
mod text;

use std::ops::Index;

pub use self::build::dense_strides;
use crate::element::{Kind, Scalar};
use crate::host::HostArray;

/// The position of a node in [`Program::nodes`], and the array that it yields.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Value(pub usize);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct BlockId(pub usize);

impl BlockId {
    pub const ROOT: Self = Self(0);
}

/// `S` is the type of sizes: numbers, or [polynomials](crate::size::Size) if they may change.
#[derive(Clone, Debug)]
pub struct Program<S = usize> {
    pub nodes: Vec<Node<S>>,
    pub blocks: Vec<Block>,
    pub inputs: Vec<Value>,
}

#[derive(Clone, Debug, Default)]
pub struct Block {
    /// Distinct values that this block computes itself, so each can be written straight to its
    /// destination.
    pub results: Vec<Value>,
    /// The control node that runs this block. The root has none.
    pub owner: Option<Value>,
}

#[derive(Clone, Debug)]
pub struct Node<S = usize> {
    pub op: Op<S>,
    pub kind: Kind,
    pub shape: Vec<S>,
    pub block: BlockId,
}

#[derive(Clone, Debug)]
pub enum Op<S = usize> {
    Input(usize),
    /// An array of a loop's state, at the start of a pass.
    State,
    Literal(Scalar),
    /// A scalar whose bits change from call to call.
    Bits(S),
    Constant(HostArray),
    /// Each element is its position in row-major order, converted as by `as`.
    Iota,
    Map(Function, Vec<Value>),
    View(View),
    /// The same elements in row-major order.
    Reshape(Value),
    /// For each index, the element of `source` at `offset + Σ index * stride` in row-major order.
    Strided {
        source: Value,
        offset: S,
        strides: Vec<S>,
    },
    /// Matrices with equally many rows, side by side.
    Concatenate(Vec<Value>),
    /// `base`, with `patch` in place of a region. Assignment, padding and concatenation are this.
    Overlay {
        base: Value,
        patch: Value,
        region: Vec<Span>,
    },
    /// The parts of `source` at `indices` along `axis`, which is not empty. The axes of `indices`
    /// take its place. An index out of range stands for 0.
    Gather {
        source: Value,
        indices: Value,
        axis: usize,
    },
    /// `base`, with `patch` as its part at the scalar `index` along `axis`. An index out of range
    /// changes nothing.
    Put {
        /// A copy that nothing else reads, so the patch is written into its memory.
        base: Value,
        /// The part's elements in row-major order, in any shape but a scalar's.
        patch: Value,
        index: Value,
        axis: usize,
    },
    /// `base`, with each part of `updates` along `axis` added to the part that the vector `indices`
    /// names. An index out of range adds nothing.
    ScatterAdd {
        base: Value,
        indices: Value,
        updates: Value,
        axis: usize,
    },
    /// The sums so far along `axis`.
    Cumsum {
        source: Value,
        axis: usize,
    },
    /// Without an axis, reduces the whole array.
    Reduce {
        reduction: Reduction,
        source: Value,
        axis: Option<usize>,
    },
    /// A matrix times a matrix or a vector, none of them empty. Two matrices can have the same
    /// leading axes, for a product at each position of those.
    Dot([Factor; 2]),
    Loop(Loop),
    /// Runs the first block if `predicate` holds, or else the second.
    Branch {
        predicate: Value,
        blocks: [BlockId; 2],
    },
    /// One result of a loop or a branch, which yield no array themselves.
    Outcome {
        control: Value,
        index: usize,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Function {
    /// Conversion to the node's element type. Within one type it is a copy.
    Cast,
    Select,
    /// `a * b + c` of floats, rounded once.
    MulAdd,
    Neg,
    Abs,
    Math(Math),
    Binary(Binary),
    Compare(Compare),
}

/// A function of one float.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Math {
    Floor,
    Ceil,
    Round,
    Trunc,
    Signum,
    Sqrt,
    Rsqrt,
    Cbrt,
    Exp,
    Exp2,
    ExpM1,
    Ln,
    Log2,
    Log10,
    Ln1p,
    Sin,
    Cos,
    Tan,
    Asin,
    Acos,
    Atan,
    Sinh,
    Cosh,
    Tanh,
    Asinh,
    Acosh,
    Atanh,
    Erf,
    /// The standard normal distribution function.
    NormCdf,
}

/// On masks, `Min` is "and" and `Max` is "or".
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Binary {
    Add,
    Sub,
    Mul,
    Div,
    Rem,
    Min,
    Max,
    /// Of floats. Unlike `Min` and `Max`, these two pass over a NaN.
    MinNumber,
    MaxNumber,
    Pow,
    Atan2,
    Hypot,
    BitAnd,
    BitOr,
    BitXor,
    /// A shift takes its count modulo the width.
    Shl,
    Shr,
    /// Of two `i64`s: the first 64 bits of Philox-4x32-10 for this key and counter.
    Philox,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Compare {
    Lt,
    Le,
    Gt,
    Ge,
    Eq,
    Ne,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Reduction {
    Sum,
    Mean,
    Min,
    Max,
}

/// A slice, a permutation of axes or a broadcast.
#[derive(Clone, Debug)]
pub struct View {
    pub source: Value,
    /// How to index each axis of the source.
    pub axes: Vec<AxisMap>,
    pub purpose: Purpose,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    Slice,
    Transpose,
    Broadcast,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AxisMap {
    Fixed(usize),
    /// The index along this axis of the view.
    Same(usize),
    /// `start + step * i`, for the index `i` along `axis` of the view.
    Stepped {
        axis: usize,
        start: usize,
        step: isize,
    },
}

/// The indices `start + step * i` of an axis, for each index `i` of the patch along it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Span {
    pub start: usize,
    pub step: usize,
}

#[derive(Clone, Copy, Debug)]
pub struct Factor {
    pub value: Value,
    /// Whether its last two axes are swapped.
    pub transposed: bool,
}

/// `if enter { do { state = body.results } while again }`
#[derive(Clone, Debug)]
pub struct Loop {
    /// Copies that nothing else reads, so the loop may overwrite them.
    pub initial: Vec<Value>,
    pub enter: Value,
    pub state: Vec<Value>,
    pub body: BlockId,
    /// A copy in `body`, so a kernel of the body itself computes it.
    pub again: Value,
}

impl<S> Op<S> {
    /// Visits every value that the operation names.
    pub(crate) fn for_each_value(&mut self, visit: impl FnMut(&mut Value)) {
        let values = match self {
            Self::Input(_) | Self::State | Self::Iota => Vec::new(),
            Self::Literal(_) | Self::Bits(_) | Self::Constant(_) => Vec::new(),
            Self::Map(_, operands) | Self::Concatenate(operands) => operands.iter_mut().collect(),
            Self::View(View { source, .. })
            | Self::Reshape(source)
            | Self::Strided { source, .. }
            | Self::Cumsum { source, .. }
            | Self::Reduce { source, .. } => vec![source],
            Self::Gather {
                source, indices, ..
            } => vec![source, indices],
            Self::Put {
                base, patch, index, ..
            } => vec![base, patch, index],
            Self::ScatterAdd {
                base,
                indices,
                updates,
                ..
            } => vec![base, indices, updates],
            Self::Overlay { base, patch, .. } => vec![base, patch],
            Self::Dot([left, right]) => vec![&mut left.value, &mut right.value],
            Self::Loop(Loop {
                initial,
                enter,
                state,
                again,
                ..
            }) => initial
                .iter_mut()
                .chain(state)
                .chain([enter, again])
                .collect(),
            Self::Branch { predicate, .. } => vec![predicate],
            Self::Outcome { control, .. } => vec![control],
        };
        values.into_iter().for_each(visit);
    }
}

impl Node {
    pub fn len(&self) -> usize {
        self.shape.iter().product()
    }

    pub fn is_empty(&self) -> bool {
        self.shape.contains(&0)
    }

    pub fn bytes(&self) -> usize {
        self.len() * self.kind.bytes()
    }

    pub fn is_scalar(&self) -> bool {
        self.shape.is_empty()
    }

    pub(crate) fn is_whole_reduction(&self) -> bool {
        matches!(self.op, Op::Reduce { axis: None, .. })
    }
}

impl<S> Program<S> {
    pub fn values(&self) -> impl DoubleEndedIterator<Item = Value> + use<S> {
        (0..self.nodes.len()).map(Value)
    }

    pub fn outputs(&self) -> &[Value] {
        &self[BlockId::ROOT].results
    }

    /// The values that `value` reads. For a control node they include what its blocks yield.
    pub fn operands(&self, value: Value) -> Vec<Value> {
        match &self[value].op {
            Op::Input(_) | Op::State | Op::Iota => Vec::new(),
            Op::Literal(_) | Op::Bits(_) | Op::Constant(_) => Vec::new(),
            Op::Map(_, operands) | Op::Concatenate(operands) => operands.clone(),
            Op::View(View { source, .. }) | Op::Reshape(source) | Op::Reduce { source, .. } => {
                vec![*source]
            }
            Op::Overlay { base, patch, .. } => vec![*base, *patch],
            Op::Gather {
                source, indices, ..
            } => vec![*source, *indices],
            Op::Put {
                base, patch, index, ..
            } => vec![*base, *patch, *index],
            Op::ScatterAdd {
                base,
                indices,
                updates,
                ..
            } => vec![*base, *indices, *updates],
            Op::Cumsum { source, .. } | Op::Strided { source, .. } => vec![*source],
            Op::Dot([left, right]) => vec![left.value, right.value],
            Op::Loop(Loop {
                initial,
                enter,
                body,
                again,
                ..
            }) => [initial, &self[*body].results, &[*enter, *again][..]].concat(),
            Op::Branch {
                predicate,
                blocks: [then, otherwise],
            } => [
                &[*predicate][..],
                &self[*then].results,
                &self[*otherwise].results,
            ]
            .concat(),
            Op::Outcome { control, .. } => vec![*control],
        }
    }

    /// The outcomes of a control node, which follow it directly.
    pub fn outcomes(&self, control: Value) -> impl Iterator<Item = Value> {
        let is_outcome = |value: &Value| matches!(self[*value].op, Op::Outcome { .. });
        (control.0 + 1..self.nodes.len())
            .map(Value)
            .take_while(is_outcome)
    }

    /// The control node in `outer` that encloses `inner`, if there is one.
    pub fn enclosing(&self, mut inner: BlockId, outer: BlockId) -> Option<Value> {
        loop {
            let owner = self[inner].owner?;
            inner = self[owner].block;
            if inner == outer {
                return Some(owner);
            }
        }
    }

    /// The first value that has the elements of `value`, in whatever shape.
    pub fn without_reshapes(&self, mut value: Value) -> Value {
        while let Op::Reshape(source) = self[value].op {
            value = source;
        }
        value
    }

    /// The value that `value` merely copies, if it does.
    pub(crate) fn copied_from(&self, value: Value) -> Option<Value> {
        match &self[value].op {
            Op::Map(Function::Cast, operands) if self[operands[0]].kind == self[value].kind => {
                Some(operands[0])
            }
            _ => None,
        }
    }
}

impl<S> Index<Value> for Program<S> {
    type Output = Node<S>;

    fn index(&self, value: Value) -> &Node<S> {
        &self.nodes[value.0]
    }
}

impl<S> Index<BlockId> for Program<S> {
    type Output = Block;

    fn index(&self, block: BlockId) -> &Block {
        &self.blocks[block.0]
    }
}
