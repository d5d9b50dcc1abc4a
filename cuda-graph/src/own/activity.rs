//! What this thread is in the middle of, which decides what it may ask of the driver.

use std::cell::Cell;
use std::marker::PhantomData;

use crate::{Error, Result};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Activity {
    Idle,
    Capturing,
    InCallback,
    Releasing,
}

thread_local! {
    static CURRENT: Cell<Activity> = const { Cell::new(Activity::Idle) };
    static GIVE_WAY: Cell<Option<fn()>> = const { Cell::new(None) };
    static IS_GIVING_WAY: Cell<bool> = const { Cell::new(false) };
}

impl Activity {
    #[inline]
    pub(crate) fn current() -> Self {
        CURRENT.get()
    }

    pub(crate) fn enter(self) -> Entered {
        Entered(CURRENT.replace(self), PhantomData)
    }

    /// Refuses any driver call from a host callback.
    pub(crate) fn allow_driver() -> Result<()> {
        match Self::current() {
            Self::InCallback => Err(Error::InCallback),
            _ => Ok(()),
        }
    }

    /// Refuses, in a capture too, a call that runs work or waits for it.
    #[inline]
    pub(crate) fn allow_eager() -> Result<()> {
        match Self::current() {
            Self::Idle | Self::Releasing => Ok(()),
            Self::Capturing if Self::ask_capture_to_end() => Ok(()),
            Self::Capturing => Err(Error::InCapture),
            Self::InCallback => Err(Error::InCallback),
        }
    }

    pub(crate) fn is_eager() -> bool {
        matches!(Self::current(), Self::Idle | Self::Releasing)
    }

    /// Sets what can end this thread's capture.
    pub(crate) fn set_give_way(give_way: Option<fn()>) {
        GIVE_WAY.set(give_way);
    }

    /// Returns whether this thread's capture has ended.
    #[cold]
    pub(crate) fn ask_capture_to_end() -> bool {
        // `give_way` may itself make a refused call, which must not call it recursively.
        if let Some(give_way) = GIVE_WAY.get()
            && !IS_GIVING_WAY.replace(true)
        {
            let _until_it_returns = GivingWay;
            give_way();
        }
        Self::is_eager()
    }
}

struct GivingWay;

impl Drop for GivingWay {
    fn drop(&mut self) {
        IS_GIVING_WAY.set(false);
    }
}

/// Restores the earlier activity when dropped, on the same thread.
pub(crate) struct Entered(Activity, PhantomData<*const ()>);

impl Drop for Entered {
    fn drop(&mut self) {
        CURRENT.set(self.0);
    }
}
