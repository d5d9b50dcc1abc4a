//! Reductions and matrix products.

use cuda_graph_compiler::element::{Kind, Scalar};
use cuda_graph_compiler::program::{Binary, Compare, Function, Op, Reduction, Value};
use ndarray::linalg::Dot;
use ndarray::{Axis, Dimension, Ix0, Ix1, Ix2, Ix3, Ix4, IxDyn};

use super::builder::{Builder, Built};
use super::{Traced, shape};
use crate::element::{Float, Number};
use crate::error::Problem;

macro_rules! reductions {
    ($element:ty: $($(#[$doc:meta])* $whole:ident $(/ $along:ident)? => $reduction:ident,)*) => {$(
        reductions!(@whole $element, $(#[$doc])* $whole, $reduction);
        $(
            #[doc = concat!("[`", stringify!($whole), "`](Self::", stringify!($whole), ") along `axis`, which the result lacks.")]
            #[track_caller]
            pub fn $along(&self, axis: Axis) -> Traced<$element, D::Smaller> {
                self.derive(stringify!($along), |builder, value| {
                    builder.reduce(Reduction::$reduction, value, Some(axis.index()))
                })
            }
        )?
    )*};
    (@whole $element:ty, $(#[$doc:meta])* $name:ident, $reduction:ident) => {
        $(#[$doc])*
        #[track_caller]
        pub fn $name(&self) -> Traced<$element, Ix0> {
            self.derive(stringify!($name), |builder, value| builder.reduce(Reduction::$reduction, value, None))
        }
    };
}

impl<T: Number, D: Dimension> Traced<T, D> {
    reductions! { T:
        /// The sum of all elements, or 0 if there are none.
        sum / sum_axis => Sum,
        /// The least element, or NaN if any is. An empty array is an error.
        min / min_axis => Min,
        /// The greatest element, or NaN if any is. An empty array is an error.
        max / max_axis => Max,
    }

    /// The position of the least element in row-major order. It is that of the first if there are
    /// several, and of the first NaN if there is one. An empty array is an error.
    #[track_caller]
    pub fn argmin(&self) -> Traced<i32, Ix0> {
        self.derive("argmin", |builder, value| {
            builder.locate(Reduction::Min, value, None)
        })
    }

    /// Like [`argmin`](Self::argmin), for the greatest element.
    #[track_caller]
    pub fn argmax(&self) -> Traced<i32, Ix0> {
        self.derive("argmax", |builder, value| {
            builder.locate(Reduction::Max, value, None)
        })
    }

    /// [`argmin`](Self::argmin) along `axis`, which the result lacks.
    #[track_caller]
    pub fn argmin_axis(&self, axis: Axis) -> Traced<i32, D::Smaller> {
        self.derive("argmin_axis", |builder, value| {
            builder.locate(Reduction::Min, value, Some(axis.index()))
        })
    }

    /// [`argmax`](Self::argmax) along `axis`, which the result lacks.
    #[track_caller]
    pub fn argmax_axis(&self, axis: Axis) -> Traced<i32, D::Smaller> {
        self.derive("argmax_axis", |builder, value| {
            builder.locate(Reduction::Max, value, Some(axis.index()))
        })
    }

    /// The sums so far along `axis`, each including its own element.
    #[track_caller]
    pub fn cumsum(&self, axis: Axis) -> Self {
        self.derive("cumsum", |builder, source| {
            let (axis, shape) = (axis.index(), builder.shape(source));
            shape::check_axis(&shape, axis)?;
            Ok(builder.push(Op::Cumsum { source, axis }, T::KIND, shape))
        })
    }
}

impl<D: Dimension> Traced<bool, D> {
    reductions! { bool:
        /// Whether some element is true.
        any => Max,
        /// Whether no element is false.
        all => Min,
    }
}

impl<T: Float, D: Dimension> Traced<T, D> {
    reductions! { T:
        /// The arithmetic mean of all elements, or NaN if there are none.
        mean / mean_axis => Mean,
    }

    /// The product of two matrices, a matrix and a vector in either order, or two vectors.
    ///
    /// Arrays with more axes are batches of matrices in their last two, as for NumPy's `matmul`.
    /// The leading axes broadcast, and the other factor may be a single matrix.
    ///
    /// On a GPU, cuBLAS computes products with a matrix. That of two vectors is a fused sum.
    #[track_caller]
    pub fn dot<R>(&self, other: &R) -> <Self as Dot<R>>::Output
    where
        Self: Dot<R>,
    {
        Dot::dot(self, other)
    }
}

macro_rules! products {
    ($($left:ty, $right:ty => $output:ty;)*) => {$(
        impl<T: Float> Dot<Traced<T, $right>> for Traced<T, $left> {
            type Output = Traced<T, $output>;

            #[track_caller]
            fn dot(&self, other: &Traced<T, $right>) -> Self::Output {
                self.combine("dot", other.term(), Builder::dot)
            }
        }
    )*};
}

products! {
    Ix1, Ix1 => Ix0;
    Ix1, Ix2 => Ix1;
    Ix2, Ix1 => Ix1;
    Ix2, Ix2 => Ix2;
    Ix2, Ix3 => Ix3;
    Ix2, Ix4 => Ix4;
    Ix3, Ix2 => Ix3;
    Ix3, Ix3 => Ix3;
    Ix4, Ix2 => Ix4;
    Ix4, Ix4 => Ix4;
    IxDyn, IxDyn => IxDyn;
}

impl Builder {
    /// The first position of the extreme that `reduction` finds.
    fn locate(&mut self, reduction: Reduction, source: Value, axis: Option<usize>) -> Built {
        let mut extreme = self.reduce(reduction, source, axis)?;
        let mut shape = self.shape(source);
        if let Some(axis) = axis {
            extreme = self.insert_axis(extreme, axis)?;
            shape.drain(..axis);
            shape[1..].fill(1);
        }
        let positions = self.iota(Kind::I32, &shape)?;
        if i32::try_from(self.program[positions].len()).is_err() {
            return Err(Problem::TooLarge);
        }
        let is_extreme = self.compare(Compare::Eq, source, extreme)?;
        let is_nan = self.compare(Compare::Ne, source, source)?;
        let is_found = self.binary(Binary::Max, is_extreme, is_nan)?;
        let nowhere = self.literal(Scalar::I32(i32::MAX));
        let found = self.map(Function::Select, Kind::I32, &[is_found, positions, nowhere])?;
        self.reduce(Reduction::Min, found, axis)
    }
}
