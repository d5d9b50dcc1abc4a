//! Positions on a stream, and waiting for them from elsewhere.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, LazyLock, OnceLock, Weak};

use cudarc::driver::CudaStream;

use super::usage::Position;
use crate::context::{Context, intern, live};
use crate::driver::{Event, StreamRef};
use crate::own::{Activity, Deferred, Fence};
use crate::sync::{Condvar, Mutex, get_or_try_init, next_serial};
use crate::{Error, Result};

static LANES: LazyLock<Mutex<Vec<Weak<Lane>>>> = LazyLock::new(Mutex::default);

/// One stream, with a count of the work that this crate has put on it.
///
/// An event costs about a sixth of a small launch, so none is recorded until someone else has to
/// wait. That event then covers all work so far, which can only make the wait longer than needed.
/// The per-thread stream is the exception: no other thread can reach it, so it records every time.
pub(crate) struct Lane {
    stream: Deferred<Arc<CudaStream>>,
    context: Arc<Context>,
    /// The thread whose per-thread stream this is.
    thread: Option<u64>,
    event: OnceLock<Deferred<Event>>,
    /// The device is known to have passed every tick up to this one.
    passed: AtomicU64,
    state: Mutex<State>,
    call_ended: Condvar,
}

#[derive(Default)]
struct State {
    submitted: u64,
    recorded: u64,
    /// Driver calls in progress on the stream, which must end before a capture begins.
    calls: usize,
    /// New calls are refused: a capture is open, or is waiting for `calls` to end.
    capturing: bool,
    /// The capture is open, and the event just before it has been recorded.
    is_capture_open: bool,
}

fn thread_of(stream: &CudaStream) -> Option<u64> {
    thread_local! {
        static THREAD: u64 = next_serial();
    }
    StreamRef::of(stream)
        .is_per_thread()
        .then(|| THREAD.with(|id| *id))
}

impl Lane {
    pub(crate) fn of(stream: &Arc<CudaStream>) -> Arc<Self> {
        let context = Context::of(stream.context());
        let make = || Self {
            stream: Deferred::new(stream.clone()),
            context: context.clone(),
            thread: thread_of(stream),
            event: OnceLock::new(),
            passed: AtomicU64::new(0),
            state: Mutex::default(),
            call_ended: Condvar::default(),
        };
        intern(&LANES, |lane| lane.serves(stream), make)
    }

    /// Whether any code is capturing a stream that this crate has used and this thread can reach.
    pub(crate) fn is_any_captured() -> bool {
        (live(&LANES).iter())
            .any(|lane| lane.serves(&lane.stream) && StreamRef::of(&lane.stream).is_captured())
    }

    /// Whether `stream` means this lane on the calling thread.
    #[inline]
    pub(crate) fn serves(&self, stream: &CudaStream) -> bool {
        **self.stream == *stream && self.thread == thread_of(stream)
    }

    /// This lane, or the calling thread's if this is another's per-thread stream.
    pub(crate) fn for_this_thread(self: &Arc<Self>) -> Arc<Self> {
        if self.serves(&self.stream) {
            self.clone()
        } else {
            Self::of(&self.stream)
        }
    }

    pub(crate) fn stream(&self) -> &Arc<CudaStream> {
        &self.stream
    }

    pub(crate) fn context(&self) -> &Arc<Context> {
        &self.context
    }

    pub(crate) fn id(self: &Arc<Self>) -> usize {
        Arc::as_ptr(self).addr()
    }

    /// Calls the driver on the stream, unless it is being captured. The lane must be this thread's.
    #[inline]
    pub(crate) fn call<R>(&self, call: impl FnOnce(StreamRef<'_>) -> Result<R>) -> Result<R> {
        {
            let mut state = self.state.lock();
            if state.capturing {
                return Err(Error::StreamCapturing);
            }
            state.calls += 1;
        }
        let result = call(StreamRef::of(&self.stream));
        let mut state = self.state.lock();
        state.calls -= 1;
        if state.capturing {
            self.call_ended.notify_all();
        }
        result
    }

    /// The position after all that is on the stream now. The lane must be this thread's.
    #[inline]
    pub(crate) fn mark(self: &Arc<Self>) -> Mark {
        let mut state = self.state.lock();
        state.submitted += 1;
        let tick = state.submitted;
        if state.is_capture_open {
            state.recorded = tick;
        } else if self.thread.is_some()
            && let Err(error) = self.record(&mut state)
        {
            tracing::debug!(%error, "other threads cannot wait for this work yet");
        }
        Mark {
            lane: self.clone(),
            tick,
        }
    }

    fn event(&self) -> Result<&Event> {
        let create = || {
            if self.thread.is_some() {
                self.context.prepare_for_thread_exits()?;
            }
            Event::new(self.context.cudarc()).map(Deferred::new)
        };
        Ok(get_or_try_init(&self.event, create)?)
    }

    fn record(&self, state: &mut State) -> Result<()> {
        let stream = StreamRef::of(&self.stream);
        self.context.bind()?;
        // We cannot record on another thread's per-thread stream. That stream records at every
        // mark, so an event is missing only if other code was capturing it then.
        if !self.serves(&self.stream) {
            return Err(Error::StreamCapturing);
        }
        stream.require_eager()?;
        self.event()?.record(stream)?;
        state.recorded = state.submitted;
        Ok(())
    }

    /// An event that fires no earlier than `tick`, and the tick that it is known to cover.
    fn event_after(&self, tick: u64) -> Result<(&Event, u64)> {
        let mut state = self.state.lock();
        if state.recorded < tick {
            self.record(&mut state)?;
        }
        Ok((self.event()?, state.recorded))
    }

    /// Starts a capture, with an event before it for those who need the stream's earlier work.
    pub(crate) fn begin_capture(&self) -> Result<()> {
        let mut state = self.state.lock();
        if state.capturing {
            return Err(Error::StreamCapturing);
        }
        state.capturing = true;
        while state.calls > 0 {
            state = self.call_ended.wait(state);
        }
        let begun = self.record(&mut state);
        let begun = begun.and_then(|()| StreamRef::of(&self.stream).begin_capture());
        (state.capturing, state.is_capture_open) = (begun.is_ok(), begun.is_ok());
        begun
    }

    /// Reopens the lane after the driver's capture has ended.
    pub(crate) fn capture_ended(&self) {
        let mut state = self.state.lock();
        (state.capturing, state.is_capture_open) = (false, false);
    }
}

/// A position on a lane.
#[derive(Clone)]
pub(crate) struct Mark {
    lane: Arc<Lane>,
    tick: u64,
}

impl PartialEq for Mark {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.lane, &other.lane) && self.tick == other.tick
    }
}

impl Mark {
    pub(crate) fn context(&self) -> &Arc<Context> {
        &self.lane.context
    }

    /// Answers from memory, without calling the driver.
    #[inline]
    pub(crate) fn is_known_passed(&self) -> bool {
        self.lane.passed.load(Ordering::Acquire) >= self.tick
    }

    pub(crate) fn note_passed(&self) {
        self.lane.passed.fetch_max(self.tick, Ordering::Release);
    }

    /// Makes later work on `lane`, which must be this thread's, run after this position.
    #[inline]
    pub(crate) fn precede(&self, lane: &Arc<Lane>) -> Result<()> {
        if Arc::ptr_eq(&self.lane, lane) {
            return Ok(());
        }
        lane.call(|stream| self.precede_stream(stream))
    }

    pub(crate) fn precede_stream(&self, stream: StreamRef<'_>) -> Result<()> {
        if self.has_passed() {
            return Ok(());
        }
        stream.wait(self.lane.event_after(self.tick)?.0)
    }
}

impl Fence for Mark {
    fn has_passed(&self) -> bool {
        let ask = || {
            let (event, covered) = self.lane.event_after(self.tick)?;
            if event.has_fired()? {
                self.lane.passed.fetch_max(covered, Ordering::Release);
            }
            Ok::<_, Error>(())
        };
        if !self.is_known_passed()
            && let Err(error) = ask()
        {
            tracing::debug!(%error, "work counts as still running");
        }
        self.is_known_passed()
    }

    fn wait(&self) -> Result<()> {
        if self.is_known_passed() {
            return Ok(());
        }
        let lane = &self.lane;
        lane.context.bind()?;
        let (submitted, has_event) = {
            let state = lane.state.lock();
            (state.submitted, state.recorded >= self.tick)
        };
        // Waiting for the stream itself saves recording an event.
        let synchronize =
            |stream: StreamRef<'_>| stream.require_eager().and_then(|()| stream.synchronize());
        let direct = (!has_event && lane.thread.is_none()).then(|| lane.call(synchronize));
        let covered = match direct {
            Some(Ok(())) => submitted,
            None | Some(Err(Error::StreamCapturing)) => {
                let (event, covered) = lane.event_after(self.tick)?;
                event.synchronize()?;
                covered
            }
            Some(Err(error)) => return Err(error),
        };
        lane.passed.fetch_max(covered, Ordering::Release);
        Ok(())
    }
}

impl Position for Mark {
    fn lane_id(&self) -> usize {
        self.lane.id()
    }

    fn tick(&self) -> u64 {
        self.tick
    }

    fn is_past(&self) -> bool {
        self.is_known_passed() || (Activity::is_eager() && self.has_passed())
    }
}
