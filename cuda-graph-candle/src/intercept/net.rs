//! The capture that stays open during a step, and catches the work that passes no hook.
//!
//! Quantized products, cuBLAS's own kernels and other libraries launch through the CUDA runtime.
//! Without the net they would run at once, ahead of the recorded ops that compute their inputs.

use std::ops::Range;

use cuda_graph::{Capture, CaptureError, Parameters, Segment};

use super::gate::Capturing;
use crate::Result;
use crate::device::gpu::Gpu;
use crate::device::raw::{Progress, Stream};
use crate::device::readback::{self, Catch, Describe};
use crate::trace::{ForeignNode, Op};

pub(crate) struct Net {
    capture: Capture,
    stream: Stream,
    /// Where the capture stood when it was last empty.
    start: Progress,
    _gate: Capturing,
}

pub(super) enum Haul {
    Ops(Vec<Op>),
    Segment(Segment),
    /// The work is still in the net, since it may not be complete.
    Entangled,
}

fn invalidated() -> crate::Error {
    cuda_graph::Error::from(CaptureError::Invalidated).into()
}

impl Net {
    /// The stream must be this thread's alone, and all that is recorded must be kept valid for it.
    pub(crate) fn open(gpu: &Gpu) -> Result<Self> {
        let gate = Capturing::enter(gpu.context());
        // SAFETY: the hooks keep all that a step uses, as their module explains. The runner has
        // checked that the stream is this thread's alone, or the user has promised it.
        let capture = unsafe { Capture::begin(&gpu.stream) }?;
        Ok(Self {
            capture,
            stream: gpu.raw_stream(),
            start: gpu.raw_stream().progress().ok_or_else(invalidated)?,
            _gate: gate,
        })
    }

    /// Has `give_way` called when the step asks the core for something that a capture forbids.
    pub(super) fn on_conflict(&mut self, give_way: fn()) {
        self.capture.on_conflict(give_way);
    }

    /// The step can reach the stream, so it may even have ended the capture itself.
    pub(super) fn progress(&self) -> Result<Progress> {
        (self.stream.progress().filter(|now| now.id == self.start.id)).ok_or_else(invalidated)
    }

    pub(super) fn graph(&self) -> usize {
        self.start.graph
    }

    /// Whether work on `stream` would be caught, as that on a forked stream is.
    pub(super) fn covers(&self, stream: Stream) -> bool {
        stream.capture_id() == Some(self.start.id)
    }

    pub(super) fn has_buffers(&self) -> bool {
        self.capture.has_buffers()
    }

    /// Whether nothing has been caught, on a forked stream either.
    pub(super) fn is_empty(&self) -> Result<bool> {
        Ok(self.len()? == 0)
    }

    pub(super) fn len(&self) -> Result<usize> {
        // SAFETY: `progress` has just seen the capture open.
        Ok(unsafe { readback::count_nodes(self.progress()?.graph) }?)
    }

    /// Takes out what has been caught.
    pub(super) fn haul(&mut self, describe: &mut Describe<'_>) -> Result<Option<Haul>> {
        let progress = self.progress()?;
        if progress.tails == 0 {
            return Ok(None);
        }
        // SAFETY: the capture stands there, and the step's watch keeps the modules loaded.
        let catch = unsafe { readback::read(&progress, describe) }?;
        if matches!(catch, Catch::Open) {
            return Ok(Some(Haul::Entangled));
        }
        let segment = self.capture.split()?;
        self.start = self.stream.progress().ok_or_else(invalidated)?;
        Ok(match catch {
            Catch::Chain(ops) => Some(Haul::Ops(ops)),
            _ => segment.map(Haul::Segment),
        })
    }

    /// Returns what is left in it.
    pub(crate) fn close(self) -> Result<Option<Segment>> {
        match self.capture.end() {
            Ok(segment) => Ok(Some(segment)),
            Err(cuda_graph::Error::Capture(CaptureError::Empty)) => Ok(None),
            Err(error) => Err(error.into()),
        }
    }
}

/// The op that stands for `segment` in a trace. Other ops show what the nodes at the `known` places use.
pub(super) fn describe_segment(segment: &Segment, known: &[Range<usize>]) -> Result<Op> {
    let describe = |(place, node): (usize, &Parameters)| {
        let words = |addresses: &[Option<u64>], extent: &[usize]| {
            let words =
                (addresses.iter().copied()).chain(extent.iter().map(|&size| Some(size as u64)));
            words.map(|word| Some(word?.to_ne_bytes().into())).collect()
        };
        let (name, arguments) = match node {
            _ if known.iter().any(|places| places.contains(&place)) => {
                (node.to_string(), Some(Vec::new()))
            }
            Parameters::Kernel(kernel) => {
                (format!("kernel {kernel}"), Some(kernel.arguments.clone()))
            }
            Parameters::Copy {
                source,
                destination,
                extent,
                ..
            } => (
                node.to_string(),
                words(&[source.address, destination.address], extent),
            ),
            Parameters::Fill {
                destination,
                extent,
                ..
            } => (node.to_string(), words(&[destination.address], extent)),
            Parameters::Alloc { .. } | Parameters::Free | Parameters::Empty => {
                (node.to_string(), Some(Vec::new()))
            }
            _ => (node.to_string(), None),
        };
        ForeignNode {
            name,
            arguments,
            allocates: matches!(node, Parameters::Alloc { .. }),
        }
    };
    Ok(Op::Foreign(
        segment
            .parameters()?
            .iter()
            .enumerate()
            .map(describe)
            .collect(),
    ))
}
