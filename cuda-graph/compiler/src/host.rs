//! Arrays in host memory, with their element type and dimension erased.

use std::fmt::Debug;

use bytemuck::Pod;
use half::{bf16, f16};
use ndarray::{ArcArray, Array, ArrayRef, ArrayView, ArrayViewMut};
use ndarray::{Dimension, IxDyn, Zip, arr0};

use crate::element::{Kind, Scalar, with_type};

#[derive(Clone, Debug)]
pub enum HostArray {
    F16(ArcArray<f16, IxDyn>),
    BF16(ArcArray<bf16, IxDyn>),
    F32(ArcArray<f32, IxDyn>),
    F64(ArcArray<f64, IxDyn>),
    U8(ArcArray<u8, IxDyn>),
    U32(ArcArray<u32, IxDyn>),
    I32(ArcArray<i32, IxDyn>),
    I64(ArcArray<i64, IxDyn>),
    Bool(ArcArray<bool, IxDyn>),
}

/// Moves values between their static type and the tagged enums.
pub trait Tagged: Copy + Default + Debug + PartialOrd + Send + Sync + 'static {
    /// The type in device memory.
    type Raw: Pod + From<Self>;
    const KIND: Kind;
    fn scalar(self) -> Scalar;
    fn from_stored(stored: Self::Raw) -> Self;
    fn erase(array: ArcArray<Self, IxDyn>) -> HostArray;
    /// Panics on another element type, which the typed API rules out.
    fn restore(array: HostArray) -> ArcArray<Self, IxDyn>;
}

macro_rules! element {
    ($type:ty, $variant:ident, $stored:ty, $from_stored:expr) => {
        impl Tagged for $type {
            type Raw = $stored;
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

element!(f16, F16, f16, std::convert::identity);
element!(bf16, BF16, bf16, std::convert::identity);
element!(f32, F32, f32, std::convert::identity);
element!(f64, F64, f64, std::convert::identity);
element!(u8, U8, u8, std::convert::identity);
element!(u32, U32, u32, std::convert::identity);
element!(i32, I32, i32, std::convert::identity);
element!(i64, I64, i64, std::convert::identity);
element!(bool, Bool, u8, |byte| byte != 0);

/// Evaluates `$body` with `$array` bound to the typed array inside `$host`.
macro_rules! with_array {
    ($host:expr, $array:pat => $body:expr) => {
        match $host {
            HostArray::F16($array) => $body,
            HostArray::BF16($array) => $body,
            HostArray::F32($array) => $body,
            HostArray::F64($array) => $body,
            HostArray::U8($array) => $body,
            HostArray::U32($array) => $body,
            HostArray::I32($array) => $body,
            HostArray::I64($array) => $body,
            HostArray::Bool($array) => $body,
        }
    };
}
pub(crate) use with_array;

/// The host has no room for an array of this shape.
#[derive(Debug, thiserror::Error)]
#[error("an array of the shape {0:?} does not fit in memory")]
pub struct OutOfMemory(pub Vec<usize>);

/// Checks that the host has room for such an array. Call it before ndarray allocates one, since a
/// failed allocation aborts the process.
pub fn ensure_room(kind: Kind, shape: &[usize]) -> Result<(), OutOfMemory> {
    // Smaller arrays are not checked: a process that lacks this much cannot go on anyway.
    const SMALL: usize = 1 << 24;
    let bytes = (shape.iter()).fold(kind.bytes(), |bytes, &len| bytes.saturating_mul(len));
    let mut probe = Vec::<u8>::new();
    if bytes > SMALL && probe.try_reserve_exact(bytes).is_err() {
        return Err(OutOfMemory(shape.to_vec()));
    }
    // An allocation that is never used could be optimised away.
    std::hint::black_box(probe);
    Ok(())
}

impl HostArray {
    pub fn new<T: Tagged>(array: Array<T, impl Dimension>) -> Self {
        T::erase(array.into_dyn().into_shared())
    }

    pub fn zeros(kind: Kind, shape: &[usize]) -> Self {
        with_type!(kind, T => Self::new(Array::from_elem(shape, T::default())))
    }

    /// The inverse of [`HostRead::pack`].
    pub fn unpacked(kind: Kind, shape: &[usize], bytes: &[u8]) -> Self {
        with_type!(kind, T => {
            let elements = stored::<T>(bytes).iter().map(|&element| T::from_stored(element));
            Self::new(Array::from_shape_vec(shape, elements.collect()).expect("sized by the caller"))
        })
    }

    pub fn kind(&self) -> Kind {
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

    /// Panics on another element type or dimension, which the typed API rules out.
    pub fn into_typed<T: Tagged, D: Dimension>(self) -> Array<T, D> {
        let array = T::restore(self).into_owned();
        array
            .into_dimensionality()
            .expect("tracing keeps the static dimension")
    }
}

impl From<Scalar> for HostArray {
    fn from(scalar: Scalar) -> Self {
        match scalar {
            Scalar::F16(value) => Self::new(arr0(value)),
            Scalar::BF16(value) => Self::new(arr0(value)),
            Scalar::F32(value) => Self::new(arr0(value)),
            Scalar::F64(value) => Self::new(arr0(value)),
            Scalar::U8(value) => Self::new(arr0(value)),
            Scalar::U32(value) => Self::new(arr0(value)),
            Scalar::I32(value) => Self::new(arr0(value)),
            Scalar::I64(value) => Self::new(arr0(value)),
            Scalar::Bool(value) => Self::new(arr0(value)),
        }
    }
}

/// A host array of any layout that a run reads.
pub trait HostRead {
    fn kind(&self) -> Kind;
    fn extents(&self) -> &[usize];
    /// Writes the elements in row-major order. `bytes` is aligned and of the exact size.
    fn pack(&self, bytes: &mut [u8]);
    /// A copy in standard layout.
    fn to_host(&self) -> HostArray;
}

/// A host array of any layout that a run fills.
pub trait HostWrite {
    fn extents(&self) -> &[usize];
    /// The inverse of [`HostRead::pack`].
    fn unpack(&mut self, bytes: &[u8]);
    /// Takes the elements of `array`, which has the same shape and element type.
    fn receive(&mut self, array: HostArray);
}

fn pack<T: Tagged, D: Dimension>(array: &ArrayRef<T, D>, bytes: &mut [u8]) {
    if array.is_empty() {
        return;
    }
    let stored: &mut [T::Raw] = bytemuck::cast_slice_mut(bytes);
    let packed = ArrayViewMut::from_shape(array.raw_dim(), stored).expect("sized by the caller");
    Zip::from(packed)
        .and(array)
        .for_each(|to, &from| *to = from.into());
}

/// An empty slice need not be aligned.
fn stored<T: Tagged>(bytes: &[u8]) -> &[T::Raw] {
    if bytes.is_empty() {
        &[]
    } else {
        bytemuck::cast_slice(bytes)
    }
}

impl<T: Tagged, D: Dimension> HostRead for ArrayView<'_, T, D> {
    fn kind(&self) -> Kind {
        T::KIND
    }

    fn extents(&self) -> &[usize] {
        self.shape()
    }

    fn pack(&self, bytes: &mut [u8]) {
        pack(self, bytes);
    }

    fn to_host(&self) -> HostArray {
        HostArray::new(self.as_standard_layout().into_owned())
    }
}

impl<T: Tagged, D: Dimension> HostWrite for ArrayViewMut<'_, T, D> {
    fn extents(&self) -> &[usize] {
        self.shape()
    }

    fn unpack(&mut self, bytes: &[u8]) {
        let packed =
            ArrayView::from_shape(self.raw_dim(), stored::<T>(bytes)).expect("sized by the caller");
        Zip::from(self)
            .and(packed)
            .for_each(|to, &from| *to = T::from_stored(from));
    }

    fn receive(&mut self, array: HostArray) {
        self.assign(&<T as Tagged>::restore(array));
    }
}

impl HostRead for HostArray {
    fn kind(&self) -> Kind {
        Self::kind(self)
    }

    fn extents(&self) -> &[usize] {
        with_array!(self, array => array.shape())
    }

    fn pack(&self, bytes: &mut [u8]) {
        with_array!(self, array => pack(array, bytes));
    }

    fn to_host(&self) -> HostArray {
        self.clone()
    }
}
