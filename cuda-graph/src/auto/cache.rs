//! The replay policy with executables in it, for whoever does the capturing.

use std::hash::Hash;
use std::num::NonZeroUsize;
use std::sync::LazyLock;
use std::{env, fmt};

use super::policy::{Decision, Policy, Ticket};
use super::{Fallback, Mode, Report};
use crate::execute::PendingProfile;
use crate::memory::Identity;
use crate::{Access, Error, Executable, Graph, Patch, Profile, Result, Updated};

const DEFAULT_CAPACITY: usize = 64;

static IS_DISABLED_BY_ENVIRONMENT: LazyLock<bool> = LazyLock::new(|| {
    env::var_os("CUDA_GRAPH_DISABLE").is_some_and(|value| !value.is_empty() && value != "0")
});

type Buffers = Vec<Identity>;

/// The policy behind [`AutoGraph`](super::AutoGraph), for a library that captures in its own way.
///
/// It holds executables by key, each with a state `S` of yours. Start each call with
/// [`call`](Self::call), and do what the answer says.
pub struct GraphCache<K, S = ()> {
    policy: Policy<K, Buffers, (Executable, S)>,
    report: Report,
    is_enabled: bool,
    /// While a profile is being taken: its launches so far, or why one could not be timed.
    profile: Option<Result<Vec<PendingProfile>>>,
}

/// What to do for one call. There will be no third case.
#[derive(Debug)]
#[must_use]
pub enum Call<'a, K, S> {
    /// Run it eagerly. It has been counted under this mode.
    Eager(Mode),
    /// Run it as a graph.
    Graph(Slot<'a, K, S>),
}

impl<K: Hash + Eq + Clone, S> Default for GraphCache<K, S> {
    /// A cache of 64 graphs.
    fn default() -> Self {
        Self {
            policy: Policy::new(DEFAULT_CAPACITY),
            report: Report::default(),
            is_enabled: true,
            profile: None,
        }
    }
}

impl<K: Hash + Eq + Clone, S> GraphCache<K, S> {
    /// Keeps this many graphs instead of 64, and evicts the least recently used. It drops any that
    /// it has.
    #[must_use]
    pub fn capacity(mut self, graphs: NonZeroUsize) -> Self {
        self.policy.reset(graphs.get());
        self
    }

    /// Tries a key again after it has failed three times: 8 calls later, and after each further
    /// failure twice as late, up to 1,024 calls. [`Fallback::Unsuitable`] is never retried.
    #[must_use]
    pub fn retrying(mut self) -> Self {
        self.policy.retries = true;
        self
    }

    /// Decides how to run a call that has this key and uses these buffers.
    pub fn call(&mut self, key: &K, tracked: &[Access]) -> Call<'_, K, S> {
        let eager = if *IS_DISABLED_BY_ENVIRONMENT {
            Mode::Fallback(Fallback::DisabledByEnvironment)
        } else if !self.is_enabled {
            Mode::Fallback(Fallback::Disabled)
        } else {
            match self
                .policy
                .decide(key, tracked.iter().map(Access::identity).collect())
            {
                Decision::WarmUp => Mode::WarmUp,
                Decision::GivenUp(reason) => Mode::Fallback(reason),
                Decision::Graph(ticket) => {
                    return Call::Graph(Slot {
                        cache: self,
                        ticket,
                        mode: Mode::Replayed,
                    });
                }
            }
        };
        Call::Eager(self.count(eager))
    }

    /// Counts a call that never reached [`call`](Self::call), such as an inlined one.
    pub fn count(&mut self, mode: Mode) -> Mode {
        self.report.count(mode)
    }

    /// While off, every call is eager. The graphs are kept.
    pub fn set_enabled(&mut self, enabled: bool) {
        self.is_enabled = enabled;
    }

    /// Has each [`Slot::launch`] timed, as by [`Executable::profile`] but without the wait, until
    /// [`finish_profile`](Self::finish_profile). It drops a profile that was not finished.
    pub fn start_profile(&mut self) {
        self.profile = Some(Ok(Vec::new()));
    }

    /// Waits for the launches since [`start_profile`](Self::start_profile), and joins their profiles
    /// in order. Eager calls are not in it, so it has no nodes if there was no launch.
    ///
    /// # Errors
    ///
    /// A launch that could not be timed has run all the same, and its error is returned here.
    pub fn finish_profile(&mut self) -> Result<Profile> {
        let mut profile = Profile::default();
        for launch in self.profile.take().transpose()?.unwrap_or_default() {
            profile.append(launch.wait()?);
        }
        Ok(profile)
    }

    /// The counts so far.
    pub fn report(&self) -> &Report {
        &self.report
    }

    /// The counts, to add work that was launched in some other way.
    pub fn report_mut(&mut self) -> &mut Report {
        &mut self.report
    }

    /// The executable that was used last for `key`.
    pub fn get(&self, key: &K) -> Option<&Executable> {
        self.policy.latest_of(key).map(|(executable, _)| executable)
    }

    /// The executable that was used last.
    pub fn latest(&self) -> Option<&Executable> {
        self.policy.latest().map(|(executable, _)| executable)
    }

    /// That executable's graph, as a readable tree.
    pub fn summary(&self) -> Option<String> {
        Some(self.latest()?.graph().to_string())
    }

    /// How many graphs it holds.
    pub fn len(&self) -> usize {
        self.policy.len()
    }

    /// Whether it holds no graph.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Drops the least recently used graph, and says whether there was one. It may be running.
    pub fn evict(&mut self) -> bool {
        let has_evicted = self.policy.evict();
        self.count_eviction(has_evicted);
        has_evicted
    }

    fn count_eviction(&mut self, has_evicted: bool) {
        if has_evicted {
            self.report.evictions += 1;
            tracing::debug!("evicted a graph");
        }
    }

    /// Drops every graph and forgets every key, failures included. The report stays.
    pub fn clear(&mut self) {
        self.policy.clear();
    }
}

impl<K, S> fmt::Debug for GraphCache<K, S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("GraphCache")
            .field("report", &self.report)
            .finish_non_exhaustive()
    }
}

/// The place of one call's graph.
///
/// If [`state`](Self::state) is `None`, or says that the graph is out of date, capture the call
/// and [`install`](Self::install) it, or [`patch`](Self::patch) the graph. Then [`launch`](Self::launch). After any failure,
/// [`fall_back`](Self::fall_back) and run the call eagerly.
pub struct Slot<'a, K, S> {
    cache: &'a mut GraphCache<K, S>,
    ticket: Ticket,
    mode: Mode,
}

impl<K: Hash + Eq + Clone, S> Slot<'_, K, S> {
    fn current(&mut self) -> Option<&mut (Executable, S)> {
        self.cache
            .policy
            .graph_mut(self.ticket)
            .filter(|_| self.ticket.is_current)
    }

    /// Your state for the graph that was captured for this key and these buffers, if there is one.
    pub fn state(&mut self) -> Option<&mut S> {
        self.current().map(|(_, state)| state)
    }

    /// Makes `graph` this call's, by a whole-graph update where that is possible.
    ///
    /// # Errors
    ///
    /// Those of [`Graph::instantiate`] and [`Executable::update_or_reinstantiate`].
    pub fn install(&mut self, graph: &Graph, state: S) -> Result<()> {
        let cache = &mut *self.cache;
        let is_update = match cache.policy.graph_mut(self.ticket) {
            Some((executable, old_state)) => {
                let updated = executable.update_or_reinstantiate(graph)?;
                *old_state = state;
                cache.policy.updated(&mut self.ticket);
                updated == Updated::InPlace
            }
            None => {
                let has_evicted = cache
                    .policy
                    .insert(&mut self.ticket, (graph.instantiate()?, state));
                cache.count_eviction(has_evicted);
                false
            }
        };
        cache.report.updates += u64::from(is_update);
        cache.report.instantiations += u64::from(!is_update);
        tracing::debug!(is_update, "installed a capture");
        self.mode = Mode::Captured;
        Ok(())
    }

    /// Changes some nodes of this call's graph, as [`Executable::set_all`] does.
    ///
    /// # Errors
    ///
    /// [`Error::Lookup`] if the slot has no graph yet, and those of `set_all`.
    pub fn patch(&mut self, patch: Patch) -> Result<()> {
        let nodes = patch.len() as u64;
        self.executable()?.set_all(patch)?;
        self.cache.report.patched_nodes += nodes;
        Ok(())
    }

    /// Says that the call has been captured, and that the graph serves it as it is or as patched.
    pub fn confirm(&mut self) {
        self.cache.report.updates += 1;
        self.mode = Mode::Captured;
    }

    fn executable(&mut self) -> Result<&mut Executable> {
        let no_graph = || Error::Lookup {
            wanted: "graph installed for this call".into(),
            found: 0,
        };
        Ok(&mut self.current().ok_or_else(no_graph)?.0)
    }

    /// Launches the graph on its stream, and counts the call.
    ///
    /// # Errors
    ///
    /// [`Error::Lookup`] if the slot has no graph yet, and those of [`Executable::launch`].
    pub fn launch(&mut self) -> Result<Mode> {
        match self.cache.profile {
            Some(Ok(_)) => self.launch_timed()?,
            _ => self.executable()?.launch()?,
        }
        if self.mode == Mode::Captured {
            self.cache.policy.capture_succeeded(self.ticket);
        }
        Ok(self.cache.count(self.mode.clone()))
    }

    /// If the launch cannot be timed, it runs untimed and `finish_profile` returns the error.
    /// Returning it here would make the caller fall back and drop its graph.
    #[cold]
    fn launch_timed(&mut self) -> Result<()> {
        let executable = self.executable()?;
        let timed = (executable.timed_copy()).and_then(|copy| executable.launch_copy(copy));
        match timed {
            Ok(launch) => {
                if let Some(Ok(launches)) = &mut self.cache.profile {
                    launches.push(launch);
                }
            }
            Err(error) => {
                self.cache.profile = Some(Err(error));
                self.executable()?.launch()?;
            }
        }
        Ok(())
    }

    /// Drops the graph after a call that has been counted, and keeps the key eager from now on.
    pub fn give_up(self, reason: String) {
        tracing::warn!(?reason, "later calls will run eagerly");
        self.cache
            .policy
            .failed(self.ticket, &Fallback::Unsuitable(reason));
    }

    /// Drops the graph and counts an eager call. After three failures in a row, or one
    /// [`Fallback::Unsuitable`], the key stays eager.
    pub fn fall_back(self, reason: Fallback) -> Mode {
        self.cache.policy.failed(self.ticket, &reason);
        self.cache.count(Mode::Fallback(reason))
    }
}

impl<K, S> fmt::Debug for Slot<'_, K, S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Slot")
            .field("has_graph", &self.ticket.is_current)
            .finish_non_exhaustive()
    }
}
