//! Renders results as Markdown.

use super::results::{Case, Machine, Results};
use super::targets::{self, REPLAY, Target};

pub fn render(results: &Results) -> String {
    let Machine {
        commit,
        gpu,
        driver,
    } = &results.machine;
    let mut lines = vec![
        format!(
            "Measured by `cargo xtask bench` at commit `{commit}`, on {gpu} with driver {driver}."
        ),
        "\n| case | variant | median, µs | time over `replay`'s |\n|---|---|--:|--:|".into(),
    ];
    lines.extend(results.cases.iter().flat_map(timing_rows));
    lines.push("\n| case | variant | target | measured | met |\n|---|---|---|--:|---|".into());
    for case in &results.cases {
        let targets = targets::of(&case.name);
        lines.extend(targets.map(|(variant, target)| target_row(case, variant, target)));
    }
    if !results.gaps.is_empty() {
        lines.push("\nNot measured:\n".into());
        lines.extend(
            results
                .gaps
                .iter()
                .map(|gap| format!("- {}", gap.replace('\n', " "))),
        );
    }
    lines.join("\n") + "\n"
}

fn timing_rows(case: &Case) -> impl Iterator<Item = String> {
    case.medians
        .iter()
        .enumerate()
        .map(|(i, (variant, median))| {
            let name = if i == 0 {
                format!("`{}`", case.name)
            } else {
                String::new()
            };
            let decimals = if *median < 100.0 { 2 } else { 0 };
            let ratio = case
                .median(REPLAY)
                .map(|replay| format!("{:.2}", median / replay));
            format!(
                "| {name} | `{variant}` | {median:.decimals$} | {} |",
                ratio.unwrap_or_default()
            )
        })
}

fn target_row(case: &Case, variant: &str, target: Target) -> String {
    let verdict = match case.median(variant).map(|time| target.judge(time, case)) {
        Some(Ok((figure, met))) => format!("{figure} | {}", if met { "yes" } else { "**no**" }),
        Some(Err(rival)) => format!("| unknown: `{rival}` is missing"),
        None => format!("| **no**: `{variant}` is missing"),
    };
    format!("| `{}` | `{variant}` | {target} | {verdict} |", case.name)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn wins_losses_and_gaps_are_all_published() {
        let results = Results::parse(
            r#"{"commit": "abc", "gpu": "H100", "driver": "580"}
            {"case": "chain-1", "variant": "replay", "median_us": 8.4, "samples": 9}
            {"case": "chain-1", "variant": "driver", "median_us": 8}
            {"case": "chain-1000", "error": "exit status 1"}
            {"case": "minilm-1x32", "variant": "eager", "median_us": 2000}
            {"case": "minilm-1x32", "variant": "replay", "median_us": 800}
            {"case": "minilm-1x32", "variant": "driver", "median_us": 640}
            {"case": "minilm-1x32", "variant": "stepper", "median_us": 1000}
            {"case": "minilm-cold", "variant": "optimized", "median_us": 2500000}
            {"case": "chain-1", "variant": "cuda-core", "missing": "cuda.core"}
            {"peer": "torch_peer.py", "error": "no result within 300 s"}"#,
        );
        insta::assert_snapshot!(render(&results.unwrap()), @r"
        Measured by `cargo xtask bench` at commit `abc`, on H100 with driver 580.

        | case | variant | median, µs | time over `replay`'s |
        |---|---|--:|--:|
        | `chain-1` | `replay` | 8.40 | 1.00 |
        |  | `driver` | 8.00 | 0.95 |
        | `minilm-1x32` | `eager` | 2000 | 2.50 |
        |  | `replay` | 800 | 1.00 |
        |  | `driver` | 640 | 0.80 |
        |  | `stepper` | 1000 | 1.25 |
        | `minilm-cold` | `optimized` | 2500000 |  |

        | case | variant | target | measured | met |
        |---|---|---|--:|---|
        | `chain-1` | `replay` | at most 1.10 × the time of `driver` | 1.050 × | yes |
        | `chain-1` | `replay` | faster than `cuda-core` | | unknown: `cuda-core` is missing |
        | `chain-1000` | `replay` | at most 1.01 × the time of `driver` | | **no**: `replay` is missing |
        | `minilm-1x32` | `replay` | at least 2.40 × as fast as `eager` | 2.500 × | yes |
        | `minilm-1x32` | `replay` | at most 1.05 × the time of `driver` | 1.250 × | **no** |
        | `minilm-1x32` | `stepper` | at most 1.30 × the time of `replay` | 1.250 × | yes |
        | `minilm-1x32` | `optimized` | at least 1.70 × as fast as `torch-compile-graph` | | **no**: `optimized` is missing |
        | `minilm-cold` | `optimized` | under 5 s | 2.50 s | yes |

        Not measured:

        - `chain-1000` failed: exit status 1
        - `cuda-core` of `chain-1` is missing: it needs cuda.core
        - `torch_peer.py` failed: no result within 300 s
        ");
    }
}
