//! The fixed-shape Llama's logits against stock candle's, on the same seeded weights.

use anyhow::{Result, ensure};
use candle_core::{DType, Device, IndexOp, Tensor};
use candle_transformers::models::llama as stock;
use cuda_graph_candle::decode::{Llama, Model};
use cuda_graph_tests::models::{configs, tokens, weights};
use serde_json::{Value, json};

on_each_device!(a_small_llama_with_scaled_rotary_agrees_with_stock);

/// The lengths of the rows' prompts.
const PROMPTS: [usize; 8] = [1, 2, 5, 8, 9, 17, 30, 33];

/// A model, and a text that it is made to read.
struct Trial {
    config: Value,
    text: Tensor,
    positions: usize,
}

impl Trial {
    fn new(config: Value, positions: usize, device: &Device) -> Result<Self> {
        let vocabulary = serde_json::from_value(config["vocab_size"].clone())?;
        let shape = (PROMPTS.len(), PROMPTS[7] + positions);
        Ok(Self {
            text: tokens(0, shape, vocabulary, device)?,
            config,
            positions,
        })
    }

    /// Logits as `[rows, 1 + positions, vocabulary]`, from the end of each row's prompt on.
    fn stock(&self, dtype: DType) -> Result<Tensor> {
        let device = self.text.device();
        let config: stock::LlamaConfig = serde_json::from_value(self.config.clone())?;
        let config = config.into_config(false);
        let model = stock::Llama::load(weights(dtype, device), &config)?;
        let mut cache = stock::Cache::new(true, dtype, &config, device)?;
        let mut all = Vec::new();
        for position in 0..self.text.dim(1)? {
            let input = self.text.narrow(1, position, 1)?.contiguous()?;
            all.push(model.forward(&input, position, &mut cache)?);
        }
        let all = Tensor::stack(&all, 0)?;
        let row = |row: usize| all.i((PROMPTS[row] - 1..PROMPTS[row] + self.positions, row));
        let rows = (0..PROMPTS.len()).map(row);
        Ok(Tensor::stack(&rows.collect::<Result<Vec<_>, _>>()?, 0)?)
    }

    /// The same for the first `rows`, which here stand at different positions in each step.
    fn ours(&self, model: &Llama, rows: usize) -> Result<Tensor> {
        let cache = model.cache(rows, PROMPTS[rows - 1] + self.positions)?;
        let (mut first, mut rest) = (Vec::new(), Vec::new());
        for (row, &length) in PROMPTS[..rows].iter().enumerate() {
            first.push(model.forward(&self.text.i((row..=row, ..length))?, &cache.row(row)?)?);
            rest.push(self.text.i((row, length..length + self.positions))?);
        }
        let (mut all, rest) = (vec![Tensor::cat(&first, 0)?], Tensor::stack(&rest, 0)?);
        for step in 0..self.positions {
            all.push(model.forward(&rest.narrow(1, step, 1)?, &cache)?);
        }
        Ok(Tensor::stack(&all, 1)?.to_dtype(DType::F32)?)
    }

    /// f32 may differ by 1e-3, and a smaller type by twice what stock candle's differs from f32.
    fn run(&self, dtypes: &[DType]) -> Result<()> {
        let exact = self.stock(DType::F32)?;
        for &dtype in dtypes {
            let stock = match dtype {
                DType::F32 => exact.clone(),
                _ => self.stock(dtype)?,
            };
            let config = serde_json::from_value(self.config.clone())?;
            let model = Llama::load(&weights(dtype, self.text.device()), &config)?;
            for rows in [1, PROMPTS.len()] {
                let (ours, stock, exact) =
                    (self.ours(&model, rows)?, stock.i(..rows)?, exact.i(..rows)?);
                let own_error = distance(&stock, &exact)?;
                let limit = if dtype == DType::F32 {
                    1e-3
                } else {
                    2.0 * own_error
                };
                let (from_stock, from_exact) = (distance(&ours, &stock)?, distance(&ours, &exact)?);
                println!(
                    "{dtype:?}, {rows} rows: {from_stock:e} from stock and {from_exact:e} from \
                     f32, where stock is {own_error:e} from f32"
                );
                ensure!(
                    from_stock.max(from_exact) <= limit,
                    "the limit is {limit:e}"
                );
            }
        }
        Ok(())
    }
}

/// The largest difference, at any position.
fn distance(a: &Tensor, b: &Tensor) -> Result<f32> {
    let differences = (a - b)?.abs()?;
    let sum: f32 = differences.sum(2)?.sum_all()?.to_scalar()?;
    ensure!(sum.is_finite(), "a logit is not finite");
    Ok(differences.max(2)?.max_all()?.to_scalar()?)
}

fn a_small_llama_with_scaled_rotary_agrees_with_stock(device: &Device) -> Result<()> {
    let mut config = configs::llama_json(&configs::small_llama());
    config["rope_scaling"] = json!({
        "rope_type": "llama3",
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 32,
    });
    // Stock candle has no bf16 on the CPU.
    let dtypes = &super::FLOATS[..if device.is_cuda() { 3 } else { 2 }];
    Trial::new(config, 8, device)?.run(dtypes)
}

/// Stock candle launches a million kernels here, which is too many to share a GPU or to sanitize.
#[cfg(feature = "cuda")]
#[test]
#[ignore = "needs a GPU"]
fn smollm_agrees_with_stock_at_256_positions_exclusive() -> Result<()> {
    let config = configs::llama_json(&configs::smollm());
    Trial::new(config, 256, &crate::support::gpu()?)?.run(&super::FLOATS)
}

#[cfg(feature = "cuda")]
#[test]
#[ignore = "needs a GPU"]
fn two_layers_of_llama1b_agree_with_stock_at_256_positions_lengthy() -> Result<()> {
    let mut config = configs::llama_json(&configs::llama1b());
    (config["num_hidden_layers"], config["vocab_size"]) = (json!(2), json!(8000));
    Trial::new(config, 256, &crate::support::gpu()?)?.run(&super::FLOATS)
}
