//! Switching off the driver's own fills, which only a capture adds.

use anyhow::{Context, Result};
use cuda_graph::cudarc::driver::{result, sys as driver};
use cuda_graph::{Buffer, Fill, Graph, PinnedBuffer, Updated};
use cuda_graph_tests::gpu::{Gpu, values};

use crate::updating::{build, first, run};

/// The bytes that a fill sets, counted from the start of its buffer.
#[derive(Clone, Copy, Debug)]
struct Rows {
    start: usize,
    width: usize,
    height: usize,
    pitch: usize,
}

impl Rows {
    fn one(start: usize, width: usize) -> Self {
        let (height, pitch) = (1, width);
        Self {
            start,
            width,
            height,
            pitch,
        }
    }

    fn end(self) -> usize {
        self.start + self.pitch * self.height
    }

    /// A graph that sets them to `value`.
    fn graph(self, gpu: &Gpu, bytes: &Buffer<u8>, value: u8) -> Result<Graph> {
        assert!(self.end() <= bytes.len());
        // SAFETY: the rows are within the buffer, which the closure opens.
        build(gpu, |g| unsafe {
            g.capture(|s| {
                let (to, s) = (bytes.write(s)?.address() + self.start as u64, s.cu_stream());
                let status = match self.height {
                    1 => driver::cuMemsetD8Async(to, value, self.width, s),
                    rows => driver::cuMemsetD2D8Async(to, self.pitch, value, self.width, rows, s),
                };
                Ok(status.result()?)
            })
        })
    }

    fn on_zeros(self, len: usize, value: u8) -> Vec<u8> {
        let mut bytes = vec![0; len];
        for row in 0..self.height {
            bytes[self.start + row * self.pitch..][..self.width].fill(value);
        }
        bytes
    }
}

#[test]
#[ignore = "needs a GPU"]
fn a_fill_of_any_shape_stays_off_through_an_update_and_comes_back_updated() -> Result<()> {
    let gpu = Gpu::new()?;
    let sheet = |start, width, height, pitch| Rows {
        start,
        width,
        height,
        pitch,
    };
    for rows in [
        Rows::one(0, 1),
        Rows::one(3, 1),
        Rows::one(1, 4099),
        Rows::one(0, 16 << 20),
        Rows::one(5, 16 << 20),
        sheet(0, 256, 4, 2048),
        sheet(3, 1001, 300, 1027),
    ] {
        let check = || -> Result<()> {
            let len = rows.end() + 8;
            let old = Buffer::zeros(&gpu.stream, len)?;
            let new = Buffer::zeros(&gpu.stream, len)?;
            let mut executable = rows.graph(&gpu, &old, 1)?.instantiate()?;
            for on in [false, false, true, true, false] {
                old.copy_from_slice(&vec![0; len])?;
                executable.set_enabled(first::<Fill>(executable.graph())?, on)?;
                executable.launch()?;
                assert!(old.to_vec()? == rows.on_zeros(len, on.into()), "{rows:?}");
            }

            executable.update(&rows.graph(&gpu, &new, 2)?)?;
            executable.launch()?;
            assert!(new.to_vec()? == vec![0; len], "{rows:?}");
            executable.set_enabled(first::<Fill>(executable.graph())?, true)?;
            executable.launch()?;
            assert!(new.to_vec()? == rows.on_zeros(len, 2), "{rows:?}");
            assert!(old.to_vec()? == vec![0; len], "{rows:?}");
            Ok(())
        };
        check().with_context(|| format!("{rows:?}"))?;
    }
    Ok(())
}

// if { captured { fill } } -> inc, as many times as asked
#[test]
#[ignore = "needs a GPU"]
fn a_fill_in_a_body_stays_off_when_it_is_set_and_when_it_is_instantiated_anew() -> Result<()> {
    let gpu = Gpu::new()?;
    let (a, b, yes) = (gpu.int(10)?, gpu.int(20)?, gpu.int(1)?);
    let graph = |incs| {
        build(&gpu, |g| {
            g.if_then(&yes, |g| {
                // SAFETY: the closure opens its buffer.
                unsafe { g.capture(|s| Ok(s.memset_zeros(&mut a.write(s)?)?)) }.map(drop)
            })?;
            (0..incs).try_for_each(|_| g.launch(gpu.inc(&a)).map(drop))
        })
    };
    let mut executable = graph(1)?.instantiate()?;
    let fill = first::<Fill>(executable.graph())?;
    executable.set_enabled(fill, false)?;
    executable.set(fill, Fill::new(&b, 7))?;
    for (on, expected) in [(false, [11, 20]), (true, [12, 7]), (false, [13, 7])] {
        if executable.is_enabled(fill)? != on {
            executable.set_enabled(fill, on)?;
        }
        run(&mut executable)?;
        assert_eq!(values([&a, &b])?, expected);
    }

    let updated = executable.update_or_reinstantiate(&graph(2)?)?;
    assert_ne!(updated, Updated::InPlace);
    run(&mut executable)?;
    assert_eq!(values([&a])?, [15]);
    executable.set_enabled(first::<Fill>(executable.graph())?, true)?;
    run(&mut executable)?;
    assert_eq!(values([&a])?, [2]);
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn a_fill_of_pinned_memory_switches() -> Result<()> {
    let gpu = Gpu::new()?;
    let pinned = PinnedBuffer::from_slice(&gpu.stream, &[5_i32; 64])?;
    // SAFETY: the fill is within the buffer, which the closure opens.
    let graph = build(&gpu, |g| unsafe {
        g.capture(|s| {
            let to = pinned.write(s)?.address();
            Ok(driver::cuMemsetD32Async(to, 9, 64, s.cu_stream()).result()?)
        })
    })?;
    let mut executable = graph.instantiate()?;
    for (on, expected) in [(false, 5), (true, 9)] {
        executable.set_enabled(first::<Fill>(&graph)?, on)?;
        executable.launch()?;
        assert_eq!(pinned.host()?.to_vec(), [expected; 64]);
    }
    Ok(())
}

// captured { allocate -> copy 5 in -> fill with 9 -> copy out -> free }
#[test]
#[ignore = "needs a GPU"]
fn a_fill_of_a_captured_allocation_switches() -> Result<()> {
    let gpu = Gpu::new()?;
    let (five, out) = (gpu.int(5)?, gpu.int(0)?);
    // SAFETY: each call touches one integer, of a buffer that the closure opens or allocates.
    let graph = build(&gpu, |g| unsafe {
        g.capture(|s| {
            let (from, to) = (five.read(s)?.address(), out.write(s)?.address());
            let (temporary, s) = (result::malloc_async(s.cu_stream(), 4)?, s.cu_stream());
            result::memcpy_dtod_async(temporary, from, 4, s)?;
            driver::cuMemsetD32Async(temporary, 9, 1, s).result()?;
            result::memcpy_dtod_async(to, temporary, 4, s)?;
            Ok(result::free_async(temporary, s)?)
        })
    })?;
    let mut executable = graph.instantiate()?;
    for (on, expected) in [(false, 5), (true, 9)] {
        executable.set_enabled(first::<Fill>(&graph)?, on)?;
        executable.launch()?;
        assert_eq!(values([&out])?, [expected]);
    }
    Ok(())
}
