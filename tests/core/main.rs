//! The core crate on a GPU.
#![allow(unsafe_code)]

mod auto;
mod bad_input;
mod capture;
mod captured_nodes;
mod conditionals;
mod driver_facts;
mod editing;
mod executables;
mod exit;
mod graph_updates;
mod heap;
mod inspect;
mod libraries;
mod lifetimes;
mod node_updates;
mod nodes;
mod ordering;
mod out_of_memory;
mod random;
mod soak;
mod stale_replay;
mod structure;
mod support;
mod temporaries;
mod updating;
