//! The hook of cuDNN's convolution.
//!
//! cuDNN leaves the padding in its kernels' arguments uninitialised. So two traces cannot be compared
//! by those bytes, nor can pointers among them be moved. The call itself is what the trace holds.

use std::{ptr, slice};

use super::{
    Raw, SUCCESS, await_inputs, cuMemAllocAsync, cuMemFreeAsync, cuMemcpyDtoDAsync_v2, real,
};
use crate::device::raw::Stream;
use crate::intercept::recorder::{self, Handled};
use crate::intercept::{neighbours, process};
use crate::trace::Convolution;

const EXECUTION_FAILED: u32 = 5000;
const MAX_DIMENSIONS: usize = 8;
const DOUBLE: i32 = 1;
/// cuDNN picks kernels by alignment up to this.
const ALIGNMENT: u64 = 16;

type Sizes = [i32; MAX_DIMENSIONS];

/// What a descriptor holds.
#[derive(Default)]
struct Descriptor {
    element: i32,
    dimensions: i32,
    /// A tensor's sizes and strides, a filter's sizes, or a convolution's padding, strides and dilation.
    sizes: [Sizes; 3],
    /// A filter's format, or a convolution's mode, number of groups and kind of arithmetic.
    settings: [i32; 3],
}

impl Descriptor {
    /// `None` if cuDNN refuses a question.
    fn ask(ask: impl FnOnce(&mut Self) -> u32) -> Option<Self> {
        let mut answers = Self::default();
        (ask(&mut answers) == SUCCESS).then_some(answers)
    }

    unsafe fn of_tensor(raw: Raw) -> Option<Self> {
        // SAFETY: the caller's descriptor, and each array has that many entries.
        Self::ask(|d| unsafe {
            let [sizes, strides, _] = d.sizes.each_mut().map(|sizes| sizes.as_mut_ptr());
            let (most, count) = (MAX_DIMENSIONS as i32, &mut d.dimensions);
            real::cudnnGetTensorNdDescriptor(raw, most, &mut d.element, count, sizes, strides)
        })
    }

    unsafe fn of_filter(raw: Raw) -> Option<Self> {
        // SAFETY: as above.
        Self::ask(|d| unsafe {
            let (most, count) = (MAX_DIMENSIONS as i32, &mut d.dimensions);
            let (format, sizes) = (&mut d.settings[0], d.sizes[0].as_mut_ptr());
            real::cudnnGetFilterNdDescriptor(raw, most, &mut d.element, format, count, sizes)
        })
    }

    unsafe fn of_convolution(raw: Raw) -> Option<Self> {
        // SAFETY: as above.
        Self::ask(|d| unsafe {
            let [pads, strides, gaps] = d.sizes.each_mut().map(|sizes| sizes.as_mut_ptr());
            let [mode, groups, arithmetic] = &mut d.settings;
            // The batch and the channels have no such settings.
            let (most, count, element) =
                (MAX_DIMENSIONS as i32 - 2, &mut d.dimensions, &mut d.element);
            real::cudnnGetConvolutionNdDescriptor(
                raw, most, count, pads, strides, gaps, mode, element,
            ) | real::cudnnGetConvolutionGroupCount(raw, groups)
                | real::cudnnGetConvolutionMathType(raw, arithmetic)
        })
    }

    fn sizes(&self, which: usize) -> &[i32] {
        &self.sizes[which][..(self.dimensions as usize).min(MAX_DIMENSIONS)]
    }

    fn element_bytes(&self) -> Option<usize> {
        match self.element {
            0 => Some(4),
            DOUBLE => Some(8),
            2 | 9 => Some(2),
            _ => None,
        }
    }

    /// From a tensor's first element to the end of its last.
    fn tensor_bytes(&self) -> Option<usize> {
        let reach = |(&size, &stride): (&i32, &i32)| {
            Some(usize::try_from(size - 1).ok()? * usize::try_from(stride).ok()?)
        };
        let last: Option<usize> = self.sizes(0).iter().zip(self.sizes(1)).map(reach).sum();
        (last? + 1).checked_mul(self.element_bytes()?)
    }

    fn filter_bytes(&self) -> Option<usize> {
        let times = |bytes: usize, &size: &i32| bytes.checked_mul(size.try_into().ok()?);
        self.sizes(0).iter().try_fold(self.element_bytes()?, times)
    }

    fn numbers(&self) -> impl Iterator<Item = i64> {
        let sizes = (0..3).flat_map(|which| self.sizes(which)).copied();
        let all = [self.element].into_iter().chain(sizes).chain(self.settings);
        all.map(i64::from)
    }
}

/// A factor, or a copy of it if it is in an input of a step that is to be replayed. A replay can point
/// the copy to other inputs.
struct Factor {
    address: u64,
    block: Option<(u64, Raw)>,
}

impl Factor {
    /// `address` must have that many bytes, and `stream` be alive.
    unsafe fn new(address: u64, bytes: usize, stream: Raw) -> Self {
        let (mut factor, mut block) = (
            Self {
                address,
                block: None,
            },
            0,
        );
        // SAFETY: the block has room for the copy, and `drop` frees it behind its use.
        unsafe {
            if recorder::is_replayed_input(address)
                && cuMemAllocAsync(&mut block, bytes + ALIGNMENT as usize, stream) == SUCCESS
            {
                factor.block = Some((block, stream));
                let copy = block + (address & address.wrapping_neg()) % ALIGNMENT;
                if cuMemcpyDtoDAsync_v2(copy, address, bytes, stream) == SUCCESS {
                    factor.address = copy;
                }
            }
        }
        factor
    }
}

impl Drop for Factor {
    fn drop(&mut self) {
        if let Some((block, stream)) = self.block {
            // SAFETY: we own the block.
            unsafe { cuMemFreeAsync(block, stream) };
        }
    }
}

#[rustfmt::skip]
pub unsafe extern "C" fn cudnnConvolutionForward(
    handle: Raw, alpha: Raw, x_form: Raw, x: u64, filter_form: Raw, filter: u64, form: Raw,
    algorithm: i32, workspace: u64, workspace_bytes: usize, beta: Raw, y_form: Raw, y: u64,
) -> u32 {
    // SAFETY: the caller's own call, on its factors or on copies of them.
    let real = |x, filter| unsafe {
        real::cudnnConvolutionForward(
            handle, alpha, x_form, x, filter_form, filter, form, algorithm, workspace,
            workspace_bytes, beta, y_form, y,
        )
    };
    if neighbours::are_quiet(Stream::PER_THREAD) {
        return real(x, filter);
    }
    if !await_inputs(&|visit| [x, filter, y].into_iter().for_each(visit)) {
        return EXECUTION_FAILED;
    }
    let extras = [algorithm.into(), workspace_bytes as i64];
    // SAFETY: the caller's handle, descriptors and scales.
    let describe = || unsafe { describe(handle, [x_form, filter_form, form, y_form], [alpha, beta]) };
    let Some((stream, bytes, mut settings)) = recorder::is_tracing().then(describe).flatten() else {
        process::catch_up();
        return real(x, filter);
    };
    settings.extend(extras);
    // SAFETY: the descriptors give those sizes.
    let factors = unsafe { [Factor::new(x, bytes[0], stream), Factor::new(filter, bytes[1], stream)] };
    let [x, filter] = factors.each_ref().map(|factor| factor.address);
    let call = Convolution { settings, addresses: [x, filter, y, workspace] };
    match recorder::convolve(call, Stream::from_raw(stream), || real(x, filter)) {
        Handled::No => real(x, filter),
        Handled::With(status) => status,
        Handled::Refused => EXECUTION_FAILED,
    }
}

/// The call's stream, the bytes of its two factors, and its settings. `None` leaves it to the net.
unsafe fn describe(
    handle: Raw,
    [x, filter, form, y]: [Raw; 4],
    scales: [Raw; 2],
) -> Option<(Raw, [usize; 2], Vec<i64>)> {
    let mut stream = ptr::null_mut();
    // SAFETY: the caller's own handle and descriptors, which cuDNN checks for null.
    let descriptors = unsafe {
        (real::cudnnGetStream(handle, &mut stream) == SUCCESS).then_some(())?;
        [
            Descriptor::of_tensor(x)?,
            Descriptor::of_filter(filter)?,
            Descriptor::of_convolution(form)?,
            Descriptor::of_tensor(y)?,
        ]
    };
    let [x, filter, _, y] = &descriptors;
    let mut settings = Vec::from_iter(descriptors.iter().flat_map(Descriptor::numbers));
    for scale in scales {
        let bytes = if y.element == DOUBLE { 8 } else { 4 };
        // SAFETY: a scale is a `double` for that type, and a `float` for the others.
        let bits =
            (!scale.is_null()).then(|| unsafe { slice::from_raw_parts(scale.cast(), bytes) });
        settings.push(crate::trace::word_at(bits?).cast_signed());
    }
    Some((
        stream,
        [x.tensor_bytes()?, filter.filter_bytes()?],
        settings,
    ))
}
