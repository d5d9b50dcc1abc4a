//! What a test can ask of the loaded double, and the types of the answers.
//!
//! A program that links the driver cannot also link the double's crate, whose functions have the
//! same names. It compiles this file instead, so the types have C's layout and the file stands alone.

/// The double's words for the errors that it is told to return.
pub const INJECTED: &std::ffi::CStr = c"injected failure";

/// The library exports this as `DRIVER_DOUBLE`.
#[derive(Debug)]
#[repr(C)]
pub struct Controls {
    /// Sets the version, as `cuDriverGetVersion` encodes it.
    pub set_version: fn(i32),
    /// Makes the device older than any that NVRTC compiles for, or as it was.
    pub set_obsolete: fn(bool),
    /// Plans a fault at the call with this number, counted from one and from now.
    pub arm: fn(Fault, usize),
    /// Drops the plan, and names the call that it struck, if it was reached.
    pub disarm: fn() -> Option<&'static str>,
    /// Has the next allocation of device memory fail for lack of it.
    pub run_out_of_memory: fn(),
    /// Lets all work in flight end.
    pub finish: fn(),
    /// How many kernels and graph launches are in flight on the device with this ordinal.
    pub in_flight: fn(usize) -> usize,
    /// Makes a handle that counts as used by the kernels that have it as an argument.
    pub new_owner: fn() -> u64,
    /// Releases one, under the rules for a call that frees memory.
    pub release_owner: fn(u64),
    /// The kind of everything that has not been released.
    pub live: fn() -> Vec<Kind>,
    /// Whether an address is in memory that has not been freed.
    pub is_allocated: fn(u64) -> bool,
    /// How many kernels, copies, fills and callbacks have had their turn.
    pub work_done: fn() -> [usize; 4],
    /// Takes the log of what has had its turn since the last such call, in that order.
    pub take_log: fn() -> Vec<Entry>,
    /// Each node of an executable, as text.
    pub program: fn(u64) -> Vec<String>,
    /// Has the next reads to ordinary host memory start with these words, one each.
    pub answer_reads: fn(&[u32]),
}

/// What happens at the chosen call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub enum Fault {
    /// That call alone fails.
    Once,
    /// A kernel has faulted: queued work is lost, and every call from that one on fails.
    DeviceLost,
}

/// What a handle stands for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
#[allow(missing_docs, reason = "the names are the driver's")]
pub enum Kind {
    Context,
    Module,
    Stream,
    Event,
    Capture,
    Graph,
    Node,
    Executable,
    UserObject,
    DeviceMemory,
    PinnedMemory,
    BlasHandle,
    DnnHandle,
    Generator,
    Communicator,
    /// A value that a test has given a graph to keep.
    Owner,
}

/// One line of the log.
#[derive(Clone, Debug)]
#[repr(C)]
pub struct Entry {
    /// What the device did.
    pub action: Action,
    /// The graph launch that it was part of, if any. Each launch has a number of its own.
    pub launch: Option<u64>,
}

/// Something that the device has done.
#[derive(Clone, Debug)]
#[repr(C)]
#[allow(missing_docs, reason = "the fields are addresses and sizes")]
pub enum Action {
    /// No address is ever given out twice.
    Allocate {
        address: u64,
        bytes: usize,
    },
    Kernel(KernelCall),
    /// From device memory to device memory.
    Copy {
        from: u64,
        to: u64,
        bytes: usize,
    },
    /// `pattern` is repeated over the `bytes`.
    Fill {
        to: u64,
        pattern: Vec<u8>,
        bytes: usize,
    },
    Upload {
        to: u64,
        data: Vec<u8>,
    },
    Download {
        from: u64,
        bytes: usize,
    },
}

/// A kernel as it was run.
#[derive(Clone, Debug)]
#[repr(C)]
pub struct KernelCall {
    /// A cuBLAS product is one `gemm`, and a cuRAND draw one `draw`.
    pub name: String,
    /// Blocks along x, y and z.
    pub grid: [u32; 3],
    /// Threads along x, y and z.
    pub block: [u32; 3],
    /// Dynamic shared memory.
    pub shared_bytes: u32,
    /// The bytes of each argument.
    pub arguments: Vec<Vec<u8>>,
}
