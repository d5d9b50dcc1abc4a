//! Guides, each of which starts from a task and a whole program.
//!
//! # Other pages
//!
//! A link that leads here is to a file that is not part of this reference. The package and the
//! repository have the `README.md`, the examples and the `docs` folder, with the other crates' guides,
//! `multi-gpu.md`, `benchmarks.md`, `troubleshooting.md` and `development.md`.

// A page defines its links as files. The definitions here come first, and so win.

/// [README#depending-on-it]: crate::guide#other-pages
/// [benchmarks#results]: crate::guide#other-pages
/// [core]: crate::guide#other-pages
/// [examples/stepper.rs]: crate::guide#other-pages
/// [intercept/exports.rs]: crate::guide#other-pages
/// [multi-gpu]: crate::guide#other-pages
/// [optimizer]: crate::guide::optimizer
/// [profiling]: crate::guide#other-pages
/// [serving]: crate::guide::serving
/// [serving#buckets]: crate::guide::serving#buckets
/// [serving#threads]: crate::guide::serving#threads
/// [training]: crate::guide::training
/// [xtask/imports.txt]: crate::guide#other-pages
#[doc = include_str!("../docs/candle.md")]
pub mod candle {}

/// [benchmarks]: crate::guide#other-pages
/// [candle#memory]: crate::guide::candle#memory
#[doc = include_str!("../docs/optimizer.md")]
pub mod optimizer {}

/// [candle#graphed]: crate::guide::candle#graphed
/// [candle#limits]: crate::guide::candle#limits
/// [candle#stepper]: crate::guide::candle#stepper
/// [optimizer]: crate::guide::optimizer
#[doc = include_str!("../docs/serving.md")]
pub mod serving {}

/// [candle#choosing-a-runner]: crate::guide::candle#choosing-a-runner
#[doc = include_str!("../docs/training.md")]
pub mod training {}

/// [candle#the-hooks]: crate::guide::candle#the-hooks
/// [optimizer]: crate::guide::optimizer
/// [tests/candle/flash.rs]: crate::guide#other-pages
/// [tests/cudnn]: crate::guide#other-pages
/// [tests/python_host]: crate::guide#other-pages
#[doc = include_str!("../docs/hosts.md")]
pub mod hosts {}

/// [benchmarks]: crate::guide#other-pages
/// [candle]: crate::guide::candle
/// [candle#stepper]: crate::guide::candle#stepper
/// [candle#the-hooks]: crate::guide::candle#the-hooks
/// [decode/llama.rs]: crate::guide#other-pages
/// [development#downloads]: crate::guide#other-pages
/// [development#the-sanitizer]: crate::guide#other-pages
/// [examples/generate]: crate::guide#other-pages
#[doc = include_str!("../docs/decode.md")]
pub mod decode {}
