//! Which memory of a trace is its inputs', and which other inputs the trace can serve.
//!
//! A step is traced on the caller's own tensors, so it sees their true strides, aliases and
//! identity. A replay then moves every pointer into an input along with that input. That is right
//! only if the step does not also reach the tensor by itself, as a weight or as state. Two traces on
//! different tensors show that: its own pointers stay where they were.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::{Op, Trace};

/// Host code may choose a kernel by alignment up to that of the widest load.
const VECTOR_BYTES: u64 = 16;

/// Where one argument of a step is.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Input {
    /// From its first element to the end of its last.
    pub(crate) view: Range<u64>,
    pub(crate) storage: Range<u64>,
    pub(crate) strides: Vec<usize>,
}

impl Input {
    fn alignment(&self) -> u32 {
        (self.view.start | VECTOR_BYTES).trailing_zeros()
    }

    fn place_in_storage(&self) -> [u64; 2] {
        [self.view.start, self.storage.end].map(|address| address - self.storage.start)
    }

    /// Whether host code has no reason to treat the two differently.
    pub(super) fn looks_like(&self, other: &Self) -> bool {
        self.alignment() == other.alignment() && self.strides == other.strides
    }
}

/// How a trace uses one of its inputs.
#[derive(Clone, Debug, PartialEq, Eq)]
struct Use {
    input: Input,
    /// It reaches beyond the view, as candle's `copy` does.
    needs_storage: bool,
    /// cuDNN has chosen kernels for its alignment, and is not asked again.
    needs_alignment: bool,
    /// For each pointer into the input, the place of its op among the [compared](Trace::compared).
    ops: Vec<usize>,
    /// Every such op can be changed in a graph.
    is_patchable: bool,
    /// The least alignment at which the step is known to be the same. `None` until it has been seen
    /// on two different tensors.
    proven_alignment: Option<u32>,
}

impl Use {
    fn window(&self) -> &Range<u64> {
        match self.needs_storage {
            true => &self.input.storage,
            false => &self.input.view,
        }
    }

    fn fits(&self, input: &Input) -> bool {
        (!self.needs_storage || self.input.place_in_storage() == input.place_in_storage())
            && (!self.needs_alignment || self.input.alignment() == input.alignment())
    }
}

/// How a trace uses all of its inputs.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Binding(Vec<Use>);

/// Shows `visit` each address that `op` may point to, with how many bytes it is known to reach there.
fn visit_reach(op: &Op, visit: &mut impl FnMut(u64, usize)) {
    match *op {
        Op::Copy { to, from, bytes } => {
            [to, from].into_iter().for_each(|start| visit(start, bytes))
        }
        Op::Fill { to, bytes, .. } => visit(to, bytes),
        // Its reach depends on the number of ranks, and may be the whole storage.
        Op::Collectives(_) => op.visit_words(&mut |word| visit(word, usize::MAX)),
        _ => op.visit_words(&mut |word| visit(word, 1)),
    }
}

impl Binding {
    pub(crate) fn of(trace: &Trace) -> Self {
        let is_in_a_view = |start, bytes| {
            let mut views = trace.inputs.iter().map(|input| &input.view);
            views.any(|view| view.contains(&start) && bytes as u64 <= view.end - start)
        };
        let convolves = (trace.ops.iter()).any(|op| matches!(op, Op::Convolution(..)));
        let use_of = |input: &Input| {
            let mut found = Use {
                input: input.clone(),
                needs_storage: false,
                needs_alignment: false,
                ops: Vec::new(),
                is_patchable: true,
                proven_alignment: None,
            };
            for (place, op) in trace.compared().enumerate() {
                visit_reach(op, &mut |word, bytes| {
                    if input.storage.contains(&word) {
                        found.needs_storage |= !is_in_a_view(word, bytes);
                        found.ops.push(place);
                    }
                });
                if found.ops.last() == Some(&place) {
                    // A convolution reads a copy of an input.
                    found.needs_alignment |= convolves && matches!(op, Op::Copy { .. });
                    found.is_patchable &= op.relocated(|word| word).is_some();
                }
            }
            found
        };
        Self(trace.inputs.iter().map(use_of).collect())
    }

    /// Where `word` points when the inputs are `inputs`, if it points into one.
    pub(crate) fn moved(&self, word: u64, inputs: &[Input]) -> Option<u64> {
        let (old, new) =
            (self.0.iter().zip(inputs)).find(|(old, _)| old.window().contains(&word))?;
        Some(
            word.wrapping_sub(old.input.view.start)
                .wrapping_add(new.view.start),
        )
    }

    /// The memory that moves along with the inputs.
    pub(crate) fn windows(&self) -> Vec<Range<u64>> {
        self.0.iter().map(|used| used.window().clone()).collect()
    }

    /// The storage of the inputs that may still turn out to be the step's own tensors.
    pub(crate) fn unproven(&self) -> impl Iterator<Item = &Range<u64>> {
        let is_unproven = |used: &&Use| used.proven_alignment.is_none() && !used.ops.is_empty();
        self.0
            .iter()
            .filter(is_unproven)
            .map(|used| &used.input.storage)
    }

    pub(crate) fn is_patchable(&self) -> bool {
        self.0.iter().all(|used| used.is_patchable)
    }

    /// Whether the trace, moved to `inputs`, is known to be what the step would do with them.
    pub(crate) fn serves(&self, inputs: &[Input]) -> bool {
        self.can_move_to(inputs)
            && self.0.iter().zip(inputs).all(|(used, input)| {
                used.ops.is_empty()
                    || used.input.view == input.view
                    || used
                        .proven_alignment
                        .is_some_and(|least| input.alignment() >= least)
            })
    }

    /// Whether a graph of the trace can be patched to `inputs`.
    pub(super) fn can_move_to(&self, inputs: &[Input]) -> bool {
        (self.0.iter().zip(inputs)).all(|(used, input)| {
            used.fits(input) && (used.is_patchable || used.input.view == input.view)
        })
    }

    pub(super) fn fits(&self, inputs: &[Input]) -> bool {
        self.0
            .iter()
            .zip(inputs)
            .all(|(used, input)| used.fits(input))
    }

    /// Notes that a trace on `inputs` was the same as this one, apart from where the inputs are.
    pub(crate) fn learn(&mut self, inputs: &[Input]) {
        for (used, input) in self.0.iter_mut().zip(inputs) {
            if used.input.view != input.view {
                let known = used.proven_alignment.unwrap_or(used.input.alignment());
                used.proven_alignment = Some(known.min(input.alignment()));
            }
        }
    }

    /// Takes note that `earlier` did the same as this trace. The step cannot hold an input that it
    /// made no use of then.
    pub(crate) fn learn_from(&mut self, earlier: &Trace) {
        let addresses = earlier.addresses();
        for used in self
            .0
            .iter_mut()
            .filter(|used| addresses.within(used.window()).is_empty())
        {
            used.proven_alignment.get_or_insert(used.input.alignment());
        }
    }

    /// Takes over what is known of `earlier`'s inputs, where the same ops use them. So a step whose
    /// weights were swapped needs no second trace.
    pub(crate) fn inherit(&mut self, earlier: &Self) {
        for (used, earlier) in self.0.iter_mut().zip(&earlier.0) {
            if earlier.proven_alignment.is_some() && used.ops == earlier.ops {
                used.proven_alignment = Some(used.input.alignment());
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::trace::Convolution;
    use crate::trace::testing::*;

    fn row(storage: u64, index: u64) -> Input {
        let start = storage + 0x44 * index;
        Input {
            view: start..start + 0x44,
            ..input(storage)
        }
    }

    #[test]
    fn other_tensors_are_served_only_after_a_trace_on_another() {
        let mut binding = Binding::of(&trace(&[input(0x1000)], &[kernel("k", &[0x1010, 0x9000])]));
        assert!(binding.serves(&[input(0x1000)]) && !binding.serves(&[input(0x2000)]));
        binding.learn(&[input(0x1000)]);
        assert_eq!(binding.unproven().count(), 1);

        binding.learn(&[input(0x2000)]);
        assert!(binding.serves(&[input(0x3000)]) && binding.unproven().count() == 0);
        assert_eq!(binding.moved(0x1010, &[input(0x3000)]), Some(0x3010));
        assert_eq!(binding.moved(0x9000, &[input(0x3000)]), None);
        assert!(
            !binding.serves(&[input(0x3004)]),
            "a kernel may need its alignment"
        );
    }

    #[test]
    fn a_step_that_copies_the_whole_storage_needs_the_same_place_in_it() {
        let copy = Op::Copy {
            to: 0x9000,
            from: 0x1000,
            bytes: 0x100,
        };
        let mut binding = Binding::of(&trace(&[row(0x1000, 0)], &[copy]));
        binding.learn(&[row(0x2000, 0)]);
        assert!(binding.serves(&[row(0x3000, 0)]) && !binding.serves(&[row(0x3000, 1)]));
    }

    #[test]
    fn a_convolved_input_has_to_keep_its_alignment() {
        let copy = Op::Copy {
            to: 0x9004,
            from: 0x1044,
            bytes: 0x44,
        };
        let call = Convolution {
            settings: Vec::new(),
            addresses: [0x9004, 0, 0, 0],
        };
        let ops = [copy, Op::Convolution(call.into(), [].into())];
        let mut binding = Binding::of(&trace(&[row(0x1000, 1)], &ops));
        binding.learn(&[row(0x2000, 1)]);
        assert!(binding.serves(&[row(0x3000, 1)]) && !binding.serves(&[row(0x3000, 0)]));
    }

    #[test]
    fn an_uploaded_pointer_ties_the_trace_to_its_input() {
        let table = Op::Upload {
            to: 0x9000,
            bytes: bytes(&[0x1000]).into(),
            is_fresh: true,
        };
        let mut binding = Binding::of(&trace(&[input(0x1000)], &[table]));
        binding.learn(&[input(0x2000)]);
        assert!(binding.serves(&[input(0x1000)]) && !binding.serves(&[input(0x2000)]));
    }
}
