//! all-MiniLM-L6-v2 with its real weights.

use std::path::PathBuf;
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use candle_core::{DType, Device, Tensor};
use candle_nn::VarBuilder;
use candle_transformers::models::bert::{BertModel, Config};
use cuda_graph_candle::Graphed;
use cuda_graph_tests::models::{padding_mask, tokens};

use crate::matrix::check::bits;

const INPUTS: u64 = 100;
const SHAPE: (usize, usize) = (1, 32);
/// The CPU is slow, so it checks only one input in this many.
const CPU_STRIDE: u64 = 5;

pub fn load(device: &Device) -> Result<(BertModel, Config)> {
    let folder = PathBuf::from(env::var_os("MINILM_DIR").context("MINILM_DIR is not set")?);
    let read = |name| {
        let path = folder.join(name);
        fs::read(&path).with_context(|| format!("cannot read {}", path.display()))
    };
    let config = serde_json::from_slice(&read("config.json")?)?;
    let weights = read("model.safetensors")?;
    let weights = VarBuilder::from_buffered_safetensors(weights, DType::F32, device)?;
    Ok((BertModel::load(weights, &config)?, config))
}

pub fn forward(model: &BertModel, [ids, mask]: [&Tensor; 2]) -> candle_core::Result<Tensor> {
    model.forward(ids, &ids.zeros_like()?, Some(mask))
}

#[test]
#[ignore = "needs a GPU"]
fn replay_equals_eager_and_is_close_to_the_cpu() -> Result<()> {
    let device = Device::new_cuda(0)?;
    let ((model, config), (on_cpu, _)) = (load(&device)?, load(&Device::Cpu)?);
    let inputs = |seed, device| {
        let ids = tokens(seed, SHAPE, config.vocab_size, device)?;
        anyhow::Ok([ids, padding_mask(seed, SHAPE, device)?])
    };
    let mut graphed = Graphed::new(&device, |inputs| forward(&model, inputs))?;
    graphed.prepare(inputs(INPUTS, &device)?.each_ref())?;

    let mut largest = 0.0_f32;
    for seed in 0..INPUTS {
        let mut check = || {
            let on_gpu = inputs(seed, &device)?;
            let replayed = graphed.run(on_gpu.each_ref())?;
            bits(&replayed)?.must_equal(&bits(&forward(&model, on_gpu.each_ref())?)?)?;
            if seed.is_multiple_of(CPU_STRIDE) {
                let expected = forward(&on_cpu, inputs(seed, &Device::Cpu)?.each_ref())?;
                let difference = (replayed.to_device(&Device::Cpu)? - expected)?.abs()?;
                let difference = difference.flatten_all()?.to_vec1::<f32>()?;
                ensure!(difference.iter().all(|x| x.is_finite()));
                largest = difference.into_iter().fold(largest, f32::max);
            }
            Ok(())
        };
        check().with_context(|| format!("input {seed} [{}]", graphed.report()))?;
    }

    let (report, memory) = (graphed.report(), graphed.memory());
    println!("largest difference from the CPU: {largest:e}\n{report}\n{memory:?}");
    ensure!(largest <= 1e-4, "it is {largest:e} from the CPU's result");
    ensure!(report.replays == INPUTS, "{report}");
    ensure!(report.fallbacks.is_empty(), "{report}");
    Ok(())
}
