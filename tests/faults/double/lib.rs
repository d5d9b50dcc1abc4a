//! A stand-in for `libcuda.so` that keeps books and runs no kernels.
//!
//! It has one device, and only symbols that a driver for CUDA 12.4 has. It ends the process, with a
//! message, at:
//!
//! - a use or a release of something that has been released, also by work that was queued earlier;
//! - a call that would spoil a capture;
//! - any call from a host callback or a user object's destructor;
//! - work that overtakes earlier work on the same memory, even if both only read;
//! - a feature that its version lacks, or a function that it does not model.
//!
//! Kernels and graph launches stay in flight until something waits for them. A release that is made
//! to fail still releases, so whatever is left over is the caller's leak.
#![allow(unsafe_code, non_snake_case)]

/// Ends the process unless the caller has kept a rule.
macro_rules! require {
    ($condition:expr, $($message:tt)*) => {
        if !$condition {
            crate::misuse(format_args!($($message)*))
        }
    };
}

/// Exports driver functions. Handles are `u64`s, and pointers are references where they can be.
macro_rules! entry_points {
    ($(fn $name:ident($driver:pat $(, $argument:tt: $type:ty)* $(,)?) $body:block)*) => {$(
        /// # Safety
        ///
        /// That of the driver's function of this name.
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name($($argument: $type),*) -> cuda_graph_sys::CUresult {
            crate::call(stringify!($name), |$driver| {
                $body;
                Ok(())
            })
        }
    )*};
}

mod context;
mod device;
mod executables;
mod graphs;
mod objects;
mod streams;
mod unmodelled;

use std::backtrace::Backtrace;
use std::cell::Cell;
use std::collections::BTreeMap;
use std::sync::{LazyLock, Mutex};
use std::{fmt, mem, process, thread};

use cuda_graph_sys::CUresult;

use self::device::{Device, HostFunction};
use self::objects::Objects;

pub use self::objects::Kind;

/// The double's words for the errors that it is told to return.
pub const INJECTED: &std::ffi::CStr = c"injected failure";

/// What happens at the chosen call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    /// That call alone fails.
    Once,
    /// A kernel has faulted: queued work is lost, and every call from that one on fails.
    DeviceLost,
}

/// What a test can ask of the loaded library, which exports this as `DRIVER_DOUBLE`.
#[derive(Debug)]
pub struct Controls {
    /// Sets the version, as `cuDriverGetVersion` encodes it.
    pub set_version: fn(i32),
    /// Plans a fault at the call with this number, counted from one and from now.
    pub arm: fn(Fault, usize),
    /// Drops the plan, and names the call that it struck, if it was reached.
    pub disarm: fn() -> Option<&'static str>,
    /// Lets all work in flight end.
    pub finish: fn(),
    /// Makes a handle that counts as used by the kernels that have it as an argument.
    pub new_owner: fn() -> u64,
    /// Releases one, under the rules for a call that frees memory.
    pub release_owner: fn(u64),
    /// The kind of everything that has not been released.
    pub live: fn() -> Vec<Kind>,
    /// How many kernels, copies, fills and callbacks have had their turn.
    pub work_done: fn() -> [usize; 4],
    /// Each node of an executable, as text.
    pub program: fn(u64) -> Vec<String>,
}

#[unsafe(no_mangle)]
static DRIVER_DOUBLE: Controls = Controls {
    set_version: |version| with(|driver| driver.version = version),
    arm: |fault, call| with(|driver| driver.plan = Some((fault, call))),
    disarm: || {
        with(|driver| {
            driver.plan = None;
            driver.struck.take()
        })
    },
    finish: || with(Driver::finish),
    new_owner: || with(|driver| driver.objects.create(Kind::Owner)),
    release_owner: |owner| {
        with(|driver| {
            require!(
                driver.captures.is_empty(),
                "an owner was released in a capture"
            );
            driver.objects.release(owner, Kind::Owner);
        });
    },
    live: || with(|driver| driver.objects.live()),
    work_done: || with(|driver| driver.device.work_done),
    program: |executable| with(|driver| driver.program(executable)),
};

#[derive(Default)]
struct Driver {
    version: i32,
    /// The fault to come, and the number of calls until it does.
    plan: Option<(Fault, usize)>,
    struck: Option<&'static str>,
    is_lost: bool,
    /// The call in progress is a release that will report a failure.
    is_failing: bool,
    objects: Objects,
    device: Device,
    context: u64,
    functions: BTreeMap<u64, context::Function>,
    module_texts: BTreeMap<u64, String>,
    captures: BTreeMap<u64, streams::Capture>,
    graphs: BTreeMap<u64, graphs::Graph>,
    nodes: BTreeMap<u64, graphs::Node>,
    executables: BTreeMap<u64, executables::Executable>,
    /// Each user object's count of references, and its destructor.
    user_objects: BTreeMap<u64, (u32, HostFunction)>,
    /// Callbacks and destructors to run once the lock is free.
    due: Vec<HostFunction>,
}

thread_local! {
    static IS_DRIVER_THREAD: Cell<bool> = const { Cell::new(false) };
    static LATEST_CALL: Cell<&'static str> = const { Cell::new("no call") };
}

fn misuse(message: fmt::Arguments<'_>) -> ! {
    let (call, backtrace) = (LATEST_CALL.get(), Backtrace::capture());
    eprintln!("driver misuse, at or after {call}: {message}\n{backtrace}");
    process::exit(1)
}

fn with<R>(access: impl FnOnce(&mut Driver) -> R) -> R {
    static DRIVER: LazyLock<Mutex<Driver>> = LazyLock::new(Mutex::default);
    require!(
        !IS_DRIVER_THREAD.get(),
        "a callback or a destructor called the driver"
    );
    let mut driver = DRIVER.lock().unwrap();
    let result = access(&mut driver);
    driver.run_what_is_ready();
    let due = mem::take(&mut driver.due);
    drop(driver);
    if !due.is_empty() {
        let driver_thread = thread::spawn(|| {
            IS_DRIVER_THREAD.set(true);
            due.into_iter().for_each(HostFunction::run);
        });
        driver_thread.join().unwrap();
    }
    result
}

fn call(name: &'static str, body: impl FnOnce(&mut Driver) -> Result<(), CUresult>) -> CUresult {
    const RELEASES: [&str; 5] = ["Destroy", "cuMemFree", "Release", "Unload", "EndCapture"];
    LATEST_CALL.set(name);
    with(|driver| {
        let failure = driver.failure_of(name);
        driver.is_failing = failure.is_some();
        let takes_effect = failure.is_none() || RELEASES.iter().any(|word| name.contains(word));
        let refusal = takes_effect.then(|| body(driver).err()).flatten();
        failure.or(refusal).unwrap_or(CUresult::CUDA_SUCCESS)
    })
}

impl Driver {
    fn failure_of(&mut self, name: &'static str) -> Option<CUresult> {
        match self.plan.take() {
            Some((fault, 1)) => {
                self.struck = Some(name);
                if fault == Fault::Once {
                    return Some(CUresult::CUDA_ERROR_UNKNOWN);
                }
                self.is_lost = true;
                self.finish();
            }
            later => self.plan = later.map(|(fault, calls)| (fault, calls - 1)),
        }
        self.is_lost.then_some(CUresult::CUDA_ERROR_ILLEGAL_ADDRESS)
    }

    fn require_version(&self, needed: i32, feature: &str) {
        require!(self.version >= needed, "{feature} needs driver {needed}");
    }
}

/// # Safety
///
/// Unless `count` is zero, `first` must point to that many values that outlive the result.
unsafe fn array<'a, T>(first: *const T, count: usize) -> &'a [T] {
    match count {
        0 => &[],
        // SAFETY: by the caller's contract.
        _ => unsafe { std::slice::from_raw_parts(first, count) },
    }
}
