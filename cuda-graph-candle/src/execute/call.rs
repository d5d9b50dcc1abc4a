//! One call of a [`Graphed`](crate::Graphed): whether it replays, is traced, or runs eagerly.

use std::hash::Hash;
use std::mem;

use candle_core::Tensor;
use cuda_graph::{Call, Fallback, GraphCache, Mode, Slot};

use super::Runner;
use super::capture::{Outcome, Step};
use super::replay::{NotLaunched, Replay};
use super::request::Request;
use super::step::MAX_LOSSES;
use crate::intercept::stop::Stop;
use crate::intercept::{groups, hooks, recorder};
use crate::options::{Key, Options};
use crate::sync::lock;
use crate::{Error, Result};

fn allows_tracing(reason: &Fallback) -> bool {
    match reason {
        Fallback::Unsuitable(_) => true,
        Fallback::Capture(reason) => Stop::allows_tracing(reason),
        _ => false,
    }
}

impl Runner {
    pub(crate) fn replay<K: Hash + Eq + Clone>(
        &mut self,
        cache: &mut GraphCache<Key<K>, Replay>,
        options: &Options,
        key: &K,
        inputs: &[Tensor],
        step: &mut Step<'_>,
    ) -> Result<Vec<Tensor>> {
        if recorder::is_active() {
            cache.count(Mode::Inlined);
            return options.own(step(inputs)?);
        }
        self.enter()?;
        self.latest_inputs = None;
        let (request, waiting) = (Request::new(inputs, options)?, groups::waiting());
        let outcome = match cache.call(&(key.clone(), request.signature()), &[]) {
            Call::Graph(slot) => self.run_as_graph(slot, &request, step),
            Call::Eager(Mode::Fallback(reason))
                if allows_tracing(&reason) && self.losses < MAX_LOSSES =>
            {
                Outcome::InPieces
            }
            Call::Eager(_) => Outcome::Eager,
        };
        self.make_room(cache);
        let outputs = match outcome {
            Outcome::Done(outputs) => outputs,
            Outcome::Failed(error) => {
                cache.count(Mode::Fallback(Stop::StepFailed.fallback()));
                Err(error)
            }
            Outcome::Eager => self.eagerly(|| options.own(step(inputs)?)),
            Outcome::InPieces => {
                let (outputs, _) = self.in_pieces(request.views(), || step(inputs))?;
                self.eagerly(|| options.own(outputs?))
            }
        };
        lock(&self.pieces).report_to(cache.report_mut());
        // The outputs have been copied before NCCL has written them.
        if outputs.is_ok() && groups::waiting() > waiting {
            return Err(Error::NotRecordable {
                reason: "its calls of NCCL are in a group that does not end in it",
            });
        }
        outputs
    }

    /// Evicts graphs after a shortage. Lets go of arenas that the shapes have outgrown.
    fn make_room<K: Hash + Eq + Clone>(&mut self, cache: &mut GraphCache<K, Replay>) {
        let evictions = if mem::take(&mut self.is_short_of_memory) {
            cache.len().div_ceil(2)
        } else if self.graph_pools.renew() {
            self.budget.leases.revoke();
            0
        } else {
            return;
        };
        self.release(|| (0..evictions).for_each(|_| _ = cache.evict()));
    }

    fn run_as_graph<K: Hash + Eq + Clone>(
        &mut self,
        mut slot: Slot<'_, K, Replay>,
        request: &Request<'_>,
        step: &mut Step<'_>,
    ) -> Outcome {
        let is_checked = match self.probe(&mut slot, request, step) {
            Ok(is_checked) => is_checked,
            Err(error) => {
                slot.fall_back(Fallback::Capture(error.to_string()));
                return Outcome::Done(Err(error));
            }
        };
        let can_replay = |state: &&mut Replay| {
            state.evidence.allows_replay_on(&request.inputs)
                && !state.evidence.holds_any(request.tracked())
                && (is_checked || !state.is_due_for_check(request.options))
        };
        let Some(state) = slot.state().filter(can_replay) else {
            return self.capture(slot, request, step);
        };
        let used = |visit: &mut dyn FnMut(u64)| {
            request
                .inputs
                .iter()
                .for_each(|input| visit(input.view.start));
            state.evidence.pins.iter().for_each(|pin| visit(pin.word()));
        };
        if !hooks::await_inputs(&used) {
            let reason = "another thread's step has not computed a tensor that it uses";
            slot.fall_back(Fallback::Launch(reason.into()));
            return Outcome::Eager;
        }
        state.replays += u64::from(!is_checked);
        match self.launch(&mut slot, request) {
            Ok(outputs) => Outcome::Done(outputs),
            Err(NotLaunched::Unfit) => self.capture(slot, request, step),
            Err(NotLaunched::Refused(error)) if error.is_device_fault() => {
                Outcome::Done(Err(error))
            }
            Err(NotLaunched::RefusedPartway(error)) => {
                slot.fall_back(Fallback::Launch(error.to_string()));
                Outcome::Done(Err(error))
            }
            Err(NotLaunched::Refused(error)) => {
                slot.fall_back(Fallback::Launch(error.to_string()));
                Outcome::Eager
            }
        }
    }
}
