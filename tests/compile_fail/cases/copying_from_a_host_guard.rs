use cuda_graph::HostGuard;

// cudarc would return from a copy of this slice while the device still reads it.
fn lend(guard: &HostGuard<f32>) -> &[f32] {
    guard.as_slice()
}

fn main() {}
