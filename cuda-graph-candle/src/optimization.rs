//! What an optimised runner has done.

use std::fmt;
use std::time::Duration;

/// What the optimiser has made of a runner's steps. All is zero if it is off, or on the CPU.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Optimization {
    /// The kernels, products, copies and fills that candle asked for in the latest traced step.
    pub ops: usize,
    /// Those that ran in their place.
    pub kernels: usize,
    /// The ops of that step that ran as they were.
    pub left_alone: Vec<LeftAlone>,
    /// How many plans have been made in all. A long step takes several.
    pub plans: u64,
    /// How many kernels have been compiled in all.
    pub compiled: u64,
    /// The time spent on both.
    pub compile_time: Duration,
    /// Why all or part of that step ran unoptimised, if it did.
    pub failure: Option<String>,
}

/// Ops of one kind that the optimiser has not touched.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct LeftAlone {
    /// The kernel's name, or the kind of op.
    pub name: String,
    /// Why, in words that may change.
    pub reason: &'static str,
    /// How many of them the step has.
    pub count: usize,
}

impl fmt::Display for Optimization {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if *self == Self::default() {
            return f.write_str("no step has been optimised: that needs `optimized`, a GPU and a call after the warm-up");
        }
        write!(
            f,
            "{} ops as {} kernels; {} plans and {} kernels compiled in {:.2?}",
            self.ops, self.kernels, self.plans, self.compiled, self.compile_time
        )?;
        for LeftAlone {
            name,
            reason,
            count,
        } in &self.left_alone
        {
            write!(
                f,
                "\n  left alone: {count} x {}: {reason}",
                name.escape_debug()
            )?;
        }
        match &self.failure {
            Some(failure) => write!(f, "\n  not optimised: {failure}"),
            None => Ok(()),
        }
    }
}
