//! How each model of the matrix is called.

use anyhow::Result;
use candle_core::quantized::GgmlDType;
use candle_core::{DType, Device, Module, Tensor};
use candle_transformers::models::stable_diffusion::unet_2d::UNet2DConditionModel;
use candle_transformers::models::{
    bert, llama, mixtral, modernbert, qwen3, resnet, t5, vit, whisper,
};
use cuda_graph_tests::models::configs::{self, VOCABULARY};
use cuda_graph_tests::models::{self, padding_mask, tokens};

use super::check::{Check, STEPS, steps};

const CLASSES: usize = 40;

/// Each step's tokens and position: a prompt, then single tokens, and near the end several again.
fn script(device: &Device) -> Result<Vec<(Tensor, usize)>> {
    let mut position = 0;
    steps(|index| {
        let length = match index {
            0 => 5,
            _ if index == STEPS - 2 => 12,
            _ => 1,
        };
        let ids = tokens(index as u64, (1, length), VOCABULARY, device)?;
        position += length;
        Ok((ids, position - length))
    })
}

pub fn bert(check: &impl Check, dtype: DType, device: &Device) -> Result<()> {
    let model = bert::BertModel::load(check.weights(dtype, device), &configs::small_bert())?;
    let shape = (2, 16);
    let inputs = |seed| {
        Ok([
            tokens(seed, shape, VOCABULARY, device)?,
            tokens(!seed, shape, 2, device)?,
            padding_mask(seed, shape, device)?,
        ])
    };
    check.graphed(device, inputs, |[ids, types, mask]| {
        model.forward(ids, types, Some(mask))
    })
}

pub fn modernbert(check: &impl Check, dtype: DType, device: &Device) -> Result<()> {
    let (weights, config) = (check.weights(dtype, device), configs::small_modernbert());
    let model = check.prepare(|| modernbert::ModernBert::load(weights, &config))?;
    // The local mask is uploaded by every call, and at this length it is large.
    let shape = (1, if cfg!(feature = "cuda") { 128 } else { 24 });
    let inputs = |seed| {
        let ids = tokens(seed, shape, VOCABULARY, device)?;
        Ok([ids, padding_mask(seed, shape, device)?])
    };
    check.graphed(device, inputs, |[ids, mask]| model.forward(ids, mask))
}

pub fn t5(check: &impl Check, dtype: DType, device: &Device) -> Result<()> {
    let load =
        || t5::T5ForConditionalGeneration::load(check.weights(dtype, device), &configs::small_t5());
    let text = |seed| Ok([tokens(seed, (1, 12), VOCABULARY, device)?]);
    let mut model = load()?;
    let encoder = check.graphed(device, text, |[ids]| model.encode(ids));

    let [ids] = text(0)?;
    let encoded = &check.prepare(|| model.encode(&ids))?;
    // One token at a time, since the mask for several is always f32.
    let ids = &steps(|index| Ok(tokens(index as u64, (1, 1), VOCABULARY, device)?))?;
    let decoder = check.stepped(device, || {
        let mut model = load()?;
        Ok(move |index: usize| model.decode(&ids[index], encoded))
    });
    both(encoder, decoder)
}

pub fn whisper(check: &impl Check, dtype: DType, device: &Device) -> Result<()> {
    let config = configs::small_whisper();
    let load = || whisper::model::Whisper::load(&check.weights(dtype, device), config.clone());
    let audio = |seed| Ok([check.noise(seed, (1, config.num_mel_bins, 48), dtype, device)?]);
    let mut model = check.prepare(load)?.encoder;
    let encoder = check.graphed(device, audio, |[mel]| model.forward(mel, true));

    let [mel] = audio(0)?;
    let encoded = &check.prepare(|| model.forward(&mel, true))?;
    let text = &tokens(0, (1, STEPS + 2), VOCABULARY, device)?;
    let decoder = check.stepped(device, || {
        let mut model = load()?.decoder;
        // It takes the whole text so far, and caches the audio's keys until they are flushed.
        Ok(move |index: usize| {
            let flushes = index.is_multiple_of(4);
            let hidden = model.forward(&text.narrow(1, 0, index + 2)?, encoded, flushes)?;
            model.final_linear(&hidden)
        })
    });
    both(encoder, decoder)
}

fn both(encoder: Result<()>, decoder: Result<()>) -> Result<()> {
    match (encoder, decoder) {
        (Err(encoder), Err(decoder)) => anyhow::bail!("{encoder:#}\nand {decoder:#}"),
        (encoder, decoder) => encoder.and(decoder),
    }
}

pub fn resnet(check: &impl Check, dtype: DType, device: &Device) -> Result<()> {
    let model = resnet::resnet18(CLASSES, check.weights(dtype, device))?;
    let images = |seed| Ok([check.noise(seed, (2, 3, 64, 64), dtype, device)?]);
    check.graphed(device, images, |[images]| model.forward(images))
}

pub fn vit(check: &impl Check, dtype: DType, device: &Device) -> Result<()> {
    let config = configs::small_vit();
    let model = vit::Model::new(&config, CLASSES, check.weights(dtype, device))?;
    let shape = (2, 3, config.image_size, config.image_size);
    let images = |seed| Ok([check.noise(seed, shape, dtype, device)?]);
    check.graphed(device, images, |[images]| model.forward(images))
}

/// A denoising loop. The timestep is a host scalar, and each step's latents feed the next.
pub fn unet(check: &impl Check, dtype: DType, device: &Device) -> Result<()> {
    let config = configs::small_unet();
    let prompt = &check.noise(0, (2, 7, config.cross_attention_dim), dtype, device)?;
    let model = &UNet2DConditionModel::new(check.weights(dtype, device), 4, 4, false, config)?;
    check.stepped(device, || {
        let mut latents = check.noise(1, (2, 4, 8, 8), dtype, device)?;
        Ok(move |index: usize| {
            let predicted = model.forward(&latents, 950.0 - 100.0 * index as f64, prompt)?;
            latents = (&latents - (&predicted * 0.1)?)?;
            Ok(predicted)
        })
    })
}

pub fn llama(check: &impl Check, dtype: DType, device: &Device) -> Result<()> {
    let (config, script) = (configs::small_llama(), &script(device)?);
    let model = &llama::Llama::load(check.weights(dtype, device), &config)?;
    check.stepped(device, || {
        let mut cache = llama::Cache::new(true, dtype, &config, device)?;
        Ok(move |index: usize| model.forward(&script[index].0, script[index].1, &mut cache))
    })
}

pub fn quantized_llama(check: &impl Check, format: GgmlDType, device: &Device) -> Result<()> {
    let script = &script(device)?;
    check.stepped(device, || {
        let mut model = models::quantized_llama(format, device)?;
        Ok(move |index: usize| model.forward(&script[index].0, script[index].1))
    })
}

pub fn qwen3(check: &impl Check, dtype: DType, device: &Device) -> Result<()> {
    let (config, script) = (configs::small_qwen3(), &script(device)?);
    check.stepped(device, || {
        let mut model = qwen3::ModelForCausalLM::new(&config, check.weights(dtype, device))?;
        Ok(move |index: usize| model.forward(&script[index].0, script[index].1))
    })
}

/// It reads its routing to the host in every layer, and which kernels follow depends on it.
pub fn mixtral(check: &impl Check, dtype: DType, device: &Device) -> Result<()> {
    let (config, script) = (configs::small_mixtral()?, &script(device)?);
    check.stepped(device, || {
        let mut model = mixtral::Model::new(&config, check.weights(dtype, device))?;
        Ok(move |index: usize| model.forward(&script[index].0, script[index].1))
    })
}
