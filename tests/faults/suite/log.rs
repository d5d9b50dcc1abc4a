//! Collects the `tracing` events of every thread.

use std::fmt::{Debug, Write};
use std::sync::Mutex;

use tracing::field::Field;
use tracing::{Event, Metadata, Subscriber, span};

static LINES: Mutex<String> = Mutex::new(String::new());

struct Collector;

pub fn start() {
    tracing::subscriber::set_global_default(Collector).unwrap();
}

/// One line for each event so far.
pub fn text() -> String {
    LINES.lock().unwrap().clone()
}

impl Subscriber for Collector {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.is_event()
    }

    fn event(&self, event: &Event<'_>) {
        let mut line = event.metadata().level().to_string();
        event.record(&mut |_: &Field, value: &dyn Debug| write!(line, " {value:?}").unwrap());
        writeln!(LINES.lock().unwrap(), "{line}").unwrap();
    }

    fn new_span(&self, _: &span::Attributes<'_>) -> span::Id {
        span::Id::from_u64(1)
    }

    fn record(&self, _: &span::Id, _: &span::Record<'_>) {}
    fn record_follows_from(&self, _: &span::Id, _: &span::Id) {}
    fn enter(&self, _: &span::Id) {}
    fn exit(&self, _: &span::Id) {}
}
