//! A small model behind a C interface, which `host.py` loads with ctypes.
//!
//! No function unwinds. One that fails returns null or false, and `host_message` says why.
#![allow(unsafe_code)]

cuda_graph_candle::install_hooks!();

#[path = "../faults/double/controls.rs"]
#[allow(dead_code, reason = "the fault tests use the rest")]
mod controls;
mod model;

use std::cell::RefCell;
use std::ffi::{CStr, CString, c_char, c_void};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::{ptr, slice};

use anyhow::{Result, anyhow};

use crate::controls::Controls;
use crate::model::Model;

thread_local!(static MESSAGE: RefCell<CString> = RefCell::default());

fn set_message(text: &str) {
    MESSAGE.set(CString::new(text.replace('\0', " ")).unwrap_or_default());
}

/// Turns an error or a panic into the thread's message.
fn guarded<T>(work: impl FnOnce() -> Result<T>) -> Option<T> {
    catch_unwind(AssertUnwindSafe(work))
        .unwrap_or_else(|_| Err(anyhow!("the library panicked")))
        .inspect_err(|error| set_message(&format!("{error:#}")))
        .ok()
}

/// This thread's latest error or report. It is valid until the thread's next call.
#[unsafe(no_mangle)]
extern "C" fn host_message() -> *const c_char {
    MESSAGE.with_borrow(|message| message.as_ptr())
}

/// Makes a model under the runner of this name, which must be a C string.
#[unsafe(no_mangle)]
unsafe extern "C" fn host_new(runner: *const c_char) -> *mut Model {
    // SAFETY: the caller passes a C string.
    let runner = unsafe { CStr::from_ptr(runner) };
    guarded(|| Model::new(runner.to_str()?))
        .map_or(ptr::null_mut(), |model| Box::into_raw(Box::new(model)))
}

/// Fills `output` through the runner, and `eager` without it. All three arrays must be apart, and
/// have `len` elements.
#[unsafe(no_mangle)]
unsafe extern "C" fn host_run(
    model: &mut Model,
    input: *const f32,
    output: *mut f32,
    eager: *mut f32,
    len: usize,
) -> bool {
    // SAFETY: the caller passes three such arrays.
    let (input, output, eager) = unsafe {
        (
            slice::from_raw_parts(input, len),
            slice::from_raw_parts_mut(output, len),
            slice::from_raw_parts_mut(eager, len),
        )
    };
    guarded(|| {
        output.copy_from_slice(&model.run(input)?);
        eager.copy_from_slice(&model.run_eagerly(input)?);
        Ok(())
    })
    .is_some()
}

/// Makes the runner's counts, as JSON, the thread's message.
#[unsafe(no_mangle)]
extern "C" fn host_report(model: &Model) -> bool {
    guarded(|| {
        set_message(&model.report().to_string());
        Ok(())
    })
    .is_some()
}

/// Drops a model that `host_new` has made.
#[unsafe(no_mangle)]
extern "C" fn host_free(model: Box<Model>) -> bool {
    guarded(|| {
        drop(model);
        Ok(())
    })
    .is_some()
}

/// Sets the version of the driver double, given its `DRIVER_DOUBLE`. Python cannot call that
/// table's functions, which have Rust's ABI.
#[unsafe(no_mangle)]
unsafe extern "C" fn host_set_double_version(table: *const c_void, version: i32) -> bool {
    // SAFETY: the same compiler has built that static from the same source as our copy of the type.
    let controls = unsafe { &*table.cast::<Controls>() };
    guarded(|| {
        (controls.set_version)(version);
        Ok(())
    })
    .is_some()
}
