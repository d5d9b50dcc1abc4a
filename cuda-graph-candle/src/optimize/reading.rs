//! Takes a piece apart into its structure, its numbers and its addresses.
//!
//! This happens at every traced call, so it decides nothing. A plan depends on the structure alone,
//! and says for which numbers and addresses it holds.

use std::ops::Range;

use cuda_graph_compiler::element::Kind;
use rustc_hash::FxHashMap;

use crate::trace::{Kernel, Meaning, Op, Operation, Parameter, Product, word_at};

/// The alignment of the widest load.
const FULL_ALIGNMENT: u64 = 16;

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct Structure {
    pub(super) items: Vec<Item>,
    pub(super) bases: Vec<Base>,
    pub(super) pointers: Vec<Pointer>,
    /// For each number, whether it is a size and not the bits of a scalar.
    pub(super) is_size: Vec<bool>,
}

/// An op that has to keep its place in the order, unlike an upload that can be made early.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Item {
    pub(super) op: usize,
    pub(super) work: Work,
    pub(super) pointers: Range<usize>,
    pub(super) numbers: Range<usize>,
    /// The numbers of its [`Parameter::Layout`], which come before the others.
    pub(super) layout: Range<usize>,
    /// The block that holds them.
    pub(super) layout_base: Option<usize>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Work {
    Kernel(Meaning),
    /// Its pointers are the left factor, the right one and the result, as candle sees them. Its
    /// numbers are the batch, rows, length of the sums and columns, and then each factor's strides.
    Product(Kind),
    /// From its first pointer to its second. Its number counts bytes.
    Copy,
    /// Its number counts bytes.
    Zero,
    /// It may read and write all that it points to.
    Other,
}

/// A block that the piece has allocated, or an address in older memory.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct Base {
    pub(super) is_new: bool,
    /// It may be read after the piece, or in a way that the trace does not show.
    pub(super) escapes: bool,
    /// The op that has given it its first contents, and that can come before all others.
    pub(super) upload: Option<usize>,
    /// If those contents are a scalar that nothing overwrites: its size in bytes, and its index in
    /// the numbers.
    pub(super) scalar: Option<(usize, usize)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Pointer {
    Null,
    /// `offset` is the number that has the distance in bytes, if there is any.
    Into {
        base: usize,
        offset: Option<usize>,
    },
}

impl Pointer {
    pub(super) fn base(self) -> Option<usize> {
        match self {
            Self::Null => None,
            Self::Into { base, .. } => Some(base),
        }
    }
}

/// A piece, taken apart. It is reused from one piece to the next.
#[derive(Default)]
pub(super) struct Reading {
    pub(super) structure: Structure,
    pub(super) numbers: Vec<i64>,
    /// Where each base is.
    pub(super) addresses: Vec<u64>,
    pub(super) alignments: Vec<u8>,
    /// The new blocks that are allocated, by address, each with its base.
    live: Vec<(Range<u64>, usize)>,
    older: FxHashMap<u64, usize>,
    /// For each base, whether anything may have changed it since its upload.
    is_written: Vec<bool>,
}

impl Reading {
    /// Takes `ops` apart. Memory in `movable` is assumed to be aligned only for its elements.
    pub(super) fn read(&mut self, ops: &[Op], movable: &[Range<u64>]) {
        self.clear();
        for (number, op) in ops.iter().enumerate() {
            match op {
                &Op::Alloc { address, bytes } => {
                    let base = self.add_base(address, true);
                    let place = self
                        .live
                        .partition_point(|(block, _)| block.start < address);
                    self.live.insert(place, (address..address + bytes, base));
                }
                Op::Free { address } => {
                    if let Some(place) = self.live_at(*address) {
                        self.live.remove(place);
                    }
                }
                Op::Keep { address } | Op::Output { address, .. } => self.let_escape(*address),
                _ if self.take_upload(number, op) => {}
                _ => self.add_item(number, ops),
            }
        }
        self.let_all_escape();
        for (number, base) in self.structure.bases.iter_mut().enumerate() {
            if movable
                .iter()
                .any(|range| range.contains(&self.addresses[number]))
            {
                self.alignments[number] = 1;
            }
            if self.is_written[number] {
                base.scalar = None;
            }
        }
    }

    fn clear(&mut self) {
        self.structure.items.clear();
        self.structure.bases.clear();
        self.structure.pointers.clear();
        self.structure.is_size.clear();
        self.numbers.clear();
        self.addresses.clear();
        self.alignments.clear();
        self.live.clear();
        self.older.clear();
        self.is_written.clear();
    }

    fn add_base(&mut self, address: u64, is_new: bool) -> usize {
        self.structure.bases.push(Base {
            is_new,
            ..Base::default()
        });
        self.addresses.push(address);
        self.alignments
            .push(1 << (address | FULL_ALIGNMENT).trailing_zeros());
        self.is_written.push(false);
        self.addresses.len() - 1
    }

    fn live_at(&self, address: u64) -> Option<usize> {
        let after = self
            .live
            .partition_point(|(block, _)| block.start <= address);
        (after.checked_sub(1)).filter(|&place| self.live[place].0.contains(&address))
    }

    fn new_base_at(&self, address: u64) -> Option<usize> {
        self.live_at(address).map(|place| self.live[place].1)
    }

    fn let_escape(&mut self, address: u64) {
        if let Some(base) = self.new_base_at(address) {
            self.structure.bases[base].escapes = true;
            self.is_written[base] = true;
        }
    }

    fn let_all_escape(&mut self) {
        for &(_, base) in &self.live {
            self.structure.bases[base].escapes = true;
        }
    }

    fn add_number(&mut self, number: i64, is_size: bool) -> usize {
        self.numbers.push(number);
        self.structure.is_size.push(is_size);
        self.numbers.len() - 1
    }

    fn add_pointer(&mut self, address: u64, is_target: bool) {
        let base = match self
            .new_base_at(address)
            .or_else(|| self.older.get(&address).copied())
        {
            _ if address == 0 => return self.structure.pointers.push(Pointer::Null),
            Some(base) => base,
            None => {
                let base = self.add_base(address, false);
                self.older.insert(address, base);
                base
            }
        };
        self.is_written[base] |= is_target;
        let distance = (address - self.addresses[base]).cast_signed();
        let offset = (distance != 0).then(|| self.add_number(distance, true));
        self.structure.pointers.push(Pointer::Into { base, offset });
    }

    /// Returns whether `op` is the first to fill a small new block.
    fn take_upload(&mut self, number: usize, op: &Op) -> bool {
        let Op::Upload {
            to,
            bytes,
            is_fresh: true,
        } = op
        else {
            return false;
        };
        let Some(base) = self.new_base_at(*to) else {
            return false;
        };
        bytes
            .chunks_exact(8)
            .for_each(|word| self.let_escape(word_at(word)));
        let bits = (bytes.len() <= 8).then(|| self.add_number(word_at(bytes).cast_signed(), false));
        let base = &mut self.structure.bases[base];
        (base.upload, base.scalar) = (Some(number), bits.map(|bits| (bytes.len(), bits)));
        true
    }

    fn add_item(&mut self, number: usize, ops: &[Op]) {
        let (pointers, numbers) = (self.structure.pointers.len(), self.numbers.len());
        let mut item = Item {
            op: number,
            work: Work::Other,
            pointers: pointers..pointers,
            numbers: numbers..numbers,
            layout: numbers..numbers,
            layout_base: None,
        };
        let known = match &ops[number] {
            Op::Kernel(kernel) => self.add_kernel(kernel, ops, &mut item),
            Op::Product(product, _) => self.add_product(product, &mut item),
            &Op::Copy { to, from, bytes } => {
                self.add_transfer(bytes, &[from, to], &mut item);
                Some(Work::Copy)
            }
            &Op::Fill {
                to,
                value: 0,
                bytes,
            } => {
                self.add_transfer(bytes, &[to], &mut item);
                Some(Work::Zero)
            }
            _ => None,
        };
        match known {
            Some(work) => item.work = work,
            None => self.add_other(&ops[number]),
        }
        item.pointers.end = self.structure.pointers.len();
        self.structure.items.push(item);
    }

    fn add_other(&mut self, op: &Op) {
        if op.is_opaque() {
            self.let_all_escape();
            self.is_written.fill(true);
        }
        op.visit_words(&mut |word| {
            if let Some(base) = self.new_base_at(word) {
                self.is_written[base] = true;
                // A pointer that is uploaded may be followed at any later time.
                self.structure.bases[base].escapes |=
                    matches!(op, Op::Upload { to, .. } if *to != word);
                self.structure
                    .pointers
                    .push(Pointer::Into { base, offset: None });
            }
        });
    }

    fn add_transfer(&mut self, bytes: usize, addresses: &[u64], item: &mut Item) {
        item.numbers.end = self.add_number(bytes as i64, true) + 1;
        for (place, &address) in addresses.iter().enumerate() {
            self.add_pointer(address, place + 1 == addresses.len());
        }
    }

    fn add_kernel(&mut self, kernel: &Kernel, ops: &[Op], item: &mut Item) -> Option<Work> {
        let meaning = kernel.function.meaning?;
        let arguments = || {
            let words = kernel.each_argument().map(word_at);
            meaning.operation.parameters().iter().copied().zip(words)
        };
        if let Some((_, address @ 1..)) = arguments().find(|(each, _)| *each == Parameter::Layout) {
            let is_intact =
                |base: &usize| self.addresses[*base] == address && !self.is_written[*base];
            let base = self.new_base_at(address).filter(is_intact)?;
            let bytes: &[u8] = match self.structure.bases[base].upload.map(|op| &ops[op]) {
                Some(Op::Upload { bytes, .. }) => bytes,
                // A scalar has no axes, and an empty upload is not traced.
                None if matches!(meaning.operation, Operation::Where { .. }) => &[],
                _ => return None,
            };
            for word in bytes.chunks_exact(8) {
                item.layout.end = self.add_number(word_at(word).cast_signed(), true) + 1;
            }
            item.layout_base = Some(base);
        }
        for (parameter, word) in arguments() {
            match parameter {
                Parameter::Size64 | Parameter::Size32 => {
                    _ = self.add_number(word.cast_signed(), true)
                }
                Parameter::Scalar | Parameter::Float32 => {
                    _ = self.add_number(word.cast_signed(), false)
                }
                _ => {}
            }
        }
        if let Some(size) = meaning.operation.implicit_size(kernel.grid, kernel.block) {
            self.add_number(size.into(), true);
        }
        item.numbers = item.layout.end..self.numbers.len();
        let is_source = |each| matches!(each, Parameter::Source | Parameter::Optional);
        for (_, address) in arguments().filter(|(each, _)| is_source(*each)) {
            self.add_pointer(address, false);
        }
        let (_, target) = arguments().find(|(each, _)| *each == Parameter::Target)?;
        self.add_pointer(target, true);
        Some(Work::Kernel(meaning))
    }

    fn add_product(&mut self, product: &Product, item: &mut Item) -> Option<Work> {
        let kind = product.plain_kind()?;
        // cuBLAS's matrices lie by columns, so candle has swapped the factors.
        let [columns, rows, length] = product.size;
        for size in [product.batch, rows, length, columns] {
            self.add_number(size.into(), true);
        }
        for side in [1, 0] {
            let matrix = &product.matrices[side];
            let leading = matrix.leading.into();
            let [row, column] = match product.transposes[side] {
                0 => [leading, 1],
                _ => [1, leading],
            };
            let member = if product.batch == 1 { 0 } else { matrix.stride };
            for stride in [member, row, column] {
                self.add_number(stride, true);
            }
        }
        item.numbers.end = self.numbers.len();
        for side in [1, 0, 2] {
            self.add_pointer(product.matrices[side].address, side == 2);
        }
        Some(Work::Product(kind))
    }
}
