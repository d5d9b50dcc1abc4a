//! The contents of device memory, worked out from the double's log.
//!
//! This plays everything that only moves data: copies, fills, uploads, draws and the adapter's own
//! kernels. What a model's kernel writes is for the [oracle](crate::oracle) to say.

use std::collections::BTreeMap;
use std::iter;

use anyhow::{Context, Result};

use crate::controls::{Action, KernelCall};
use crate::double::DOUBLE;

/// `None` until something has written it.
pub type Byte = Option<u8>;

struct Allocation {
    bytes: usize,
    /// Up to the last byte that has been used. Most of an arena's chunk never is.
    contents: Vec<Byte>,
}

#[derive(Default)]
pub struct Memory(BTreeMap<u64, Allocation>);

/// Bytes that no other seed gives.
pub fn noise(seed: u64) -> impl Iterator<Item = Byte> {
    let mut rng = fastrand::Rng::with_seed(seed);
    iter::repeat_with(move || Some(rng.u8(..)))
}

/// The 64-bit words of a kernel's argument.
pub fn words(argument: &[u8]) -> Vec<u64> {
    let words = argument.as_chunks().0.iter();
    words.map(|&word| u64::from_le_bytes(word)).collect()
}

impl Memory {
    /// The start and the size of the allocation that `address` is in.
    pub fn allocation(&self, address: u64) -> Option<(u64, usize)> {
        let (&start, &Allocation { bytes, .. }) = self.0.range(..=address).next_back()?;
        (address - start < bytes as u64).then_some((start, bytes))
    }

    pub fn at(&mut self, address: u64, bytes: usize) -> Result<&mut [Byte]> {
        if bytes == 0 {
            return Ok(&mut []);
        }
        let (start, _) = (self.allocation(address))
            .filter(|&(start, size)| (address - start) as usize + bytes <= size)
            .with_context(|| format!("no allocation has {bytes} bytes at {address:#x}"))?;
        let contents = &mut self.0.get_mut(&start).unwrap().contents;
        let offset = (address - start) as usize;
        contents.resize(contents.len().max(offset + bytes), None);
        Ok(&mut contents[offset..][..bytes])
    }

    /// Drops the contents of what has been freed. The whole log must have been played.
    pub fn forget_freed(&mut self) {
        self.0.retain(|&start, _| (DOUBLE.is_allocated)(start));
    }

    fn write(&mut self, to: u64, bytes: usize, data: impl Iterator<Item = Byte>) -> Result<()> {
        iter::zip(self.at(to, bytes)?, data).for_each(|(old, new)| *old = new);
        Ok(())
    }

    fn copy(&mut self, from: u64, to: u64, bytes: usize) -> Result<()> {
        let data = self.at(from, bytes)?.to_vec();
        self.write(to, bytes, data.into_iter())
    }

    /// Plays `action`, and returns true, if it only moves data on or to the device.
    pub fn play(&mut self, action: &Action) -> Result<bool> {
        match *action {
            Action::Allocate { address, bytes } => {
                let contents = Vec::new();
                self.0.insert(address, Allocation { bytes, contents });
            }
            Action::Copy { from, to, bytes } => self.copy(from, to, bytes)?,
            Action::Fill {
                to,
                ref pattern,
                bytes,
            } => {
                self.write(to, bytes, pattern.iter().copied().map(Some).cycle())?;
            }
            Action::Upload { to, ref data } => {
                self.write(to, data.len(), data.iter().copied().map(Some))?;
            }
            Action::Kernel(ref call) => match call.name.as_str() {
                "draw" => self.draw(call)?,
                "transfer" => self.transfer(call)?,
                "fill" => self.fill(call)?,
                "scatter" => self.scatter(call)?,
                _ => return Ok(false),
            },
            Action::Download { .. } => return Ok(false),
        }
        Ok(true)
    }

    fn draw(&mut self, call: &KernelCall) -> Result<()> {
        let [to, bytes, seed, position] = words(&call.arguments.concat())[..].try_into()?;
        self.write(to, bytes as usize, noise(seed << 32 ^ position))
    }

    // These three are the kernels in the adapter's `helpers.cu`.

    fn transfer(&mut self, call: &KernelCall) -> Result<()> {
        let jobs = words(&call.arguments[0]);
        let mut jobs = jobs.as_chunks().0.iter().take(call.grid[1] as usize);
        jobs.try_for_each(|&[to, from, count, unit]| self.copy(from, to, (count * unit) as usize))
    }

    fn fill(&mut self, call: &KernelCall) -> Result<()> {
        let [to, value, bytes] = words(&call.arguments.concat())[..].try_into()?;
        self.write(to, bytes as usize, iter::repeat(Some(value as u8)))
    }

    fn scatter(&mut self, call: &KernelCall) -> Result<()> {
        const RECORD_BYTES: u64 = 32;
        let table = words(&call.arguments[0])[0];
        for record in (1..=self.word(table + 8)?).map(|index| table + index * RECORD_BYTES) {
            let (to, bytes) = (self.word(record)?, self.word(record + 8)?);
            self.copy(record + 16, to, bytes as usize)?;
        }
        Ok(())
    }

    fn word(&mut self, address: u64) -> Result<u64> {
        let bytes: Option<Vec<u8>> = self.at(address, 8)?.iter().copied().collect();
        Ok(words(&bytes.context("a table is read before it is written")?)[0])
    }
}
