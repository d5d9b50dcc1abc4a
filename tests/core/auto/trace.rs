//! What the report counts also goes to `tracing`.

use std::num::NonZeroUsize;
use std::sync::mpsc;

use anyhow::Result;
use cuda_graph::AutoGraph;
use cuda_graph_tests::events::OnEvent;
use cuda_graph_tests::gpu::Gpu;

use super::inc;

#[test]
#[ignore = "needs a GPU"]
fn the_report_and_the_trace_tell_the_same_story() -> Result<()> {
    let gpu = Gpu::new()?;
    let mut auto = AutoGraph::new(&gpu.stream).capacity(NonZeroUsize::MIN);
    let (a, b, (log, lines)) = (gpu.int(0)?, gpu.int(0)?, mpsc::channel());
    let log_the_policy = OnEvent(move |target: &str, line| {
        if target.starts_with("cuda_graph::auto") {
            log.send(line).unwrap();
        }
    });
    tracing::subscriber::with_default(log_the_policy, || {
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
        Vec::from_iter(lines.try_iter()),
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
