//! The models of the matrix are lifted to what candle computes on the CPU, and become so many kernels.

use std::cell::RefCell;

use anyhow::{Context, Result, ensure};
use candle_core::DType::{self, BF16, F32, F64};
use candle_core::quantized::GgmlDType::Q4K;
use candle_core::{Device, Shape, Tensor};
use candle_nn::var_builder::SimpleBackend;
use candle_nn::{Init, VarBuilder};
use cuda_graph_candle::{Graphed, Optimization, Stepper};
use cuda_graph_tests::models::{noise, weights};

use crate::double::isolated;
use crate::evaluator::{Evaluator, STAGES, ensure_optimized, warm_stepper};
use crate::matrix::check::Check;
use crate::matrix::models;

/// A prompt, and enough tokens for a plan with symbolic sizes to be made and used again.
const STEPS: usize = 5;

macro_rules! matrix {
    ($($test:ident: $check:ident($model:ident, $dtype:ident) == $kernels:expr;)*) => {$(
        #[test]
        fn $test() -> Result<()> {
            isolated(|| {
                let parts = $check(|it, dtype, device| models::$model(it, dtype, device), $dtype)?;
                let kernels = Vec::from_iter(parts.iter().map(|part| part.kernels));
                let reports = String::from_iter(parts.iter().map(|part| format!("\n{part}")));
                ensure!(kernels == $kernels, "expected {:?} kernels:{reports}", $kernels);
                Ok(())
            })
        }
    )*};
}

// The kernels of each part: a whole call under `Graphed`, or the last step under `Stepper`.
matrix! {
    bert: evaluated(bert, F32) == [15];
    modernbert: evaluated(modernbert, F32) == [17];
    t5: evaluated(t5, F32) == [18, 26];
    whisper: evaluated(whisper, F32) == [17, 24];
    resnet: evaluated(resnet, F32) == [36];
    vit: evaluated(vit, F32) == [17];
    unet: evaluated(unet, F32) == [121];
    llama: evaluated(llama, F32) == [20];
    llama_in_bf16: evaluated(llama, BF16) == [20];
    qwen3: evaluated(qwen3, F32) == [22];
    // Its products cannot be lifted.
    quantized_llama: compiled(quantized_llama, Q4K) == [42];
    // It reads its routing to the host, to which the double gives zeros.
    mixtral: compiled(mixtral, F32) == [40];
}

fn evaluated(
    model: impl Fn(&Player, DType, &Device) -> Result<()>,
    dtype: DType,
) -> Result<Vec<Optimization>> {
    // candle has no product in bf16 on the CPU.
    let on_the_cpu = Player::new(Way::Eager, dtype);
    model(&on_the_cpu, F32, &Device::Cpu)?;
    let (player, device) = Player::on_the_double(dtype, true)?;
    model(&player, dtype, &device)?;

    let (expected, found) = (on_the_cpu.outputs.take(), player.outputs.take());
    ensure!(
        !found.is_empty() && found.len() == expected.len(),
        "outputs are missing"
    );
    let allowed = if dtype == F32 { 2e-5 } else { 3e-2 };
    let norm = |x: &Tensor| anyhow::Ok(x.sqr()?.sum_all()?.sqrt()?.to_scalar::<f64>()?);
    for (number, ([expected, _], stages)) in expected.iter().zip(&found).enumerate() {
        let expected = expected.to_dtype(F64)?;
        for (stage, found) in STAGES.iter().zip(stages) {
            let error = norm(&(found.to_dtype(F64)? - &expected)?)? / norm(&expected)?;
            ensure!(
                error <= allowed,
                "{stage}, output {number} has a relative error of {error:.2e}"
            );
        }
    }
    Ok(player.parts.take())
}

fn compiled<T>(
    model: impl Fn(&Player, T, &Device) -> Result<()>,
    format: T,
) -> Result<Vec<Optimization>> {
    let (player, device) = Player::on_the_double(F32, false)?;
    model(&player, format, &device)?;
    Ok(player.parts.take())
}

enum Way {
    Eager,
    Compiled,
    /// The stepper does the work that comes before a part, so that it can be evaluated too.
    Evaluated(RefCell<Evaluator>, Box<RefCell<Stepper>>),
}

struct Player {
    way: Way,
    precision: DType,
    /// Each as the two stages have it.
    outputs: RefCell<Vec<[Tensor; 2]>>,
    parts: RefCell<Vec<Optimization>>,
}

impl Player {
    fn new(way: Way, precision: DType) -> Self {
        Self {
            way,
            precision,
            outputs: RefCell::default(),
            parts: RefCell::default(),
        }
    }

    fn on_the_double(precision: DType, evaluates: bool) -> Result<(Self, Device)> {
        let device = Device::new_cuda(0)?;
        let way = match evaluates {
            true => Way::Evaluated(
                Evaluator::new().into(),
                Box::new(warm_stepper(&device)?.into()),
            ),
            false => Way::Compiled,
        };
        Ok((Self::new(way, precision), device))
    }

    fn keep(&self, output: Tensor) -> Result<()> {
        self.outputs.borrow_mut().push(match &self.way {
            Way::Evaluated(evaluator, _) => evaluator.borrow_mut().read(&output)?,
            Way::Eager | Way::Compiled => [output.clone(), output],
        });
        Ok(())
    }

    fn with_evaluator(&self, action: fn(&mut Evaluator) -> Result<()>) -> Result<()> {
        match &self.way {
            Way::Evaluated(evaluator, _) => action(&mut evaluator.borrow_mut()),
            Way::Eager | Way::Compiled => Ok(()),
        }
    }
}

impl Check for Player {
    fn graphed<const N: usize>(
        &self,
        device: &Device,
        inputs: impl Fn(u64) -> Result<[Tensor; N]>,
        mut step: impl FnMut([&Tensor; N]) -> candle_core::Result<Tensor> + Send,
    ) -> Result<()> {
        let inputs = inputs(0)?;
        if device.is_cpu() {
            return self.keep(step(inputs.each_ref())?);
        }
        self.with_evaluator(Evaluator::play)?;
        let mut graphed = Graphed::new(device, step)?.optimized();
        graphed.run(inputs.each_ref())?;
        self.with_evaluator(Evaluator::skip)?;
        let output = graphed.run(inputs.each_ref())?;
        ensure_optimized(&graphed.optimization())?;
        self.parts.borrow_mut().push(graphed.optimization());
        self.keep(output)
    }

    fn stepped<S: FnMut(usize) -> candle_core::Result<Tensor>>(
        &self,
        device: &Device,
        load: impl Fn() -> Result<S>,
    ) -> Result<()> {
        let mut step = self.prepare(|| load().map_err(candle_core::Error::msg))?;
        if device.is_cpu() {
            return (0..STEPS).try_for_each(|index| self.keep(step(index)?));
        }
        let mut stepper = warm_stepper(device)?;
        for index in 0..STEPS {
            let output = stepper.run(|| step(index))?;
            (ensure_optimized(&stepper.optimization()).and_then(|()| self.keep(output)))
                .with_context(|| format!("in step {index}"))?;
        }
        self.parts.borrow_mut().push(stepper.optimization());
        Ok(())
    }

    fn prepare<T>(&self, work: impl FnOnce() -> candle_core::Result<T>) -> Result<T> {
        Ok(match &self.way {
            Way::Evaluated(_, stepper) => stepper.borrow_mut().run(work)?,
            Way::Eager | Way::Compiled => work()?,
        })
    }

    fn weights(&self, dtype: DType, device: &Device) -> VarBuilder<'static> {
        let uploaded = Uploaded(weights(self.precision, &Device::Cpu));
        VarBuilder::from_backend(Box::new(uploaded), dtype, device.clone())
    }

    fn noise(
        &self,
        seed: u64,
        shape: impl Into<Shape>,
        dtype: DType,
        device: &Device,
    ) -> candle_core::Result<Tensor> {
        noise(seed, shape, self.precision, &Device::Cpu)?
            .to_dtype(dtype)?
            .to_device(device)
    }
}

/// Makes weights on the CPU, so that the log has their values.
struct Uploaded(VarBuilder<'static>);

impl SimpleBackend for Uploaded {
    fn get(
        &self,
        shape: Shape,
        name: &str,
        _: Init,
        dtype: DType,
        device: &Device,
    ) -> candle_core::Result<Tensor> {
        self.0.get(shape, name)?.to_dtype(dtype)?.to_device(device)
    }

    fn get_unchecked(
        &self,
        name: &str,
        dtype: DType,
        device: &Device,
    ) -> candle_core::Result<Tensor> {
        self.0.get_unchecked_dtype(name, dtype)?.to_device(device)
    }

    fn contains_tensor(&self, name: &str) -> bool {
        self.0.contains_tensor(name)
    }
}
