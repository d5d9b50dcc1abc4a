//! One call of a [`Graphed`](crate::Graphed).

use std::hash::Hash;
use std::ops::Range;
use std::sync::Arc;

use candle_core::{DType, Device, Shape, Tensor};
use cuda_graph::{Call, Fallback, GraphCache, Mode, Slot};

use super::Runner;
use super::arena::Arena;
use super::random::Draws;
use super::recorder::{self, Ending, Purpose, Recorder, Stop};
use super::recording::{Recording, Sealed, graph_of};
use super::registry::{Pins, TABLE};
use super::request::Request;
use super::transfer::{Job, address_of};
use crate::fingerprint::{Fingerprint, Item};
use crate::graphed::{Key, Options};
use crate::pins::{Thing, WatchId};
use crate::{Error, Result};

type Step<'a> = dyn FnMut(&[Tensor]) -> candle_core::Result<Vec<Tensor>> + 'a;

/// What a runner keeps beside each graph.
pub(crate) struct Replay {
    ports: Ports,
    draws: Draws,
    pins: Pins,
    epoch: u64,
    /// Kept while there will be another capture to compare it with.
    fingerprint: Option<Fingerprint>,
    /// Two captures have agreed.
    is_confirmed: bool,
    /// The captured call freed something that it used, or left a new tensor behind. Once is a cache
    /// being filled. Twice in a row is state that is being replaced.
    has_changed_state: bool,
    replays: u64,
}

impl Replay {
    fn uses_freed(&self) -> bool {
        // Every library is pinned, used or not, so a freed one says nothing about the step.
        self.pins
            .iter()
            .any(|pin| pin.is_freed() && !matches!(pin.thing, Thing::Library(_)))
    }

    fn can_replay(&self, epoch: u64, options: &Options) -> bool {
        let is_due = options
            .check_every
            .is_some_and(|calls| self.replays + 1 >= calls.get());
        let owns_memory = self.epoch == epoch || options.skips_copies;
        self.is_confirmed && owns_memory && !is_due && !self.has_changed_state && !self.uses_freed()
    }
}

/// Where a graph takes its inputs and leaves its outputs.
#[derive(Default)]
struct Ports {
    /// Each input's working copy and pristine copy. Empty if copies are skipped.
    inputs: Vec<[u64; 2]>,
    outputs: Vec<(u64, Shape, DType)>,
    /// The outputs themselves, if copies are skipped.
    shared: Option<Vec<Tensor>>,
}

impl Ports {
    fn input_jobs<'a>(&'a self, inputs: &'a [Job]) -> impl Iterator<Item = Job> + 'a {
        inputs
            .iter()
            .zip(&self.inputs)
            .map(|(job, &[dense, pristine])| job.to(dense, pristine))
    }
}

/// A step that has been called with the hooks on. The tensors keep its ports allocated.
struct Captured {
    ending: Ending,
    ports: Ports,
    outputs: Result<Vec<Tensor>>,
    inputs: Vec<[Tensor; 2]>,
}

fn address(tensor: &Tensor) -> Result<u64> {
    address_of(tensor).ok_or(Error::Unsupported(
        "it cannot copy elements smaller than a byte",
    ))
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
        let graphed = match Request::new(inputs, options) {
            Ok(request) => match cache.call(&(key.clone(), request.signature()), &[]) {
                Call::Graph(slot) => self.run_as_graph(slot, &request, step),
                Call::Eager(_) => Ok(None),
            },
            Err(reason) => {
                cache.count(Mode::Fallback(Fallback::Unsuitable(reason.into())));
                Ok(None)
            }
        };
        let evictions = if std::mem::take(&mut self.is_short_of_memory) {
            Some(cache.len().div_ceil(2))
        } else {
            self.renew_arena().then(|| cache.len().saturating_sub(1))
        };
        if let Some(evictions) = evictions {
            self.wait_until_idle();
            (0..evictions).for_each(|_| _ = cache.evict());
            self.trim();
        }
        graphed?.map_or_else(|| self.eagerly(|| options.own(step(inputs)?)), Ok)
    }

    /// `None` means that nothing has run, and that the fallback has been counted.
    fn run_as_graph<K: Hash + Eq + Clone>(
        &mut self,
        mut slot: Slot<'_, K, Replay>,
        request: &Request<'_>,
        step: &mut Step<'_>,
    ) -> Result<Option<Vec<Tensor>>> {
        let Some(state) = slot
            .state()
            .filter(|state| state.can_replay(self.epoch, request.options))
        else {
            return self.capture(slot, request, step);
        };
        state.replays += 1;
        match self.launch(&mut slot, request, true) {
            Ok(outputs) => outputs.map(Some),
            Err(error) if error.is_device_fault() => Err(error),
            Err(error) => {
                slot.fall_back(Fallback::Launch(error.to_string()));
                Ok(None)
            }
        }
    }

    /// After the outer error the step has had no effect. After the inner one it has.
    fn launch<K: Hash + Eq + Clone>(
        &self,
        slot: &mut Slot<'_, K, Replay>,
        request: &Request<'_>,
        copies_in: bool,
    ) -> Result<Result<Vec<Tensor>>> {
        let mut outcome = None;
        let turn = self.gpu.in_turn(|| {
            if let Some(state) = slot.state() {
                if copies_in {
                    request.check_apart_from(&state.pins)?;
                    self.copy_in(&state.ports, request)?;
                }
                state.draws.make()?;
            }
            slot.launch()?;
            outcome = slot
                .state()
                .map(|state| self.copy_out(&state.ports, request));
            Ok(())
        });
        match outcome {
            Some(outputs) => Ok(turn.and(outputs)),
            None => turn.map(|()| Ok(Vec::new())),
        }
    }

    fn copy_in(&self, ports: &Ports, request: &Request<'_>) -> Result<()> {
        // SAFETY: the ports were made for these shapes, and their chunks outlive this turn. The
        // inputs are borrowed, and candle frees them in stream order.
        unsafe {
            self.gpu
                .transfers
                .run(&Vec::from_iter(ports.input_jobs(&request.jobs)))
        }
    }

    /// Makes the caller's outputs, and writes back what the step has changed in its inputs.
    fn copy_out(&self, ports: &Ports, request: &Request<'_>) -> Result<Vec<Tensor>> {
        if let Some(outputs) = &ports.shared {
            return Ok(outputs.clone());
        }
        let device = Device::Cuda(self.gpu.device.clone());
        let mut jobs = Vec::from_iter(ports.input_jobs(&request.jobs).map(Job::back));
        let mut outputs = Vec::new();
        for (from, shape, dtype) in &ports.outputs {
            // SAFETY: the job below writes every element.
            let output = unsafe { Tensor::empty(shape, *dtype, &device) }?;
            let bytes = shape.elem_count() * dtype.size_in_bytes();
            jobs.push(Job::reading_bytes(*from, bytes).to(address(&output)?, 0));
            outputs.push(output);
        }
        // SAFETY: as in `copy_in`. An output outside the arena is pinned, or still held.
        unsafe { self.gpu.transfers.run(&jobs) }?;
        Ok(outputs)
    }

    fn capture<K: Hash + Eq + Clone>(
        &mut self,
        mut slot: Slot<'_, K, Replay>,
        request: &Request<'_>,
        step: &mut Step<'_>,
    ) -> Result<Option<Vec<Tensor>>> {
        let _span = tracing::debug_span!("capture").entered();
        let earlier = slot.state().map(Earlier::take).unwrap_or_default();
        // Until it is known to have left nothing behind, also if it panics, the step may have.
        self.epoch += 1;
        let (
            id,
            Captured {
                ending,
                ports,
                outputs,
                inputs,
            },
        ) = self.record(request, step)?;
        let is_shared = ports.shared.is_some() && !matches!(ending, Ending::Lost(_));
        let shared = is_shared.then(|| Vec::from_iter(ports.outputs.iter().map(|port| port.0)));

        let ran = match ending {
            Ending::Recorded(recording) => {
                self.launch_recording(&mut slot, *recording, ports, request)
            }
            Ending::Eager(stop) => {
                self.is_short_of_memory = matches!(stop, Stop::OverBudget | Stop::OutOfMemory);
                let outputs = self.gpu.in_turn(|| self.copy_out(&ports, request));
                Ok((outputs, Some(Fallback::Capture(stop.reason().into()))))
            }
            Ending::Lost(error) => {
                drop(ports);
                Err(error)
            }
        };
        let step_result = outputs.map(drop);
        drop(inputs);
        let is_output =
            |block: &Range<u64>| shared.iter().flatten().any(|output| block.contains(output));
        let has_left_tensors = !TABLE.survivors(id).iter().all(is_output);
        self.epoch -= u64::from(!has_left_tensors);

        match ran {
            Ok((outputs, None)) => self
                .judge(slot, earlier, has_left_tensors, request.options)
                .and(outputs)
                .map(Some),
            Ok((outputs, Some(fallback))) => {
                slot.fall_back(fallback);
                step_result.and(outputs).map(Some)
            }
            Err(lost) => {
                slot.fall_back(Fallback::Capture(lost.to_string()));
                // A step that has kept nothing from this attempt can simply be called again.
                if has_left_tensors || lost.is_device_fault() {
                    Err(self.spoilt(id, lost))
                } else {
                    Ok(None)
                }
            }
        }
    }

    /// Copies the inputs in, and calls the step on those copies with the hooks on.
    fn record(&self, request: &Request<'_>, step: &mut Step<'_>) -> Result<(WatchId, Captured)> {
        let skips_copies = request.options.skips_copies;
        // Outputs that the caller shares would be in the way of the runner's other graphs.
        let scratch = if skips_copies {
            Arena::new(&self.supply)
        } else {
            Arc::clone(&self.scratch)
        };
        let recorder = Recorder::prepare(&self.gpu, &scratch, &self.constants, Purpose::Replay)?;
        let (id, mut ports) = (recorder.id, Ports::default());

        let (mut inputs, mut held) = (request.inputs.to_vec(), Vec::new());
        for (input, &source) in inputs.iter_mut().zip(&request.sources) {
            if source == held.len() {
                // SAFETY: `copy_in` writes every element of both.
                let copies = unsafe { [input.empty_like()?, input.empty_like()?] };
                ports
                    .inputs
                    .push([address(&copies[0])?, address(&copies[1])?]);
                held.push(copies);
            }
            *input = held[source][0].clone();
        }
        self.gpu.in_turn(|| {
            scratch.settle(self.gpu.raw_stream())?;
            self.copy_in(&ports, request)
        })?;

        recorder.begin();
        let tensors = step(&inputs).map_err(Error::from).and_then(|outputs| {
            let mut dense = Vec::new();
            for (index, output) in outputs.iter().enumerate() {
                if !output
                    .device()
                    .same_device(&Device::Cuda(self.gpu.device.clone()))
                {
                    return Err(Error::WrongDevice {
                        what: format!("output {index}"),
                    });
                }
                dense.push(output.detach().contiguous()?);
            }
            let port =
                |output: &Tensor| Ok((address(output)?, output.shape().clone(), output.dtype()));
            ports.outputs = dense.iter().map(port).collect::<Result<_>>()?;
            ports.shared = skips_copies.then(|| dense.clone());
            Ok(dense)
        });
        let ending = recorder.finish(tensors.is_err());
        Ok((
            id,
            Captured {
                ending,
                ports,
                outputs: tensors,
                inputs: held,
            },
        ))
    }

    /// On an error nothing has run. Otherwise it returns the outputs, and any reason not to replay.
    fn launch_recording<K: Hash + Eq + Clone>(
        &self,
        slot: &mut Slot<'_, K, Replay>,
        recording: Recording,
        ports: Ports,
        request: &Request<'_>,
    ) -> Result<(Result<Vec<Tensor>>, Option<Fallback>)> {
        let Some(mut fingerprint) = recording.fingerprint()? else {
            recording.launch_once()?;
            let reason = "the step adds nodes whose use of memory cannot be seen";
            let outputs = self.gpu.in_turn(|| self.copy_out(&ports, request));
            return Ok((outputs, Some(Fallback::Unsuitable(reason.into()))));
        };
        for (index, (address, shape, dtype)) in ports.outputs.iter().enumerate() {
            fingerprint.items.push(Item::of_words(
                format!("output {index} ({dtype:?} {shape:?})"),
                &[*address],
            ));
        }
        let Sealed {
            segment,
            draws,
            pins,
        } = recording.seal(&fingerprint)?;
        request.check_apart_from(&pins)?;
        let state = Replay {
            ports,
            draws,
            pins,
            epoch: self.epoch,
            fingerprint: Some(fingerprint),
            is_confirmed: false,
            has_changed_state: false,
            replays: 0,
        };
        slot.install(&graph_of(&self.gpu, segment)?, state)?;
        Ok((self.launch(slot, request, false)?, None))
    }

    /// Decides, from the capture before, whether the graph that has just run may be replayed.
    fn judge<K: Hash + Eq + Clone>(
        &self,
        mut slot: Slot<'_, K, Replay>,
        earlier: Earlier,
        has_left_tensors: bool,
        options: &Options,
    ) -> Result<()> {
        let Some(state) = slot.state() else {
            return Ok(());
        };
        state.epoch = self.epoch;
        state.has_changed_state = has_left_tensors || state.uses_freed();
        let comparable = earlier
            .fingerprint
            .zip(state.fingerprint.as_ref())
            .filter(|_| !state.has_changed_state);
        let verdict = match comparable.map(|(old, new)| old.difference(new)) {
            _ if state.has_changed_state && earlier.has_changed_state => Err(Error::ReplacesState),
            Some(Some(difference)) => Err(Error::FrozenValue { difference }),
            Some(None) => Ok(true),
            None => Ok(earlier.is_confirmed),
        };
        match verdict {
            Ok(is_confirmed) => {
                state.is_confirmed = is_confirmed;
                state
                    .fingerprint
                    .take_if(|_| is_confirmed && options.check_every.is_none());
                Ok(())
            }
            Err(error) => {
                slot.give_up(error.to_string());
                Err(error)
            }
        }
    }
}

/// What the previous capture of the same shapes showed.
#[derive(Default)]
struct Earlier {
    /// `None` if its tensors have changed since, so that a new capture is bound to differ.
    fingerprint: Option<Fingerprint>,
    is_confirmed: bool,
    has_changed_state: bool,
}

impl Earlier {
    fn take(state: &mut Replay) -> Self {
        let is_comparable = !state.has_changed_state && !state.uses_freed();
        Self {
            fingerprint: state.fingerprint.take().filter(|_| is_comparable),
            is_confirmed: state.is_confirmed,
            has_changed_state: state.has_changed_state,
        }
    }
}
