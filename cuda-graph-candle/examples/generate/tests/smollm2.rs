//! The real model.

use anyhow::Result;
use candle_core::{D, DType, Device, Tensor};
use candle_nn::VarBuilder;
use candle_transformers::models::llama as stock;
use cuda_graph_candle::decode::{Generator, GeneratorOptions, Llama};

use crate::checkpoint::Checkpoint;

#[test]
#[ignore = "downloads SmolLM2, 269 MB"]
fn smollm2_gives_the_64_greedy_tokens_of_stock_candle() -> Result<()> {
    const COUNT: usize = 64;
    let (checkpoint, device) = (Checkpoint::open(None)?, Device::Cpu);
    let prompt = checkpoint.encode("Tell me a long story about a lighthouse.", false)?;
    let expected = "<|im_start|>system\nYou are a helpful AI assistant named SmolLM, trained by \
                    Hugging Face<|im_end|>\n<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n";
    assert_eq!(
        checkpoint.encode("Hi", false)?,
        checkpoint.encode(expected, true)?
    );
    let weights = VarBuilder::from_tensors(checkpoint.tensors()?, DType::F32, &device);

    let model = Llama::load(&weights, &checkpoint.config)?;
    let cache = model.cache(1, prompt.len() + COUNT)?;
    let mut generator = Generator::new(&device, model, cache, &GeneratorOptions::default())?;
    let text = generator.generate(&[&prompt], COUNT)?.remove(0);

    let config: stock::LlamaConfig = checkpoint.folder.json("config.json")?;
    let config = config.into_config(false);
    let model = stock::Llama::load(weights, &config)?;
    let mut cache = stock::Cache::new(true, DType::F32, &config, &device)?;
    let mut input = Tensor::new(&prompt[..], &device)?.unsqueeze(0)?;
    let (mut expected, mut position) = (Vec::new(), 0);
    for _ in 0..COUNT {
        let logits = model.forward(&input, position, &mut cache)?;
        position += input.dim(1)?;
        input = logits.argmax_keepdim(D::Minus1)?;
        expected.push(input.reshape(())?.to_scalar::<u32>()?);
    }
    assert_eq!(text, expected);
    Ok(())
}
