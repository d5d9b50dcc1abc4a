//! Rust's operators on traced arrays.

use std::ops::{Add, AddAssign, BitAnd, BitAndAssign, BitOr, BitOrAssign, BitXor, BitXorAssign};
use std::ops::{Div, DivAssign, Mul, MulAssign, Neg, Not, Rem, RemAssign, Sub, SubAssign};
use std::ops::{Shl, ShlAssign, Shr, ShrAssign};

use cuda_graph_compiler::element::{Kind, Scalar};
use cuda_graph_compiler::program::{Binary, Compare, Function};
use ndarray::{DimMax, Dimension};

use super::array::AsTerm;
use super::{Operand, Term, Traced};
use crate::element::{Bits, Integer, Number};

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

operator!([T: Bits,] T, BitAnd::bitand, BitAndAssign::bitand_assign, bitwise::<T>(Function::Binary(Binary::Min), Binary::BitAnd));
operator!([T: Bits,] T, BitOr::bitor, BitOrAssign::bitor_assign, bitwise::<T>(Function::Binary(Binary::Max), Binary::BitOr));
operator!([T: Bits,] T, BitXor::bitxor, BitXorAssign::bitxor_assign, bitwise::<T>(Function::Compare(Compare::Ne), Binary::BitXor));
operator!([T: Integer,] T, Shl::shl, ShlAssign::shl_assign, Function::Binary(Binary::Shl));
operator!([T: Integer,] T, Shr::shr, ShrAssign::shr_assign, Function::Binary(Binary::Shr));

fn bitwise<T: Bits>(of_masks: Function, of_integers: Binary) -> Function {
    match T::KIND {
        Kind::Bool => of_masks,
        _ => Function::Binary(of_integers),
    }
}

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

impl<T: Bits, D: Dimension> Not for &Traced<T, D> {
    type Output = Traced<T, D>;

    #[track_caller]
    fn not(self) -> Self::Output {
        // Unsigned conversions saturate, so there -1 would give 0.
        let is_unsigned = matches!(T::KIND, Kind::U8 | Kind::U32);
        let ones = Scalar::of(T::KIND, if is_unsigned { f64::MAX } else { -1.0 });
        self.zip(
            "not",
            bitwise::<T>(Function::Compare(Compare::Ne), Binary::BitXor),
            Term::Literal(ones),
        )
    }
}

/// For masks only, so that `!x.cast()` needs no annotation. For integers, write `!&x`.
impl<D: Dimension> Not for Traced<bool, D> {
    type Output = Self;

    #[track_caller]
    fn not(self) -> Self {
        !&self
    }
}
