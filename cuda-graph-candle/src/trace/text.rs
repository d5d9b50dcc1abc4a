//! Ops and their values in words, for logs and error messages.

use std::borrow::Cow;
use std::fmt;

use super::op::{DEVICE_ADDRESSES, word_at};
use super::{Collective, Distribution, Kernel, Op, Trace};

/// The starts of the names of candle's kernels that are not named after their operation.
const OPERATIONS: [(&str, &str); 10] = [
    ("is_", "index_select"),
    ("ia_", "index_add"),
    ("sa_", "scatter_add"),
    ("s_", "scatter"),
    ("cast_", "to_dtype"),
    ("where_", "where_cond"),
    ("copy2d_", "cat or slice_set"),
    ("ucopy_", "contiguous"),
    ("affine_", "affine, or arithmetic with a number"),
    ("asort_", "arg_sort"),
];
const TYPES: [&str; 10] = [
    "u8", "u32", "i16", "i32", "i64", "f16", "bf16", "f32", "f64", "f8_e4m3",
];
/// Their kernels have a `b` in front, as those of unary operations have a `u`.
const BINARY: [&str; 6] = ["add", "sub", "mul", "div", "minimum", "maximum"];

/// The candle operation that launches a kernel, if its name is like those of candle's.
fn operation_of(kernel: &str) -> Option<&str> {
    let stem = (TYPES.iter()).find_map(|suffix| kernel.strip_suffix(suffix)?.strip_suffix('_'))?;
    let listed = OPERATIONS
        .iter()
        .find(|(start, _)| kernel.starts_with(start));
    let unprefixed = || {
        (stem.strip_prefix("fast_"))
            .or_else(|| stem.strip_prefix('b').filter(|rest| BINARY.contains(rest)))
            .or_else(|| stem.strip_prefix('u').filter(|_| !stem.starts_with("up")))
    };
    Some((listed.map(|(_, name)| *name).or_else(unprefixed)).unwrap_or(stem))
}

/// One value of an op.
pub(super) struct Value<'a> {
    pub(super) name: Cow<'static, str>,
    pub(super) bytes: Cow<'a, [u8]>,
}

fn word(name: &'static str, word: u64) -> Value<'static> {
    Value {
        name: name.into(),
        bytes: word.to_ne_bytes().to_vec().into(),
    }
}

pub(super) fn arguments<'a>(each: impl Iterator<Item = &'a [u8]>) -> Vec<Value<'a>> {
    let value = |(index, bytes): (usize, &'a [u8])| Value {
        name: format!("argument {index}").into(),
        bytes: bytes.into(),
    };
    each.enumerate().map(value).collect()
}

/// Up to 8 bytes as the number that they most likely are. `kernel` tells the two half types apart.
pub(super) fn number(bytes: &[u8], kernel: &str) -> String {
    let bits = word_at(bytes);
    let is_usual = |value: f64| (1e-30..1e30).contains(&value.abs());
    let single = f32::from_bits(bits as u32);
    match bytes.len() {
        2 if kernel.ends_with("_bf16") => half::bf16::from_bits(bits as u16).to_string(),
        2 if kernel.ends_with("_f16") => half::f16::from_bits(bits as u16).to_string(),
        4 if is_usual(single.into()) => format!("{single:?}"),
        8 if is_usual(f64::from_bits(bits)) => format!("{:?}", f64::from_bits(bits)),
        _ if bits < DEVICE_ADDRESSES.start => bits.to_string(),
        _ => format!("{bits:#x}"),
    }
}

impl Op {
    pub(super) fn kernel_name(&self) -> &str {
        match self {
            Self::Kernel(kernel) => &kernel.function.name,
            _ => "",
        }
    }

    /// The candle operation that it belongs to, if that can be told.
    pub(super) fn operation(&self) -> Option<&str> {
        match self {
            Self::Kernel(kernel) => operation_of(&kernel.function.name),
            Self::Product(..) => Some("matmul"),
            Self::Convolution(..) => Some("conv1d or conv2d"),
            Self::Draw(_) => Some("rand or randn"),
            _ => None,
        }
    }

    /// Its kernel's name, or else its kind.
    pub(crate) fn label(&self) -> &str {
        match self {
            Self::Kernel(kernel) => &kernel.function.name,
            Self::Convolution(..) => "cuDNN",
            Self::Collectives(_) => "NCCL",
            Self::Copy { .. } => "copy",
            Self::Fill { .. } => "fill",
            Self::Upload { .. } => "upload",
            _ => self.operation().unwrap_or("captured work"),
        }
    }

    /// What it is, briefly.
    pub(super) fn name(&self) -> String {
        match self {
            Self::Kernel(kernel) => format!("kernel {}", kernel.function.name.escape_debug()),
            Self::Product(product, _) => {
                let ([m, n, k], batch) = (product.size, product.batch);
                format!("the product of {batch} × {n} × {k} by {k} × {m}")
            }
            Self::Convolution(..) => "cudnnConvolutionForward".into(),
            Self::Copy { bytes, .. } => format!("the copy of {bytes} bytes"),
            Self::Fill { bytes, .. } => format!("the fill of {bytes} bytes"),
            Self::Upload { bytes, .. } => format!("the upload of {} bytes", bytes.len()),
            Self::Draw(draw) if draw.distribution == Distribution::Bits => {
                format!("curandGenerate of {}", draw.count)
            }
            Self::Draw(draw) => format!("curandGenerate{:?} of {}", draw.distribution, draw.count),
            Self::Collectives(calls) => {
                let name = |call: &Collective| format!("nccl{:?} of {}", call.routine, call.count);
                Vec::from_iter(calls.iter().map(name)).join(" with ")
            }
            Self::Alloc { bytes, .. } => format!("the allocation of {bytes} bytes"),
            Self::Free { .. } => "the free".into(),
            Self::Foreign(nodes) => format!("the captured work of {} nodes", nodes.len()),
            Self::Keep { .. } => "the kept tensor".into(),
            Self::Output { what, .. } => what.clone(),
        }
    }

    /// The rest of what it is, apart from its [`values`](Self::values).
    pub(super) fn form(&self) -> String {
        match self {
            Self::Kernel(Kernel {
                grid,
                block,
                shared_bytes,
                attributes,
                ..
            }) => {
                let shape = format!(" <<<{grid:?}, {block:?}, {shared_bytes}>>>");
                match *attributes == Default::default() {
                    true => shape,
                    false => format!("{shape} {attributes:?}"),
                }
            }
            Self::Product(product, _) => {
                let layouts = product.matrices.map(|m| (m.element, m.leading, m.stride));
                format!(" {:?}", (product.transposes, layouts, product.method))
            }
            Self::Convolution(call, _) => format!(" {:?}", call.settings),
            _ => String::new(),
        }
    }

    /// Its addresses and numbers.
    pub(super) fn values(&self) -> Vec<Value<'_>> {
        match self {
            Self::Kernel(kernel) => arguments(kernel.each_argument()),
            Self::Product(product, _) => {
                // candle hands its factors to cuBLAS in reverse.
                let [right, left, result] = product.matrices.map(|matrix| matrix.address);
                vec![
                    word("the left factor", left),
                    word("the right factor", right),
                    word("the result", result),
                    word("alpha", product.scales[0]),
                    word("beta", product.scales[1]),
                ]
            }
            Self::Convolution(call, _) => {
                let names = ["the input", "the filter", "the result", "the workspace"];
                let values = names.into_iter().zip(call.addresses);
                Vec::from_iter(values.map(|(name, address)| word(name, address)))
            }
            &Self::Copy { to, from, .. } => vec![word("the target", to), word("the source", from)],
            &Self::Fill { to, value, .. } => {
                vec![word("the target", to), word("the value", value.into())]
            }
            Self::Upload { to, bytes, .. } => {
                let (name, bytes) = ("the content".into(), bytes[..].into());
                vec![word("the target", *to), Value { name, bytes }]
            }
            Self::Draw(draw) => vec![
                word("the target", draw.to),
                word("the generator", draw.generator as u64),
                word("the mean", draw.parameters[0]),
                word("the spread", draw.parameters[1]),
            ],
            Self::Collectives(calls) => Vec::from_iter(calls.iter().flat_map(|call| {
                [
                    word("the source", call.from),
                    word("the target", call.to),
                    word("the type", call.element.into()),
                    word("the reduction", call.reduction.into()),
                    word("the root or peer", call.peer.cast_unsigned().into()),
                    word("the communicator", call.communicator as u64),
                ]
            })),
            &Self::Keep { address } | &Self::Output { address, .. } => {
                vec![word("the address", address)]
            }
            Self::Alloc { .. } | Self::Free { .. } | Self::Foreign(_) => Vec::new(),
        }
    }
}

impl fmt::Display for Op {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let shown = |value: &Value<'_>| match value.bytes.len() {
            ..=8 => number(&value.bytes, self.kernel_name()),
            len => format!("{len} bytes"),
        };
        let values = match self {
            Self::Alloc { address, .. } | Self::Free { address } => vec![format!("{address:#x}")],
            Self::Foreign(nodes) => nodes.iter().map(|node| node.name.clone()).collect(),
            _ => self.values().iter().map(shown).collect(),
        };
        write!(f, "{}{}: {}", self.name(), self.form(), values.join(", "))
    }
}

impl fmt::Display for Trace {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.ops.iter().try_for_each(|op| writeln!(f, "{op}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_kernel_is_traced_back_to_its_operation() {
        for (kernel, operation) in [
            ("usqr_f32", Some("sqr")),
            ("badd_bf16", Some("add")),
            ("fast_argmax_f16", Some("argmax")),
            ("is_u32_f32", Some("index_select")),
            ("upsample_nearest2d_f32", Some("upsample_nearest2d")),
            ("rmsnorm_f32", Some("rmsnorm")),
            ("mul_mat_vec_q4_K_q8_1_cuda1", None),
        ] {
            assert_eq!(operation_of(kernel), operation, "{kernel}");
        }
    }

    #[test]
    fn values_read_as_the_user_wrote_them() {
        assert_eq!(number(&0.25_f32.to_ne_bytes(), ""), "0.25");
        assert_eq!(number(&(-3.0_f64).to_ne_bytes(), ""), "-3.0");
        assert_eq!(number(&17_u32.to_ne_bytes(), ""), "17");
        assert_eq!(number(&0x3fc0_u16.to_ne_bytes(), "affine_bf16"), "1.5");
        assert_eq!(number(&0x3e00_u16.to_ne_bytes(), "affine_f16"), "1.5");
        assert_eq!(
            number(&0x7f00_0000_1000_u64.to_ne_bytes(), ""),
            "0x7f0000001000"
        );
    }
}
