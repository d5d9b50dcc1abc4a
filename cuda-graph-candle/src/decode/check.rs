//! The checks that stand between a caller's tensors and the kernels.

use std::ops::RangeInclusive;

use candle_core::{DType, Device, Tensor};

use crate::{Error, Result};

pub(super) fn invalid(what: &'static str, expected: impl ToString, found: impl ToString) -> Error {
    Error::Invalid {
        what,
        expected: expected.to_string(),
        found: found.to_string(),
    }
}

pub(super) fn float(what: &'static str, dtype: DType) -> Result<()> {
    match dtype {
        DType::F32 | DType::F16 | DType::BF16 => Ok(()),
        other => Err(invalid(what, "f32, f16 or bf16", other.as_str())),
    }
}

pub(super) fn within(what: &'static str, value: usize, range: RangeInclusive<usize>) -> Result<()> {
    if range.contains(&value) {
        return Ok(());
    }
    let expected = format!("from {} to {}", range.start(), range.end());
    Err(invalid(what, expected, value))
}

/// Refuses a shape that no memory could hold, before its product can overflow.
pub(super) fn size(what: &'static str, dims: &[usize]) -> Result<()> {
    let elements = dims.iter().fold(1_usize, |n, &dim| n.saturating_mul(dim));
    within(what, elements, 0..=1 << 40)
}

/// Refuses a tensor that candle's kernels, which index with 32 bits, would overrun or never finish.
pub(super) fn indexable(what: &'static str, dims: &[usize]) -> Result<()> {
    let elements = (dims.iter()).fold(1_usize, |n, &dim| n.saturating_mul(dim.max(1)));
    within(what, elements, 0..=i32::MAX as usize)
}

pub(super) fn placed(
    what: &'static str,
    tensor: &Tensor,
    dtype: DType,
    device: &Device,
) -> Result<()> {
    if !tensor.device().same_device(device) {
        let found = format!("on {:?}", tensor.device());
        return Err(invalid(what, format!("on {device:?}"), found));
    }
    if tensor.dtype() != dtype {
        return Err(invalid(what, dtype.as_str(), tensor.dtype().as_str()));
    }
    Ok(())
}

pub(super) fn shaped(what: &'static str, tensor: &Tensor, dims: &[usize]) -> Result<()> {
    if tensor.dims() == dims {
        return Ok(());
    }
    Err(misshapen(what, tensor, format_args!("{dims:?}")))
}

pub(super) fn misshapen(what: &'static str, tensor: &Tensor, shape: std::fmt::Arguments) -> Error {
    let found = format!("{:?}", tensor.dims());
    invalid(what, format!("of shape {shape}"), found)
}
