//! Elementwise functions on the CPU. `emit/elements.cu` gives them the same meaning on the GPU.

use std::f64::consts::FRAC_1_SQRT_2;

use ndarray::{ArcArray, ArrayRef, ArrayViewD, IxDyn, NdFloat, Zip};

use super::number::{self, Convert};
use crate::element::{Kind, with_type};
use crate::host::{HostArray, HostRead, Tagged};
use crate::program::{Binary, Compare, Function, Math};

/// `kind` is the element type of the result.
pub(super) fn apply(function: Function, kind: Kind, operands: Vec<HostArray>) -> HostArray {
    let source = operands[0].kind();
    match (function, source) {
        (Function::Cast, _) => cast(&operands[0], kind),
        (Function::Select, _) => with_type!(kind, T => select::<T>(&operands)),
        (Function::Compare(comparison), _) => {
            with_type!(source, T => compare::<T>(comparison, &operands))
        }
        (Function::Binary(Binary::Min), _) => with_type!(source, T => zip(&operands, lesser::<T>)),
        (Function::Binary(Binary::Max), _) => with_type!(source, T => zip(&operands, greater::<T>)),
        (_, Kind::F32) => float::<f32>(function, &operands),
        (_, Kind::F64) => float::<f64>(function, &operands),
        (_, Kind::F16 | Kind::BF16) => {
            let widened: Vec<_> = operands.iter().map(|half| cast(half, Kind::F32)).collect();
            cast(&float::<f32>(function, &widened), kind)
        }
        _ => with_type!(integer source, T => integer::<T>(function, &operands)),
    }
}

fn is_nan<T: PartialOrd>(value: T) -> bool {
    value.partial_cmp(&value).is_none()
}

pub(super) fn lesser<T: Tagged>(a: T, b: T) -> T {
    if a < b || is_nan(a) { a } else { b }
}

pub(super) fn greater<T: Tagged>(a: T, b: T) -> T {
    if a > b || is_nan(a) { a } else { b }
}

fn map<T: Tagged, U: Tagged>(operand: &HostArray, function: impl Fn(T) -> U) -> HostArray {
    HostArray::new(T::restore(operand.clone()).mapv(function))
}

/// The smallest shape that the unexpanded `operands` all broadcast to.
pub(super) fn joint_shape(operands: &[HostArray]) -> Vec<usize> {
    let len = |axis| {
        operands
            .iter()
            .map(|operand| operand.extents()[axis])
            .find(|&len| len != 1)
            .unwrap_or(1)
    };
    (0..operands[0].extents().len()).map(len).collect()
}

pub(super) fn stretched<'a, T>(
    array: &'a ArrayRef<T, IxDyn>,
    shape: &[usize],
) -> ArrayViewD<'a, T> {
    array.broadcast(shape).expect("tracing checked the shapes")
}

fn zip<T: Tagged, U: Tagged>(operands: &[HostArray], function: impl Fn(T, T) -> U) -> HostArray {
    let (left, right) = (
        T::restore(operands[0].clone()),
        T::restore(operands[1].clone()),
    );
    HostArray::new(match (left.as_slice(), right.as_slice()) {
        (_, Some(&[b])) => left.mapv(|a| function(a, b)),
        (Some(&[a]), _) => right.mapv(|b| function(a, b)),
        _ => {
            let shape = joint_shape(operands);
            Zip::from(stretched(&left, &shape))
                .and(stretched(&right, &shape))
                .map_collect(|&a, &b| function(a, b))
        }
    })
}

fn select<T: Tagged>(operands: &[HostArray]) -> HostArray {
    fn typed<T: Tagged>(array: &HostArray) -> ArcArray<T, IxDyn> {
        T::restore(array.clone())
    }
    let (mask, if_true, if_false) = (
        typed::<bool>(&operands[0]),
        typed::<T>(&operands[1]),
        typed::<T>(&operands[2]),
    );
    let shape = joint_shape(operands);
    let all = Zip::from(stretched(&mask, &shape))
        .and(stretched(&if_true, &shape))
        .and(stretched(&if_false, &shape));
    HostArray::new(all.map_collect(|&holds, &a, &b| if holds { a } else { b }))
}

fn compare<T: Tagged>(comparison: Compare, operands: &[HostArray]) -> HostArray {
    match comparison {
        Compare::Lt => zip(operands, |a: T, b| a < b),
        Compare::Le => zip(operands, |a: T, b| a <= b),
        Compare::Gt => zip(operands, |a: T, b| a > b),
        Compare::Ge => zip(operands, |a: T, b| a >= b),
        Compare::Eq => zip(operands, |a: T, b| a == b),
        Compare::Ne => zip(operands, |a: T, b| a != b),
    }
}

pub(super) fn cast(operand: &HostArray, to: Kind) -> HostArray {
    if operand.kind() == to {
        return operand.clone();
    }
    with_type!(operand.kind(), T => with_type!(to, U => map(operand, T::to::<U>)))
}

fn integer<T: Convert>(function: Function, operands: &[HostArray]) -> HostArray {
    let unary =
        |function: fn(i64) -> i64| map(&operands[0], |a: T| T::of_integer(function(a.to())));
    match function {
        Function::Neg => unary(i64::wrapping_neg),
        Function::Abs => unary(i64::wrapping_abs),
        Function::Binary(function) => zip(operands, |a: T, b| {
            T::of_integer(number::integer(
                function,
                8 * size_of::<T>(),
                a.to(),
                b.to(),
            ))
        }),
        _ => unreachable!("{function:?} is not defined for integers"),
    }
}

fn float<T: Convert + NdFloat>(function: Function, operands: &[HostArray]) -> HostArray {
    match function {
        Function::Neg => map(&operands[0], T::neg),
        Function::Abs => map(&operands[0], T::abs),
        Function::Math(function) => math::<T>(function, &operands[0]),
        Function::Binary(Binary::Add) => zip(operands, T::add),
        Function::Binary(Binary::Sub) => zip(operands, T::sub),
        Function::Binary(Binary::Mul) => zip(operands, T::mul),
        Function::Binary(Binary::Div) => zip(operands, T::div),
        Function::Binary(Binary::Rem) => zip(operands, T::rem),
        Function::Binary(Binary::MinNumber) => zip(operands, T::min),
        Function::Binary(Binary::MaxNumber) => zip(operands, T::max),
        Function::MulAdd => {
            let [a, b, c] = [0, 1, 2].map(|index| T::restore(operands[index].clone()));
            let shape = joint_shape(operands);
            let all = Zip::from(stretched(&a, &shape))
                .and(stretched(&b, &shape))
                .and(stretched(&c, &shape));
            HostArray::new(all.map_collect(|&a, &b, &c| a.mul_add(b, c)))
        }
        Function::Binary(Binary::Pow) => zip(operands, T::powf),
        Function::Binary(Binary::Atan2) => zip(operands, T::atan2),
        Function::Binary(Binary::Hypot) => zip(operands, T::hypot),
        _ => unreachable!("{function:?} is the same for all element types"),
    }
}

fn math<T: Convert + NdFloat>(function: Math, operand: &HostArray) -> HostArray {
    // A call through a pointer costs little beside these functions, and keeps the code small.
    let function: fn(T) -> T = match function {
        Math::Sqrt => return map(operand, T::sqrt),
        Math::Rsqrt => |x| Convert::of_float(x.to::<f64>().sqrt().recip()),
        Math::Erf => |x| Convert::of_float(libm::erf(x.to())),
        Math::NormCdf => |x| Convert::of_float(libm::erfc(-x.to::<f64>() * FRAC_1_SQRT_2) / 2.0),
        Math::Floor => T::floor,
        Math::Ceil => T::ceil,
        Math::Round => T::round,
        Math::Trunc => T::trunc,
        Math::Signum => T::signum,
        Math::Cbrt => T::cbrt,
        Math::Exp => T::exp,
        Math::Exp2 => T::exp2,
        Math::ExpM1 => T::exp_m1,
        Math::Ln => T::ln,
        Math::Log2 => T::log2,
        Math::Log10 => T::log10,
        Math::Ln1p => T::ln_1p,
        Math::Sin => T::sin,
        Math::Cos => T::cos,
        Math::Tan => T::tan,
        Math::Asin => T::asin,
        Math::Acos => T::acos,
        Math::Atan => T::atan,
        Math::Sinh => T::sinh,
        Math::Cosh => T::cosh,
        Math::Tanh => T::tanh,
        Math::Asinh => T::asinh,
        Math::Acosh => T::acosh,
        Math::Atanh => T::atanh,
    };
    map(operand, function)
}
