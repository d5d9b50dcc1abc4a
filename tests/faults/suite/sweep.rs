//! Runs a scenario once for each driver call that it makes, with that call failing.

use std::collections::BTreeMap;

use cuda_graph::{Error, Result};
use driver_double::{Fault, INJECTED, Kind};

use crate::log;
use crate::process::{Installation, serve};
use crate::rig::Rig;

/// The answer of the run in which the scenario ended before the chosen call.
const NOT_REACHED: &str = "not reached";

/// Makes a module of tests for each scenario.
macro_rules! sweeps {
    ($($scenario:ident),* $(,)?) => {$(
        mod $scenario {
            use driver_double::Fault;

            use crate::rig::{NEWEST, OLDEST};
            use crate::sweep::sweep;

            #[test]
            fn any_call_may_fail() {
                sweep(super::$scenario, NEWEST, Fault::Once);
            }

            #[test]
            fn any_call_may_fail_on_driver_12_4() {
                sweep(super::$scenario, OLDEST, Fault::Once);
            }

            #[test]
            fn the_device_may_be_lost_at_any_call() {
                sweep(super::$scenario, NEWEST, Fault::DeviceLost);
            }
        }
    )*};
}

pub(crate) use sweeps;

pub fn sweep(scenario: fn(&Rig) -> Result<()>, version: i32, fault: Fault) {
    if serve(|call| run(scenario, version, fault, call.parse().unwrap()).into()) {
        return;
    }
    let double = Installation::of_the_double();
    let run = |call: usize| double.run(&call.to_string());
    // If it fails even so, there is no telling where its calls end.
    let undisturbed = run(usize::MAX).unwrap_or_else(|complaint| panic!("{complaint}"));
    assert_eq!(undisturbed, NOT_REACHED);

    let (mut outcomes, mut complaints) = (BTreeMap::<_, usize>::new(), Vec::new());
    for call in 1.. {
        match run(call) {
            Ok(outcome) if outcome == NOT_REACHED => break,
            Ok(outcome) => *outcomes.entry(outcome).or_default() += 1,
            Err(complaint) => complaints.push(format!("with call {call} failing: {complaint}")),
        }
    }
    println!("{outcomes:?}");
    assert!(complaints.is_empty(), "{}", complaints.join("\n"));
    assert!(outcomes.contains_key("error"), "no failure was injected");
}

/// Checks one run, and says how its failure came to light.
fn run(scenario: fn(&Rig) -> Result<()>, version: i32, fault: Fault, call: usize) -> &'static str {
    log::start();
    let rig = Rig::new(version);
    (rig.double.arm)(fault, call);
    let result = scenario(&rig);
    assert_eq!(rig.count(Kind::Capture), 0, "a capture is still open");
    rig.settle();
    let struck = (rig.double.disarm)();
    // cudarc keeps the errors of its own destructors on the context.
    let (parked, log) = (rig.context.check_err(), log::text());
    eprintln!("{struck:?} failed, and the result is {result:?}\n{log}");

    let injected = INJECTED.to_str().unwrap();
    let outcome = match (struck, &result) {
        (None, _) => {
            assert!(result.is_ok() && parked.is_ok() && !log.contains("WARN"));
            NOT_REACHED
        }
        (_, Err(error)) => {
            assert!(
                error.to_string().contains(injected),
                "the error hides its cause"
            );
            assert_eq!(Error::is_device_fault(error), fault == Fault::DeviceLost);
            "error"
        }
        _ if log.contains("running eagerly") && log.contains(injected) => "fallback",
        _ if log.contains(injected) || parked.is_err() => "logged",
        // The core asks some questions only to save work, and in doubt does the work.
        _ => "recovered",
    };

    if fault == Fault::DeviceLost {
        assert!(
            !log.contains("running eagerly"),
            "it fell back on a lost device"
        );
        // The driver's own objects go with the context.
        assert!(!rig.leaks().contains(&Kind::Owner), "an owner has leaked");
    } else {
        let first = (rig.double.work_done)();
        scenario(&rig).expect("the failure has left the library unusable");
        rig.settle();
        if result.is_ok() {
            let both = (rig.double.work_done)();
            assert_eq!(
                first.map(|count| 2 * count),
                both,
                "a run passed without all its work"
            );
        }
        // Freeing it would not be safe, since the wait for its last use is what failed.
        let given_up = log.matches("a pinned buffer may still be in use").count();
        assert_eq!(
            rig.leaks(),
            vec![Kind::PinnedMemory; given_up],
            "these have leaked"
        );
    }
    outcome
}
