//! Checks that need elements, and so are left to the run.
//!
//! They are ordinary nodes. Each block carries the code of its first failure as a hidden result,
//! and the root's is the program's last output. So both backends report the same one, however the
//! work is fused. The operations themselves are harmless for any input, and no loop goes on after
//! a failure.

use std::panic::Location;

use cuda_graph_compiler::element::{Kind, Scalar};
use cuda_graph_compiler::program::{Binary, Compare, Function, Op, Reduction, Value};

use super::builder::{Builder, Built};
use crate::error::{Error, Problem};

/// A code has the number of its site, from 1, in this many low bits. Above them is the length of
/// the axis plus 1 for an index, or 0 for a pair of bounds.
const SITE_BITS: u32 = 18;

/// A place in the user's code that has a check.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Site {
    operation: &'static str,
    location: &'static Location<'static>,
}

impl Site {
    #[track_caller]
    pub(super) fn here(operation: &'static str) -> Self {
        Self {
            operation,
            location: Location::caller(),
        }
    }
}

/// The sites of all traces of a pipeline, since a graph can outlive the trace that it came from.
#[derive(Clone, Debug, Default)]
pub(crate) struct Sites(Vec<Site>);

impl Sites {
    fn code(&mut self, site: Site, len: Option<usize>) -> Result<i64, Problem> {
        let index = self
            .0
            .iter()
            .position(|&known| known == site)
            .unwrap_or_else(|| {
                self.0.push(site);
                self.0.len() - 1
            });
        if (index + 1) >> SITE_BITS != 0 {
            return Err(Problem::TooLarge);
        }
        Ok(len.map_or(0, |len| len as i64 + 1) << SITE_BITS | (index as i64 + 1))
    }

    /// The error that a run's failure code stands for, if any.
    pub(crate) fn decode(&self, code: i64) -> Result<(), Error> {
        let number = (code & ((1 << SITE_BITS) - 1)) as usize;
        let Some(&Site {
            operation,
            location,
        }) = number.checked_sub(1).and_then(|index| self.0.get(index))
        else {
            return Ok(());
        };
        let problem = match (code >> SITE_BITS) as usize {
            0 => Problem::BadBounds,
            above => Problem::BadIndex { len: above - 1 },
        };
        Err(Error::Run {
            operation,
            problem,
            location,
        })
    }
}

impl Builder {
    pub(super) fn check_indices(
        &mut self,
        site: Site,
        indices: Value,
        len: usize,
    ) -> Result<(), Problem> {
        let indices = self.program.without_reshapes(indices);
        // Indices from outside a loop are looked at once, and not on every pass.
        let fails = self.within(self.program[indices].block, |builder| {
            let wide = builder.cast(indices, Kind::I64);
            let [first, end] = [0, len as i64].map(|bound| builder.literal(Scalar::I64(bound)));
            let below = builder.compare(Compare::Lt, wide, first)?;
            let above = builder.compare(Compare::Ge, wide, end)?;
            let outside = builder.binary(Binary::Max, below, above)?;
            builder.reduce(Reduction::Max, outside, None)
        })?;
        self.fail_if(fails, site, Some(len))
    }

    pub(super) fn check_bounds(
        &mut self,
        site: Site,
        min: Value,
        max: Value,
    ) -> Result<(), Problem> {
        match (&self.program[min].op, &self.program[max].op) {
            (Op::Literal(min), Op::Literal(max)) if min > max => Err(Problem::BadBounds),
            (Op::Literal(_), Op::Literal(_)) => Ok(()),
            _ => {
                let fails = self.compare(Compare::Gt, min, max)?;
                self.fail_if(fails, site, None)
            }
        }
    }

    fn fail_if(&mut self, fails: Value, site: Site, len: Option<usize>) -> Result<(), Problem> {
        let codes = [self.sites.code(site, len)?, 0];
        let [code, none] = codes.map(|code| self.literal(Scalar::I64(code)));
        let failure = self.map(Function::Select, Kind::I64, &[fails, code, none])?;
        self.note_failure(failure)
    }

    /// Takes `failure` as the current block's, unless an earlier check has failed.
    pub(super) fn note_failure(&mut self, mut failure: Value) -> Result<(), Problem> {
        if let Some(earlier) = self.open.last().and_then(|scope| scope.failure) {
            let has_failed = self.cast(earlier, Kind::Bool);
            failure = self.map(Function::Select, Kind::I64, &[has_failed, earlier, failure])?;
        }
        if let Some(scope) = self.open.last_mut() {
            scope.failure = Some(failure);
        }
        Ok(())
    }

    /// `condition`, but false once a check has failed in a block at `depth` or deeper.
    pub(super) fn unless_failed(&mut self, mut condition: Value, depth: usize) -> Built {
        let scopes = self.open.iter().skip(depth);
        for failure in Vec::from_iter(scopes.filter_map(|scope| scope.failure)) {
            let none = self.literal(Scalar::I64(0));
            let is_fine = self.compare(Compare::Eq, failure, none)?;
            condition = self.binary(Binary::Min, condition, is_fine)?;
        }
        Ok(condition)
    }
}
