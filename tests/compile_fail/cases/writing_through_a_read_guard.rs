use cuda_graph::{HostGuard, ReadGuard};

fn on_the_host(mut guard: HostGuard<f32>) {
    guard.cells()[0].set(1.0);
}

fn on_the_device(mut guard: ReadGuard<f32>) {
    let _ = unsafe { guard.as_cuda_slice_mut() };
}

fn main() {}
