//! The guide to pipelines, which starts from a whole program.
//!
//! # Other pages
//!
//! A link that leads here is to a file that is not part of this reference. The package and the
//! repository have the `README.md`, the examples and the `docs` folder, with the other crates' guides,
//! `optimizer.md`, `benchmarks.md`, `troubleshooting.md` and `development.md`.

// A page defines its links as files. The definitions here come first, and so win.

/// [README#depending-on-it]: crate::guide#other-pages
/// [benchmarks]: crate::guide#other-pages
/// [profiling]: crate::guide#other-pages
#[doc = include_str!("../docs/ndarray.md")]
pub mod ndarray {}
