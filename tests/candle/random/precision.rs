//! How exactly a program computes, so that one interpreter also gives its reference.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use candle_core::{DType, Result, Tensor};
use cuda_graph_tests::models::noise;

#[derive(Clone, Copy, Debug)]
pub enum Precision {
    /// In f32, and in the narrower types that instructions name.
    Plain,
    /// All in f64. Such a program cannot draw random numbers.
    Exact,
    /// The same, with an error of a few roundings wherever a plain program rounds. Its distance from
    /// the exact result shows how much the program amplifies them. The number seeds the errors.
    Perturbed(u32),
}

impl Precision {
    /// The type of the registers.
    pub fn dtype(self) -> DType {
        match self {
            Self::Plain => DType::F32,
            Self::Exact | Self::Perturbed(_) => DType::F64,
        }
    }
}

/// The largest relative error of one rounding to `dtype`.
pub fn rounding(dtype: DType) -> f64 {
    let digits = match dtype {
        DType::BF16 => 8,
        DType::F16 => 11,
        DType::F32 => 24,
        _ => panic!("no test rounds to {dtype:?}"),
    };
    0.5_f64.powi(digits)
}

/// Applies a precision. Its clones share one sequence of errors.
#[derive(Clone)]
pub struct Rounder {
    precision: Precision,
    errors_made: Arc<AtomicU64>,
}

impl Rounder {
    pub fn new(precision: Precision) -> Self {
        Self {
            precision,
            errors_made: Arc::default(),
        }
    }

    pub fn dtype(&self) -> DType {
        self.precision.dtype()
    }

    /// Marks a value that a plain program has rounded to f32.
    pub fn round(&self, x: Tensor) -> Result<Tensor> {
        self.round_like(x, DType::F32)
    }

    /// Marks a value that a plain program rounds as coarsely as `dtype` does.
    pub fn round_like(&self, x: Tensor, dtype: DType) -> Result<Tensor> {
        let Precision::Perturbed(seed) = self.precision else {
            return Ok(x);
        };
        let seed = u64::from(seed) << 32 | self.errors_made.fetch_add(1, Ordering::Relaxed);
        // Equal elements round alike, so a part of the error is common to all.
        let common = if fastrand::Rng::with_seed(seed).bool() {
            1.0
        } else {
            -1.0
        };
        let errors = (noise(seed, x.shape(), DType::F64, x.device())? + common)?;
        x * errors.affine(2.0 * rounding(dtype), 1.0)?
    }

    /// The error of a sum goes with the size of its terms, even where they cancel.
    pub fn sum_all(&self, x: &Tensor) -> Result<Tensor> {
        if !matches!(self.precision, Precision::Perturbed(_)) {
            return x.sum_all();
        }
        let errors = (self.round(x.abs()?)? - x.abs()?)?;
        (x + errors * 2.0)?.sum_all()
    }

    /// Casts to `dtype`, if the program is plain.
    pub fn cast(&self, x: &Tensor, dtype: DType) -> Result<Tensor> {
        match self.precision {
            Precision::Plain => x.to_dtype(dtype),
            // A cast makes a new tensor, which later writes to `x` do not reach.
            _ => self.round_like(x.force_contiguous()?, dtype),
        }
    }
}
