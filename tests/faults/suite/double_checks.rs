//! Breaks each of the double's rules on purpose, to show that it would catch the core doing so.

use cuda_graph::Callback;
use cuda_graph::cudarc::driver::result;
use driver_double::Kind;

use crate::process::{Installation, isolated, passes};
use crate::rig::{NEWEST, Rig};

#[track_caller]
fn assert_caught(expected: &str, misuse: fn(&Rig) -> Result<(), cuda_graph::BoxError>) {
    let child = || misuse(&Rig::new(NEWEST)).unwrap();
    if let Some(result) = isolated(Installation::of_the_double, child) {
        let complaint = result.expect_err("the double let it pass");
        assert!(complaint.contains(expected), "{complaint}");
    }
}

#[test]
fn a_free_that_does_not_wait_for_a_launch_is_caught() {
    assert_caught("overtakes earlier work", |rig| {
        let x = rig.buffer()?;
        rig.touch(&rig.stream, &x)?;
        let address = x.read(&rig.stream)?.address();
        // SAFETY: the double ends the process here.
        Ok(unsafe { result::free_async(address, rig.other_stream.cu_stream()) }?)
    });
}

#[test]
fn a_second_release_is_caught() {
    assert_caught("used after its release", |rig| {
        let event = rig.context.new_event(None)?;
        // SAFETY: the double ends the process when `event` is dropped.
        Ok(unsafe { result::event::destroy(event.cu_event()) }?)
    });
}

#[test]
fn a_wait_in_a_capture_is_caught() {
    assert_caught("illegal in a capture", |rig| {
        rig.capture(&mut rig.builder(), |_| {
            Ok(rig.other_stream.synchronize()?)
        })?;
        Ok(())
    });
}

#[test]
fn a_call_from_a_callback_is_caught() {
    assert_caught("a callback or a destructor called the driver", |rig| {
        let (stream, mut g) = (rig.stream.clone(), rig.builder());
        g.add(Callback::new(move || stream.synchronize().unwrap()))?;
        let mut executable = g.finish()?.instantiate()?;
        executable.launch()?;
        Ok(executable.synchronize()?)
    });
}

#[test]
fn a_leak_is_counted() {
    passes(Installation::of_the_double, || {
        let rig = Rig::new(NEWEST);
        std::mem::forget(rig.owner());
        assert_eq!(rig.leaks(), [Kind::Owner]);
    });
}

#[test]
fn a_launch_stays_in_flight_and_keeps_its_owners_until_it_is_let_go() {
    passes(Installation::of_the_double, || {
        let rig = Rig::new(NEWEST);
        let mut g = rig.builder();
        g.launch(rig.kernel(&rig.buffer().unwrap())).unwrap();
        g.finish().unwrap().instantiate().unwrap().launch().unwrap();
        let state = || (rig.kernels_run(), rig.count(Kind::Owner));
        cuda_graph::reclaim();
        assert_eq!(state(), (0, 1));
        rig.settle();
        assert_eq!(state(), (1, 0));
    });
}
