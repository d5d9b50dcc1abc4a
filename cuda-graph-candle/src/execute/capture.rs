//! Traces a [`Graphed`](crate::Graphed) step whole, and judges it by the trace before.

use std::borrow::Cow;
use std::hash::Hash;
use std::mem;
use std::sync::Arc;

use candle_core::{Device, Tensor};
use cuda_graph::{Fallback, Graph, Slot};

use super::evidence::Evidence;
use super::lower::{Chain, Lowered};
use super::replay::{NotLaunched, Outputs, Replay};
use super::request::Request;
use super::{Runner, spoilt};
use crate::device::raw;
use crate::device::tensor::address_of;
use crate::intercept::forward;
use crate::intercept::piece::{Launcher, Piece};
use crate::intercept::process::TABLE;
use crate::intercept::recorder::{self, Ending, Recorder};
use crate::intercept::stop::Stop;
use crate::intercept::tracer::{Purpose, zero_survivors};
use crate::memory::arena::{Budget, Chunk};
use crate::memory::leases::Leases;
use crate::memory::pins::WatchId;
use crate::memory::registry::{Watch, any_is_freed};
use crate::optimize::Usage;
use crate::sync::lock;
use crate::trace::{Kernel, Op, Trace, Verdict};
use crate::{Error, Result};

pub(super) type Step<'a> = dyn FnMut(&[Tensor]) -> candle_core::Result<Vec<Tensor>> + 'a;

/// How a call goes on. It has been counted, unless it has `Failed`.
pub(super) enum Outcome {
    Done(Result<Vec<Tensor>>),
    /// The step has returned an error of its own, which says nothing against graphs.
    Failed(crate::Error),
    /// Nothing has run, and the step is to be called eagerly.
    Eager,
    /// The same, but it is to be traced and launched in pieces.
    InPieces,
}

/// The tensors that a traced call has made and not dropped.
struct Leftovers {
    step: WatchId,
    /// The step's outputs, if they are meant to stay.
    shared: Vec<u64>,
    /// That of the graphs which would overwrite them.
    budget: Option<Arc<Budget>>,
}

impl Leftovers {
    fn exist(&self) -> bool {
        let survivors = TABLE.survivors(self.step);
        !survivors
            .iter()
            .all(|block| self.shared.iter().any(|output| block.contains(output)))
    }

    /// Stops the graphs that would overwrite them, and returns whether there are any.
    fn protect(&mut self) -> bool {
        let exist = self.exist();
        if let Some(budget) = self.budget.take().filter(|_| exist) {
            budget.leases.revoke();
        }
        exist
    }
}

/// A step that panics may leave some too.
impl Drop for Leftovers {
    fn drop(&mut self) {
        if self.budget.is_some() {
            self.protect();
        }
    }
}

/// A whole trace that has not run.
struct Candidate {
    evidence: Evidence,
    piece: Box<Piece>,
    outputs: Outputs,
}

impl Candidate {
    fn new(
        mut piece: Box<Piece>,
        watch: Watch,
        outputs: Vec<Tensor>,
        request: &Request<'_>,
        leftovers: &mut Leftovers,
        leases: &Leases,
    ) -> Result<Self> {
        let trace = Trace {
            ops: mem::take(&mut piece.ops),
            inputs: request.inputs.clone(),
            stack: raw::stack_of_this_thread(),
        };
        let mut evidence = Evidence::new(trace, &watch, leases);
        drop(watch);
        let port =
            |output: &Tensor| Ok((address_of(output)?, output.shape().clone(), output.dtype()));
        let ports = outputs.iter().map(port).collect::<Result<Vec<_>>>()?;
        let outputs = if request.options.skips_copies {
            leftovers.shared = ports.iter().map(|port| port.0).collect();
            Outputs::Shared(outputs)
        } else {
            drop(outputs);
            Outputs::Ports(ports)
        };
        evidence.has_changed_state |= leftovers.protect();
        Ok(Self {
            evidence,
            piece,
            outputs,
        })
    }
}

impl Runner {
    /// Calls the step with the hooks on. Its outputs are made contiguous, and noted in the trace.
    fn trace(
        &self,
        purpose: Purpose,
        request: &Request<'_>,
        step: &mut Step<'_>,
    ) -> Result<(Ending, Result<Vec<Tensor>>, Leftovers)> {
        // Outputs that the caller shares would be in the way of the runner's other graphs.
        let skips_copies = request.options.skips_copies;
        let own_pools = skips_copies.then(|| self.graph_pools.with_own_temporaries(&self.budget));
        let pools = own_pools.as_ref().unwrap_or(&self.graph_pools);
        let recorder = Recorder::begin(&self.tools, pools, purpose, request.views())?;
        let leftovers = Leftovers {
            step: recorder.id,
            shared: Vec::new(),
            budget: (!skips_copies).then(|| self.budget.clone()),
        };
        let device = Device::Cuda(self.gpu.device.clone());
        let note = |(index, output): (usize, Tensor)| {
            if !output.device().same_device(&device) {
                return Err(Error::WrongDevice {
                    what: format!("output {index}"),
                });
            }
            let output = match output.detach().contiguous().map_err(Error::from) {
                // The trace has been launched by then, and the call ends as an eager one would.
                Err(error) if error.is_out_of_memory() && !recorder::is_tracing() => {
                    return Ok(output);
                }
                dense => dense?,
            };
            let address = if output.elem_count() == 0 {
                0
            } else {
                address_of(&output)?
            };
            recorder::note(Op::Output {
                address,
                what: format!("output {index} ({:?} {:?})", output.dtype(), output.shape()),
            });
            Ok(output)
        };
        let outputs = (step(request.tensors).map_err(Error::from)).and_then(|outputs| {
            outputs
                .into_iter()
                .enumerate()
                .map(note)
                .collect::<Result<_>>()
        });
        Ok((recorder.finish(outputs.is_err()), outputs, leftovers))
    }

    /// Confirms the slot's graph by a trace on copies of the inputs, if the call may do that. Unlike
    /// another trace on the same tensors, this shows that the graph can serve any others.
    pub(super) fn probe<K: Hash + Eq + Clone>(
        &self,
        slot: &mut Slot<'_, K, Replay>,
        request: &Request<'_>,
        step: &mut Step<'_>,
    ) -> Result<bool> {
        let lacks_proof = |state: &&mut Replay| {
            let Evidence {
                binding,
                has_changed_state,
                pins,
                ..
            } = &state.evidence;
            let is_current =
                !has_changed_state && !any_is_freed(pins) && state.lease.hold().is_some();
            is_current
                && binding.is_patchable()
                && binding.unproven().next().is_some()
                && binding.serves(&request.inputs)
        };
        let state = request
            .options
            .may_probe
            .then(|| slot.state())
            .flatten()
            .filter(lacks_proof);
        let Some((state, twins)) = state.and_then(|state| Some((state, request.twins()?))) else {
            return Ok(false);
        };
        let request = Request::new(&twins, request.options)?;
        let (ending, outputs, mut leftovers) = self.trace(Purpose::Probe, &request, step)?;
        let candidate = match (ending, outputs) {
            (Ending::Held(piece, watch, _), Ok(outputs)) => Candidate::new(
                piece,
                watch,
                outputs,
                &request,
                &mut leftovers,
                &self.budget.leases,
            )
            .ok(),
            _ => None,
        };
        if leftovers.exist() {
            zero_survivors(&self.gpu, leftovers.step);
            return Err(spoilt(Error::ReplacesState));
        }
        let repeats = candidate
            .is_some_and(|candidate| state.evidence.judge(&candidate.evidence) == Verdict::Repeats);
        if repeats {
            state.evidence.confirm(&request.inputs);
            slot.confirm();
        }
        Ok(repeats)
    }

    pub(super) fn capture<K: Hash + Eq + Clone>(
        &mut self,
        mut slot: Slot<'_, K, Replay>,
        request: &Request<'_>,
        step: &mut Step<'_>,
    ) -> Outcome {
        let _span = tracing::debug_span!("capture").entered();
        let (ending, outputs, mut leftovers) = match self.trace(Purpose::Replay, request, step) {
            Ok(traced) => traced,
            Err(error) => return Outcome::Failed(error),
        };
        let (lost, has_run) = match (ending, outputs) {
            (Ending::Lost { error, has_run }, _) => (error, has_run),
            (Ending::Held(..), Err(error)) => return Outcome::Failed(error),
            (Ending::Ran(ran), outputs) => {
                self.is_short_of_memory =
                    matches!(ran.stop, Some(Stop::OverBudget | Stop::OutOfMemory));
                let outputs = self.eagerly(|| request.options.own(outputs?));
                self.recover_from(ran.stop);
                let stop = ran.stop.filter(|stop| *stop != Stop::NoWork).or(ran.pause);
                return match (stop.unwrap_or(Stop::NoWork), outputs) {
                    (Stop::StepFailed, Err(error)) => Outcome::Failed(error),
                    (stop, outputs) => {
                        slot.fall_back(stop.fallback());
                        Outcome::Done(outputs)
                    }
                };
            }
            (Ending::Held(piece, watch, listed), Ok(outputs)) => {
                match why_not_replayable(&piece.ops, request) {
                    Some(reason) => match self.launch_once(*piece, &watch) {
                        Ok(()) => {
                            drop(listed);
                            slot.fall_back(reason);
                            return Outcome::Done(self.eagerly(|| request.options.own(outputs)));
                        }
                        Err(error) => (error, true),
                    },
                    None => {
                        let candidate = Candidate::new(
                            piece,
                            watch,
                            outputs,
                            request,
                            &mut leftovers,
                            &self.budget.leases,
                        );
                        match candidate
                            .map_err(NotLaunched::from)
                            .and_then(|candidate| self.run_candidate(&mut slot, candidate, request))
                        {
                            Ok((outputs, None)) => return Outcome::Done(outputs),
                            Ok((_, Some(error))) => {
                                slot.give_up(error.to_string());
                                return Outcome::Done(Err(error));
                            }
                            Err(NotLaunched::RefusedPartway(error)) => (error, true),
                            Err(refused) => (refused.into_error(), false),
                        }
                    }
                }
            }
        };
        slot.fall_back(Fallback::Capture(lost.to_string()));
        // A step that has kept nothing from this attempt can simply be called again.
        leftovers.shared.clear();
        if has_run || lost.is_device_fault() || leftovers.exist() {
            zero_survivors(&self.gpu, leftovers.step);
            return Outcome::Done(Err(spoilt(lost)));
        }
        Outcome::Eager
    }

    fn launch_once(&self, piece: Piece, watch: &Watch) -> Result<()> {
        // SAFETY: the piece holds its chunks, and the watch all else until after this.
        unsafe { lock(&self.pieces).launch(piece, &|| Box::new(watch.pin_libraries())) }.map(drop)
    }

    /// Runs a trace's work, through the slot's graph if that does the same. Returns the outputs, and
    /// the error if the step must not be replayed. After the outer error nothing has run.
    fn run_candidate<K: Hash + Eq + Clone>(
        &mut self,
        slot: &mut Slot<'_, K, Replay>,
        mut candidate: Candidate,
        request: &Request<'_>,
    ) -> Result<(Result<Vec<Tensor>>, Option<Error>), NotLaunched> {
        let verdict = slot.state().map_or(Verdict::Unrelated, |state| {
            state.evidence.judge(&candidate.evidence)
        });
        if let Some(state) = slot.state().filter(|_| verdict == Verdict::Repeats) {
            state.evidence.confirm(&request.inputs);
            state.replays = 0;
            candidate.piece.settle(&self.gpu)?;
            // Outputs that are not copied are the new trace's own, and the step may have kept them.
            if state.lease.hold().is_some() && !request.options.skips_copies {
                slot.confirm();
                match self.launch(slot, request) {
                    Ok(outputs) => return Ok((outputs, None)),
                    Err(NotLaunched::Unfit) => {}
                    Err(refused) => return Err(refused),
                }
            }
        }
        if let Some(state) = slot.state() {
            candidate.evidence.succeed(&state.evidence, &verdict);
        }
        let (graph, state, _chunks) = self.build(candidate)?;
        slot.install(&graph, state)?;
        let outputs = self.launch_held(slot, request)?;
        let error = match verdict {
            Verdict::ReplacesState => Some(Error::ReplacesState),
            Verdict::Frozen(difference) => Some(Error::FrozenValue { difference }),
            Verdict::Repeats | Verdict::RepeatsOnOtherMemory | Verdict::Unrelated => None,
        };
        Ok((outputs, error))
    }

    /// Makes a graph that owns all that it uses, apart from its inputs, and sends its constants.
    /// Also returns a hold on its chunks.
    fn build(&self, candidate: Candidate) -> Result<(Graph, Replay, Vec<Arc<Chunk>>)> {
        let (
            Candidate {
                evidence,
                mut piece,
                outputs,
            },
            gpu,
        ) = (candidate, &self.gpu);
        let windows = evidence.binding.windows();
        let optimized = self.optimize(&evidence.trace.ops, &mut piece, Usage::Replayed(&windows));
        let (ops, captured_from, footprints) = match &optimized {
            Some(new) => (&new.ops, new.captured_from, &new.footprints[..]),
            None => (&evidence.trace.ops, piece.captured_from, &[][..]),
        };
        // The lease can be revoked at any moment, but the first launch has to happen.
        let held = piece.chunks.clone();
        let lowered = Lowered::new(ops, captured_from, &mut piece.staging, &gpu.helpers);
        let mut lowered =
            lowered.map_err(|shortage| candle_core::Error::msg(Stop::from(shortage).reason()))?;
        let (draws, uploads): (Vec<_>, Vec<_>) = lowered
            .prelude
            .drain(..)
            .partition(|op| matches!(op, Op::Draw(_)));
        gpu.in_turn(|| {
            piece.settle(gpu)?;
            // SAFETY: they go into blocks that the piece holds.
            unsafe { forward::issue(gpu, &uploads) }
        })?;

        let Piece {
            segments,
            staging,
            slots,
            chunks,
            ..
        } = *piece;
        let (mut builder, lease) = (
            Graph::builder(&gpu.stream),
            self.budget.leases.grant(chunks),
        );
        builder.keep((
            evidence.pins.clone(),
            lease.clone(),
            slots,
            staging.blocks,
            gpu.clone(),
        ));
        let (lead, own) = lowered.kernels.split_at(lowered.lead());
        let places = lowered
            .segment_places
            .iter()
            .map(|place| place - lead.len());
        // SAFETY: the graph keeps the pins and the blocks. It is launched only while its lease is held,
        // and after it has been aimed at inputs that are alive.
        let chain = unsafe { Chain::build(&mut builder, own, places.zip(segments), gpu) }?;
        let moves = |word: u64| windows.iter().any(|window| window.contains(&word));
        let user = |(place, op): (usize, &Op)| {
            let mut is_user = false;
            op.visit_words(&mut |word| is_user |= moves(word));
            is_user.then(|| (op.clone(), lowered.kernels_of(place)))
        };
        let compared = ops.iter().filter(|op| !op.is_bookkeeping());
        let moving = footprints
            .iter()
            .filter(|footprint| footprint.starts().any(moves));
        let state = Replay {
            users: compared.enumerate().filter_map(user).collect(),
            footprints: moving.cloned().collect(),
            aimed_at: evidence
                .trace
                .inputs
                .iter()
                .map(|input| input.view.start)
                .collect(),
            has_segments: !lowered.segment_places.is_empty(),
            lead: Vec::from_iter(lead.iter().map(|kernel| Cow::Owned(Kernel::clone(kernel)))),
            collectives: lowered.collectives.clone(),
            chain,
            outputs,
            draws,
            lease,
            replays: 0,
            evidence,
        };
        Ok((builder.finish()?, state, held))
    }
}

fn why_not_replayable(ops: &[Op], request: &Request<'_>) -> Option<Fallback> {
    if request.has_hidden_history() {
        let reason = "an input is computed from a variable: `detach` it if the step needs no gradient through it";
        return Some(Fallback::Unsuitable(reason.into()));
    }
    if ops.iter().any(Op::is_opaque) {
        return Some(Fallback::Unsuitable(
            "the step adds nodes whose use of memory cannot be seen".into(),
        ));
    }
    (!ops.iter().any(Op::is_work)).then(|| Stop::NoWork.fallback())
}
