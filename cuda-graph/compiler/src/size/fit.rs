//! Guesses from a few calls how their numbers depend on each other.
//!
//! A wrong guess costs only another plan, since every number of every call is checked against it.

use std::collections::HashMap;

use super::{Size, gcd};

/// Relations are sought only among this many symbols, which keeps the search short.
const RELATED_SYMBOLS: usize = 6;

/// A polynomial for each of a call's numbers.
#[derive(Debug)]
pub struct Fit {
    pub sizes: Vec<Size>,
    /// For each symbol, the place of a number that is a multiple of it, and the factor.
    sources: Vec<(usize, i64)>,
}

impl Fit {
    /// `calls` have equally many numbers. A number for which `is_size` is false is the bits of a
    /// scalar, and no other number is derived from it.
    pub fn of(calls: &[&[i64]], is_size: impl Fn(usize) -> bool) -> Self {
        let count = calls.first().map_or(0, |call| call.len());
        let history = |place: usize| Vec::from_iter(calls.iter().map(|call| call[place]));
        let mut fit = Self {
            sizes: vec![Size::default(); count],
            sources: Vec::new(),
        };
        // Small numbers are the likeliest to be what the others are made of.
        let mut places = Vec::from_iter(0..count);
        places.sort_by_key(|&place| calls[0][place]);
        let (mut known, mut products) = (HashMap::new(), Vec::new());
        let mut related = 0;
        for place in places {
            let values = history(place);
            if values.iter().all(|&value| value == values[0]) {
                fit.sizes[place] = values[0].into();
                continue;
            }
            let is_size = is_size(place);
            let size = known.entry((is_size, values.clone())).or_insert_with(|| {
                if let Some(size) = is_size.then(|| explain(&values, &products)).flatten() {
                    return size;
                }
                let factor = match is_size {
                    true => values.iter().copied().fold(0, gcd),
                    false => 1,
                };
                let symbol = Size::symbol(fit.sources.len());
                fit.sources.push((place, factor));
                if is_size && related < RELATED_SYMBOLS {
                    related += 1;
                    let values = values.iter().map(|value| value / factor).collect();
                    extend(&mut products, (symbol.clone(), values));
                }
                symbol * factor
            });
            fit.sizes[place] = size.clone();
        }
        fit
    }

    /// What the symbols would be in a call with `numbers`.
    pub fn symbols(&self, numbers: &[i64]) -> Vec<i64> {
        Vec::from_iter(
            self.sources
                .iter()
                .map(|&(place, factor)| numbers[place] / factor),
        )
    }

    pub fn explains(&self, numbers: &[i64], symbols: &[i64]) -> bool {
        (self.sizes.iter().zip(numbers)).all(|(size, &number)| size.at(symbols) == number)
    }
}

/// A polynomial, and its value in each call.
type Known = (Size, Vec<i64>);

/// Adds a symbol, and its products with all that is there.
fn extend(products: &mut Vec<Known>, new: Known) {
    let times = |(size, values): &Known| {
        let values = values.iter().zip(&new.1).map(|(a, b)| a.saturating_mul(*b));
        (size * &new.0, values.collect())
    };
    let with_others = Vec::from_iter(products.iter().chain([&new]).map(times));
    products.push(new);
    products.extend(with_others);
}

/// A multiple of one of `products`, or else such a multiple and a constant.
fn explain(values: &[i64], products: &[Known]) -> Option<Size> {
    let line = |(size, of): &Known| {
        let other = of.iter().position(|&value| value != of[0])?;
        let slope = (values[other] - values[0]) / of[other].checked_sub(of[0])?;
        let start = values[0].checked_sub(slope.checked_mul(of[0])?)?;
        let lies_on_it = |(&value, &x): (&i64, &i64)| {
            slope
                .checked_mul(x)
                .and_then(|rise| rise.checked_add(start))
                == Some(value)
        };
        (values.iter().zip(of).all(lies_on_it)).then(|| (start != 0, size * slope + start))
    };
    let lines = products.iter().filter_map(line);
    lines
        .min_by_key(|&(has_start, _)| has_start)
        .map(|(_, size)| size)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn predicts(call: impl Fn(i64) -> Vec<i64>, seen: &[i64], next: i64) -> bool {
        let calls = Vec::from_iter(seen.iter().map(|&step| call(step)));
        let fit = Fit::of(&Vec::from_iter(calls.iter().map(Vec::as_slice)), |_| true);
        fit.explains(&call(next), &fit.symbols(&call(next)))
    }

    #[test]
    fn two_calls_show_how_a_cache_grows() {
        let call = |past: i64| vec![8, 64 * past, past + 1, 2048 * (past + 1), 64];
        assert!(predicts(call, &[168, 167], 900));
    }

    #[test]
    fn two_calls_show_a_square() {
        assert!(predicts(|n| vec![n, 384 * n, 12 * n * n], &[33, 20], 7));
    }

    #[test]
    fn a_number_that_breaks_the_guess_is_noticed() {
        let call = |n: i64| vec![n, n.min(10)];
        assert!(!predicts(call, &[8, 7], 11));
        assert!(predicts(call, &[11, 8, 7], 15));
    }
}
