//! Every model of the matrix keeps the contract, in every type.
//!
//! Pure parts run under both runners, and stateful ones under `Stepper`. A reference has the same
//! weights and inputs, rounded as the model's are. candle's own norms, and the attention of some
//! models, compute in f32 even in a model of f64.

use std::cell::RefCell;

use anyhow::{Context, Result, ensure};
use candle_core::DType::{BF16, F16, F32, F64};
use candle_core::quantized::GgmlDType::{self, Q4_0, Q4K, Q8_0};
use candle_core::{DType, Device, Tensor};
use cuda_graph_candle::{Optimization, Stepper};

use super::contract::{Errors, distance, magnitude, worst_element};
use super::runner::{self, Runner, Way};
use crate::matrix::check::{Check, each, steps};
use crate::matrix::models;
use crate::random::precision::rounding;

/// What the error of a model is measured against.
#[derive(Clone, Copy)]
enum Reference {
    /// The model in this wider type.
    Wider(DType),
    /// The same model on the CPU, whose roundings are independent. It is for those that candle
    /// cannot run in f64.
    Cpu,
}

use Reference::{Cpu, Wider};

macro_rules! matrix {
    ($($model:ident: $($test:ident = $dtype:ident against $reference:expr),*;)*) => {$(
        mod $model {
            use super::*;
            $(
                #[test]
                #[ignore = "needs a GPU"]
                fn $test() -> Result<()> {
                    keeps_the_contract(models::$model, $dtype, $reference)
                }
            )*
        }
    )*};
}

matrix! {
    bert: f32 = F32 against Wider(F64);
    modernbert: f32 = F32 against Cpu;
    t5: f32 = F32 against Wider(F64), f16 = F16 against Wider(F64), bf16 = BF16 against Wider(F64);
    whisper: f32 = F32 against Cpu;
    resnet: f32 = F32 against Wider(F64), f16 = F16 against Wider(F64), bf16 = BF16 against Wider(F64);
    vit: f32 = F32 against Wider(F64), f16 = F16 against Wider(F64), bf16 = BF16 against Wider(F64);
    unet: f32 = F32 against Wider(F64), f16 = F16 against Wider(F64), bf16 = BF16 against Wider(F64);
    llama: f32 = F32 against Wider(F64), f16 = F16 against Wider(F64), bf16 = BF16 against Wider(F64);
    qwen3: f32 = F32 against Cpu, f16 = F16 against Wider(F32), bf16 = BF16 against Wider(F32);
    mixtral: f32 = F32 against Cpu;
}

/// Its products round their operands to 8 bits, so the least difference from eager can grow to a few
/// such roundings. candle has no more exact way to run it.
#[test]
#[ignore = "needs a GPU"]
fn quantized_llama() -> Result<()> {
    let device = Device::new_cuda(0)?;
    each(
        "quantized_llama",
        &[Q4_0, Q8_0, Q4K],
        |label, format: GgmlDType| {
            let play =
                |way| Recorder::play(way, F32, |it| models::quantized_llama(it, format, &device));
            let (optimized, eager) = (play(Way::Stepper)?, play(Way::Eager)?);
            must_repeat(&optimized, &play(Way::Stepper)?)?;
            let (optimization, eager) = (&optimized[0].optimization, eager[0].after_warm_up());
            let error = distance(&optimized[0].after_warm_up(), &eager) / magnitude(&eager);
            println!("{label}: {error:.2e} from eager\n{optimization}");
            ensure!(
                error <= 8.0 * rounding(BF16),
                "it is {error:.2e} from eager"
            );
            ensure!(
                !optimization.left_alone.is_empty(),
                "no product is reported: {optimization}"
            );
            Ok(())
        },
    )
}

fn keeps_the_contract(
    model: impl Fn(&Recorder, DType, &Device) -> Result<()>,
    dtype: DType,
    reference: Reference,
) -> Result<()> {
    let gpu = Device::new_cuda(0)?;
    let play =
        |way, computes_in, device| Recorder::play(way, dtype, |it| model(it, computes_in, device));
    let eager = play(Way::Eager, dtype, &gpu)?;
    let reference = match reference {
        Wider(wider) => play(Way::Eager, wider, &gpu),
        Cpu => play(Way::Eager, dtype, &Device::Cpu),
    };
    let reference = reference.context("the reference")?;

    each("optimised", &[Way::Graphed, Way::Stepper], |label, way| {
        let parts = play(way, dtype, &gpu)?;
        for (index, part) in parts.iter().enumerate() {
            if part.steps.is_empty() {
                continue;
            }
            println!("{label}, part {index}: {}", part.optimization);
            compare([part, &eager[index], &reference[index]], dtype)
                .with_context(|| format!("part {index}"))?;
        }
        must_repeat(&parts, &play(way, dtype, &gpu)?)
    })
}

/// Takes the optimised part, the eager one and the reference.
fn compare(parts: [&Part; 3], dtype: DType) -> Result<()> {
    let [optimized, eager, reference] = parts.map(Part::after_warm_up);
    ensure!(
        optimized.len() == eager.len(),
        "it has {} values, eager {}",
        optimized.len(),
        eager.len()
    );
    let errors = Errors::new(&optimized, &eager, &reference, rounding(dtype));
    println!("{errors}");
    let is_sharp = dtype != F32 || errors.eager <= 1e-3 * magnitude(&reference);
    ensure!(
        is_sharp,
        "eager is so far from the reference that the test proves nothing: {errors}"
    );
    errors.check().with_context(|| {
        let lines = (0..parts[0].steps.len()).map(|step| {
            let [optimized, eager, reference] = parts.map(|part| &part.steps[step][..]);
            let errors = Errors::new(optimized, eager, reference, rounding(dtype));
            format!(
                "\n  step {step}: {errors}; {}",
                worst_element(optimized, eager, reference)
            )
        });
        String::from_iter(lines) + "\nover all steps"
    })
}

fn must_repeat(first: &[Part], second: &[Part]) -> Result<()> {
    for (index, (first, second)) in first.iter().zip(second).enumerate() {
        for (step, (first, second)) in first.steps.iter().zip(&second.steps).enumerate() {
            ensure!(
                first
                    .iter()
                    .map(|x| x.to_bits())
                    .eq(second.iter().map(|x| x.to_bits())),
                "part {index}, step {step}: a second run is {:.2e} from the first",
                distance(first, second)
            );
        }
    }
    Ok(())
}

/// What one part of a model, such as its encoder, has given.
#[derive(Default)]
struct Part {
    /// Empty for a stateful part under `Graphed`, which cannot run it.
    steps: Vec<Vec<f64>>,
    optimization: Optimization,
}

impl Part {
    fn after_warm_up(&self) -> Vec<f64> {
        self.steps[1..].concat()
    }
}

/// Runs the parts of a model in one way, and keeps their outputs.
struct Recorder {
    way: Way,
    precision: DType,
    parts: RefCell<Vec<Part>>,
}

impl Recorder {
    fn play(
        way: Way,
        precision: DType,
        model: impl FnOnce(&Self) -> Result<()>,
    ) -> Result<Vec<Part>> {
        let recorder = Self {
            way,
            precision,
            parts: RefCell::default(),
        };
        model(&recorder).with_context(|| format!("{way:?}"))?;
        Ok(recorder.parts.into_inner())
    }

    /// Outputs are read only after the last step, so that one that a later step overwrites is found.
    fn keep(&self, outputs: &[Tensor], optimization: Optimization) -> Result<()> {
        let read = |output: &Tensor| output.flatten_all()?.to_dtype(F64)?.to_vec1();
        let steps = steps(|index| Ok(read(&outputs[index])?))?;
        self.parts.borrow_mut().push(Part {
            steps,
            optimization,
        });
        Ok(())
    }
}

impl Check for Recorder {
    fn graphed<const N: usize>(
        &self,
        device: &Device,
        inputs: impl Fn(u64) -> Result<[Tensor; N]>,
        step: impl FnMut([&Tensor; N]) -> candle_core::Result<Tensor> + Send,
    ) -> Result<()> {
        let inputs = steps(|index| inputs(index as u64))?;
        let mut runner = Runner::new(self.way, device, step)?;
        let outputs = steps(|index| runner.run(inputs[index].each_ref()))?;
        self.keep(&outputs, runner.finish()?)
    }

    fn stepped<S: FnMut(usize) -> candle_core::Result<Tensor>>(
        &self,
        device: &Device,
        load: impl Fn() -> Result<S>,
    ) -> Result<()> {
        match self.way {
            Way::Eager => {
                let mut step = load()?;
                self.keep(&steps(|index| Ok(step(index)?))?, Optimization::default())
            }
            Way::Stepper => {
                let (mut stepper, mut step) = (Stepper::new(device)?.optimized(), load()?);
                let outputs = steps(|index| Ok(stepper.run(|| step(index))?))?;
                self.keep(&outputs, runner::finish(&stepper)?)
            }
            Way::Graphed => {
                self.parts.borrow_mut().push(Part::default());
                Ok(())
            }
        }
    }

    fn precision(&self, _: DType) -> DType {
        self.precision
    }
}
