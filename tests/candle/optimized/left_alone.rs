//! What the optimiser does not understand runs as it is, in order, and is reported.
#![allow(unsafe_code)]

use anyhow::{Result, ensure};
use candle_core::DType::F32;
use candle_core::quantized::{GgmlDType, QMatMul, QTensor};
use candle_core::{
    CpuStorage, CudaStorage, CustomOp1, Device, Error, InplaceOp1, Layout, Module, Shape,
};
use cuda_graph::cudarc::driver::{CudaFunction, LaunchConfig, PushKernelArg};
use cuda_graph_candle::Optimization;
use cuda_graph_tests::gpu::compile;
use cuda_graph_tests::models::noise;

use super::scenario::pure_like_eager;
use crate::matrix::check::each;
use crate::support::gpu;

const SHAPE: (usize, usize) = (12, 256);

/// A kernel of `left_alone.cu`, for contiguous f32.
struct Custom(CudaFunction);

impl Custom {
    fn load(name: &str, device: &Device) -> Result<Self> {
        let stream = device.as_cuda_device()?.cuda_stream();
        let module = compile(stream.context(), include_str!("left_alone.cu"))?;
        Ok(Self(module.load_function(name)?))
    }
}

impl CustomOp1 for Custom {
    fn name(&self) -> &'static str {
        "custom"
    }

    fn cpu_fwd(&self, _: &CpuStorage, _: &Layout) -> candle_core::Result<(CpuStorage, Shape)> {
        candle_core::bail!("it runs only on a GPU")
    }

    fn cuda_fwd(
        &self,
        x: &CudaStorage,
        layout: &Layout,
    ) -> candle_core::Result<(CudaStorage, Shape)> {
        let (len, rank, no_layout) = (layout.shape().elem_count(), layout.dims().len(), 0_usize);
        let input = x.as_cuda_slice::<f32>()?.slice(layout.start_offset()..);
        // SAFETY: the kernel writes every element.
        let mut output = unsafe { x.device.alloc::<f32>(len) }?;
        let stream = x.device.cuda_stream();
        let mut launch = stream.launch_builder(&self.0);
        launch
            .arg(&len)
            .arg(&rank)
            .arg(&no_layout)
            .arg(&input)
            .arg(&mut output);
        // SAFETY: these are the kernel's parameters, and both slices have `len` elements.
        unsafe { launch.launch(LaunchConfig::for_num_elems(len as u32)) }.map_err(Error::wrap)?;
        Ok((
            CudaStorage::wrap_cuda_slice(output, x.device.clone()),
            layout.shape().clone(),
        ))
    }
}

impl InplaceOp1 for Custom {
    fn name(&self) -> &'static str {
        "custom"
    }

    fn cpu_fwd(&self, _: &mut CpuStorage, _: &Layout) -> candle_core::Result<()> {
        candle_core::bail!("it runs only on a GPU")
    }

    fn cuda_fwd(&self, x: &mut CudaStorage, layout: &Layout) -> candle_core::Result<()> {
        let (len, stream) = (layout.shape().elem_count(), x.device.cuda_stream());
        let mut values = x
            .as_cuda_slice_mut::<f32>()?
            .slice_mut(layout.start_offset()..);
        let mut launch = stream.launch_builder(&self.0);
        launch.arg(&len).arg(&mut values);
        // SAFETY: these are the kernel's parameters, and the slice has `len` elements.
        unsafe { launch.launch(LaunchConfig::for_num_elems(len as u32)) }.map_err(Error::wrap)?;
        Ok(())
    }
}

/// Fails unless each runner has left just this kernel alone, `count` times, and says why.
fn only_left_alone(optimizations: &[Optimization], name: &str, count: usize) -> Result<()> {
    for optimization in optimizations {
        let is_it = matches!(
            &optimization.left_alone[..],
            [it] if it.name.contains(name) && it.count == count && !it.reason.is_empty()
        );
        ensure!(is_it, "expected {count} of {name}: {optimization:?}");
        ensure!(optimization.to_string().contains(name), "{optimization}");
    }
    Ok(())
}

fn custom_op_runs_between_fused_work(name: &str) -> Result<()> {
    let device = gpu()?;
    let custom = Custom::load(name, &device)?;
    let inputs = |seed| Ok([noise(seed, SHAPE, F32, &device)?]);
    let optimizations = pure_like_eager(&device, inputs, |[x]| {
        let first = (x * 2.0)?.sin()?.apply_op1_no_bwd(&custom)?;
        let second = (first + x)?
            .cos()?
            .narrow(0, 2, 7)?
            .apply_op1_no_bwd(&custom)?;
        Ok(vec![(second + 1.0)?.tanh()?])
    })?;
    only_left_alone(&optimizations, name, 2)
}

#[test]
#[ignore = "needs a GPU"]
fn a_custom_op_runs_as_it_is() -> Result<()> {
    custom_op_runs_between_fused_work("reverse")
}

#[test]
#[ignore = "needs a GPU"]
fn a_custom_op_with_the_name_of_a_candle_kernel_runs_as_it_is() -> Result<()> {
    custom_op_runs_between_fused_work("usqr_f32")
}

#[test]
#[ignore = "needs a GPU"]
fn a_custom_op_may_write_its_argument() -> Result<()> {
    let device = gpu()?;
    let custom = Custom::load("negate_in_place", &device)?;
    let inputs = |seed| Ok([noise(seed, SHAPE, F32, &device)?]);
    let optimizations = pure_like_eager(&device, inputs, |[x]| {
        let y = (x * 2.0)?.sin()?;
        let before = y.exp()?;
        y.narrow(0, 2, 7)?.inplace_op1(&custom)?;
        Ok(vec![(y.exp()? - before)?])
    })?;
    only_left_alone(&optimizations, "negate_in_place", 1)
}

#[test]
#[ignore = "needs a GPU"]
fn a_quantized_product_runs_as_it_is() -> Result<()> {
    let device = gpu()?;
    let weights = (noise(100, (64, SHAPE.1), F32, &Device::Cpu)? / 16.0)?;
    // Up to 8 rows take one kernel, and more rows another.
    each(
        "quantized",
        &[(GgmlDType::Q8_0, 1), (GgmlDType::Q4K, 12)],
        |_, (format, rows)| {
            let product =
                QMatMul::from_qtensor(QTensor::quantize_onto(&weights, format, &device)?)?;
            let inputs = |seed| Ok([noise(seed, (rows, SHAPE.1), F32, &device)?]);
            // The operand is exact, so that it is quantized just as in eager.
            let optimizations = pure_like_eager(&device, inputs, |[x]| {
                Ok(vec![(product.forward(&(x * 0.5)?.abs()?)? + 1.0)?.tanh()?])
            })?;
            for optimization in optimizations {
                let mut left_alone = optimization.left_alone.iter();
                let is_reported = left_alone.any(|it| it.name.contains("q8") && it.count > 0);
                ensure!(
                    is_reported,
                    "no quantized kernel is reported: {optimization:?}"
                );
            }
            Ok(())
        },
    )
}
