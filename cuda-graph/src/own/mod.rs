//! Who keeps what alive, and when it is finally dropped.
//!
//! Everything whose destructor calls CUDA or user code sits in a [`Deferred`], so dropping it is
//! safe anywhere: under a lock, in a capture, in a callback or on a driver thread. The destructor
//! runs later, in [`reclaim`](crate::reclaim()).
//!
//! The user's values are dropped after this crate's own. The drop of a user's value may wait until
//! the driver graphs that hold its work are gone, as that of an NCCL communicator does.

mod activity;
mod release_queue;
mod retirement;

use std::ops::{Deref, DerefMut};
use std::panic::{self, AssertUnwindSafe};
use std::sync::{Arc, LazyLock};
use std::{any::Any, fmt, mem};

use self::release_queue::ReleaseQueue;
use crate::Result;
use crate::driver::UserObject;

pub(crate) use self::activity::{Activity, Entered};
pub(crate) use self::retirement::{Fence, MAX_SUPERSEDED, Retirement};

pub(crate) type Payload = Box<dyn Send>;
pub(crate) type Pause = release_queue::Pause<'static, Payload>;

pub(crate) static QUEUE: LazyLock<ReleaseQueue<Payload>> = LazyLock::new(ReleaseQueue::new);

/// Keeps every release waiting, for the length of a capture.
pub(crate) fn pause() -> Pause {
    QUEUE.pause()
}

/// Hands `value` to the driver, which queues it once no graph or launch holds the object.
pub(crate) fn user_object(value: impl Send + 'static) -> Result<UserObject> {
    UserObject::new(Box::new(Deferred::new(value)))
}

/// Drops `value` in a later [`reclaim`](crate::reclaim()), so at a moment when its destructor may call CUDA.
///
/// Use it for a cudarc slice or module that has to go while some thread may be capturing. It is
/// dropped after the graphs and executables that are waiting to be.
pub fn release_later(value: impl Send + 'static) {
    QUEUE.push_last(Box::new(value));
}

/// Runs user code that must not unwind into its caller, and returns a panic's message.
pub(crate) fn catch_panic(code: impl FnOnce()) -> Result<(), String> {
    panic::catch_unwind(AssertUnwindSafe(code)).map_err(|panic: Box<dyn Any + Send>| {
        let message = (panic.downcast_ref::<&str>().map(|text| (*text).to_owned()))
            .or_else(|| panic.downcast_ref::<String>().cloned())
            .unwrap_or_else(|| "a panic without a message".into());
        // The panic's own destructor is user code too.
        if let Err(second) = panic::catch_unwind(AssertUnwindSafe(|| drop(panic))) {
            mem::forget(second);
        }
        message
    })
}

/// A value whose destructor runs in a later [`reclaim`](crate::reclaim()).
pub(crate) struct Deferred<T: Send + 'static> {
    value: Option<T>,
    goes_last: bool,
}

impl<T: Send + 'static> Deferred<T> {
    pub(crate) fn new(value: T) -> Self {
        Self {
            value: Some(value),
            goes_last: false,
        }
    }

    /// For a value of the user's.
    pub(crate) fn last(value: T) -> Self {
        Self {
            value: Some(value),
            goes_last: true,
        }
    }
}

impl<T: Send + 'static> Deref for Deferred<T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.value.as_ref().expect("only `drop` takes the value")
    }
}

impl<T: Send + 'static> DerefMut for Deferred<T> {
    fn deref_mut(&mut self) -> &mut T {
        self.value.as_mut().expect("only `drop` takes the value")
    }
}

impl<T: Send + 'static> Drop for Deferred<T> {
    fn drop(&mut self) {
        match self.goes_last {
            true => release_later(self.value.take()),
            false => QUEUE.push(Box::new(self.value.take())),
        }
    }
}

/// A share in a value that is only kept, never looked at.
#[derive(Clone)]
pub(crate) struct Owner(Arc<dyn Send + Sync>);

impl Owner {
    pub(crate) fn new(value: impl Send + 'static) -> Self {
        // The mutex is never locked. It makes the value `Sync`.
        Self(Arc::new(Deferred::last(std::sync::Mutex::new(value))))
    }

    /// A share in a value that may be dropped anywhere, and so is not deferred.
    pub(crate) fn shared(value: Arc<impl Send + Sync + 'static>) -> Self {
        Self(value)
    }

    /// The same for all shares in one value.
    pub(crate) fn id(&self) -> usize {
        Arc::as_ptr(&self.0).addr()
    }
}

impl fmt::Debug for Owner {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Owner")
    }
}
