//! Turns the reads and writes of consecutive items into a program without side effects.
//!
//! A new block holds a value of the program, and reaches memory only if it is needed afterwards.
//! The program reads its inputs and writes its outputs in any order, so the two must not overlap.

use std::ops::Range;

use cuda_graph_compiler::element::Kind;
use cuda_graph_compiler::program::{Program, Value};
use cuda_graph_compiler::size::{Assumptions, Size};
use cuda_graph_compiler::specialize::Destination;
use rustc_hash::FxHashMap;

use super::reading::{Pointer, Reading};

pub(super) const TOO_LARGE: &str = "it works on no elements, or on more than 2^31";
pub(super) const UNUSUAL: &str = "its arguments are not of the form that candle gives them";
const OVERLAPS: &str = "it overwrites what it reads";

/// Every element of a concatenation costs a test for each part.
const MAX_PARTS: usize = 32;

/// The error says why the item cannot join the program.
pub(super) type Lifted<T> = Result<T, &'static str>;

/// What holds for a piece whichever way it is cut.
pub(super) struct Facts<'a> {
    pub(super) reading: &'a Reading,
    pub(super) sizes: &'a [Size],
    pub(super) alignments: &'a [u8],
    /// For each base, the first and the last item that point into it.
    pub(super) uses: Vec<Option<[usize; 2]>>,
    /// For each base, the type of its elements if any item shows that.
    pub(super) kinds: Vec<Option<Kind>>,
}

/// Bytes that a program reads or writes.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Span {
    pub(super) base: usize,
    pub(super) offset: Size,
    pub(super) bytes: Size,
}

impl Span {
    pub(super) fn at(&self, addresses: &[u64], value: impl Fn(&Size) -> i64) -> Range<u64> {
        let start = addresses[self.base].wrapping_add_signed(value(&self.offset));
        start..start.saturating_add_signed(value(&self.bytes))
    }
}

/// Rows that are written from left to right, as `cat` does.
struct Written {
    base: usize,
    offset: Size,
    kind: Kind,
    rows: Size,
    /// `None` for a single row.
    pitch: Option<Size>,
    /// Each with its width.
    parts: Vec<(Value, Size)>,
    width: Size,
    joined: Option<Value>,
    /// Where it is in this call, if it has to reach memory.
    range: Option<Range<u64>>,
}

impl Written {
    fn span(&self) -> Span {
        let before_last = (&self.rows - 1) * self.pitch.clone().unwrap_or_default();
        Span {
            base: self.base,
            offset: self.offset.clone(),
            bytes: (before_last + &self.width) * self.kind.bytes() as i64,
        }
    }
}

/// The items of a run as one program, with the memory of its inputs and outputs.
pub(super) struct LiftedRun {
    pub(super) program: Program<Size>,
    pub(super) inputs: Vec<Span>,
    pub(super) input_alignments: Vec<usize>,
    pub(super) outputs: Vec<Span>,
    pub(super) destinations: Vec<Destination>,
}

pub(super) struct Memory<'a> {
    pub(super) facts: &'a Facts<'a>,
    pub(super) program: Program<Size>,
    assumptions: &'a Assumptions,
    /// The item that is being lifted, and the first that will not be.
    pub(super) items: Range<usize>,
    inputs: Vec<(Span, Kind, Range<u64>)>,
    known_inputs: FxHashMap<(Span, Kind), Value>,
    known_views: FxHashMap<(Value, Size, Vec<Size>), Value>,
    written: Vec<Written>,
    /// For each base, the index of its latest entry in `written`.
    latest: FxHashMap<usize, usize>,
}

impl<'a> Memory<'a> {
    pub(super) fn new(
        facts: &'a Facts<'a>,
        items: Range<usize>,
        assumptions: &'a Assumptions,
    ) -> Self {
        Self {
            facts,
            program: Program::default(),
            assumptions,
            items,
            inputs: Vec::new(),
            known_inputs: FxHashMap::default(),
            known_views: FxHashMap::default(),
            written: Vec::new(),
            latest: FxHashMap::default(),
        }
    }

    /// If it returns true, that becomes a condition for later calls.
    pub(super) fn are_equal(&self, a: &Size, b: &Size) -> bool {
        self.assumptions.estimate(&(a - b)) == 0
            && self.assumptions.at_most(a, b)
            && self.assumptions.at_most(b, a)
    }

    pub(super) fn at_most(&self, low: impl Into<Size>, high: impl Into<Size>) -> bool {
        self.assumptions.at_most(low, high)
    }

    /// Returns this call's value of `size`, and makes the plan hold only for that value.
    pub(super) fn assume_constant(&self, size: &Size) -> i64 {
        let value = self.assumptions.estimate(size);
        self.are_equal(size, &value.into());
        value
    }

    pub(super) fn divide(&self, size: &Size, divisor: impl Into<Size>) -> Lifted<Size> {
        let divisor = divisor.into();
        (size.exact_div(&divisor))
            .or_else(|| {
                Size::from(self.assume_constant(size)).exact_div(self.assume_constant(&divisor))
            })
            .ok_or(UNUSUAL)
    }

    pub(super) fn check_shape(&self, shape: &[Size]) -> Lifted<()> {
        let count: Size = shape.iter().product();
        let fits = shape.iter().all(|len| self.at_most(1, len))
            && self.at_most(count, i64::from(i32::MAX));
        fits.then_some(()).ok_or(TOO_LARGE)
    }

    /// The base, and the distance from it in bytes.
    fn resolve(&self, pointer: Pointer) -> Lifted<(usize, Size)> {
        let Pointer::Into { base, offset } = pointer else {
            return Err(UNUSUAL);
        };
        Ok((
            base,
            offset
                .map(|number| self.facts.sizes[number].clone())
                .unwrap_or_default(),
        ))
    }

    fn range(&self, span: &Span) -> Range<u64> {
        span.at(&self.facts.reading.addresses, |size| {
            self.assumptions.estimate(size)
        })
    }

    fn is_written(&self, range: &Range<u64>) -> bool {
        let mut ranges = self
            .written
            .iter()
            .filter_map(|written| written.range.as_ref());
        ranges.any(|other| overlap(range, other))
    }

    pub(super) fn read(
        &mut self,
        pointer: Pointer,
        kind: Kind,
        shape: &[Size],
        strides: &[Size],
    ) -> Lifted<Value> {
        self.check_shape(shape)?;
        if !strides.iter().all(|stride| self.at_most(0, stride)) {
            return Err(UNUSUAL);
        }
        let reach = |sum: Size, (len, stride): (&Size, &Size)| sum + (len - 1) * stride;
        let extent = shape.iter().zip(strides).fold(1.into(), reach);
        self.check_shape(std::slice::from_ref(&extent))?;
        let (base, offset) = self.resolve(pointer)?;
        let (source, start) = match self.computed(base, &offset, kind, &extent) {
            Some(found) => found,
            None => (self.input(base, offset, kind, extent)?, 0.into()),
        };
        let key = (source, start.clone(), [shape, strides].concat());
        let view = || self.program.strided(source, start, shape, strides);
        Ok(*self.known_views.entry(key).or_insert_with(view))
    }

    /// The value of the program that has these elements, and where they start in it.
    fn computed(
        &mut self,
        base: usize,
        offset: &Size,
        kind: Kind,
        extent: &Size,
    ) -> Option<(Value, Size)> {
        let Some(&number) = self.latest.get(&base) else {
            return self.uploaded(base, offset, kind, extent);
        };
        let written = &self.written[number];
        let start = self
            .divide(&(offset - &written.offset), kind.bytes() as i64)
            .ok()?;
        let has_them = written.kind == kind
            && (written.pitch.as_ref()).is_none_or(|pitch| self.are_equal(pitch, &written.width))
            && self.at_most(0, &start)
            && self.at_most(&start + extent, &written.rows * &written.width);
        has_them.then(|| (self.join(number), start))
    }

    /// A scalar that the piece has uploaded becomes a constant or an argument.
    fn uploaded(
        &mut self,
        base: usize,
        offset: &Size,
        kind: Kind,
        extent: &Size,
    ) -> Option<(Value, Size)> {
        let (bytes, number) = self.facts.reading.structure.bases[base].scalar?;
        let is_whole = bytes == kind.bytes() && *offset == 0 && *extent == 1;
        is_whole.then(|| (self.program.bits(kind, &self.facts.sizes[number]), 0.into()))
    }

    fn join(&mut self, number: usize) -> Value {
        let written = &mut self.written[number];
        *written
            .joined
            .get_or_insert_with(|| match &written.parts[..] {
                [(whole, _)] => *whole,
                parts => self.program.concatenate(&written.rows, parts),
            })
    }

    fn input(&mut self, base: usize, offset: Size, kind: Kind, count: Size) -> Lifted<Value> {
        let bytes = &count * kind.bytes() as i64;
        let span = Span {
            base,
            offset,
            bytes,
        };
        let range = self.range(&span);
        let is_only_computed =
            (self.latest.get(&base)).is_some_and(|&number| self.written[number].range.is_none());
        if is_only_computed || self.is_written(&range) {
            return Err(OVERLAPS);
        }
        let new = || {
            self.inputs.push((span.clone(), kind, range));
            self.program.input(kind, count)
        };
        Ok(*self
            .known_inputs
            .entry((span.clone(), kind))
            .or_insert_with(new))
    }

    pub(super) fn write(&mut self, pointer: Pointer, value: Value) -> Lifted<()> {
        let width = self.program[value].count();
        self.write_rows(pointer, value, &1.into(), &width, &width)
    }

    pub(super) fn write_rows(
        &mut self,
        pointer: Pointer,
        value: Value,
        rows: &Size,
        width: &Size,
        pitch: &Size,
    ) -> Lifted<()> {
        let ((base, offset), kind) = (self.resolve(pointer)?, self.program[value].kind);
        let is_one_row = *rows == 1 || width == pitch;
        let mut new = Written {
            base,
            offset,
            kind,
            rows: if is_one_row { 1.into() } else { rows.clone() },
            pitch: (!is_one_row).then(|| pitch.clone()),
            parts: Vec::new(),
            width: if is_one_row {
                rows * width
            } else {
                width.clone()
            },
            joined: None,
            range: None,
        };
        new.parts.push((value, new.width.clone()));
        let earlier = self.latest.get(&base).copied();
        let (number, is_stored) = match earlier {
            Some(number) if self.continues(&self.written[number], &new) => {
                let old = &mut self.written[number];
                new.parts.splice(..0, old.parts.drain(..));
                (new.offset, new.width) = (old.offset.clone(), &old.width + new.width);
                (number, old.range.take().is_some())
            }
            Some(_) => return Err(OVERLAPS),
            None => (self.written.len(), self.has_to_be_stored(base)),
        };
        let span = new.span();
        self.check_shape(&[self.divide(&span.bytes, kind.bytes() as i64)?])?;
        if new
            .pitch
            .as_ref()
            .is_some_and(|pitch| !self.at_most(&new.width, pitch))
        {
            return Err(UNUSUAL);
        }
        if is_stored {
            let range = self.range(&span);
            if self.is_written(&range) || self.inputs.iter().any(|input| overlap(&range, &input.2))
            {
                return Err(OVERLAPS);
            }
            new.range = Some(range);
        }
        self.latest.insert(base, number);
        match self.written.get_mut(number) {
            Some(old) => *old = new,
            None => self.written.push(new),
        }
        Ok(())
    }

    fn continues(&self, old: &Written, new: &Written) -> bool {
        let have_same_rows = || match (&old.pitch, &new.pitch) {
            (Some(a), Some(b)) => self.are_equal(a, b) && self.are_equal(&old.rows, &new.rows),
            (a, b) => a == b,
        };
        let end = &old.offset + &old.width * old.kind.bytes() as i64;
        old.parts.len() < MAX_PARTS
            && old.kind == new.kind
            && self.are_equal(&end, &new.offset)
            && have_same_rows()
    }

    /// Whether anything after the run may look at what the current item writes into `base`.
    fn has_to_be_stored(&self, base: usize) -> bool {
        let known = &self.facts.reading.structure.bases[base];
        let is_inside =
            |[first, last]: [usize; 2]| first == self.items.start && last < self.items.end;
        !known.is_new || known.escapes || !self.facts.uses[base].is_some_and(is_inside)
    }

    fn alignment(&self, span: &Span, kind: Kind) -> usize {
        let of_base = i64::from(self.facts.alignments[span.base]);
        (1 << (of_base | span.offset.factor()).trailing_zeros()).max(kind.bytes())
    }

    pub(super) fn finish(mut self) -> LiftedRun {
        let (mut outputs, mut destinations) = (Vec::new(), Vec::new());
        for number in 0..self.written.len() {
            if self.written[number].range.is_none() {
                continue;
            }
            let value = self.join(number);
            self.program.output(value);
            let written = &self.written[number];
            let gaps =
                (written.pitch.clone()).filter(|pitch| !self.are_equal(pitch, &written.width));
            destinations.push(Destination {
                alignment: self.alignment(&written.span(), written.kind),
                rows: gaps.map(|pitch| [written.width.clone(), pitch]),
            });
            outputs.push(written.span());
        }
        LiftedRun {
            input_alignments: (self.inputs.iter())
                .map(|(span, kind, _)| self.alignment(span, *kind))
                .collect(),
            inputs: self.inputs.into_iter().map(|input| input.0).collect(),
            program: self.program,
            outputs,
            destinations,
        }
    }
}

fn overlap(a: &Range<u64>, b: &Range<u64>) -> bool {
    a.start < b.end && b.start < a.end
}
