//! Memory that a graph allocates, explicitly or in captured code.

use anyhow::Result;
use cuda_graph::cudarc::driver::PushKernelArg;
use cuda_graph::{
    Buffer, Builder, Graph, GraphMemory, InstantiateOptions, Kernel, Parameters, Problem,
};
use cuda_graph_tests::gpu::{Gpu, ONE_THREAD, values};

use crate::support::{
    How, MIB, allocated_bytes, assert_refused, build, counters, kernels, memory_returns_to, run,
    settles_at, shape,
};

/// Adds: alloc -> zero -> inc -> inc -> inc -> copy to `out` -> free.
fn count_to_three(
    gpu: &Gpu,
    how: How,
    g: &mut Builder,
    out: &Buffer<i32>,
) -> cuda_graph::Result<()> {
    if how == How::Explicit {
        let temporary = g.alloc(4)?;
        let last = temporary.slice(3..)?;
        g.fill(&temporary, 0)?;
        (0..3).try_for_each(|_| g.launch(gpu.inc(&last)).map(drop))?;
        g.copy(&last, out)?;
        return g.free(&temporary).map(drop);
    }
    // SAFETY: `inc` updates one integer, of a slice that the closure allocates and frees.
    unsafe {
        g.label("scratch").capture(|s| {
            let (inc, mut temporary) = (gpu.function("inc")?, s.alloc_zeros::<i32>(1)?);
            for _ in 0..3 {
                (s.launch_builder(&inc).arg(&mut temporary)).launch(ONE_THREAD)?;
            }
            Ok(s.memcpy_dtod(&temporary, &mut out.write(s)?)?)
        })
    }
    .map(drop)
}

#[test]
#[ignore = "needs a GPU"]
fn a_temporary_starts_afresh_at_each_launch_and_spares_later_buffers() -> Result<()> {
    let gpu = Gpu::new()?;
    for how in How::BOTH {
        for has_neighbour in [false, true] {
            let [out, copy] = counters(&gpu)?;
            let graph = build(&gpu, |g| {
                count_to_three(&gpu, how, g, &out)?;
                has_neighbour.then(|| g.copy(&out, &copy)).transpose()
            })?;
            let mut executable = graph.instantiate()?;
            for launch in 0..3 {
                let canary = gpu.int(5)?;
                out.copy_from_slice(&[0])?;
                executable.launch()?;
                assert_eq!(
                    values([&out, &copy, &canary])?,
                    [3, 3 * i32::from(has_neighbour), 5],
                    "launch {launch} of {graph:#}"
                );
            }
        }
    }
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn a_graph_with_temporaries_is_cloned_nested_and_instantiated_twice() -> Result<()> {
    let gpu = Gpu::new()?;
    let out = gpu.int(0)?;
    let graph = build(&gpu, |g| count_to_three(&gpu, How::Explicit, g, &out))?;
    let twice = build(&gpu, |g| g.add(graph.clone()).and(g.add(graph.clone())))?;
    let graphs = [&graph, &graph, &graph.edit().finish()?, &twice, &twice];
    let executables = graphs.map(Graph::instantiate);
    for (number, executable) in executables.into_iter().enumerate() {
        out.copy_from_slice(&[0])?;
        executable?.launch()?;
        assert_eq!(values([&out])?, [3], "executable {number}");
    }
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn captured_allocations_serve_one_executable_and_stay_readable() -> Result<()> {
    let gpu = Gpu::new()?;
    let (out, name) = (gpu.int(0)?, r#"segment "scratch""#);
    for has_neighbour in [false, true] {
        let graph = build(&gpu, |g| {
            count_to_three(&gpu, How::Captured, g, &out)?;
            has_neighbour.then(|| g.empty()).transpose()
        })?;
        let nested = build(&gpu, |g| g.add(graph.clone()));
        assert_refused(nested, name, Problem::SingleUse);
        let mut executable = graph.instantiate()?;
        assert_refused(graph.instantiate(), name, Problem::SingleUse);

        let nodes = graph.nodes()?;
        let is_alloc = matches!(nodes[1].parameters, Parameters::Alloc { bytes: 4, .. });
        assert!(is_alloc, "{graph:#}");
        assert_eq!(nodes[7].parameters, Parameters::Free, "{graph:#}");
        out.copy_from_slice(&[0])?;
        executable.launch()?;
        assert_eq!(values([&out])?, [3], "{graph:#}");
    }
    Ok(())
}

// while, 5 passes { alloc -> fill 2 -> if { inc } -> total += sum -> free }
#[test]
#[ignore = "needs a GPU"]
fn a_temporary_works_inside_a_loop_body_and_around_one() -> Result<()> {
    let gpu = Gpu::new()?;
    let (sum, yes) = (kernels(&gpu)?.load_function("sum")?, gpu.int(1)?);
    // The second case's temporary is filled once, so its incs add up: 1 + 2 + 3 + 4 + 5.
    for (is_inside, expected) in [(true, 5 * 2001), (false, 5 * 2000 + 15)] {
        let total = gpu.int(0)?;
        let before = allocated_bytes(&gpu)?;
        let twos = |g: &mut Builder| {
            let temporary = g.alloc(1000)?;
            g.fill(&temporary, 2).map(|_| temporary)
        };
        let graph = build(&gpu, |g| {
            let outer = (!is_inside).then(|| twos(g)).transpose()?;
            g.while_loop_capped(&yes, 5, |g| {
                let temporary = outer.clone().map_or_else(|| twos(g), Ok)?;
                g.if_then(&yes, |g| g.launch(gpu.inc(&temporary)).map(drop))?;
                // SAFETY: `sum` reads 1,000 integers and updates one.
                let call = unsafe { Kernel::new(&sum, shape(1, 32)) };
                g.launch(call.reads(&temporary).arg(1000_u32).writes(&total))?;
                is_inside.then(|| g.free(&temporary)).transpose().map(drop)
            })?;
            outer.map(|temporary| g.free(&temporary)).transpose()
        })?;
        run(&graph, 2)?;
        assert_eq!(values([&total])?, [2 * expected], "{graph:#}");
        memory_returns_to(&gpu, before)?;
    }
    Ok(())
}

//             +-> temporary 2 -+
// temporary 1 +                +-> temporary 3
//             +-> inc ---------+
#[test]
#[ignore = "needs a GPU"]
fn consecutive_temporaries_share_memory_and_a_trim_returns_it() -> Result<()> {
    const BYTES: usize = 256 * MIB;
    const LEN: u32 = (BYTES / 4) as u32;
    let gpu = Gpu::new()?;
    let sum = kernels(&gpu)?.load_function("sum")?;
    let [a, b, c, beside] = counters(&gpu)?;
    let summed = |g: &mut Builder, value: i32, total: &Buffer<i32>| {
        let temporary = g.alloc(LEN as usize)?;
        g.fill(&temporary, value)?;
        // SAFETY: `sum` reads `LEN` integers and updates one.
        let call = unsafe { Kernel::new(&sum, shape(256, 256)) };
        g.launch(call.reads(&temporary).arg(LEN).writes(total))?;
        g.free(&temporary)
    };
    let before = GraphMemory::of(&gpu.context)?;
    assert_eq!((before.used, before.reserved), (0, 0));

    let graph = build(&gpu, |g| {
        summed(g, 1, &a)?;
        g.fork(|fork| {
            fork.branch(|g| summed(g, 2, &b))?;
            fork.branch(|g| g.launch(gpu.inc(&beside)))
        })?;
        summed(g, 3, &c)
    })?;
    run(&graph, 1)?;
    let n = LEN as i32;
    assert_eq!(values([&a, &b, &c, &beside])?, [n, 2 * n, 3 * n, 1]);
    let memory = GraphMemory::of(&gpu.context)?;
    for peak in [memory.peak_used, memory.peak_reserved] {
        assert!((BYTES..BYTES * 3 / 2).contains(&peak), "{memory:?}");
    }

    settles_at(&gpu, "reserved after a trim", 0, || {
        GraphMemory::trim(&gpu.context)?;
        Ok(GraphMemory::of(&gpu.context)?.reserved)
    })?;
    let after = GraphMemory::of(&gpu.context)?;
    assert_eq!((after.peak_used, after.peak_reserved), (0, 0), "{after:?}");
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn an_unfreed_temporary_needs_auto_free_and_goes_with_its_executable() -> Result<()> {
    let gpu = Gpu::new()?;
    let out = gpu.int(0)?;
    let graph = build(&gpu, |g| {
        let first = g.label("kept").alloc(2 * MIB)?.slice(..1)?;
        g.copy(&out, &first)?;
        g.launch(gpu.inc(&first))?;
        g.copy(&first, &out)
    })?;
    assert_refused(
        graph.instantiate(),
        r#"alloc "kept""#,
        Problem::UnfreedTemporary,
    );

    for launches in [0, 1, 1000] {
        out.copy_from_slice(&[0])?;
        let mut executable =
            graph.instantiate_with(InstantiateOptions::default().auto_free(true))?;
        (0..launches).try_for_each(|_| executable.launch())?;
        assert_eq!(values([&out])?, [launches]);
        let memory = GraphMemory::of(&gpu.context)?;
        assert!(
            memory.peak_reserved <= 64 * MIB,
            "{launches} launches: {memory:?}"
        );
        drop(executable);
        settles_at(
            &gpu,
            &format!("reserved after {launches} launches"),
            0,
            || {
                GraphMemory::trim(&gpu.context)?;
                Ok(GraphMemory::of(&gpu.context)?.reserved)
            },
        )?;
    }
    Ok(())
}
