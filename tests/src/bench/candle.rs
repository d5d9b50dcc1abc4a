//! Stock candle models with seeded weights, eagerly and through the runners.

mod capture;
mod cold;
mod decode;
mod forward;
mod generate;
mod hooks;
mod optimized;

pub use hooks::serve;

use self::forward::Runners;
use self::generate::Read;
use super::Case;
use crate::models::configs;

pub(super) const CASES: &[Case] = &[
    Case::optimized("minilm-1x32", || {
        forward::minilm((1, 32), 300, Runners::Both)
    }),
    Case::optimized("minilm-32x128", || {
        forward::minilm((32, 128), 40, Runners::Graphed)
    }),
    Case::optimized(cold::NAME, cold::minilm),
    Case::new("minilm-lengths", capture::lengths),
    Case::new("capture-broadcasts", capture::broadcasts),
    Case::optimized("resnet18-1", forward::resnet18),
    Case::optimized("modernbert-1x128", forward::modernbert),
    Case::optimized("vit-1", forward::vit),
    Case::new("smollm-stock", || {
        generate::llama(&configs::smollm(), Read::Later)
    }),
    Case::new("llama1b-stock", || {
        generate::llama(&configs::llama1b(), Read::Later)
    }),
    Case::optimized("smollm-chat", || {
        generate::llama(&configs::smollm(), Read::AtOnce)
    }),
    Case::optimized("llama1b-chat", || {
        generate::llama(&configs::llama1b(), Read::AtOnce)
    }),
    Case::new("llama1b-q4-chat", || {
        generate::quantized_llama(&configs::llama1b())
    }),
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
