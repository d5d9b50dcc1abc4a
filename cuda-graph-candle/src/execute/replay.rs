//! The graph of a [`Graphed`](crate::Graphed) step, and its launch on a call's inputs.

use std::borrow::Cow;
use std::hash::Hash;
use std::mem;
use std::ops::Range;
use std::sync::Arc;

use candle_core::{DType, Device, Shape, Tensor};
use cuda_graph::{Patch, Slot};

use super::Runner;
use super::evidence::Evidence;
use super::lower::{Chain, kernel_for};
use super::request::Request;
use crate::Result;
use crate::device::helpers::Transfer;
use crate::device::tensor::address_of;
use crate::intercept::process::TABLE;
use crate::intercept::{forward, piece};
use crate::memory::arena::Chunk;
use crate::memory::leases::Lease;
use crate::memory::pins::Resource;
use crate::optimize::Footprint;
use crate::options::Options;
use crate::sync::lock;
use crate::trace::{Kernel, Op};

/// What a runner keeps beside each graph.
pub(crate) struct Replay {
    pub(super) evidence: Evidence,
    /// The kernels before the last of NCCL's calls. They are launched as pieces, ahead of the graph.
    pub(super) lead: Vec<Cow<'static, Kernel>>,
    /// Those calls as they were traced, with their places in the lead.
    pub(super) collectives: Vec<(usize, Op)>,
    pub(super) chain: Chain,
    /// The ops that point into an input, each with the places of its kernels in the lead and the chain.
    pub(super) users: Vec<(Op, Range<usize>)>,
    /// Those of the fused runs that use an input.
    pub(super) footprints: Vec<Footprint>,
    /// Where the inputs are that the graph points to now.
    pub(super) aimed_at: Vec<u64>,
    pub(super) outputs: Outputs,
    /// To be made before each launch.
    pub(super) draws: Vec<Op>,
    pub(super) has_segments: bool,
    /// The chunks that its temporaries are in. Without them the step has to be traced again.
    pub(super) lease: Arc<Lease<Arc<Chunk>>>,
    /// The replays since the step was last traced.
    pub(super) replays: u64,
}

pub(super) enum Outputs {
    /// Where the graph leaves each, to be copied from.
    Ports(Vec<(u64, Shape, DType)>),
    /// The tensors themselves, if copies are skipped.
    Shared(Vec<Tensor>),
}

/// Why a graph has not been launched.
pub(super) enum NotLaunched {
    /// It has lost its memory, or cannot be patched to these inputs. A new one would work.
    Unfit,
    Refused(crate::Error),
    /// The same, but random numbers have been drawn or collectives made, which must not happen twice.
    RefusedPartway(crate::Error),
}

impl NotLaunched {
    pub(super) fn into_error(self) -> crate::Error {
        match self {
            Self::Unfit => candle_core::Error::msg("the graph does not fit the call").into(),
            Self::Refused(error) | Self::RefusedPartway(error) => error,
        }
    }
}

impl<E: Into<crate::Error>> From<E> for NotLaunched {
    fn from(error: E) -> Self {
        Self::Refused(error.into())
    }
}

impl Replay {
    pub(super) fn is_due_for_check(&self, options: &Options) -> bool {
        options
            .check_every
            .is_some_and(|calls| self.replays + 1 >= calls.get())
    }
}

impl Runner {
    /// Launches the slot's graph, whose trace must fit the inputs. After the inner error the step has
    /// had its effects.
    pub(super) fn launch<K: Hash + Eq + Clone>(
        &mut self,
        slot: &mut Slot<'_, K, Replay>,
        request: &Request<'_>,
    ) -> Result<Result<Vec<Tensor>>, NotLaunched> {
        let _chunks = slot
            .state()
            .and_then(|state| state.lease.hold())
            .ok_or(NotLaunched::Unfit)?;
        self.launch_held(slot, request)
    }

    /// The same, for a caller that holds the graph's chunks.
    pub(super) fn launch_held<K: Hash + Eq + Clone>(
        &mut self,
        slot: &mut Slot<'_, K, Replay>,
        request: &Request<'_>,
    ) -> Result<Result<Vec<Tensor>>, NotLaunched> {
        let state = slot.state().ok_or(NotLaunched::Unfit)?;
        let (outputs, copies) = self.new_outputs(state, request)?;
        let (mut draws, has_segments) = (state.draws.clone(), state.has_segments);
        if let Some(patch) = self.aim(state, request)? {
            slot.patch(patch)?;
        }
        let state = slot.state().ok_or(NotLaunched::Unfit)?;
        self.is_latest_split = !state.collectives.is_empty();
        let has_effects = self.is_latest_split || !draws.is_empty();
        if self.is_latest_split {
            (self.launch_lead(state, request, &mem::take(&mut draws)))
                .map_err(NotLaunched::RefusedPartway)?;
        }
        let (gpu, mut has_run) = (&*self.gpu, false);
        let turn = gpu.in_turn(|| {
            // SAFETY: the graph keeps the generators, and the blocks that they fill.
            unsafe { forward::issue(gpu, &draws) }?;
            let mut launch = || slot.launch().map(|_| has_run = true);
            if has_segments {
                gpu.using_workspace(&mut launch)?
            } else {
                launch()?
            }
            // SAFETY: the sources are the graph's memory or the borrowed inputs, and the outputs are
            // new. All are freed behind this turn.
            Ok((gpu.helpers.transfers(&copies))
                .try_for_each(|copy| unsafe { gpu.raw_stream().launch(&copy) })?)
        });
        let storages = request
            .inputs
            .iter()
            .map(|input| Resource::Memory(input.storage.start));
        let pins = storages.filter_map(|storage| TABLE.pin_one(storage, &self.gpu.frees));
        self.latest_inputs = Some(self.budget.leases.grant(pins.collect()));
        match turn {
            Err(error) if !has_run && !has_effects => Err(error.into()),
            Err(error) if !has_run => Err(NotLaunched::RefusedPartway(error)),
            turn => Ok(turn.map(|()| outputs)),
        }
    }

    /// Launches all that comes before the graph of a step that calls NCCL. It must have been aimed.
    fn launch_lead(&self, state: &Replay, request: &Request<'_>, draws: &[Op]) -> Result<()> {
        let binding = &state.evidence.binding;
        let moved = |word| binding.moved(word, &request.inputs).unwrap_or(word);
        let aimed = |(place, calls): &(usize, Op)| Some((*place, calls.relocated(moved)?));
        let collectives = Vec::from_iter(state.collectives.iter().filter_map(aimed));
        // SAFETY: the graph keeps all that they use, and is launched behind them. The caller holds its
        // chunks and borrows the inputs, which are freed behind the last turn.
        let fallback = unsafe {
            self.gpu.in_turn(|| forward::issue(&self.gpu, draws))?;
            lock(&self.pieces).launch_lead(&state.lead, &collectives, &mut Vec::new())
        }?;
        if let Some(reason) = fallback {
            tracing::warn!(%reason, "work between two collectives ran without a graph");
        }
        Ok(())
    }

    /// The caller's outputs, and the copies that will fill them.
    fn new_outputs(
        &self,
        state: &Replay,
        request: &Request<'_>,
    ) -> Result<(Vec<Tensor>, Vec<Transfer>)> {
        let ports = match &state.outputs {
            Outputs::Shared(outputs) => return Ok((outputs.clone(), Vec::new())),
            Outputs::Ports(ports) => ports,
        };
        let device = Device::Cuda(self.gpu.device.clone());
        let (mut outputs, mut copies) = (Vec::new(), Vec::new());
        for &(address, ref shape, dtype) in ports {
            // SAFETY: its copy writes every element.
            let output = unsafe { Tensor::empty(shape, dtype, &device) }?;
            copies.push(Transfer {
                to: address_of(&output)?,
                from: state
                    .evidence
                    .binding
                    .moved(address, &request.inputs)
                    .unwrap_or(address),
                bytes: (shape.elem_count() * dtype.size_in_bytes()) as u64,
            });
            outputs.push(output);
        }
        Ok((outputs, copies))
    }

    /// The patch that points the graph to these inputs, unless it does already. If it is not applied,
    /// or after a refusal, the graph has to be dropped.
    fn aim(&self, state: &mut Replay, request: &Request<'_>) -> Result<Option<Patch>, NotLaunched> {
        let starts = || request.inputs.iter().map(|input| input.view.start);
        if starts().eq(state.aimed_at.iter().copied()) {
            return Ok(None);
        }
        let (binding, mut changes) = (&state.evidence.binding, Vec::new());
        let moved = |word| binding.moved(word, &request.inputs).unwrap_or(word);
        if !state
            .footprints
            .iter()
            .all(|footprint| footprint.is_disjoint(moved))
        {
            return Err(NotLaunched::Unfit);
        }
        for (op, places) in &state.users {
            // An op that cannot be changed uses only inputs that have stayed where they were.
            let Some(mut op) = op.relocated(moved) else {
                continue;
            };
            if let Op::Product(product, kernels) = &mut op {
                *kernels = (lock(&self.tools.catalog).kernels_of(product, &self.gpu)?)
                    .ok_or(NotLaunched::Unfit)?;
            }
            let kernels = piece::nodes_of(&op)
                .iter()
                .filter_map(|op| kernel_for(op, &self.gpu.helpers));
            let kernels = Vec::from_iter(kernels.map(|kernel| Cow::Owned(kernel.into_owned())));
            let is_refused = |first| !state.chain.can_take(first, &kernels);
            let in_chain = places.start.checked_sub(state.lead.len());
            if kernels.len() != places.len() || in_chain.is_some_and(is_refused) {
                return Err(NotLaunched::Unfit);
            }
            changes.push((places.start, kernels));
        }
        let mut patch = Patch::new();
        for (place, kernels) in changes {
            let Some(first) = place.checked_sub(state.lead.len()) else {
                state.lead[place..][..kernels.len()].clone_from_slice(&kernels);
                continue;
            };
            // SAFETY: the step would launch these for the inputs, which are borrowed for this launch.
            // The next launch comes after another aim.
            unsafe { state.chain.change(first, &kernels, &mut patch, &self.gpu) }?;
        }
        state.aimed_at = starts().collect();
        Ok(Some(patch))
    }
}
