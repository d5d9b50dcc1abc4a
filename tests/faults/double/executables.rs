//! Executables, their updates and launches, and the user objects that they hold.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::c_void;
use std::mem;

use cuda_graph_sys::{
    CUDA_HOST_NODE_PARAMS, CUDA_KERNEL_NODE_PARAMS, CUDA_MEMCPY3D, CUDA_MEMSET_NODE_PARAMS,
    CUhostFn,
};

use crate::device::Job;
use crate::work::{HostFunction, Work};
use crate::{Driver, Kind};

pub(crate) struct Executable {
    steps: Vec<Step>,
    /// The steps' nodes, in the order in which a launch runs them.
    order: Vec<u64>,
    user_objects: Vec<u64>,
}

struct Step {
    /// In the graph that the executable was instantiated from.
    node: u64,
    work: Work,
    is_enabled: bool,
}

impl Driver {
    /// The nodes at every depth, in the order of their creation. Each body counts as run once.
    fn flatten(&mut self, graph: u64) -> Vec<Step> {
        let mut steps = Vec::new();
        for node in self.graph(graph).nodes.clone() {
            let work = self.nodes[&node].work.clone();
            for &inner in work.inner_graphs() {
                if self.graph(inner).nodes.is_empty() {
                    self.require_version(12080, "an empty body");
                }
                steps.extend(self.flatten(inner));
            }
            let is_enabled = true;
            steps.push(Step {
                node,
                work,
                is_enabled,
            });
        }
        steps
    }

    /// The same nodes, each as early as its edges allow and the newest first, so that a missing edge
    /// shows.
    fn schedule(&self, graph: u64) -> Vec<u64> {
        let (mut left, mut order) = (BTreeSet::from_iter(&self.graphs[&graph].nodes), Vec::new());
        while !left.is_empty() {
            let is_ready = |node: &&u64| {
                let mut edges = self.nodes[node].edges.iter();
                edges.all(|edge| !left.contains(&edge.from))
            };
            let next = left.iter().copied().rfind(is_ready);
            let node = next.unwrap_or_else(|| crate::misuse(format_args!("the graph has a cycle")));
            for &inner in self.nodes[node].work.inner_graphs() {
                order.extend(self.schedule(inner));
            }
            order.push(*node);
            left.remove(node);
        }
        order
    }

    fn executable(&mut self, handle: u64) -> &mut Executable {
        self.objects.check(handle, Kind::Executable);
        self.executables.get_mut(&handle).unwrap()
    }

    fn step(&mut self, executable: u64, node: u64) -> &mut Step {
        self.objects.check(node, Kind::Node);
        let mut steps = self.executable(executable).steps.iter_mut();
        let found = steps.find(|step| step.node == node);
        found.unwrap_or_else(|| crate::misuse(format_args!("the node is of another graph")))
    }

    pub(crate) fn program(&mut self, executable: u64) -> Vec<String> {
        let show = |step: &Step| match step.is_enabled {
            true => format!("{:x?}", step.work),
            false => format!("disabled {:x?}", step.work),
        };
        self.executable(executable).steps.iter().map(show).collect()
    }

    fn retain_user_objects(&mut self, objects: Vec<u64>) -> Vec<u64> {
        for &object in &objects {
            self.objects.check(object, Kind::UserObject);
            self.user_objects.get_mut(&object).unwrap().0 += 1;
        }
        objects
    }

    pub(crate) fn retain_user_objects_of(&mut self, graph: u64) -> Vec<u64> {
        let objects = self.graph(graph).user_objects.clone();
        self.retain_user_objects(objects)
    }

    pub(crate) fn release_user_objects(&mut self, objects: &[u64]) {
        for &object in objects {
            self.objects.check(object, Kind::UserObject);
            let (references, destructor) = self.user_objects.get_mut(&object).unwrap();
            *references -= 1;
            if *references == 0 {
                self.due.push(*destructor);
                self.objects.release(object, Kind::UserObject);
            }
        }
    }
}

entry_points! {
    fn cuGraphInstantiateWithParams(driver, executable: &mut u64, graph: u64, _: usize) {
        let (steps, user_objects) = (driver.flatten(graph), driver.retain_user_objects_of(graph));
        *executable = driver.create_in_context(Kind::Executable);
        let order = driver.schedule(graph);
        driver.executables.insert(*executable, Executable { steps, order, user_objects });
    }
    fn cuGraphExecDestroy(driver, executable: u64) {
        driver.forbid_in_capture();
        let user_objects = mem::take(&mut driver.executable(executable).user_objects);
        driver.objects.release(executable, Kind::Executable);
        driver.release_user_objects(&user_objects);
    }
    fn cuGraphUpload(driver, executable: u64, stream: u64) {
        driver.require_same_context(executable, Kind::Executable, driver.require_eager(stream));
        driver.executable(executable);
    }
    fn cuGraphLaunch(driver, executable: u64, stream: u64) {
        driver.forbid_in_capture();
        let stream = driver.require_eager(stream);
        driver.require_same_context(executable, Kind::Executable, stream);
        let Executable { steps, order, user_objects } = driver.executable(executable);
        let enabled = steps.iter().filter(|step| step.is_enabled);
        let mut enabled = BTreeMap::from_iter(enabled.map(|step| (step.node, step.work.clone())));
        let work = Vec::from_iter(order.iter().filter_map(|node| enabled.remove(node)));
        let objects = user_objects.clone();
        work.iter().for_each(|work| driver.require_local(work, stream));
        let user_objects = driver.retain_user_objects(objects);
        let after = vec![driver.device.latest(executable)];
        driver.device.submit(stream, Job { work, is_held: true, is_graph: true, after, user_objects });
        driver.device.record(executable, stream);
    }

    fn cuGraphExecUpdate_v2(driver, executable: u64, graph: u64, _: usize) {
        let (steps, user_objects) = (driver.flatten(graph), driver.retain_user_objects_of(graph));
        let executable = driver.executable(executable);
        require!(steps.len() == executable.steps.len(), "the graph has another shape");
        for (old, new) in executable.steps.iter_mut().zip(steps) {
            old.work.replace(new.work);
        }
        let replaced = mem::replace(&mut executable.user_objects, user_objects);
        driver.release_user_objects(&replaced);
    }
    fn cuGraphNodeSetEnabled(driver, executable: u64, node: u64, is_enabled: u32) {
        driver.step(executable, node).is_enabled = is_enabled != 0;
    }
    fn cuGraphExecKernelNodeSetParams_v2(
        driver, executable: u64, node: u64, params: &CUDA_KERNEL_NODE_PARAMS,
    ) {
        // SAFETY: the caller passes the function's arguments.
        let work = unsafe { driver.kernel_node(params) };
        driver.step(executable, node).work.replace(work);
    }
    fn cuGraphExecMemcpyNodeSetParams(
        driver, executable: u64, node: u64, params: &CUDA_MEMCPY3D, _: u64,
    ) {
        driver.step(executable, node).work.replace(Work::copy(params));
    }
    fn cuGraphExecMemsetNodeSetParams(
        driver, executable: u64, node: u64, params: &CUDA_MEMSET_NODE_PARAMS, _: u64,
    ) {
        driver.step(executable, node).work.replace(Work::fill(params));
    }
    fn cuGraphExecHostNodeSetParams(
        driver, executable: u64, node: u64, params: &CUDA_HOST_NODE_PARAMS,
    ) {
        // SAFETY: the caller keeps the callback's data for its launches.
        driver.step(executable, node).work.replace(unsafe { Work::host(params) });
    }
    fn cuGraphExecEventRecordNodeSetEvent(driver, executable: u64, node: u64, event: u64) {
        driver.step(executable, node).work.replace(Work::RecordEvent(event));
    }

    fn cuUserObjectCreate(
        driver, object: &mut u64, data: *mut c_void, destructor: CUhostFn, references: u32, _: u32,
    ) {
        // SAFETY: the caller gives the data up to its destructor.
        let destructor = unsafe { HostFunction::new(destructor, data) };
        *object = driver.objects.create(Kind::UserObject);
        driver.user_objects.insert(*object, (references, destructor));
    }
    fn cuUserObjectRelease(driver, object: u64, count: u32) {
        driver.release_user_objects(&vec![object; count as usize]);
    }
    fn cuGraphRetainUserObject(driver, graph: u64, object: u64, count: u32, flags: u32) {
        require!(flags == 0, "moving a reference is not modelled");
        let objects = driver.retain_user_objects(vec![object; count as usize]);
        driver.graph(graph).user_objects.extend(objects);
    }
}
