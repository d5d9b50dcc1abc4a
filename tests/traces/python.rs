//! The hooks in a library that Python loads.

#[path = "../python_host/launch.rs"]
mod launch;

use anyhow::Result;

/// The loader looks in global libraries first, so the hooks fire only if they are bound at link time.
#[test]
fn runners_replay_although_the_driver_was_loaded_globally_before_them() -> Result<()> {
    launch::python("on_the_double")
}
