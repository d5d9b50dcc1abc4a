//! What candle's own kernels compute, going by their names.

use cuda_graph_compiler::element::Kind;
use cuda_graph_compiler::program::{Compare, Math, Reduction};

/// `kind` is the type of its main operand.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Meaning {
    pub(crate) operation: Operation,
    pub(crate) kind: Kind,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Operation {
    Unary(Unary),
    Elu,
    Power,
    Affine,
    Cast {
        to: Kind,
    },
    Binary(Binary),
    Compare(Compare),
    Where {
        condition: Kind,
    },
    Constant,
    CopyRows,
    Select {
        indices: Kind,
    },
    Reduce(Reduction),
    /// Where the least or the greatest is.
    Position(Reduction),
    Softmax,
    RmsNorm,
    LayerNorm,
    Rope,
    RopeInterleaved,
    RopeByToken,
    Patches1d,
    Patches2d,
    MaxPool,
    MeanPool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Unary {
    Copy,
    Math(Math),
    Neg,
    Abs,
    Recip,
    Square,
    Sign,
    Relu,
    Gelu,
    GeluErf,
    Silu,
    Sigmoid,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Binary {
    Add,
    Sub,
    Mul,
    Div,
    Min,
    Max,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Parameter {
    Size64,
    Size32,
    /// One element of the kernel's type.
    Scalar,
    Float32,
    /// Points to a shape and to the strides of each operand, or is null if all are contiguous.
    Layout,
    Source,
    /// A source that may be null.
    Optional,
    Target,
}

impl Parameter {
    fn bytes(self, kind: Kind) -> usize {
        match self {
            Self::Size32 | Self::Float32 => 4,
            Self::Scalar => kind.bytes(),
            _ => 8,
        }
    }
}

impl Operation {
    #[rustfmt::skip]
    pub(crate) fn parameters(self) -> &'static [Parameter] {
        use Parameter::{Float32, Layout, Optional, Scalar, Size32, Size64, Source, Target};
        match self {
            Self::Unary(_) | Self::Cast { .. } => &[Size64, Size64, Layout, Source, Target],
            Self::Elu | Self::Power => &[Size64, Size64, Layout, Scalar, Source, Target],
            Self::Affine => &[Size64, Size64, Layout, Source, Target, Scalar, Scalar],
            Self::Binary(_) | Self::Compare(_) => &[Size64, Size64, Layout, Source, Source, Target],
            Self::Where { .. } => &[Size64, Size64, Layout, Source, Source, Source, Target],
            Self::Constant => &[Size64, Size64, Layout, Scalar, Target],
            Self::CopyRows => &[Source, Target, Size32, Size32, Size32, Size32],
            Self::Select { .. } => &[Size64, Size64, Layout, Source, Source, Target, Size64, Size64, Size64, Size64],
            Self::Reduce(_) | Self::Position(_) => &[Size64, Size64, Size64, Layout, Source, Target],
            Self::Softmax => &[Source, Target, Size32],
            Self::RmsNorm => &[Source, Target, Optional, Size32, Size32, Float32],
            Self::LayerNorm => &[Source, Target, Optional, Optional, Size32, Size32, Float32],
            Self::Rope => &[Source, Source, Source, Target, Size32, Size32, Size32, Size32],
            Self::RopeInterleaved => &[Source, Source, Source, Target, Size32, Size32, Size32],
            Self::RopeByToken => &[Source, Source, Source, Target, Size32, Size32, Size32, Size32, Size32],
            Self::Patches1d => &[Size64, Size64, Size64, Size64, Size64, Size64, Layout, Source, Target],
            Self::Patches2d => &[Size64, Size64, Size64, Size64, Size64, Size64, Size64, Size64, Layout, Source, Target],
            Self::MaxPool | Self::MeanPool => &[Size64, Size64, Size64, Size64, Size64, Layout, Source, Target],
        }
    }

    /// What its result depends on besides its arguments: its number of rows, or of threads.
    pub(crate) fn implicit_size(self, grid: [u32; 3], block: [u32; 3]) -> Option<u32> {
        match self {
            Self::Softmax | Self::RmsNorm | Self::LayerNorm => Some(grid[0]),
            Self::Position(_) => Some(block[0]),
            _ => None,
        }
    }

    fn named(name: &str) -> Option<Self> {
        let math = |math| Self::Unary(Unary::Math(math));
        Some(match name {
            "ucopy" => Self::Unary(Unary::Copy),
            "uneg" => Self::Unary(Unary::Neg),
            "uabs" => Self::Unary(Unary::Abs),
            "urecip" => Self::Unary(Unary::Recip),
            "usqr" => Self::Unary(Unary::Square),
            "usign" => Self::Unary(Unary::Sign),
            "urelu" => Self::Unary(Unary::Relu),
            "ugelu" => Self::Unary(Unary::Gelu),
            "ugelu_erf" => Self::Unary(Unary::GeluErf),
            "usilu" => Self::Unary(Unary::Silu),
            "usigmoid" => Self::Unary(Unary::Sigmoid),
            "uexp" => math(Math::Exp),
            "ulog" => math(Math::Ln),
            "usin" => math(Math::Sin),
            "ucos" => math(Math::Cos),
            "utanh" => math(Math::Tanh),
            "uerf" => math(Math::Erf),
            "uceil" => math(Math::Ceil),
            "ufloor" => math(Math::Floor),
            "uround" => math(Math::Round),
            "unormcdf" => math(Math::NormCdf),
            "usqrt" => math(Math::Sqrt),
            "uelu" => Self::Elu,
            "upowf" => Self::Power,
            "affine" => Self::Affine,
            "badd" => Self::Binary(Binary::Add),
            "bsub" => Self::Binary(Binary::Sub),
            "bmul" => Self::Binary(Binary::Mul),
            "bdiv" => Self::Binary(Binary::Div),
            "bminimum" => Self::Binary(Binary::Min),
            "bmaximum" => Self::Binary(Binary::Max),
            "eq" => Self::Compare(Compare::Eq),
            "ne" => Self::Compare(Compare::Ne),
            "lt" => Self::Compare(Compare::Lt),
            "le" => Self::Compare(Compare::Le),
            "gt" => Self::Compare(Compare::Gt),
            "ge" => Self::Compare(Compare::Ge),
            "const_set" => Self::Constant,
            "copy2d" => Self::CopyRows,
            "fast_sum" | "fast_sum_small" => Self::Reduce(Reduction::Sum),
            "fast_min" => Self::Reduce(Reduction::Min),
            "fast_max" => Self::Reduce(Reduction::Max),
            "fast_argmin" => Self::Position(Reduction::Min),
            "fast_argmax" => Self::Position(Reduction::Max),
            "softmax" => Self::Softmax,
            "rmsnorm" => Self::RmsNorm,
            "layernorm" => Self::LayerNorm,
            "rope" => Self::Rope,
            "rope_i" => Self::RopeInterleaved,
            "rope_thd" => Self::RopeByToken,
            "im2col1d" => Self::Patches1d,
            "im2col" => Self::Patches2d,
            "max_pool2d" => Self::MaxPool,
            "avg_pool2d" => Self::MeanPool,
            _ => return None,
        })
    }

    /// Whether the compiler's operations give what candle's do for elements of `kind`.
    fn agrees_on(self, kind: Kind) -> bool {
        match self {
            // The GPU's conversions differ among themselves on NaN and on overflow.
            Self::Cast { to } if kind.is_float() && !to.is_float() => {
                kind == Kind::F32 && matches!(to, Kind::U32 | Kind::U8)
            }
            Self::Binary(Binary::Div) => kind.is_float(),
            Self::Unary(Unary::Copy)
            | Self::Affine
            | Self::Cast { .. }
            | Self::Binary(_)
            | Self::Compare(_)
            | Self::Where { .. }
            | Self::Constant
            | Self::CopyRows
            | Self::Select { .. }
            | Self::Reduce(_)
            | Self::Position(_)
            | Self::Patches1d
            | Self::Patches2d => true,
            _ => kind.is_float(),
        }
    }
}

/// A name without the type at its end, and that type.
fn split_kind(name: &str) -> Option<(&str, Kind)> {
    let (rest, kind) = name.rsplit_once('_')?;
    let kind = match kind {
        "f16" => Kind::F16,
        "bf16" => Kind::BF16,
        "f32" => Kind::F32,
        "f64" => Kind::F64,
        "u8" => Kind::U8,
        "u32" => Kind::U32,
        "i32" => Kind::I32,
        "i64" => Kind::I64,
        _ => return None,
    };
    Some((rest, kind))
}

impl Meaning {
    /// For a kernel from one of candle's modules. One whose parameters have changed is not known.
    pub(crate) fn of(name: &str, parameter_sizes: &[usize]) -> Option<Self> {
        let (rest, last) = split_kind(name)?;
        let (operation, kind) = match split_kind(rest) {
            Some(("cast", from)) => (Operation::Cast { to: last }, from),
            Some(("where", condition)) => (Operation::Where { condition }, last),
            Some(("is", indices)) => (Operation::Select { indices }, last),
            _ => (Operation::named(rest)?, last),
        };
        let sizes = operation.parameters().iter().map(|each| each.bytes(kind));
        (operation.agrees_on(kind) && sizes.eq(parameter_sizes.iter().copied()))
            .then_some(Self { operation, kind })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_kernel_is_known_by_its_name_and_its_parameters() {
        let cast = Meaning::of("cast_bf16_f32", &[8; 5]).unwrap();
        assert_eq!(cast.operation, Operation::Cast { to: Kind::F32 });
        assert_eq!(cast.kind, Kind::BF16);
        assert!(Meaning::of("affine_f16", &[8, 8, 8, 8, 8, 2, 2]).is_some());
        assert!(Meaning::of("affine_f16", &[8, 8, 8, 8, 8, 4, 4]).is_none());
        assert!(Meaning::of("bdiv_u32", &[8; 6]).is_none());
        assert!(Meaning::of("badd_f8_e4m3", &[8; 6]).is_none());
    }
}
