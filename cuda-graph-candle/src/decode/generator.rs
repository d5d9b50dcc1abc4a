//! The generation loop, as a while node.

use std::num::NonZeroUsize;
use std::{fmt, mem};

use candle_core::{DType, Tensor};
use cuda_graph::{Buffer, Call, Fallback, Graph, GraphCache, Mode, Report, WriteGuard};

use super::progress::{Progress, Row};
use super::{KvCache, Sampler, Sampling, Stop, check};
use crate::{Error, Result, Segments, Target};

/// A language model whose step has a fixed shape.
pub trait Model {
    /// Reads `u32` tokens of shape `[rows, tokens]` into `cache`, and advances that.
    ///
    /// It returns the logits after each row's last token, of shape `[rows, vocabulary]`. The call
    /// for one token is recorded once and replayed, so `cache` must be all that it changes.
    ///
    /// # Errors
    ///
    /// Any of the model's own. The [`Generator`] passes it on.
    fn forward(&self, tokens: &Tensor, cache: &KvCache) -> candle_core::Result<Tensor>;
}

macro_rules! forward_through {
    ($($pointer:ty),*) => {$(
        impl<M: Model + ?Sized> Model for $pointer {
            fn forward(&self, tokens: &Tensor, cache: &KvCache) -> candle_core::Result<Tensor> {
                M::forward(self, tokens, cache)
            }
        }
    )*};
}

forward_through!(&M, Box<M>, std::sync::Arc<M>);

/// What a [`Generator`] fixes in its graph. The default is greedy, with no end token.
#[derive(Clone, Debug)]
#[must_use]
pub struct GeneratorOptions {
    sampling: Sampling,
    end_tokens: Vec<u32>,
    chunk: usize,
}

impl Default for GeneratorOptions {
    fn default() -> Self {
        Self {
            sampling: Sampling::greedy(),
            end_tokens: Vec::new(),
            chunk: 16,
        }
    }
}

impl GeneratorOptions {
    /// Sets how tokens are chosen.
    pub fn sampling(mut self, sampling: Sampling) -> Self {
        self.sampling = sampling;
        self
    }

    /// Stops a row once it has generated one of these.
    pub fn end_tokens(mut self, tokens: &[u32]) -> Self {
        self.end_tokens = tokens.to_vec();
        self
    }

    /// Generates up to this many tokens a row in one launch, instead of 16.
    pub fn chunk(mut self, tokens: usize) -> Self {
        self.chunk = tokens;
        self
    }
}

/// Generates text in a loop on the device, and hands it back in chunks.
///
/// Each chunk is one graph launch. On the CPU, or if the model's step cannot be recorded, the loop
/// runs on the host, and [`report`](Self::report) gives the reason.
pub struct Generator<M> {
    graphs: GraphCache<()>,
    step: Step<M>,
    target: Target,
    vocabulary: usize,
    /// How many of each row's tokens the caller has had.
    taken: Vec<usize>,
    /// Each row's prompt and the tokens that the caller has had, with which its cache begins.
    /// Empty after an error, when it is unknown what the cache holds.
    texts: Vec<Vec<u32>>,
    stops: Vec<Option<Stop>>,
    state: State,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum State {
    Idle,
    /// The prompts have given each row a token, which the caller has not had yet.
    Started,
    Running,
}

impl<M: Model> Generator<M> {
    /// Runs the model once, to learn its logits, and records the loop. That empties `cache`.
    ///
    /// # Errors
    ///
    /// The model's own error, or [`Error::WrongDevice`] if the cache is on another device.
    /// [`Error::Invalid`] for an option that is out of range, or a model that does not advance the
    /// cache or gives logits of another shape.
    pub fn new(
        device: impl Into<Target>,
        model: M,
        cache: KvCache,
        options: &GeneratorOptions,
    ) -> Result<Self> {
        let (target, rows) = (device.into(), cache.rows());
        target.check(&cache.positions, || "the cache".into())?;
        check::within("the chunk", options.chunk, 1..=usize::MAX)?;
        check::within(
            "the number of end tokens",
            options.end_tokens.len(),
            0..=1 << 16,
        )?;
        cache.reset()?;
        let first = Tensor::zeros((rows, 1), DType::U32, cache.device())?;
        let logits = model.forward(&first, &cache)?;
        // Without `advance` the cache would never fill, and the loop might never end.
        if let Some(length) = cache.lengths()?.into_iter().find(|&length| length != 1) {
            return Err(check::invalid(
                "a row's length after the model's first token",
                1,
                length,
            ));
        }
        let chunk = options.chunk.min(cache.capacity());
        let step = Step {
            sampler: Sampler::new(options.sampling, rows, logits.dtype(), cache.device())?,
            progress: Progress::new(&cache, chunk, &options.end_tokens)?,
            model,
            cache,
        };
        step.cache.reset()?;
        step.progress.restart(0)?;
        step.choose(&logits, None)?;

        let mut generator = Self {
            graphs: GraphCache::default().capacity(NonZeroUsize::MIN),
            step,
            target,
            vocabulary: logits.dim(1)?,
            taken: vec![0; rows],
            texts: Vec::new(),
            stops: vec![None; rows],
            state: State::Idle,
        };
        // The policy counts the step above as its first call. With every row stopped, the second
        // records the graph and launches one idle pass, so that no prompt has to wait for that.
        if generator.target.device.is_cuda() {
            _ = generator.graphs.call(&(), &[]);
            generator.run_chunk()?;
        }
        generator.reseed(options.sampling.seed)?;
        Ok(generator)
    }

    /// Empties the cache and reads one prompt for each row, eagerly. The graph stays.
    ///
    /// Each row then generates up to `max_tokens`. Any earlier text is abandoned.
    ///
    /// # Errors
    ///
    /// If a prompt is empty, is longer than the cache or has an unknown token, or the number of
    /// prompts is not that of the rows. The earlier text then goes on. Also if the model fails.
    pub fn start(&mut self, prompts: &[impl AsRef<[u32]>], max_tokens: usize) -> Result<()> {
        let prompts = self.checked(prompts)?;
        self.read(&prompts, &vec![0; prompts.len()], max_tokens)
    }

    /// Like [`start`](Self::start), but reads only what the cache does not hold yet.
    ///
    /// Each prompt is the whole conversation so far. As far as it begins like the row's earlier
    /// prompt and the tokens generated from that, it is not read again. So a turn can be added,
    /// edited or taken back. Nothing else may have written to the cache in between.
    ///
    /// # Errors
    ///
    /// Those of `start`.
    pub fn resume(&mut self, prompts: &[impl AsRef<[u32]>], max_tokens: usize) -> Result<()> {
        let prompts = self.checked(prompts)?;
        let mut kept = self.step.cache.lengths()?;
        for (row, (kept, prompt)) in kept.iter_mut().zip(&prompts).enumerate() {
            let text = self.texts.get(row).into_iter().flatten();
            let shared = text.zip(*prompt).take_while(|(old, new)| old == new);
            // The last token is always read, since the logits after it are not stored.
            *kept = shared.count().min(*kept).min(prompt.len() - 1);
        }
        self.read(&prompts, &kept, max_tokens)
    }

    /// Each row's next tokens, or `None` once all rows have stopped, and after an error.
    ///
    /// The first chunk is the one token that follows from the prompt. An end token is included, and
    /// a row that has stopped gets no more.
    ///
    /// # Errors
    ///
    /// If the model or the device fails. The text is then abandoned.
    pub fn next_chunk(&mut self) -> Result<Option<Vec<Vec<u32>>>> {
        let state = mem::replace(&mut self.state, State::Idle);
        if state == State::Idle {
            return Ok(None);
        }
        let mut texts = mem::take(&mut self.texts);
        if state == State::Running {
            self.run_chunk()?;
        }
        let rows = self.step.progress.read()?;
        self.stops = rows.iter().map(Row::stop).collect();
        if self.stops.contains(&None) {
            self.state = State::Running;
        }
        let take = |(row, taken): (&Row, &mut usize)| {
            let tokens = row.tokens_after(*taken);
            *taken += tokens.len();
            tokens
        };
        let chunk: Vec<_> = rows.iter().zip(&mut self.taken).map(take).collect();
        for (text, tokens) in texts.iter_mut().zip(&chunk) {
            text.extend(tokens);
        }
        self.texts = texts;
        Ok(chunk.iter().any(|row| !row.is_empty()).then_some(chunk))
    }

    /// [`start`](Self::start), and then all chunks joined.
    ///
    /// # Errors
    ///
    /// Those of `start` and [`next_chunk`](Self::next_chunk).
    pub fn generate(
        &mut self,
        prompts: &[impl AsRef<[u32]>],
        max_tokens: usize,
    ) -> Result<Vec<Vec<u32>>> {
        self.start(prompts, max_tokens)?;
        let mut texts = vec![Vec::new(); prompts.len()];
        while let Some(chunk) = self.next_chunk()? {
            for (text, tokens) in texts.iter_mut().zip(chunk) {
                text.extend(tokens);
            }
        }
        Ok(texts)
    }

    /// For each row, why it had stopped by the latest chunk, if it had.
    pub fn stops(&self) -> &[Option<Stop>] {
        &self.stops
    }

    /// Starts the random numbers again from `seed`. Otherwise they run on from text to text.
    ///
    /// # Errors
    ///
    /// If the write to the device fails.
    pub fn reseed(&mut self, seed: u64) -> Result<()> {
        self.step.sampler.reseed(seed)?;
        Ok(self.target.device.synchronize()?)
    }

    /// While off, the loop runs on the host. `CUDA_GRAPH_DISABLE=1` does that for every runner.
    pub fn set_enabled(&mut self, enabled: bool) {
        self.graphs.set_enabled(enabled);
    }

    /// The counts of chunks so far, and the reason for each eager one.
    pub fn report(&self) -> &Report {
        self.graphs.report()
    }

    /// The graph, as a readable tree.
    pub fn summary(&self) -> Option<String> {
        self.graphs.summary()
    }

    fn checked<'a>(&self, prompts: &'a [impl AsRef<[u32]>]) -> Result<Vec<&'a [u32]>> {
        let cache = &self.step.cache;
        if prompts.len() != cache.rows() {
            let what = "the number of prompts";
            return Err(check::invalid(what, cache.rows(), prompts.len()));
        }
        let prompts: Vec<_> = prompts.iter().map(AsRef::as_ref).collect();
        for &prompt in &prompts {
            cache.check_length(prompt.len())?;
            for &token in prompt {
                check::within("a token", token as usize, 0..=self.vocabulary - 1)?;
            }
        }
        Ok(prompts)
    }

    /// Keeps the first `kept[row]` tokens of each row of the cache, and reads the rest of its prompt.
    fn read(&mut self, prompts: &[&[u32]], kept: &[usize], max_tokens: usize) -> Result<()> {
        let Step { model, cache, .. } = &self.step;
        self.state = State::Idle;
        self.taken.fill(0);
        self.texts.clear();
        self.stops.fill(None);
        cache.truncate(kept)?;
        let mut logits = Vec::new();
        for (row, prompt) in prompts.iter().enumerate() {
            let tokens = Tensor::new(&prompt[kept[row]..], cache.device())?.unsqueeze(0)?;
            logits.push(model.forward(&tokens, &cache.row(row)?)?);
        }
        self.step.progress.restart(max_tokens)?;
        self.step.choose(&Tensor::cat(&logits, 0)?, None)?;
        // The next call may come from another thread, and so on another stream.
        cache.device().synchronize()?;
        self.texts = prompts.iter().map(|prompt| prompt.to_vec()).collect();
        self.state = State::Started;
        Ok(())
    }

    fn run_chunk(&mut self) -> Result<()> {
        if !self.target.device.is_cuda() {
            self.graphs.count(Mode::Fallback(Fallback::NotCuda));
        } else if let Call::Graph(mut slot) = self.graphs.call(&(), &[]) {
            let recorded = match slot.state() {
                Some(()) => Ok(()),
                None => (self.step.graph(&Segments::new(self.target.clone())?))
                    .and_then(|graph| Ok(slot.install(&graph, ())?)),
            };
            match recorded {
                Ok(()) => return Ok(slot.launch().map(drop)?),
                Err(error) if error.is_device_fault() => return Err(error),
                Err(error) => _ = slot.fall_back(Fallback::Unsuitable(error.to_string())),
            }
        }
        for _ in 0..self.step.progress.chunk {
            self.step.run(None)?;
            let rows = self.step.progress.read()?;
            if rows.iter().all(|row| row.stop().is_some()) {
                break;
            }
        }
        Ok(())
    }
}

impl<M> fmt::Debug for Generator<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Generator")
            .field("device", &self.target.device)
            .field("stops", &self.stops)
            .field("graphs", &self.graphs)
            .finish_non_exhaustive()
    }
}

/// One pass of the loop.
struct Step<M> {
    model: M,
    cache: KvCache,
    sampler: Sampler,
    progress: Progress,
}

impl<M: Model> Step<M> {
    fn run(&self, goes_on: Option<&WriteGuard<u8>>) -> Result<()> {
        let logits = self.model.forward(&self.progress.tokens, &self.cache)?;
        self.choose(&logits, goes_on)
    }

    fn choose(&self, logits: &Tensor, goes_on: Option<&WriteGuard<u8>>) -> Result<()> {
        self.sampler.sample_into(logits, &self.progress.tokens)?;
        self.progress.record(goes_on)
    }

    /// The step writes the loop's flag itself. Testing a tensor would add four nodes to each pass.
    fn graph(&self, segments: &Segments) -> Result<Graph> {
        let mut g = segments.builder();
        let stream = g.stream().clone();
        let goes_on = Buffer::<u8>::zeros(&stream, 1)?;
        let pass = || {
            let flag = goes_on.write(&stream).map_err(Error::from)?;
            Ok(self.run(Some(&flag))?)
        };
        g.fill(&goes_on, 1)?;
        g.while_loop_capped(&goes_on, self.progress.chunk as u32, |g| {
            Ok(segments.add(g, pass).map(drop)?)
        })?;
        Ok(g.finish()?)
    }
}
