//! Records a step into someone else's graph.

use std::borrow::Cow;
use std::mem;
use std::sync::Arc;

use candle_core::Tensor;
use cuda_graph::{Buffer, Builder, Graph, Node, Segment};

use super::lower::Lowered;
use super::{Runner, spoilt};
use crate::device::tensor::address_of;
use crate::intercept::forward;
use crate::intercept::net::Net;
use crate::intercept::piece::Piece;
use crate::intercept::process::TABLE;
use crate::intercept::recorder::{self, Ending, Recorder};
use crate::intercept::stop::Stop;
use crate::intercept::tracer::{Purpose, zero_survivors};
use crate::memory::pins::Resource;
use crate::memory::registry::{Watch, any_is_freed};
use crate::optimize::Usage;
use crate::trace::{Kernel, Op, Trace};
use crate::{Error, Result};

impl Runner {
    pub(crate) fn builder(&self) -> Builder {
        Graph::builder(&self.gpu.stream)
    }

    pub(crate) fn segment<R>(
        &self,
        builder: &mut Builder,
        mut step: impl FnMut() -> candle_core::Result<R>,
    ) -> Result<(Node<Segment>, R)> {
        if recorder::is_active() {
            return Err(Error::NotRecordable {
                reason: "it is inside another step",
            });
        }
        self.enter()?;
        // Its results stay in its arena, where another segment's temporaries would overwrite them.
        let pools = self.graph_pools.with_own_temporaries(&self.budget);
        let recorder = Recorder::begin(&self.tools, &pools, Purpose::Segment, Vec::new())?;
        let id = recorder.id;
        let result = step();
        let ending = recorder.finish(result.is_err());
        zero_survivors(&self.gpu, id);

        let has_left_tensors = || !TABLE.survivors(id).is_empty();
        let add = move || match (ending, result.map_err(Error::from)) {
            (Ending::Lost { error, .. }, _) | (_, Err(error)) => Err(error),
            (Ending::Ran(_), _) => unreachable!("a segment never runs while it is traced"),
            (Ending::Held(piece, watch, _), Ok(result)) => {
                let (earlier, last) = self.seal(*piece, &watch, has_left_tensors())?;
                let add_all = |builder: &mut Builder| {
                    (earlier.into_iter()).try_for_each(|segment| builder.add(segment).map(drop))?;
                    builder.add(last)
                };
                // A fork with one branch is used for its rollback: if one is refused, all are
                // removed.
                Ok((builder.fork(|fork| fork.branch(add_all))?, result))
            }
        };
        // No launch will ever compute what the step has put in its caches.
        add().map_err(|error| {
            if has_left_tensors() {
                spoilt(error)
            } else {
                error
            }
        })
    }

    /// Makes segments that own all that they use, and returns the last apart. There are several only
    /// if optimised kernels have to come before or after work that was captured whole.
    fn seal(
        &self,
        mut piece: Piece,
        watch: &Watch,
        has_left_tensors: bool,
    ) -> Result<(Vec<Segment>, Segment)> {
        let trace = Trace {
            ops: mem::take(&mut piece.ops),
            ..Trace::default()
        };
        if trace.ops.iter().any(Op::is_opaque) {
            return Err(Error::NotRecordable {
                reason: "it adds nodes whose use of memory cannot be seen",
            });
        }
        let addresses = trace.addresses();
        let pins = watch.pin(|resource, range| match resource {
            Resource::Memory(_) => !addresses.within(&range).is_empty(),
            Resource::Library(_) => true,
            Resource::Generator(_) => false,
            Resource::Communicator(handle) => {
                trace.ops.iter().any(|op| op.uses_communicator(handle))
            }
        });
        if has_left_tensors && any_is_freed(&pins) {
            return Err(Error::ReplacesState);
        }
        let optimized = self.optimize(&trace.ops, &mut piece, Usage::Replayed(&[]));
        // A segment needs some work, even if nothing looks at its results.
        let optimized = optimized.filter(|new| new.ops.iter().any(Op::is_work));
        let (ops, captured_from) = (optimized.as_ref())
            .map_or((&trace.ops, piece.captured_from), |new| {
                (&new.ops, new.captured_from)
            });
        let lowered = Lowered::new(ops, captured_from, &mut piece.staging, &self.gpu.helpers)
            .map_err(|shortage| Error::NotRecordable {
                reason: Stop::from(shortage).reason(),
            })?;
        let (mut segments, mut done) = (Vec::new(), 0);
        for (&place, whole) in lowered
            .segment_places
            .iter()
            .zip(mem::take(&mut piece.segments))
        {
            segments.extend(self.record(&lowered.kernels[done..place])?);
            segments.push(whole);
            done = place;
        }
        segments.extend(self.record(&lowered.kernels[done..])?);
        self.gpu.in_turn(|| {
            piece.settle(&self.gpu)?;
            // SAFETY: these are uploads into blocks that the piece holds.
            unsafe { forward::issue(&self.gpu, &lowered.prelude) }
        })?;
        // The graph may be launched on any stream, and its constants have to be there.
        self.gpu.raw_stream().synchronize()?;
        let owners = Arc::new((
            Vec::from_iter(lowered.kernels.iter().map(|kernel| kernel.function.clone())),
            pins,
            piece.chunks,
            piece.slots,
            piece.staging.blocks,
            self.gpu.clone(),
        ));
        let mut segments = Vec::from_iter(
            segments
                .into_iter()
                .map(|segment| segment.keep(owners.clone()).locked()),
        );
        let last = segments.pop().ok_or(Error::NotRecordable {
            reason: Stop::NoWork.reason(),
        })?;
        Ok((segments, last))
    }

    /// The caller has to make the segment keep what the kernels use.
    fn record(&self, kernels: &[Cow<'_, Kernel>]) -> Result<Option<Segment>> {
        if kernels.is_empty() {
            return Ok(None);
        }
        let net = Net::open(&self.gpu)?;
        drop(self.gpu.blas.workspace.write(&self.gpu.stream)?);
        for kernel in kernels {
            // SAFETY: the stream is being captured, so nothing runs.
            unsafe { self.gpu.raw_stream().launch(kernel) }?;
        }
        net.close()
    }

    /// Adds a segment that sets `flag` to whether `condition` is not zero.
    pub(crate) fn test(
        &self,
        builder: &mut Builder,
        condition: &Tensor,
        flag: &Buffer<u8>,
    ) -> Result<()> {
        let test = || {
            let is_set = condition.ne(0.0)?;
            let from = address_of(&is_set)?;
            let flag = flag.write(&self.gpu.stream).map_err(Error::from)?;
            // SAFETY: both are one byte, and the segment keeps them.
            Ok(
                unsafe { self.gpu.raw_stream().copy(flag.address(), from, 1) }
                    .map_err(Error::from)?,
            )
        };
        self.segment(builder, test).map(drop)
    }
}
