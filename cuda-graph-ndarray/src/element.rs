//! The element types.

use std::fmt::Debug;

use bytemuck::Pod;
use cuda_graph_compiler::element::{Kind, Scalar};
use cuda_graph_compiler::host::{self, HostArray, HostRead, HostWrite};
use ndarray::{Array, ArrayView, ArrayViewMut, Dimension};

/// A type that arrays can hold: `f32`, `f64`, `u8`, `u32`, `i32`, `i64` or `bool`.
#[expect(private_bounds, reason = "sealed")]
pub trait Element: Sealed + Copy + Default + Debug + PartialOrd + Send + Sync + 'static {
    /// The type in a device buffer: `u8` for `bool`, where all but 0 is true, and otherwise `Self`.
    type Stored: Pod + Send + Sync + Debug + From<Self>;
}

/// An [`Element`] with arithmetic: any but `bool`.
pub trait Number: Element {}

/// A floating-point [`Element`]: `f32` or `f64`.
pub trait Float: Number {}

/// An [`Element`] that has bit operations, and can be an index: `u8`, `u32`, `i32` or `i64`.
pub trait Integer: Number {}

macro_rules! mark {
    ($($trait:ident: $($type:ty),*;)*) => {$($(impl $trait for $type {})*)*};
}

mark! {
    Number: f32, f64, u8, u32, i32, i64;
    Float: f32, f64;
    Integer: u8, u32, i32, i64;
}

/// Device memory is sized by an element's tag, so no other crate may add an element type.
///
/// It forwards to [`host::Tagged`]. As a supertrait, that would bring its public items into a
/// user's generic code, where they could clash with the user's own.
pub(crate) trait Sealed: Sized {
    const KIND: Kind;
    fn scalar(self) -> Scalar;
    fn reader<'a>(view: ArrayView<'a, Self, impl Dimension + 'a>) -> Box<dyn HostRead + 'a>;
    fn writer<'a>(view: ArrayViewMut<'a, Self, impl Dimension + 'a>) -> Box<dyn HostWrite + 'a>;
    fn typed<D: Dimension>(array: HostArray) -> Array<Self, D>;
}

macro_rules! elements {
    ($($type:ty => $stored:ty),*) => {$(
        impl Sealed for $type {
            const KIND: Kind = <Self as host::Tagged>::KIND;

            fn scalar(self) -> Scalar {
                host::Tagged::scalar(self)
            }

            fn reader<'a>(view: ArrayView<'a, Self, impl Dimension + 'a>) -> Box<dyn HostRead + 'a> {
                Box::new(view)
            }

            fn writer<'a>(view: ArrayViewMut<'a, Self, impl Dimension + 'a>) -> Box<dyn HostWrite + 'a> {
                Box::new(view)
            }

            fn typed<D: Dimension>(array: HostArray) -> Array<Self, D> {
                array.into_typed()
            }
        }

        impl Element for $type {
            type Stored = $stored;
        }
    )*};
}

elements!(f32 => f32, f64 => f64, u8 => u8, u32 => u32, i32 => i32, i64 => i64, bool => u8);
