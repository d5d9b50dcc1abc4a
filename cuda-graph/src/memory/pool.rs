//! The driver's pool behind allocation nodes.

use std::ops::Range;

use cuda_graph_sys::{CUgraphMem_attribute as Counter, CUresult};
use cudarc::driver::CudaContext;

use crate::own::Activity;
use crate::{DriverError, Result, driver};

/// How much memory a device holds for all graphs' allocation nodes, in bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct GraphMemory {
    /// Assigned to graphs now.
    pub used: usize,
    /// The most that was used since the last trim.
    pub peak_used: usize,
    /// Taken from the system now, used or not.
    pub reserved: usize,
    /// The most that was reserved since the last trim.
    pub peak_reserved: usize,
}

impl GraphMemory {
    /// Reads the counters of the context's device.
    ///
    /// # Errors
    ///
    /// [`Error::InCapture`](crate::Error::InCapture) in a capture, or if the driver fails.
    #[doc(alias = "cuDeviceGetGraphMemAttribute")]
    pub fn of(context: &CudaContext) -> Result<Self> {
        Activity::allow_eager()?;
        let read = |counter| driver::graph_memory(context, counter).map(|bytes| bytes as usize);
        Ok(Self {
            used: read(Counter::CU_GRAPH_MEM_ATTR_USED_MEM_CURRENT)?,
            peak_used: read(Counter::CU_GRAPH_MEM_ATTR_USED_MEM_HIGH)?,
            reserved: read(Counter::CU_GRAPH_MEM_ATTR_RESERVED_MEM_CURRENT)?,
            peak_reserved: read(Counter::CU_GRAPH_MEM_ATTR_RESERVED_MEM_HIGH)?,
        })
    }

    /// Gives back what no running or queued graph needs, and resets the peaks.
    ///
    /// # Errors
    ///
    /// [`Error::InCapture`](crate::Error::InCapture) in a capture, or if the driver fails.
    #[doc(alias = "cuDeviceGraphMemTrim")]
    pub fn trim(context: &CudaContext) -> Result<()> {
        Activity::allow_eager()?;
        crate::reclaim();
        driver::bind(context)?;
        driver::trim_graph_memory(context)
    }
}

/// Refuses allocation nodes, at these `addresses`, that the device has no room for.
///
/// A launch that runs out of memory keeps all that it did get, and not even a trim gives that back.
pub(crate) fn check_room(context: &CudaContext, addresses: Vec<Range<u64>>) -> Result<()> {
    /// Asking is slow, and a smaller failure loses little.
    const WORTH_ASKING: u64 = 64 << 20;
    let needed = covered(addresses);
    if needed < WORTH_ASKING {
        return Ok(());
    }
    let reserved = driver::graph_memory(context, Counter::CU_GRAPH_MEM_ATTR_RESERVED_MEM_CURRENT)?;
    if needed > reserved + driver::free_memory()? as u64 {
        let status = CUresult::CUDA_ERROR_OUT_OF_MEMORY;
        return Err(DriverError::new("finding room for the temporaries", status).into());
    }
    Ok(())
}

/// Temporaries that are never live together have the same addresses, and count once.
fn covered(mut ranges: Vec<Range<u64>>) -> u64 {
    ranges.sort_unstable_by_key(|range| range.start);
    let (mut bytes, mut end) = (0, 0);
    for range in ranges {
        bytes += range.end.saturating_sub(range.start.max(end));
        end = end.max(range.end);
    }
    bytes
}

#[cfg(test)]
mod tests {
    #[test]
    fn shared_addresses_count_once() {
        assert_eq!(super::covered(vec![50..60, 10..30, 10..20, 25..35]), 35);
    }
}
