//! A stand-in for candle-flash-attn, which takes CUTLASS to build.
//!
//! Like it, this custom op allocates through candle, raises its kernel's limit on shared memory at
//! every call, and launches on candle's stream through the CUDA runtime, with one large parameter.
#![allow(unsafe_code)]

use std::ffi::{CString, c_char, c_void};
use std::ptr::null_mut;
use std::sync::LazyLock;

use anyhow::{Context, Result, ensure};
use candle_core::DType::F32;
use candle_core::{CpuStorage, CudaStorage, CustomOp3, Device, Layout, Shape, Tensor, bail};
use candle_nn::ops::softmax_last_dim;
use cuda_graph::cudarc::driver::{DevicePtr, DevicePtrMut};
use cuda_graph::cudarc::nvrtc::compile_ptx;
use cuda_graph_candle::{Graphed, Mode, Optimization, Stepper};
use cuda_graph_tests::models::noise;

use crate::matrix::check::{Check, SameBits, steps};
use crate::support::{assert_replayed, gpu, read};

const MAX_LENGTH: usize = 128;
const HEAD: usize = 64;
const HEADS: usize = 2;
const BATCH: usize = 2;
const WIDTH: usize = HEADS * HEAD;
/// More than the 48 KiB that a kernel gets without asking.
const SHARED_BYTES: usize = 2 * MAX_LENGTH * HEAD * size_of::<f32>();
/// `cudaFuncAttributeMaxDynamicSharedMemorySize`
const MAX_DYNAMIC_SHARED: u32 = 8;

type Raw = *mut c_void;

#[repr(C)]
struct Dim3([u32; 3]);

// candle links the runtime.
unsafe extern "C" {
    fn cudaLibraryLoadData(
        library: &mut Raw,
        code: *const c_char,
        jit_options: Raw,
        jit_values: Raw,
        jit_count: u32,
        options: Raw,
        values: Raw,
        count: u32,
    ) -> u32;
    fn cudaLibraryGetKernel(kernel: &mut usize, library: Raw, name: *const c_char) -> u32;
    fn cudaFuncSetAttribute(kernel: usize, attribute: u32, value: i32) -> u32;
    fn cudaLaunchKernel(
        kernel: usize,
        grid: Dim3,
        block: Dim3,
        arguments: *mut Raw,
        shared_bytes: usize,
        stream: Raw,
    ) -> u32;
}

/// It is never unloaded, like a kernel that is linked into the program.
static KERNEL: LazyLock<usize> = LazyLock::new(|| {
    let ptx = compile_ptx(include_str!("flash.cu")).unwrap();
    let code = CString::new(ptx.to_src()).unwrap().into_raw();
    let (mut library, mut kernel, none) = (null_mut(), 0, null_mut());
    // SAFETY: the code and the name are C strings that are never freed, and there are no options.
    unsafe {
        assert_eq!(
            cudaLibraryLoadData(&mut library, code, none, none, 0, none, none, 0),
            0
        );
        assert_eq!(
            cudaLibraryGetKernel(&mut kernel, library, c"attend".as_ptr()),
            0
        );
    }
    kernel
});

#[repr(C)]
struct Operand {
    start: u64,
    strides: [usize; 3],
}

impl Operand {
    fn new(storage: &CudaStorage, layout: &Layout) -> candle_core::Result<Self> {
        let &[batch, row, head, 1] = layout.stride() else {
            bail!("a head is not contiguous in {layout:?}");
        };
        let values = storage
            .as_cuda_slice::<f32>()?
            .slice(layout.start_offset()..);
        let start = values.device_ptr(&storage.device.cuda_stream()).0;
        Ok(Self {
            start,
            strides: [batch, row, head],
        })
    }
}

/// The struct of `flash.cu`. It has no padding, so every byte is set, as after flash-attn's `memset`.
#[repr(C)]
struct Params {
    operands: [Operand; 3],
    out: u64,
    log_sums: u64,
    queries: i32,
    keys: i32,
    unused: [usize; 40],
}

struct Attention;

impl CustomOp3 for Attention {
    fn name(&self) -> &'static str {
        "attention"
    }

    fn cpu_fwd(
        &self,
        _: &CpuStorage,
        _: &Layout,
        _: &CpuStorage,
        _: &Layout,
        _: &CpuStorage,
        _: &Layout,
    ) -> candle_core::Result<(CpuStorage, Shape)> {
        bail!("it runs only on a GPU")
    }

    fn cuda_fwd(
        &self,
        q: &CudaStorage,
        q_layout: &Layout,
        k: &CudaStorage,
        k_layout: &Layout,
        v: &CudaStorage,
        v_layout: &Layout,
    ) -> candle_core::Result<(CudaStorage, Shape)> {
        let (queries, keys) = (q_layout.dim(1)?, k_layout.dim(1)?);
        assert!(queries <= keys && keys <= MAX_LENGTH);
        for (layout, length) in [(q_layout, queries), (k_layout, keys), (v_layout, keys)] {
            assert_eq!(layout.dims(), [BATCH, length, HEADS, HEAD]);
        }
        let (device, stream) = (&q.device, q.device.cuda_stream());
        // SAFETY: the kernel writes every element.
        let mut out = unsafe { device.alloc::<f32>(BATCH * queries * WIDTH) }?;
        // This is freed before the kernel has run.
        let mut log_sums = device.alloc_zeros::<f32>(BATCH * queries * HEADS)?;
        let mut params = Params {
            operands: [
                Operand::new(q, q_layout)?,
                Operand::new(k, k_layout)?,
                Operand::new(v, v_layout)?,
            ],
            out: out.device_ptr_mut(&stream).0,
            log_sums: log_sums.device_ptr_mut(&stream).0,
            queries: queries as i32,
            keys: keys as i32,
            unused: [0; 40],
        };
        // SAFETY: that is the kernel's parameter, and the shapes have been checked.
        let statuses = unsafe {
            [
                cudaFuncSetAttribute(*KERNEL, MAX_DYNAMIC_SHARED, SHARED_BYTES as i32),
                cudaLaunchKernel(
                    *KERNEL,
                    Dim3([BATCH as u32, HEADS as u32, 1]),
                    Dim3([MAX_LENGTH as u32, 1, 1]),
                    [(&raw mut params).cast()].as_mut_ptr(),
                    SHARED_BYTES,
                    stream.cu_stream().cast(),
                ),
            ]
        };
        if statuses != [0, 0] {
            bail!("setting the limit and launching gave {statuses:?}");
        }
        let out = CudaStorage::wrap_cuda_slice(out, device.clone());
        Ok((out, q_layout.shape().clone()))
    }
}

/// Two layers of self-attention between ordinary ops. A cache makes them attend to earlier calls.
struct Model {
    projection: Tensor,
    caches: [Option<Tensor>; 2],
}

impl Model {
    fn new(device: &Device) -> Result<Self> {
        let projection = (noise(100, (WIDTH, 3 * WIDTH), F32, device)? / 12.0)?;
        Ok(Self {
            projection,
            caches: [None, None],
        })
    }

    fn step(&mut self, x: &Tensor) -> candle_core::Result<Tensor> {
        let mut x = x.clone();
        for cache in &mut self.caches {
            let projected = (&x * 0.5)?.tanh()?.broadcast_matmul(&self.projection)?;
            let new = projected.reshape((BATCH, (), 3, HEADS, HEAD))?;
            let all = match cache.take() {
                Some(old) => Tensor::cat(&[&old, &new], 1)?.contiguous()?,
                None => new.clone(),
            };
            let (q, k, v) = (
                new.get_on_dim(2, 0)?,
                all.get_on_dim(2, 1)?,
                all.get_on_dim(2, 2)?,
            );
            let attended = q.apply_op3_no_bwd(&k, &v, &Attention)?;
            x = (attended.flatten_from(2)? + x)?.sin()?;
            *cache = Some(all);
        }
        Ok(x)
    }

    /// One step from empty caches, which is a pure function.
    fn forward(&self, x: &Tensor) -> candle_core::Result<Tensor> {
        Self {
            projection: self.projection.clone(),
            caches: [None, None],
        }
        .step(x)
    }
}

fn input(seed: u64, length: usize, device: &Device) -> Result<Tensor> {
    Ok(noise(seed, (BATCH, length, WIDTH), F32, device)?)
}

/// A prompt, and then single tokens.
fn script(device: &Device) -> Result<Vec<Tensor>> {
    steps(|index| input(index as u64, if index == 0 { 20 } else { 1 }, device))
}

fn must_be_close(actual: &Tensor, expected: &Tensor) -> Result<()> {
    let errors = read(&(actual - expected)?.abs()?)?;
    let largest = errors
        .into_iter()
        .max_by(f32::total_cmp)
        .context("it is empty")?;
    ensure!(largest <= 1e-4, "it is off by {largest:e}");
    Ok(())
}

fn must_have_fused_around_it(optimization: &Optimization) -> Result<()> {
    let is_fused = optimization.failure.is_none() && optimization.kernels < optimization.ops;
    let is_named = (optimization.left_alone.iter()).any(|it| it.name.contains("attend"));
    ensure!(is_fused && is_named, "{optimization}");
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn the_stand_in_computes_attention() -> Result<()> {
    let device = gpu()?;
    let operand = |seed, length| noise(seed, (BATCH, HEADS, length, HEAD), F32, &device);
    let (q, k, v) = (
        operand(0, 1)?,
        operand(1, MAX_LENGTH)?,
        operand(2, MAX_LENGTH)?,
    );
    let scores = (q.matmul(&k.t()?)? / (HEAD as f64).sqrt())?;
    let expected = softmax_last_dim(&scores)?.matmul(&v)?;
    let [q, k, v] = [q, k, v].map(|x| x.transpose(1, 2));
    let actual = q?.apply_op3_no_bwd(&k?, &v?, &Attention)?;
    must_be_close(&actual.transpose(1, 2)?, &expected)
}

#[test]
#[ignore = "needs a GPU"]
fn it_replays_bit_for_bit() -> Result<()> {
    let device = gpu()?;
    let model = Model::new(&device)?;
    let inputs = |seed| Ok([input(seed, 48, &device)?]);
    SameBits("attention").graphed(&device, inputs, |[x]| model.forward(x))
}

/// The kernel's parameter changes at every call.
#[test]
#[ignore = "needs a GPU"]
fn it_is_bit_equal_with_a_growing_cache() -> Result<()> {
    let device = gpu()?;
    let script = &script(&device)?;
    SameBits("attention").stepped(&device, || {
        let mut model = Model::new(&device)?;
        Ok(move |index: usize| model.step(&script[index]))
    })
}

#[test]
#[ignore = "needs a GPU"]
fn it_replays_between_fused_kernels() -> Result<()> {
    let device = gpu()?;
    let model = Model::new(&device)?;
    let mut graphed = Graphed::new(&device, |[x]| model.forward(x))?.optimized();
    steps(|index| {
        let x = input(index as u64, 48, &device)?;
        must_be_close(&graphed.run([&x])?, &model.forward(&x)?)
    })
    .with_context(|| format!("[{}] [{}]", graphed.report(), graphed.optimization()))?;
    assert_replayed(graphed.report());
    must_have_fused_around_it(&graphed.optimization())
}

#[test]
#[ignore = "needs a GPU"]
fn it_runs_between_fused_kernels_with_a_growing_cache() -> Result<()> {
    let device = gpu()?;
    let (mut model, mut eager) = (Model::new(&device)?, Model::new(&device)?);
    let (mut stepper, script) = (Stepper::new(&device)?.optimized(), script(&device)?);
    steps(|index| {
        let x = &script[index];
        must_be_close(&stepper.run(|| model.step(x))?, &eager.step(x)?)
    })
    .with_context(|| format!("[{}] [{}]", stepper.report(), stepper.optimization()))?;
    let report = stepper.report();
    ensure!(
        report.fallbacks.is_empty() && report.last == Some(Mode::Captured),
        "{report}"
    );
    must_have_fused_around_it(&stepper.optimization())
}
