//! Draws tokens from logits where they are: the launches of `sampler.cu`, and its reference.
#![allow(unsafe_code)]

use candle_core::{DType, Device, Tensor};

use super::check;
use super::kernel::{Arg, Gpu, Kernel, MAX_GRID, Source};
use crate::Result;

const THREADS: usize = 256;
const BLOCK_TOKENS: usize = 1024;
/// The kernel's sum of weights has to fit in 64 bits.
const MAX_VOCABULARY: usize = 1 << 23;

/// How to choose a token. [`Sampler::new`] checks the values.
///
/// The temperature applies first, then top-k, and then top-p to what is left. Tokens that tie with
/// the last one kept are kept too. A logit of NaN counts as minus infinity.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[must_use]
pub struct Sampling {
    temperature: f32,
    top_k: Option<usize>,
    top_p: Option<f32>,
    pub(super) seed: u64,
}

impl Sampling {
    /// Takes the largest logit, or the first of several. This is the default.
    pub fn greedy() -> Self {
        Self::default()
    }

    /// Draws from the softmax of the logits over `temperature`. Zero is greedy.
    pub fn temperature(mut self, temperature: f32) -> Self {
        self.temperature = temperature;
        self
    }

    /// Keeps the `k` likeliest tokens.
    pub fn top_k(mut self, k: usize) -> Self {
        self.top_k = Some(k);
        self
    }

    /// Keeps the fewest likeliest tokens whose probabilities add up to `p`.
    pub fn top_p(mut self, p: f32) -> Self {
        self.top_p = Some(p);
        self
    }

    /// Starts the random numbers from `seed` instead of 0.
    pub fn seed(mut self, seed: u64) -> Self {
        self.seed = seed;
        self
    }

    fn check(self) -> Result<()> {
        if !(0.0..=1e6).contains(&self.temperature) {
            let expected = "from 0 to a million";
            return Err(check::invalid(
                "the temperature",
                expected,
                self.temperature,
            ));
        }
        if self.top_k == Some(0) {
            return Err(check::invalid("top-k", "at least 1", 0));
        }
        match self.top_p {
            Some(p) if !(p > 0.0 && p <= 1.0) => {
                Err(check::invalid("top-p", "above 0 and at most 1", p))
            }
            _ => Ok(()),
        }
    }

    /// Top-k and top-p, where they can make a difference.
    fn filters(self, vocabulary: usize) -> (Option<usize>, Option<f32>) {
        let is_random = self.temperature > 0.0;
        (
            self.top_k.filter(|&k| is_random && k < vocabulary),
            self.top_p.filter(|&p| is_random && p < 1.0),
        )
    }
}

/// Chooses a token for each row of logits, without leaving the device.
///
/// Its random numbers are a function of the seed, the row and a count of draws that is kept on the
/// device. So each replay of a graph draws anew, and the CPU and a GPU differ only by rounding.
#[derive(Debug)]
pub struct Sampler {
    sampling: Sampling,
    dtype: DType,
    /// For each row: the low and high halves of the seed, and the draws so far.
    streams: Tensor,
    kernels: Option<[Kernel; 4]>,
}

impl Sampler {
    /// A sampler for `rows` rows of logits of type `dtype`.
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`](crate::Error::Invalid) if the temperature, top-k, top-p or `rows` is out
    /// of range, or `dtype` is not f32, f16 or bf16. Also if NVRTC is missing on a GPU.
    pub fn new(sampling: Sampling, rows: usize, dtype: DType, device: &Device) -> Result<Self> {
        sampling.check()?;
        check::float("the logits", dtype)?;
        check::within("the number of rows", rows, 1..=MAX_GRID)?;
        let names = ["survey", "tally", "pick", "conclude"];
        let sampler = Self {
            sampling,
            dtype,
            streams: Tensor::zeros((rows, 3), DType::U32, device)?,
            kernels: (Gpu::of(device)?.map(|gpu| gpu.load(source(dtype), names))).transpose()?,
        };
        sampler.reseed(sampling.seed)?;
        Ok(sampler)
    }

    /// Starts the random numbers again from `seed`. Graphs that use the sampler stay valid.
    ///
    /// # Errors
    ///
    /// If the write to the device fails.
    pub fn reseed(&self, seed: u64) -> Result<()> {
        self.store(&vec![
            vec![seed as u32, (seed >> 32) as u32, 0];
            self.rows()
        ])
    }

    /// Takes logits of shape `[rows, vocabulary]` to `u32` tokens of shape `[rows, 1]`.
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`](crate::Error::Invalid) if the logits have another shape, dtype or device.
    pub fn sample(&self, logits: &Tensor) -> Result<Tensor> {
        let tokens = Tensor::zeros((self.rows(), 1), DType::U32, self.streams.device())?;
        self.sample_into(logits, &tokens)?;
        Ok(tokens)
    }

    pub(super) fn sample_into(&self, logits: &Tensor, tokens: &Tensor) -> Result<()> {
        let (rows, device) = (self.rows(), self.streams.device());
        check::placed("the logits", logits, self.dtype, device)?;
        let vocabulary = match *logits.dims() {
            [found, vocabulary] if found == rows => vocabulary,
            _ => {
                let expected = format_args!("[{rows}, vocabulary]");
                return Err(check::misshapen("the logits", logits, expected));
            }
        };
        check::within("the vocabulary", vocabulary, 1..=MAX_VOCABULARY)?;
        check::indexable("the size of the logits", logits.dims())?;
        check::placed("the tokens", tokens, DType::U32, device)?;
        check::shaped("the tokens", tokens, &[rows, 1])?;
        match &self.kernels {
            Some(kernels) => self.launch(kernels, &logits.contiguous()?, tokens),
            None => self.on_cpu(logits, tokens),
        }
    }

    fn rows(&self) -> usize {
        self.streams.dims()[0]
    }

    fn store(&self, streams: &[Vec<u32>]) -> Result<()> {
        let new = Tensor::from_vec(streams.concat(), (self.rows(), 3), self.streams.device())?;
        Ok(self.streams.slice_set(&new, 0, 0)?)
    }

    /// Takes what `sample_into` has checked.
    fn launch(&self, kernels: &[Kernel; 4], logits: &Tensor, tokens: &Tensor) -> Result<()> {
        let [survey, tally, pick, conclude] = kernels;
        let (rows, size) = logits.dims2()?;
        let (top_k, top_p) = self.sampling.filters(size);
        let (digits, blocks) = (digits(self.dtype), size.div_ceil(BLOCK_TOKENS));
        let passes = digits * (usize::from(top_k.is_some()) + usize::from(top_p.is_some()));
        let (grid, vocabulary) = ([blocks, rows, 1], Arg::count(size));
        let (t, k, p) = (
            Arg::float(self.sampling.temperature),
            Arg::count(top_k.unwrap_or(0)),
            Arg::float(top_p.unwrap_or(1.0)),
        );
        let (input, streams) = (Arg::tensor(logits)?, Arg::tensor(&self.streams)?);
        // The size of the kernel's `Scratch`, in words.
        let words = 2 * digits * (256 + 2) + blocks;
        // SAFETY: each tensor has `rows` rows of the length that the kernels take. In this order
        // they write every word of the scratch before they read it.
        unsafe {
            let memory = Tensor::empty((rows, words), DType::I64, logits.device())?;
            let scratch = Arg::tensor(&memory)?;
            if passes > 0 {
                survey.launch(grid, THREADS, [input, scratch, vocabulary])?;
            }
            for pass in (0..passes).map(Arg::count) {
                tally.launch(grid, THREADS, [input, scratch, pass, vocabulary, t, k, p])?;
            }
            let passes = Arg::count(passes);
            let arguments = [input, scratch, streams, passes, vocabulary, t, k, p];
            pick.launch(grid, THREADS, arguments)?;
            let (tokens, blocks) = (Arg::tensor(tokens)?, Arg::count(blocks));
            let arguments = [scratch, streams, tokens, blocks, vocabulary];
            conclude.launch([1, rows, 1], THREADS, arguments)
        }
    }

    fn on_cpu(&self, logits: &Tensor, tokens: &Tensor) -> Result<()> {
        let mut streams = self.streams.to_vec2::<u32>()?;
        let logits = logits.to_dtype(DType::F32)?.to_vec2::<f32>()?;
        let join = |high: u32, low: u32| u64::from(high) << 32 | u64::from(low);
        let mut chosen = Vec::new();
        for (row, (own, logits)) in (0..).zip(streams.iter_mut().zip(logits)) {
            let stream = scramble(scramble(join(own[1], own[0])) ^ join(row, own[2]));
            chosen.push(draw(self.sampling, stream, logits));
            own[2] = own[2].wrapping_add(1);
        }
        let chosen = Tensor::from_vec(chosen, tokens.shape(), &Device::Cpu)?;
        tokens.slice_set(&chosen, 0, 0)?;
        self.store(&streams)
    }
}

/// How many of an `f32`'s leading bytes a value of `dtype` can fill.
fn digits(dtype: DType) -> usize {
    match dtype {
        DType::BF16 => 2,
        DType::F16 => 3,
        _ => 4,
    }
}

pub(super) fn source(dtype: DType) -> Source {
    let constants = [("BLOCK_TOKENS", BLOCK_TOKENS), ("DIGITS", digits(dtype))];
    Source::new(include_str!("sampler.cu"), dtype, &constants)
}

fn draw(sampling: Sampling, stream: u64, mut logits: Vec<f32>) -> u32 {
    for logit in &mut logits {
        *logit = logit.max(f32::NEG_INFINITY);
    }
    let (cutoff, temperature) = (cutoff(sampling, &logits), sampling.temperature);
    let score = |(token, &logit): (u32, &f32)| match temperature {
        0.0 => (token, logit),
        _ => (token, temperature.mul_add(gumbel(stream, token), logit)),
    };
    let kept = (0..).zip(&logits).filter(|&(_, &logit)| logit >= cutoff);
    let best = (kept.map(score)).reduce(|best, next| if next.1 > best.1 { next } else { best });
    best.expect("the largest logit reaches any cutoff").0
}

/// The smallest logit that top-k and top-p keep.
fn cutoff(sampling: Sampling, logits: &[f32]) -> f32 {
    let (top_k, top_p) = sampling.filters(logits.len());
    if top_k.is_none() && top_p.is_none() {
        return f32::NEG_INFINITY;
    }
    let mut sorted = logits.to_vec();
    sorted.sort_unstable_by(|a, b| b.total_cmp(a));
    let (largest, last) = (sorted[0], sorted[top_k.unwrap_or(sorted.len()) - 1]);
    let Some(p) = top_p else { return last };
    sorted.retain(|&logit| logit >= last);
    let weight = |logit: f32| {
        // Infinities cannot be subtracted from each other.
        let below = if logit == largest {
            0.0
        } else {
            logit - largest
        };
        f64::from(below / sampling.temperature).exp()
    };
    let mut wanted = f64::from(p) * sorted.iter().copied().map(weight).sum::<f64>();
    let completes = |&logit: &f32| {
        wanted -= weight(logit);
        wanted <= 0.0
    };
    sorted.into_iter().find(completes).unwrap_or(last)
}

/// SplitMix64's output function.
fn scramble(bits: u64) -> u64 {
    let bits = (bits ^ bits >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let bits = (bits ^ bits >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    bits ^ bits >> 31
}

/// Small uniform numbers give the large results, since that is where an `f32` is finest.
fn gumbel(stream: u64, token: u32) -> f32 {
    let step = (u64::from(token) + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    let bits = (scramble(stream.wrapping_add(step)) >> 32) as u32;
    let uniform = ((bits as f32 + 0.5) / 2_f32.powi(32)).min(1_f32.next_down());
    -(-(-uniform).ln_1p()).ln()
}
