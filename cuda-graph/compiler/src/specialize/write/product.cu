// A product of up to 8 rows, of which this block takes the tiles `tile`, `tile + blocks` and so on.
//
// `input(row, vector)` gives a vector of the input. `prepare(row, output)` asks for all else that a
// result needs, and returns the function that finishes it from its sum. The weights are asked for
// before the predecessor has ended if they are EARLY.
template <class E, u32 INPUTS, u32 OUTPUTS, u32 PITCH, u32 WARPS, u32 DEPTH, bool EARLY, class Input, class Prepare>
INLINE void multiply_few_rows(f32 *shared, const E *weights, u32 tile, u32 blocks, u32 rows, Input input,
                              Prepare prepare) {
  constexpr u32 TILES = (OUTPUTS + 15) / 16;
  using Weights = TileWeights<INPUTS * sizeof(E) / sizeof(Vector), WARPS, DEPTH>;
  // Tiles alternate between two, which saves a barrier.
  const auto shares = reinterpret_cast<f32(*)[WARPS][8][16]>(shared);

  Weights held;
  const auto fetch = [&](u32 tile, u32 round) {
    held.load(round, [&](u32 line) {
      // The last tile repeats a row to fill up.
      return reinterpret_cast<const Vector *>(weights + u64(lesser(tile * 16 + line, OUTPUTS - 1)) * PITCH);
    });
  };
  if (EARLY && rows > 0) fetch(tile, 0);
  await_predecessor();
  if (rows == 0) return;
  if (!EARLY) fetch(tile, 0);

  Vector x[DEPTH];
  const auto read = [&](u32 round) {
#pragma unroll
    for (u32 step = 0; step < DEPTH; step++) {
      const u32 at = Weights::column(round, step);
      x[step] = quad() < rows && Weights::exists(at) ? input(quad(), at) : Vector{};
    }
  };
  if (Weights::ROUNDS == 1) read(0);

  const u32 row = threadIdx.x / 16, line = threadIdx.x % 16;
#pragma unroll 1
  for (u32 side = 0; tile < TILES; tile += blocks, side ^= 1) {
    const u32 output = tile * 16 + line;
    const auto finish = prepare(lesser(row, rows - 1), lesser(output, OUTPUTS - 1));
    TileSums<E> sums;
#pragma unroll 1
    for (u32 round = 0; round < Weights::ROUNDS; round++) {
      if (Weights::ROUNDS > 1) read(round);
#pragma unroll
      for (u32 step = 0; step < DEPTH; step++) sums.add(held.upper[step], held.lower[step], x[step], rows);
      const bool is_last = round + 1 == Weights::ROUNDS;
      const u32 next = is_last ? tile + blocks : tile;
      if (next < TILES) fetch(next, is_last ? 0 : round + 1);
    }
    sums.store(shares[side][threadIdx.x / 32]);
    __syncthreads();

    if (row >= rows || output >= OUTPUTS) continue;
    f32 parts[2] = {};
#pragma unroll
    for (u32 warp = 0; warp < WARPS; warp++) parts[warp % 2] += shares[side][warp][row][line];
    finish(parts[0] + parts[1]);
  }
}
