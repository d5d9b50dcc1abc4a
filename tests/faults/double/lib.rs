//! A stand-in for `libcuda.so` that keeps books and runs no kernels. It also stands in for what
//! candle uses of cuBLAS, cuRAND and the CUDA runtime.
//!
//! It has two devices, and only symbols that a driver for CUDA 12.4 has. It ends the process, with a
//! message, at:
//!
//! - a use or a release of something that has been released, also by work that was queued earlier;
//! - a copy or a fill that runs past the end of its allocation;
//! - a call that would spoil a capture;
//! - memory, a module, a handle, an executable or an event record on a stream of another context;
//! - any call from a host callback or a user object's destructor;
//! - work that overtakes earlier work on the same memory, even if both only read;
//! - a feature that its version lacks, or a function that it does not model.
//!
//! Kernels and graph launches stay in flight until something waits for them, and are logged when they
//! run. A release that is made to fail still releases, so whatever is left over is the caller's leak.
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

/// The same for functions that are never made to fail, and do not count as calls.
macro_rules! infallible_entry_points {
    ($(fn $name:ident($driver:pat $(, $argument:tt: $type:ty)* $(,)?) $body:block)*) => {$(
        /// # Safety
        ///
        /// That of the library's function of this name.
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name($($argument: $type),*) -> usize {
            crate::LATEST_CALL.set(stringify!($name));
            crate::with(|$driver| $body);
            0
        }
    )*};
}

mod context;
mod controls;
mod cudnn;
mod device;
mod executables;
mod graphs;
mod libraries;
mod memory;
mod modules;
mod nccl;
mod objects;
mod runtime;
mod streams;
mod unmodelled;
mod work;

use std::backtrace::Backtrace;
use std::cell::Cell;
use std::collections::{BTreeMap, VecDeque};
use std::ffi::CString;
use std::sync::{LazyLock, Mutex};
use std::{fmt, mem, process, thread};

use cuda_graph_sys::CUresult;

use self::device::Device;
use self::objects::Objects;
use self::work::HostFunction;

pub use self::controls::{Action, Controls, Entry, Fault, INJECTED, KernelCall, Kind};

#[unsafe(no_mangle)]
static DRIVER_DOUBLE: Controls = Controls {
    set_version: |version| with(|driver| driver.version = version),
    set_obsolete: |is_obsolete| with(|driver| driver.is_obsolete = is_obsolete),
    arm: |fault, call| with(|driver| driver.plan = Some((fault, call))),
    disarm: || {
        with(|driver| {
            driver.plan = None;
            driver.struck.take()
        })
    },
    run_out_of_memory: || with(|driver| driver.is_out_of_memory = true),
    finish: || with(Driver::finish),
    in_flight: |device| with(|driver| driver.in_flight(device)),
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
    is_allocated: |address| with(|driver| driver.objects.is_live(address)),
    work_done: || with(|driver| driver.device.work_done),
    take_log: || with(|driver| mem::take(&mut driver.device.log)),
    program: |executable| with(|driver| driver.program(executable)),
    answer_reads: |words| with(|driver| driver.answers = words.iter().copied().collect()),
};

#[derive(Default)]
struct Driver {
    version: i32,
    is_obsolete: bool,
    /// The fault to come, and the number of calls until it does.
    plan: Option<(Fault, usize)>,
    struck: Option<&'static str>,
    is_lost: bool,
    /// The call in progress is a release that will report a failure.
    is_failing: bool,
    objects: Objects,
    device: Device,
    contexts: [context::Context; context::DEVICES],
    /// The device of each context, and of all that has been made in one.
    homes: BTreeMap<u64, usize>,
    /// The next allocation of device memory fails.
    is_out_of_memory: bool,
    modules: modules::Modules,
    handles: libraries::Handles,
    /// The name of each kernel that the program has registered, by the address of its host stub.
    runtime_kernels: BTreeMap<u64, CString>,
    captures: BTreeMap<u64, streams::Capture>,
    graphs: BTreeMap<u64, graphs::Graph>,
    nodes: BTreeMap<u64, graphs::Node>,
    executables: BTreeMap<u64, executables::Executable>,
    /// Each user object's count of references, and its destructor.
    user_objects: BTreeMap<u64, (u32, HostFunction)>,
    /// Callbacks and destructors to run once the lock is free.
    due: Vec<HostFunction>,
    /// What the next reads to the host give.
    answers: VecDeque<u32>,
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
        let failure = failure.map(|status| in_terms_of(name, status));
        failure.or(refusal).unwrap_or(CUresult::CUDA_SUCCESS)
    })
}

/// cuBLAS and cuRAND have codes of their own, and each has one for work that did not run.
fn in_terms_of(call: &str, status: CUresult) -> CUresult {
    match call {
        _ if call.starts_with("cublas") => CUresult(13),
        _ if call.starts_with("curand") => CUresult(201),
        _ => status,
    }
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
