//! Times the variants of one case against each other.

use std::fmt;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

/// Variants take turns so that drift in clocks or load hits them alike. A turn holds several
/// samples, so that the one which pays for the previous variant's cache traffic is not the median.
const TURNS: usize = 10;

/// Runs once; reads the result back too if asked to.
type Sampler<'a> = Box<dyn FnMut(bool) -> Result<(Duration, Option<Vec<f64>>)> + 'a>;

/// One way to do a case's work.
pub struct Variant<'a> {
    name: &'static str,
    before: Box<dyn FnMut() -> Result<()> + 'a>,
    sampler: Sampler<'a>,
    tolerance: Option<f64>,
}

impl<'a> Variant<'a> {
    /// `run` is the timed part, and must end with a stream synchronisation. `read` turns what it
    /// returned into the numbers to check. Neither `read` nor dropping that value is timed.
    pub fn new<T, N: Into<f64>>(
        name: &'static str,
        run: impl FnMut() -> Result<T> + 'a,
        mut read: impl FnMut(T) -> Result<Vec<N>> + 'a,
    ) -> Self {
        Self::build(name, run, move |output| {
            Ok(Some(read(output)?.into_iter().map(Into::into).collect()))
        })
    }

    /// A variant that does other work, such as a plain copy, and so has no result to check.
    pub fn yardstick<T>(name: &'static str, run: impl FnMut() -> Result<T> + 'a) -> Self {
        Self::build(name, run, |_| Ok(None))
    }

    /// Runs `before`, untimed, ahead of every sample. Variants that share an output buffer must
    /// reset it here, or one that did nothing would pass on another's result.
    #[must_use]
    pub fn before(mut self, before: impl FnMut() -> Result<()> + 'a) -> Self {
        self.before = Box::new(before);
        self
    }

    /// Replaces [`Plan::tolerance`] for this variant alone.
    #[must_use]
    pub fn tolerance(mut self, tolerance: f64) -> Self {
        self.tolerance = Some(tolerance);
        self
    }

    fn build<T>(
        name: &'static str,
        mut run: impl FnMut() -> Result<T> + 'a,
        mut read: impl FnMut(T) -> Result<Option<Vec<f64>>> + 'a,
    ) -> Self {
        let sampler = move |wants_result| {
            let start = Instant::now();
            let output = run()?;
            let elapsed = start.elapsed();
            Ok((elapsed, if wants_result { read(output)? } else { None }))
        };
        Self {
            name,
            before: Box::new(|| Ok(())),
            sampler: Box::new(sampler),
            tolerance: None,
        }
    }

    fn sample(&mut self, wants_result: bool) -> Result<(Duration, Option<Vec<f64>>)> {
        (self.before)()
            .and_then(|()| (self.sampler)(wants_result))
            .with_context(|| format!("variant `{}` failed", self.name))
    }
}

impl fmt::Debug for Variant<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Variant").field(&self.name).finish()
    }
}

/// The timing of one variant, in microseconds.
#[derive(Clone, Debug, PartialEq)]
pub struct Measurement {
    /// The variant's name.
    pub variant: &'static str,
    /// The median sample.
    pub median_us: f64,
    /// The tenth percentile.
    pub p10_us: f64,
    /// The ninetieth percentile.
    pub p90_us: f64,
    /// How many samples were timed.
    pub samples: usize,
}

impl Measurement {
    pub(super) fn of(variant: &'static str, mut micros: Vec<f64>) -> Self {
        micros.sort_by(f64::total_cmp);
        let n = micros.len();
        Self {
            variant,
            median_us: f64::midpoint(micros[(n - 1) / 2], micros[n / 2]),
            p10_us: micros[n / 10],
            p90_us: micros[n - 1 - n / 10],
            samples: n,
        }
    }

    /// This measurement as a line of `bench.jsonl`.
    pub fn to_json(&self, case: &str) -> String {
        let to_nanosecond = |us: f64| (us * 1e3).round() / 1e3;
        serde_json::json!({
            "case": case,
            "variant": self.variant,
            "median_us": to_nanosecond(self.median_us),
            "p10_us": to_nanosecond(self.p10_us),
            "p90_us": to_nanosecond(self.p90_us),
            "samples": self.samples,
        })
        .to_string()
    }
}

/// How to sample a case.
#[derive(Clone, Copy, Debug)]
pub struct Plan {
    /// Untimed runs of each variant, before its first check.
    pub warm_up: usize,
    /// Timed runs of each variant.
    pub samples: usize,
    /// Divides each sample, for cases that report the time of one pass or token.
    pub divisor: u32,
    /// The largest difference from the reference, as a share of the reference's largest magnitude.
    pub tolerance: f64,
}

impl Default for Plan {
    fn default() -> Self {
        Self {
            warm_up: 5,
            samples: 100,
            divisor: 1,
            tolerance: 0.0,
        }
    }
}

impl Plan {
    /// Times `variants`, of which the first (`eager`, where there is one) is the reference.
    ///
    /// The others must match its result both after the warm-up and after the last sample. At either
    /// check all have run equally often, so each may accumulate into a buffer of its own.
    pub fn measure<'a>(
        &self,
        variants: impl IntoIterator<Item = Variant<'a>>,
    ) -> Result<Vec<Measurement>> {
        let mut variants: Vec<_> = variants.into_iter().collect();
        self.warm(&mut variants)?;
        self.check(&mut variants).context("after the warm-up")?;
        let measured = self.time(&mut variants)?;
        self.check(&mut variants).context("after the last sample")?;
        Ok(measured)
    }

    /// Times only the variant called `name`. The caller has to check its result.
    pub fn measure_alone(
        &self,
        name: &str,
        mut variants: Vec<Variant<'_>>,
    ) -> Result<Vec<Measurement>> {
        variants.retain(|variant| variant.name == name);
        ensure!(!variants.is_empty(), "there is no variant `{name}`");
        self.warm(&mut variants)?;
        self.time(&mut variants)
    }

    fn warm(&self, variants: &mut [Variant<'_>]) -> Result<()> {
        for variant in variants {
            for _ in 0..self.warm_up {
                variant.sample(false)?;
            }
        }
        Ok(())
    }

    fn time(&self, variants: &mut [Variant<'_>]) -> Result<Vec<Measurement>> {
        ensure!(self.samples > 0, "a plan needs at least one sample");
        ensure!(self.divisor > 0, "a plan's divisor cannot be zero");
        let mut micros = vec![Vec::with_capacity(self.samples); variants.len()];
        for turn in 1..=TURNS {
            for (variant, micros) in variants.iter_mut().zip(&mut micros) {
                while micros.len() < self.samples * turn / TURNS {
                    let (elapsed, _) = variant.sample(false)?;
                    micros.push(elapsed.as_secs_f64() * 1e6 / f64::from(self.divisor));
                }
            }
        }
        let timings = variants.iter().zip(micros);
        Ok(timings.map(|(v, us)| Measurement::of(v.name, us)).collect())
    }

    fn check(&self, variants: &mut [Variant<'_>]) -> Result<()> {
        let mut results = Vec::new();
        for variant in variants {
            if let (_, Some(result)) = variant.sample(true)? {
                let tolerance = variant.tolerance.unwrap_or(self.tolerance);
                results.push((variant.name, result, tolerance));
            }
        }
        ensure!(
            results.len() >= 2,
            "a case needs a reference and a variant to check against it"
        );
        let (reference, expected, _) = &results[0];
        for (name, actual, tolerance) in &results[1..] {
            compare((name, actual), (reference, expected), *tolerance)?;
        }
        Ok(())
    }
}

/// Checks one variant's result against the reference's, as [`Plan::tolerance`] describes.
pub(super) fn compare(
    (name, actual): (&str, &[f64]),
    (reference, expected): (&str, &[f64]),
    tolerance: f64,
) -> Result<()> {
    let scale = expected.iter().fold(0.0, |max, x| x.abs().max(max));
    ensure!(
        scale > 0.0 && expected.iter().all(|x| x.is_finite()),
        "the result of `{reference}` is empty, all zero or not finite, so it proves nothing"
    );
    ensure!(
        actual.len() == expected.len(),
        "`{name}` gave {} values, `{reference}` {}",
        actual.len(),
        expected.len()
    );
    for (i, (a, e)) in actual.iter().zip(expected).enumerate() {
        ensure!(
            (a - e).abs() <= tolerance * scale,
            "`{name}` gave {a} at index {i}, `{reference}` {e}"
        );
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::cell::RefCell;

    use super::*;

    fn constant(name: &'static str, values: &[f64]) -> Variant<'static> {
        let values = values.to_vec();
        Variant::new(name, || Ok(()), move |()| Ok(values.clone()))
    }

    fn refusal(plan: Plan, eager: &[f64], replay: &[f64]) -> String {
        let result = plan.measure([constant("eager", eager), constant("replay", replay)]);
        format!("{:#}", result.unwrap_err())
    }

    #[test]
    fn variants_take_turns_between_two_checks() {
        let log = &RefCell::new(String::new());
        let logged = |name: &'static str| {
            constant(name, &[1.0]).before(move || {
                log.borrow_mut().push_str(name);
                Ok(())
            })
        };
        let plan = Plan {
            warm_up: 3,
            samples: 20,
            ..Plan::default()
        };
        let measured = plan.measure([logged("a"), logged("b")]).unwrap();
        assert_eq!(*log.borrow(), format!("aaabbbab{}ab", "aabb".repeat(10)));
        assert_eq!((measured[1].variant, measured[1].samples), ("b", 20));
    }

    #[test]
    fn a_wrong_result_is_refused() {
        let exact = Plan::default();
        assert!(refusal(exact, &[1.0, 2.0], &[1.0, 2.5]).contains("`replay` gave 2.5 at index 1"));
        assert!(refusal(exact, &[1.0], &[f64::NAN]).contains("gave NaN"));
        assert!(refusal(exact, &[1.0], &[1.0, 1.0]).contains("gave 2 values"));
        assert!(refusal(exact, &[0.0], &[0.0]).contains("proves nothing"));
        assert!(exact.measure([constant("eager", &[1.0])]).is_err());
    }

    #[test]
    fn tolerance_is_relative_to_the_largest_value() {
        let plan = Plan {
            tolerance: 0.01,
            ..Plan::default()
        };
        let copy = Variant::yardstick("copy", || Ok(()));
        let close = [constant("a", &[100.0, 0.0]), constant("b", &[100.0, 0.9])];
        assert_eq!(
            plan.measure(close.into_iter().chain([copy])).unwrap().len(),
            3
        );
        assert!(refusal(plan, &[100.0, 0.0], &[100.0, 1.1]).contains("index 1"));
    }

    #[test]
    fn one_variant_s_tolerance_leaves_the_others_exact() {
        let measure = |replay| {
            let optimized = constant("optimized", &[1.05]).tolerance(0.1);
            Plan::default().measure([
                constant("eager", &[1.0]),
                optimized,
                constant("replay", &[replay]),
            ])
        };
        assert!(measure(1.0).is_ok() && measure(1.05).is_err());
    }

    #[test]
    fn a_variant_can_be_timed_without_the_others() {
        let variants = || {
            let broken = Variant::yardstick("eager", || None::<()>.context("it ran"));
            vec![broken, constant("optimized", &[1.0])]
        };
        let measured = Plan::default().measure_alone("optimized", variants());
        assert_eq!(measured.unwrap().len(), 1);
        assert!(Plan::default().measure_alone("other", variants()).is_err());
    }

    #[test]
    fn a_result_that_goes_wrong_later_is_refused() {
        let mut runs = 0;
        let count = move || {
            runs += 1;
            Ok(runs)
        };
        let decays = Variant::new("replay", count, |runs| Ok(vec![u8::from(runs < 50)]));
        let result = Plan::default().measure([constant("eager", &[1.0]), decays]);
        assert!(result.unwrap_err().to_string().contains("last sample"));
    }

    #[test]
    fn the_median_ignores_outliers() {
        let measured = Measurement::of("replay", vec![900.0, 2.0, 1.0, 3.0]);
        let line: serde_json::Value = measured.to_json("chain-1").parse().unwrap();
        assert_eq!(line["median_us"], 2.5);
        assert_eq!(line["case"], "chain-1");
    }
}
