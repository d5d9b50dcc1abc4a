//! The element types, as run-time tags.

use half::{bf16, f16};

/// An elementwise function of a half type works in `f32`, and rounds its result. A conversion to
/// one goes through `f32`. No node sums or reduces one: a front end converts it first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Kind {
    F16,
    BF16,
    F32,
    F64,
    U8,
    U32,
    I32,
    I64,
    Bool,
}

impl Kind {
    pub fn bytes(self) -> usize {
        match self {
            Self::F64 | Self::I64 => 8,
            Self::F32 | Self::U32 | Self::I32 => 4,
            Self::F16 | Self::BF16 => 2,
            Self::U8 | Self::Bool => 1,
        }
    }

    pub fn is_half(self) -> bool {
        matches!(self, Self::F16 | Self::BF16)
    }

    pub fn is_float(self) -> bool {
        self.is_half() || matches!(self, Self::F32 | Self::F64)
    }
}

/// Evaluates `$body` with `$type` naming the Rust type of `$kind`.
macro_rules! with_type {
    ($kind:expr, $type:ident => $body:expr) => {
        with_type!($kind, $type => $body, [
            F16 half::f16, BF16 half::bf16, F32 f32, F64 f64, U8 u8, U32 u32, I32 i32, I64 i64, Bool bool
        ])
    };
    (integer $kind:expr, $type:ident => $body:expr) => {
        with_type!($kind, $type => $body, [U8 u8, U32 u32, I32 i32, I64 i64]
            other => unreachable!("{other:?} is no integer"))
    };
    ($kind:expr, $type:ident => $body:expr, [$($variant:ident $rust:ty),*] $($rest:tt)*) => {
        match $kind {
            $($crate::element::Kind::$variant => {
                type $type = $rust;
                $body
            })*
            $($rest)*
        }
    };
}
pub(crate) use with_type;

#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
pub enum Scalar {
    F16(f16),
    BF16(bf16),
    F32(f32),
    F64(f64),
    U8(u8),
    U32(u32),
    I32(i32),
    I64(i64),
    Bool(bool),
}

impl Scalar {
    /// `value` in the type `kind`, converted as by `as`.
    pub fn of(kind: Kind, value: f64) -> Self {
        match kind {
            Kind::F16 => Self::F16(f16::from_f32(value as f32)),
            Kind::BF16 => Self::BF16(bf16::from_f32(value as f32)),
            Kind::F32 => Self::F32(value as f32),
            Kind::F64 => Self::F64(value),
            Kind::U8 => Self::U8(value as u8),
            Kind::U32 => Self::U32(value as u32),
            Kind::I32 => Self::I32(value as i32),
            Kind::I64 => Self::I64(value as i64),
            Kind::Bool => Self::Bool(value != 0.0),
        }
    }

    /// The scalar whose bits are the low ones of `bits`.
    pub fn from_bits(kind: Kind, bits: u64) -> Self {
        match kind {
            Kind::F16 => Self::F16(f16::from_bits(bits as u16)),
            Kind::BF16 => Self::BF16(bf16::from_bits(bits as u16)),
            Kind::F32 => Self::F32(f32::from_bits(bits as u32)),
            Kind::F64 => Self::F64(f64::from_bits(bits)),
            Kind::U8 => Self::U8(bits as u8),
            Kind::U32 => Self::U32(bits as u32),
            Kind::I32 => Self::I32(bits as i32),
            Kind::I64 => Self::I64(bits as i64),
            Kind::Bool => Self::Bool(bits != 0),
        }
    }

    pub fn to_bits(self) -> u64 {
        match self {
            Self::F16(number) => number.to_bits().into(),
            Self::BF16(number) => number.to_bits().into(),
            Self::F32(number) => number.to_bits().into(),
            Self::F64(number) => number.to_bits(),
            Self::U8(number) => number.into(),
            Self::U32(number) => number.into(),
            Self::I32(number) => number.cast_unsigned().into(),
            Self::I64(number) => number.cast_unsigned(),
            Self::Bool(holds) => holds.into(),
        }
    }

    pub fn kind(self) -> Kind {
        match self {
            Self::F16(_) => Kind::F16,
            Self::BF16(_) => Kind::BF16,
            Self::F32(_) => Kind::F32,
            Self::F64(_) => Kind::F64,
            Self::U8(_) => Kind::U8,
            Self::U32(_) => Kind::U32,
            Self::I32(_) => Kind::I32,
            Self::I64(_) => Kind::I64,
            Self::Bool(_) => Kind::Bool,
        }
    }
}
