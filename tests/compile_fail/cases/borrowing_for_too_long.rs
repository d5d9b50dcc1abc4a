use cuda_graph::{Builder, Callback, HostGuardMut};

fn callback(local: i32) -> Callback {
    Callback::new(|| println!("{local}"))
}

fn kept_value(g: &mut Builder, local: i32) {
    g.keep(&local);
}

fn host_memory(mut guard: HostGuardMut<f32>) -> f32 {
    let elements = guard.cells();
    drop(guard);
    elements[0].get()
}

fn main() {}
