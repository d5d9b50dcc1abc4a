//! A random program, as plain data.
//!
//! A step works on a few registers, each a matrix of f32. Every instruction accepts operands of any
//! shape and layout, so any part of a program is a program too.

pub const REGISTERS: usize = 5;
pub const INPUTS: usize = 3;
/// Tensors that the step holds from call to call, and may change in place.
pub const STATES: usize = 2;
/// Places where a step can leave a tensor for later steps.
pub const SLOTS: usize = 3;
pub const STEPS: usize = 16;
/// From this step on, each input comes from its second source.
pub const SWITCH: usize = 10;

#[derive(Clone, Debug)]
pub struct Program {
    pub seed: u64,
    /// The shape of the states, and of the tensors that the inputs are views of.
    pub shape: (usize, usize),
    /// Whether fresh inputs get one more row at each step.
    pub grows: bool,
    pub inputs: [Input; INPUTS],
    pub instructions: Vec<Instruction>,
    pub reading: Reading,
}

impl Program {
    pub fn needs_the_host(&self) -> bool {
        (self.instructions.iter()).any(|instruction| matches!(instruction.op, Op::Read | Op::Wait))
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Input {
    /// Before step [`SWITCH`], and from it on.
    pub sources: [Source; 2],
    pub view: View,
}

/// The tensor that an input is a view of.
#[derive(Clone, Copy, Debug)]
pub enum Source {
    /// A new one for each call.
    Fresh {
        is_variable: bool,
    },
    /// One for all calls, which the caller overwrites now and then.
    Same {
        is_variable: bool,
    },
    /// That of this earlier input.
    Input(usize),
    State(usize),
}

#[derive(Clone, Copy, Debug)]
pub enum View {
    Whole,
    Transposed,
    /// All but the first row: contiguous, at an offset.
    LaterRows,
    /// Every second column, from this one. The two such views share no element.
    Columns(usize),
    /// One row, with a stride of 0.
    Broadcast,
    /// All but one row, at an offset that alternates from step to step.
    Sliding,
}

/// When and where the results of a step are read.
#[derive(Clone, Copy, Debug)]
pub enum Reading {
    AtOnce,
    /// After the last step, so that steps overlap and an overwritten result is found.
    AtTheEnd,
    /// At once, by another thread, which also drops them. Nothing synchronises first.
    OnAnotherThread,
}

/// Replaces register `target` by `op` of it and register `other`.
#[derive(Clone, Copy, Debug)]
pub struct Instruction {
    pub op: Op,
    pub target: usize,
    pub other: usize,
    /// It runs only in steps whose number is a multiple of this.
    pub period: usize,
}

#[derive(Clone, Copy, Debug)]
pub enum Op {
    Cosine,
    Affine(f64),
    Add,
    Multiply,
    Select,
    /// Selects the larger operand. Unlike `Select`, it does not turn a rounding error into a jump.
    Larger,
    Softmax,
    /// Subtracts the means along this dimension.
    Centre(usize),
    /// To bf16 and back.
    Round,
    Concatenate(usize),
    Product {
        columns: usize,
        is_transposed: bool,
        is_half: bool,
    },
    /// Up to 8 rows take one kernel, and more rows another.
    QuantizedProduct {
        rows: usize,
        weights: usize,
    },
    /// Adds a gradient by this input, if it is a variable.
    Gradient(usize),
    /// Goes through a temporary of this many rows of 4 KiB.
    Temporary(usize),

    Transpose,
    Narrow(usize),
    Broadcast(usize),
    Reshape,
    /// Makes the target another name for `other`.
    Alias,
    LoadInput(usize),
    LoadState(usize),

    /// Copies `other` over half of the target along this dimension, in place.
    Write(usize),
    /// The same into this state.
    WriteState(usize),
    /// Sets one row or column of the target, in place.
    Fill(usize),
    Upload {
        shape: (usize, usize),
        seed: u64,
    },
    Draw {
        shape: (usize, usize),
        is_normal: bool,
    },

    /// Reads an element to the host, and adds it as a scalar.
    Read,
    Wait,

    /// Adds a host scalar that changes at each step.
    AddStepNumber,
    /// Uploads other values at each step, and more of them.
    UploadForStep(usize),
    Keep(usize),
    Recall(usize),
    Forget(usize),
    /// Appends a row to this slot, as to a key-value cache, and gives all of it.
    Append(usize),
}
