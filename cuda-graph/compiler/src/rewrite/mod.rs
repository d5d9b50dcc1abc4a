//! Rewrites a program into one with the same results that fuses better, and finds what is
//! better recomputed than stored.

mod derived;
mod expansion;
mod layouts;
mod unroll;

pub(crate) use self::derived::cheaply_derived;
pub(crate) use self::expansion::Expansions;
pub use self::layouts::simplify_layouts;
pub use self::unroll::unroll_short_axes;
