//! What the report counts also goes to `tracing`.

use std::fmt::{Debug, Write};
use std::num::NonZeroUsize;
use std::sync::{Arc, Mutex};

use anyhow::Result;
use cuda_graph::AutoGraph;
use cuda_graph_tests::gpu::Gpu;
use tracing::field::Field;
use tracing::{Event, Metadata, Subscriber, span};

use super::inc;

/// A line for each event of the replay policy: its level and its values.
#[derive(Default)]
struct Log(Mutex<Vec<String>>);

impl Subscriber for Log {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.is_event() && metadata.target().starts_with("cuda_graph::auto")
    }

    fn event(&self, event: &Event<'_>) {
        let mut line = event.metadata().level().to_string();
        event.record(&mut |field: &Field, value: &dyn Debug| match field.name() {
            "message" => write!(line, " {value:?}").unwrap(),
            name => write!(line, " {name}={value:?}").unwrap(),
        });
        self.0.lock().unwrap().push(line);
    }

    fn new_span(&self, _: &span::Attributes<'_>) -> span::Id {
        span::Id::from_u64(1)
    }

    fn record(&self, _: &span::Id, _: &span::Record<'_>) {}
    fn record_follows_from(&self, _: &span::Id, _: &span::Id) {}
    fn enter(&self, _: &span::Id) {}
    fn exit(&self, _: &span::Id) {}
}

#[test]
#[ignore = "needs a GPU"]
fn the_report_and_the_trace_tell_the_same_story() -> Result<()> {
    let gpu = Gpu::new()?;
    let mut auto = AutoGraph::new(&gpu.stream).capacity(NonZeroUsize::MIN);
    let (a, b, log) = (gpu.int(0)?, gpu.int(0)?, Arc::<Log>::default());
    tracing::subscriber::with_default(log.clone(), || {
        for (key, value) in [(1, &a), (1, &a), (1, &a), (1, &b), (2, &a), (2, &a)] {
            inc(&gpu, &mut auto, key, value)?;
        }
        auto.set_enabled(false);
        inc(&gpu, &mut auto, 2, &a)?;
        inc(&gpu, &mut auto, 2, &a)
    })?;
    assert_eq!(
        auto.report().to_string(),
        "replays: 1, captures: 3 (updates: 1, instantiations: 2), warm-ups: 2, inlined: 0, \
         evictions: 1\neager calls: 2, because graphs are switched off"
    );
    assert_eq!(
        *log.0.lock().unwrap(),
        [
            "TRACE call mode=WarmUp",
            "DEBUG installed a capture is_update=false",
            "TRACE call mode=Captured",
            "TRACE call mode=Replayed",
            "DEBUG installed a capture is_update=true",
            "TRACE call mode=Captured",
            "TRACE call mode=WarmUp",
            "DEBUG evicted a graph",
            "DEBUG installed a capture is_update=false",
            "TRACE call mode=Captured",
            "WARN running eagerly reason=Disabled",
            "TRACE call mode=Fallback(Disabled)",
            "DEBUG running eagerly again reason=Disabled calls=2",
            "TRACE call mode=Fallback(Disabled)",
        ]
    );
    Ok(())
}
