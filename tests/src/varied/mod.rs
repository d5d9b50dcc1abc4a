//! Seeded candle programs, of every type and of all the operations that the optimiser knows.
//!
//! A program has one input, of which one axis may change its length from call to call. It takes its
//! other operands from [`Weights`]. It has no discontinuity that a rounding error can flip, so the
//! same program in f64 on the CPU is its [`Reference`].

mod generate;
mod machine;
mod reference;
mod weights;

use std::fmt;

use candle_core::DType;

pub use machine::Machine;
pub use reference::{Reference, Series, observe};
pub use weights::Weights;

/// No value of a program has more elements.
const LARGEST: usize = 1 << 14;
/// Enough for `Graphed` to get as far as a replay.
const CALLS_PER_LENGTH: usize = 4;

/// Its values are numbered: first the input, and then the result of each instruction.
#[derive(Clone, Debug)]
pub struct Program {
    seed: u64,
    dtype: DType,
    /// The shapes that the input has in turn.
    shapes: Vec<Vec<usize>>,
    instructions: Vec<Instruction>,
    outputs: Vec<usize>,
}

#[derive(Clone, Debug)]
struct Instruction {
    op: Op,
    /// The value that it works on.
    x: usize,
    /// Where its weights start, in elements.
    offset: usize,
    /// The type of its result, and the shape in the first call.
    result: (DType, Vec<usize>),
}

#[derive(Clone, Copy, Debug)]
enum Op {
    Unary(Unary),
    Affine(f64, f64),
    Binary(Binary, Operand),
    Compare(Compare, Operand),
    /// Takes the operand where a condition of this type is zero.
    Where(Operand, Operand, DType),
    Cast(DType),
    Transpose(usize, usize),
    Narrow {
        axis: usize,
        margins: [usize; 2],
    },
    Last {
        axis: usize,
    },
    Broadcast {
        axis: usize,
        len: usize,
    },
    /// Joins an axis with the next.
    Merge {
        axis: usize,
    },
    Split {
        axis: usize,
        parts: usize,
    },
    Cat {
        axis: usize,
        other: Operand,
        is_first: bool,
        repeats: bool,
    },
    Pad {
        axis: usize,
        margins: [usize; 2],
        with_zeros: bool,
    },
    IndexSelect {
        axis: usize,
        picks: usize,
        dtype: DType,
        is_uploaded: bool,
    },
    /// `axes` has a bit for each.
    Reduce {
        reduction: Reduction,
        axes: u8,
        keeps_axes: bool,
    },
    Softmax,
    RmsNorm,
    LayerNorm,
    Rope {
        rope: Rope,
        is_batched: bool,
    },
    /// Over all axes but the first two.
    Conv {
        channels: usize,
        window: [usize; 2],
        padding: usize,
        stride: usize,
        dilation: usize,
    },
    Pool {
        is_max: bool,
        window: [usize; 2],
        stride: [usize; 2],
    },
    Matmul {
        factor: Factor,
        columns: usize,
        is_transposed: bool,
    },
    Attention(Attention),
    /// Writes into a tensor that outlives the call, and gives what that holds before or after.
    SliceSet {
        axis: usize,
        margins: [usize; 2],
        reads_first: bool,
    },
}

/// A second operand, which is broadcast to the shape of the first.
#[derive(Clone, Copy, Debug)]
enum Operand {
    Value(usize),
    /// `repeated` has a bit for each axis of length 1.
    Weights {
        repeated: u8,
        is_transposed: bool,
    },
    Scalar(f64),
    Ones,
}

/// Those with a pole or a limited domain are given a safe argument.
#[derive(Clone, Copy, Debug)]
enum Unary {
    Neg,
    Abs,
    Relu,
    Floor,
    Ceil,
    Sign,
    Sqr,
    Sqrt,
    Recip,
    Exp,
    Log,
    Power,
    Sin,
    Cos,
    Tanh,
    Erf,
    Gelu,
    GeluErf,
    Silu,
    Sigmoid,
    Elu,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Binary {
    Add,
    Sub,
    Mul,
    Div,
    Min,
    Max,
}

#[derive(Clone, Copy, Debug)]
enum Compare {
    Eq,
    Ne,
    Lt,
    Le,
    Gt,
    Ge,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Reduction {
    Sum,
    Mean,
    Min,
    Max,
}

#[derive(Clone, Copy, Debug)]
enum Rope {
    Halves,
    Interleaved,
    ByToken,
}

/// What a matrix is multiplied by.
#[derive(Clone, Copy, Debug)]
enum Factor {
    /// One matrix for the whole batch.
    Shared,
    SharedWithBias,
    /// Two shared matrices, of whose products one gates the other.
    Gated,
    /// A matrix for each member of the batch.
    Batched,
    Itself,
}

/// Takes its queries, keys and values from the heads of one tensor.
#[derive(Clone, Copy, Debug)]
struct Attention {
    /// How many heads share their keys.
    repeats: usize,
    repeats_by_cat: bool,
    /// How many keys come before the new ones.
    cached: usize,
    has_one_query: bool,
    mask: Mask,
    is_in_f32: bool,
}

#[derive(Clone, Copy, Debug)]
enum Mask {
    None,
    /// Weights, which are added to the scores of all heads and queries.
    Bias,
    /// Causal, and added to the scores.
    Added,
    /// Causal, and put in the place of scores.
    Filled,
}

impl Program {
    /// How many calls it is tested with. It ends with the shape that it began with.
    pub fn calls(&self) -> usize {
        CALLS_PER_LENGTH * self.lengths() + 1
    }

    /// How many shapes its input has.
    pub fn lengths(&self) -> usize {
        self.shapes.len()
    }

    /// The type of each value.
    pub fn dtypes(&self) -> impl Iterator<Item = DType> {
        (0..=self.instructions.len()).map(|value| self.dtype_of(value))
    }

    fn dtype_of(&self, value: usize) -> DType {
        value
            .checked_sub(1)
            .map_or(self.dtype, |number| self.instructions[number].result.0)
    }
}

impl fmt::Display for Program {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self {
            seed,
            dtype,
            shapes,
            outputs,
            ..
        } = self;
        writeln!(f, "seed {seed}\n  v0: {dtype:?} {shapes:?}")?;
        for (
            number,
            Instruction {
                op,
                x,
                offset,
                result: (dtype, shape),
            },
        ) in (1..).zip(&self.instructions)
        {
            writeln!(
                f,
                "  v{number}: {dtype:?} {shape:?} = {op:?} of v{x}, weights at {offset}"
            )?;
        }
        write!(f, "  outputs {outputs:?}")
    }
}
