//! Rust's operators on traced arrays.

use std::ops::{Add, AddAssign, BitAnd, BitAndAssign, BitOr, BitOrAssign, BitXor, BitXorAssign};
use std::ops::{Div, DivAssign, Mul, MulAssign, Neg, Not, Rem, RemAssign, Sub, SubAssign};
use std::ops::{Shl, ShlAssign, Shr, ShrAssign};

use cuda_graph_compiler::program::{Binary, Compare, Function};
use ndarray::{DimMax, Dimension};

use super::array::AsTerm;
use super::{Operand, Traced};
use crate::element::{Integer, Number, Sealed};

/// Implements an operator, and its assigning form, with a traced array on the left.
macro_rules! operator {
    ([$($generics:tt)*] $element:ty, $trait:ident::$method:ident, $assign:ident::$assign_method:ident, $function:expr) => {
        impl<$($generics)* D: Dimension + DimMax<R::Dim>, R: Operand<$element>> $trait<R> for &Traced<$element, D> {
            type Output = Traced<$element, <D as DimMax<R::Dim>>::Output>;

            #[track_caller]
            fn $method(self, other: R) -> Self::Output {
                self.zip(stringify!($method), $function, other.as_term())
            }
        }

        impl<$($generics)* D: Dimension + DimMax<R::Dim>, R: Operand<$element>> $trait<R> for Traced<$element, D> {
            type Output = Traced<$element, <D as DimMax<R::Dim>>::Output>;

            #[track_caller]
            fn $method(self, other: R) -> Self::Output {
                self.zip(stringify!($method), $function, other.as_term())
            }
        }

        impl<$($generics)* D: Dimension, R: Operand<$element>> $assign<R> for Traced<$element, D> {
            #[track_caller]
            fn $assign_method(&mut self, other: R) {
                *self = self.combine(stringify!($assign_method), other.as_term(), |builder, left, right| {
                    let right = builder.broadcast(right, self.shape())?;
                    builder.map($function, <$element>::KIND, &[left, right])
                });
            }
        }
    };
}

/// Implements an operator with a plain number on the left. It serves one integer type only, or the
/// type of `1 + t.scalar(0)` could not be inferred in time for a method call.
macro_rules! number_on_the_left {
    ($trait:ident::$method:ident: $($number:ty),*) => {$(
        impl<D: Dimension> $trait<&Traced<$number, D>> for $number {
            type Output = Traced<$number, D>;

            #[track_caller]
            fn $method(self, array: &Traced<$number, D>) -> Self::Output {
                array.handle.tracer.record(stringify!($method), &[self.as_term(), array.term()], |builder, values| {
                    builder.binary(Binary::$trait, values[0], values[1])
                })
            }
        }

        impl<D: Dimension> $trait<Traced<$number, D>> for $number {
            type Output = Traced<$number, D>;

            #[track_caller]
            fn $method(self, array: Traced<$number, D>) -> Self::Output {
                $trait::$method(self, &array)
            }
        }
    )*};
}

macro_rules! arithmetic {
    ($($trait:ident::$method:ident, $assign:ident::$assign_method:ident;)*) => {$(
        operator!([T: Number,] T, $trait::$method, $assign::$assign_method, Function::Binary(Binary::$trait));
        number_on_the_left!($trait::$method: f32, f64, i32);
    )*};
}

arithmetic! {
    Add::add, AddAssign::add_assign;
    Sub::sub, SubAssign::sub_assign;
    Mul::mul, MulAssign::mul_assign;
    Div::div, DivAssign::div_assign;
    Rem::rem, RemAssign::rem_assign;
}

// For masks only, so that `x.cast() & y.cast()` needs no annotation. Integers have `bit_and`.
operator!([] bool, BitAnd::bitand, BitAndAssign::bitand_assign, Function::Binary(Binary::Min));
operator!([] bool, BitOr::bitor, BitOrAssign::bitor_assign, Function::Binary(Binary::Max));
operator!([] bool, BitXor::bitxor, BitXorAssign::bitxor_assign, Function::Compare(Compare::Ne));

operator!([T: Integer,] T, Shl::shl, ShlAssign::shl_assign, Function::Binary(Binary::Shl));
operator!([T: Integer,] T, Shr::shr, ShrAssign::shr_assign, Function::Binary(Binary::Shr));

impl<T: Number, D: Dimension> Neg for &Traced<T, D> {
    type Output = Traced<T, D>;

    #[track_caller]
    fn neg(self) -> Self::Output {
        self.apply("neg", Function::Neg)
    }
}

impl<T: Number, D: Dimension> Neg for Traced<T, D> {
    type Output = Self;

    #[track_caller]
    fn neg(self) -> Self {
        -&self
    }
}

impl<D: Dimension> Not for &Traced<bool, D> {
    type Output = Traced<bool, D>;

    #[track_caller]
    fn not(self) -> Self::Output {
        self.zip("not", Function::Compare(Compare::Ne), true.as_term())
    }
}

impl<D: Dimension> Not for Traced<bool, D> {
    type Output = Self;

    #[track_caller]
    fn not(self) -> Self {
        !&self
    }
}
