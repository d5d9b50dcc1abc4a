// Two products with work on the rows between them, for QUERIES rows. All sums are in f32.

// An M x K matrix times the transpose of an N x K one, both in shared memory. A thread has RM x RN
// of the results, and neighbouring threads share out K if there are too few.
template <u32 M, u32 N, u32 FEWEST_RN> struct BlockProduct {
  static constexpr u32 RM = M < 4 ? M : 4, DOWN = M / RM;
  static constexpr u32 RN = DOWN * N / THREADS > FEWEST_RN ? DOWN * N / THREADS : FEWEST_RN;
  static constexpr u32 ACROSS = N / RN, SPLIT = THREADS / (DOWN * ACROSS);
  const u32 part = threadIdx.x % SPLIT, n = threadIdx.x / SPLIT % ACROSS, m = threadIdx.x / SPLIT / ACROSS;
  f32 sums[RM][RN] = {};

  template <u32 LEFT_PITCH, u32 RIGHT_PITCH>
  __device__ __forceinline__ void add(const f32 *left, const f32 *right, u32 fours) {
    // Sums of their own keep the rounding error of long rows small, where there are registers for them.
    constexpr bool IS_APART = RM * RN <= 16;
    f32 own[RM][RN];
    visit([&](u32 i, u32 j) { own[i][j] = IS_APART ? 0 : sums[i][j]; });
#pragma unroll 4
    for (u32 k = part; k < fours; k += SPLIT) {
      Four a[RM], b[RN];
#pragma unroll
      for (u32 i = 0; i < RM; i++) load_whole(a[i], left + (m + i * DOWN) * LEFT_PITCH + 4 * k);
#pragma unroll
      for (u32 j = 0; j < RN; j++) load_whole(b[j], right + (n + j * ACROSS) * RIGHT_PITCH + 4 * k);
#pragma unroll
      for (u32 lane = 0; lane < 4; lane++)
        visit([&](u32 i, u32 j) { own[i][j] = fmaf(a[i].lane[lane], b[j].lane[lane], own[i][j]); });
    }
    visit([&](u32 i, u32 j) { sums[i][j] = IS_APART ? sums[i][j] + own[i][j] : own[i][j]; });
  }

  // Hands each result to `take` once, with its row and its column.
  template <class Take> __device__ __forceinline__ void finish(Take take) {
    visit([&](u32 i, u32 j) { sums[i][j] = sum_lanes<1, SPLIT>(sums[i][j]); });
    // The threads that have shared K take turns.
#pragma unroll
    for (u32 first = 0; first < RM * RN; first += SPLIT) {
      f32 sum = 0;
      visit([&](u32 i, u32 j) {
        if ((i * RN + j) / SPLIT * SPLIT == first && (i * RN + j) % SPLIT == part) sum = sums[i][j];
      });
      const u32 which = first + part;
      if (which < RM * RN) take(m + which / RN * DOWN, n + which % RN * ACROSS, sum);
    }
  }

  template <class Visit> INLINE void visit(Visit visit) {
#pragma unroll
    for (u32 i = 0; i < RM; i++) {
#pragma unroll
      for (u32 j = 0; j < RN; j++) visit(i, j);
    }
  }
};

// The same on tensor cores, for factors that were in half precision. TF32 holds those exactly. K is
// a multiple of 8, and each warp has RM x RN tiles of 16 x 8.
template <u32 M, u32 N> struct TensorCoreProduct {
  static constexpr u32 WARPS = THREADS / 32, ACROSS = N / 8 < WARPS ? N / 8 : WARPS;
  static constexpr u32 DOWN = M / 16 < WARPS / ACROSS ? M / 16 : WARPS / ACROSS;
  static constexpr u32 RM = M / 16 / DOWN, RN = N / 8 / ACROSS;
  const u32 m = threadIdx.x / 32 / ACROSS * RM * 16, n = threadIdx.x / 32 % ACROSS * RN * 8;
  f32 sums[RM][RN][4] = {};

  template <u32 LEFT_PITCH, u32 RIGHT_PITCH>
  __device__ __forceinline__ void add(const f32 *left, const f32 *right, u32 fours) {
    if (m >= M) return;
    const u32 *a = reinterpret_cast<const u32 *>(left) + (m + quad()) * LEFT_PITCH + threadIdx.x % 4;
    const u32 *b = reinterpret_cast<const u32 *>(right) + (n + quad()) * RIGHT_PITCH + threadIdx.x % 4;
#pragma unroll 4
    for (u32 k = 0; k < 4 * fours; k += 8) {
#pragma unroll
      for (u32 tile = 0; tile < RM * RN; tile++) {
        const u32 *rows = a + tile / RN * 16 * LEFT_PITCH + k, *columns = b + tile % RN * 8 * RIGHT_PITCH + k;
        f32 *own = sums[tile / RN][tile % RN];
        asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 "
            "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
            : "+f"(own[0]), "+f"(own[1]), "+f"(own[2]), "+f"(own[3])
            : "r"(rows[0]), "r"(rows[8 * LEFT_PITCH]), "r"(rows[4]), "r"(rows[8 * LEFT_PITCH + 4]), "r"(columns[0]),
              "r"(columns[4]));
      }
    }
  }

  template <class Take> __device__ __forceinline__ void finish(Take take) {
    if (m >= M) return;
#pragma unroll
    for (u32 at = 0; at < RM * RN * 4; at++) {
      const u32 i = at / 4 / RN, j = at / 4 % RN;
      take(m + i * 16 + at / 2 % 2 * 8 + quad(), n + j * 8 + threadIdx.x % 4 * 2 + at % 2, sums[i][j][at % 4]);
    }
  }
};

template <bool ON_TENSOR_CORES, u32 M, u32 N, u32 FEWEST_RN> INLINE auto new_product() {
  if constexpr (ON_TENSOR_CORES && __CUDA_ARCH__ >= 800 && M >= 16) {
    return TensorCoreProduct<M, N>();
  } else {
    return BlockProduct<M, N, FEWEST_RN>();
  }
}

// `query`, `key` and `value` give four numbers of a row. `weigh(scores)` turns the rows of scores
// into weights, and `finish(query, column, sum)` takes the results. PADDED is a power of two.
template <u32 QUERIES, u32 KEYS, u32 HEAD, u32 WIDTH, u32 PADDED, u32 PITCH, bool IS_HALF, class Query, class Key,
          class Value, class Weigh, class Finish>
INLINE void attend(f32 *shared, u32 length, Query query, Key key, Value value, Weigh weigh, Finish finish) {
  constexpr u32 KEY_FOURS = KEYS * HEAD / 4, VALUE_FOURS = KEYS * WIDTH / 4;
  f32 *queries = shared, *scores = queries + QUERIES * (HEAD + 4), *tile = scores + QUERIES * PITCH;

  // The next tile waits in registers while the block works on the one before.
  Four held[((KEY_FOURS > VALUE_FOURS ? KEY_FOURS : VALUE_FOURS) + THREADS - 1) / THREADS];
  const auto each_key = [&](auto visit) {
#pragma unroll
    for (u32 slot = 0; slot * THREADS < KEY_FOURS; slot++) {
      const u32 at = slot * THREADS + threadIdx.x;
      if (KEY_FOURS % THREADS == 0 || at < KEY_FOURS) visit(held[slot], at / (HEAD / 4), at % (HEAD / 4));
    }
  };
  // Values are transposed on the way, so neighbouring threads take different ones.
  const auto each_value = [&](auto visit) {
#pragma unroll
    for (u32 slot = 0; slot * THREADS < VALUE_FOURS; slot++) {
      const u32 at = slot * THREADS + threadIdx.x;
      if (VALUE_FOURS % THREADS == 0 || at < VALUE_FOURS)
        visit(held[slot], at / (2 * WIDTH) * 8 + at % 8, at / 8 % (WIDTH / 4));
    }
  };
  const auto fetch_keys = [&](u32 start) {
    each_key([&](Four &four, u32 row, u32 part) { four = key(lesser(start + row, length - 1), part); });
  };
  const auto fetch_values = [&](u32 start) {
    each_value([&](Four &four, u32 row, u32 part) { four = value(lesser(start + row, length - 1), part); });
  };

  fetch_keys(0);
#pragma unroll
  for (u32 first = 0; first < QUERIES * HEAD / 4; first += THREADS) {
    const u32 at = first + threadIdx.x, row = at / (HEAD / 4), part = at % (HEAD / 4);
    if (row < QUERIES) store_whole(query(row, part), queries + row * (HEAD + 4) + 4 * part);
  }
#pragma unroll 1
  for (u32 start = 0; start < length; start += KEYS) {
    each_key([&](Four &four, u32 row, u32 part) { store_whole(four, tile + row * (HEAD + 4) + 4 * part); });
    __syncthreads();
    if (start + KEYS < length) {
      fetch_keys(start + KEYS);
    } else {
      fetch_values(0);
    }
    auto product = new_product<IS_HALF && HEAD % 8 == 0, QUERIES, KEYS, 1>();
    product.template add<HEAD + 4, HEAD + 4>(queries, tile, HEAD / 4);
    product.finish([&](u32 row, u32 column, f32 sum) {
      // The second product reads whole eights.
      if (start + column < (length + 7) / 8 * 8) scores[row * PITCH + start + column] = start + column < length ? sum : 0;
    });
    __syncthreads();
  }

  weigh(scores);

  constexpr u32 SPARE = (QUERIES + 3) / 4 * PADDED / 32;
  auto product = new_product<IS_HALF, QUERIES, PADDED, (SPARE < 1 ? 1 : SPARE > 4 ? 4 : SPARE)>();
#pragma unroll 1
  for (u32 start = 0; start < length; start += KEYS) {
    each_value([&](Four &four, u32 row, u32 part) {
#pragma unroll
      for (u32 lane = 0; lane < 4; lane++)
        tile[(4 * part + lane) * (KEYS + 4) + row] = start + row < length ? four.lane[lane] : 0;
    });
    __syncthreads();
    if (start + KEYS < length) fetch_values(start + KEYS);
    product.template add<PITCH, KEYS + 4>(scores + start, tile, (lesser(KEYS, length - start) + 3) / 4);
    __syncthreads();
  }
  product.finish([&](u32 row, u32 column, f32 sum) {
    if (column < WIDTH) finish(row, column, sum);
  });
}
