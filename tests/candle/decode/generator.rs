//! The generation loop, against one that is written out on the host.

use std::cell::RefCell;

use anyhow::Result;
use candle_core::{DType, Device, Tensor};
use cuda_graph_candle::Error;
use cuda_graph_candle::decode::{
    Generator, GeneratorOptions, KvCache, Llama, Model, Sampler, Sampling, Stop,
};
use cuda_graph_tests::models::{configs, weights};

use super::assert_refused;

on_each_device!(
    chunks_of_any_size_give_the_text_of_a_host_loop,
    each_row_stops_for_its_own_reason_and_stays_stopped,
    one_graph_serves_many_prompts_and_seeds,
    a_step_that_reads_to_the_host_runs_eagerly_and_says_so,
    bad_prompts_are_errors_that_leave_the_text_running,
    a_conversation_goes_on_without_being_read_again,
);

const PROMPTS: [&[u32]; 3] = [&[5], &[9, 1, 300, 7, 7, 12, 40, 2, 8, 100], &[17, 42, 3]];

fn llama(dtype: DType, device: &Device) -> Result<Llama> {
    let config = configs::fixed_shape(&configs::small_llama())?;
    Ok(Llama::load(&weights(dtype, device), &config)?)
}

/// Random weights would repeat themselves if the choice were greedy.
fn sampling() -> Sampling {
    Sampling::default()
        .temperature(1.0)
        .top_k(100)
        .top_p(0.9)
        .seed(7)
}

fn options() -> GeneratorOptions {
    GeneratorOptions::default().sampling(sampling())
}

fn host_loop(model: &Llama, count: usize, device: &Device) -> Result<Vec<Vec<u32>>> {
    let cache = model.cache(PROMPTS.len(), 64)?;
    let mut logits = Vec::new();
    for (row, prompt) in PROMPTS.into_iter().enumerate() {
        let prompt = Tensor::new(prompt, device)?.unsqueeze(0)?;
        logits.push(model.forward(&prompt, &cache.row(row)?)?);
    }
    let sampler = Sampler::new(sampling(), PROMPTS.len(), logits[0].dtype(), device)?;
    let mut text = vec![sampler.sample(&Tensor::cat(&logits, 0)?)?];
    while text.len() < count {
        text.push(sampler.sample(&model.forward(&text[text.len() - 1], &cache)?)?);
    }
    Ok(Tensor::cat(&text, 1)?.to_vec2()?)
}

fn chunks_of_any_size_give_the_text_of_a_host_loop(device: &Device) -> Result<()> {
    let model = llama(DType::BF16, device)?;
    let expected = host_loop(&model, 21, device)?;
    for (chunk, sizes) in [
        (1, vec![1; 21]),
        (8, vec![1, 8, 8, 4]),
        (usize::MAX, vec![1, 20]),
    ] {
        let options = options().chunk(chunk);
        let mut generator = Generator::new(device, &model, model.cache(3, 64)?, &options)?;
        assert_eq!(generator.next_chunk()?, None);
        generator.start(&PROMPTS, 21)?;
        let mut done = 0;
        for size in &sizes {
            let rows = expected.iter().map(|row| row[done..done + size].to_vec());
            assert_eq!(generator.next_chunk()?, Some(rows.collect()));
            done += size;
        }
        assert_eq!(generator.next_chunk()?, None);
        assert_eq!(generator.stops(), [Some(Stop::TokenLimit); 3]);
        let launches = if device.is_cuda() { sizes.len() - 1 } else { 0 };
        assert_eq!(
            generator.report().replays,
            launches as u64,
            "{}",
            generator.report()
        );
    }
    Ok(())
}

fn each_row_stops_for_its_own_reason_and_stays_stopped(device: &Device) -> Result<()> {
    let model = llama(DType::F32, device)?;
    let free = host_loop(&model, 16, device)?;
    let is_unique = |index: &usize| {
        free.concat()
            .iter()
            .filter(|&&t| t == free[2][*index])
            .count()
            == 1
    };
    let end = (2..6).find(is_unique).expect("the text is varied");

    let (cache, options) = (model.cache(3, 20)?, options().chunk(5));
    let options = options.end_tokens(&[u32::MAX, free[2][end]]);
    let mut generator = Generator::new(device, &model, cache.clone(), &options)?;
    let texts = generator.generate(&PROMPTS, 16)?;
    assert_eq!(texts, [&free[0][..], &free[1][..11], &free[2][..=end]]);
    let stops = [Stop::TokenLimit, Stop::CacheFull, Stop::EndToken];
    assert_eq!(generator.stops(), stops.map(Some));
    assert_eq!(cache.lengths()?, [16, 20, 3 + end]);

    assert_eq!(generator.generate(&PROMPTS, 0)?, [[0_u32; 0]; 3]);
    assert_eq!(generator.stops(), [Some(Stop::TokenLimit); 3]);
    let from_full = generator.generate(&[[1; 20]; 3], 5)?;
    assert!(
        from_full.iter().all(|text| text.len() == 1),
        "{from_full:?}"
    );
    Ok(())
}

fn one_graph_serves_many_prompts_and_seeds(device: &Device) -> Result<()> {
    let model = llama(DType::F16, device)?;
    let expected = host_loop(&model, 12, device)?;
    let cache = model.cache(3, 64)?;
    let mut generator = Generator::new(device, model, cache, &options())?;
    assert_eq!(generator.generate(&PROMPTS, 12)?, expected);
    assert_ne!(generator.generate(&PROMPTS, 12)?, expected);

    generator.start(&[[3; 30]; 3], 30)?;
    generator.next_chunk()?;
    generator.next_chunk()?;
    generator.reseed(7)?;
    assert_eq!(generator.generate(&PROMPTS, 12)?, expected);
    let report = generator.report();
    assert_eq!(report.captures, u64::from(device.is_cuda()), "{report}");
    assert_eq!(report.fallbacks.is_empty(), device.is_cuda(), "{report}");

    generator.set_enabled(false);
    generator.reseed(7)?;
    assert_eq!(generator.generate(&PROMPTS, 12)?, expected);
    Ok(())
}

fn a_step_that_reads_to_the_host_runs_eagerly_and_says_so(device: &Device) -> Result<()> {
    struct Curious(Llama);

    impl Model for Curious {
        fn forward(&self, tokens: &Tensor, cache: &KvCache) -> candle_core::Result<Tensor> {
            let logits = self.0.forward(tokens, cache)?;
            cache.lengths()?;
            Ok(logits)
        }
    }

    let model = Curious(llama(DType::F32, device)?);
    let mut generator = Generator::new(device, &model, model.0.cache(3, 64)?, &options())?;
    assert_eq!(
        generator.generate(&PROMPTS, 9)?,
        host_loop(&model.0, 9, device)?
    );
    let reason = if device.is_cuda() {
        "reads a tensor"
    } else {
        "not a CUDA GPU"
    };
    assert!(
        generator.report().to_string().contains(reason),
        "{}",
        generator.report()
    );
    Ok(())
}

/// Notes how many tokens it reads into a single row, and fails on [`Self::FATAL`] of them.
struct Watched(Llama, RefCell<Vec<usize>>);

impl Watched {
    const FATAL: usize = 13;
}

impl Model for Watched {
    fn forward(&self, tokens: &Tensor, cache: &KvCache) -> candle_core::Result<Tensor> {
        let logits = self.0.forward(tokens, cache)?;
        if let (1, count) = tokens.dims2()? {
            self.1.borrow_mut().push(count);
            if count == Self::FATAL {
                candle_core::bail!("the model fails");
            }
        }
        Ok(logits)
    }
}

fn a_conversation_goes_on_without_being_read_again(device: &Device) -> Result<()> {
    let model = Watched(llama(DType::F32, device)?, RefCell::default());
    // Greedy, so that a difference in rounding cannot move a draw.
    let options = GeneratorOptions::default().chunk(4);
    let mut fresh = Generator::new(device, &model.0, model.0.cache(3, 64)?, &options)?;
    let cache = model.0.cache(3, 64)?;
    let mut generator = Generator::new(device, &model, cache.clone(), &options)?;
    // Resumes, checks how much each row reads and what follows, and adds that to the texts.
    let mut turn = |generator: &mut Generator<_>, texts: &mut [Vec<u32>; 3], read: [usize; 3]| {
        model.1.take();
        generator.resume(texts, 7)?;
        assert_eq!(model.1.take(), read);
        assert_eq!(cache.lengths()?, texts.each_ref().map(Vec::len));
        let mut expected = texts.clone();
        for (text, answer) in expected.iter_mut().zip(fresh.generate(texts, 7)?) {
            text.extend(answer);
        }
        while let Some(chunk) = generator.next_chunk()? {
            (texts.iter_mut().zip(chunk)).for_each(|(text, tokens)| text.extend(tokens));
        }
        assert_eq!(*texts, expected);
        anyhow::Ok(())
    };

    let mut texts = PROMPTS.map(<[u32]>::to_vec);
    turn(&mut generator, &mut texts, [1, 10, 3])?;
    // The last token of an answer has not been read yet.
    texts[0].extend([11, 12, 13]);
    texts[1].push(14);
    turn(&mut generator, &mut texts, [4, 2, 1])?;
    // A text is taken back, one is edited, and one is replaced.
    texts[0].truncate(5);
    texts[1].truncate(12);
    texts[1][8] = 99;
    texts[2] = vec![1, 2];
    turn(&mut generator, &mut texts, [1, 4, 2])?;

    // A refusal loses nothing, and neither does an answer that is abandoned.
    assert_refused(generator.resume(&[[1; 65]; 3], 7), "65 tokens");
    generator.resume(&texts, 30)?;
    generator.next_chunk()?;
    generator.next_chunk()?;
    turn(&mut generator, &mut texts, [1, 1, 1])?;
    // After a failure the cache is not trusted.
    assert_refused(generator.resume(&[[3; Watched::FATAL]; 3], 7), "fails");
    let lengths = texts.each_ref().map(Vec::len);
    turn(&mut generator, &mut texts, lengths)?;

    let report = generator.report();
    assert_eq!(report.captures, u64::from(device.is_cuda()), "{report}");
    Ok(())
}

fn bad_prompts_are_errors_that_leave_the_text_running(device: &Device) -> Result<()> {
    let model = llama(DType::F32, device)?;
    let new = |options| Generator::new(device, &model, model.cache(1, 8)?, &options);
    assert_refused(new(options().chunk(0)), "the chunk");
    assert_refused(
        new(options().sampling(Sampling::default().temperature(-1.0))),
        "temperature",
    );

    let mut generator = new(options())?;
    generator.start(&[[1, 2]], 4)?;
    assert!(matches!(
        generator.start(&[[1; 9]], 4),
        Err(Error::PromptTooLong {
            tokens: 9,
            capacity: 8,
            ..
        })
    ));
    assert_refused(generator.start(&[[0; 0]], 4), "number of tokens");
    assert_refused(generator.start(&[[1], [2]], 4), "number of prompts");
    assert_refused(generator.start(&[[320]], 4), "from 0 to 319, not 320");
    assert_eq!(generator.next_chunk()?.map(|chunk| chunk[0].len()), Some(1));
    assert_eq!(generator.next_chunk()?.map(|chunk| chunk[0].len()), Some(3));
    Ok(())
}

#[cfg(feature = "cuda")]
#[test]
#[ignore = "needs a GPU"]
fn a_batch_that_needs_cublas_runs_in_the_loop_too() -> Result<()> {
    let device = crate::support::gpu()?;
    let model = llama(DType::BF16, &device)?;
    let prompts: Vec<_> = (1..=40).map(|n| vec![n; n as usize % 7 + 1]).collect();
    let mut generator = Generator::new(&device, &model, model.cache(40, 32)?, &options())?;
    let texts = generator.generate(&prompts, 20)?;
    crate::support::assert_replayed(generator.report());
    generator.set_enabled(false);
    generator.reseed(7)?;
    assert_eq!(generator.generate(&prompts, 20)?, texts);
    Ok(())
}

#[cfg(feature = "cuda")]
#[test]
#[ignore = "needs a GPU"]
fn the_blocks_replay_under_graphed() -> Result<()> {
    let device = crate::support::gpu()?;
    let model = llama(DType::BF16, &device)?;
    let (replayed, eager) = (model.cache(2, 16)?, model.cache(2, 16)?);
    let mut step = cuda_graph_candle::Graphed::new(&device, |[ids]| model.forward(ids, &replayed))?;
    for token in 0..8_u32 {
        let ids = Tensor::new(&[[token], [token + 50]], &device)?;
        let expected = super::values(&model.forward(&ids, &eager)?)?;
        assert_eq!(super::values(&step.run([&ids])?)?, expected);
    }
    crate::support::assert_replayed(step.report());
    Ok(())
}
