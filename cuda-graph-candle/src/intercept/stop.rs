//! Why a step cannot be held back any longer.

use cuda_graph::Fallback;

use crate::memory::arena::Shortage;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Stop {
    Read,
    Wait,
    Random,
    Shared,
    OtherStream,
    Collective,
    OverBudget,
    OutOfMemory,
    DriverRefused,
    StepFailed,
    NoWork,
}

impl Stop {
    /// These rule out a replay, but not a launch in pieces.
    const PAUSES: [Self; 6] = [
        Self::Read,
        Self::Wait,
        Self::Random,
        Self::Shared,
        Self::OtherStream,
        Self::Collective,
    ];

    pub(crate) fn reason(self) -> &'static str {
        match self {
            Self::Read => "the step reads a tensor to the host",
            Self::Wait => "the step waits for the device",
            Self::Random => "the step seeds a generator or, in a segment, draws random numbers",
            Self::Shared => "another thread uses the step's tensors while it runs",
            Self::OtherStream => "the step works on another device or stream",
            Self::Collective => {
                "the step calls NCCL on another stream, with its own reduction, in a group that is \
                 partly outside the step, or after work that was captured whole"
            }
            Self::OverBudget => "the step needs more than the memory budget",
            Self::OutOfMemory => "the device has no memory for the step's temporaries",
            Self::DriverRefused => "the driver refused to record the step",
            Self::StepFailed => "the step failed",
            Self::NoWork => "the step does no work on the device",
        }
    }

    pub(crate) fn fallback(self) -> Fallback {
        Fallback::Capture(self.reason().into())
    }

    /// Whether a step that could not be replayed for `reason` can still be traced.
    pub(crate) fn allows_tracing(reason: &str) -> bool {
        Self::PAUSES.iter().any(|stop| stop.reason() == reason)
    }
}

impl From<Shortage> for Stop {
    fn from(shortage: Shortage) -> Self {
        match shortage {
            Shortage::OverBudget => Self::OverBudget,
            Shortage::OutOfMemory => Self::OutOfMemory,
        }
    }
}
