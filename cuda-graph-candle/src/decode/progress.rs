//! What each row has generated and why it has stopped, kept where a loop on the device can tell.
#![allow(unsafe_code)]

use candle_core::{DType, Tensor};
use cuda_graph::WriteGuard;

use super::KvCache;
use super::kernel::{Arg, Gpu, Kernel, Source};
use crate::Result;

/// Why a row has stopped. If several reasons apply, it is the first of these.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Stop {
    /// Its last token is an end token.
    EndToken,
    /// It has as many tokens as were asked for.
    TokenLimit,
    /// The cache has no room for its last token.
    CacheFull,
}

/// The values of the `STOP` field.
const STOPS: [Option<Stop>; 4] = [
    None,
    Some(Stop::EndToken),
    Some(Stop::TokenLimit),
    Some(Stop::CacheFull),
];

// The fields of a row of the table. `TEXT` starts a ring of the latest `chunk` tokens.
const LIMIT: usize = 0;
const COUNT: usize = 1;
const STOP: usize = 2;
const POSITION: usize = 3;
const TEXT: usize = 4;

fn code(stop: Option<Stop>) -> u32 {
    let index = STOPS.iter().position(|&listed| listed == stop);
    index.expect("every reason is listed") as u32
}

pub(super) fn source() -> Source {
    Source::new(include_str!("progress.cu"), DType::F32, &[])
}

/// One row of the table, on the host.
pub(super) struct Row(Vec<u32>);

impl Row {
    pub(super) fn stop(&self) -> Option<Stop> {
        STOPS.get(self.0[STOP] as usize).copied().flatten()
    }

    /// The tokens after the first `taken`, of which there must be at most a chunk.
    pub(super) fn tokens_after(&self, taken: usize) -> Vec<u32> {
        let ring = &self.0[TEXT..];
        let indices = taken..self.0[COUNT] as usize;
        indices.map(|index| ring[index % ring.len()]).collect()
    }
}

#[derive(Debug)]
pub(super) struct Progress {
    cache: KvCache,
    table: Tensor,
    /// Each row's latest token, of shape `[rows, 1]`.
    pub(super) tokens: Tensor,
    end_tokens: Option<Tensor>,
    pub(super) chunk: usize,
    kernel: Option<[Kernel; 1]>,
}

impl Progress {
    /// `chunk` must not be zero, and both it and the number of end tokens must fit in 31 bits.
    pub(super) fn new(cache: &KvCache, chunk: usize, end_tokens: &[u32]) -> Result<Self> {
        let (rows, device) = (cache.rows(), cache.device());
        Ok(Self {
            cache: cache.clone(),
            table: Tensor::zeros((rows, TEXT + chunk), DType::U32, device)?,
            tokens: Tensor::zeros((rows, 1), DType::U32, device)?,
            end_tokens: ((!end_tokens.is_empty()).then(|| Tensor::new(end_tokens, device)))
                .transpose()?,
            chunk,
            kernel: (Gpu::of(device)?.map(|gpu| gpu.load(source(), ["record"]))).transpose()?,
        })
    }

    /// Lets every row generate up to `limit` tokens from where the cache is.
    pub(super) fn restart(&self, limit: usize) -> Result<()> {
        let row = |length| {
            let mut row = vec![0; TEXT + self.chunk];
            row[LIMIT] = limit.try_into().unwrap_or(u32::MAX);
            row[STOP] = code((limit == 0).then_some(Stop::TokenLimit));
            row[POSITION] = length as u32;
            row
        };
        let rows: Vec<_> = self.cache.lengths()?.into_iter().map(row).collect();
        store(&self.table, rows.concat())
    }

    pub(super) fn read(&self) -> Result<Vec<Row>> {
        Ok(self.table.to_vec2()?.into_iter().map(Row).collect())
    }

    /// Notes the latest tokens. On a GPU it sets `goes_on` to whether any row is still running.
    pub(super) fn record(&self, goes_on: Option<&WriteGuard<u8>>) -> Result<()> {
        let Some([kernel]) = &self.kernel else {
            return self.record_on_cpu();
        };
        let arguments = [
            Arg::tensor(&self.table)?,
            Arg::tensor(&self.cache.positions)?,
            Arg::tensor(&self.tokens)?,
            Arg::optional(self.end_tokens.as_ref())?,
            Arg(goes_on.map_or(0, WriteGuard::address)),
            Arg::count(self.cache.rows()),
            Arg::count(self.chunk),
            Arg::count(self.end_tokens.as_ref().map_or(0, Tensor::elem_count)),
            Arg::count(self.cache.capacity()),
        ];
        // SAFETY: `new` made the tensors for this many rows, and the flag is one byte or null.
        unsafe { kernel.launch([1, 1, 1], 32, arguments) }
    }

    fn record_on_cpu(&self) -> Result<()> {
        let mut table = self.table.to_vec2::<u32>()?;
        let mut positions = self.cache.positions.to_vec1::<u32>()?;
        let tokens = self.tokens.flatten_all()?.to_vec1::<u32>()?;
        let end_tokens = self.end_tokens.as_ref().map(Tensor::to_vec1).transpose()?;
        let end_tokens: Vec<u32> = end_tokens.unwrap_or_default();
        for ((row, position), token) in table.iter_mut().zip(&mut positions).zip(tokens) {
            if row[STOP] != code(None) {
                *position = row[POSITION];
                continue;
            }
            let place = TEXT + row[COUNT] as usize % self.chunk;
            (row[place], row[POSITION]) = (token, *position);
            row[COUNT] += 1;
            row[STOP] = code(if end_tokens.contains(&token) {
                Some(Stop::EndToken)
            } else if row[COUNT] >= row[LIMIT] {
                Some(Stop::TokenLimit)
            } else {
                (*position as usize >= self.cache.capacity()).then_some(Stop::CacheFull)
            });
        }
        store(&self.cache.positions, positions)?;
        store(&self.table, table.concat())
    }
}

fn store(tensor: &Tensor, values: Vec<u32>) -> Result<()> {
    let new = Tensor::from_vec(values, tensor.shape(), tensor.device())?;
    Ok(tensor.slice_set(&new, 0, 0)?)
}
