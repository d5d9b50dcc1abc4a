//! Kinds of node that other files add explicitly, here recorded from bare driver calls.

use std::ffi::c_void;
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use anyhow::{Context, Result};
use cuda_graph::cudarc::driver::{CudaStream, PushKernelArg, result, sys as driver};
use cuda_graph::sys::{
    CUDA_MEMCPY3D, CUlaunchAttribute, CUlaunchAttributeID, CUlaunchConfig, CUmemorytype,
};
use cuda_graph::{
    BoxError, Buffer, Callback, Fill, Graph, GraphMemory, Kernel, Memcpy, Parameters, RecordEvent,
    WaitEvent,
};
use cuda_graph_tests::driver_call;
use cuda_graph_tests::gpu::{Drops, Gpu, ONE_THREAD, compile, values};

use crate::support::{MIB, build, counters, kernels, run, settles_at, shape};
use crate::updating::{Watch, first};

#[test]
#[ignore = "needs a GPU"]
fn fills_of_each_element_size_and_in_2d_read_back_and_set_their_rows() -> Result<()> {
    const PITCH: usize = 2048;
    let gpu = Gpu::new()?;
    for (element, value, [width, height]) in [
        (1, 0xa1_u32, [256, 1]),
        (2, 0xa1b2, [256, 1]),
        (4, 0xa1b2_c3d4, [256, 1]),
        (4, 0xa1b2_c3d4, [256, 4]),
    ] {
        let bytes = Buffer::<u8>::zeros(&gpu.stream, 4 * PITCH)?;
        // SAFETY: every fill is within the buffer, which the closure opens.
        let graph = build(&gpu, |g| unsafe {
            g.capture(|s| {
                let (to, s) = (bytes.write(s)?.address(), s.cu_stream());
                let status = match (element, height) {
                    (1, _) => driver::cuMemsetD8Async(to, value as u8, width, s),
                    (2, _) => driver::cuMemsetD16Async(to, value as u16, width, s),
                    (_, 1) => driver::cuMemsetD32Async(to, value, width, s),
                    _ => driver::cuMemsetD2D32Async(to, PITCH, value, width, height, s),
                };
                Ok(status.result()?)
            })
        })?;
        let Parameters::Fill {
            value: bits,
            element_bytes,
            extent,
            ..
        } = graph.nodes()?[1].parameters
        else {
            panic!("no fill in {graph:#}");
        };
        let given = (value.into(), element, [width, height]);
        assert_eq!((bits, element_bytes, extent), given);

        run(&graph, 1)?;
        let mut expected = vec![0; bytes.len()];
        let row = value.to_le_bytes()[..element].repeat(width);
        for start in (0..height).map(|y| y * PITCH) {
            expected[start..][..row.len()].copy_from_slice(&row);
        }
        assert!(bytes.to_vec()? == expected, "{graph:#}");
    }
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn copies_in_two_and_three_dimensions_pack_exactly_their_box() -> Result<()> {
    const SIDE: usize = 6;
    let gpu = Gpu::new()?;
    let cube = Buffer::from_slice(&gpu.stream, &Vec::from_iter(0..SIDE.pow(3) as u8))?;
    for [width, height, depth] in [[3, 4, 1], [2, 3, 4]] {
        let packed = Buffer::<u8>::zeros(&gpu.stream, width * height * depth)?;
        // SAFETY: the box fits both buffers, which the closure opens. Both crates' structs are C's.
        let graph = build(&gpu, |g| unsafe {
            g.capture(|s| {
                let copy = CUDA_MEMCPY3D {
                    srcMemoryType: CUmemorytype::CU_MEMORYTYPE_DEVICE,
                    srcDevice: cube.read(s)?.address(),
                    srcPitch: SIDE,
                    srcHeight: SIDE,
                    dstMemoryType: CUmemorytype::CU_MEMORYTYPE_DEVICE,
                    dstDevice: packed.write(s)?.address(),
                    dstPitch: width,
                    dstHeight: height,
                    WidthInBytes: width,
                    Height: height,
                    Depth: depth,
                    ..Default::default()
                };
                Ok(driver::cuMemcpy3DAsync_v2((&raw const copy).cast(), s.cu_stream()).result()?)
            })
        })?;
        let Parameters::Copy { extent, .. } = graph.nodes()?[1].parameters else {
            panic!("no copy in {graph:#}");
        };
        assert_eq!(extent, [width, height, depth]);

        run(&graph, 1)?;
        let rows = (0..depth).flat_map(|z| (0..height).map(move |y| (z * SIDE + y) * SIDE));
        let expected = rows.flat_map(|row| row as u8..(row + width) as u8);
        assert_eq!(packed.to_vec()?, Vec::from_iter(expected));
    }
    Ok(())
}

// fill 0 -> captured { add 1000 ==> double }        ==> is programmatic
#[test]
#[ignore = "needs a GPU"]
fn a_programmatic_launch_gives_one_such_edge() -> Result<()> {
    let gpu = Gpu::new()?;
    let module = compile(&gpu.context, include_str!("nodes/sm90.cu"))?;
    let count = module.load_function("trigger_then_count")?;
    let (double, a) = (module.load_function("wait_then_double")?, gpu.int(7)?);
    let record = |s: &Arc<CudaStream>| -> Result<()> {
        let mut attribute = CUlaunchAttribute {
            id: CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
            ..Default::default()
        };
        attribute.value.programmaticStreamSerializationAllowed = 1;
        let config = CUlaunchConfig {
            gridDimX: 1,
            gridDimY: 1,
            gridDimZ: 1,
            blockDimX: 1,
            blockDimY: 1,
            blockDimZ: 1,
            sharedMemBytes: 0,
            hStream: s.cu_stream().cast(),
            attrs: &mut attribute,
            numAttrs: 1,
        };
        let mut address = a.write(s)?.address();
        // SAFETY: both update one integer, and `double` waits before it does.
        unsafe {
            s.launch_builder(&count).arg(&address).launch(ONE_THREAD)?;
            driver_call!(cuLaunchKernelEx(
                &config,
                double.cu_function().cast(),
                [(&raw mut address).cast()].as_mut_ptr(),
                ptr::null_mut()
            ))
        }
    };
    let graph = build(&gpu, |g| {
        g.fill(&a, 0)?;
        // SAFETY: the closure opens its buffer, and `module` outlives the launches.
        unsafe { g.capture(|s| Ok(record(s)?)) }
    })?;

    let (nodes, mut edges) = (graph.nodes()?, graph.edges()?);
    edges.retain(|edge| edge.programmatic);
    let edges = Vec::from_iter(edges.iter().map(|edge| (edge.from, edge.to)));
    assert_eq!(edges, [(nodes[2].id, nodes[3].id)], "{graph:#}");
    run(&graph, 3)?;
    assert_eq!(values([&a])?, [2000]);
    Ok(())
}

/// A graph whose host function counts its calls, and which keeps a token of `drops`.
fn counting_graph(gpu: &Gpu, calls: &Arc<AtomicUsize>, drops: &Drops) -> Result<Graph> {
    unsafe extern "C" fn count(calls: *mut c_void) {
        // SAFETY: the graph keeps the counter that it passes.
        unsafe { &*calls.cast::<AtomicUsize>() }.fetch_add(1, Ordering::SeqCst);
    }
    let argument = Arc::as_ptr(calls).cast_mut().cast();
    // SAFETY: the function touches only the counter, which the graph keeps.
    Ok(build(gpu, |g| unsafe {
        g.keep((calls.clone(), drops.token())).capture(|s| {
            result::stream::launch_host_function(s.cu_stream(), count, argument).map_err(Into::into)
        })
    })?)
}

#[test]
#[ignore = "needs a GPU"]
fn a_host_function_runs_once_a_launch_and_takes_both_kinds_of_update() -> Result<()> {
    let gpu = Gpu::new()?;
    let ([old, new], last) = (<[Arc<AtomicUsize>; 2]>::default(), Watch::default());
    let (drops, read) = (Drops::default(), |n: &AtomicUsize| n.load(Ordering::SeqCst));
    let mut executable = counting_graph(&gpu, &old, &drops)?.instantiate()?;
    (0..5).try_for_each(|_| executable.launch())?;
    executable.synchronize()?;
    assert_eq!([read(&old), drops.count()], [5, 0]);

    executable.update(&counting_graph(&gpu, &new, &drops)?)?;
    drops.reaches(1)?;
    executable.launch()?;
    executable.set(first::<Callback>(executable.graph())?, last.callback())?;
    executable.launch()?;
    executable.synchronize()?;
    assert_eq!([read(&old), read(&new), last.calls()], [5, 1, 1]);
    drop(executable);
    drops.reaches(2).and(last.drops.reaches(1))
}

// side:   gate -> record `held`
// graph:  captured { wait -> inc a -> record }
#[test]
#[ignore = "needs a GPU"]
fn event_nodes_wait_record_and_take_other_events() -> Result<()> {
    /// `CU_EVENT_WAIT_EXTERNAL` and `CU_EVENT_RECORD_EXTERNAL`, which make a node, not an edge.
    const EXTERNAL: u32 = 1;
    let gpu = Gpu::new()?;
    let (side, a) = (gpu.context.new_stream()?, gpu.int(0)?);
    let event = || gpu.context.new_event(None).map(Arc::new);
    let (held, free, old, new) = (event()?, event()?, event()?, event()?);
    held.record(&side).and(free.record(&side))?;
    // SAFETY: the closure opens its buffer, and the events and `gpu` outlive the launches.
    let graph = build(&gpu, |g| unsafe {
        g.capture(|s| {
            driver::cuStreamWaitEvent(s.cu_stream(), held.cu_event(), EXTERNAL).result()?;
            gpu.inc_on(s, &a)?;
            Ok(driver::cuEventRecordWithFlags(old.cu_event(), s.cu_stream(), EXTERNAL).result()?)
        })
    })?;
    let mut executable = graph.instantiate()?;
    executable.launch()?;
    executable.synchronize()?;

    for (step, expected) in [("as captured", [false, true]), ("set", [true, false])] {
        let gate = gpu.close_gate(&side)?;
        held.record(&side)?;
        executable.launch()?;
        let fired = [old.try_is_complete()?, new.try_is_complete()?];
        gate.open()?;
        executable.synchronize()?;
        assert_eq!(fired, expected, "{step}");
        executable.set(first(&graph)?, RecordEvent::new(&new))?;
    }

    executable.set(first(&graph)?, WaitEvent::new(&free))?;
    let gate = gpu.close_gate(&side)?;
    held.record(&side)?;
    executable.launch()?;
    executable.synchronize()?;
    gate.open().context("the replaced wait held the launch")?;
    assert_eq!(values([&a])?, [4]);
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn kernels_copies_and_fills_switch_twice_over_and_a_kernel_takes_a_new_shape() -> Result<()> {
    let gpu = Gpu::new()?;
    let ([a, b, c], five) = (counters(&gpu)?, gpu.int(5)?);
    // SAFETY: the closure opens its buffers, and `gpu` outlives the launches.
    let graph = build(&gpu, |g| unsafe {
        g.capture(|s| {
            gpu.inc_on(s, &a)?;
            s.memcpy_dtod(&five.read(s)?, &mut b.write(s)?)?;
            Ok(s.memset_zeros(&mut c.write(s)?)?)
        })
    })?;
    let (mut executable, kernel) = (graph.instantiate()?, first::<Kernel>(&graph)?);
    for on in [false, false, true, true] {
        executable.set_enabled(kernel, on)?;
        executable.set_enabled(first::<Memcpy>(&graph)?, on)?;
        executable.set_enabled(first::<Fill>(&graph)?, on)?;
        for buffer in [&a, &b, &c] {
            buffer.copy_from_slice(&[9])?;
        }
        executable.launch()?;
        assert_eq!(
            values([&a, &b, &c])?,
            if on { [10, 5, 0] } else { [9, 9, 9] }
        );
    }

    let count_threads = kernels(&gpu)?.load_function("count_threads")?;
    // SAFETY: every thread updates the same integer, atomically.
    let call = unsafe { Kernel::new(&count_threads, shape(3, 64)) };
    executable.set(kernel, call.writes(&a))?;
    executable.launch()?;
    assert_eq!(values([&a])?, [10 + 3 * 64]);
    Ok(())
}

//             +-> temporary 2 -+
// temporary 1 +                +-> temporary 3
//             +-> inc ---------+
#[test]
#[ignore = "needs a GPU"]
fn consecutive_allocations_share_memory_and_a_trim_returns_it() -> Result<()> {
    const BYTES: usize = 256 * MIB;
    const LEN: u32 = (BYTES / 4) as u32;
    let gpu = Gpu::new()?;
    let (sum, [a, b, c, beside]) = (kernels(&gpu)?.load_function("sum")?, counters(&gpu)?);
    let side = gpu.context.new_stream()?;
    let summed = |s: &Arc<CudaStream>, value, total: &Buffer<i32>| -> Result<(), BoxError> {
        // SAFETY: the fill writes the `LEN` integers that `sum` reads, and then they are freed.
        unsafe {
            let temporary = result::malloc_async(s.cu_stream(), BYTES)?;
            driver::cuMemsetD32Async(temporary, value, LEN as usize, s.cu_stream()).result()?;
            (s.launch_builder(&sum).arg(&temporary).arg(&LEN))
                .arg(&mut total.write(s)?)
                .launch(shape(256, 256))?;
            Ok(result::free_async(temporary, s.cu_stream())?)
        }
    };
    // SAFETY: the closure opens its buffers and frees the rest. The modules outlive the launch.
    let graph = build(&gpu, |g| unsafe {
        g.capture(|s| {
            summed(s, 1, &a)?;
            side.join(s)?;
            summed(&side, 2, &b).and(gpu.inc_on(s, &beside))?;
            s.join(&side)?;
            summed(s, 3, &c)
        })
    })?;
    run(&graph, 1)?;
    let n = LEN as i32;
    assert_eq!(values([&a, &b, &c, &beside])?, [n, 2 * n, 3 * n, 1]);

    let memory = GraphMemory::of(&gpu.context)?;
    let near = BYTES..BYTES * 3 / 2;
    assert!(near.contains(&memory.peak_reserved), "{memory:?}");
    drop(graph);
    settles_at(&gpu, "reserved after a trim", 0, || {
        GraphMemory::trim(&gpu.context)?;
        Ok(GraphMemory::of(&gpu.context)?.reserved)
    })
}
