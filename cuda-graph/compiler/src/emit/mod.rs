//! Writes the CUDA source of each kernel, and lists its arguments.
//!
//! Every size, offset and literal is an argument, so the text depends only on the program's
//! structure and serves as the cache key. Nothing that a user wrote appears in it.

mod expression;
mod indexing;
mod kernel;
mod rows;
mod sweep;

pub(crate) use self::expression::call;
pub(crate) use self::indexing::stages;
pub(crate) use self::kernel::{Operations, reducer, type_name};
pub(crate) use self::sweep::fused;
use crate::program::{Program, Value};

/// The size of every block.
pub const THREADS: usize = 256;

/// The most tickets that one kernel can use. A ticket counts how many blocks of a group have
/// finished, so that the last of them can join their results.
pub(crate) const TICKETS: usize = 1024;

/// The element types and their functions, for handwritten kernels too.
pub const ELEMENTS: &str = include_str!("elements.cu");

/// The largest grid that a launch takes along its first dimension.
const MAX_BLOCKS: usize = i32::MAX as usize;

/// An index into a plan's regions of memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Slot(pub usize);

#[derive(Clone, Copy, Debug)]
pub enum Argument {
    Read(Slot),
    Write(Slot),
    Bits32(u32),
    Bits64(u64),
    LoopHandle,
}

/// The width of indices, which all kernels of a program share.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Dialect {
    Narrow,
    Wide,
}

impl Dialect {
    /// Leaves 32-bit indices room for a grid's stride, and for telling negative offsets apart.
    const NARROW_LIMIT: usize = 1 << 30;

    pub fn of(program: &Program) -> Self {
        let fits = program
            .nodes
            .iter()
            .all(|node| node.len() <= Self::NARROW_LIMIT);
        if fits { Self::Narrow } else { Self::Wide }
    }

    /// A translation unit with these kernels.
    pub fn module<'a>(self, kernels: impl IntoIterator<Item = &'a Source>) -> String {
        let wide = u8::from(self == Self::Wide);
        let head = format!(
            "#define THREADS {THREADS}\n#define WIDE {wide}\n\n{}",
            [
                ELEMENTS,
                include_str!("prelude.cu"),
                include_str!("rows.cu"),
                include_str!("indexing.cu")
            ]
            .join("\n")
        );
        kernels
            .into_iter()
            .fold(head, |text, kernel| text + "\n" + &kernel.text)
    }
}

#[derive(Clone, Debug)]
pub struct Source {
    pub name: String,
    pub text: String,
}

#[derive(Debug)]
pub(crate) struct Generated {
    pub source: Source,
    pub grid: (u32, u32),
    pub arguments: Vec<Argument>,
}

/// Where a kernel finds its arrays, and gets memory for its own use.
pub(crate) trait Memory {
    fn slot(&self, value: Value) -> Slot;
    fn scratch(&mut self, bytes: usize) -> Slot;
    fn tickets(&mut self) -> Slot;
}

/// What a kernel must know of the loop whose body it is directly in.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Pass {
    /// The kernel that stores this value also hands it to the while node.
    pub again: Option<Value>,
    /// Whether kernels take a flag that can turn them off.
    pub skippable: bool,
    /// That flag. Without one they always run.
    pub only_if: Option<Slot>,
}

/// A null pointer stands for a flag that is not given.
fn optional(flag: Option<Slot>) -> Argument {
    flag.map_or(Argument::Bits64(0), Argument::Read)
}

/// The kernel that copies loop state. For a loop whose body is emitted twice, `flags` tell whether
/// the loop was entered, and whether the first half of its last pass asked to go on.
pub(crate) fn copy_state(
    from: Slot,
    to: Slot,
    bytes: usize,
    flags: Option<[Slot; 2]>,
) -> Generated {
    let flag = |index: usize| optional(flags.map(|flags| flags[index]));
    Generated {
        source: Source {
            name: "copy_state".into(),
            text: include_str!("copy_state.cu").into(),
        },
        grid: (bytes.div_ceil(16 * THREADS).clamp(1, 4096) as u32, 1),
        arguments: vec![
            Argument::Read(from),
            Argument::Write(to),
            Argument::Bits64(bytes as u64),
            flag(0),
            flag(1),
        ],
    }
}
