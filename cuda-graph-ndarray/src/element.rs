//! The element types, as traits for the public API and as run-time tags for everything below it.

use std::fmt::Debug;

use bytemuck::Pod;
use ndarray::{ArcArray, IxDyn};

use crate::host::HostArray;

/// A type that arrays can hold: `f32`, `f64`, `i32` or `bool`.
#[expect(private_bounds, reason = "sealed")]
pub trait Element: Tagged + Copy + Default + Debug + PartialOrd + Send + Sync + 'static {
    /// The type in a device buffer: `u8` for `bool`, where all but 0 is true, and otherwise `Self`.
    type Stored: Pod + Send + Sync + Debug + From<Self>;
}

/// An [`Element`] with arithmetic: `f32`, `f64` or `i32`.
pub trait Number: Element {}

/// A floating-point [`Element`]: `f32` or `f64`.
pub trait Float: Number {}

impl Number for f32 {}
impl Number for f64 {}
impl Number for i32 {}
impl Float for f32 {}
impl Float for f64 {}

/// Moves values between their static type and the tagged enums.
pub(crate) trait Tagged: Sized {
    const KIND: Kind;
    fn scalar(self) -> Scalar;
    fn from_stored(stored: <Self as Element>::Stored) -> Self
    where
        Self: Element;
    fn erase(array: ArcArray<Self, IxDyn>) -> HostArray;
    /// Panics on another element type, which the typed API rules out.
    fn restore(array: HostArray) -> ArcArray<Self, IxDyn>;
}

macro_rules! element {
    ($type:ty, $variant:ident, $stored:ty, $from_stored:expr) => {
        impl Element for $type {
            type Stored = $stored;
        }

        impl Tagged for $type {
            const KIND: Kind = Kind::$variant;

            fn scalar(self) -> Scalar {
                Scalar::$variant(self)
            }

            fn from_stored(stored: $stored) -> Self {
                $from_stored(stored)
            }

            fn erase(array: ArcArray<Self, IxDyn>) -> HostArray {
                HostArray::$variant(array)
            }

            fn restore(array: HostArray) -> ArcArray<Self, IxDyn> {
                match array {
                    HostArray::$variant(array) => array,
                    other => unreachable!("{:?} used as {:?}", other.kind(), Self::KIND),
                }
            }
        }
    };
}

element!(f32, F32, f32, std::convert::identity);
element!(f64, F64, f64, std::convert::identity);
element!(i32, I32, i32, std::convert::identity);
element!(bool, Bool, u8, |byte| byte != 0);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Kind {
    F32,
    F64,
    I32,
    Bool,
}

impl Kind {
    pub(crate) fn bytes(self) -> usize {
        match self {
            Self::F64 => 8,
            Self::F32 | Self::I32 => 4,
            Self::Bool => 1,
        }
    }
}

/// Evaluates `$body` with `$type` naming the Rust type of `$kind`.
macro_rules! with_type {
    ($kind:expr, $type:ident => $body:expr) => {
        match $kind {
            $crate::element::Kind::F32 => {
                type $type = f32;
                $body
            }
            $crate::element::Kind::F64 => {
                type $type = f64;
                $body
            }
            $crate::element::Kind::I32 => {
                type $type = i32;
                $body
            }
            $crate::element::Kind::Bool => {
                type $type = bool;
                $body
            }
        }
    };
}
pub(crate) use with_type;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Scalar {
    F32(f32),
    F64(f64),
    I32(i32),
    Bool(bool),
}

impl Scalar {
    /// `value` in the type `kind`, converted as by `as`.
    pub(crate) fn of(kind: Kind, value: f64) -> Self {
        match kind {
            Kind::F32 => Self::F32(value as f32),
            Kind::F64 => Self::F64(value),
            Kind::I32 => Self::I32(value as i32),
            Kind::Bool => Self::Bool(value != 0.0),
        }
    }

    pub(crate) fn kind(self) -> Kind {
        match self {
            Self::F32(_) => Kind::F32,
            Self::F64(_) => Kind::F64,
            Self::I32(_) => Kind::I32,
            Self::Bool(_) => Kind::Bool,
        }
    }
}
