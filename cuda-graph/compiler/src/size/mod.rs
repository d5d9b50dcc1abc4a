//! Sizes that may change from call to call, as polynomials in a few symbols.
//!
//! A plan is made for one set of values, but reasons about the polynomials. Whatever it takes from
//! the values goes through [`Assumptions`], and so can be checked for the next call.

mod fit;

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::fmt;
use std::iter::Product;
use std::ops::{Add, Mul, Sub};

pub use self::fit::Fit;

/// The symbols that are multiplied, in order.
type Monomial = Vec<usize>;

/// Equal polynomials are equal for all values. Unequal ones may still agree for some.
#[derive(Clone, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Size {
    constant: i64,
    /// By degree and then by symbols, with no coefficient of zero.
    terms: Vec<(Monomial, i64)>,
}

impl From<i64> for Size {
    fn from(constant: i64) -> Self {
        Self {
            constant,
            terms: Vec::new(),
        }
    }
}

impl PartialEq<i64> for Size {
    fn eq(&self, other: &i64) -> bool {
        self.known() == Some(*other)
    }
}

impl Size {
    pub fn symbol(number: usize) -> Self {
        Self::from_terms([(vec![number], 1)])
    }

    fn from_terms(terms: impl IntoIterator<Item = (Monomial, i64)>) -> Self {
        let mut size = Self::default();
        for (monomial, coefficient) in terms {
            let place = (size.terms).binary_search_by(|(other, _)| {
                (other.len(), other).cmp(&(monomial.len(), &monomial))
            });
            match place {
                _ if monomial.is_empty() => {
                    size.constant = size.constant.saturating_add(coefficient)
                }
                Ok(at) => size.terms[at].1 = size.terms[at].1.saturating_add(coefficient),
                Err(at) => size.terms.insert(at, (monomial, coefficient)),
            }
        }
        size.terms.retain(|&(_, coefficient)| coefficient != 0);
        size
    }

    /// The constant comes first, even if it is zero.
    fn all_terms(&self) -> impl DoubleEndedIterator<Item = (Monomial, i64)> {
        std::iter::once((Vec::new(), self.constant)).chain(self.terms.iter().cloned())
    }

    /// Its value, if that never changes.
    pub fn known(&self) -> Option<i64> {
        self.terms.is_empty().then_some(self.constant)
    }

    pub fn at(&self, symbols: &[i64]) -> i64 {
        self.terms
            .iter()
            .fold(self.constant, |sum, (monomial, coefficient)| {
                let factors = monomial.iter().map(|&symbol| symbols[symbol]);
                sum.saturating_add(factors.fold(*coefficient, i64::saturating_mul))
            })
    }

    /// The quotient, if there is never a remainder.
    pub fn exact_div(&self, divisor: impl Into<Self>) -> Option<Self> {
        let divisor = divisor.into();
        if let (Some(number), Some(divisor)) = (self.known(), divisor.known()) {
            return (number.checked_rem(divisor)? == 0).then(|| (number / divisor).into());
        }
        let (symbols, factor) = divisor.all_terms().next_back()?;
        let (mut rest, mut quotient) = (self.clone(), Self::default());
        while rest != 0 {
            let (mut monomial, coefficient) = rest.all_terms().next_back()?;
            for symbol in &symbols {
                monomial.remove(monomial.binary_search(symbol).ok()?);
            }
            if coefficient.checked_rem(factor)? != 0 {
                return None;
            }
            let term = Self::from_terms([(monomial, coefficient / factor)]);
            rest = rest - &term * &divisor;
            quotient = quotient + term;
        }
        Some(quotient)
    }

    /// The largest number that always divides it. That of zero is zero.
    pub fn factor(&self) -> i64 {
        gcd(self.constant_and_factor().1, self.constant)
    }

    /// Its constant, and the largest number that always divides the rest.
    pub(crate) fn constant_and_factor(&self) -> (i64, i64) {
        let coefficients = self.terms.iter().map(|&(_, coefficient)| coefficient);
        (self.constant, coefficients.fold(0, gcd))
    }
}

pub(crate) fn gcd(a: i64, b: i64) -> i64 {
    match b {
        0 => a.saturating_abs(),
        _ => gcd(b, a.wrapping_rem(b)),
    }
}

impl From<&Self> for Size {
    fn from(size: &Self) -> Self {
        size.clone()
    }
}

fn add(a: &Size, b: &Size) -> Size {
    Size::from_terms(a.all_terms().chain(b.all_terms()))
}

fn sub(a: &Size, b: &Size) -> Size {
    add(a, &mul(b, &Size::from(-1)))
}

fn mul(a: &Size, b: &Size) -> Size {
    Size::from_terms(a.all_terms().flat_map(|(left, x)| {
        b.all_terms().map(move |(mut monomial, y)| {
            monomial.extend(&left);
            monomial.sort_unstable();
            (monomial, x.saturating_mul(y))
        })
    }))
}

macro_rules! operator {
    ($($trait:ident $method:ident),*) => {$(
        impl<T: Into<Size>> $trait<T> for &Size {
            type Output = Size;

            fn $method(self, other: T) -> Size {
                $method(self, &other.into())
            }
        }

        impl<T: Into<Size>> $trait<T> for Size {
            type Output = Size;

            fn $method(self, other: T) -> Size {
                $method(&self, &other.into())
            }
        }
    )*};
}

operator!(Add add, Sub sub, Mul mul);

impl<'a> Product<&'a Self> for Size {
    fn product<I: Iterator<Item = &'a Self>>(sizes: I) -> Self {
        sizes.fold(1.into(), Self::mul)
    }
}

impl fmt::Debug for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (monomial, coefficient) in self.terms.iter().rev() {
            write!(f, "{coefficient}")?;
            monomial
                .iter()
                .try_for_each(|symbol| write!(f, "*s{symbol}"))?;
            f.write_str("+")?;
        }
        write!(f, "{}", self.constant)
    }
}

/// The values of the symbols in the call that is being planned, and what has been taken from them.
#[derive(Debug, Default)]
pub struct Assumptions {
    symbols: Vec<i64>,
    /// The symbols of other calls, for which every assumption has to hold too.
    others: Vec<Vec<i64>>,
    never_negative: RefCell<BTreeSet<Size>>,
}

impl Assumptions {
    pub fn new(symbols: Vec<i64>) -> Self {
        Self {
            symbols,
            ..Self::default()
        }
    }

    /// From now on it assumes nothing that would rule out these calls.
    pub fn also_serve(&mut self, others: &[Vec<i64>]) {
        self.others = others.into();
    }

    fn values<'a>(&'a self, size: &'a Size) -> impl Iterator<Item = i64> {
        self.others
            .iter()
            .chain([&self.symbols])
            .map(|symbols| size.at(symbols))
    }

    /// The value in this call. It assumes nothing, so only speed may depend on it.
    pub fn estimate(&self, size: &Size) -> i64 {
        size.at(&self.symbols)
    }

    /// Whether `low <= high`. If it returns true, that becomes a condition for later calls. False
    /// does not imply `low > high`.
    pub fn at_most(&self, low: impl Into<Size>, high: impl Into<Size>) -> bool {
        let room = high.into() - low;
        let holds = self.values(&room).all(|room| room >= 0);
        if holds && room.known().is_none() {
            self.never_negative.borrow_mut().insert(room);
        }
        holds
    }

    /// An upper bound: the size itself if it is known, or else a power of two that is at least `least`.
    pub fn bound(&self, size: &Size, least: i64) -> i64 {
        size.known().unwrap_or_else(|| {
            let bound = self
                .values(size)
                .fold(least, i64::max)
                .cast_unsigned()
                .next_power_of_two();
            let bound = bound.cast_signed();
            self.at_most(size, bound);
            // A plan for much larger sizes would be right, but slow.
            if bound > least && self.others.is_empty() {
                self.at_most(bound / 2 + 1, size);
            }
            bound
        })
    }

    pub fn into_conditions(self) -> Conditions {
        Conditions(self.never_negative.into_inner().into_iter().collect())
    }
}

/// All that a plan has assumed.
#[derive(Debug)]
pub struct Conditions(Vec<Size>);

impl Conditions {
    pub fn hold_at(&self, symbols: &[i64]) -> bool {
        self.0.iter().all(|room| room.at(symbols) >= 0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn polynomials_divide_only_without_a_remainder() {
        let (s, t) = (Size::symbol(0), Size::symbol(1));
        let (length, width) = (&s + 1, &t * 64);
        assert_eq!((&length * &width * 3).exact_div(&length), Some(&t * 192));
        assert_eq!((&length * &length).exact_div(&length), Some(length.clone()));
        assert_eq!(width.exact_div(16), Some(&t * 4));
        assert_eq!(length.exact_div(&s), None);
        assert_eq!(length.exact_div(2), None);
        assert_eq!(Size::from(6).exact_div(&s), None);
        assert_eq!(Size::from(0).exact_div(&s), Some(0.into()));
        assert_eq!(s.exact_div(0), None);
        assert_eq!((&length * &width - 5).at(&[2, 3]), 571);
    }

    #[test]
    fn what_was_assumed_is_checked_later() {
        let (s, assumptions) = (Size::symbol(0), Assumptions::new(vec![100]));
        assert_eq!(assumptions.bound(&s, 16), 128);
        assert!(!assumptions.at_most(&s, 90));
        assert!(assumptions.at_most(80, &s));
        let conditions = assumptions.into_conditions();
        let held = [79, 80, 90, 128, 129].map(|value| conditions.hold_at(&[value]));
        assert_eq!(held, [false, true, true, true, false]);
    }
}
