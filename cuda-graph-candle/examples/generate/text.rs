//! Writes tokens as text while they arrive.
//!
//! The tokenizer's own `decode_stream` fails on byte tokens that are not UTF-8, and drops a last
//! character that is cut short.

use std::io::Write;
use std::mem;

use anyhow::{Error, Result};
use tokenizers::Tokenizer;

pub struct TextWriter<'a, W> {
    tokenizer: &'a Tokenizer,
    out: W,
    /// The tokens that were written last. Whether a word starts with a space depends on them.
    written: Vec<u32>,
    /// The tokens since then, which do not end in a whole character yet.
    pending: Vec<u32>,
}

impl<'a, W: Write> TextWriter<'a, W> {
    pub fn new(tokenizer: &'a Tokenizer, out: W) -> Self {
        Self {
            tokenizer,
            out,
            written: Vec::new(),
            pending: Vec::new(),
        }
    }

    pub fn write(&mut self, tokens: &[u32]) -> Result<()> {
        for &token in tokens {
            self.pending.push(token);
            let text = self.pending_text()?;
            if !text.is_empty() && !text.ends_with(char::REPLACEMENT_CHARACTER) {
                write!(self.out, "{text}")?;
                self.written = mem::take(&mut self.pending);
            }
        }
        Ok(self.out.flush()?)
    }

    /// Writes what was held back, and ends the line.
    pub fn finish(mut self) -> Result<()> {
        let text = self.pending_text()?;
        Ok(writeln!(self.out, "{text}")?)
    }

    fn pending_text(&self) -> Result<String> {
        let decode = |tokens: &[u32]| self.tokenizer.decode(tokens, true).map_err(Error::msg);
        let both = decode(&[&self.written[..], &self.pending].concat())?;
        match both.strip_prefix(&decode(&self.written)?) {
            Some(text) => Ok(text.into()),
            // One bad byte spoils its whole run of byte tokens, with those that were written.
            None => decode(&self.pending),
        }
    }
}
