//! Stock candle models with seeded weights, eagerly and through the runners.

mod decode;
mod forward;
mod generate;
mod hooks;

pub use hooks::serve;

use super::Case;
use crate::models::configs;

pub(super) const CASES: &[Case] = &[
    Case::new("minilm-1x32", || forward::minilm((1, 32), 300)),
    Case::new("minilm-32x128", || forward::minilm((32, 128), 40)),
    Case::new("resnet18-1", forward::resnet18),
    Case::new("modernbert-1x128", forward::modernbert),
    Case::new("smollm-stock", || generate::llama(&configs::smollm())),
    Case::new("llama1b-stock", || generate::llama(&configs::llama1b())),
    Case::new("smollm-decode", || {
        decode::llama(&configs::smollm(), 1, 256)
    }),
    Case::new("llama1b-decode", || {
        decode::llama(&configs::llama1b(), 1, 256)
    }),
    Case::new("smollm-decode-4096", || {
        decode::llama(&configs::smollm(), 1, 4096)
    }),
    Case::new("llama1b-decode-4096", || {
        decode::llama(&configs::llama1b(), 1, 4096)
    }),
    Case::new("smollm-decode-b8", || {
        decode::llama(&configs::smollm(), 8, 256)
    }),
    Case::new("llama1b-decode-b8", || {
        decode::llama(&configs::llama1b(), 8, 256)
    }),
    Case::new("smollm-products", || {
        decode::products(&configs::smollm(), 1)
    }),
    Case::new("llama1b-products", || {
        decode::products(&configs::llama1b(), 1)
    }),
    Case::new("smollm-products-b8", || {
        decode::products(&configs::smollm(), 8)
    }),
    Case::new("llama1b-products-b8", || {
        decode::products(&configs::llama1b(), 8)
    }),
    Case::new("hooks-overhead", hooks::overhead),
];
