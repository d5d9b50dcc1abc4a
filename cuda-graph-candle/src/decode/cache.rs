//! Keys and values in memory of a fixed size, with each row's position beside them.

use std::sync::Arc;

use candle_core::{DType, Device, Tensor};

use super::attention::{self, Kernels};
use super::check;
use super::kernel::{Gpu, MAX_GRID};
use crate::{Error, Result};

/// Up to here an `f32` holds a position exactly, and the kernels' indices fit in 32 bits.
const MAX_CAPACITY: usize = 1 << 24;

/// The attention layers of a model, as far as its [`KvCache`] has to know them.
#[derive(Clone, Debug)]
#[must_use]
pub struct AttentionConfig {
    layers: usize,
    pub(super) heads: usize,
    pub(super) kv_heads: usize,
    pub(super) head_size: usize,
    frequencies: Option<Vec<f32>>,
}

impl AttentionConfig {
    /// Each of the `kv_heads` serves an equal run of the query `heads`.
    ///
    /// `head_size` must be a multiple of 16, up to 256.
    pub fn new(layers: usize, heads: usize, kv_heads: usize, head_size: usize) -> Self {
        Self {
            layers,
            heads,
            kv_heads,
            head_size,
            frequencies: None,
        }
    }

    /// Adds a rotary embedding, with one frequency for each pair of a head's elements.
    ///
    /// Elements `i` and `i + head_size / 2` turn by `frequencies[i]` radians a position.
    pub fn rotary(mut self, frequencies: impl IntoIterator<Item = f32>) -> Self {
        self.frequencies = Some(frequencies.into_iter().collect());
        self
    }

    pub(super) fn check(&self) -> Result<()> {
        let size = self.head_size;
        if !(16..=256).contains(&size) || !size.is_multiple_of(16) {
            return Err(Error::HeadSize { size });
        }
        check::within("the number of layers", self.layers, 1..=MAX_GRID)?;
        check::within("the number of heads", self.heads, 1..=MAX_GRID)?;
        if !self.heads.is_multiple_of(self.kv_heads) {
            let expected = format!("a divisor of {}", self.heads);
            let what = "the number of key-value heads";
            return Err(check::invalid(what, expected, self.kv_heads));
        }
        let frequencies = self.frequencies.as_deref();
        if let Some(count) = frequencies.map(<[_]>::len).filter(|&n| n != size / 2) {
            return Err(check::invalid("the number of frequencies", size / 2, count));
        }
        match frequencies.into_iter().flatten().find(|f| !f.is_finite()) {
            Some(frequency) => Err(check::invalid("a frequency", "finite", frequency)),
            None => Ok(()),
        }
    }

    /// For each position, the cosines and then the sines.
    fn angles(&self, capacity: usize, device: &Device) -> Result<Tensor> {
        let still = vec![0.0; self.head_size / 2];
        let frequencies = self.frequencies.as_ref().unwrap_or(&still);
        let mut table = Vec::with_capacity(capacity * self.head_size);
        for position in 0..capacity {
            let angles = frequencies.iter().map(|f| position as f32 * f);
            table.extend(angles.clone().map(f32::cos).chain(angles.map(f32::sin)));
        }
        Ok(Tensor::from_vec(table, (capacity, self.head_size), device)?)
    }
}

/// The keys and values of a batch of sequences, whose lengths are kept on the device.
///
/// Its memory never moves and no shape depends on a length, so one graph serves every step. Like a
/// tensor it is a handle: a clone or a [`row`](Self::row) shares the memory.
#[derive(Clone, Debug)]
pub struct KvCache {
    pub(super) attention: Arc<AttentionConfig>,
    /// For each layer, keys and values of shape `[rows, kv_heads, capacity, head_size]`.
    pub(super) layers: Vec<[Tensor; 2]>,
    pub(super) positions: Tensor,
    pub(super) angles: Tensor,
    pub(super) kernels: Option<Kernels>,
}

impl KvCache {
    /// An empty cache for `rows` sequences of up to `capacity` tokens each.
    ///
    /// # Errors
    ///
    /// [`Error::HeadSize`] or [`Error::Invalid`] for a size or a dtype that the kernels do not
    /// take. Also if the device has no room, or NVRTC is missing on a GPU.
    pub fn new(
        attention: &AttentionConfig,
        rows: usize,
        capacity: usize,
        dtype: DType,
        device: &Device,
    ) -> Result<Self> {
        attention.check()?;
        check::float("the cache's type", dtype)?;
        check::within("the number of rows", rows, 1..=MAX_GRID)?;
        check::within("the capacity", capacity, 1..=MAX_CAPACITY)?;
        let shape = [rows, attention.kv_heads, capacity, attention.head_size];
        let whole = [&shape[..], &[2, attention.layers]].concat();
        check::size("the size of the cache", &whole)?;

        let kernels = Gpu::of(device)?
            .map(|gpu| Kernels::load(&gpu, attention, rows, capacity, dtype, device))
            .transpose()?;
        let zeros = || Tensor::zeros(&shape, dtype, device);
        let layers = (0..attention.layers).map(|_| Ok([zeros()?, zeros()?]));
        Ok(Self {
            attention: Arc::new(attention.clone()),
            layers: layers.collect::<Result<_>>()?,
            positions: Tensor::zeros(rows, DType::U32, device)?,
            angles: attention.angles(capacity, device)?,
            kernels,
        })
    }

    /// How many sequences it holds.
    pub fn rows(&self) -> usize {
        self.positions.elem_count()
    }

    /// How many tokens each can have.
    pub fn capacity(&self) -> usize {
        self.angles.dims()[0]
    }

    /// How many tokens each has now. This reads from the device, so it cannot be part of a graph.
    ///
    /// # Errors
    ///
    /// If the read from the device fails.
    pub fn lengths(&self) -> Result<Vec<usize>> {
        let positions = self.positions.to_vec1::<u32>()?;
        Ok(positions.into_iter().map(|n| n as usize).collect())
    }

    /// One sequence as a cache of its own, for reading prompts of different lengths.
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`] if there is no such row.
    pub fn row(&self, index: usize) -> Result<Self> {
        check::within("the row", index, 0..=self.rows() - 1)?;
        let row = |tensor: &Tensor| tensor.narrow(0, index, 1);
        let layers = (self.layers.iter()).map(|[keys, values]| Ok([row(keys)?, row(values)?]));
        Ok(Self {
            attention: self.attention.clone(),
            layers: layers.collect::<Result<_>>()?,
            positions: row(&self.positions)?,
            angles: self.angles.clone(),
            kernels: self.kernels.as_ref().map(|k| k.row(index)).transpose()?,
        })
    }

    /// Empties every row. Graphs that use the cache stay valid.
    ///
    /// # Errors
    ///
    /// If the write to the device fails.
    pub fn reset(&self) -> Result<()> {
        self.set_lengths(&self.positions.zeros_like()?)
    }

    /// Cuts each row to its entry of `lengths`, which must be at most the length that it has.
    pub(super) fn truncate(&self, lengths: &[usize]) -> Result<()> {
        let lengths = lengths.iter().map(|&length| length as u32);
        self.set_lengths(&Tensor::from_iter(lengths, self.device())?)
    }

    fn set_lengths(&self, lengths: &Tensor) -> Result<()> {
        self.kernels
            .iter()
            .try_for_each(attention::Kernels::reset)?;
        Ok(self.positions.slice_set(lengths, 0, 0)?)
    }

    /// Rotates new tokens, stores them after each row's last, and attends causally over the row.
    ///
    /// `qkv` is `[rows, tokens, (heads + 2 * kv_heads) * head_size]`: the queries, keys and values
    /// side by side. The result is `[rows, tokens, heads * head_size]`. The host does not know the
    /// lengths, so a token that finds its row full is no error: it is not stored, and gets NaN.
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`] if there is no such layer, or `qkv` has another shape, dtype or device.
    /// [`Error::PromptTooLong`] if it has more tokens than the capacity.
    pub fn attend(&self, layer: usize, qkv: &Tensor) -> Result<Tensor> {
        check::within("the layer", layer, 0..=self.layers.len() - 1)?;
        let what = "the queries, keys and values";
        check::placed(what, qkv, self.layers[0][0].dtype(), self.device())?;
        let AttentionConfig {
            heads,
            kv_heads,
            head_size,
            ..
        } = *self.attention;
        let (rows, width) = (self.rows(), (heads + 2 * kv_heads) * head_size);
        let tokens = match *qkv.dims() {
            [r, tokens, w] if (r, w) == (rows, width) => tokens,
            _ => {
                let expected = format_args!("[{rows}, tokens, {width}]");
                return Err(check::misshapen(what, qkv, expected));
            }
        };
        self.check_length(tokens)?;
        check::indexable("the size of the queries, keys and values", qkv.dims())?;
        match &self.kernels {
            Some(kernels) => kernels.attend(self, layer, qkv),
            None => attention::on_cpu(self, layer, qkv),
        }
    }

    /// Makes each row longer by the `tokens` that every layer has just stored, up to the capacity.
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`] for no tokens, and [`Error::PromptTooLong`] for more than the capacity.
    pub fn advance(&self, tokens: usize) -> Result<()> {
        self.check_length(tokens)?;
        if let Some(kernels) = &self.kernels {
            return kernels.advance(self, tokens);
        }
        let moved = (self.lengths()?.into_iter()).map(|n| self.capacity().min(n + tokens) as u32);
        let moved = Tensor::from_iter(moved, self.device())?;
        Ok(self.positions.slice_set(&moved, 0, 0)?)
    }

    pub(super) fn device(&self) -> &Device {
        self.positions.device()
    }

    pub(super) fn check_length(&self, tokens: usize) -> Result<()> {
        let capacity = self.capacity();
        if tokens > capacity {
            return Err(Error::PromptTooLong { tokens, capacity });
        }
        check::within("the number of tokens", tokens, 1..=capacity)
    }
}
