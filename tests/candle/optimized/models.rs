//! Real MiniLM weights, and a long generation with a stock Llama.

use anyhow::{Context, Result, ensure};
use candle_core::DType::F32;
use candle_core::Tensor;
use candle_transformers::models::llama::{Cache, Llama};
use cuda_graph_candle::Stepper;
use cuda_graph_tests::models::configs::{self, VOCABULARY};
use cuda_graph_tests::models::{padding_mask, tokens, weights};

use super::runner::{self, Runner, Way};
use super::scenario::CALLS;
use crate::matrix::check::{bits, each};
use crate::minilm;
use crate::support::{gpu, read};

fn must_be_within(tolerance: f32, actual: &Tensor, eager: &Tensor) -> Result<()> {
    let differences = read(&(actual - eager)?.abs()?)?;
    let largest = differences
        .into_iter()
        .max_by(f32::total_cmp)
        .context("it is empty")?;
    ensure!(largest <= tolerance, "it is {largest:e} from eager");
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn minilm_is_within_1e_4_of_eager_and_repeats_bit_for_bit() -> Result<()> {
    let device = gpu()?;
    let (model, config) = minilm::load(&device)?;
    each("MiniLM", &[Way::Graphed, Way::Stepper], |label, way| {
        let mut runner = Runner::new(way, &device, |inputs| minilm::forward(&model, inputs))?;
        // Few rows, sizes that fit no tile, and enough rows for cuBLAS.
        for shape in [(1, 32), (3, 17), (8, 128)] {
            for seed in 0..CALLS {
                let ids = tokens(seed, shape, config.vocab_size, &device)?;
                let inputs = [&ids, &padding_mask(seed, shape, &device)?];
                let mut check = || {
                    let output = runner.run(inputs)?;
                    must_be_within(1e-4, &output, &minilm::forward(&model, inputs)?)?;
                    if seed == CALLS - 1 {
                        let again = bits(&runner.run(inputs)?)?;
                        ensure!(again == bits(&output)?, "a second call gives other bits");
                    }
                    Ok(())
                };
                check().with_context(|| format!("shape {shape:?}, seed {seed}"))?;
            }
        }
        println!("{label}: {}", runner.finish()?);
        Ok(())
    })
}

#[test]
#[ignore = "needs a GPU"]
fn a_growing_cache_needs_no_new_plan_or_kernel_for_each_token() -> Result<()> {
    const PROMPT: usize = 5;
    const SETTLED: usize = 16;
    const END: usize = 250;
    // A longer cache may deserve other kernels, but at most once for each doubling.
    const MOST_CHANGES: usize = (END / SETTLED).ilog2() as usize + 1;

    let (device, config) = (gpu()?, configs::small_llama());
    let model = Llama::load(weights(F32, &device), &config)?;
    let new_cache = || Cache::new(true, F32, &config, &device);
    let (mut cache, mut eager_cache) = (new_cache()?, new_cache()?);
    let mut stepper = Stepper::new(&device)?.optimized();
    let (mut totals, mut changes) = ((0, 0), Vec::new());
    for position in [0].into_iter().chain(PROMPT..END) {
        let length = if position == 0 { PROMPT } else { 1 };
        let ids = tokens(position as u64, (1, length), VOCABULARY, &device)?;
        let logits = stepper.run(|| model.forward(&ids, position, &mut cache))?;
        let optimization = stepper.optimization();
        must_be_within(
            1e-4,
            &logits,
            &model.forward(&ids, position, &mut eager_cache)?,
        )
        .with_context(|| format!("position {position} [{optimization}]"))?;

        let before = std::mem::replace(&mut totals, (optimization.plans, optimization.compiled));
        if position >= SETTLED {
            runner::finish(&stepper).with_context(|| format!("position {position}"))?;
            changes.extend((totals != before).then_some((position, totals)));
        }
    }
    println!("{}\n{}", stepper.optimization(), stepper.report());
    ensure!(
        changes.len() <= MOST_CHANGES,
        "(position, (plans, compiled)) went {changes:?}"
    );
    Ok(())
}
