//! The table of all handles and allocations. None is ever reused, so a stale one is always known.

use std::collections::BTreeMap;

/// Far from small integers and from the host's addresses, so that a kernel argument can be told.
const FIRST_HANDLE: u64 = 0x0d0b_0000_0000_0000;
const MAX_BYTES: u64 = 1 << 24;

/// What a handle stands for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "the names are the driver's")]
pub enum Kind {
    Context,
    Module,
    Stream,
    Event,
    Capture,
    Graph,
    Node,
    Executable,
    UserObject,
    DeviceMemory,
    PinnedMemory,
    /// A value that a test has given a graph to keep.
    Owner,
}

struct Object {
    kind: Kind,
    bytes: u64,
    is_live: bool,
}

#[derive(Default)]
pub(crate) struct Objects(BTreeMap<u64, Object>);

impl Objects {
    pub(crate) fn create(&mut self, kind: Kind) -> u64 {
        let handle = FIRST_HANDLE + self.0.len() as u64 * MAX_BYTES;
        self.insert(handle, kind, MAX_BYTES);
        handle
    }

    pub(crate) fn insert(&mut self, start: u64, kind: Kind, bytes: u64) {
        let is_live = true;
        self.0.insert(
            start,
            Object {
                kind,
                bytes,
                is_live,
            },
        );
    }

    /// An address that has memory only once a graph's allocation node has run.
    pub(crate) fn reserve(&mut self) -> u64 {
        let address = self.create(Kind::DeviceMemory);
        self.release(address, Kind::DeviceMemory);
        address
    }

    pub(crate) fn map(&mut self, address: u64) {
        self.insert(address, Kind::DeviceMemory, MAX_BYTES);
    }

    /// The start and the kind of what `word` points into, live or not.
    pub(crate) fn find(&self, word: u64) -> Option<(u64, Kind)> {
        let (&start, object) = self.0.range(..=word).next_back()?;
        (word - start < object.bytes).then_some((start, object.kind))
    }

    pub(crate) fn check(&self, handle: u64, kind: Kind) {
        let Some(object) = self.0.get(&handle).filter(|object| object.kind == kind) else {
            crate::misuse(format_args!("{handle:#x} is no {kind:?}"));
        };
        require!(
            object.is_live,
            "{kind:?} {handle:#x} is used after its release"
        );
    }

    pub(crate) fn release(&mut self, handle: u64, kind: Kind) {
        self.check(handle, kind);
        self.0.get_mut(&handle).unwrap().is_live = false;
    }

    pub(crate) fn live(&self) -> Vec<Kind> {
        let live = self.0.values().filter(|object| object.is_live);
        live.map(|object| object.kind).collect()
    }
}
