// Copies loop state from its spare slot. Given flags, it does so only if the loop ran and ended
// half way through its doubled body.
extern "C" __global__ void __launch_bounds__(THREADS)
    copy_state(const mask *from, mask *to, u64 bytes, const mask *entered, const mask *continued) {
  await_predecessor();
  if (entered && (!*entered || *continued)) return;
  const u64 first = u64(blockIdx.x) * THREADS + threadIdx.x, threads = u64(gridDim.x) * THREADS;
  const u64 packs = all_aligned(from, to) ? bytes / 16 : 0;
  for (u64 i = first; i < packs; i += threads)
    reinterpret_cast<uint4 *>(to)[i] = reinterpret_cast<const uint4 *>(from)[i];
  for (u64 i = packs * 16 + first; i < bytes; i += threads) to[i] = from[i];
}
