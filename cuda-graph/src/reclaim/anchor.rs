//! Keeps an executable's owners alive for the launches that outlast it.
#![allow(unsafe_code)]

use std::ops::{Deref, DerefMut};
use std::sync::{Arc, LazyLock, Weak};

use crate::Result;
use crate::driver::{Event, NodeParams, PrivateStream, RawExecutable, RawGraph};
use crate::order::Mark;
use crate::own::{Fence, Payload, QUEUE, user_object};
use crate::sync::Mutex;

/// A value that, when dropped, passes to a driver user object until a launch has ended.
///
/// The user object is not on the executable itself. There it would slow every launch down, and it
/// could not take on the owners that node updates bring. It is on an empty graph that is launched
/// behind the last launch, and only if that is still running.
pub(crate) struct Anchored<T: Send + 'static> {
    value: Option<T>,
    is_used: bool,
    until: Option<Mark>,
}

impl<T: Send + 'static> Anchored<T> {
    pub(crate) fn new(value: T) -> Self {
        Self {
            value: Some(value),
            is_used: false,
            until: None,
        }
    }

    /// Says that a launch uses the value. One that was swapped in and out between two needs no hold.
    #[inline]
    pub(crate) fn note_use(&mut self) {
        self.is_used = true;
    }

    /// Names the executable's last launch, just before the drop.
    pub(crate) fn hold_until(&mut self, end: Option<Mark>) {
        self.until = end.filter(|_| self.is_used);
    }

    /// Like `hold_until`, for two values that must be dropped together, this one first. It takes
    /// both values, so neither may be used afterwards.
    pub(crate) fn hold_with<U: Send>(&mut self, other: &mut Anchored<U>, end: Option<Mark>) {
        let mut both = Anchored::new((self.value.take(), other.value.take()));
        both.is_used = self.is_used || other.is_used;
        both.hold_until(end);
        (self.until, other.until) = (None, None);
    }
}

impl<T: Send + 'static> Deref for Anchored<T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.value
            .as_ref()
            .expect("the value goes only just before the drop")
    }
}

impl<T: Send + 'static> DerefMut for Anchored<T> {
    fn deref_mut(&mut self) -> &mut T {
        self.value
            .as_mut()
            .expect("the value goes only just before the drop")
    }
}

impl<T: Send + 'static> Drop for Anchored<T> {
    fn drop(&mut self) {
        if let Some(end) = self.until.take() {
            let value: Payload = Box::new(self.value.take());
            let value = Mutex::new(Some(value));
            QUEUE.push(Box::new(Handover(Arc::new(Held { end, value }))));
        }
    }
}

/// A value that a launch may be using.
struct Held {
    end: Mark,
    value: Mutex<Option<Payload>>,
}

/// What user objects hold. The driver releases one on its own thread, some time after the launch.
static WITH_DRIVER: LazyLock<Mutex<Vec<Weak<Held>>>> = LazyLock::new(Mutex::default);

fn register(held: &Arc<Held>) {
    let mut listed = WITH_DRIVER.lock();
    if listed.len() == listed.capacity() {
        listed.retain(|held| held.strong_count() > 0);
        let live = listed.len();
        listed.reserve(live);
    }
    listed.push(Arc::downgrade(held));
}

/// Queues the values whose launches have ended, without waiting for the driver to return them.
pub(super) fn recall_ended() {
    let listed = Vec::from_iter(WITH_DRIVER.lock().iter().filter_map(Weak::upgrade));
    for held in listed.iter().filter(|held| held.end.has_passed()) {
        let value = held.value.lock().take();
        value.into_iter().for_each(|value| QUEUE.push(value));
    }
}

/// Waits in the release queue until the driver can be called. Its drop then hands the value to a
/// user object, if the launch is still running.
struct Handover(Arc<Held>);

/// The user object's payload.
struct HeldByDriver {
    launch_end: Event,
    _held: Arc<Held>,
}

impl Drop for HeldByDriver {
    /// Nothing promises that an empty graph waits for its stream. If it has, this returns at once.
    fn drop(&mut self) {
        if let Err(error) = self.launch_end.synchronize() {
            tracing::debug!(%error, "a launch ended in a fault");
        }
    }
}

impl Handover {
    fn hand_to_driver(&self) -> Result<()> {
        let context = self.0.end.context();
        context.bind()?;
        let (stream, mut graph) = (
            PrivateStream::new(context.cudarc())?,
            RawGraph::new(context.cudarc())?,
        );
        self.0.end.precede_stream(stream.get())?;
        let keeper = graph.get().expect("a new graph has no parent");
        // SAFETY: the node names nothing.
        unsafe { keeper.add(&[], &NodeParams::Empty) }?;
        let launch_end = Event::new(context.cudarc())?;
        launch_end.record(stream.get())?;
        let payload = HeldByDriver {
            launch_end,
            _held: self.0.clone(),
        };
        register(&self.0);
        keeper.attach(&user_object(payload)?)?;
        let mut keeper =
            RawExecutable::new(keeper, 0, None).map_err(|rejection| rejection.error)?;
        // The driver frees a running executable later, outside our lock, so no link may be left.
        drop(graph);
        // SAFETY: it runs nothing.
        unsafe { keeper.launch(stream.get()) }
    }
}

impl Drop for Handover {
    fn drop(&mut self) {
        if self.0.end.has_passed() {
            return;
        }
        let held = self.hand_to_driver().or_else(|error| {
            tracing::debug!(%error, "a drop has to wait for its launch");
            self.0.end.wait()
        });
        match held {
            // After a fault nothing is running any more.
            Err(error) if !error.is_device_fault() => {
                tracing::warn!(%error, "a launch may still be running, so its owners are leaked");
                std::mem::forget(self.0.clone());
            }
            _ => {}
        }
    }
}
