//! This crate's state for each driver context.

use std::sync::{Arc, LazyLock, OnceLock, Weak};

use cuda_graph_sys::CUresult;
use cudarc::driver::CudaContext;

use crate::builtins::Builtins;
use crate::driver::{self, ContextId, PrivateStream, StreamRef};
use crate::own::Deferred;
use crate::sync::{Mutex, get_or_try_init};
use crate::{DriverError, Result};

/// Opens the primary context of GPU number `ordinal`.
///
/// This is `CudaContext::new`, except that a missing or old driver is an error and not a panic.
///
/// ```
/// match cuda_graph::context(0) {
///     Ok(context) => println!("using GPU {}", context.ordinal()),
///     Err(error) => println!("no GPU: {error}"),
/// }
/// ```
///
/// # Errors
///
/// [`Error::Load`](crate::Error::Load) if the driver is missing or too old, and
/// [`Error::Driver`](crate::Error::Driver) if there is no such GPU.
pub fn context(ordinal: usize) -> Result<Arc<CudaContext>> {
    driver::version()?;
    crate::own::Activity::allow_driver()?;
    // cudarc would wrap it, and open another GPU.
    if i32::try_from(ordinal).is_err() {
        return Err(DriverError::new("cuDeviceGet", CUresult::CUDA_ERROR_INVALID_DEVICE).into());
    }
    Ok(CudaContext::new(ordinal)?)
}

static CONTEXTS: LazyLock<Mutex<Vec<Weak<Context>>>> = LazyLock::new(Mutex::default);

pub(crate) struct Context {
    cudarc: Deferred<Arc<CudaContext>>,
    /// Lets one launch at a time claim buffers, so that two cannot keep taking them from each other.
    pub(crate) claim_lock: Mutex<()>,
    allocations: OnceLock<Deferred<PrivateStream>>,
    frees: OnceLock<Deferred<PrivateStream>>,
    builtins: OnceLock<Builtins>,
    has_callback_thread: OnceLock<()>,
}

impl Context {
    pub(crate) fn of(cudarc: &Arc<CudaContext>) -> Arc<Self> {
        let id = ContextId::of(cudarc);
        let make = || Self {
            cudarc: Deferred::new(cudarc.clone()),
            claim_lock: Mutex::default(),
            allocations: OnceLock::new(),
            frees: OnceLock::new(),
            builtins: OnceLock::new(),
            has_callback_thread: OnceLock::new(),
        };
        intern(&CONTEXTS, |known| known.id() == id, make)
    }

    /// The thread's current context, if this crate is using it.
    pub(crate) fn current() -> Option<Arc<Self>> {
        let id = ContextId::current().ok()?;
        live(&CONTEXTS)
            .into_iter()
            .find(|context| context.id() == id)
    }

    pub(crate) fn id(&self) -> ContextId {
        ContextId::of(&self.cudarc)
    }

    pub(crate) fn cudarc(&self) -> &Arc<CudaContext> {
        &self.cudarc
    }

    #[inline]
    pub(crate) fn bind(&self) -> Result<()> {
        driver::bind(&self.cudarc)
    }

    /// A stream that never waits for other work, for allocations that are needed at once.
    pub(crate) fn allocation_stream(&self) -> Result<StreamRef<'_>> {
        self.private(&self.allocations)
    }

    /// A stream for frees, so that none of the user's has to wait for a buffer's last use.
    pub(crate) fn free_stream(&self) -> Result<StreamRef<'_>> {
        self.private(&self.frees)
    }

    /// Makes the driver start its callback thread, which a thread's exit must not be the first to need.
    ///
    /// When a thread exits with work on its per-thread stream, driver 580 starts that thread under
    /// a lock which the new thread takes too, and both hang.
    pub(crate) fn prepare_for_thread_exits(&self) -> Result<()> {
        let start = || self.allocation_stream()?.call_back();
        get_or_try_init(&self.has_callback_thread, start).copied()
    }

    fn private<'a>(&self, cell: &'a OnceLock<Deferred<PrivateStream>>) -> Result<StreamRef<'a>> {
        let stream = get_or_try_init(cell, || PrivateStream::new(&self.cudarc).map(Deferred::new))?;
        Ok(stream.get())
    }

    pub(crate) fn builtins(&self) -> Result<&Builtins> {
        get_or_try_init(&self.builtins, || Builtins::load(&self.cudarc))
    }
}

pub(crate) fn live<T>(table: &Mutex<Vec<Weak<T>>>) -> Vec<Arc<T>> {
    table.lock().iter().filter_map(Weak::upgrade).collect()
}

/// The live entry of `table` that `matches`, or else a new one.
pub(crate) fn intern<T>(
    table: &Mutex<Vec<Weak<T>>>,
    matches: impl Fn(&T) -> bool,
    make: impl FnOnce() -> T,
) -> Arc<T> {
    let mut table = table.lock();
    if let Some(known) = table
        .iter()
        .filter_map(Weak::upgrade)
        .find(|known| matches(known))
    {
        return known;
    }
    table.retain(|entry| entry.strong_count() > 0);
    let new = Arc::new(make());
    table.push(Arc::downgrade(&new));
    new
}
