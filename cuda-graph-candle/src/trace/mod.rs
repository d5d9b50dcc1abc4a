//! What a step asks of the device, as plain data. Nothing here calls the driver.

mod collective;
mod compare;
mod flat;
mod inputs;
mod meaning;
mod op;
mod text;
mod verdict;

use std::ops::Range;

use serde::{Deserialize, Serialize};

pub(crate) use self::collective::{Collective, Routine};
pub(crate) use self::flat::is_flat;
pub(crate) use self::inputs::{Binding, Input};
pub(crate) use self::meaning::{Binary, Meaning, Operation, Parameter, Unary};
pub(crate) use self::op::{
    Attributes, Convolution, Distribution, Draw, ForeignNode, Function, Kernel, Launch, Matrix, Op,
    Product, visit_arguments, word_at,
};
pub(crate) use self::verdict::{Observation, Verdict, verdict};

/// The first piece is short, so that the device starts early.
const FIRST_PIECE: usize = 16;
/// Longer pieces leave the device idle while they are traced, and shorter ones cost more launches.
const USUAL_PIECE: usize = 48;
/// In a very long step each piece is this fraction of all before it, which keeps their number low.
const LONG_STEP_SHARE: usize = 16;

/// How much work the next piece takes, after `done` ops of the step.
///
/// It depends on nothing else, so that every call of a step is cut alike.
pub(crate) fn piece_length(done: usize) -> usize {
    (FIRST_PIECE + done / 2)
        .min(USUAL_PIECE)
        .max(done / LONG_STEP_SHARE)
}

/// A step, or a piece of one.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Trace {
    pub(crate) ops: Vec<Op>,
    /// The step's arguments.
    pub(crate) inputs: Vec<Input>,
    /// The tracing thread's stack. Libraries leave addresses from it in unused parts of arguments.
    pub(crate) stack: Range<u64>,
}

impl Trace {
    /// The blocks that it allocates, in order.
    pub(crate) fn allocations(&self) -> impl Iterator<Item = Range<u64>> {
        self.ops.iter().filter_map(|op| match *op {
            Op::Alloc { address, bytes } => Some(address..address + bytes),
            _ => None,
        })
    }

    /// All that could be a pointer in it.
    pub(crate) fn addresses(&self) -> Addresses {
        Addresses::of(&self.ops)
    }
}

/// The words of some ops that could be pointers, sorted. A number that happens to look like a
/// pointer only delays a free.
#[derive(Debug)]
pub(crate) struct Addresses(Vec<u64>);

impl Addresses {
    pub(crate) fn of(ops: &[Op]) -> Self {
        let mut words = Vec::new();
        ops.iter()
            .for_each(|op| op.visit_words(&mut |word| words.push(word)));
        words.sort_unstable();
        words.dedup();
        Self(words)
    }

    pub(crate) fn within(&self, range: &Range<u64>) -> &[u64] {
        let position = |address| self.0.partition_point(|&word| word < address);
        &self.0[position(range.start)..position(range.end.max(range.start))]
    }
}

#[cfg(test)]
pub(crate) mod testing {
    use std::sync::Arc;

    use super::*;

    /// A kernel whose arguments are all of 8 bytes.
    pub(crate) fn kernel(name: &str, arguments: &[u64]) -> Op {
        kernel_with(name, &vec![8; arguments.len()], &bytes(arguments))
    }

    pub(crate) fn kernel_with(name: &str, sizes: &[usize], arguments: &[u8]) -> Op {
        let function = Function {
            name: name.into(),
            handle: name
                .bytes()
                .fold(0, |sum, byte| sum * 31 % 1_000_003 + usize::from(byte)),
            parameter_sizes: sizes.into(),
            loaded: None,
            meaning: Meaning::of(name, sizes),
        };
        Op::Kernel(Kernel {
            function: Arc::new(function),
            grid: [1; 3],
            block: [256, 1, 1],
            shared_bytes: 0,
            attributes: Attributes::default(),
            arguments: arguments.into(),
        })
    }

    pub(crate) fn bytes(words: &[u64]) -> Vec<u8> {
        words.iter().flat_map(|word| word.to_ne_bytes()).collect()
    }

    pub(crate) fn alloc(address: u64) -> Op {
        Op::Alloc {
            address,
            bytes: 0x100,
        }
    }

    /// A whole, contiguous tensor of 0x100 bytes.
    pub(crate) fn input(address: u64) -> Input {
        Input {
            view: address..address + 0x100,
            storage: address..address + 0x100,
            strides: vec![1],
        }
    }

    pub(crate) fn trace(inputs: &[Input], ops: &[Op]) -> Trace {
        Trace {
            ops: ops.into(),
            inputs: inputs.into(),
            stack: 0..0,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::testing::*;
    use super::*;

    fn pieces(ops: usize) -> Vec<usize> {
        let (mut lengths, mut done) = (Vec::new(), 0);
        while done < ops {
            lengths.push(piece_length(done));
            done += piece_length(done);
        }
        lengths
    }

    #[test]
    fn pieces_start_short_and_stay_few() {
        assert_eq!(pieces(200), [16, 24, 36, 48, 48, 48]);
        assert!(pieces(1_000_000).len() < 140);
    }

    #[test]
    fn pointers_are_found_inside_structs_and_uploads() {
        let table = Op::Upload {
            to: 0x100,
            bytes: bytes(&[0x9000]).into(),
            is_fresh: true,
        };
        let packed = kernel_with("k", &[4, 16], &[&[0; 4], &bytes(&[3, 0x7000])[..]].concat());
        let addresses = trace(&[], &[table, packed]).addresses();
        assert_eq!(addresses.within(&(0x100..0x9001)), [0x100, 0x7000, 0x9000]);
        assert!(addresses.within(&(0x7001..0x9000)).is_empty());
    }

    #[test]
    fn a_trace_prints_and_survives_serialisation() {
        let ops = [
            alloc(0x1000),
            kernel("odd\nname", &[7, 0x1000]),
            Op::Copy {
                to: 0x2000,
                from: 0x1000,
                bytes: 64,
            },
            Op::Free { address: 0x1000 },
        ];
        let original = trace(&[input(0x2000)], &ops);
        let json = serde_json::to_string(&original).unwrap();
        assert_eq!(serde_json::from_str::<Trace>(&json).unwrap(), original);
        assert_eq!(
            original.to_string(),
            "the allocation of 256 bytes: 0x1000\n\
             kernel odd\\nname <<<[1, 1, 1], [256, 1, 1], 0>>>: 7, 4096\n\
             the copy of 64 bytes: 8192, 4096\n\
             the free: 0x1000\n"
        );
    }
}
