//! Waiting for launches without holding the executable.

use std::pin::Pin;
use std::sync::{Arc, Weak};
use std::task::{Context, Poll, Waker};
use std::time::Duration;
use std::{fmt, thread};

use crate::driver::Event;
use crate::lower::Panics;
use crate::order::{Lane, Mark};
use crate::own::{Activity, Deferred};
use crate::reclaim::ReclaimOnDrop;
use crate::sync::Mutex;
use crate::{Error, Result};

const FIRST_NAP: Duration = Duration::from_micros(20);
const LONGEST_NAP: Duration = Duration::from_millis(1);

/// The end of an executable's launches up to some moment. Later launches do not delay it.
///
/// As a future it works with any executor. While it is pending, a thread watches the device, and
/// wakes the task at most a millisecond late.
#[must_use = "dropping it does not wait"]
pub struct Completion {
    shared: Arc<Shared>,
    last_launch: Option<Mark>,
    panics: Panics,
    _reclaim: ReclaimOnDrop,
}

struct Shared {
    event: Deferred<Event>,
    /// Present while a thread is watching.
    waker: Mutex<Option<Waker>>,
}

impl Completion {
    pub(super) fn after(
        last_launch: Option<Mark>,
        lane: &Arc<Lane>,
        panics: Panics,
    ) -> Result<Self> {
        Activity::allow_eager()?;
        lane.context().bind()?;
        // An event that has never been recorded counts as fired.
        let event = Deferred::new(Event::new(lane.context().cudarc())?);
        if let Some(mark) = &last_launch {
            mark.precede(lane)?;
            lane.call(|stream| stream.require_eager().and_then(|()| event.record(stream)))?;
        }
        let waker = Mutex::default();
        Ok(Self {
            shared: Arc::new(Shared { event, waker }),
            last_launch,
            panics,
            _reclaim: ReclaimOnDrop,
        })
    }

    /// Whether the launches have ended.
    ///
    /// # Errors
    ///
    /// A device fault, or [`Error::CallbackPanicked`] if a callback has panicked.
    pub fn is_done(&self) -> Result<bool> {
        Activity::allow_eager()?;
        if self.shared.event.has_fired()? {
            self.conclude().map(|()| true)
        } else {
            Ok(false)
        }
    }

    /// Blocks until the launches have ended.
    ///
    /// # Errors
    ///
    /// A device fault, or [`Error::CallbackPanicked`] if a callback has panicked.
    pub fn wait(&self) -> Result<()> {
        Activity::allow_eager()?;
        self.shared.event.synchronize()?;
        self.conclude()
    }

    fn conclude(&self) -> Result<()> {
        if let Some(mark) = &self.last_launch {
            mark.note_passed();
        }
        self.panics.report()
    }
}

impl Future for Completion {
    type Output = Result<()>;

    fn poll(self: Pin<&mut Self>, task: &mut Context<'_>) -> Poll<Self::Output> {
        if self.is_done()? {
            return Poll::Ready(Ok(()));
        }
        let waker = task.waker().clone();
        let earlier = self.shared.waker.lock().replace(waker);
        if earlier.is_none() {
            let shared = Arc::downgrade(&self.shared);
            thread::Builder::new()
                .name("cuda-graph wait".into())
                .spawn(move || wake_when_done(&shared))
                .map_err(Error::Io)?;
        }
        Poll::Pending
    }
}

/// Polls, since the driver runs no host function after a fault and the task would never wake.
fn wake_when_done(shared: &Weak<Shared>) {
    let mut nap = FIRST_NAP;
    while let Some(shared) = shared.upgrade() {
        if !matches!(shared.event.has_fired(), Ok(false)) {
            let waker = shared.waker.lock().take();
            return waker.into_iter().for_each(Waker::wake);
        }
        thread::sleep(nap);
        nap = (nap * 2).min(LONGEST_NAP);
    }
}

impl fmt::Debug for Completion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Completion").finish_non_exhaustive()
    }
}
