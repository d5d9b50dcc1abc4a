//! The work behind [`KvCache::attend`]: the launches of `attention.cu`, and its reference.
#![allow(unsafe_code)]

use candle_core::{DType, Device, Tensor};

use super::kernel::{Arg, Gpu, Kernel, Source, aligned};
use super::{AttentionConfig, KvCache};
use crate::Result;

/// The most blocks that share one head's positions.
const MAX_SPLITS: usize = 16;
const WARPS: usize = 8;

/// How `attention.cu` shares out heads and positions.
#[derive(Clone, Copy, Debug)]
pub(super) struct Plan {
    heads: usize,
    kv_heads: usize,
    head_size: usize,
    dtype: DType,
    lanes: usize,
    depth: usize,
    share: usize,
    splits: usize,
}

impl Plan {
    pub(super) fn new(
        [heads, kv_heads, head_size]: [usize; 3],
        dtype: DType,
        rows: usize,
        capacity: usize,
        multiprocessors: usize,
    ) -> Self {
        let lanes = (head_size / 8).next_power_of_two();
        // Several heads leave fewer registers for positions.
        let depth = |share| 16 / dtype.size_in_bytes() / usize::min(share, 2);
        let spans = |share| MAX_SPLITS.min(capacity.div_ceil(WARPS * 32 / lanes * depth(share)));
        // Heads that share a block read their keys once, but a short row is quicker on more blocks.
        let fills_gpu = |share: &usize| rows * spans(1) * heads / share >= multiprocessors * 3 / 4;
        let share = (2..=4)
            .rev()
            .filter(|&share| (heads / kv_heads).is_multiple_of(share))
            .find(fills_gpu)
            .unwrap_or(1);
        let room = (2 * multiprocessors).div_ceil(rows * heads / share);
        Self {
            heads,
            kv_heads,
            head_size,
            dtype,
            lanes,
            depth: depth(share),
            share,
            splits: spans(share).min(room),
        }
    }

    pub(super) fn source(&self) -> Source {
        let constants = [
            ("HEAD", self.head_size),
            ("HEADS", self.heads),
            ("KV_HEADS", self.kv_heads),
            ("SHARE", self.share),
            ("SPLITS", self.splits),
            ("LANES", self.lanes),
            ("WARPS", WARPS),
            ("DEPTH", self.depth),
        ];
        Source::new(include_str!("attention.cu"), self.dtype, &constants)
    }
}

/// A cache's kernels, with the working memory that its layers share.
#[derive(Clone, Debug)]
pub(super) struct Kernels {
    plan: Plan,
    append: Kernel,
    attend: Kernel,
    advance: Kernel,
    parts: Tensor,
    arrivals: Tensor,
}

impl Kernels {
    pub(super) fn load(
        gpu: &Gpu,
        attention: &AttentionConfig,
        rows: usize,
        capacity: usize,
        dtype: DType,
        device: &Device,
    ) -> Result<Self> {
        let shape @ [heads, _, size] = [attention.heads, attention.kv_heads, attention.head_size];
        let plan = Plan::new(shape, dtype, rows, capacity, gpu.multiprocessors);
        let [append, attend, advance] = gpu.load(plan.source(), ["append", "attend", "advance"])?;
        Ok(Self {
            plan,
            append,
            attend,
            advance,
            parts: Tensor::zeros((rows, heads, plan.splits, size + 2), DType::F32, device)?,
            arrivals: Tensor::zeros((rows, heads), DType::U32, device)?,
        })
    }

    /// Launches that overlapped, from two threads, can leave the arrival counts nonzero. This
    /// zeroes them.
    pub(super) fn reset(&self) -> Result<()> {
        Ok(self
            .arrivals
            .slice_set(&self.arrivals.zeros_like()?, 0, 0)?)
    }

    pub(super) fn row(&self, index: usize) -> Result<Self> {
        Ok(Self {
            parts: self.parts.narrow(0, index, 1)?,
            arrivals: self.arrivals.narrow(0, index, 1)?,
            ..self.clone()
        })
    }

    /// Takes the cache that has these kernels, and what [`KvCache::attend`] has checked.
    pub(super) fn attend(&self, cache: &KvCache, layer: usize, qkv: &Tensor) -> Result<Tensor> {
        let (plan, (rows, tokens, _)) = (&self.plan, qkv.dims3()?);
        let (qkv, [keys, values]) = (aligned(qkv)?, &cache.layers[layer]);
        let [new, keys, values, positions, angles] = [
            Arg::tensor(&qkv)?,
            Arg::tensor(keys)?,
            Arg::tensor(values)?,
            Arg::tensor(&cache.positions)?,
            Arg::tensor(&cache.angles)?,
        ];
        let capacity = Arg::count(cache.capacity());
        let shape = (rows, tokens, plan.heads * plan.head_size);
        // SAFETY: the tensors have the shapes that the kernels were compiled for, with `rows` rows,
        // and a head is whole vectors. The kernels bound the positions, and write all of `y`.
        unsafe {
            let y = Tensor::empty(shape, plan.dtype, cache.device())?;
            if tokens > 1 {
                let arguments = [new, keys, values, positions, angles, capacity];
                (self.append).launch([tokens, plan.kv_heads, rows], 32, arguments)?;
            }
            let arguments = [
                new,
                keys,
                values,
                positions,
                angles,
                Arg::tensor(&self.parts)?,
                Arg::tensor(&self.arrivals)?,
                Arg::tensor(&y)?,
                capacity,
                Arg::count(tokens),
            ];
            let across = if tokens > 1 { tokens } else { plan.splits };
            let grid = [across, plan.heads / plan.share, rows];
            self.attend.launch(grid, WARPS * 32, arguments)?;
            Ok(y)
        }
    }

    pub(super) fn advance(&self, cache: &KvCache, tokens: usize) -> Result<()> {
        let arguments = [
            Arg::tensor(&cache.positions)?,
            Arg::count(cache.rows()),
            Arg::count(tokens),
            Arg::count(cache.capacity()),
        ];
        // SAFETY: there is a position for each row.
        unsafe { self.advance.launch([1, 1, 1], 32, arguments) }
    }
}

/// Takes what [`KvCache::attend`] has checked. It rounds to the cache's type where the kernel does.
pub(super) fn on_cpu(cache: &KvCache, layer: usize, qkv: &Tensor) -> Result<Tensor> {
    let (tokens, width) = (
        qkv.dim(1)?,
        cache.attention.heads * cache.attention.head_size,
    );
    let mut rows = Vec::new();
    for (row, length) in cache.lengths()?.into_iter().enumerate() {
        let fitting = tokens.min(cache.capacity() - length);
        if fitting > 0 {
            let [keys, values] = &cache.layers[layer];
            let stored = [keys.get(row)?, values.get(row)?];
            let new = qkv.get(row)?.narrow(0, 0, fitting)?;
            rows.push(attend_row(cache, &stored, length, &new)?);
        }
        if fitting < tokens {
            rows.push(Tensor::full(
                f32::NAN,
                (tokens - fitting, width),
                &Device::Cpu,
            )?);
        }
    }
    let y = Tensor::cat(&rows, 0)?.reshape((cache.rows(), tokens, width))?;
    Ok(y.to_dtype(qkv.dtype())?)
}

fn attend_row(
    cache: &KvCache,
    [keys, values]: &[Tensor; 2],
    length: usize,
    qkv: &Tensor,
) -> candle_core::Result<Tensor> {
    let AttentionConfig {
        heads,
        kv_heads,
        head_size: size,
        ..
    } = *cache.attention;
    let (tokens, dtype) = (qkv.dim(0)?, qkv.dtype());
    let by_head = qkv.reshape((tokens, (), size))?.transpose(0, 1)?;
    let part = |first, count| by_head.narrow(0, first, count)?.force_contiguous();
    let angles = cache.angles.narrow(0, length, tokens)?;
    let half = |index| angles.narrow(1, index * size / 2, size / 2)?.contiguous();
    let rotate = |x: Tensor| {
        let x = x.to_dtype(DType::F32)?.unsqueeze(0)?;
        candle_nn::rotary_emb::rope(&x, &half(0)?, &half(1)?)?.squeeze(0)
    };
    keys.slice_set(&rotate(part(heads, kv_heads)?)?.to_dtype(dtype)?, 1, length)?;
    values.slice_set(&part(heads + kv_heads, kv_heads)?, 1, length)?;

    let total = length + tokens;
    let in_use = |all: &Tensor| all.narrow(1, 0, total)?.to_dtype(DType::F32)?.contiguous();
    let queries = rotate(part(0, heads)?)?.reshape((kv_heads, (), size))?;
    let scores = (queries.matmul(&in_use(keys)?.t()?)? / (size as f64).sqrt())?;
    let hide_later = |token| {
        let mask = [0.0, f32::NEG_INFINITY];
        (0..total).map(move |position| mask[usize::from(position > length + token)])
    };
    let mask = Tensor::from_iter((0..tokens).flat_map(hide_later), &Device::Cpu)?;
    let scores =
        (scores.reshape((heads, tokens, total))?).broadcast_add(&mask.reshape((tokens, total))?)?;
    let weights = candle_nn::ops::softmax_last_dim(&scores)?.reshape((kv_heads, (), total))?;
    let mixed = weights.matmul(&in_use(values)?)?;
    (mixed.reshape((heads, tokens, size))?.transpose(0, 1)?).reshape((tokens, heads * size))
}
