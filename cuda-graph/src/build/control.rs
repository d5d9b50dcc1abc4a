//! Forks and conditionals.

use cuda_graph_sys::Version;

use super::Builder;
use crate::describe::{Control, MAX_NODES, Op, Work};
use crate::node::Kind;
use crate::{NodeId, Operand, Problem, Result, driver};

/// The element types that can drive a conditional: `u8`, `i32` and `u32`.
pub trait Flag: bytemuck::Pod + Sealed {}

pub trait Sealed {}

macro_rules! flags {
    ($($type:ty),*) => {$(
        impl Sealed for $type {}
        impl Flag for $type {}
    )*};
}

flags!(u8, i32, u32);

/// When more than this many branches follow more than this many nodes, the later branches start
/// from one empty node. An edge for every pair would be quadratic.
const MAX_DIRECT_BRANCHES: usize = 16;

/// The branches of a [`fork`](Builder::fork).
#[derive(Debug)]
pub struct Fork<'a> {
    builder: &'a mut Builder,
    serial: u64,
    start: Vec<usize>,
    branches: usize,
}

impl Fork<'_> {
    /// Adds nodes that may run at the same time as those of the other branches.
    ///
    /// # Errors
    ///
    /// That of `build`. The branch's nodes are then taken back.
    pub fn branch<R>(&mut self, build: impl FnOnce(&mut Builder) -> Result<R>) -> Result<R> {
        // An earlier branch may have swapped the builder for another, and hidden the error.
        if self.builder.serial != self.serial {
            return self.builder.atomically(build);
        }
        self.builder.frontier.clone_from(&self.start);
        let needs_join =
            self.branches >= MAX_DIRECT_BRANCHES && self.start.len() > MAX_DIRECT_BRANCHES;
        let first = self.builder.description.nodes.len();
        let result = self.builder.atomically(|g| {
            if needs_join {
                g.empty()?;
            }
            build(g)
        })?;
        self.branches += 1;
        if needs_join {
            self.start = vec![first];
        }
        Ok(result)
    }
}

impl Builder {
    /// Adds branches that start together. The next node waits for all of them.
    ///
    /// If more than 16 branches follow more than 16 nodes, the later ones start from an
    /// [`empty`](Self::empty) node that gathers those.
    ///
    /// ```no_run
    /// # use cuda_graph::{Buffer, Graph};
    /// # let stream = cuda_graph::context(0)?.new_stream()?;
    /// # let (x, y) = (Buffer::zeros(&stream, 8)?, Buffer::zeros(&stream, 8)?);
    /// let mut g = Graph::builder(&stream);
    /// g.fork(|fork| {
    ///     fork.branch(|g| g.fill(&x, 1.0_f32))?;
    ///     fork.branch(|g| g.fill(&y, 2.0_f32))
    /// })?;
    /// # Ok::<(), cuda_graph::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// That of `build`. All the fork's nodes are then taken back. A race between branches is found
    /// by [`finish`](Self::finish).
    pub fn fork<R>(&mut self, build: impl FnOnce(&mut Fork<'_>) -> Result<R>) -> Result<R> {
        let (first, start) = (self.description.nodes.len(), self.frontier.clone());
        let result = self.atomically(|builder| {
            build(&mut Fork {
                serial: builder.serial,
                start: start.clone(),
                branches: 0,
                builder,
            })
        })?;
        let ends = self.description.ends(self.scope, first);
        self.frontier = if ends.is_empty() { start } else { ends };
        Ok(result)
    }

    /// Adds a body that runs if `condition`, one element, is not zero when the node is reached.
    ///
    /// Here and in the other conditionals, the closures run once, now, to build the bodies. A body
    /// can hold anything but callbacks, events and captured allocations.
    ///
    /// # Errors
    ///
    /// [`Problem::ConditionLength`] unless the condition is one element, and the error of a body's
    /// closure. Nothing is added then.
    pub fn if_then<F: Flag>(
        &mut self,
        condition: &impl Operand<F>,
        body: impl FnOnce(&mut Self) -> Result<()>,
    ) -> Result<NodeId> {
        self.conditional(Control::If, condition, |g, owner| g.body(owner, 0, body))
    }

    /// Adds two bodies, and runs the first if `condition` is not zero. It needs driver 12.8.
    ///
    /// # Errors
    ///
    /// Those of [`if_then`](Self::if_then), and [`Problem::Unsupported`] on an older driver.
    pub fn if_else<F: Flag>(
        &mut self,
        condition: &impl Operand<F>,
        then: impl FnOnce(&mut Self) -> Result<()>,
        otherwise: impl FnOnce(&mut Self) -> Result<()>,
    ) -> Result<NodeId> {
        self.conditional(Control::IfElse, condition, |g, owner| {
            g.body(owner, 0, then)?;
            g.body(owner, 1, otherwise)
        })
    }

    /// Adds `cases` bodies, and runs the one that `selector` numbers, if any. It needs driver 12.8.
    ///
    /// # Errors
    ///
    /// Those of [`if_else`](Self::if_else), and [`Problem::NoCases`] or [`Problem::Limit`] for no
    /// cases or too many.
    pub fn switch<F: Flag>(
        &mut self,
        selector: &impl Operand<F>,
        cases: usize,
        mut case: impl FnMut(&mut Self, usize) -> Result<()>,
    ) -> Result<NodeId> {
        self.conditional(Control::Switch { cases }, selector, |g, owner| {
            (0..cases).try_for_each(|number| g.body(owner, number, |g| case(g, number)))
        })
    }

    /// Adds a body that repeats while `condition` is not zero, tested before each pass.
    ///
    /// Nothing can stop a loop that never clears its condition, so consider
    /// [`while_loop_capped`](Self::while_loop_capped).
    ///
    /// # Errors
    ///
    /// Those of [`if_then`](Self::if_then).
    pub fn while_loop<F: Flag>(
        &mut self,
        condition: &impl Operand<F>,
        body: impl FnOnce(&mut Self) -> Result<()>,
    ) -> Result<NodeId> {
        let control = Control::While { max_passes: None };
        self.conditional(control, condition, |g, owner| g.body(owner, 0, body))
    }

    /// A [`while_loop`](Self::while_loop) that also ends after `max_passes`, each time it is reached.
    ///
    /// # Errors
    ///
    /// Those of [`if_then`](Self::if_then).
    pub fn while_loop_capped<F: Flag>(
        &mut self,
        condition: &impl Operand<F>,
        max_passes: u32,
        body: impl FnOnce(&mut Self) -> Result<()>,
    ) -> Result<NodeId> {
        let max_passes = Some(max_passes);
        self.conditional(Control::While { max_passes }, condition, |g, owner| {
            g.body(owner, 0, body)
        })
    }

    /// Adds a body that runs `passes` times, each time it is reached. The graph holds it once.
    ///
    /// A kernel in it can end the loop early, through [`Kernel::loop_handle`]. An
    /// [`update`](crate::Executable::update) can change the count.
    ///
    /// [`Kernel::loop_handle`]: crate::Kernel::loop_handle
    ///
    /// # Errors
    ///
    /// That of `body`, or [`Problem::Limit`] if the graph is too large or too deep. Nothing is
    /// added then.
    #[doc(alias = "for")]
    pub fn repeat(
        &mut self,
        passes: u32,
        body: impl FnOnce(&mut Self) -> Result<()>,
    ) -> Result<NodeId> {
        let op = Op::new(Work::Conditional(Control::Repeat { passes }), Vec::new());
        self.add_with_bodies(op, |g, owner| g.body(owner, 0, body))
    }

    fn conditional<F: Flag>(
        &mut self,
        control: Control,
        flag: &impl Operand<F>,
        bodies: impl FnOnce(&mut Self, usize) -> Result<()>,
    ) -> Result<NodeId> {
        if let Err(problem) = check(control, flag.elements(), driver::version()?) {
            let label = self.take_label();
            return Err(problem.at(self
                .description
                .next_name(Kind::Conditional, label.as_deref())));
        }
        let op = Op::new(Work::Conditional(control), vec![flag.access(false)]);
        self.add_with_bodies(op, bodies)
    }

    fn add_with_bodies(
        &mut self,
        op: Op,
        bodies: impl FnOnce(&mut Self, usize) -> Result<()>,
    ) -> Result<NodeId> {
        let owner = self.description.nodes.len();
        self.atomically(|g| {
            g.add_op(op)?;
            bodies(g, owner)
        })?;
        Ok(self.continue_from(owner))
    }

    fn body(
        &mut self,
        owner: usize,
        number: usize,
        build: impl FnOnce(&mut Self) -> Result<()>,
    ) -> Result<()> {
        self.atomically(|g| {
            g.scope = Some((owner, number));
            g.frontier.clear();
            build(g)
        })
    }
}

fn check(control: Control, flag_len: usize, driver: Version) -> Result<(), Problem> {
    const SEVERAL_BODIES: Version = Version::new(12, 8);
    match control {
        _ if flag_len != 1 => Err(Problem::ConditionLength(flag_len)),
        Control::Switch { cases: 0 } => Err(Problem::NoCases),
        Control::Switch { cases } if cases > MAX_NODES => Err(Problem::Limit {
            what: "cases in a switch",
            limit: MAX_NODES,
        }),
        Control::Switch { .. } => Problem::require("a switch", SEVERAL_BODIES, driver),
        Control::IfElse => Problem::require("an else", SEVERAL_BODIES, driver),
        Control::If | Control::While { .. } | Control::Repeat { .. } => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_old_driver_is_told_which_version_a_switch_needs() {
        let old = Version::new(12, 4);
        assert_eq!(
            check(Control::Switch { cases: 3 }, 1, old)
                .unwrap_err()
                .to_string(),
            "a switch needs a driver for CUDA 12.8, but this one supports 12.4"
        );
        assert!(matches!(
            check(Control::IfElse, 1, old),
            Err(Problem::Unsupported { .. })
        ));
        assert_eq!(check(Control::If, 1, old), Ok(()));
        assert_eq!(check(Control::IfElse, 1, Version::new(12, 8)), Ok(()));
    }
}
