//! candle steps with collectives in custom ops.

mod disagreement;
mod model;
mod ops;
mod runners;
