//! Guides to building and profiling graphs, and the rules that keep them safe.
//!
//! # Other pages
//!
//! A link that leads here is to a file that is not part of this reference. The package and the
//! repository have the `README.md`, the examples and the `docs` folder, with the other crates' guides,
//! `optimizer.md`, `benchmarks.md`, `troubleshooting.md` and `development.md`.

// A page defines its links as files. The definitions here come first, and so win.

/// [README#depending-on-it]: crate::guide#other-pages
/// [benchmarks#cases]: crate::guide#other-pages
/// [examples/capture]: crate::guide#other-pages
/// [examples/operator]: crate::guide#other-pages
/// [examples/solver]: crate::guide#other-pages
/// [multi-gpu]: crate::guide::multi_gpu
/// [profiling]: crate::guide::profiling
/// [profiling#ncu-cuda-gdb-and-the-sanitizer]: crate::guide::profiling#ncu-cuda-gdb-and-the-sanitizer
/// [safety]: crate::guide::safety
#[doc = include_str!("../docs/core.md")]
pub mod core {}

/// [benchmarks]: crate::guide#other-pages
/// [examples/solver]: crate::guide#other-pages
#[doc = include_str!("../docs/profiling.md")]
pub mod profiling {}

/// [candle#limits]: crate::guide#other-pages
/// [candle#the-hooks]: crate::guide#other-pages
/// [core#updates]: crate::guide::core#updates
/// [optimizer]: crate::guide#other-pages
#[doc = include_str!("../docs/safety.md")]
pub mod safety {}

/// [examples/all_reduce.rs]: crate::guide#other-pages
/// [examples/common/ranks.rs]: crate::guide#other-pages
/// [examples/split_domain]: crate::guide#other-pages
/// [examples/tensor_parallel]: crate::guide#other-pages
#[cfg_attr(feature = "nccl", doc = include_str!("../docs/multi-gpu.md"))]
#[cfg_attr(
    not(feature = "nccl"),
    doc = "\nSeveral GPUs. This page needs the `nccl` feature."
)]
pub mod multi_gpu {}
