//! Writes the CUDA source of a launch, and lists its arguments.
//!
//! The text has the sizes and literals that never change, but no address. So a model's layers share
//! their kernels. Nothing that a user wrote appears in it.

mod element;
mod products;
mod rows;
mod signature;

use self::element::{Body, Scope};
use self::signature::Signature;
use super::anchors::Frame;
use super::index::Index;
use super::{Launch, Layout, div_ceil, few_rows};
use crate::emit::{Dialect, Source, THREADS};
use crate::program::Value;
use crate::size::Size;

/// A translation unit with these kernels.
pub fn module<'a>(kernels: impl IntoIterator<Item = &'a Source>) -> String {
    let templates = [
        few_rows::TEMPLATE,
        include_str!("prelude.cu"),
        include_str!("product.cu"),
        include_str!("tiled.cu"),
        include_str!("attention.cu"),
    ];
    let kernels = kernels.into_iter().map(|kernel| kernel.text.as_str());
    (templates.into_iter().chain(kernels))
        .fold(Dialect::Narrow.module([]), |text, part| text + "\n" + part)
}

/// One kernel's share of a launch. Its text finds the number of its block in `block`.
struct Part {
    stem: &'static str,
    text: String,
    blocks: i64,
    shared_bytes: i64,
}

/// Writes one kernel of a launch.
struct Writer<'a, 'b> {
    layout: &'a Layout<'a>,
    signature: &'b mut Signature,
    kernel: usize,
    body: Body,
}

pub(super) fn launch(layout: &Layout<'_>, kernels: &[usize]) -> (Source, Launch) {
    let mut signature = Signature::default();
    let mut write = |&kernel: &usize| {
        let mut writer = Writer {
            layout,
            signature: &mut signature,
            kernel,
            body: Body::default(),
        };
        match &layout.stores.anchors.kernels[kernel].frame {
            Frame::Sweep { count } => writer.sweep(count),
            Frame::Rows { rows, len, .. } => writer.rows(rows, len),
            Frame::FewRows(product) => writer.few_rows(product),
            Frame::Tiled(product) => writer.tiled(product),
            Frame::Attention(attention) => writer.attention(attention),
            Frame::Library { .. } => unreachable!("cuBLAS has its own kernels"),
        }
    };
    let parts = Vec::from_iter(kernels.iter().map(&mut write));
    let (mut body, mut blocks) = (String::new(), 0);
    for part in &parts {
        let end = blocks + part.blocks;
        // A lone kernel needs no test, which keeps its text independent of the grid.
        let condition = match kernels {
            [_] => "true".into(),
            _ => format!("blockIdx.x < {}", signature.boundary(end)),
        };
        let start = signature.boundary(blocks);
        body += &format!(
            "if ({condition}) {{\nconst u32 block = blockIdx.x - {start};\n{}return;\n}}\n",
            part.text
        );
        blocks = end;
    }
    let threads = layout.stores.anchors.kernels[kernels[0]].threads();
    let (source, arguments) = signature.finish(parts[0].stem, threads, &body);
    let launch = Launch {
        source: 0,
        blocks: blocks as u32,
        threads: threads as u32,
        shared_bytes: parts
            .iter()
            .map(|part| part.shared_bytes)
            .max()
            .unwrap_or(0) as u32,
        arguments,
    };
    (source, launch)
}

impl<'a> Writer<'a, '_> {
    fn stores(&self) -> &'a [(Value, Index)] {
        &self.layout.stores.anchors.kernels[self.kernel].stores
    }

    /// How many neighbours along `len` a thread takes, for the widest loads and stores.
    fn lanes(&self, len: &Size) -> i64 {
        let program = self.layout.graph.program;
        let is_narrow = |(value, _): &(Value, Index)| program[*value].kind.bytes() <= 2;
        let most = if self.stores().iter().all(is_narrow) {
            8
        } else {
            4
        };
        crate::size::gcd(len.factor(), most)
    }

    fn sweep(&mut self, count: &Size) -> Part {
        let lanes = self.lanes(count);
        let groups = count.exact_div(lanes).expect("the lanes divide the count");
        self.body = Body::default();
        self.store_all(
            self.stores(),
            &(Index::variable("group", &groups) * &lanes.into()),
            lanes,
            "true",
        );
        let [early, late, work] =
            [Scope::EARLY, Scope::LATE, Scope::WORK].map(|scope| self.body.take(scope));
        let end = self.signature.size(&groups);
        Part {
            stem: "map",
            text: format!(
                "const u32 group = lesser(block * THREADS + threadIdx.x, {end} - 1);\n\
                 {early}await_predecessor();\n\
                 if (block * THREADS + threadIdx.x >= {end}) return;\n{late}{work}"
            ),
            blocks: div_ceil(
                self.layout.graph.assumptions.bound(&groups, 1 << 13),
                THREADS as i64,
            ),
            shared_bytes: 0,
        }
    }
}
