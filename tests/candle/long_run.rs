//! Thousands of tokens through one `Stepper`.

use anyhow::{Context, Result, ensure};
use candle_core::{D, DType, Device, Tensor};
use candle_transformers::models::llama::{Cache, Llama};
use cuda_graph_candle::Stepper;
use cuda_graph_tests::models::{configs, weights};

use crate::support::pool_bytes;

const SEQUENCES: usize = 8;
const TOKENS: usize = 250;
const BUDGET: usize = 32 << 20;

#[test]
#[ignore = "needs a GPU"]
fn two_thousand_tokens_stay_within_a_budget_and_do_not_grow() -> Result<()> {
    let (device, config) = (Device::new_cuda(0)?, configs::small_llama());
    let model = Llama::load(weights(DType::F32, &device), &config)?;
    let generate = |stepper: &mut Stepper| {
        let mut cache = Cache::new(true, DType::F32, &config, &device)?;
        let mut token = Tensor::new(&[[1_u32]], &device)?;
        let mut text = Vec::new();
        for position in 0..TOKENS {
            let previous = stepper.read_later(&token)?;
            let step = || (model.forward(&token, position, &mut cache)?).argmax_keepdim(D::Minus1);
            token = (stepper.run(step)).with_context(|| format!("position {position}"))?;
            text.extend(previous.to_vec::<u32>()?);
            let memory = stepper.memory();
            ensure!(memory.reserved <= BUDGET, "position {position}: {memory:?}");
        }
        Ok(text)
    };
    let mut eager = Stepper::new(&device)?;
    eager.set_enabled(false);
    let expected = generate(&mut eager)?;
    drop(eager);

    let mut stepper = Stepper::new(&device)?.memory_budget(BUDGET);
    let mut usage = Vec::new();
    for sequence in 0..SEQUENCES {
        let text = generate(&mut stepper)
            .with_context(|| format!("sequence {sequence} [{}]", stepper.report()))?;
        ensure!(text == expected, "sequence {sequence} differs from eager");
        device.synchronize()?;
        let (pool, memory) = (pool_bytes(&device)?, stepper.memory());
        println!("after sequence {sequence}: pool {pool}, {memory:?}");
        usage.push((pool, memory.reserved));
    }

    let report = stepper.report();
    println!("{report}");
    ensure!(report.fallbacks.is_empty(), "{report}");
    ensure!(
        report.captures as usize == SEQUENCES * TOKENS - 1,
        "{report}"
    );
    let (second, last) = (usage[1], usage[SEQUENCES - 1]);
    ensure!(last.0 <= second.0, "the pool has grown: {usage:?}");
    ensure!(last.1 <= second.1, "the runner has grown: {usage:?}");
    Ok(())
}
