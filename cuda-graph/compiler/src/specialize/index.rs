//! The place of an element in row-major order, in terms of a kernel's variables.
//!
//! An index is a sum of digits, each `base / divisor % extent` times a coefficient. A chain of views
//! takes such a sum apart and puts it together again, and usually leaves one just as short. That
//! shows which reads are of the same element, and which are of neighbours.

use std::ops::{Add, Mul};
use std::rc::Rc;

use crate::size::{Assumptions, Size, gcd};

const MAX_DEPTH: usize = 6;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) enum Base {
    Variable(Rc<str>),
    /// A variable that holds an index which the kernel has read from an array.
    Gathered(Rc<str>),
    /// A sum that could not be taken apart.
    Sum(Rc<Index>),
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct Digit {
    pub(super) base: Base,
    /// The base is below this, which `divisor * extent` divides.
    pub(super) bound: Size,
    pub(super) divisor: Size,
    pub(super) extent: Size,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct Index {
    /// In order, each with its coefficient.
    pub(super) terms: Vec<(Digit, Size)>,
    pub(super) offset: Size,
}

/// When an index is within a range.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) enum Presence {
    Always,
    Never,
    /// If the index, taken as unsigned, is below the size.
    Below(Index, Size),
}

impl Digit {
    fn part(&self, divisor: Size, extent: Size) -> Self {
        Self {
            divisor,
            extent,
            ..self.clone()
        }
    }
}

impl Index {
    pub(super) fn of(base: Base, extent: &Size) -> Self {
        let digit = Digit {
            base,
            bound: extent.clone(),
            divisor: 1.into(),
            extent: extent.clone(),
        };
        Self::sum(vec![(digit, 1.into())], 0.into())
    }

    pub(super) fn variable(name: &str, extent: &Size) -> Self {
        Self::of(Base::Variable(name.into()), extent)
    }

    /// Joins equal digits and neighbouring ones, so that equal indices look alike.
    fn sum(mut terms: Vec<(Digit, Size)>, offset: Size) -> Self {
        terms.sort();
        terms.dedup_by(|next, kept| {
            let is_same = next.0 == kept.0;
            if is_same {
                kept.1 = &kept.1 + &next.1;
            }
            is_same
        });
        terms.retain(|(digit, coefficient)| digit.extent != 1 && *coefficient != 0);
        let is_above = |(high, by): &(Digit, Size), (low, unit): &(Digit, Size)| {
            (&high.base, &high.bound) == (&low.base, &low.bound)
                && high.divisor == &low.divisor * &low.extent
                && *by == unit * &low.extent
        };
        let mut pairs = (0..terms.len()).flat_map(|a| (0..terms.len()).map(move |b| (a, b)));
        match pairs.find(|&(high, low)| is_above(&terms[high], &terms[low])) {
            Some((high, low)) => {
                terms[low].0.extent = &terms[low].0.extent * &terms[high].0.extent;
                terms.remove(high);
                Self::sum(terms, offset)
            }
            None => Self { terms, offset },
        }
    }

    pub(super) fn plus(mut self, offset: impl Into<Size>) -> Self {
        self.offset = self.offset + offset;
        self
    }

    pub(super) fn is_gathered(&self) -> bool {
        self.terms.iter().any(|(digit, _)| match &digit.base {
            Base::Variable(_) => false,
            Base::Gathered(_) => true,
            Base::Sum(sum) => sum.is_gathered(),
        })
    }

    /// Whether it is too deep to build on. Each sum that cannot be taken apart doubles the work of
    /// comparing it.
    pub(super) fn is_too_deep(&self) -> bool {
        self.is_deeper_than(MAX_DEPTH)
    }

    fn is_deeper_than(&self, depth: usize) -> bool {
        self.terms.iter().any(|(digit, _)| match &digit.base {
            Base::Sum(sum) => depth == 0 || sum.is_deeper_than(depth - 1),
            _ => false,
        })
    }

    /// The largest number that divides all of it but the constant.
    pub(super) fn step(&self) -> i64 {
        let factors = self
            .terms
            .iter()
            .map(|(_, coefficient)| coefficient.factor());
        factors.fold(self.offset.constant_and_factor().1, gcd)
    }

    /// `(whole, rest)` such that it is `whole * factor + rest`. `factor` divides its step.
    pub(super) fn in_units_of(&self, factor: i64) -> (Self, i64) {
        let rest = self.offset.constant_and_factor().0.rem_euclid(factor);
        let divide = |size: &Size| size.exact_div(factor).expect("the factor divides the step");
        let terms = self
            .terms
            .iter()
            .map(|(digit, by)| (digit.clone(), divide(by)));
        (
            Self::sum(terms.collect(), divide(&(&self.offset - rest))),
            rest,
        )
    }

    /// Its least and its greatest value, unless a term changes its sign between calls.
    fn range(&self, assumptions: &Assumptions) -> Option<(Size, Size)> {
        let (mut least, mut greatest) = (self.offset.clone(), self.offset.clone());
        for (digit, coefficient) in &self.terms {
            let reach = (&digit.extent - 1) * coefficient;
            if assumptions.at_most(0, &reach) {
                greatest = greatest + reach;
            } else if assumptions.at_most(&reach, 0) {
                least = least + reach;
            } else {
                return None;
            }
        }
        Some((least, greatest))
    }

    fn is_below(&self, limit: &Size, assumptions: &Assumptions) -> bool {
        self.range(assumptions).is_some_and(|(least, greatest)| {
            assumptions.at_most(0, least) && assumptions.at_most(greatest + 1, limit)
        })
    }

    /// The row and the column of this place in a matrix of that shape.
    pub(super) fn split(
        &self,
        [rows, width]: [&Size; 2],
        assumptions: &Assumptions,
    ) -> (Self, Self) {
        if *width == 1 {
            return (self.clone(), Self::default());
        }
        if *rows == 1 {
            return (Self::default(), self.clone());
        }
        let (mut high, mut low) = (Vec::new(), Vec::new());
        for (digit, coefficient) in &self.terms {
            let straddles = || {
                let below = width
                    .exact_div(coefficient)
                    .filter(|below| assumptions.at_most(1, below))?;
                Some((digit.extent.exact_div(&below)?, below))
            };
            if let Some(rows) = coefficient.exact_div(width) {
                high.push((digit.clone(), rows));
            } else if let Some((above, below)) = straddles() {
                high.push((digit.part(&digit.divisor * &below, above), 1.into()));
                low.push((
                    digit.part(digit.divisor.clone(), below),
                    coefficient.clone(),
                ));
            } else {
                low.push((digit.clone(), coefficient.clone()));
            }
        }
        let rest = Size::from(
            self.offset
                .constant_and_factor()
                .0
                .rem_euclid(width.factor()),
        );
        let (row, rest) = match (&self.offset - &rest).exact_div(width) {
            Some(row) => (row, rest),
            None => (0.into(), self.offset.clone()),
        };
        let column = Self::sum(low, rest);
        if column.is_below(width, assumptions) {
            return (Self::sum(high, row), column);
        }

        // Divide out a common factor, so that adjacent elements are still seen to be adjacent, as
        // far as the width allows.
        let factor = gcd(self.step(), width.factor());
        let (whole, rest) = self.in_units_of(factor);
        let width = width
            .exact_div(factor)
            .expect("the factor divides the width");
        let digit = |divisor: Size, extent: &Size| Digit {
            base: Base::Sum(whole.clone().into()),
            bound: rows * &width,
            divisor,
            extent: extent.clone(),
        };
        (
            Self::sum(vec![(digit(width.clone(), rows), 1.into())], 0.into()),
            Self::sum(vec![(digit(1.into(), &width), factor.into())], rest.into()),
        )
    }

    /// Its index along each axis of `shape`.
    pub(super) fn axes(&self, shape: &[Size], assumptions: &Assumptions) -> Vec<Self> {
        let (mut axes, mut rest) = (vec![Self::default(); shape.len()], self.clone());
        for (axis, len) in shape.iter().enumerate().rev() {
            (rest, axes[axis]) = rest.split([&shape[..axis].iter().product(), len], assumptions);
        }
        axes
    }

    /// When it is in `0..limit`, and an index that is the same there and known to be in that range.
    pub(super) fn confined(&self, limit: &Size, assumptions: &Assumptions) -> (Presence, Self) {
        if self.is_below(limit, assumptions) {
            return (Presence::Always, self.clone());
        }
        let factor = gcd(self.step(), limit.factor());
        let (whole, rest) = self.in_units_of(factor);
        let units = limit
            .exact_div(factor)
            .expect("the factor divides the limit");
        let inside =
            (Self::of(Base::Sum(whole.clone().into()), &units) * &factor.into()).plus(rest);
        let is_outside = |(least, greatest)| {
            assumptions.at_most(limit, least) || assumptions.at_most(greatest, -1)
        };
        match self.range(assumptions).is_some_and(is_outside) {
            true => (Presence::Never, inside),
            false => (Presence::Below(whole, units), inside),
        }
    }

    /// This index, with `place` substituted for its variable. It must have only one.
    pub(super) fn at(&self, place: &Self, assumptions: &Assumptions) -> Self {
        let term = |(digit, coefficient): &(Digit, Size)| {
            let base = match &digit.base {
                Base::Sum(sum) => sum.at(place, assumptions),
                _ => place.clone(),
            };
            let above = digit.bound.exact_div(&digit.divisor * &digit.extent);
            let shape = [
                above.expect("a digit divides its bound"),
                digit.extent.clone(),
                digit.divisor.clone(),
            ];
            base.axes(&shape, assumptions).swap_remove(1) * coefficient
        };
        let terms = self.terms.iter().map(term);
        terms.fold(Self::default().plus(&self.offset), Self::add)
    }
}

impl Add for Index {
    type Output = Self;

    fn add(mut self, other: Self) -> Self {
        self.terms.extend(other.terms);
        Self::sum(self.terms, self.offset + other.offset)
    }
}

impl Mul<&Size> for Index {
    type Output = Self;

    fn mul(self, factor: &Size) -> Self {
        let terms = self
            .terms
            .into_iter()
            .map(|(digit, by)| (digit, by * factor));
        Self::sum(terms.collect(), self.offset * factor)
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    /// With unsigned arithmetic that wraps, as in a kernel.
    fn value(index: &Index, variable: u32, symbols: &[i64]) -> u32 {
        let number = |size: &Size| size.at(symbols) as u32;
        index
            .terms
            .iter()
            .fold(number(&index.offset), |sum, (digit, by)| {
                let base = match &digit.base {
                    Base::Sum(sum) => value(sum, variable, symbols),
                    _ => variable,
                };
                let digit = base / number(&digit.divisor) % number(&digit.extent);
                sum.wrapping_add(digit.wrapping_mul(number(by)))
            })
    }

    fn transposed(index: &Index, shape: [&Size; 2], assumptions: &Assumptions) -> Index {
        let (row, column) = index.split(shape, assumptions);
        column * shape[0] + row
    }

    #[test]
    fn transposing_twice_leaves_the_index_as_it_was() {
        let (assumptions, rows) = (Assumptions::new(vec![5]), Size::symbol(0) + 1);
        let width = Size::from(12);
        let own = Index::variable("i", &(&rows * &width));
        let once = transposed(&own, [&rows, &width], &assumptions);
        assert_ne!(once, own);
        assert_eq!(transposed(&once, [&width, &rows], &assumptions), own);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 2000, ..ProptestConfig::default() })]

        /// Each step takes a window of a matrix, and transposes that.
        #[test]
        fn views_give_the_right_elements_wherever_their_conditions_hold(
            steps in vec((1..7_i64, 0..3_i64, 0..4_i64, any::<bool>()), 1..4),
            lanes in 1..5_i64,
            (planned, later) in (1..5_i64, 1..7_i64),
        ) {
            let (symbol, assumptions) = (Size::symbol(0), Assumptions::new(vec![planned]));
            let groups = &symbol * 60;
            let mut count = &groups * lanes;
            let mut index = (Index::variable("i", &groups) * &lanes.into()).plus(lanes - 1);
            let mut expected = Vec::from_iter((0..60 * later).map(|i| i * lanes + lanes - 1));
            for (width, start, spare, grows) in steps {
                let width = if grows { &symbol * width } else { width.into() };
                let Some(rows) = count.exact_div(&width) else { continue };
                let (row, column) = index.split([&rows, &width], &assumptions);
                let pitch = &rows + start + spare;
                index = (column * &pitch + row).plus(start);
                count = &pitch * &width;
                let [width, pitch] = [width, pitch].map(|size| size.at(&[later]));
                expected.iter_mut().for_each(|i| *i = *i % width * pitch + *i / width + start);
            }
            let limit = &symbol * 8;
            let (presence, inside) = index.clone().plus(-4).confined(&limit, &assumptions);
            prop_assume!(assumptions.into_conditions().hold_at(&[later]));
            for (variable, &expected) in (0..).zip(&expected) {
                let at = |index| i64::from(value(index, variable, &[later]));
                prop_assert_eq!(at(&index), expected);
                let is_inside = match &presence {
                    Presence::Below(index, limit) => at(index) < limit.at(&[later]),
                    presence => *presence == Presence::Always,
                };
                prop_assert_eq!(is_inside, (4..4 + 8 * later).contains(&expected));
                prop_assert!(!is_inside || at(&inside) == expected - 4);
            }
        }
    }
}
