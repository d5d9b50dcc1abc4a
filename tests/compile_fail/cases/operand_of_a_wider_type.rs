use cuda_graph::{Buffer, Operand};

struct Wide([u64; 8]);

impl Operand<Wide> for Buffer<u8> {}

fn main() {}
