//! A kernel's parameter list, and the frame around its body.

use std::collections::HashMap;
use std::fmt::Display;
use std::hash::{DefaultHasher, Hash, Hasher};

use super::{Argument, Dialect, Generated, Memory, Pass, Source, optional};
use crate::element::{Kind, Scalar};
use crate::program::{Reduction, Value};
use crate::schedule::Schedule;

pub(crate) fn type_name(kind: Kind) -> &'static str {
    match kind {
        Kind::F16 => "f16",
        Kind::BF16 => "bf16",
        Kind::F32 => "f32",
        Kind::F64 => "f64",
        Kind::U8 => "u8",
        Kind::U32 => "u32",
        Kind::I32 => "i32",
        Kind::I64 => "i64",
        Kind::Bool => "mask",
    }
}

/// The prelude's struct for a reduction.
pub(crate) fn reducer(reduction: Reduction, kind: Kind) -> String {
    format!("{reduction:?}<{}>", type_name(kind))
}

/// What a parameter means: its role, the value or class that it describes, and an axis.
/// Parameters are shared by meaning and never by value, which would tie the text to the sizes.
type Meaning = (&'static str, usize, usize);

pub(super) struct Parameters<'a> {
    pub(super) schedule: &'a Schedule<'a>,
    dialect: Dialect,
    memory: &'a mut dyn Memory,
    names: HashMap<Meaning, String>,
    declarations: Vec<String>,
    arguments: Vec<Argument>,
    operations: Operations,
}

/// The first few distinct operations of a kernel, for its name.
#[derive(Default)]
pub(crate) struct Operations(Vec<String>);

impl Operations {
    pub(crate) fn mention(&mut self, operation: &dyn Display) {
        const MAX_OPERATIONS: usize = 6;
        if self.0.len() < MAX_OPERATIONS {
            let word = format!("_{operation}");
            if !self.0.contains(&word) {
                self.0.push(word);
            }
        }
    }

    /// `definition` has the kernel's parameters and its body, and `threads` the size of its blocks.
    pub(crate) fn source(&self, stem: &str, threads: &dyn Display, definition: &str) -> Source {
        let mut hasher = DefaultHasher::new();
        definition.hash(&mut hasher);
        let operations = match self.0.concat() {
            none if none.is_empty() => "_copy".into(),
            some => some,
        };
        let name = format!("{stem}{operations}_{:016x}", hasher.finish());
        let text = indent(&format!(
            "extern \"C\" __global__ void __launch_bounds__({threads})\n{name}{definition}"
        ));
        Source { name, text }
    }
}

impl<'a> Parameters<'a> {
    pub(super) fn new(
        schedule: &'a Schedule<'a>,
        dialect: Dialect,
        memory: &'a mut dyn Memory,
    ) -> Self {
        Self {
            schedule,
            dialect,
            memory,
            names: HashMap::new(),
            declarations: Vec::new(),
            arguments: Vec::new(),
            operations: Operations::default(),
        }
    }

    pub(super) fn add(&mut self, meaning: Meaning, type_name: &str, argument: Argument) -> String {
        let name = self.names.entry(meaning).or_insert_with(|| {
            let name = format!("{}{}", meaning.0, self.arguments.len());
            self.declarations.push(format!("{type_name} {name}"));
            self.arguments.push(argument);
            name
        });
        name.clone()
    }

    /// Puts an operation in the kernel's name.
    pub(super) fn mention(&mut self, operation: &dyn Display) {
        self.operations.mention(operation);
    }

    fn pointer_type(&self, value: Value) -> String {
        format!("{}*", type_name(self.schedule.program[value].kind))
    }

    pub(super) fn input(&mut self, value: Value) -> String {
        let argument = Argument::Read(self.memory.slot(value));
        self.add(
            ("in", value.0, 0),
            &format!("const {}", self.pointer_type(value)),
            argument,
        )
    }

    pub(super) fn output(&mut self, value: Value) -> String {
        let argument = Argument::Write(self.memory.slot(value));
        self.add(("out", value.0, 0), &self.pointer_type(value), argument)
    }

    /// Room for `count` partial results of the reduction `value`.
    pub(super) fn partials(&mut self, value: Value, count: usize) -> String {
        let slot = self
            .memory
            .scratch(count * self.schedule.program[value].kind.bytes());
        self.add(
            ("partials", value.0, 0),
            &self.pointer_type(value),
            Argument::Write(slot),
        )
    }

    pub(super) fn tickets(&mut self) -> String {
        let argument = Argument::Write(self.memory.tickets());
        self.add(("tickets", 0, 0), "u32*", argument)
    }

    pub(super) fn literal(&mut self, value: Value, scalar: Scalar) -> String {
        let (type_name, argument) = match scalar {
            Scalar::F32(number) => ("f32", Argument::Bits32(number.to_bits())),
            Scalar::F64(number) => ("f64", Argument::Bits64(number.to_bits())),
            Scalar::I32(number) => ("i32", Argument::Bits32(number.cast_unsigned())),
            Scalar::I64(number) => ("i64", Argument::Bits64(number.cast_unsigned())),
            Scalar::U32(number) => ("u32", Argument::Bits32(number)),
            Scalar::U8(number) => ("u32", Argument::Bits32(number.into())),
            Scalar::F16(number) => ("f32", Argument::Bits32(number.to_f32().to_bits())),
            Scalar::BF16(number) => ("f32", Argument::Bits32(number.to_f32().to_bits())),
            Scalar::Bool(holds) => ("u32", Argument::Bits32(holds.into())),
        };
        self.add(("literal", value.0, 0), type_name, argument)
    }

    /// Truncates `number` to the width of an index, which keeps a negative step right.
    pub(super) fn index(&mut self, meaning: Meaning, number: i64) -> String {
        let argument = match self.dialect {
            Dialect::Narrow => Argument::Bits32(number as u32),
            Dialect::Wide => Argument::Bits64(number as u64),
        };
        self.add(meaning, "index_t", argument)
    }

    pub(super) fn extent(&mut self, value: Value, axis: usize) -> String {
        let len = self.schedule.program[value].shape[axis];
        self.index(("extent", self.schedule.class(value).0, axis), len as i64)
    }

    /// The arguments of `quotient` that divide by the length of an axis.
    pub(super) fn divisor(&mut self, value: Value, axis: usize) -> String {
        let class = self.schedule.class(value).0;
        let (magic, shift) = reciprocal(self.schedule.program[value].shape[axis]);
        let extent = self.extent(value, axis);
        let magic = self.add(("magic", class, axis), "u32", Argument::Bits32(magic));
        let shift = self.add(("shift", class, axis), "u32", Argument::Bits32(shift));
        format!("{extent}, {magic}, {shift}")
    }

    pub(super) fn finish(
        mut self,
        stem: &str,
        pass: Pass,
        body: &str,
        grid: (usize, usize),
    ) -> Generated {
        let mut guard = String::new();
        if pass.skippable {
            let flag = self.add(("only_if", 0, 0), "const mask*", optional(pass.only_if));
            guard = format!("if ({flag} && !*{flag}) return;\n");
        }
        let definition = format!(
            "({}) {{\nawait_predecessor();\n{guard}{body}}}\n",
            self.declarations.join(", ")
        );
        Generated {
            source: self.operations.source(stem, &"THREADS", &definition),
            grid: (grid.0 as u32, grid.1 as u32),
            arguments: self.arguments,
        }
    }
}

/// `(magic, shift)` such that `n / divisor == (((n * magic) >> 32) + n) >> shift` for every `n`
/// below 2³¹. A divisor that is 0 or too large is never used.
fn reciprocal(divisor: usize) -> (u32, u32) {
    let divisor = divisor.clamp(1, 1 << 31) as u64;
    let power = divisor.next_power_of_two();
    (
        (((power - divisor) << 32) / divisor + 1) as u32,
        power.ilog2(),
    )
}

fn indent(text: &str) -> String {
    let (mut indented, mut depth) = (String::new(), 0);
    for line in text.lines() {
        depth -= usize::from(line.starts_with('}'));
        indented.extend(std::iter::repeat_n("  ", depth).chain([line, "\n"]));
        depth += usize::from(line.ends_with('{'));
    }
    indented
}

#[cfg(test)]
mod tests {
    use super::reciprocal;

    #[test]
    fn a_reciprocal_divides_exactly() {
        const LIMIT: u32 = 1 << 30;
        let near_powers = (10..=30).flat_map(|bit| [(1 << bit) - 1, 1 << bit, (1 << bit) + 1]);
        for divisor in (1..1000).chain(near_powers) {
            let (magic, shift) = reciprocal(divisor as usize);
            let top = LIMIT / divisor * divisor;
            for n in [
                0,
                1,
                divisor - 1,
                divisor,
                top.saturating_sub(1),
                top,
                LIMIT,
            ] {
                let high = ((u64::from(n) * u64::from(magic)) >> 32) as u32;
                assert_eq!((high + n) >> shift, n / divisor, "{n} / {divisor}");
            }
        }
    }
}
