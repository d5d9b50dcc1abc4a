//! Streams tokens from a stock Llama, whose cache grows at every step, through a `Stepper`.
//!
//! The weights are made up, so there is nothing to download and the tokens mean nothing. It runs on
//! a GPU with `--features cuda`, and otherwise on the CPU.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::{self, Write};

use anyhow::{Result, ensure};
use candle_core::{D, DType, Device, Shape, Tensor};
use candle_nn::var_builder::SimpleBackend;
use candle_nn::{Init, VarBuilder};
use candle_transformers::models::llama::{Cache, Config, Llama};
use cuda_graph_candle::Stepper;

cuda_graph_candle::install_hooks!();

const PROMPT: [u32; 4] = [1, 17, 42, 7];
const END: u32 = 36;
const MAX_TOKENS: usize = 100;

fn main() -> Result<()> {
    let device = Device::cuda_if_available(0)?;
    let config = Config {
        hidden_size: 64,
        intermediate_size: 128,
        num_hidden_layers: 2,
        num_attention_heads: 4,
        num_key_value_heads: 2,
        vocab_size: 64,
        max_position_embeddings: PROMPT.len() + MAX_TOKENS,
        ..Config::config_7b_v2(false)
    };
    let weights = VarBuilder::from_backend(Box::new(MadeUp), DType::F32, device.clone());
    let model = Llama::load(weights, &config)?;

    let mut stepper = Stepper::new(&device)?;
    let text = stream(&mut stepper, Sequence::new(&model, &config, &device)?)?;
    println!("\n{}", stepper.report());

    let expected = eagerly(Sequence::new(&model, &config, &device)?)?;
    ensure!(text == expected, "eager candle gives {expected:?}");
    let fell_back = device.is_cuda() && !stepper.report().fallbacks.is_empty();
    ensure!(!fell_back, "some steps did not run as graphs");
    println!("Eager candle gives the same {} tokens.", text.len());
    Ok(())
}

/// Prints each token as it arrives.
///
/// Waiting for a token before recording the next step would leave the GPU idle for as long as that
/// takes. So the token stays on the device as the next step's input, and the host reads it only
/// once that step is queued. The price is one step too many at the end.
fn stream(stepper: &mut Stepper, mut sequence: Sequence<'_>) -> Result<Vec<u32>> {
    let mut text = Vec::new();
    let mut token = stepper.run(|| sequence.advance())?;
    while text.len() < MAX_TOKENS {
        let pending = stepper.read_later(&token)?;
        token = stepper.run(|| sequence.advance())?;
        match pending.to_vec::<u32>()?[0] {
            END => break,
            id => {
                print!("{id} ");
                io::stdout().flush()?;
                text.push(id);
            }
        }
    }
    Ok(text)
}

/// The same loop without a graph.
fn eagerly(mut sequence: Sequence<'_>) -> Result<Vec<u32>> {
    let mut text = Vec::new();
    while text.len() < MAX_TOKENS {
        match sequence.advance()?.reshape(())?.to_scalar()? {
            END => break,
            id => text.push(id),
        }
    }
    Ok(text)
}

/// Greedy generation, in plain candle.
struct Sequence<'a> {
    model: &'a Llama,
    cache: Cache,
    position: usize,
    input: Tensor,
}

impl<'a> Sequence<'a> {
    fn new(model: &'a Llama, config: &Config, device: &Device) -> Result<Self> {
        Ok(Self {
            model,
            cache: Cache::new(true, DType::F32, config, device)?,
            position: 0,
            input: Tensor::new(&[PROMPT], device)?,
        })
    }

    /// Picks the next token, and leaves it on the device.
    fn advance(&mut self) -> candle_core::Result<Tensor> {
        let logits = (self.model).forward(&self.input, self.position, &mut self.cache)?;
        self.position += self.input.dim(1)?;
        self.input = logits.argmax_keepdim(D::Minus1)?;
        Ok(self.input.clone())
    }
}

/// Stands in for a checkpoint. Each weight is a hash of its name and index.
struct MadeUp;

impl SimpleBackend for MadeUp {
    fn get(
        &self,
        shape: Shape,
        name: &str,
        _: Init,
        dtype: DType,
        device: &Device,
    ) -> candle_core::Result<Tensor> {
        let &[_, columns] = shape.dims() else {
            return Tensor::ones(shape, dtype, device);
        };
        let scale = if name.contains("embed") {
            1.0
        } else {
            (columns as f32).powf(-0.5)
        };
        let values = (0..shape.elem_count()).map(|index| {
            let mut hasher = DefaultHasher::new();
            (name, index).hash(&mut hasher);
            f32::from(hasher.finish() as i16) / f32::from(i16::MAX) * scale
        });
        Tensor::from_vec(values.collect(), shape, device)?.to_dtype(dtype)
    }

    fn get_unchecked(&self, name: &str, _: DType, _: &Device) -> candle_core::Result<Tensor> {
        candle_core::bail!("cannot make up `{name}` without its shape")
    }

    fn contains_tensor(&self, _: &str) -> bool {
        true
    }
}
