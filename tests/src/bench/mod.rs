//! The benchmark cases and their harness. `docs/benchmarks.md` gives the method.
//!
//! Each area is a module with a `CASES` list. A case sets its work up and hands its variants to a
//! [`Plan`]:
//!
//! ```
//! use cuda_graph_tests::bench::{Case, Plan, Variant};
//!
//! const CASES: &[Case] = &[Case::new("sum-100", || {
//!     let n = 100_u32;
//!     let plan = Plan { samples: 20, ..Plan::default() };
//!     plan.measure([
//!         Variant::new("eager", || Ok((1..=n).sum::<u32>()), |sum| Ok(vec![sum])),
//!         Variant::new("formula", || Ok(n * (n + 1) / 2), |sum| Ok(vec![sum])),
//!     ])
//! })];
//! assert_eq!((CASES[0].run)()?.len(), 2);
//! # anyhow::Ok(())
//! ```

pub mod arrays;
#[cfg(feature = "cuda")]
mod candle;
mod core;
mod harness;
mod numerics;

#[cfg(feature = "cuda")]
pub use candle::serve;
pub use harness::{Measurement, Plan, Variant};

/// The `CASES` of every area.
const AREAS: &[&[Case]] = &[
    core::CASES,
    #[cfg(feature = "cuda")]
    candle::CASES,
    arrays::CASES,
    numerics::CASES,
];

/// A named piece of work, set up only if it is selected.
#[derive(Clone, Copy, Debug)]
pub struct Case {
    /// The name in `bench.jsonl`.
    pub name: &'static str,
    /// Sets the work up and measures it.
    pub run: fn() -> anyhow::Result<Vec<Measurement>>,
    /// Whether it has the variant `optimized`.
    pub is_optimized: bool,
}

impl Case {
    /// A case for an area's `CASES`.
    pub const fn new(name: &'static str, run: fn() -> anyhow::Result<Vec<Measurement>>) -> Self {
        Self {
            name,
            run,
            is_optimized: false,
        }
    }

    /// A case that `run.sh bench --optimized` selects.
    pub const fn optimized(
        name: &'static str,
        run: fn() -> anyhow::Result<Vec<Measurement>>,
    ) -> Self {
        Self {
            name,
            run,
            is_optimized: true,
        }
    }
}

/// Every case in this build.
pub fn cases() -> impl Iterator<Item = &'static Case> {
    AREAS.iter().copied().flatten()
}
