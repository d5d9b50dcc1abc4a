//! The blocks for fixed-shape decoding, and the Llama that is built from them.

/// Runs each function of a device as a test on the CPU, and as another on a GPU.
macro_rules! on_each_device {
    ($($name:ident),* $(,)?) => {
        mod cpu {$(
            #[test]
            fn $name() -> anyhow::Result<()> {
                super::$name(&candle_core::Device::Cpu)
            }
        )*}

        #[cfg(feature = "cuda")]
        mod gpu {$(
            #[test]
            #[ignore = "needs a GPU"]
            fn $name() -> anyhow::Result<()> {
                super::$name(&crate::support::gpu()?)
            }
        )*}
    };
}

mod cache;
mod checkpoint;
mod generator;
mod linear;
mod llama;
mod sampler;

use anyhow::{Result, ensure};
use candle_core::{DType, Tensor};

const FLOATS: [DType; 3] = [DType::F32, DType::F16, DType::BF16];

fn values(tensor: &Tensor) -> Result<Vec<f32>> {
    Ok(tensor.to_dtype(DType::F32)?.flatten_all()?.to_vec1()?)
}

/// Allows a few roundings to the type of `actual`, at the size of the largest value.
fn ensure_close(actual: &Tensor, expected: &[f32]) -> Result<()> {
    let unit = match actual.dtype() {
        DType::BF16 => 1e-2,
        DType::F16 => 2e-3,
        _ => 2e-5,
    };
    let limit = unit * expected.iter().fold(0.0, |most, x| x.abs().max(most));
    let found = values(actual)?;
    ensure!(
        found.len() == expected.len(),
        "{actual:?} has the wrong size"
    );
    for (index, (found, expected)) in found.into_iter().zip(expected).enumerate() {
        let is_close = (found - expected).abs() <= limit || found.is_nan() && expected.is_nan();
        ensure!(
            is_close,
            "{actual:?} has {found} at {index}, not {expected}"
        );
    }
    Ok(())
}

#[track_caller]
fn assert_refused<T>(result: cuda_graph_candle::Result<T>, words: &str) {
    let message = result.err().map(|error| error.to_string());
    let has_words = message.as_ref().is_some_and(|text| text.contains(words));
    assert!(has_words, "expected {words:?}, but got {message:?}");
}
