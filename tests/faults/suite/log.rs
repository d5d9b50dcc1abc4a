//! Collects the `tracing` events of every thread.

#[path = "../../src/events.rs"]
mod events;

use std::sync::Mutex;

use self::events::OnEvent;

static LINES: Mutex<Vec<String>> = Mutex::new(Vec::new());

pub fn start() {
    let collect = OnEvent(|_: &str, line| LINES.lock().unwrap().push(line));
    tracing::subscriber::set_global_default(collect).unwrap();
}

/// One line for each event so far.
pub fn text() -> String {
    LINES.lock().unwrap().join("\n")
}
