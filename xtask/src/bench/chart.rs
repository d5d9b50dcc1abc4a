//! Draws the headline cases as bars, in SVG.

use super::results::{Case, Results};

/// Each case's title, and the variants to show with their labels.
type Panel = (
    &'static str,
    &'static str,
    &'static [(&'static str, &'static str)],
);

const OURS: (&str, &str) = ("replay", "cuda-graph");
const OPTIMIZED: (&str, &str) = ("optimized", "cuda-graph, optimised");
const TORCH: (&str, &str) = ("torch-compile-graph", "torch.compile + graph");
const PANELS: &[Panel] = &[
    (
        "chain-1000",
        "1,000 small kernels",
        &[("eager", "no graph"), ("driver", "bare driver"), OURS],
    ),
    (
        "minilm-1x32",
        "MiniLM, stock candle model, 32 tokens",
        &[("eager", "candle"), OURS, TORCH, OPTIMIZED],
    ),
    (
        "llama1b-chat",
        "Llama of 1B, stock candle model, a token",
        &[("eager", "candle"), OURS, TORCH, OPTIMIZED],
    ),
    (
        "smollm-decode",
        "SmolLM2-135M from the decode blocks, a token",
        &[TORCH, OURS],
    ),
    (
        "cg-256",
        "Conjugate gradient on 256², a pass",
        &[("jax", "JAX"), OURS],
    ),
];

const WIDTH: usize = 640;
const ROW: usize = 22;
const BAR_START: f64 = 185.0;
const LONGEST_BAR: f64 = 380.0;

/// Leaves out what was not measured. Each panel has a scale of its own.
pub fn render(results: &Results) -> String {
    let (mut shapes, mut y) = (String::new(), 0);
    for (name, title, variants) in PANELS {
        let Some(case) = results.cases.iter().find(|case| case.name == *name) else {
            continue;
        };
        y += ROW + 6;
        shapes += &format!("<text x='12' y='{y}' font-weight='bold'>{title}</text>\n");
        for bar in bars(case, variants) {
            y += ROW;
            shapes += &format!("<g transform='translate(0 {y})'>{bar}</g>\n");
        }
    }
    let (caption, height) = (y + ROW + 6, y + 2 * ROW);
    let gpu = results.machine.gpu.replace(['&', '<'], " ");
    format!(
        "<svg xmlns='http://www.w3.org/2000/svg' width='{WIDTH}' height='{height}' \
         font-family='sans-serif' font-size='13'>\n\
         <rect width='100%' height='100%' fill='white'/>\n{shapes}\
         <text x='12' y='{caption}' fill='#555'>Median time on {gpu}. Shorter is better.</text>\n\
         </svg>\n"
    )
}

fn bars(case: &Case, variants: &[(&str, &str)]) -> Vec<String> {
    let measured = variants
        .iter()
        .filter_map(|&(variant, label)| Some((label, case.median(variant)?)));
    let slowest = measured.clone().map(|(_, us)| us).fold(0.0, f64::max);
    let bar = |(label, us): (&str, f64)| {
        let length = LONGEST_BAR * us / slowest;
        let colour = if label.starts_with(OURS.1) {
            "#2b6cb0"
        } else {
            "#b0b7c0"
        };
        let decimals = usize::from(us < 100.0);
        format!(
            "<text x='24'>{label}</text>\
             <rect x='{BAR_START}' y='-13' width='{length:.0}' height='16' fill='{colour}'/>\
             <text x='{:.0}'>{us:.decimals$} µs</text>",
            BAR_START + length + 6.0
        )
    };
    measured.map(bar).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bars_are_in_proportion_and_gaps_are_left_out() {
        let results = Results::parse(
            r#"{"commit": "abc", "gpu": "H100", "driver": "580"}
            {"case": "chain-1000", "variant": "eager", "median_us": 4000}
            {"case": "chain-1000", "variant": "replay", "median_us": 1000}"#,
        );
        let svg = render(&results.unwrap());
        assert!(svg.contains("width='380'") && svg.contains("width='95'"));
        assert!(!svg.contains("bare driver") && !svg.contains("JAX"));
    }
}
