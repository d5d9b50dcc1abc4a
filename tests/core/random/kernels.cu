// The two kernels of a random graph. `model.rs` does the same on the host.

// Scrambles, so that a node which is lost, repeated or out of order changes the result.
extern "C" __global__ void mix(unsigned *to, const unsigned *from, unsigned salt) {
    unsigned mixed = (*to * 2654435761u + *from) ^ salt;
    *to = mixed ^ (mixed >> 15);
}

extern "C" __global__ void pick(unsigned *flag, const unsigned *from, unsigned choices) { *flag = *from % choices; }

extern "C" __global__ void idle() {}
