//! The forms in which a step can return tensors.

use candle_core::Tensor;

/// What a [`Graphed`](crate::Graphed) step returns: a tensor, nothing, an array or `Vec` of
/// tensors, or a tuple of two to four.
#[expect(private_bounds, reason = "sealed")]
pub trait Outputs: Flatten {}

impl<T: Flatten> Outputs for T {}

pub(crate) trait Flatten: Sized {
    fn flatten(self) -> Vec<Tensor>;
    /// `None` if there are not as many as `flatten` gives.
    fn rebuild(tensors: Vec<Tensor>) -> Option<Self>;
}

impl Flatten for Vec<Tensor> {
    fn flatten(self) -> Self {
        self
    }

    fn rebuild(tensors: Self) -> Option<Self> {
        Some(tensors)
    }
}

impl<const N: usize> Flatten for [Tensor; N] {
    fn flatten(self) -> Vec<Tensor> {
        self.into()
    }

    fn rebuild(tensors: Vec<Tensor>) -> Option<Self> {
        tensors.try_into().ok()
    }
}

macro_rules! flatten {
    ($($type:ty: $pattern:tt => [$($name:ident),*];)*) => {$(
        impl Flatten for $type {
            fn flatten(self) -> Vec<Tensor> {
                let $pattern = self;
                vec![$($name),*]
            }

            fn rebuild(tensors: Vec<Tensor>) -> Option<Self> {
                let [$($name),*] = tensors.try_into().ok()?;
                Some($pattern)
            }
        }
    )*};
}

flatten! {
    (): () => [];
    Tensor: a => [a];
    (Tensor, Tensor): (a, b) => [a, b];
    (Tensor, Tensor, Tensor): (a, b, c) => [a, b, c];
    (Tensor, Tensor, Tensor, Tensor): (a, b, c, d) => [a, b, c, d];
}
