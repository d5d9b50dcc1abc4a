//! What each case has to reach.

use std::fmt;

use self::Target::{Ahead, Faster, Near, Under, Within};
use super::results::Case;

/// A demand on one variant, mostly against the named one.
#[derive(Clone, Copy, Debug)]
pub enum Target {
    /// Takes at most this multiple of its time.
    Within(f64, &'static str),
    /// Is at least this many times as fast.
    Faster(f64, &'static str),
    /// Takes less time.
    Ahead(&'static str),
    /// Differs from its time by at most this share, either way.
    Near(f64, &'static str),
    /// Takes less than this many seconds.
    Under(f64),
}

/// The variant that most targets are for.
pub const REPLAY: &str = "replay";
const TORCH: &str = "torch-compile-graph";

/// The targets of `case`, each with the variant that has to meet it.
pub fn of(case: &str) -> impl Iterator<Item = (&'static str, Target)> {
    let other = match case {
        "minilm-1x32" => Some(("stepper", Within(1.3, REPLAY))),
        "capture-broadcasts" => Some(("capture-20000", Within(15.0, "capture-2000"))),
        _ => None,
    };
    let replay = of_replay(case).iter().map(|&target| (REPLAY, target));
    let profiled =
        ["in-chain", "in-branch", "in-loop"].map(|variant| (variant, Near(0.1, "known")));
    let is_profile = case.starts_with("profile-");
    let scale = (of_scale(case).iter()).map(|&[usual, large]| (large, Within(15.0, usual)));
    let optimized = of_optimized(case).map(|target| ("optimized", target));
    (replay.chain(other).chain(optimized).chain(scale))
        .chain(profiled.into_iter().filter(move |_| is_profile))
}

/// The variants that do the same work at a usual size, and at ten times that.
fn of_scale(case: &str) -> &'static [[&'static str; 2]] {
    match case.strip_prefix("scale-") {
        None => &[],
        Some("gather") => &[["finish", "finish-10x"]],
        Some("cache") => &[
            ["known-keys", "known-keys-10x"],
            ["new-keys", "new-keys-10x"],
            ["evictions", "evictions-10x"],
        ],
        Some(_) => &[
            ["finish", "finish-10x"],
            ["instantiate", "instantiate-10x"],
            ["update", "update-10x"],
            ["set", "set-10x"],
            ["set-all", "set-all-10x"],
        ],
    }
}

fn of_optimized(case: &str) -> Option<Target> {
    Some(match case {
        "minilm-1x32" => Faster(1.7, TORCH),
        "minilm-32x128" | "vit-1" => Faster(1.0, TORCH),
        "minilm-cold" => Under(5.0),
        "modernbert-1x128" => Faster(1.1, TORCH),
        "resnet18-1" => Faster(1.8, TORCH),
        "llama1b-chat" => Faster(1.05, TORCH),
        // candle's own host code takes longer than the peer's whole token.
        "smollm-chat" => Faster(4.5, "eager"),
        _ => return None,
    })
}

fn of_replay(case: &str) -> &'static [Target] {
    match case {
        "chain-1" => &[Within(1.10, "driver"), Ahead("cuda-core")],
        "chain-1000" => &[Within(1.01, "driver")],
        "build-1000" | "build-10000" => &[Within(1.5, "driver")],
        "while-1000" => &[Faster(1.4, "host-loop")],
        "set-node" => &[Within(1.05, "driver")],
        "operator" | "modernbert-1x128" => &[Faster(2.5, "eager")],
        "minilm-1x32" => &[Faster(2.4, "eager"), Within(1.05, "driver")],
        "minilm-32x128" => &[Within(1.0, "eager")],
        "minilm-lengths" => &[Within(1.1, "eager")],
        "resnet18-1" => &[Faster(2.2, "eager")],
        "smollm-stock" | "smollm-chat" => &[Faster(2.6, "eager")],
        "llama1b-stock" | "llama1b-chat" => &[Faster(1.9, "eager")],
        "llama1b-q4-chat" => &[Faster(1.5, "eager")],
        "smollm-decode" => &[Faster(1.5, TORCH)],
        "llama1b-decode" => &[Faster(1.25, TORCH)],
        "softmax-4096" => &[Faster(1.5, "jax")],
        "nbody-16384" => &[Faster(2.0, "jax")],
        "cg-256" | "sparse-cg" => &[Faster(1.8, "jax")],
        "cg-1024" | "trajectory" | "batched-dot" => &[Faster(1.1, "jax")],
        "fused-map" => &[Within(1.15, "copy")],
        _ => &[],
    }
}

impl Target {
    /// The figure that the target is stated in, with its unit, and whether `time` meets the target.
    /// The error names a variant that `case` lacks.
    pub fn judge(self, time: f64, case: &Case) -> Result<(String, bool), &'static str> {
        let median = |rival| case.median(rival).ok_or(rival);
        let ratio = |ratio: f64, met: &dyn Fn(f64) -> bool| (format!("{ratio:.3} ×"), met(ratio));
        Ok(match self {
            Within(most, rival) => ratio(time / median(rival)?, &|ratio| ratio <= most),
            Faster(least, rival) => ratio(median(rival)? / time, &|ratio| ratio >= least),
            Ahead(rival) => ratio(median(rival)? / time, &|ratio| ratio > 1.0),
            Near(share, rival) => {
                ratio(time / median(rival)?, &|ratio| (ratio - 1.0).abs() <= share)
            }
            Under(seconds) => (format!("{:.2} s", time / 1e6), time / 1e6 < seconds),
        })
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Within(most, rival) => write!(f, "at most {most:.2} × the time of `{rival}`"),
            Faster(least, rival) => write!(f, "at least {least:.2} × as fast as `{rival}`"),
            Under(seconds) => write!(f, "under {seconds} s"),
            Ahead(rival) => write!(f, "faster than `{rival}`"),
            Near(share, rival) => write!(f, "within {:.0}% of `{rival}`", 100.0 * share),
        }
    }
}
