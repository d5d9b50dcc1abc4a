//! The settings of a [`Graphed`](crate::Graphed), as its runner needs them.

use std::num::NonZeroU64;

use candle_core::Tensor;

use crate::{Error, Result};

/// The user's key, and what the step can tell about its inputs.
pub(crate) type Key<K> = (K, Vec<usize>);

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Options {
    pub(crate) check_every: Option<NonZeroU64>,
    pub(crate) skips_copies: bool,
    /// This call may show the step copies of its inputs.
    #[cfg_attr(not(feature = "cuda"), expect(dead_code))]
    pub(crate) may_probe: bool,
}

impl Options {
    /// Copies a call's outputs, which may be views of state that later calls change. If there is no
    /// room for a copy, that output is returned uncopied.
    pub(crate) fn own(&self, outputs: Vec<Tensor>) -> Result<Vec<Tensor>> {
        if self.skips_copies {
            return Ok(outputs);
        }
        let own = |output: Tensor| match output.detach().force_contiguous().map_err(Error::from) {
            Err(error) if error.is_out_of_memory() => {
                tracing::warn!(%error, "an output is returned without its copy");
                Ok(output.detach())
            }
            copy => copy,
        };
        outputs.into_iter().map(own).collect()
    }
}
