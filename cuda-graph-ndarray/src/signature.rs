//! What a pipeline takes and gives: traced arrays, and the real arrays that stand for them in a run.

use cuda_graph_compiler::element::Kind;
use cuda_graph_compiler::host::{HostArray, HostRead, HostWrite};
use ndarray::{Array, ArrayBase, ArrayRef, ArrayViewMut, Data, DataMut, Dimension, Ix0, aview0};

use crate::device_array::{DeviceArray, Resident};
use crate::element::Element;
use crate::trace::{Handle, Traced};

/// A [`Traced`] array, or a tuple of up to eight `Arrays`.
///
/// This is the form of a pipeline's inputs and outputs, a loop's state and a branch's result.
#[expect(private_bounds, reason = "sealed")]
pub trait Arrays: Flatten<Self::Host, Self::Device> {
    /// The same form with [`Array`]s.
    type Host;
    /// The same form with [`DeviceArray`]s.
    type Device;
    /// The same form with one more axis on each array, as [`scan`](crate::Tracer::scan) records it.
    type Stacked: Arrays;
}

/// What a run accepts for the traced arrays `A`. For a `Traced<T, D>` that is:
///
/// - any ndarray array or view of `T` and `D`, in any layout, or a reference to one;
/// - a `&DeviceArray<T, D>`;
/// - a plain `T`, if `D` is [`type@Ix0`].
///
/// For a tuple it is a tuple of these, in any mix.
#[expect(private_bounds, reason = "sealed")]
pub trait Input<A>: Sources<A> {}

/// What [`run_into`](crate::Pipeline::run_into) can fill with the traced arrays `A`.
///
/// For a `Traced<T, D>` that is a mutable ndarray array or view of any layout, or a
/// `&mut DeviceArray<T, D>`. For a tuple it is a tuple of these, in any mix.
#[expect(private_bounds, reason = "sealed")]
pub trait Output<A>: Sinks<A> {}

pub(crate) enum Source<'a> {
    Host(Box<dyn HostRead + 'a>),
    Device(&'a Resident),
}

pub(crate) enum Sink<'a> {
    /// The run returns a new host array.
    New,
    Host(Box<dyn HostWrite + 'a>),
    Device(&'a mut Resident),
}

impl Source<'_> {
    pub(crate) fn shape(&self) -> &[usize] {
        match self {
            Self::Host(array) => array.extents(),
            Self::Device(array) => &array.shape,
        }
    }

    pub(crate) fn resident(&self) -> Option<&Resident> {
        match self {
            Self::Host(_) => None,
            Self::Device(array) => Some(array),
        }
    }
}

impl Sink<'_> {
    pub(crate) fn shape(&self) -> Option<&[usize]> {
        match self {
            Self::New => None,
            Self::Host(array) => Some(array.extents()),
            Self::Device(array) => Some(&array.shape),
        }
    }

    pub(crate) fn resident(&self) -> Option<&Resident> {
        match self {
            Self::New | Self::Host(_) => None,
            Self::Device(array) => Some(array),
        }
    }
}

/// Converts between a nest of tuples and the flat list of its arrays.
pub(crate) trait Flatten<Host, Device>: Sized {
    fn kinds() -> Vec<Kind>;
    fn handles(&self) -> Vec<&Handle>;
    fn from_handles(arrays: &mut dyn Iterator<Item = Handle>) -> Self;
    fn host(arrays: &mut dyn Iterator<Item = HostArray>) -> Host;
    fn device(arrays: &mut dyn Iterator<Item = Resident>) -> Device;
}

/// It is generic, like [`Sinks`], since otherwise another crate could implement `Input` for a type
/// of its own.
pub(crate) trait Sources<A> {
    fn sources(&self) -> Vec<Source<'_>>;
}

pub(crate) trait Sinks<A> {
    fn sinks(&mut self) -> Vec<Sink<'_>>;
}

fn next<T>(arrays: &mut dyn Iterator<Item = T>) -> T {
    arrays.next().expect("the list was made from the same type")
}

impl<T: Element, D: Dimension> Arrays for Traced<T, D> {
    type Host = Array<T, D>;
    type Device = DeviceArray<T, D>;
    type Stacked = Traced<T, D::Larger>;
}

impl<T: Element, D: Dimension> Flatten<Array<T, D>, DeviceArray<T, D>> for Traced<T, D> {
    fn kinds() -> Vec<Kind> {
        vec![T::KIND]
    }

    fn handles(&self) -> Vec<&Handle> {
        vec![&self.handle]
    }

    fn from_handles(arrays: &mut dyn Iterator<Item = Handle>) -> Self {
        Self::new(next(arrays))
    }

    fn host(arrays: &mut dyn Iterator<Item = HostArray>) -> Array<T, D> {
        T::typed(next(arrays))
    }

    fn device(arrays: &mut dyn Iterator<Item = Resident>) -> DeviceArray<T, D> {
        DeviceArray::new(next(arrays))
    }
}

macro_rules! inputs {
    ($([$($generics:tt)*] $type:ty, $dim:ty, |$this:ident| $source:expr;)*) => {$(
        impl<T: Element, $($generics)*> Input<Traced<T, $dim>> for $type {}

        impl<T: Element, $($generics)*> Sources<Traced<T, $dim>> for $type {
            fn sources(&self) -> Vec<Source<'_>> {
                let $this = self;
                vec![$source]
            }
        }
    )*};
}

inputs! {
    [] T, Ix0, |scalar| Source::Host(T::reader(aview0(scalar)));
    [D: Dimension, S: Data<Elem = T>] ArrayBase<S, D>, D, |array| Source::Host(T::reader(array.view()));
    [D: Dimension, S: Data<Elem = T>] &ArrayBase<S, D>, D, |array| Source::Host(T::reader(array.view()));
    [D: Dimension] &ArrayRef<T, D>, D, |array| Source::Host(T::reader(array.view()));
    [D: Dimension] &DeviceArray<T, D>, D, |array| Source::Device(&array.resident);
}

macro_rules! outputs {
    ($([$($generics:tt)*] $type:ty, |$this:ident| $sink:expr;)*) => {$(
        impl<T: Element, D: Dimension, $($generics)*> Output<Traced<T, D>> for $type {}

        impl<T: Element, D: Dimension, $($generics)*> Sinks<Traced<T, D>> for $type {
            fn sinks(&mut self) -> Vec<Sink<'_>> {
                let $this = self;
                vec![$sink]
            }
        }
    )*};
}

outputs! {
    [] ArrayViewMut<'_, T, D>, |array| Sink::Host(T::writer(array.view_mut()));
    [S: DataMut<Elem = T>] &mut ArrayBase<S, D>, |array| Sink::Host(T::writer(array.view_mut()));
    [] &mut ArrayRef<T, D>, |array| Sink::Host(T::writer(array.view_mut()));
    [] &mut DeviceArray<T, D>, |array| Sink::Device(&mut array.resident);
}

macro_rules! tuple {
    ($($traced:ident $real:ident $index:tt),*) => {
        impl<$($traced: Arrays),*> Arrays for ($($traced,)*) {
            type Host = ($($traced::Host,)*);
            type Device = ($($traced::Device,)*);
            type Stacked = ($($traced::Stacked,)*);
        }

        impl<$($traced: Arrays),*> Flatten<($($traced::Host,)*), ($($traced::Device,)*)> for ($($traced,)*) {
            fn kinds() -> Vec<Kind> {
                [$($traced::kinds()),*].concat()
            }

            fn handles(&self) -> Vec<&Handle> {
                [$(self.$index.handles()),*].concat()
            }

            fn from_handles(arrays: &mut dyn Iterator<Item = Handle>) -> Self {
                ($($traced::from_handles(arrays),)*)
            }

            fn host(arrays: &mut dyn Iterator<Item = HostArray>) -> ($($traced::Host,)*) {
                ($($traced::host(arrays),)*)
            }

            fn device(arrays: &mut dyn Iterator<Item = Resident>) -> ($($traced::Device,)*) {
                ($($traced::device(arrays),)*)
            }
        }

        impl<$($traced, $real: Input<$traced>),*> Input<($($traced,)*)> for ($($real,)*) {}

        impl<$($traced, $real: Sources<$traced>),*> Sources<($($traced,)*)> for ($($real,)*) {
            fn sources(&self) -> Vec<Source<'_>> {
                [$(self.$index.sources()),*].into_iter().flatten().collect()
            }
        }

        impl<$($traced, $real: Output<$traced>),*> Output<($($traced,)*)> for ($($real,)*) {}

        impl<$($traced, $real: Sinks<$traced>),*> Sinks<($($traced,)*)> for ($($real,)*) {
            fn sinks(&mut self) -> Vec<Sink<'_>> {
                [$(self.$index.sinks()),*].into_iter().flatten().collect()
            }
        }
    };
}

tuple!(A0 R0 0);
tuple!(A0 R0 0, A1 R1 1);
tuple!(A0 R0 0, A1 R1 1, A2 R2 2);
tuple!(A0 R0 0, A1 R1 1, A2 R2 2, A3 R3 3);
tuple!(A0 R0 0, A1 R1 1, A2 R2 2, A3 R3 3, A4 R4 4);
tuple!(A0 R0 0, A1 R1 1, A2 R2 2, A3 R3 3, A4 R4 4, A5 R5 5);
tuple!(A0 R0 0, A1 R1 1, A2 R2 2, A3 R3 3, A4 R4 4, A5 R5 5, A6 R6 6);
tuple!(A0 R0 0, A1 R1 1, A2 R2 2, A3 R3 3, A4 R4 4, A5 R5 5, A6 R6 6, A7 R7 7);
