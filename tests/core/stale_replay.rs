//! Changes that a replay could miss without any error.

use anyhow::Result;
use cuda_graph::cudarc::driver::PushKernelArg;
use cuda_graph::{
    AutoGraph, Buffer, CaptureError, Error, Fill, Kernel, Memcpy, Mode, Operation, Refusal, Updated,
};
use cuda_graph_tests::gpu::{Gpu, ONE_THREAD, values};
use cudarc::curand::CudaRng;

use crate::support::{How, assert_fails, build, counters, run, shape};
use crate::updating::{refusal, single};

#[test]
#[ignore = "needs a GPU"]
fn a_host_scalar_in_the_key_is_never_frozen() -> Result<()> {
    let gpu = Gpu::new()?;
    let (affine, w) = (gpu.function("affine")?, Buffer::zeros(&gpu.stream, 1)?);
    let mut auto = AutoGraph::new(&gpu.stream);
    for expected in [Mode::WarmUp, Mode::Captured, Mode::Replayed] {
        w.copy_from_slice(&[10.0_f32])?;
        for rate in [1.0_f32, 0.5, 0.25] {
            // SAFETY: `affine` updates one number, of a buffer that the closure opens.
            let mode = unsafe {
                auto.run(&rate.to_bits(), &[w.writes()], |s| {
                    let (w, shift) = (w.write(s)?, -rate);
                    let mut launch = s.launch_builder(&affine);
                    launch.arg(&w).arg(&w).arg(&1.0_f32).arg(&shift).arg(&1_u32);
                    Ok(launch.launch(ONE_THREAD).map(drop)?)
                })
            }?;
            assert_eq!(mode, expected, "rate {rate}");
        }
        assert_eq!(w.to_vec()?, [8.25], "{expected:?}");
    }
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn random_draws_follow_the_seed_that_they_were_captured_after() -> Result<()> {
    let stream = cuda_graph::context(0)?.new_stream()?;
    let x = Buffer::<f32>::zeros(&stream, 1024)?;
    let (mut rng, mut auto) = (CudaRng::new(1, stream.clone())?, AutoGraph::new(&stream));
    let mut draws = Vec::new();
    for (seed, replays) in [(1, 2), (2, 1), (1, 1)] {
        // A generator sets its state up at the first draw after a seed, which must be eager.
        auto.clear();
        rng.set_seed(seed).and(rng.set_offset(0))?;
        for _ in 0..2 + replays {
            // SAFETY: the generator outlives the launches, and is seeded only when they have ended.
            let mode = unsafe {
                auto.run(&(), &[x.writes()], |s| {
                    Ok(rng.fill_with_uniform(&mut x.write(s)?)?)
                })
            }?;
            let draw = x.to_vec()?;
            draws.extend((mode == Mode::Replayed).then_some(draw));
        }
    }
    let [first, second, reseeded, again] = &draws[..] else {
        panic!("{}", auto.report());
    };
    assert!(first != second && first != reseeded && second != reseeded);
    assert!(again == first, "the first seed gave other numbers");
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn work_that_a_callee_sends_to_another_stream_is_reported() -> Result<()> {
    let gpu = Gpu::new()?;
    let (a, b, other) = (gpu.int(0)?, gpu.int(5)?, gpu.context.new_stream()?);
    // SAFETY: the capture fails, so nothing that it records ever runs.
    let captured = build(&gpu, |g| unsafe {
        g.capture(|s| {
            gpu.inc_on(s, &a)?;
            Ok(other.memset_zeros(&mut b.write(s)?)?)
        })
    });
    assert_fails!(captured, Error::Capture(CaptureError::StrayWork));
    other.synchronize()?;
    assert_eq!(values([&a, &b])?, [0, 0], "only the stray work has run");

    run(&build(&gpu, |g| How::Captured.incs(&gpu, g, &b, 1))?, 1)?;
    assert_eq!(values([&a, &b])?, [0, 1]);
    Ok(())
}

/// `sized(len)` sets `out` from 0 to `len`, for a `len` of 0 or 1.
fn check_zero_lengths<O: Operation>(
    gpu: &Gpu,
    out: &Buffer<i32>,
    sized: impl Fn(usize) -> Result<O>,
) -> Result<()> {
    for (from, to) in [(1, 0), (0, 1), (0, 0)] {
        let case = format!("{}, from {from} to {to}", std::any::type_name::<O>());
        let (graph, node) = single(gpu, sized(from)?)?;
        let (mut executable, new) = (graph.instantiate()?, single(gpu, sized(to)?)?.0);
        let set = executable.set(node, sized(to)?);
        if from == to {
            set?;
        } else {
            assert_eq!(refusal(set)?.1, Refusal::NodeKind, "{case}");
        }
        out.copy_from_slice(&[0])?;
        executable.launch()?;
        assert_eq!(values([out])?, [from as i32], "{case}");

        let updated = executable.update_or_reinstantiate(&new)?;
        assert_eq!(updated == Updated::InPlace, from == to, "{case}");
        out.copy_from_slice(&[0])?;
        executable.launch()?;
        assert_eq!(values([out])?, [to as i32], "{case}: {updated:?}");
    }
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn an_update_to_or_from_length_zero_is_refused_or_instantiated_anew() -> Result<()> {
    let gpu = Gpu::new()?;
    let ([out], one, inc) = (counters(&gpu)?, gpu.int(1)?, gpu.function("inc")?);
    check_zero_lengths(&gpu, &out, |len| Ok(Fill::new(&out.slice(..len)?, 1)))?;
    check_zero_lengths(&gpu, &out, |len| {
        Ok(Memcpy::new(&one.slice(..len)?, &out.slice(..len)?))
    })?;
    check_zero_lengths(&gpu, &out, |len| {
        // SAFETY: at most one thread updates one integer.
        Ok(unsafe { Kernel::new(&inc, shape(len as u32, 1)) }.writes(&out))
    })
}
