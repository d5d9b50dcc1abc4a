//! Stock models, each bit-equal to eager through the runner that it needs.

pub mod check;
pub mod models;

use candle_core::DType::{BF16, F16, F32};
use candle_core::Device;
use candle_core::quantized::GgmlDType::{Q4_0, Q4K, Q8_0};

/// Each row is a GPU test, and a CPU test of its first dtype that keeps the row itself in order.
macro_rules! matrix {
    ($($(#[$cpu:meta])* $model:ident: $dtypes:expr;)*) => {$(
        mod $model {
            use super::*;

            #[test]
            #[ignore = "needs a GPU"]
            fn on_the_gpu() -> anyhow::Result<()> {
                run(&Device::new_cuda(0)?, $dtypes.len())
            }

            #[test]
            $(#[$cpu])*
            fn on_the_cpu() -> anyhow::Result<()> {
                run(&Device::Cpu, 1)
            }

            fn run(device: &Device, dtypes: usize) -> anyhow::Result<()> {
                check::each(stringify!($model), &$dtypes[..dtypes], |label, dtype| {
                    models::$model(&check::SameBits(label), dtype, device)
                })
            }
        }
    )*};
}

// A dtype is missing only where eager candle lacks it. The largest models are too slow on a CPU
// without optimisation. `optimized::matrix` has the same rows.
matrix! {
    // Its mask multiplies 0 by `f32::MIN`, which is infinite in both half types.
    bert: [F32];
    // Its masks are always f32.
    modernbert: [F32];
    t5: [F32, F16, BF16];
    // Its sinusoids and its mask are always f32.
    whisper: [F32];
    #[cfg(not(debug_assertions))]
    resnet: [F32, F16, BF16];
    vit: [F32, F16, BF16];
    #[cfg(not(debug_assertions))]
    unet: [F32, F16, BF16];
    llama: [F32, F16, BF16];
    // Its activations are always f32, so the weights' format varies instead.
    #[cfg(not(debug_assertions))]
    quantized_llama: [Q4_0, Q8_0, Q4K];
    qwen3: [F32, F16, BF16];
    // Its routing weights are always f32.
    mixtral: [F32];
}
