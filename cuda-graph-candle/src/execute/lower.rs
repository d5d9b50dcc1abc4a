//! Turns ops into the nodes of a graph, and changed ops into a patch.
//!
//! Copies and fills become kernels too. The driver ties a copy node to its allocations and refuses
//! many changes to it, while a kernel's arguments are plain bytes.

use std::borrow::Cow;
use std::ops::Range;

use cuda_graph::cudarc::driver::LaunchConfig;
use cuda_graph::{Builder, Node, Patch, Segment};

use crate::device::gpu::Gpu;
use crate::device::helpers::{Helpers, Transfer};
use crate::intercept::piece;
use crate::memory::arena::Shortage;
use crate::memory::staging::Staging;
use crate::trace::{Kernel, Op};
use crate::{Error, Result};

/// A piece's work, in the form in which graphs hold it.
pub(super) struct Lowered<'a> {
    /// The uploads and draws that have to come before the launch.
    pub(super) prelude: Vec<Op>,
    pub(super) kernels: Vec<Cow<'a, Kernel>>,
    /// For each of the piece's segments, how many kernels come before it.
    pub(super) segment_places: Vec<usize>,
    /// NCCL's calls, each with how many kernels come before it. No segment does.
    pub(super) collectives: Vec<(usize, Op)>,
    /// For each [compared](crate::trace::Trace::compared) op, how many kernels come before it.
    starts: Vec<usize>,
}

/// The kernel that does what `op` does, if it needs neither the host nor cuBLAS.
pub(super) fn kernel_for<'a>(op: &'a Op, helpers: &Helpers) -> Option<Cow<'a, Kernel>> {
    match *op {
        Op::Kernel(ref kernel) => Some(Cow::Borrowed(kernel)),
        Op::Copy { to, from, bytes } => {
            let bytes = bytes as u64;
            let copy = [Transfer { to, from, bytes }];
            helpers.transfers(&copy).next().map(Cow::Owned)
        }
        Op::Fill { to, value, bytes } => Some(Cow::Owned(helpers.fill(to, value, bytes as u64))),
        _ => None,
    }
}

impl<'a> Lowered<'a> {
    /// The ops from `captured_from` on are in the last segment, and `staging` has their prelude.
    pub(super) fn new(
        ops: &'a [Op],
        captured_from: Option<usize>,
        staging: &mut Staging,
        helpers: &Helpers,
    ) -> Result<Self, Shortage> {
        let mut lowered = Self {
            prelude: Vec::new(),
            kernels: Vec::with_capacity(ops.len() / 2),
            segment_places: Vec::new(),
            collectives: Vec::new(),
            starts: Vec::with_capacity(ops.len() / 2),
        };
        let (own, captured) = ops.split_at(captured_from.unwrap_or(ops.len()));
        // Draws have to be made in the step's order.
        let captured_prelude = staging.take_prelude();
        let placed = (own.iter().filter(|op| !op.is_bookkeeping()))
            .try_for_each(|op| lowered.add(op, staging, helpers));
        lowered.prelude = staging.take_prelude();
        if let Err(shortage) = placed {
            staging.put_back(captured_prelude);
            return Err(shortage);
        }
        lowered.prelude.extend(captured_prelude);
        if captured.iter().any(|op| matches!(op, Op::Foreign(_))) {
            lowered.segment_places.push(lowered.kernels.len());
        }
        Ok(lowered)
    }

    fn add(
        &mut self,
        op: &'a Op,
        staging: &mut Staging,
        helpers: &Helpers,
    ) -> Result<(), Shortage> {
        self.starts.push(self.kernels.len());
        match op {
            Op::Foreign(_) => self.segment_places.push(self.kernels.len()),
            Op::Collectives(_) => self.collectives.push((self.kernels.len(), op.clone())),
            Op::Upload { .. } | Op::Draw(_) => {
                let stand_in = staging.place(op, helpers)?;
                let kernel = stand_in.as_ref().and_then(|op| kernel_for(op, helpers));
                (self.kernels).extend(kernel.map(|kernel| Cow::Owned(kernel.into_owned())));
            }
            _ => (self.kernels).extend(
                piece::nodes_of(op)
                    .iter()
                    .filter_map(|op| kernel_for(op, helpers)),
            ),
        }
        Ok(())
    }

    /// How many kernels come before the last of NCCL's calls.
    pub(super) fn lead(&self) -> usize {
        self.collectives.last().map_or(0, |(place, _)| *place)
    }

    /// The kernels of the compared op at `place`.
    pub(super) fn kernels_of(&self, place: usize) -> Range<usize> {
        let start = |place| {
            self.starts
                .get(place)
                .copied()
                .unwrap_or(self.kernels.len())
        };
        start(place)..start(place + 1)
    }
}

/// The kernels that a graph has now, with their nodes.
#[derive(Default)]
pub(super) struct Chain(Vec<(Kernel, Node<cuda_graph::Kernel>)>);

impl Chain {
    /// Adds the kernels to `builder`, with each segment at its place among them.
    ///
    /// # Safety
    ///
    /// All that they use must be valid whenever the graph runs.
    pub(super) unsafe fn build(
        builder: &mut Builder,
        kernels: &[Cow<'_, Kernel>],
        segments: impl IntoIterator<Item = (usize, Segment)>,
        gpu: &Gpu,
    ) -> Result<Self> {
        let (mut chain, mut segments) = (
            Vec::with_capacity(kernels.len()),
            segments.into_iter().peekable(),
        );
        let groups = kernels.chunk_by(|_, next| next.attributes.is_beside);
        for group in groups.chain([&[][..]]) {
            while let Some((_, segment)) = segments.next_if(|(place, _)| *place == chain.len()) {
                builder.add(segment.locked())?;
            }
            let describe = |(index, kernel): (usize, &Cow<'_, Kernel>)| {
                // SAFETY: by the caller's contract.
                unsafe { call(kernel, index, gpu) }
            };
            let calls = (chain.len()..)
                .zip(group)
                .map(describe)
                .collect::<Result<Vec<_>>>()?;
            let nodes: cuda_graph::Result<Vec<_>> = match calls.len() {
                0 | 1 => calls.into_iter().map(|call| builder.launch(call)).collect(),
                _ => builder.fork(|fork| {
                    let branch = |call| fork.branch(|builder| builder.launch(call));
                    calls.into_iter().map(branch).collect()
                }),
            };
            chain.extend(group.iter().map(|kernel| Kernel::clone(kernel)).zip(nodes?));
        }
        Ok(Self(chain))
    }

    pub(super) fn len(&self) -> usize {
        self.0.len()
    }

    /// Whether the nodes from `first` on can be patched to `kernels`.
    pub(super) fn can_take(&self, first: usize, kernels: &[Cow<'_, Kernel>]) -> bool {
        let old = self.0.get(first..first + kernels.len());
        old.is_some_and(|old| {
            old.iter()
                .zip(kernels)
                .all(|((old, _), new)| old.attributes == new.attributes)
        })
    }

    /// Adds the kernels that differ from the nodes from `first` on to `patch`.
    ///
    /// # Safety
    ///
    /// That of [`build`](Self::build). Unless the patch is applied, the graph must not run again.
    pub(super) unsafe fn change(
        &mut self,
        first: usize,
        kernels: &[Cow<'_, Kernel>],
        patch: &mut Patch,
        gpu: &Gpu,
    ) -> Result<()> {
        for ((index, (old, node)), new) in self.0.iter_mut().enumerate().skip(first).zip(kernels) {
            if *old != **new {
                // SAFETY: by the caller's contract.
                patch.set(*node, unsafe { call(new, index, gpu) }?);
                old.assign(new);
            }
        }
        Ok(())
    }
}

/// The first kernel of a graph declares cuBLAS's workspace for all.
///
/// # Safety
///
/// That of [`Chain::build`].
unsafe fn call(kernel: &Kernel, index: usize, gpu: &Gpu) -> Result<cuda_graph::Kernel> {
    let function = (kernel.function.loaded.as_ref())
        .ok_or(Error::Unsupported("a kernel is not loaded on it"))?;
    let config = LaunchConfig {
        grid_dim: kernel.grid.into(),
        block_dim: kernel.block.into(),
        shared_mem_bytes: kernel.shared_bytes,
    };
    // SAFETY: it is the launch that the step has asked for, on memory that the caller vouches for.
    let mut call = unsafe { cuda_graph::Kernel::from_raw(function, config, &kernel.arguments) };
    if let Some(cluster) = kernel.attributes.cluster {
        call = call.cluster(cluster.into());
    }
    if kernel.attributes.cooperative {
        call = call.cooperative();
    }
    if kernel.attributes.programmatic {
        call = call.programmatic();
    }
    Ok(if index == 0 {
        call.also(gpu.blas.workspace.writes())
    } else {
        call
    })
}
