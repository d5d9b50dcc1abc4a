//! Updating an executable from another graph.

mod control;
mod lifetimes;

use std::sync::Arc;

use anyhow::{Context, Result, bail};
use cuda_graph::cudarc::driver::{CudaFunction, CudaStream};
use cuda_graph::sys::{CUlaunchAttribute, CUlaunchAttributeID, CUlaunchConfig};
use cuda_graph::{Buffer, Capture, Error, Graph, Kernel, Refusal, Updated};
use cuda_graph_tests::driver_call;
use cuda_graph_tests::gpu::{Gpu, values};

use crate::updating::{Probes, add, build, capture_incs, refusal, run, shape, single};

/// What [`refusal`] would have given for the strict form.
fn reinstantiated(updated: Updated) -> Result<(String, Refusal)> {
    match updated {
        Updated::Reinstantiated { node, reason, .. } => Ok((node.unwrap_or_default(), reason)),
        other => bail!("expected a new instantiation, but got {other:?}"),
    }
}

/// A chain whose node `n` is labelled "add n", and adds 10ⁿ.
fn digits(gpu: &Gpu, value: &Buffer<i32>, count: u32) -> Result<Graph> {
    let mut g = Graph::builder(&gpu.stream);
    for n in 0..count {
        g.label(format!("add {n}"))
            .launch(add(gpu, value, 10_i32.pow(n))?)?;
    }
    Ok(g.finish()?)
}

#[test]
#[ignore = "needs a GPU"]
fn an_update_takes_new_buffers_and_a_longer_graph_needs_a_new_instantiation() -> Result<()> {
    let gpu = Gpu::new()?;
    for (is_captured, culprit) in [(false, r#"kernel "inc 2""#), (true, r#"segment "incs""#)] {
        let (a, b) = (gpu.int(0)?, gpu.int(0)?);
        let incs = |value, count| {
            build(&gpu, |g| match is_captured {
                true => capture_incs(&gpu, g.label("incs"), value, count),
                false => (0..count)
                    .try_for_each(|n| g.label(format!("inc {n}")).launch(gpu.inc(value)).map(drop)),
            })
        };
        let mut executable = incs(&a, 2)?.instantiate()?;
        run(&mut executable)?;
        assert_eq!(values([&a, &b])?, [2, 0], "{culprit}");
        executable.update(&incs(&b, 2)?)?;
        run(&mut executable)?;
        assert_eq!(values([&a, &b])?, [2, 2], "{culprit}");

        let (longer, expected) = (incs(&a, 3)?, (culprit.to_owned(), Refusal::Topology));
        assert_eq!(refusal(executable.update(&longer))?, expected);
        run(&mut executable)?;
        assert_eq!(values([&a, &b])?, [2, 4], "{culprit}, after the refusal");

        assert_eq!(
            reinstantiated(executable.update_or_reinstantiate(&longer)?)?,
            expected
        );
        run(&mut executable)?;
        assert_eq!(
            executable.update_or_reinstantiate(&incs(&b, 3)?)?,
            Updated::InPlace
        );
        run(&mut executable)?;
        assert_eq!(values([&a, &b])?, [5, 7], "{culprit}, with three nodes");
    }
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn both_forms_keep_disabled_nodes_drop_node_updates_and_take_the_new_handles() -> Result<()> {
    let gpu = Gpu::new()?;
    for (count, without_tens) in [(3, 101), (4, 1101)] {
        let (a, b) = (gpu.int(0)?, gpu.int(0)?);
        let (old, new) = (digits(&gpu, &a, 3)?, digits(&gpu, &b, count)?);
        let (old_tens, tens) = (old.find::<Kernel>("add 1")?, new.find::<Kernel>("add 1")?);
        let mut executable = old.instantiate()?;
        executable.set_enabled(old_tens, false)?;
        executable.set(old.find("add 0")?, add(&gpu, &a, 7)?)?;

        let updated = executable.update_or_reinstantiate(&new)?;
        assert_eq!(updated == Updated::InPlace, count == 3, "{updated:?}");
        run(&mut executable)?;
        assert_eq!(values([&a, &b])?, [0, without_tens], "{updated:?}");
        assert!(!executable.is_enabled(tens)?, "{updated:?}");
        let stale = executable.set_enabled(old_tens, true);
        assert!(
            matches!(stale, Err(Error::ForeignNode)),
            "{updated:?}: {stale:?}"
        );

        executable.set_enabled(tens, true)?;
        run(&mut executable)?;
        assert_eq!(values([&a, &b])?, [0, 2 * without_tens + 10], "{updated:?}");
    }
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn a_disabled_node_stays_disabled_when_an_edit_moves_it() -> Result<()> {
    let gpu = Gpu::new()?;
    let a = gpu.int(0)?;
    let graph = digits(&gpu, &a, 3)?;
    let mut executable = graph.instantiate()?;
    executable.set_enabled(graph.find::<Kernel>("add 1")?, false)?;

    let mut edit = graph.edit();
    edit.remove(graph.find::<Kernel>("add 0")?)?;
    edit.launch(add(&gpu, &a, 1000)?)?;
    executable.update(&edit.finish()?)?;
    run(&mut executable)?;
    assert_eq!(values([&a])?, [1100]);
    Ok(())
}

/// Launches eight blocks of `cluster_size`, as a library would.
fn launch_in_clusters(
    stream: &Arc<CudaStream>,
    function: &CudaFunction,
    cluster: Option<u32>,
    size: &Buffer<i32>,
) -> Result<()> {
    let mut attribute = CUlaunchAttribute {
        id: CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION,
        ..Default::default()
    };
    attribute.value.clusterDim.x = cluster.unwrap_or(1);
    (attribute.value.clusterDim.y, attribute.value.clusterDim.z) = (1, 1);
    let config = CUlaunchConfig {
        gridDimX: 8,
        gridDimY: 1,
        gridDimZ: 1,
        blockDimX: 1,
        blockDimY: 1,
        blockDimZ: 1,
        sharedMemBytes: 0,
        hStream: stream.cu_stream().cast(),
        attrs: &mut attribute,
        numAttrs: cluster.is_some().into(),
    };
    let size = size.write(stream)?;
    let mut address = size.address();
    let (function, mut arguments) = (function.cu_function().cast(), [(&raw mut address).cast()]);
    let no_extra = std::ptr::null_mut();
    // SAFETY: the kernel writes one integer, of a buffer that is open.
    unsafe {
        driver_call!(cuLaunchKernelEx(
            &config,
            function,
            arguments.as_mut_ptr(),
            no_extra
        ))
    }
}

#[test]
#[ignore = "needs a GPU"]
fn a_new_cluster_size_is_never_lost() -> Result<()> {
    let gpu = Gpu::new()?;
    let probes = Probes::new(&gpu)?;
    let function = probes.function("cluster_size")?;
    for (is_captured, is_locked) in [(false, false), (true, false), (true, true)] {
        let culprit = [r#"kernel "k""#, r#"node 0 of segment "k""#][usize::from(is_captured)];
        let graph = |cluster: Option<u32>, size: &Buffer<i32>| {
            let mut g = Graph::builder(&gpu.stream);
            if is_captured {
                // SAFETY: the launch opens its buffer, and `probes` keeps the module.
                let capture = unsafe { Capture::begin(&gpu.stream) }?;
                launch_in_clusters(&gpu.stream, &function, cluster, size)?;
                let segment = capture.end()?;
                g.label("k")
                    .add(if is_locked { segment.locked() } else { segment })?;
            } else {
                let call = probes.report("cluster_size", shape(8, 1, 0), size)?;
                g.label("k").launch(match cluster {
                    Some(blocks) => call.cluster((blocks, 1, 1)),
                    None => call,
                })?;
            }
            anyhow::Ok(g.finish()?)
        };
        for (from, to) in [(Some(2), Some(4)), (None, Some(2)), (Some(2), None)] {
            let case = format!("{culprit}, locked: {is_locked}, from {from:?} to {to:?}");
            let (a, b, c) = (gpu.int(0)?, gpu.int(0)?, gpu.int(0)?);
            let (mut executable, new) = (graph(from, &a)?.instantiate()?, graph(to, &b)?);
            let expected = (culprit.to_owned(), Refusal::ClusterSize);
            assert_eq!(
                refusal(executable.update(&new)).context(case.clone())?,
                expected
            );
            run(&mut executable)?;
            assert_eq!(
                reinstantiated(executable.update_or_reinstantiate(&new)?)?,
                expected
            );
            run(&mut executable)?;
            executable.update(&graph(to, &c)?).context(case.clone())?;
            run(&mut executable)?;
            let sizes = [from, to, to].map(|blocks| blocks.unwrap_or(1) as i32);
            assert_eq!(values([&a, &b, &c])?, sizes, "{case}");
        }
    }
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn an_update_changes_function_and_shape_but_no_launch_attribute() -> Result<()> {
    let gpu = Gpu::new()?;
    let (probes, a) = (Probes::new(&gpu)?, gpu.int(0)?);
    let mut executable = single(&gpu, gpu.inc(&a))?.0.instantiate()?;
    for changed in [gpu.inc(&a).cooperative(), gpu.inc(&a).priority(-1)] {
        let refused = refusal(executable.update(&single(&gpu, changed)?.0))?;
        assert_eq!(refused, ("kernel #0".into(), Refusal::LaunchAttributes));
    }
    for (name, config, expected) in [
        ("count_threads", shape(5, 32, 0), 160),
        ("shared_bytes", shape(1, 1, 2048), 2048),
    ] {
        executable.update(&single(&gpu, probes.report(name, config, &a)?)?.0)?;
        run(&mut executable)?;
        assert_eq!(values([&a])?, [expected], "{name}");
    }
    Ok(())
}
