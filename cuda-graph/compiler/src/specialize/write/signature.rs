//! A launch's parameters, and its name.

use std::collections::HashMap;

use super::super::{Argument, Place};
use crate::element::Kind;
use crate::emit::{Operations, Source, type_name};
use crate::program::Value;
use crate::size::Size;

/// Parameters are shared by meaning and never by value, which would tie the text to the addresses.
#[derive(PartialEq, Eq, Hash)]
enum Meaning {
    Array(Value),
    Size(Size),
    Bits(Size),
    Boundary(i64),
}

#[derive(Default)]
pub(super) struct Signature {
    names: HashMap<Meaning, String>,
    declarations: Vec<String>,
    arguments: Vec<Argument>,
    pub(super) operations: Operations,
    variables: usize,
}

impl Signature {
    fn add(
        &mut self,
        meaning: Meaning,
        (type_name, stem): (&str, &str),
        argument: Argument,
    ) -> String {
        let name = self.names.entry(meaning).or_insert_with(|| {
            let name = format!("{stem}{}", self.arguments.len());
            self.declarations.push(format!("{type_name} {name}"));
            self.arguments.push(argument);
            name
        });
        name.clone()
    }

    pub(super) fn array(&mut self, value: Value, kind: Kind, place: Place) -> String {
        let pointer = format!("{}*", type_name(kind));
        self.add(
            Meaning::Array(value),
            (&pointer, "array"),
            Argument::Address(place),
        )
    }

    /// Truncates it to 32 bits, which keeps a negative stride right.
    pub(super) fn size(&mut self, size: &Size) -> String {
        match size.known() {
            Some(known) => format!("{}u", known as u32),
            None => self.add(
                Meaning::Size(size.clone()),
                ("u32", "size"),
                Argument::Bits32(size.clone()),
            ),
        }
    }

    pub(super) fn bits(&mut self, bits: &Size) -> String {
        self.add(
            Meaning::Bits(bits.clone()),
            ("u64", "bits"),
            Argument::Bits64(bits.clone()),
        )
    }

    /// The first block of a part. It is an argument, since grids grow with the sizes that change.
    pub(super) fn boundary(&mut self, block: i64) -> String {
        match block {
            0 => "0u".into(),
            _ => self.add(
                Meaning::Boundary(block),
                ("u32", "boundary"),
                Argument::Bits32(block.into()),
            ),
        }
    }

    pub(super) fn variable(&mut self) -> String {
        self.variables += 1;
        format!("v{}", self.variables)
    }

    pub(super) fn finish(self, stem: &str, threads: usize, body: &str) -> (Source, Vec<Argument>) {
        let definition = format!("({}) {{\n{body}}}\n", self.declarations.join(", "));
        (
            self.operations.source(stem, &threads, &definition),
            self.arguments,
        )
    }
}
