//! The real model.

use anyhow::Result;
use clap::Parser;

use crate::Args;
use crate::checkpoint::Checkpoint;

#[test]
#[ignore = "downloads SmolLM2, 269 MB"]
fn smollm2_gives_the_64_greedy_tokens_of_stock_candle() -> Result<()> {
    let checkpoint = Checkpoint::open(None)?;
    let expected = "<|im_start|>system\nYou are a helpful AI assistant named SmolLM, trained by \
                    Hugging Face<|im_end|>\n<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n";
    assert_eq!(
        checkpoint.encode("Hi", false)?,
        checkpoint.encode(expected, true)?
    );

    let text = |extra: &[&str]| -> Result<_> {
        let prompt = "Tell me a long story about a lighthouse.";
        let args = ["generate", prompt, "--device=cpu", "--max-tokens=64"];
        let mut text = Vec::new();
        let figures = crate::run(&Args::try_parse_from([&args, extra].concat())?, &mut text)?;
        assert!(figures.contains("New tokens: 64,"), "{figures}");
        Ok(String::from_utf8(text)?)
    };
    assert_eq!(text(&[])?, text(&["--stock"])?);
    Ok(())
}
