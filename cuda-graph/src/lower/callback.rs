//! The bridge from the driver's thread to a user's closure.

use std::ffi::c_void;
use std::sync::Arc;

use cuda_graph_sys::CUDA_HOST_NODE_PARAMS;

use crate::own::{Activity, Deferred, catch_panic};
use crate::sync::Mutex;
use crate::{Error, Result};

/// The first panic of an executable's callbacks that no wait has reported yet.
#[derive(Clone, Default)]
pub(crate) struct Panics(Arc<Mutex<Option<Error>>>);

impl Panics {
    pub(crate) fn report(&self) -> Result<()> {
        self.0.lock().take().map_or(Ok(()), Err)
    }
}

/// What a host node points to. It has to outlive every launch of the node.
pub(crate) struct HostCall {
    pub(super) run: Arc<Deferred<Box<dyn Fn() + Send + Sync>>>,
    pub(super) node: String,
    pub(super) panics: Panics,
}

impl HostCall {
    pub(crate) fn params(self: &Arc<Self>) -> CUDA_HOST_NODE_PARAMS {
        CUDA_HOST_NODE_PARAMS {
            fn_: Some(enter),
            userData: Arc::as_ptr(self).cast_mut().cast(),
        }
    }
}

/// # Safety
///
/// `call` must point to a live [`HostCall`].
unsafe extern "C" fn enter(call: *mut c_void) {
    // SAFETY: by the contract, which the executable keeps by owning the call.
    let call = unsafe { &*call.cast::<HostCall>() };
    let _in_callback = Activity::InCallback.enter();
    if let Err(message) = catch_panic(&**call.run) {
        let node = call.node.clone();
        call.panics
            .0
            .lock()
            .get_or_insert(Error::CallbackPanicked { node, message });
    }
}
