//! Launches a copy of an executable that times its nodes.

use super::version::Version;
use super::{Executable, Instance};
use crate::driver::StreamRef;
use crate::order::Mark;
use crate::own::{Activity, Fence};
use crate::profile::{Instrumented, Readings, instrument};
use crate::reclaim::Anchored;
use crate::{Profile, Result};

/// A copy with stamps, good for one launch.
pub(crate) struct TimedCopy {
    instance: Anchored<Instance>,
    version: Anchored<Version>,
    readings: Readings,
}

/// The profile of a launch that may still be running.
pub(crate) struct PendingProfile {
    end: Option<Mark>,
    readings: Readings,
}

impl PendingProfile {
    pub(crate) fn wait(self) -> Result<Profile> {
        Activity::allow_eager()?;
        self.end.as_ref().map_or(Ok(()), Fence::wait)?;
        self.readings.read()
    }
}

impl Executable {
    /// Runs the graph once, waits for it, and returns the GPU time of each node.
    ///
    /// **This is a launch, with all its effects**, ordered like any other on the graph's stream. The
    /// first launch of a kernel is often slower, so launch once before.
    ///
    /// ```no_run
    /// # fn show(executable: &mut cuda_graph::Executable) -> Result<(), cuda_graph::BoxError> {
    /// let profile = executable.profile()?;
    /// println!("{profile}");
    /// std::fs::write("trace.json", profile.to_trace_json())?; // for ui.perfetto.dev
    /// # Ok(()) }
    /// ```
    ///
    /// What runs is a copy, made for this call, in which a small kernel reads the GPU's clock before
    /// and after each node. Other launches are not slowed. The time of such a kernel is measured
    /// too, as [`Profile::overhead`], and subtracted. So a node's time is what it adds to a chain:
    /// its work, and the device's delay in starting it. Programmatic kernels do not overlap in the
    /// copy, and a node's time includes any wait for room on a GPU that other branches fill.
    ///
    /// # Errors
    ///
    /// [`Problem::SingleUse`](crate::Problem::SingleUse) for a segment that captured allocations or
    /// conditionals, which cannot be copied. Also those of [`launch`](Self::launch) and
    /// [`synchronize`](Self::synchronize).
    pub fn profile(&mut self) -> Result<Profile> {
        let copy = self.timed_copy()?;
        let pending = self.launch_copy(copy)?;
        self.synchronize()?;
        pending.wait()
    }

    pub(crate) fn timed_copy(&self) -> Result<TimedCopy> {
        let _span = tracing::debug_span!("profile").entered();
        Activity::allow_eager()?;
        let lane = self.graph().home.lane().for_this_thread();
        lane.context().bind()?;
        // Zeroing the log must not be recorded in someone's capture.
        lane.call(|stream| stream.require_eager())?;
        let Instrumented {
            graph,
            disabled,
            readings,
        } = instrument(self.graph(), &self.disabled)?;
        let options = self.options.upload(true).device_launch(false);
        let (instance, version) = Instance::new(&graph, options, &self.panics, &disabled)?;
        Ok(TimedCopy {
            instance,
            version,
            readings,
        })
    }

    /// Launches `copy`, which this thread has just made of the executable, in its place.
    pub(crate) fn launch_copy(&mut self, mut copy: TimedCopy) -> Result<PendingProfile> {
        let lane = self.graph().home.lane().for_this_thread();
        lane.context().bind()?;
        StreamRef::of(lane.stream()).require_eager()?;
        let submit = || {
            // SAFETY: the copy's version owns all that its nodes use, and is anchored to the launch
            // below. It uses the executable's buffers, for which the claims have ordered it, and a
            // log of its own, which was zeroed on this stream.
            lane.call(|stream| unsafe { copy.instance.raw.launch(stream) })?;
            Ok(lane.mark())
        };
        (self.claims).launch(
            &lane.context().claim_lock,
            |mark| mark.precede(&lane),
            submit,
        )?;
        let end = self.claims.last();
        copy.instance.note_use();
        copy.version.note_use();
        copy.version.note_launch();
        copy.instance.hold_with(&mut copy.version, end.clone());
        let readings = copy.readings;
        Ok(PendingProfile { end, readings })
    }
}
