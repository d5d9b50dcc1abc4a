// One tile of a product in f32. Each warp computes all of it for its own share of the terms, and
// needs no barrier for that. The warps' sums are then added in a fixed order.

// Lets the loads for all of a thread's results start before any is finished.
template <u32 SLOT, u32 SLOTS, class Prepare, class Sum> INLINE void finish_slots(Prepare prepare, Sum sum) {
  if constexpr (SLOT == SLOTS) {
    __syncthreads();
  } else {
    const auto finish = prepare(SLOT);
    finish_slots<SLOT + 1, SLOTS>(prepare, sum);
    sum(SLOT, finish);
  }
}

// The lanes form DOWN rows, and each has RM x RN results. `input(row, part)` and `weight(column, part)`
// give four terms. `prepare` is as for few rows. Only `rows` and `columns` of the tile exist.
template <u32 INPUTS, u32 DOWN, u32 RM, u32 RN, bool EARLY, class Input, class Weight, class Prepare>
INLINE void multiply_tile(f32 *shared, u32 rows, u32 columns, Input input, Weight weight, Prepare prepare) {
  constexpr u32 ACROSS = 32 / DOWN, HEIGHT = DOWN * RM, WIDTH = ACROSS * RN, WARPS = THREADS / 32;
  constexpr u32 PARTS = INPUTS / 4, STEPS = (PARTS + 3) / 4;
  const u32 warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  // Neighbouring lanes share addresses on both sides, which halves the cost of a wide load.
  const u32 m = lane % 2 + lane / 4 % (DOWN / 2) * 2, n = lane / 2 % 2 + lane / 4 / (DOWN / 2) * 2;
  f32 *left = shared + warp * (HEIGHT + WIDTH) * 16, *right = left + HEIGHT * 16;
  // A line's four parts are shuffled, so that eight lines fall into different banks.
  const auto place = [](u32 line, u32 part) { return line * 16 + (part ^ (line / 2 % 4)) * 4; };

  // The next step waits in registers. Asking further ahead is no faster.
  Four held_left[(HEIGHT + 7) / 8], held_right[(WIDTH + 7) / 8];
  const auto fetch = [&](auto &held, u32 lines, u32 step, auto read) {
    const u32 part = step * 4 + lane % 4;
#pragma unroll
    for (u32 i = 0; i < sizeof held / sizeof(Four); i++)
      held[i] = part < PARTS ? read(lesser(i * 8 + lane / 4, lines - 1), part) : Four{};
  };
  const auto stage = [&](auto &held, u32 lines, f32 *to) {
#pragma unroll
    for (u32 i = 0; i < sizeof held / sizeof(Four); i++)
      if (i * 8 + 8 <= lines || i * 8 + lane / 4 < lines) store_whole(held[i], to + place(i * 8 + lane / 4, lane % 4));
  };

  if (EARLY && rows > 0) fetch(held_right, columns, warp, weight);
  await_predecessor();
  if (rows == 0) return;
  if (!EARLY) fetch(held_right, columns, warp, weight);
  fetch(held_left, rows, warp, input);

  f32 sums[RM][RN] = {};
#pragma unroll 1
  for (u32 step = warp; step < STEPS; step += WARPS) {
    stage(held_left, HEIGHT, left);
    stage(held_right, WIDTH, right);
    __syncwarp();
    if (step + WARPS < STEPS) {
      fetch(held_right, columns, step + WARPS, weight);
      fetch(held_left, rows, step + WARPS, input);
    }
#pragma unroll
    for (u32 part = 0; part < 4; part++) {
      Four a[RM], b[RN];
#pragma unroll
      for (u32 i = 0; i < RM; i++) load_whole(a[i], left + place(m + i * DOWN, part));
#pragma unroll
      for (u32 j = 0; j < RN; j++) load_whole(b[j], right + place(n + j * ACROSS, part));
#pragma unroll
      for (u32 j = 0; j < RN; j++) {
#pragma unroll
        for (u32 term = 0; term < 4; term++) {
#pragma unroll
          for (u32 i = 0; i < RM; i++) sums[i][j] = fmaf(a[i].lane[term], b[j].lane[term], sums[i][j]);
        }
      }
    }
    __syncwarp();
  }

  __syncthreads();
  const auto shares = reinterpret_cast<f32(*)[HEIGHT][WIDTH + 1]>(shared);
#pragma unroll
  for (u32 i = 0; i < RM * RN; i++) shares[warp][m + i / RN * DOWN][n + i % RN * ACROSS] = sums[i / RN][i % RN];
  const auto row = [](u32 slot) { return (slot * THREADS + threadIdx.x) / WIDTH; };
  const auto column = [](u32 slot) { return (slot * THREADS + threadIdx.x) % WIDTH; };
  finish_slots<0, (HEIGHT * WIDTH + THREADS - 1) / THREADS>(
      [&](u32 slot) { return prepare(lesser(row(slot), rows - 1), lesser(column(slot), columns - 1)); },
      [&](u32 slot, auto finish) {
        if (row(slot) >= rows || column(slot) >= columns) return;
        f32 parts[2] = {};
#pragma unroll
        for (u32 other = 0; other < WARPS; other++) parts[other % 2] += shares[other][row(slot)][column(slot)];
        finish(parts[0] + parts[1]);
      });
}
