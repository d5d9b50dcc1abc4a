//! What the user is told on a driver that is old or missing.

use cuda_graph::sys::{LoadError, Version};
use cuda_graph::{Error, Problem};

use crate::process::{Installation, load_double, passes};
use crate::rig::{OLDEST, Rig};

#[track_caller]
fn assert_needs(error: Error, minor: u32) {
    let text = format!("needs a driver for CUDA 12.{minor}, but this one supports 12.4");
    assert!(error.to_string().ends_with(&text), "{error}");
    assert!(matches!(
        error,
        Error::Node { problem: Problem::Unsupported { needed, .. }, .. }
            if needed == Version::new(12, minor)
    ));
}

#[test]
fn a_switch_and_an_else_name_12_8_and_leave_the_builder_usable() {
    passes(Installation::of_the_double, || {
        let rig = Rig::new(OLDEST);
        let (flag, mut g) = (rig.buffer().unwrap(), rig.builder());
        assert_needs(g.switch(&flag, 2, |_, _| Ok(())).unwrap_err(), 8);
        assert_needs(g.if_else(&flag, |_| Ok(()), |_| Ok(())).unwrap_err(), 8);
        g.launch(rig.kernel(&flag)).unwrap();
        g.finish().unwrap().instantiate().unwrap().launch().unwrap();
        flag.to_vec().unwrap();
        assert_eq!(rig.kernels_run(), 1);
        drop(flag);
        assert_eq!(rig.leaks(), []);
    });
}

#[test]
fn captured_allocations_among_other_nodes_name_12_9() {
    passes(Installation::of_the_double, || {
        let rig = Rig::new(OLDEST);
        let mut g = rig.builder();
        rig.capture(&mut g, |stream| {
            Ok(stream.alloc_zeros::<u32>(1).map(drop)?)
        })
        .unwrap();
        g.empty().unwrap();
        assert_needs(g.finish().unwrap().instantiate().unwrap_err(), 9);
        assert_eq!(rig.leaks(), []);
    });
}

#[test]
fn an_empty_if_body_is_given_a_kernel() {
    passes(Installation::of_the_double, || {
        let (rig, is_kernel) = (Rig::new(OLDEST), |node: &&String| {
            node.starts_with("Kernel")
        });
        let mut g = rig.builder();
        g.if_then(&rig.buffer().unwrap(), |_| Ok(())).unwrap();
        let executable = g.finish().unwrap().instantiate().unwrap();
        let program = (rig.double.program)(executable.as_raw().addr() as u64);
        assert_eq!(
            program.iter().filter(is_kernel).count(),
            2,
            "the setter and the filler"
        );
    });
}

#[test]
fn a_driver_before_12_4_is_refused_with_both_versions() {
    passes(Installation::of_the_double, || {
        let double = load_double(12020);
        let error = cuda_graph::context(0).unwrap_err();
        assert!(matches!(error, Error::Load(LoadError::TooOld { .. })));
        let text = error.to_string();
        assert!(
            text.contains("12.2") && text.contains("12.4 or later"),
            "{text}"
        );
        assert_eq!((double.live)(), []);
    });
}

#[test]
fn no_driver_is_an_error_and_releases_still_work() {
    passes(Installation::of_no_driver, || {
        let error = cuda_graph::context(0).unwrap_err();
        assert!(matches!(error, Error::Load(LoadError::NotFound { .. })));
        assert!(error.to_string().contains("12.4 or later"), "{error}");

        let value = std::sync::Arc::new(());
        cuda_graph::release_later(value.clone());
        cuda_graph::reclaim();
        assert_eq!(std::sync::Arc::strong_count(&value), 1);
    });
}
