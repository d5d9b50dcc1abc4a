//! Calls of the kernels in `builtins.ptx`.

use std::ffi::CStr;
use std::sync::Arc;
use std::time::Duration;

use cuda_graph_sys::CUfunc_st;
use cudarc::driver::{CudaContext, LaunchConfig};

use crate::Result;
use crate::driver::{Handle, Module, NodeParams};
use crate::node::{Attributes, Footprint};
use crate::own::Deferred;

const PTX: &CStr =
    match CStr::from_bytes_with_nul(concat!(include_str!("builtins.ptx"), "\0").as_bytes()) {
        Ok(ptx) => ptx,
        Err(_) => panic!("the PTX holds a NUL"),
    };

const FILL_THREADS: usize = 256;
const MAX_FILL_BLOCKS: usize = 4096;

pub(crate) struct Builtins {
    set_condition: Handle<CUfunc_st>,
    fill: Handle<CUfunc_st>,
    clock: Clock,
    _module: Deferred<Module>,
}

/// The kernels of a profile. They are valid for as long as their context's state lives.
#[derive(Clone, Copy)]
pub(crate) struct Clock {
    stamp: Handle<CUfunc_st>,
    pause: Handle<CUfunc_st>,
}

/// The arguments of one `stamp`.
#[derive(Clone, Copy)]
pub(crate) struct Stamp {
    pub(crate) slot: usize,
    pub(crate) totals: u64,
    pub(crate) list: u64,
    pub(crate) max_listed: usize,
}

impl Clock {
    /// A clock for descriptions that are never lowered.
    #[cfg(test)]
    pub(crate) fn imaginary() -> Self {
        let [stamp, pause] = [Handle(std::ptr::null_mut()); 2];
        Self { stamp, pause }
    }

    pub(crate) fn stamp(self, stamp: Stamp) -> NodeParams<'static> {
        let (slot, max_listed) = (stamp.slot as u64, stamp.max_listed as u64);
        let arguments = [slot, stamp.totals, stamp.list, max_listed];
        call(self.stamp, (1, 1), 1, &arguments, &[8; 4])
    }

    pub(crate) fn pause(self, length: Duration) -> NodeParams<'static> {
        call(self.pause, (1, 1), 1, &[length.as_nanos() as u64], &[8])
    }
}

/// One call of `set_condition`. The default does nothing.
#[derive(Clone, Copy, Default)]
pub(crate) struct Setter {
    pub(crate) condition: u64,
    /// The address of the flag. Zero leaves the condition to a kernel of the user's.
    pub(crate) flag: u64,
    pub(crate) flag_is_byte: bool,
    /// The flag selects a case, so it is not reduced to 0 or 1.
    pub(crate) is_selector: bool,
    /// The address of a loop's pass counter, and its cap.
    pub(crate) cap: Option<(u64, u32)>,
    /// It stands at the end of a loop body, and counts a pass rather than starting from zero.
    pub(crate) ends_pass: bool,
    /// It starts a counted loop, which has no flag to say that it goes on.
    pub(crate) starts_count: bool,
}

impl Builtins {
    pub(crate) fn load(context: &Arc<CudaContext>) -> Result<Self> {
        let module = Deferred::new(Module::load(context, PTX)?);
        Ok(Self {
            set_condition: module.function(c"set_condition")?,
            fill: module.function(c"fill")?,
            clock: Clock {
                stamp: module.function(c"stamp")?,
                pause: module.function(c"pause")?,
            },
            _module: module,
        })
    }

    pub(crate) fn clock(&self) -> Clock {
        self.clock
    }

    pub(crate) fn set_condition(&self, setter: Setter) -> NodeParams<'static> {
        let (passes, max_passes) = setter.cap.unwrap_or_default();
        let mode = u32::from(setter.flag_is_byte)
            | u32::from(!setter.is_selector) << 1
            | u32::from(setter.ends_pass) << 2
            | u32::from(setter.starts_count) << 3;
        let last = u64::from(max_passes) | u64::from(mode) << 32;
        let arguments = [setter.condition, setter.flag, passes, last];
        call(self.set_condition, (1, 1), 1, &arguments, &[8, 8, 8, 4, 4])
    }

    pub(crate) fn fill(
        &self,
        start: u64,
        footprint: &Footprint,
        value: u64,
        element_bytes: usize,
    ) -> NodeParams<'static> {
        let (value, size) = widen(start, footprint, value, element_bytes);
        let (width, height) = (footprint.width / size, footprint.height);
        let across = width.div_ceil(FILL_THREADS).min(MAX_FILL_BLOCKS);
        let down = height.min(MAX_FILL_BLOCKS / across);
        let arguments = [
            start,
            footprint.pitch as u64,
            width as u64,
            height as u64,
            value,
            size as u64,
        ];
        call(self.fill, (across, down), FILL_THREADS, &arguments, &[8; 6])
    }
}

/// The same pattern in the widest elements that the rows are aligned to.
fn widen(start: u64, footprint: &Footprint, mut value: u64, mut size: usize) -> (u64, usize) {
    let pitch = if footprint.is_one_row() {
        0
    } else {
        footprint.pitch
    };
    let bounds = start | (footprint.width | pitch) as u64;
    while size < 8 && bounds.is_multiple_of(2 * size as u64) {
        (value, size) = (value | value << (8 * size), 2 * size);
    }
    (value, size)
}

fn call(
    function: Handle<CUfunc_st>,
    grid: (usize, usize),
    threads: usize,
    arguments: &[u64],
    sizes: &'static [usize],
) -> NodeParams<'static> {
    NodeParams::Kernel {
        function,
        config: LaunchConfig {
            grid_dim: (grid.0 as u32, grid.1 as u32, 1),
            block_dim: (threads as u32, 1, 1),
            shared_mem_bytes: 0,
        },
        arguments: arguments
            .iter()
            .flat_map(|word| word.to_le_bytes())
            .collect(),
        sizes,
        attributes: Attributes::default(),
    }
}
