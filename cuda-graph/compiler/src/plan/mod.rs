//! Turns a program into kernel launches over planned memory. It needs no GPU.
//!
//! The schedule groups values into kernels, `place` gives each stored value a slot and generates the
//! steps, `parallel` puts independent ones side by side, and `memory` lays the slots out in one workspace.

pub(crate) mod memory;
mod parallel;
mod place;
mod text;

use crate::element::Kind;
use crate::emit::{Argument, Dialect, Slot, Source};
use crate::host::HostArray;
use crate::program::Program;
use crate::rewrite::unroll_short_axes;
use crate::schedule::Schedule;

/// Every slot in an allocation of ours starts at a multiple of this.
pub const ALIGNMENT: usize = 256;

#[derive(Debug)]
pub struct DevicePlan {
    pub steps: Vec<Step>,
    pub slots: Vec<Region>,
    pub dialect: Dialect,
    /// The distinct kernels.
    pub sources: Vec<Source>,
    pub workspace_bytes: usize,
    /// Copies of loop state that run on every pass of their loop.
    pub state_copies: usize,
}

#[derive(Debug)]
pub struct Region {
    pub home: Home,
    pub bytes: usize,
}

#[derive(Debug)]
pub enum Home {
    Input(usize),
    Output(usize),
    Constant(HostArray),
    /// Counters that are zero between kernels.
    Tickets,
    Workspace {
        offset: usize,
    },
}

#[derive(Debug)]
pub enum Step {
    Launch(Launch),
    Product(Product),
    /// Launches and products that may run at the same time.
    Together(Vec<Step>),
    /// Runs `body` if `enter` holds, and then for as long as a kernel of it asks for another pass.
    Loop {
        enter: Slot,
        body: Vec<Step>,
    },
    Branch {
        predicate: Slot,
        bodies: [Vec<Step>; 2],
    },
}

#[derive(Debug)]
pub struct Launch {
    /// An index into [`DevicePlan::sources`].
    pub source: usize,
    pub grid: (u32, u32),
    pub arguments: Vec<Argument>,
}

/// `output = left · right` for row-major arrays, where `output` is `m` by `n` and the sum is over `k`.
#[derive(Debug)]
pub struct Product {
    pub kind: Kind,
    /// Each with whether it is stored transposed.
    pub factors: [(Slot, bool); 2],
    pub output: Slot,
    /// How many such products lie back to back in each array.
    pub batch: usize,
    pub m: usize,
    /// `None` if `right` and `output` are vectors.
    pub n: Option<usize>,
    pub k: usize,
}

impl DevicePlan {
    pub fn new(program: &Program) -> Self {
        let mut plan = place::place(&Schedule::new(&unroll_short_axes(program)));
        parallel::group(&mut plan.steps, &mut plan.slots);
        plan.workspace_bytes = memory::lay_out(&plan.steps, &mut plan.slots);
        plan
    }

    /// How many steps match, at any depth.
    pub fn count(&self, matches: fn(&Step) -> bool) -> usize {
        fn count(steps: &[Step], matches: fn(&Step) -> bool) -> usize {
            let with_bodies = |step: &Step| {
                usize::from(matches(step))
                    + step
                        .bodies()
                        .iter()
                        .map(|body| count(body, matches))
                        .sum::<usize>()
            };
            steps.iter().map(with_bodies).sum()
        }
        count(&self.steps, matches)
    }
}

impl Launch {
    fn written(&self) -> impl Iterator<Item = Slot> {
        self.arguments
            .iter()
            .filter_map(|argument| match *argument {
                Argument::Write(slot) => Some(slot),
                _ => None,
            })
    }
}

impl Step {
    pub fn bodies(&self) -> &[Vec<Step>] {
        match self {
            Self::Launch(_) | Self::Product(_) => &[],
            Self::Together(body) | Self::Loop { body, .. } => std::slice::from_ref(body),
            Self::Branch { bodies, .. } => bodies,
        }
    }

    /// The slots that the step touches, apart from the bodies of a loop or a branch.
    fn slots(&self) -> Vec<Slot> {
        let slot = |argument: &Argument| match *argument {
            Argument::Read(slot) | Argument::Write(slot) => Some(slot),
            _ => None,
        };
        match self {
            Self::Together(steps) => steps.iter().flat_map(Self::slots).collect(),
            Self::Launch(launch) => launch.arguments.iter().filter_map(slot).collect(),
            Self::Product(Product {
                factors: [left, right],
                output,
                ..
            }) => vec![left.0, right.0, *output],
            Self::Loop { enter: flag, .. }
            | Self::Branch {
                predicate: flag, ..
            } => vec![*flag],
        }
    }
}
