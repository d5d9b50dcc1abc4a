//! Records foreign work into a [`Segment`].
//!
//! Each capture makes a driver graph of its own, which joins a description only once it has
//! succeeded. A failed capture into an existing graph would make the driver destroy that graph, and
//! one into a conditional body crashes the process.
#![allow(unsafe_code)]

mod segment;
mod tracking;

use std::fmt;
use std::sync::Arc;

use cuda_graph_sys::CUresult;
use cudarc::driver::CudaStream;

use self::tracking::TrackingSuspended;
use crate::driver::{RawGraph, StreamRef};
use crate::memory::declared;
use crate::order::Lane;
use crate::own::{self, Activity, Deferred, Entered, Pause};
use crate::reclaim::ReclaimOnDrop;
use crate::{BoxError, Builder, CaptureError, Error, Node, Result};

pub use self::segment::Segment;

impl Builder {
    /// Records the work that `record` puts on the builder's stream, as one node.
    ///
    /// Nothing runs now. Buffers that `record` opens are declared and kept alive for you. If it
    /// fails or panics, the graph is unchanged and the stream stays usable.
    ///
    /// ```no_run
    /// # use cuda_graph::{Buffer, Graph};
    /// # let stream = cuda_graph::context(0)?.new_stream()?;
    /// # let (x, y) = (Buffer::<f32>::zeros(&stream, 8)?, Buffer::<f32>::zeros(&stream, 8)?);
    /// let mut g = Graph::builder(&stream);
    /// // SAFETY: the copy touches only buffers that the closure opens.
    /// unsafe { g.capture(|s| Ok(s.memcpy_dtod(&x.read(s)?, &mut y.write(s)?)?)) }?;
    /// # Ok::<(), cuda_graph::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// That of `record`, and those of [`Capture::begin`], [`Capture::end`] and [`add`](Self::add).
    ///
    /// # Safety
    ///
    /// That of [`Capture::begin`], for the work that `record` does.
    #[doc(alias = "cuStreamBeginCapture")]
    pub unsafe fn capture(
        &mut self,
        record: impl FnOnce(&Arc<CudaStream>) -> Result<(), BoxError>,
    ) -> Result<Node<Segment>> {
        let label = self.take_label();
        // SAFETY: by the caller's contract.
        let capture = unsafe { Capture::begin(self.stream()) }?;
        match (record(self.stream()), capture.end()) {
            // Stray work has already run, which matters more than the closure's own error.
            (_, Err(stray @ Error::Capture(CaptureError::StrayWork))) => Err(stray),
            (Err(error), _) => Err(error.into()),
            (Ok(()), segment) => self.add_labelled(label, segment?),
        }
    }
}

/// A capture in progress, for code that cannot put the work in one closure.
///
/// Prefer [`Builder::capture`]. Dropping this ends the capture and discards what it recorded.
pub struct Capture {
    open: Option<Open>,
    _reclaim: ReclaimOnDrop,
}

struct Open {
    lane: Arc<Lane>,
    stream: Deferred<Arc<CudaStream>>,
    id: Option<u64>,
    _tracking: TrackingSuspended,
    _activity: Entered,
    _pause: Pause,
}

impl Capture {
    /// Starts recording the work that this thread puts on `stream`.
    ///
    /// Work on other streams is recorded only if they are forked from this one and joined again.
    /// Otherwise it runs at once, which is noticed only if it uses this crate's buffers.
    ///
    /// # Errors
    ///
    /// [`CaptureError::LegacyStream`] for the default stream, [`Error::InCapture`] if this thread
    /// is capturing already, and [`Error::StreamCapturing`] if the stream is being captured.
    ///
    /// # Safety
    ///
    /// The recorded work runs at every launch of every graph that holds the segment. So:
    ///
    /// - All that it uses must stay valid until those graphs, their executables and their launches
    ///   are gone. That is seen to for buffers that this thread opens, with `read` or `write`,
    ///   during the capture, for a `Communicator` that it locks in it, and for what the work both allocates
    ///   and frees. For the rest, such as cudarc slices, modules and library handles, it is enough to
    ///   hand them to [`Segment::keep`] or [`Builder::keep`]. Ordering their other users is up to you.
    /// - It must write only to those of this crate's buffers that it opened with `write`. Those
    ///   opened with `accumulate` it may touch as a kernel that [accumulates] may.
    /// - It must stay within its memory for any contents that the program gives those buffers, and
    ///   after any change that the program makes to the graph's nodes.
    /// - No other thread may put work on `stream` until the capture ends, or rely on cudarc's event
    ///   tracking for its `CudaContext`, which is off for that time.
    ///
    /// [accumulates]: crate::Kernel::new
    pub unsafe fn begin(stream: &Arc<CudaStream>) -> Result<Self> {
        Activity::allow_eager()?;
        if Activity::current() == Activity::Releasing {
            return Err(CaptureError::InDestructor.into());
        }
        let raw = StreamRef::of(stream);
        if raw.is_legacy() {
            return Err(CaptureError::LegacyStream.into());
        }
        // cudarc stores errors that it cannot return. An old one must not be blamed on the capture.
        stream.context().check_err()?;
        let reclaim = ReclaimOnDrop;
        let (lane, pause) = (Lane::of(stream), own::pause());
        lane.begin_capture()?;
        let asked = raw.capture_id();
        let id = asked.as_ref().ok().copied().flatten();
        declared::start(id);
        Activity::set_give_way(None);
        tracing::debug!(id, "capture began");
        let open = Open {
            lane,
            stream: Deferred::new(stream.clone()),
            id,
            // SAFETY: by the caller's contract.
            _tracking: unsafe { TrackingSuspended::new(stream.context()) },
            _activity: Activity::Capturing.enter(),
            _pause: pause,
        };
        let capture = Self {
            open: Some(open),
            _reclaim: reclaim,
        };
        match asked {
            Err(error @ Error::Driver(_)) => Err(error),
            // If the capture has been invalidated already, `end` will say so.
            _ => Ok(capture),
        }
    }

    /// Whether `stream` is being captured, by this crate or by other code.
    ///
    /// # Errors
    ///
    /// If the driver fails.
    #[doc(alias = "cuStreamIsCapturing")]
    pub fn is_open_on(stream: &Arc<CudaStream>) -> Result<bool> {
        Activity::allow_driver()?;
        Lane::of(stream).context().bind()?;
        StreamRef::of(stream).is_capturing()
    }

    /// Has `give_way` called before this thread is refused something for being in the capture: a
    /// launch, a wait, an allocation, or a buffer on another stream. If it ends the capture, that
    /// call goes ahead. Until it has, its own such calls are refused.
    ///
    /// It is for a library that captures behind its users' backs.
    pub fn on_conflict(&mut self, give_way: fn()) {
        Activity::set_give_way(Some(give_way));
    }

    /// Takes out what has been recorded so far, if anything, and goes on recording.
    ///
    /// Streams that were forked must have been joined. The segment declares every buffer that has
    /// been opened since [`begin`](Self::begin).
    ///
    /// # Errors
    ///
    /// Those of [`end`](Self::end), except that an empty capture gives `None`. After an error the
    /// capture can only be dropped, and work that is put on the stream until then is discarded.
    pub fn split(&mut self) -> Result<Option<Segment>> {
        let open = self
            .open
            .as_mut()
            .expect("only `end` and `drop` close a capture");
        let context = open.lane.context().clone();
        let segment = (open.end_driver_capture())
            .and_then(|graph| Segment::audited(graph, declared::so_far()?, context));
        open.id = None;
        // Resume even after an error. Otherwise work that is put on the stream before the drop
        // would run, with nothing to order it.
        let raw = StreamRef::of(&open.stream);
        let resumed = raw.begin_capture();
        let segment = match segment {
            Err(Error::Capture(CaptureError::Empty)) => None,
            audited => Some(audited?),
        };
        open.id = resumed.and_then(|()| raw.capture_id())?;
        declared::start(open.id);
        Ok(segment)
    }

    /// Whether any of this crate's buffers has been opened in it.
    pub fn has_buffers(&self) -> bool {
        declared::has_any()
    }

    /// Ends the capture, and checks that what it recorded can be replayed.
    ///
    /// # Errors
    ///
    /// A [`CaptureError`] if the capture is empty or was invalidated, has a fork that was not
    /// joined, copies pageable memory, leaves an allocation unfreed, or sent work to another
    /// stream. The stream is usable afterwards.
    #[doc(alias = "cuStreamEndCapture")]
    pub fn end(mut self) -> Result<Segment> {
        let open = self
            .open
            .take()
            .expect("only `end` and `drop` close a capture");
        let context = open.lane.context().clone();
        let (graph, uses) = open.close()?;
        Segment::audited(graph, uses, context)
    }
}

impl Open {
    /// Ends the driver's capture, and explains a failure.
    fn end_driver_capture(&self) -> Result<Deferred<RawGraph>> {
        let raw = StreamRef::of(&self.stream);
        let bound = self.lane.context().bind();
        let is_still_ours = raw.capture_id().map(|id| id.is_some() && id == self.id);
        match bound
            .and(raw.end_capture(self.stream.context()))
            .map(Deferred::new)
        {
            Err(error) if error.is_device_fault() => Err(error),
            Err(Error::Driver(e)) if e.code == CUresult::CUDA_ERROR_STREAM_CAPTURE_UNJOINED.0 => {
                Err(CaptureError::Unjoined.into())
            }
            Err(Error::Driver(e))
                if e.code == CUresult::CUDA_ERROR_STREAM_CAPTURE_INVALIDATED.0 =>
            {
                Err(CaptureError::Invalidated.into())
            }
            _ if !is_still_ours? => Err(CaptureError::Invalidated.into()),
            other => other,
        }
    }

    fn close(self) -> Result<(Deferred<RawGraph>, declared::Uses)> {
        let ended = self.end_driver_capture();
        self.lane.capture_ended();
        let declared = declared::finish();
        // Taking cudarc's stored error also keeps it out of some later, unrelated call.
        let hidden = self.stream.context().check_err().map_err(Error::from);
        if matches!(declared, Err(Error::Capture(CaptureError::StrayWork))) {
            return Err(CaptureError::StrayWork.into());
        }
        let graph = ended?;
        if let Err(Error::Driver(hidden)) = hidden {
            return Err(CaptureError::Hidden(hidden).into());
        }
        Ok((graph, declared?))
    }
}

impl Drop for Capture {
    fn drop(&mut self) {
        if let Some(open) = self.open.take() {
            let error = open.close().err().map(tracing::field::display);
            tracing::debug!(error, "capture abandoned");
        }
    }
}

impl fmt::Debug for Capture {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let id = self.open.as_ref().and_then(|open| open.id);
        f.debug_struct("Capture").field("id", &id).finish()
    }
}
