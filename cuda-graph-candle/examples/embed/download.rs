//! Fetches all-MiniLM-L6-v2. xtask uses this module too.

#[path = "../common/hub.rs"]
mod hub;

/// The local copy of the model's file `name`, downloaded first if there is none.
pub fn cached(name: &str) -> anyhow::Result<std::path::PathBuf> {
    hub::cached("sentence-transformers/all-MiniLM-L6-v2", name)
}
