//! Elementwise methods: maths functions, comparisons, selection and casts.

use cuda_graph_compiler::element::{Kind, Scalar};
use cuda_graph_compiler::program::{Binary, Compare, Function, Math};
use ndarray::{DimMax, Dimension, Ix0};

use super::checks::Site;
use super::{Operand, Term, Traced};
use crate::element::{Element, Float, Integer, Number};

/// The dimension of an operation on a `D` and an `E`.
type Joint<D, E> = <D as DimMax<E>>::Output;

/// The dimension of an operation on three operands.
type Joint3<D, E, F> = Joint<Joint<D, E>, F>;

/// Defines methods with one more operand, which broadcast.
macro_rules! binary_methods {
    ($output:ty: $($(#[$doc:meta])* $name:ident => $function:expr,)*) => {$(
        $(#[$doc])*
        #[track_caller]
        pub fn $name<R: Operand<T>>(&self, other: R) -> Traced<$output, <D as DimMax<R::Dim>>::Output>
        where
            D: DimMax<R::Dim>,
        {
            self.zip(stringify!($name), $function, other.as_term())
        }
    )*};
}

macro_rules! math_methods {
    ($($name:ident => $math:ident,)*) => {$(
        #[doc = concat!("[`f64::", stringify!($name), "`] of each element.")]
        #[track_caller]
        pub fn $name(&self) -> Self {
            self.apply(stringify!($name), Function::Math(Math::$math))
        }
    )*};
}

impl<T: Element, D: Dimension> Traced<T, D> {
    /// Converts each element as Rust's `as` does: an integer wraps, a float saturates, and NaN gives 0.
    ///
    /// `true` converts to 1, and every number but zero converts to `true`.
    #[track_caller]
    pub fn cast<U: Element>(&self) -> Traced<U, D> {
        self.apply("cast", Function::Cast)
    }

    binary_methods! { bool:
        /// Where `self < other`.
        lt => Function::Compare(Compare::Lt),
        /// Where `self <= other`.
        le => Function::Compare(Compare::Le),
        /// Where `self > other`.
        gt => Function::Compare(Compare::Gt),
        /// Where `self >= other`.
        ge => Function::Compare(Compare::Ge),
        /// Where `self == other`.
        eq => Function::Compare(Compare::Eq),
        /// Where `self != other`. This is the only comparison that holds for NaN.
        ne => Function::Compare(Compare::Ne),
    }

    #[track_caller]
    pub(super) fn apply<U: Element>(
        &self,
        operation: &'static str,
        function: Function,
    ) -> Traced<U, D> {
        self.derive(operation, |builder, value| {
            builder.map(function, U::KIND, &[value])
        })
    }

    #[track_caller]
    pub(super) fn zip<U: Element, E: Dimension>(
        &self,
        operation: &'static str,
        function: Function,
        other: Term<'_>,
    ) -> Traced<U, E> {
        self.combine(operation, other, |builder, left, right| {
            builder.map(function, U::KIND, &[left, right])
        })
    }
}

impl<D: Dimension> Traced<bool, D> {
    /// Takes `if_true` where this mask holds and `if_false` elsewhere. All three broadcast.
    ///
    /// A NaN on the side that is not taken has no effect.
    #[doc(alias = "where")]
    #[track_caller]
    pub fn select<T: Element, A: Operand<T>, B: Operand<T>>(
        &self,
        if_true: A,
        if_false: B,
    ) -> Traced<T, Joint3<D, A::Dim, B::Dim>>
    where
        D: DimMax<A::Dim>,
        Joint<D, A::Dim>: DimMax<B::Dim>,
    {
        let terms = [self.term(), if_true.as_term(), if_false.as_term()];
        self.handle
            .tracer
            .record("select", &terms, |builder, values| {
                builder.map(Function::Select, T::KIND, values)
            })
    }
}

impl<T: Number, D: Dimension> Traced<T, D> {
    /// The absolute value of each element.
    #[track_caller]
    pub fn abs(&self) -> Self {
        self.apply("abs", Function::Abs)
    }

    /// The square of each element.
    #[track_caller]
    pub fn pow2(&self) -> Self {
        self.zip("pow2", Function::Binary(Binary::Mul), self.term())
    }

    /// `self.maximum(min).minimum(max)`, so NaN stays NaN. A `min` above `max` is an error.
    #[track_caller]
    pub fn clamp(&self, min: impl Operand<T, Dim = Ix0>, max: impl Operand<T, Dim = Ix0>) -> Self {
        let (terms, site) = (
            [self.term(), min.as_term(), max.as_term()],
            Site::here("clamp"),
        );
        self.handle
            .tracer
            .record("clamp", &terms, |builder, values| {
                let (min, max) = (values[1], values[2]);
                builder.check_bounds(site, min, max)?;
                let raised = builder.binary(Binary::Max, values[0], min)?;
                builder.binary(Binary::Min, raised, max)
            })
    }

    binary_methods! { T:
        /// The lesser of each pair. Unlike [`f64::min`], it is NaN if either is.
        minimum => Function::Binary(Binary::Min),
        /// The greater of each pair. Unlike [`f64::max`], it is NaN if either is.
        maximum => Function::Binary(Binary::Max),
    }
}

impl<T: Integer, D: Dimension> Traced<T, D> {
    binary_methods! { T:
        /// Rust's `&` of each pair of elements.
        bit_and => Function::Binary(Binary::BitAnd),
        /// Rust's `|` of each pair of elements.
        bit_or => Function::Binary(Binary::BitOr),
        /// Rust's `^` of each pair of elements.
        bit_xor => Function::Binary(Binary::BitXor),
    }

    /// Rust's `!` of each element.
    #[track_caller]
    pub fn bit_not(&self) -> Self {
        // Unsigned conversions saturate, so there -1 would give 0.
        let is_unsigned = matches!(T::KIND, Kind::U8 | Kind::U32);
        let ones = Scalar::of(T::KIND, if is_unsigned { f64::MAX } else { -1.0 });
        self.zip(
            "bit_not",
            Function::Binary(Binary::BitXor),
            Term::Literal(ones),
        )
    }
}

impl<T: Float, D: Dimension> Traced<T, D> {
    math_methods! {
        floor => Floor, ceil => Ceil, round => Round, trunc => Trunc, signum => Signum,
        sqrt => Sqrt, cbrt => Cbrt,
        exp => Exp, exp2 => Exp2, exp_m1 => ExpM1,
        ln => Ln, log2 => Log2, log10 => Log10, ln_1p => Ln1p,
        sin => Sin, cos => Cos, tan => Tan, asin => Asin, acos => Acos, atan => Atan,
        sinh => Sinh, cosh => Cosh, tanh => Tanh, asinh => Asinh, acosh => Acosh, atanh => Atanh,
    }

    binary_methods! { T:
        /// [`f64::powf`] of each pair.
        powf => Function::Binary(Binary::Pow),
        /// [`f64::atan2`] of each pair.
        atan2 => Function::Binary(Binary::Atan2),
        /// [`f64::hypot`] of each pair.
        hypot => Function::Binary(Binary::Hypot),
    }

    /// The error function of each element.
    #[track_caller]
    pub fn erf(&self) -> Self {
        self.apply("erf", Function::Math(Math::Erf))
    }

    /// One over the square root of each element. On a GPU it is quicker than `sqrt().recip()`, and
    /// may differ from that by rounding.
    #[track_caller]
    pub fn rsqrt(&self) -> Self {
        self.apply("rsqrt", Function::Math(Math::Rsqrt))
    }

    /// [`f64::fract`] of each element.
    #[track_caller]
    pub fn fract(&self) -> Self {
        self.zip("fract", Function::Binary(Binary::Sub), self.trunc().term())
    }

    /// [`f64::recip`] of each element.
    #[track_caller]
    pub fn recip(&self) -> Self {
        self.derive("recip", |builder, value| {
            let one = builder.literal(Scalar::of(T::KIND, 1.0));
            builder.binary(Binary::Div, one, value)
        })
    }

    /// [`f64::powi`] of each element, by repeated squaring.
    #[track_caller]
    pub fn powi(&self, exponent: i32) -> Self {
        self.derive("powi", |builder, mut square| {
            let one = builder.literal(Scalar::of(T::KIND, 1.0));
            let mut power = builder.broadcast(one, self.shape())?;
            let mut bits = exponent.unsigned_abs();
            while bits != 0 {
                if bits & 1 == 1 {
                    power = builder.binary(Binary::Mul, power, square)?;
                }
                square = builder.binary(Binary::Mul, square, square)?;
                bits >>= 1;
            }
            if exponent < 0 {
                builder.binary(Binary::Div, one, power)
            } else {
                Ok(power)
            }
        })
    }

    /// Where the element is NaN.
    #[track_caller]
    pub fn is_nan(&self) -> Traced<bool, D> {
        self.zip("is_nan", Function::Compare(Compare::Ne), self.term())
    }

    /// Where the element is an infinity of either sign.
    #[track_caller]
    pub fn is_infinite(&self) -> Traced<bool, D> {
        self.derive("is_infinite", |builder, value| {
            let magnitude = builder.map(Function::Abs, T::KIND, &[value])?;
            let infinity = builder.literal(Scalar::of(T::KIND, f64::INFINITY));
            builder.compare(Compare::Eq, magnitude, infinity)
        })
    }
}
