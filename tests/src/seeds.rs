//! Lets a random test play other seeds than its own.

use std::ops::Range;

use anyhow::{Context, Result};

/// Those of `RANDOM_SEEDS=FIRST..END`, if that is set.
pub fn chosen_seeds() -> Result<Option<Range<u64>>> {
    let Ok(seeds) = std::env::var("RANDOM_SEEDS") else {
        return Ok(None);
    };
    let (first, end) = (seeds.split_once("..")).context("RANDOM_SEEDS must be FIRST..END")?;
    Ok(Some(first.parse()?..end.parse()?))
}
