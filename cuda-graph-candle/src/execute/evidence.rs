//! What a [`Graphed`](crate::Graphed) has learnt about its step, for one set of shapes.

use std::sync::Arc;

use crate::memory::leases::{Lease, Leases};
use crate::memory::pins::Resource;
use crate::memory::registry::{Pin, Pins, Watch, any_is_freed};
use crate::trace::{Binding, Input, Observation, Op, Trace, Verdict, verdict};

/// What is known about a step from its traces.
pub(super) struct Evidence {
    pub(super) trace: Trace,
    pub(super) binding: Binding,
    /// All that the trace uses, apart from its inputs and temporaries.
    pub(super) pins: Pins,
    /// The inputs that the step may also hold itself. While pinned, no other tensor gets their address.
    unproven: Arc<Lease<Arc<Pin>>>,
    pub(super) has_changed_state: bool,
    /// Two traces have agreed.
    is_confirmed: bool,
}

impl Evidence {
    pub(super) fn new(trace: Trace, watch: &Watch, leases: &Leases) -> Self {
        let (binding, addresses) = (Binding::of(&trace), trace.addresses());
        let draws_from = |generator| {
            (trace.ops.iter()).any(|op| matches!(op, Op::Draw(draw) if draw.generator == generator))
        };
        let pins = watch.pin(|resource, range| match resource {
            Resource::Memory(_) => (addresses.within(&range).iter())
                .any(|&word| binding.moved(word, &trace.inputs).is_none()),
            Resource::Library(_) => true,
            Resource::Generator(generator) => draws_from(generator),
            Resource::Communicator(handle) => {
                trace.ops.iter().any(|op| op.uses_communicator(handle))
            }
        });
        let unproven = watch.pin(|_, range| {
            binding
                .unproven()
                .any(|storage| range.contains(&storage.start))
        });
        Self {
            has_changed_state: any_is_freed(&pins),
            is_confirmed: false,
            trace,
            binding,
            pins,
            unproven: leases.grant(unproven),
        }
    }

    pub(super) fn allows_replay_on(&self, inputs: &[Input]) -> bool {
        self.is_confirmed
            && !self.has_changed_state
            && !any_is_freed(&self.pins)
            && self.binding.serves(inputs)
            && (self.binding.unproven().next().is_none() || self.unproven.hold().is_some())
    }

    /// Whether the step reaches any of these tensors by itself.
    pub(super) fn holds_any<'a>(&self, inputs: impl IntoIterator<Item = &'a Input>) -> bool {
        (inputs.into_iter()).any(|input| {
            self.pins
                .iter()
                .any(|pin| pin.range().contains(&input.view.start))
        })
    }

    fn observation(&self) -> Observation<'_> {
        Observation {
            trace: &self.trace,
            has_changed_state: self.has_changed_state,
            is_outdated: any_is_freed(&self.pins),
        }
    }

    pub(super) fn judge(&self, later: &Self) -> Verdict {
        // A step can tell that an input is one of its own tensors, and then do something else.
        let is_excused =
            || self.holds_any(&later.trace.inputs) || later.holds_any(&self.trace.inputs);
        match verdict(self.observation(), &self.binding, later.observation()) {
            Verdict::Frozen(_) if later.trace.inputs != self.trace.inputs && is_excused() => {
                Verdict::Unrelated
            }
            verdict => verdict,
        }
    }

    /// Takes note that a trace on `inputs` has repeated this one.
    pub(super) fn confirm(&mut self, inputs: &[Input]) {
        self.is_confirmed = true;
        self.binding.learn(inputs);
        self.unpin_proven();
    }

    /// Takes over what still holds of the evidence that this replaces.
    pub(super) fn succeed(&mut self, earlier: &Self, verdict: &Verdict) {
        self.is_confirmed = earlier.is_confirmed || *verdict == Verdict::RepeatsOnOtherMemory;
        self.binding.inherit(&earlier.binding);
        if *verdict == Verdict::RepeatsOnOtherMemory {
            self.binding.learn_from(&earlier.trace);
        }
        self.unpin_proven();
    }

    fn unpin_proven(&mut self) {
        (self.unproven).retain(|pin| {
            self.binding
                .unproven()
                .any(|storage| pin.range().contains(&storage.start))
        });
    }
}
