//! Pads inputs to a few sizes, so that a few graphs serve every length.

use candle_core::Tensor;

use crate::{Error, Result};

/// The sizes to which one axis, such as the sequence or the batch, is rounded up.
///
/// The step must give the same answer for padded input, as it does under an attention mask that is
/// padded with zeros. A padded input is a copy, so the step cannot change the original in place.
///
/// ```
/// # use cuda_graph_candle::Buckets;
/// // Token ids and their mask grow along dimension 1, and so does the output.
/// let lengths = Buckets::new([16, 64, 256]).pad(0, 1, 0.0).pad(1, 1, 0.0).trim(0, 1);
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Buckets {
    sizes: Vec<usize>,
    pads: Vec<Pad>,
    trims: Vec<(usize, usize)>,
}

#[derive(Clone, Debug)]
struct Pad {
    input: usize,
    dim: usize,
    value: f64,
    /// `value` on the device, from the latest call.
    scalar: Option<Tensor>,
}

impl Buckets {
    /// The sizes may come in any order.
    pub fn new(sizes: impl IntoIterator<Item = usize>) -> Self {
        let mut sizes = Vec::from_iter(sizes);
        sizes.sort_unstable();
        sizes.dedup();
        Self {
            sizes,
            pads: Vec::new(),
            trims: Vec::new(),
        }
    }

    /// Input number `input` has the axis as dimension `dim`, and is padded with `value`.
    pub fn pad(mut self, input: usize, dim: usize, value: f64) -> Self {
        self.pads.push(Pad {
            input,
            dim,
            value,
            scalar: None,
        });
        self
    }

    /// Output number `output` has the axis as dimension `dim`, and is cut back to the caller's size.
    pub fn trim(mut self, output: usize, dim: usize) -> Self {
        self.trims.push((output, dim));
        self
    }

    /// The size of `inputs` along the axis, and the buckets that it fits, from the smallest.
    pub(crate) fn fit(&self, inputs: &[Tensor]) -> Result<(usize, &[usize])> {
        let (Some(first), Some(&largest)) = (self.pads.first(), self.sizes.last()) else {
            return Err(Error::Buckets(
                "they need at least one size and one padded input".into(),
            ));
        };
        let size = size_of_axis(inputs, "input", first.input, first.dim)?;
        for (index, pad) in self.pads.iter().enumerate() {
            if self.pads[..index]
                .iter()
                .any(|other| (other.input, other.dim) == (pad.input, pad.dim))
            {
                return Err(Error::Buckets(format!(
                    "input {} is padded twice",
                    pad.input
                )));
            }
            let other = size_of_axis(inputs, "input", pad.input, pad.dim)?;
            if other != size {
                let (a, b) = (first.input, pad.input);
                return Err(Error::Buckets(format!(
                    "input {a} has size {size}, but input {b} {other}"
                )));
            }
        }
        match &self.sizes[self.sizes.partition_point(|&bucket| bucket < size)..] {
            [] => Err(Error::NoBucket {
                input: first.input,
                dim: first.dim,
                size,
                largest,
            }),
            fitting => Ok((size, fitting)),
        }
    }

    /// Pads `inputs`, which [`fit`](Self::fit) has accepted, up to `bucket`.
    pub(crate) fn pad_to(&mut self, inputs: &mut [Tensor], bucket: usize) -> Result<()> {
        for pad in &mut self.pads {
            let input = &mut inputs[pad.input];
            let mut shape = input.dims().to_vec();
            shape[pad.dim] = bucket - shape[pad.dim];
            if shape[pad.dim] == 0 {
                continue;
            }
            let scalar = match pad
                .scalar
                .take()
                .filter(|scalar| scalar.dtype() == input.dtype())
            {
                Some(scalar) => scalar,
                None => (Tensor::new(pad.value, &candle_core::Device::Cpu)?
                    .to_dtype(input.dtype())?)
                .to_device(input.device())?,
            };
            let padding = scalar.broadcast_as(shape)?.contiguous()?;
            *input = Tensor::cat(&[&input.contiguous()?, &padding], pad.dim)?;
            pad.scalar = Some(scalar);
        }
        Ok(())
    }

    pub(crate) fn trim_to(&self, outputs: &mut [Tensor], size: usize) -> Result<()> {
        for &(output, dim) in &self.trims {
            size_of_axis(outputs, "output", output, dim)?;
            outputs[output] = outputs[output].narrow(dim, 0, size)?.contiguous()?;
        }
        Ok(())
    }
}

fn size_of_axis(tensors: &[Tensor], side: &str, index: usize, dim: usize) -> Result<usize> {
    let size = tensors
        .get(index)
        .and_then(|tensor| tensor.dims().get(dim).copied());
    size.ok_or_else(|| Error::Buckets(format!("there is no dimension {dim} of {side} {index}")))
}
