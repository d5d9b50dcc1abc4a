//! Compiles this module's kernels with NVRTC, and launches them on candle's tensors.
#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::ffi::c_void;
use std::fmt::Write;
use std::sync::{Arc, Mutex, PoisonError};
use std::{fmt, ptr};

use candle_core::{DType, Device, Tensor};
use cuda_graph::DriverError;
use cuda_graph::cudarc::driver::sys::{CUdevice_attribute, CUfunction_attribute};
use cuda_graph::cudarc::driver::{CudaFunction, CudaStream};
use cuda_graph::sys::{CUlaunchAttribute, CUlaunchAttributeID, CUlaunchConfig, CUresult, Driver};
use cuda_graph_compiler::emit::ELEMENTS;
use cuda_graph_compiler::nvrtc;
use cuda_graph_compiler::specialize::few_rows;

use crate::trace::Launch;
use crate::{Error, Result};

/// The bytes that a kernel loads at once, and so the alignment that its tensors need.
pub(super) const VECTOR_BYTES: usize = 16;
/// The most blocks along a grid's second or third axis.
pub(super) const MAX_GRID: usize = 65_535;
/// The first architecture on which a kernel can start before the previous one has ended.
const HOPPER: i32 = 90;
/// Kernels overlap on a multiprocessor only if they divide its cache and shared memory alike.
const SHARED_PERCENT: i32 = 25;

/// The text of a `.cu` file, with the prelude and its constants in front.
pub(super) struct Source(String);

impl Source {
    pub(super) fn new(file: &str, dtype: DType, constants: &[(&str, usize)]) -> Self {
        let types = [
            ("F32", DType::F32),
            ("F16", DType::F16),
            ("BF16", DType::BF16),
        ];
        let types = types.map(|(name, named)| (name, usize::from(named == dtype)));
        let mut text = String::new();
        for (name, value) in types.iter().chain(constants) {
            _ = writeln!(text, "#define {name} {value}u");
        }
        Self(
            [
                &text,
                ELEMENTS,
                few_rows::TEMPLATE,
                include_str!("prelude.cu"),
                file,
            ]
            .join("\n"),
        )
    }

    /// PTX for compute capability `architecture / 10`. Layers of one shape share it.
    pub(super) fn compile(self, architecture: i32) -> Result<Arc<Ptx>> {
        type Compiled = BTreeMap<(i32, String), Arc<Ptx>>;
        static COMPILED: Mutex<Compiled> = Mutex::new(BTreeMap::new());
        let compiled = || COMPILED.lock().unwrap_or_else(PoisonError::into_inner);

        let key = (architecture, self.0);
        if let Some(known) = compiled().get(&key) {
            return Ok(known.clone());
        }
        let text =
            nvrtc::compile_ptx(&key.1, Some(architecture)).map_err(candle_core::Error::wrap)?;
        let mut compiled = compiled();
        let ptx = Ptx {
            name: format!("cuda_graph_candle::decode::{}", compiled.len()),
            text,
        };
        Ok(compiled.entry(key).or_insert(Arc::new(ptx)).clone())
    }
}

#[cfg_attr(not(feature = "cuda"), allow(dead_code))]
pub(super) struct Ptx {
    /// What candle keeps the loaded module under.
    name: String,
    pub(super) text: String,
}

/// A CUDA device, with what the kernels need to know of it.
pub(super) struct Gpu {
    device: Device,
    stream: Arc<CudaStream>,
    architecture: i32,
    pub(super) multiprocessors: usize,
}

impl Gpu {
    /// `None` for the CPU.
    pub(super) fn of(device: &Device) -> Result<Option<Self>> {
        if device.is_cpu() {
            return Ok(None);
        }
        if !device.is_cuda() {
            return Err(Error::Unsupported("decoding needs the CPU or a CUDA GPU"));
        }
        let stream = candle::stream(device)?;
        let context = stream.context();
        let (major, minor) = context.compute_capability().map_err(driver_error)?;
        let count = CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT;
        Ok(Some(Self {
            device: device.clone(),
            architecture: HOPPER.min(major * 10 + minor),
            multiprocessors: context.attribute(count).map_err(driver_error)?.max(1) as usize,
            stream,
        }))
    }

    pub(super) fn load<const N: usize>(
        &self,
        source: Source,
        names: [&str; N],
    ) -> Result<[Kernel; N]> {
        let ptx = source.compile(self.architecture)?;
        let load = |name| {
            let function = candle::function(&self.device, &ptx, name)?;
            let carveout = CUfunction_attribute::CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT;
            function
                .set_attribute(carveout, SHARED_PERCENT)
                .map_err(driver_error)?;
            Ok(Kernel {
                function,
                stream: self.stream.clone(),
                starts_early: self.architecture >= HOPPER,
            })
        };
        let kernels = names.into_iter().map(load).collect::<Result<Vec<_>>>()?;
        Ok(kernels.try_into().expect("there is one for each name"))
    }
}

fn driver_error(error: cuda_graph::cudarc::driver::DriverError) -> Error {
    cuda_graph::Error::from(error).into()
}

/// A kernel's argument. One of 32 bits is in the low half, which is where the driver looks.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub(super) struct Arg(pub(super) u64);

impl Arg {
    /// The address of a contiguous tensor.
    pub(super) fn tensor(tensor: &Tensor) -> Result<Self> {
        let address = candle::address(tensor).filter(|_| tensor.is_contiguous());
        let reason = "a tensor is not one whole block of its memory";
        address.map(Self).ok_or(Error::Unsupported(reason))
    }

    /// The same, or null.
    pub(super) fn optional(tensor: Option<&Tensor>) -> Result<Self> {
        tensor.map_or(Ok(Self(0)), Self::tensor)
    }

    /// A `u32` argument. The caller has checked that `count` fits.
    pub(super) fn count(count: usize) -> Self {
        Self(count as u64)
    }

    pub(super) fn float(value: f32) -> Self {
        Self(value.to_bits().into())
    }
}

/// `tensor` itself if a kernel can read it in whole vectors, and otherwise a copy.
pub(super) fn aligned(tensor: &Tensor) -> Result<Tensor> {
    let offset = tensor.layout().start_offset() * tensor.dtype().size_in_bytes();
    if tensor.is_contiguous() && offset.is_multiple_of(VECTOR_BYTES) {
        return Ok(tensor.clone());
    }
    Ok(tensor.force_contiguous()?)
}

#[derive(Clone)]
pub(super) struct Kernel {
    function: CudaFunction,
    stream: Arc<CudaStream>,
    starts_early: bool,
}

impl Kernel {
    /// Queues the kernel behind candle's work. It keeps to the rules at the top of `prelude.cu`.
    ///
    /// # Safety
    ///
    /// The arguments must be those that the kernel declares. Each tensor must be alive, on this
    /// device, and of the size and alignment that the kernel takes for this shape of launch.
    pub(super) unsafe fn launch<const N: usize>(
        &self,
        grid: [usize; 3],
        threads: usize,
        mut arguments: [Arg; N],
    ) -> Result<()> {
        let mut early = CUlaunchAttribute {
            id: CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
            ..CUlaunchAttribute::default()
        };
        early.value.programmaticStreamSerializationAllowed = 1;
        // The driver refuses a size that has been saturated.
        let [x, y, z] = grid.map(|size| size.try_into().unwrap_or(u32::MAX));
        let mut places = (arguments.each_mut()).map(|place| ptr::from_mut(place).cast::<c_void>());
        let launch = Launch {
            function: self.function.cu_function().cast(),
            grid: [x, y, z],
            block: [threads as u32, 1, 1],
            shared_bytes: 0,
            programmatic: self.starts_early,
            arguments: places.as_mut_ptr(),
        };
        let driver = Driver::get().map_err(cuda_graph::Error::from)?;
        (self.stream.context().bind_to_thread()).map_err(driver_error)?;
        let forward = |stream: *mut c_void| {
            let config = CUlaunchConfig {
                gridDimX: x,
                gridDimY: y,
                gridDimZ: z,
                blockDimX: threads as u32,
                blockDimY: 1,
                blockDimZ: 1,
                sharedMemBytes: 0,
                hStream: stream.cast(),
                attrs: &raw mut early,
                numAttrs: self.starts_early.into(),
            };
            // SAFETY: the function and the stream are alive, and the rest is the caller's contract.
            unsafe {
                driver.cuLaunchKernelEx(
                    &config,
                    launch.function.cast(),
                    launch.arguments,
                    ptr::null_mut(),
                )
            }
            .0
        };
        // SAFETY: likewise.
        let status = CUresult(unsafe {
            crate::execute::launch(&launch, self.stream.cu_stream().cast(), forward)
        });
        if status != CUresult::CUDA_SUCCESS {
            return Err(Error::Graph(
                DriverError::new("cuLaunchKernelEx", status).into(),
            ));
        }
        // cudarc would order other streams by events that this launch has not recorded. Its
        // tracking is off during a capture.
        if self.stream.context().is_managing_stream_synchronization() {
            self.stream.synchronize().map_err(driver_error)?;
        }
        Ok(())
    }
}

impl fmt::Debug for Kernel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Kernel").finish_non_exhaustive()
    }
}

/// What candle has only with its `cuda` feature.
#[cfg(feature = "cuda")]
mod candle {
    use candle_core::Storage;
    use candle_core::cuda::CudaStorageSlice;
    use cuda_graph::cudarc::driver::DevicePtr;

    use super::{Arc, CudaFunction, CudaStream, Device, Ptx, Result, Tensor};

    pub(super) fn stream(device: &Device) -> Result<Arc<CudaStream>> {
        Ok(device.as_cuda_device()?.cuda_stream())
    }

    pub(super) fn function(device: &Device, ptx: &Ptx, name: &str) -> Result<CudaFunction> {
        let device = device.as_cuda_device()?;
        let function = device.get_or_load_custom_func(name, &ptx.name, &ptx.text)?;
        Ok(function.into_cuda_function())
    }

    /// `None` also if the storage is too short, which `Tensor::from_storage` does not check.
    pub(super) fn address(tensor: &Tensor) -> Option<u64> {
        let (storage, layout) = tensor.storage_and_layout();
        let Storage::Cuda(storage) = &*storage else {
            return None;
        };
        // An in-place op can swap the storage for one of another type.
        if candle_core::backend::BackendStorage::dtype(storage) != tensor.dtype() {
            return None;
        }
        macro_rules! extent {
            ($($variant:ident)*) => {
                match &storage.slice {
                    $(CudaStorageSlice::$variant(all) => (all.device_ptr(all.stream()).0, all.len()),)*
                    _ => return None,
                }
            };
        }
        let (start, length) = extent!(U32 I64 BF16 F16 F32);
        let offset = layout.start_offset();
        (offset.checked_add(tensor.elem_count())? <= length)
            .then(|| start + (offset * tensor.dtype().size_in_bytes()) as u64)
    }
}

#[cfg(not(feature = "cuda"))]
mod candle {
    use super::{Arc, CudaFunction, CudaStream, Device, Error, Ptx, Result, Tensor};

    pub(super) fn stream(_: &Device) -> Result<Arc<CudaStream>> {
        Err(Error::MissingFeature)
    }

    pub(super) fn function(_: &Device, _: &Ptx, _: &str) -> Result<CudaFunction> {
        Err(Error::MissingFeature)
    }

    pub(super) fn address(_: &Tensor) -> Option<u64> {
        None
    }
}

#[cfg(test)]
mod tests {
    use super::super::{attention, linear, progress, sampler};
    use super::*;

    #[test]
    #[ignore = "needs NVRTC"]
    fn the_toolkit_compiles_every_kernel_for_every_type() -> Result<()> {
        for dtype in [DType::F32, DType::F16, DType::BF16] {
            for architecture in [75, 80, HOPPER] {
                let sources = [
                    linear::Plan::new(576, dtype).source(true, true),
                    linear::Plan::new(8192, dtype).source(false, false),
                    attention::Plan::new([8, 2, 80], dtype, 1, 4096, 132).source(),
                    sampler::source(dtype),
                    progress::source(),
                ];
                for source in sources {
                    let ptx = source.compile(architecture)?;
                    let kernels = ptx.text.matches(".entry").count();
                    let waits = ptx.text.matches("griddepcontrol.wait").count();
                    assert!(kernels > 0);
                    assert_eq!(waits, if architecture == HOPPER { kernels } else { 0 });
                }
            }
        }
        Ok(())
    }
}
