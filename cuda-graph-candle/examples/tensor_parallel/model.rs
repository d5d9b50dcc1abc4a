//! One rank's share of a small Llama, on stock candle operations.
//!
//! A rank holds some of the heads and some of the MLP's columns. So attention and the MLP each give
//! a part of their result, and the parts are summed over the ranks: two sums a layer.

use std::hash::{DefaultHasher, Hash, Hasher};

use candle_core::{Device, Module, Result, Tensor, bail};
use candle_nn::ops::softmax_last_dim;
use candle_nn::rotary_emb::rope;
use candle_nn::{Embedding, Linear, RmsNorm};

const VOCABULARY: usize = 256;
const WIDTH: usize = 128;
const HEADS: usize = 8;
const HEAD_WIDTH: usize = WIDTH / HEADS;
const MLP_WIDTH: usize = 48 * HEADS;
const LAYERS: usize = 2;
const MAX_POSITIONS: usize = 64;
const SEED: u64 = 42;

/// Refuses a number of ranks that cannot have equal shares.
pub fn check_count(count: usize) -> Result<()> {
    if !HEADS.is_multiple_of(count) {
        bail!(
            "the model's {HEADS} heads cannot be split evenly between {count} ranks: \
             use a number that divides {HEADS}, as with `--ranks 2`"
        )
    }
    Ok(())
}

/// The keys and values of this rank's heads, for each layer. They grow at every step.
#[derive(Default)]
pub struct Cache([Option<(Tensor, Tensor)>; LAYERS]);

pub struct Llama {
    embedding: Embedding,
    layers: Vec<Layer>,
    norm: RmsNorm,
    output: Linear,
    cos: Tensor,
    sin: Tensor,
    /// Hides later positions from earlier ones.
    mask: Tensor,
}

struct Layer {
    attention_norm: RmsNorm,
    query: Linear,
    key: Linear,
    value: Linear,
    attention_out: Linear,
    mlp_norm: RmsNorm,
    gate: Linear,
    up: Linear,
    down: Linear,
}

impl Llama {
    /// Share `index` of `count`. The only share of one is the whole model.
    pub fn new(index: usize, count: usize, device: &Device) -> Result<Self> {
        check_count(count)?;
        let norm = |layer, name| {
            let weight = (random(layer, name, 1, WIDTH)?.squeeze(0)? + 1.0)?;
            Result::Ok(RmsNorm::new(weight.to_device(device)?, 1e-5))
        };
        let layer = |layer| {
            // Only the share goes to the device: outputs along dimension 0, or inputs along 1.
            let share = |name, rows, columns, dim| {
                let whole = random(layer, name, rows, columns)?;
                let len = whole.dim(dim)? / count;
                let share = whole.narrow(dim, index * len, len)?.force_contiguous()?;
                Result::Ok(Linear::new(share.to_device(device)?, None))
            };
            Ok(Layer {
                attention_norm: norm(layer, "attention norm")?,
                query: share("query", WIDTH, WIDTH, 0)?,
                key: share("key", WIDTH, WIDTH, 0)?,
                value: share("value", WIDTH, WIDTH, 0)?,
                attention_out: share("attention out", WIDTH, WIDTH, 1)?,
                mlp_norm: norm(layer, "mlp norm")?,
                gate: share("gate", MLP_WIDTH, WIDTH, 0)?,
                up: share("up", MLP_WIDTH, WIDTH, 0)?,
                down: share("down", WIDTH, MLP_WIDTH, 1)?,
            })
        };
        let by_token = |name| random(0, name, VOCABULARY, WIDTH)?.to_device(device);
        let angles = table(MAX_POSITIONS, HEAD_WIDTH / 2, |position, pair| {
            position as f32 * 1e4_f32.powf(-2.0 * pair as f32 / HEAD_WIDTH as f32)
        })?;
        let mask = table(MAX_POSITIONS, MAX_POSITIONS, |query, key| {
            match key > query {
                true => f32::NEG_INFINITY,
                false => 0.0,
            }
        })?;
        Ok(Self {
            embedding: Embedding::new(by_token("embedding")?, WIDTH),
            layers: (0..LAYERS).map(layer).collect::<Result<_>>()?,
            norm: norm(0, "final norm")?,
            output: Linear::new(by_token("output")?, None),
            cos: angles.cos()?.to_device(device)?,
            sin: angles.sin()?.to_device(device)?,
            mask: mask.to_device(device)?,
        })
    }

    /// The logits of the token after `tokens`, which follow those in `cache`.
    ///
    /// `sum` adds up a tensor over the ranks.
    pub fn forward(
        &self,
        tokens: &Tensor,
        cache: &mut Cache,
        sum: impl Fn(Tensor) -> Result<Tensor>,
    ) -> Result<Tensor> {
        let mut x = self.embedding.forward(tokens)?;
        for (layer, cached) in self.layers.iter().zip(&mut cache.0) {
            let part = self.attend(layer, &layer.attention_norm.forward(&x)?, cached)?;
            x = (x + sum(part)?)?;
            let normed = layer.mlp_norm.forward(&x)?;
            let hidden = (layer.gate.forward(&normed)?.silu()? * layer.up.forward(&normed)?)?;
            x = (x + sum(layer.down.forward(&hidden)?)?)?;
        }
        let last = x.narrow(0, x.dim(0)? - 1, 1)?;
        self.output.forward(&self.norm.forward(&last)?)?.squeeze(0)
    }

    fn attend(
        &self,
        layer: &Layer,
        x: &Tensor,
        cached: &mut Option<(Tensor, Tensor)>,
    ) -> Result<Tensor> {
        let len = x.dim(0)?;
        let start = cached.as_ref().map_or(Ok(0), |(keys, _)| keys.dim(2))?;
        let (cos, sin) = (
            self.cos.narrow(0, start, len)?,
            self.sin.narrow(0, start, len)?,
        );
        let heads = |projection: &Linear| {
            let heads = projection.forward(x)?.reshape((1, len, (), HEAD_WIDTH))?;
            heads.transpose(1, 2)?.contiguous()
        };
        let queries = rope(&heads(&layer.query)?, &cos, &sin)?;
        let mut keys = rope(&heads(&layer.key)?, &cos, &sin)?;
        let mut values = heads(&layer.value)?;
        if let Some((old_keys, old_values)) = &*cached {
            keys = Tensor::cat(&[old_keys, &keys], 2)?.contiguous()?;
            values = Tensor::cat(&[old_values, &values], 2)?.contiguous()?;
        }
        *cached = Some((keys.clone(), values.clone()));

        let mut scores = (queries.matmul(&keys.t()?)? / (HEAD_WIDTH as f64).sqrt())?;
        if len > 1 {
            let mask = self.mask.narrow(0, start, len)?.narrow(1, 0, start + len)?;
            scores = scores.broadcast_add(&mask)?;
        }
        let mixed = softmax_last_dim(&scores)?.matmul(&values)?;
        (layer.attention_out).forward(&mixed.transpose(1, 2)?.reshape((len, ()))?)
    }
}

/// Stands in for a checkpoint: each weight is a hash of its place, so every rank has the same.
fn random(layer: usize, name: &str, rows: usize, columns: usize) -> Result<Tensor> {
    let scale = (3.0 / columns as f32).sqrt();
    table(rows, columns, |row, column| {
        let mut hasher = DefaultHasher::new();
        (SEED, layer, name, row, column).hash(&mut hasher);
        f32::from(hasher.finish() as i16) / f32::from(i16::MAX) * scale
    })
}

fn table(rows: usize, columns: usize, value: impl Fn(usize, usize) -> f32) -> Result<Tensor> {
    let values = (0..rows * columns).map(|i| value(i / columns, i % columns));
    Tensor::from_vec(values.collect(), (rows, columns), &Device::Cpu)
}
