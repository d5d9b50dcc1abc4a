//! A pipeline's graph and memory on a GPU.
//!
//! All host inputs travel in one copy at the start of the graph, and all host outputs in one at its
//! end. Device arrays are used where they are, so other ones mean another graph, or an update.
#![allow(unsafe_code)]

use std::ops::Range;
use std::sync::Arc;

use cuda_graph::Error::{InCapture, StreamCapturing};
use cuda_graph::{Buffer, Builder, Capture, Executable, ExportedGraph, Graph, Profile, Updated};
use cuda_graph_compiler::element::Kind;
use cuda_graph_compiler::host::{HostArray, ensure_room};
use cuda_graph_compiler::plan::{DevicePlan, Home, Step};
use cuda_graph_compiler::program::Program;
use cudarc::driver::{CudaFunction, CudaStream};

use super::blas::Blas;
use super::failures::Failures;
use super::graph::Lowering;
use super::mailbox::{Mailbox, is_right_size};
use super::rotation::{Binding, Rotation};
use super::{DeviceBytes, Gpu};
use crate::device_array::{Resident, Storage};
use crate::error::{Error, Result, too_large};
use crate::report::Mode;
use crate::signature::{Sink, Source};

pub(crate) struct Runner {
    loaded: Loaded,
    inbox: Mailbox,
    outbox: Mailbox,
    executables: Rotation<Executable>,
    /// The graph that the latest capture was given, with the addresses of its arrays.
    exported: Option<(Vec<Option<u64>>, ExportedGraph)>,
    /// Dropped last, since its drop releases the modules and cuBLAS.
    gpu: Arc<Gpu>,
}

/// How a run's graph gets onto the device.
pub(crate) enum RunKind<'a> {
    Launch,
    Profile(&'a mut Profile),
    NodeByNode,
}

/// What depends on the program, but not on where a run's arrays are.
struct Loaded {
    plan: DevicePlan,
    functions: Vec<CudaFunction>,
    blas: Option<Arc<Blas>>,
    workspace: Buffer<u8>,
    /// For each slot that is not an input or an output.
    buffers: Vec<Option<Buffer<u8>>>,
    outputs: Vec<(Kind, Vec<usize>)>,
    /// Whether the last output is the code of a failed check, which no caller has a place for.
    has_checks: bool,
    /// Made for the first program that has checks, and kept from then on.
    failures: Option<Failures>,
}

impl Runner {
    /// The closure has `outputs` outputs. Also returns how many kernels were compiled.
    pub(crate) fn new(gpu: &Arc<Gpu>, program: &Program, outputs: usize) -> Result<(Self, usize)> {
        let (loaded, compiled) =
            gpu.outside_capture(|stream| Loaded::new(gpu, stream, program, outputs, None))?;
        let (inbox, outbox) = Default::default();
        Ok((
            Self {
                gpu: Arc::clone(gpu),
                loaded,
                inbox,
                outbox,
                executables: Rotation::default(),
                exported: None,
            },
            compiled,
        ))
    }

    /// Takes on another program, and returns how many kernels were compiled.
    pub(crate) fn reload(&mut self, program: &Program, outputs: usize) -> Result<usize> {
        let (gpu, old) = (&self.gpu, Some(&self.loaded));
        let (loaded, compiled) =
            gpu.outside_capture(|stream| Loaded::new(gpu, stream, program, outputs, old))?;
        (self.loaded, self.exported) = (loaded, None);
        self.executables.unbind();
        Ok(compiled)
    }

    /// Returns an array for each [`Sink::New`], and then the code of the checks if there are any
    /// and they have run. The shapes are those of the loaded program.
    pub(crate) fn run(
        &mut self,
        sources: &[Source<'_>],
        sinks: &mut [Sink<'_>],
        run_kind: RunKind<'_>,
    ) -> Result<(Vec<HostArray>, Mode)> {
        let arrays = device_arrays(sources, sinks)?;
        let mut obstacle = None;
        if matches!(run_kind, RunKind::Launch) && Capture::is_open_on(&self.gpu.stream)? {
            obstacle = self.obstacle_to_recording(&arrays);
            if obstacle.is_none() {
                self.record(&arrays, sources.len())?;
                return Ok((Vec::new(), Mode::Recorded));
            }
        }
        // Try to launch even in a capture: a candle step ends its capture when a call needs that.
        match (self.launch(sources, &arrays, run_kind), obstacle) {
            (Err(Error::Graph(InCapture | StreamCapturing)), Some(obstacle)) => Err(obstacle),
            (launched, _) => launched.and_then(|mode| Ok((self.collect(sinks)?, mode))),
        }
    }

    fn launch(
        &mut self,
        sources: &[Source<'_>],
        arrays: &[Option<&DeviceBytes>],
        run_kind: RunKind<'_>,
    ) -> Result<Mode> {
        self.exported = None;
        let (binding, mut mode) = (binding(arrays), Mode::Replayed);
        if !self.executables.switch_to(&binding) {
            mode = self.bind(&arrays[..sources.len()], &arrays[sources.len()..])?;
            self.executables.bind(&binding);
        }
        if let Some((pinned, _)) = self.inbox.in_use()? {
            let mut guard = pinned.host_mut()?;
            // SAFETY: the host fills the slice, and no device work is given it.
            let bytes = unsafe { guard.as_mut_slice() };
            for (index, range) in &self.inbox.contents {
                if let Source::Host(array) = &sources[*index] {
                    array.pack(&mut bytes[range.clone()]);
                }
            }
        }
        let executable = self
            .executables
            .current
            .as_mut()
            .expect("binding makes one");
        match run_kind {
            RunKind::Launch => executable.launch()?,
            RunKind::Profile(profile) => *profile = executable.profile()?,
            RunKind::NodeByNode => executable.graph().run_node_by_node()?,
        }
        Ok(mode)
    }

    pub(crate) fn graph(&self) -> Option<&Graph> {
        self.executables.current.as_ref().map(Executable::graph)
    }

    /// The run as a graph that others can nest. It shares this runner's workspace.
    pub(crate) fn child(&self, sources: &[Source<'_>], sinks: &[Sink<'_>]) -> Result<Graph> {
        let arrays = device_arrays(sources, sinks)?;
        let (inputs, outputs) = arrays.split_at(sources.len());
        if arrays.iter().any(Option::is_none) {
            return Err(Error::HostArray);
        }
        let (gpu, loaded) = (&self.gpu, &self.loaded);
        gpu.outside_capture(|_| loaded.child(gpu, inputs, outputs))
    }

    /// The code of the first check that has failed in such a graph since the last call, or 0.
    pub(crate) fn take_failure(&self) -> Result<i64> {
        self.loaded.failures.as_ref().map_or(Ok(0), Failures::take)
    }

    fn obstacle_to_recording(&self, arrays: &[Option<&DeviceBytes>]) -> Option<Error> {
        let is_control = |step: &Step| matches!(step, Step::Loop { .. } | Step::Branch { .. });
        if arrays.iter().any(Option::is_none) {
            Some(Error::HostArray)
        } else {
            (self.loaded.plan.count(is_control) > 0).then_some(Error::ControlFlowInCapture)
        }
    }

    fn record(&mut self, arrays: &[Option<&DeviceBytes>], inputs: usize) -> Result<()> {
        let (addresses, (inputs, outputs)) = (binding(arrays).addresses, arrays.split_at(inputs));
        let (gpu, loaded) = (&self.gpu, &self.loaded);
        let exported = match self.exported.take() {
            Some((known, exported)) if known == addresses => exported,
            _ => gpu.outside_capture(|_| Ok(loaded.child(gpu, inputs, outputs)?.export()?))?,
        };
        Ok(self
            .exported
            .insert((addresses, exported))
            .1
            .record(&gpu.stream)?)
    }

    fn collect(&self, sinks: &mut [Sink<'_>]) -> Result<Vec<HostArray>> {
        let guard = self
            .outbox
            .in_use()?
            .map(|(pinned, _)| pinned.host())
            .transpose()?;
        // SAFETY: the host copies the slice, and no device work is given it.
        let all = (guard.as_ref()).map_or(&[][..], |guard| unsafe { guard.as_slice() });
        let mut new = Vec::new();
        for (index, range) in &self.outbox.contents {
            let (kind, shape) = &self.loaded.outputs[*index];
            let bytes = &all[range.clone()];
            match sinks.get_mut(*index) {
                Some(Sink::Host(array)) => array.unpack(bytes),
                _ => {
                    ensure_room(*kind, shape).map_err(too_large)?;
                    new.push(HostArray::unpacked(*kind, shape, bytes));
                }
            }
        }
        Ok(new)
    }

    fn bind(
        &mut self,
        inputs: &[Option<&DeviceBytes>],
        outputs: &[Option<&DeviceBytes>],
    ) -> Result<Mode> {
        let (stream, Loaded { plan, .. }) = (&self.gpu.stream, &self.loaded);
        let (mut incoming, mut outgoing) = (Vec::new(), Vec::new());
        for region in &plan.slots {
            match region.home {
                Home::Input(index) if inputs[index].is_none() => {
                    incoming.push((index, region.bytes))
                }
                Home::Output(index) if outputs.get(index).is_none_or(Option::is_none) => {
                    outgoing.push((index, region.bytes))
                }
                _ => {}
            }
        }
        self.inbox.arrange(stream, &incoming)?;
        self.outbox.arrange(stream, &outgoing)?;

        let graph = (self.loaded)
            .describe(&self.gpu, (inputs, &self.inbox), (outputs, &self.outbox))?
            .finish()?;

        let Some(executable) = &mut self.executables.current else {
            self.executables.current = Some(graph.instantiate()?);
            return Ok(Mode::Instantiated);
        };
        Ok(match executable.update_or_reinstantiate(&graph)? {
            Updated::Reinstantiated { reason, .. } => Mode::Reinstantiated { reason },
            _ => Mode::Updated,
        })
    }
}

/// The inputs or the outputs of a run, with the place of those that are on the host.
type Side<'a> = (&'a [Option<&'a DeviceBytes>], &'a Mailbox);

impl Loaded {
    fn describe(
        &self,
        gpu: &Gpu,
        (inputs, inbox): Side<'_>,
        (outputs, outbox): Side<'_>,
    ) -> Result<Builder> {
        let mut buffers = Vec::new();
        for (region, own) in self.plan.slots.iter().zip(&self.buffers) {
            let in_place = |array: Option<&DeviceBytes>| array.map(|array| array.buffer.clone());
            let buffer = match region.home {
                Home::Input(index) => in_place(inputs[index]).or(inbox.on_device(index)?),
                Home::Output(index) if index < outputs.len() => {
                    in_place(outputs[index]).or(outbox.on_device(index)?)
                }
                Home::Output(index) => (outbox.on_device(index)?).or(self
                    .failures
                    .as_ref()
                    .map(|failures| failures.latest.clone())),
                _ => own.clone(),
            };
            buffers.push(buffer.expect("every slot has a home"));
        }
        let mut g = Graph::builder(&gpu.stream);
        if let Some((pinned, device)) = inbox.in_use()? {
            g.label("inputs").copy(&pinned, &device)?;
        }
        Lowering {
            functions: &self.functions,
            buffers: &buffers,
            blas: self.blas.as_ref(),
            programmatic: gpu.compiler.awaits_predecessor(),
        }
        .add(&mut g, &self.plan.steps)?;
        if let Some((pinned, device)) = outbox.in_use()? {
            g.label("outputs").copy(&device, &pinned)?;
        }
        Ok(g)
    }

    /// All the arrays are on the device.
    fn child(
        &self,
        gpu: &Gpu,
        inputs: &[Option<&DeviceBytes>],
        outputs: &[Option<&DeviceBytes>],
    ) -> Result<Graph> {
        let unused = Mailbox::default();
        let mut g = self.describe(gpu, (inputs, &unused), (outputs, &unused))?;
        if let Some(failures) = self.failures.as_ref().filter(|_| self.has_checks) {
            failures.keep_latest(gpu, &mut g)?;
        }
        Ok(g.finish()?)
    }

    fn new(
        gpu: &Gpu,
        stream: &Arc<CudaStream>,
        program: &Program,
        outputs: usize,
        old: Option<&Self>,
    ) -> Result<(Self, usize)> {
        let plan = DevicePlan::new(program);
        let has_product = plan.count(|step| matches!(step, Step::Product(_))) > 0;
        let blas = has_product.then(|| gpu.blas(stream)).transpose()?;
        let has_checks = program.outputs().len() > outputs;
        let failures = match old.and_then(|old| old.failures.clone()) {
            None if has_checks => Some(Failures::new(stream)?),
            kept => kept,
        };
        let old_workspace = old.map(|old| &old.workspace);
        let workspace =
            match old_workspace.filter(|old| is_right_size(old.len(), plan.workspace_bytes)) {
                Some(old) => old.clone(),
                None => Buffer::zeros(stream, plan.workspace_bytes)?,
            };
        let mut buffers = Vec::new();
        for region in &plan.slots {
            buffers.push(match &region.home {
                Home::Input(_) | Home::Output(_) => None,
                Home::Constant(array) => Some(gpu.upload(stream, array, region.bytes)?),
                Home::Tickets => Some(Buffer::zeros(stream, region.bytes)?),
                Home::Workspace { offset } => {
                    Some(workspace.slice(*offset..offset + region.bytes)?)
                }
            });
        }
        let (functions, compiled) = gpu.functions(plan.dialect, &plan.sources)?;
        let outputs = program
            .outputs()
            .iter()
            .map(|&output| (program[output].kind, program[output].shape.clone()))
            .collect();
        Ok((
            Self {
                plan,
                functions,
                blas,
                workspace,
                buffers,
                outputs,
                has_checks,
                failures,
            },
            compiled,
        ))
    }
}

/// For each input and then each output, its memory if it is on the device.
fn device_arrays<'a>(
    sources: &'a [Source<'_>],
    sinks: &'a [Sink<'_>],
) -> Result<Vec<Option<&'a DeviceBytes>>> {
    let inputs = sources.iter().map(|source| device_bytes(source.resident()));
    let outputs = sinks.iter().map(|sink| device_bytes(sink.resident()));
    let arrays = inputs.chain(outputs).collect::<Result<Vec<_>>>()?;
    check_disjoint(&arrays, sources.len())?;
    Ok(arrays)
}

fn binding(arrays: &[Option<&DeviceBytes>]) -> Binding {
    let address = |array: &Option<&DeviceBytes>| array.map(|array| array.addresses.start);
    let alive = |array: &&DeviceBytes| Arc::downgrade(&array.alive);
    Binding {
        addresses: arrays.iter().map(address).collect(),
        arrays: arrays.iter().flatten().map(alive).collect(),
    }
}

fn device_bytes(array: Option<&Resident>) -> Result<Option<&DeviceBytes>> {
    match array.map(|array| &array.storage) {
        None => Ok(None),
        Some(Storage::Gpu(bytes)) => Ok(Some(bytes)),
        Some(Storage::Cpu(_)) => Err(Error::WrongBackend),
    }
}

/// Borrows do not rule an overlap out, since buffers can be cloned. The outputs follow the inputs.
fn check_disjoint(arrays: &[Option<&DeviceBytes>], inputs: usize) -> Result<()> {
    let overlap = |a: &Range<u64>, b: &Range<u64>| a.start.max(b.start) < a.end.min(b.end);
    for (position, output) in arrays.iter().enumerate().skip(inputs) {
        let mut earlier = arrays[..position].iter().flatten();
        if output
            .is_some_and(|output| earlier.any(|other| overlap(&other.addresses, &output.addresses)))
        {
            return Err(Error::Overlap {
                index: position - inputs,
            });
        }
    }
    Ok(())
}
