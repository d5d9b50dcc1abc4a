//! Tensors that depend only on a seed or a name.

use std::hash::{DefaultHasher, Hash, Hasher};

use candle_core::{DType, Device, Result, Shape, Tensor};
use candle_nn::var_builder::SimpleBackend;
use candle_nn::{Init, VarBuilder};
use fastrand::Rng;

/// A larger tensor repeats after this many values, which the device does much faster than the host
/// could draw them. It is a prime above any number of rows, so that no two rows are equal.
const PERIOD: usize = 262_139;

/// Gives any model whatever weights it asks for, scaled so that activations stay near 1.
pub fn weights(dtype: DType, device: &Device) -> VarBuilder<'static> {
    VarBuilder::from_backend(Box::new(Seeded { rounded_to: None }), dtype, device.clone())
}

/// The very values of the [`weights`] of type `narrow`, in a wider type.
pub fn widened_weights(narrow: DType, wide: DType, device: &Device) -> VarBuilder<'static> {
    let rounded_to = Some(narrow);
    VarBuilder::from_backend(Box::new(Seeded { rounded_to }), wide, device.clone())
}

/// Values with mean 0 and variance 1.
pub fn noise(seed: u64, shape: impl Into<Shape>, dtype: DType, device: &Device) -> Result<Tensor> {
    uniform(seed, shape.into(), (0.0, 1.0), dtype, device)
}

/// Token ids below `vocabulary`.
pub fn tokens(
    seed: u64,
    (rows, length): (usize, usize),
    vocabulary: usize,
    device: &Device,
) -> Result<Tensor> {
    let mut rng = Rng::with_seed(seed);
    let ids = (0..rows * length).map(|_| rng.u32(..vocabulary as u32));
    Tensor::from_vec(ids.collect(), (rows, length), device)
}

/// An attention mask in which up to half of each row is padding.
pub fn padding_mask(seed: u64, (rows, length): (usize, usize), device: &Device) -> Result<Tensor> {
    let mut rng = Rng::with_seed(seed);
    let mask = (0..rows).flat_map(|_| {
        let used = rng.usize(length.div_ceil(2)..=length);
        (0..length).map(move |position| u32::from(position < used))
    });
    Tensor::from_vec(mask.collect(), (rows, length), device)
}

fn uniform(
    seed: u64,
    shape: Shape,
    (mean, deviation): (f32, f32),
    dtype: DType,
    device: &Device,
) -> Result<Tensor> {
    let (mut rng, count) = (Rng::with_seed(seed), shape.elem_count());
    let width = deviation * 12_f32.sqrt();
    let values = (0..count.min(PERIOD)).map(|_| mean + width * (rng.f32() - 0.5));
    let values = Tensor::from_iter(values, device)?.to_dtype(dtype)?;
    if count <= PERIOD {
        return values.reshape(shape);
    }
    let tiled = values
        .broadcast_left(count.div_ceil(PERIOD))?
        .flatten_all()?;
    tiled
        .narrow(0, 0, count)?
        .force_contiguous()?
        .reshape(shape)
}

struct Seeded {
    rounded_to: Option<DType>,
}

impl SimpleBackend for Seeded {
    fn get(
        &self,
        shape: Shape,
        name: &str,
        _: Init,
        dtype: DType,
        device: &Device,
    ) -> Result<Tensor> {
        let distribution = match shape.dims() {
            // A norm's scale, or its variance, which has to be positive.
            [_] if name.ends_with("weight") || name.ends_with("running_var") => (1.0, 0.1),
            [] | [_] => (0.0, 0.1),
            [_, fan_in @ ..] => (0.0, (fan_in.iter().product::<usize>() as f32).powf(-0.5)),
        };
        let mut seed = DefaultHasher::new();
        name.hash(&mut seed);
        let drawn_as = self.rounded_to.unwrap_or(dtype);
        uniform(seed.finish(), shape, distribution, drawn_as, device)?.to_dtype(dtype)
    }

    fn get_unchecked(&self, name: &str, _: DType, _: &Device) -> Result<Tensor> {
        candle_core::bail!("cannot make up `{name}` without its shape")
    }

    /// Models also ask this about prefixes and older names, to learn a checkpoint's layout.
    fn contains_tensor(&self, name: &str) -> bool {
        name.ends_with("weight") || name.ends_with("bias")
    }
}
