//! The numbers that programs work on.

use std::collections::HashMap;

use candle_core::DType::{self, BF16, F16, F32, F64, I64, U8, U32};
use candle_core::{Device, Result, Tensor};
use fastrand::Rng;

use super::LARGEST;

pub(super) const DTYPES: [DType; 7] = [F32, F16, BF16, F64, U8, U32, I64];
/// The floats from here on are small, so that products with them stay near 1.
pub(super) const SMALL: usize = 4 * LARGEST;

/// A long vector of each type, of which programs use slices.
#[derive(Debug)]
pub struct Weights {
    pub(super) device: Device,
    /// Whether f64 stands in for every type.
    pub(super) is_wide: bool,
    vectors: HashMap<DType, Tensor>,
}

impl Weights {
    /// Runs no kernel on `device`.
    pub fn new(device: &Device) -> Result<Self> {
        Self::on(device, false)
    }

    /// The same numbers in f64, on the CPU.
    pub fn wide() -> Result<Self> {
        Self::on(&Device::Cpu, true)
    }

    fn on(device: &Device, is_wide: bool) -> Result<Self> {
        let mut weights = Self {
            device: device.clone(),
            is_wide,
            vectors: HashMap::new(),
        };
        for dtype in DTYPES {
            let small = numbers(1, 2 * SMALL, dtype)
                .into_iter()
                .map(|number| number / 8.0);
            let all = numbers(0, SMALL, dtype).into_iter().chain(small).collect();
            let vector = weights.upload(all, &[3 * SMALL], dtype)?;
            weights.vectors.insert(dtype, vector);
        }
        Ok(weights)
    }

    /// The type that stands for `dtype`.
    pub(super) fn stored(&self, dtype: DType) -> DType {
        if self.is_wide { F64 } else { dtype }
    }

    /// Rounds the numbers to `dtype` on the host.
    pub(super) fn upload(
        &self,
        numbers: Vec<f64>,
        shape: &[usize],
        dtype: DType,
    ) -> Result<Tensor> {
        let rounded = Tensor::from_vec(numbers, shape, &Device::Cpu)?.to_dtype(dtype)?;
        rounded
            .to_dtype(self.stored(dtype))?
            .to_device(&self.device)
    }

    pub(super) fn random(&self, seed: u64, shape: &[usize], dtype: DType) -> Result<Tensor> {
        self.upload(numbers(seed, shape.iter().product(), dtype), shape, dtype)
    }

    pub(super) fn slice(&self, offset: usize, shape: &[usize], dtype: DType) -> Result<Tensor> {
        self.vectors[&dtype]
            .narrow(0, offset, shape.iter().product())?
            .reshape(shape)
    }
}

/// Integers are few, so that they are often equal or zero.
fn numbers(seed: u64, count: usize, dtype: DType) -> Vec<f64> {
    let mut rng = Rng::with_seed(seed);
    let draw = |_| match dtype {
        U8 | U32 => rng.u8(..6).into(),
        I64 => rng.i8(-3..6).into(),
        _ => 4.0 * rng.f64() - 2.0,
    };
    (0..count).map(draw).collect()
}
