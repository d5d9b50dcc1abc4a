//! A projection, with what comes before and after it in a transformer layer.
#![allow(unsafe_code)]

use candle_core::{D, DType, Device, Tensor};
use cuda_graph_compiler::specialize::few_rows::{Sharing, TILE};

use super::check;
use super::kernel::{Arg, Gpu, Kernel, Source, aligned};
use crate::Result;

/// The most rows of input that the kernel takes.
const MAX_ROWS: usize = TILE[0];
/// Keeps the kernel's indices within 32 bits.
const MAX_WIDTH: usize = 1 << 24;

/// Describes a [`Linear`].
#[derive(Clone, Debug)]
#[must_use]
pub struct LinearBuilder {
    weights: Vec<Tensor>,
    biases: Vec<Tensor>,
    norm: Option<(Tensor, f32)>,
    is_gated: bool,
}

impl LinearBuilder {
    /// Applies an RMS norm with these gains to the input first.
    pub fn rms_norm(mut self, gains: &Tensor, epsilon: f64) -> Self {
        self.norm = Some((gains.clone(), epsilon as f32));
        self
    }

    /// Adds a bias to each product. There is one for each weight, in their order.
    pub fn biases(mut self, biases: &[&Tensor]) -> Self {
        self.biases = biases.iter().copied().cloned().collect();
        self
    }

    /// Copies the tensors, and on a GPU compiles a kernel for their shape.
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`](crate::Error::Invalid) names a tensor whose shape, dtype or device does
    /// not fit, as when a weight's width is not a multiple of 8. Also if the device has no room, or
    /// NVRTC is missing on a GPU.
    pub fn build(self) -> Result<Linear> {
        let first = (self.weights.first())
            .ok_or_else(|| check::invalid("the number of weights", "at least 1", 0))?;
        let (dtype, device) = (first.dtype(), first.device());
        let (inputs, joined) = self.check(first)?;
        let gpu = Gpu::of(device)?;

        // The kernel reads these before earlier kernels have ended, so nobody else may hold them.
        let own = |parts: &[Tensor]| match (parts, &gpu) {
            (_, None) => Tensor::cat(parts, 0)?
                .to_dtype(DType::F32)?
                .force_contiguous(),
            ([only], _) => only.force_contiguous(),
            _ => aligned(&Tensor::cat(parts, 0)?).map_err(Into::into),
        };
        let own = |parts: &[Tensor]| (!parts.is_empty()).then(|| own(parts).map(|t| t.detach()));
        let (gains, epsilon) = self.norm.clone().unzip();
        let linear = Linear {
            weights: own(&self.weights).expect("there is a first")?,
            bias: own(&self.biases).transpose()?,
            gains: own(gains.as_slice()).transpose()?,
            epsilon: epsilon.unwrap_or(0.0),
            is_gated: self.is_gated,
            inputs,
            outputs: if self.is_gated { joined / 2 } else { joined },
            dtype,
            kernels: (gpu.as_ref())
                .map(|gpu| Kernels::load(gpu, Plan::new(inputs, dtype), &self))
                .transpose()?,
        };
        device.synchronize()?;
        Ok(linear)
    }

    /// Returns the columns and rows of the joined weights.
    fn check(&self, first: &Tensor) -> Result<(usize, usize)> {
        let (dtype, device) = (first.dtype(), first.device());
        check::float("a weight", dtype)?;
        let inputs = first.dims().last().copied().unwrap_or(0);
        let mut joined = 0_usize;
        for weight in &self.weights {
            check::placed("a weight", weight, dtype, device)?;
            let sized_as = if self.is_gated { first } else { weight };
            let outputs = sized_as.dims().first().copied().unwrap_or(0);
            check::shaped("a weight", weight, &[outputs, inputs])?;
            check::within("a weight's height", outputs, 1..=MAX_WIDTH)?;
            joined = joined.saturating_add(outputs);
        }
        check::within("the weights' height", joined, 1..=MAX_WIDTH)?;
        check::within("a weight's width", inputs, 1..=MAX_WIDTH)?;
        check::indexable("the size of the weights", &[joined, inputs])?;
        if !inputs.is_multiple_of(8) {
            let expected = "a multiple of 8";
            return Err(check::invalid("a weight's width", expected, inputs));
        }
        if ![0, self.weights.len()].contains(&self.biases.len()) {
            let (expected, found) = (self.weights.len(), self.biases.len());
            return Err(check::invalid("the number of biases", expected, found));
        }
        for (bias, weight) in self.biases.iter().zip(&self.weights) {
            check::placed("a bias", bias, dtype, device)?;
            check::shaped("a bias", bias, &weight.dims()[..1])?;
        }
        if let Some((gains, epsilon)) = &self.norm {
            check::placed("the norm's gains", gains, dtype, device)?;
            check::shaped("the norm's gains", gains, &[inputs])?;
            if !(epsilon.is_normal() && *epsilon > 0.0) {
                return Err(check::invalid("the norm's epsilon", "positive", epsilon));
            }
        }
        Ok((inputs, joined))
    }
}

/// A matrix product, with an optional RMS norm before it and a gate or a residual after it.
///
/// On a GPU all of that is one kernel for up to 8 rows of input. For more, as in a prompt, it is
/// cuBLAS and candle's own operations.
///
/// ```
/// # use candle_core::{DType, Device, Tensor};
/// # use cuda_graph_candle::decode::Linear;
/// # let ones = |shape: &[usize]| Tensor::ones(shape, DType::F32, &Device::Cpu);
/// # let (gate, up, down) = (ones(&[32, 8])?, ones(&[32, 8])?, ones(&[8, 32])?);
/// # let (gains, x) = (ones(&[8])?, ones(&[1, 1, 8])?);
/// let expand = Linear::gated(&gate, &up).rms_norm(&gains, 1e-5).build()?;
/// let contract = Linear::joined(&[&down]).build()?;
/// let x = contract.forward_onto(&expand.forward(&x)?, &x)?;
/// assert_eq!(x.dims(), [1, 1, 8]);
/// # anyhow::Ok(())
/// ```
#[derive(Clone, Debug)]
pub struct Linear {
    /// On the CPU these three are f32, since candle has no product of bf16 there.
    weights: Tensor,
    bias: Option<Tensor>,
    gains: Option<Tensor>,
    epsilon: f32,
    is_gated: bool,
    inputs: usize,
    outputs: usize,
    dtype: DType,
    kernels: Option<Kernels>,
}

impl Linear {
    /// The products with one or more weights of shape `[outputs, inputs]`, side by side.
    ///
    /// `inputs` must be a multiple of 8.
    pub fn joined(weights: &[&Tensor]) -> LinearBuilder {
        LinearBuilder {
            weights: weights.iter().copied().cloned().collect(),
            biases: Vec::new(),
            norm: None,
            is_gated: false,
        }
    }

    /// The SiLU of the product with `gate`, times the product with `up`.
    pub fn gated(gate: &Tensor, up: &Tensor) -> LinearBuilder {
        LinearBuilder {
            is_gated: true,
            ..Self::joined(&[gate, up])
        }
    }

    /// Takes `[.., inputs]` to `[.., outputs]`.
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`](crate::Error::Invalid) if `x` is empty or too large, or differs from the
    /// weights in width, dtype or device.
    pub fn forward(&self, x: &Tensor) -> Result<Tensor> {
        self.run(x, None)
    }

    /// The same, added to `residual`, as a new tensor.
    ///
    /// # Errors
    ///
    /// Those of [`forward`](Self::forward), and [`Error::Invalid`](crate::Error::Invalid) unless
    /// `residual` has the result's shape, dtype and device.
    pub fn forward_onto(&self, x: &Tensor, residual: &Tensor) -> Result<Tensor> {
        self.run(x, Some(residual))
    }

    /// Uses the weights as an embedding table: takes `u32` tokens of any shape to `[.., inputs]`.
    ///
    /// A token that has no row gets NaN, where candle's `index_select` would end the CUDA context.
    ///
    /// Only the weights take part: not the norm, the biases or the gate.
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`](crate::Error::Invalid) if the tokens are not `u32`, are on another
    /// device, or are none or too many.
    pub fn embed(&self, tokens: &Tensor) -> Result<Tensor> {
        check::placed("the tokens", tokens, DType::U32, self.device())?;
        let shape = [tokens.dims(), &[self.inputs]].concat();
        check::size("the size of the embeddings", &shape)?;
        let count = tokens.elem_count();
        check::within("the number of tokens", count, 1..=MAX_WIDTH)?;
        let known = self.weights.dim(0)?;
        let Some(kernels) = &self.kernels else {
            let unknown = Tensor::full(f32::NAN, self.inputs, self.device())?;
            let row = |token: u32| match token as usize {
                token if token < known => self.weights.get(token),
                _ => Ok(unknown.clone()),
            };
            let rows = tokens.flatten_all()?.to_vec1()?.into_iter().map(row);
            let rows = Tensor::cat(&rows.collect::<candle_core::Result<Vec<_>>>()?, 0)?;
            return Ok(rows.reshape(shape)?.to_dtype(self.dtype)?);
        };
        let tokens = tokens.contiguous()?;
        // SAFETY: there is a block for each token, which writes the whole of that token's row.
        unsafe {
            let y = Tensor::empty(shape, self.dtype, self.device())?;
            let arguments = [
                Arg::tensor(&self.weights)?,
                Arg::tensor(&tokens)?,
                Arg::tensor(&y)?,
                Arg::count(known),
            ];
            kernels.embed.launch([count, 1, 1], 256, arguments)?;
            Ok(y)
        }
    }

    fn device(&self) -> &Device {
        self.weights.device()
    }

    fn run(&self, x: &Tensor, residual: Option<&Tensor>) -> Result<Tensor> {
        check::placed("the input", x, self.dtype, self.device())?;
        let leading = match x.dims().split_last() {
            Some((&inputs, leading)) if inputs == self.inputs => leading,
            _ => {
                let expected = format_args!("[.., {}]", self.inputs);
                return Err(check::misshapen("the input", x, expected));
            }
        };
        let shape = [leading, &[self.outputs]].concat();
        check::size("the size of the output", &shape)?;
        check::indexable("the size of the input", x.dims())?;
        let rows = leading.iter().product();
        check::within("the number of rows", rows, 1..=MAX_WIDTH)?;
        check::indexable("the size of the products", &[rows, self.weights.dim(0)?])?;
        if let Some(residual) = residual {
            check::placed("the residual", residual, self.dtype, self.device())?;
            check::shaped("the residual", residual, &shape)?;
        }
        match &self.kernels {
            Some(kernels) if rows <= MAX_ROWS => self.fused(kernels, x, residual, rows, &shape),
            _ => self.composed(&x.reshape((rows, self.inputs))?, residual, &shape),
        }
    }

    /// In candle's operations. On the CPU this is the kernel's reference.
    fn composed(&self, x: &Tensor, residual: Option<&Tensor>, shape: &[usize]) -> Result<Tensor> {
        let working = self.weights.dtype();
        let mut x = x.to_dtype(working)?.contiguous()?;
        if let Some(gains) = &self.gains {
            let normed = candle_nn::ops::rms_norm(&x, gains, self.epsilon)?;
            x = normed.to_dtype(self.dtype)?.to_dtype(working)?;
        }
        let mut y = x.matmul(&self.weights.t()?)?;
        if let Some(bias) = &self.bias {
            y = y.broadcast_add(bias)?;
        }
        if self.is_gated {
            let half = |index| y.narrow(D::Minus1, index * self.outputs, self.outputs);
            y = (half(0)?.silu()? * half(1)?)?;
        }
        y = y.reshape(shape)?;
        if let Some(residual) = residual {
            y = (y + residual.to_dtype(working)?)?;
        }
        Ok(y.to_dtype(self.dtype)?)
    }

    /// Takes what `run` has checked.
    fn fused(
        &self,
        kernels: &Kernels,
        x: &Tensor,
        residual: Option<&Tensor>,
        rows: usize,
        shape: &[usize],
    ) -> Result<Tensor> {
        let (x, residual) = (aligned(x)?, residual.map(Tensor::contiguous).transpose()?);
        let tiles = self.outputs.div_ceil(if self.is_gated { 8 } else { 16 });
        // The fewest blocks that cover the tiles in as few rounds as the largest grid would.
        let blocks = tiles.div_ceil(tiles.div_ceil(kernels.max_blocks));
        // SAFETY: the kernel was compiled for the width and type of the weights, `x` and the gains,
        // which are aligned. It writes all of `y`, whose shape the residual has.
        unsafe {
            let y = Tensor::empty(shape, self.dtype, self.device())?;
            let arguments = [
                Arg::tensor(&self.weights)?,
                Arg::optional(self.gains.as_ref())?,
                Arg::optional(self.bias.as_ref())?,
                Arg::tensor(&x)?,
                Arg::optional(residual.as_ref())?,
                Arg::tensor(&y)?,
                Arg::count(self.outputs),
                Arg::count(rows),
                Arg::float(self.epsilon),
            ];
            (kernels.linear).launch([blocks, 1, 1], kernels.threads, arguments)?;
            Ok(y)
        }
    }
}

#[derive(Clone, Debug)]
struct Kernels {
    linear: Kernel,
    embed: Kernel,
    threads: usize,
    max_blocks: usize,
}

impl Kernels {
    fn load(gpu: &Gpu, plan: Plan, parts: &LinearBuilder) -> Result<Self> {
        let source = plan.source(parts.norm.is_some(), parts.is_gated);
        let [linear, embed] = gpu.load(source, ["linear", "embed"])?;
        Ok(Self {
            linear,
            embed,
            threads: plan.sharing.warps * 32,
            max_blocks: plan.sharing.max_blocks(gpu.multiprocessors),
        })
    }
}

/// What `linear.cu` is compiled for.
#[derive(Clone, Copy)]
pub(super) struct Plan {
    inputs: usize,
    dtype: DType,
    sharing: Sharing,
}

impl Plan {
    pub(super) fn new(inputs: usize, dtype: DType) -> Self {
        let sharing = Sharing::new(inputs * dtype.size_in_bytes());
        Self {
            inputs,
            dtype,
            sharing,
        }
    }

    pub(super) fn source(self, has_norm: bool, is_gated: bool) -> Source {
        let constants = [
            ("INPUTS", self.inputs),
            ("WARPS", self.sharing.warps),
            ("DEPTH", self.sharing.depth),
            ("NORM", has_norm.into()),
            ("GATED", is_gated.into()),
        ];
        Source::new(include_str!("linear.cu"), self.dtype, &constants)
    }
}
