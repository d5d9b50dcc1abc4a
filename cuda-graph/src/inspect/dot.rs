//! Graphviz output: our own, and the driver's.

use std::ffi::CString;
use std::fs;

use cuda_graph_sys::CUgraphDebugDot_flags as Flags;

use super::{NodeId, View};
use crate::lower::{Panics, lower};
use crate::node::Parameters;
use crate::node::one_line;
use crate::own::Activity;
use crate::{Error, Graph, Problem, Result};

/// What [`Graph::to_driver_dot`] shows besides nodes and edges. All are off by default.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[must_use]
pub struct DriverDotOptions(u32);

impl DriverDotOptions {
    fn with(self, flags: &[Flags], on: bool) -> Self {
        let bits = flags.iter().fold(0, |bits, flag| bits | flag.0);
        Self(if on { self.0 | bits } else { self.0 & !bits })
    }

    /// The parameters of every kind of node.
    pub fn parameters(self, on: bool) -> Self {
        let flags = [
            Flags::CU_GRAPH_DEBUG_DOT_FLAGS_KERNEL_NODE_PARAMS,
            Flags::CU_GRAPH_DEBUG_DOT_FLAGS_MEMCPY_NODE_PARAMS,
            Flags::CU_GRAPH_DEBUG_DOT_FLAGS_MEMSET_NODE_PARAMS,
            Flags::CU_GRAPH_DEBUG_DOT_FLAGS_HOST_NODE_PARAMS,
            Flags::CU_GRAPH_DEBUG_DOT_FLAGS_EVENT_NODE_PARAMS,
            Flags::CU_GRAPH_DEBUG_DOT_FLAGS_EXT_SEMAS_SIGNAL_NODE_PARAMS,
            Flags::CU_GRAPH_DEBUG_DOT_FLAGS_EXT_SEMAS_WAIT_NODE_PARAMS,
            Flags::CU_GRAPH_DEBUG_DOT_FLAGS_MEM_ALLOC_NODE_PARAMS,
            Flags::CU_GRAPH_DEBUG_DOT_FLAGS_MEM_FREE_NODE_PARAMS,
            Flags::CU_GRAPH_DEBUG_DOT_FLAGS_BATCH_MEM_OP_NODE_PARAMS,
            Flags::CU_GRAPH_DEBUG_DOT_FLAGS_CONDITIONAL_NODE_PARAMS,
        ];
        self.with(&flags, on)
    }

    /// Kernels' launch attributes.
    pub fn attributes(self, on: bool) -> Self {
        self.with(
            &[Flags::CU_GRAPH_DEBUG_DOT_FLAGS_KERNEL_NODE_ATTRIBUTES],
            on,
        )
    }

    /// The handles of nodes and functions.
    pub fn handles(self, on: bool) -> Self {
        self.with(&[Flags::CU_GRAPH_DEBUG_DOT_FLAGS_HANDLES], on)
    }

    /// The numbers by which the driver orders nodes and edges.
    pub fn topology(self, on: bool) -> Self {
        self.with(&[Flags::CU_GRAPH_DEBUG_DOT_FLAGS_EXTRA_TOPO_INFO], on)
    }

    /// The runtime API's names for things, in place of the driver API's.
    pub fn runtime_types(self, on: bool) -> Self {
        self.with(&[Flags::CU_GRAPH_DEBUG_DOT_FLAGS_RUNTIME_TYPES], on)
    }

    /// Everything that the driver can show.
    pub fn verbose(self, on: bool) -> Self {
        self.with(&[Flags::CU_GRAPH_DEBUG_DOT_FLAGS_VERBOSE], on)
    }
}

impl Graph {
    /// The graph in Graphviz's DOT language, with its labels, and its bodies as clusters.
    ///
    /// # Errors
    ///
    /// If the driver cannot read the nodes of a captured segment.
    pub fn to_dot(&self) -> Result<String> {
        Ok(render(&View::of(&self.description)?))
    }

    /// The driver's own DOT for the graph as it would be instantiated, with the nodes that this
    /// crate adds and without labels.
    ///
    /// # Errors
    ///
    /// [`Problem::SingleUse`] if a segment that captured allocations or conditionals shares the
    /// graph with other nodes, and [`Error::Io`] if there is no temporary file for the driver to
    /// write.
    #[doc(alias = "cuGraphDebugDotPrint")]
    pub fn to_driver_dot(&self, options: DriverDotOptions) -> Result<String> {
        Activity::allow_eager()?;
        let description = &self.description;
        let single_use = description.first_single_use();
        if let Some(index) = single_use.filter(|_| description.sole_segment().is_none()) {
            return Err(Problem::SingleUse.at(description.name(index)));
        }
        let file = tempfile::NamedTempFile::new().map_err(Error::Io)?;
        let path = CString::new(file.path().as_os_str().as_encoded_bytes())
            .map_err(|error| Error::Io(error.into()))?;
        lower(self, &Panics::default())?
            .source
            .graph
            .with(|graph| graph.write_dot(&path, options.0))?;
        Ok(String::from_utf8_lossy(&fs::read(file.path()).map_err(Error::Io)?).into())
    }
}

pub(super) fn render(view: &View) -> String {
    let mut lines = vec![
        "digraph {".to_owned(),
        "  graph [compound=true, fontname=Helvetica, fontsize=11, labeljust=l, style=rounded, color=gray60];".into(),
        "  node [shape=box, style=\"rounded,filled\", fontname=Helvetica, fontsize=11, color=gray40];".into(),
    ];
    body(view, None, "  ", &mut lines);
    lines.push("}\n".into());
    lines.join("\n")
}

fn body(view: &View, parent: Option<(NodeId, usize)>, indent: &str, lines: &mut Vec<String>) {
    for &number in view.body(parent) {
        let node = &view.nodes[number];
        let label = node
            .label
            .iter()
            .map(|label| format!("{}\\n", escape(label)))
            .collect::<String>();
        let (text, colour) = (
            escape(&node.parameters.to_string()),
            colour(&node.parameters),
        );
        lines.push(format!(
            "{indent}n{number} [label=\"{label}{text}\", fillcolor=\"{colour}\"];"
        ));
        for &(from, programmatic) in &view.after[number] {
            let style = if programmatic {
                " [style=bold, label=\" programmatic\"]"
            } else {
                ""
            };
            lines.push(format!("{indent}n{from} -> n{number}{style};"));
        }
        for (index, heading) in node.parameters.body_names().iter().enumerate() {
            let inner = Some((node.id, index));
            let Some(first) = view.body(inner).first() else {
                continue;
            };
            let cluster = format!("cluster_{number}_{index}");
            lines.push(format!("{indent}subgraph {cluster} {{"));
            lines.push(format!("{indent}  label=\"{heading}\";"));
            body(view, inner, &format!("{indent}  "), lines);
            lines.push(format!("{indent}}}"));
            lines.push(format!(
                "{indent}n{number} -> n{first} [lhead={cluster}, style=dashed, arrowhead=none];"
            ));
        }
    }
}

fn colour(parameters: &Parameters) -> &'static str {
    match parameters {
        Parameters::Kernel(_) => "#d9f0d3",
        Parameters::Copy { .. } | Parameters::Fill { .. } => "#d6e6f5",
        Parameters::If { .. } | Parameters::Switch { .. } | Parameters::While { .. } => "#fde9b8",
        _ => "#eeeeee",
    }
}

/// Inside quotes, Graphviz still reads backslash sequences and HTML entities.
fn escape(text: &str) -> String {
    one_line(text)
        .replace('\\', "\\\\")
        .replace('"', "\\\"")
        .replace('&', "&amp;")
}
