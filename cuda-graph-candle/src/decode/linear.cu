// y = residual + activation(norm(x) * weights' + bias), for up to 8 rows of x.
//
// Constants: INPUTS, WARPS (4 or more), DEPTH (at most 8), NORM and GATED.

constexpr u32 ROWS = 8;
constexpr u32 VECTORS = INPUTS / PER_VECTOR;
typedef TileWeights<VECTORS, WARPS, DEPTH> Weights;
constexpr u32 ROUNDS = Weights::ROUNDS;
// A gated tile has 8 rows of the gate, over the 8 that they multiply.
constexpr u32 TILE_OUTPUTS = GATED ? 8 : 16;
// The norm's scale can wait for the products, which saves a barrier, except where x times the gains
// could overflow.
constexpr bool SCALES_INPUT = NORM && F16;

// The row of the weights for a line of a tile. The last tile repeats a row to fill up.
__device__ inline u64 weight_row(u32 tile, u32 line, u32 outputs) {
    return min(tile * TILE_OUTPUTS + line % TILE_OUTPUTS, outputs - 1) +
           line / TILE_OUTPUTS * outputs;
}

// Each quad holds the norm's gains for one step.
__device__ inline Vector load_gains(const Vector* gains, u32 round) {
    const u32 at = Weights::column(round, quad());
    return NORM && quad() < DEPTH && Weights::exists(at) ? load_once(gains + at) : Vector{};
}

struct Input {
    Vector steps[DEPTH];

    __device__ void load(const Vector* x, u32 round, u32 rows) {
#pragma unroll
        for (u32 step = 0; step < DEPTH; step++) {
            const u32 at = Weights::column(round, step);
            steps[step] = quad() < rows && Weights::exists(at) ? x[quad() * VECTORS + at] : Vector{};
        }
    }

    // Stores this warp's share of each row's sum of squares. It leaves the last round loaded.
    __device__ void measure(const Vector* x, u32 rows, float* squares) {
        float sums[4] = {};
        for (u32 round = 0; round < ROUNDS; round++) {
            load(x, round, rows);
#pragma unroll
            for (u32 step = 0; step < DEPTH; step++) {
#if HAS_TENSOR_CORES
                // They are on the diagonals of x times its transpose, in two halves.
                const Vector v = steps[step];
                multiply_tiles(T(), sums, v.x, 0, v.y, 0, v.x, v.y);
                multiply_tiles(T(), sums, 0, v.z, 0, v.w, v.z, v.w);
#else
                float values[PER_VECTOR];
                unpack(steps[step], values);
#pragma unroll
                for (u32 i = 0; i < PER_VECTOR; i++) sums[i % 4] += values[i] * values[i];
#endif
            }
        }
#if HAS_TENSOR_CORES
        const float sum = quad() % 2 ? sums[1] + sums[3] : sums[0] + sums[2];
#else
        const float sum = sum_lanes<1, 4>(sums[0] + sums[1] + sums[2] + sums[3]);
#endif
        if (threadIdx.x % 4 == quad() / 2) squares[quad()] = sum;
    }

    __device__ void weigh(Vector gains, float scale) {
#pragma unroll
        for (u32 step = 0; step < DEPTH; step++) {
#if BF16 && HAS_TENSOR_CORES
            const Vector v = steps[step], by = from_quad(gains, step);
            steps[step] = {multiply_pairs(v.x, by.x), multiply_pairs(v.y, by.y),
                           multiply_pairs(v.z, by.z), multiply_pairs(v.w, by.w)};
#else
            float values[PER_VECTOR], by[PER_VECTOR];
            unpack(steps[step], values);
            unpack(from_quad(gains, step), by);
#pragma unroll
            for (u32 i = 0; i < PER_VECTOR; i++) values[i] = values[i] * scale * by[i];
            steps[step] = pack(values);
#endif
        }
    }
};

// One over the root mean square of a row.
__device__ inline float scale_of(const float (*squares)[ROWS], u32 row, float epsilon) {
    float total = 0;
#pragma unroll
    for (u32 warp = 0; warp < WARPS; warp++) total += squares[warp][row];
    return rsqrtf(total * (1.0f / INPUTS) + epsilon);
}

// The grid has at most one block for each tile. `bias` and `residual` may be null.
extern "C" __global__ void __launch_bounds__(WARPS * 32, 1)
    linear(const Vector* weights, const Vector* gains, const T* bias, const Vector* x,
           const T* residual, T* y, u32 outputs, u32 rows, float epsilon) {
    // Tiles alternate between two, which saves a barrier.
    __shared__ float shares[2][WARPS][ROWS][16];
    __shared__ float squares[WARPS][ROWS];
    const u32 tiles = (outputs + TILE_OUTPUTS - 1) / TILE_OUTPUTS;

    let_next_kernel_start();
    Weights held;
    const auto fetch = [&](u32 tile, u32 round) {
        held.load(round, [&](u32 line) { return weights + weight_row(tile, line, outputs) * VECTORS; });
    };
    fetch(blockIdx.x, 0);
    const Vector first_gains = load_gains(gains, 0);
    await_inputs();

    // The output of each tile that this thread finishes. Its residual is asked for ahead of x.
    const u32 row = threadIdx.x / TILE_OUTPUTS, line = threadIdx.x % TILE_OUTPUTS;
    const auto residual_of = [&](u32 tile) -> T {
        const u32 output = tile * TILE_OUTPUTS + line;
        return residual && row < rows && output < outputs ? residual[row * outputs + output] : T();
    };
    T carried = residual_of(blockIdx.x);

    Input input;
    if (NORM) input.measure(x, rows, squares[threadIdx.x / 32]);
    if (SCALES_INPUT) __syncthreads();
    const float input_scale = SCALES_INPUT ? scale_of(squares, quad(), epsilon) : 1;
    if (ROUNDS == 1 && NORM) input.weigh(first_gains, input_scale);
    if (ROUNDS == 1 && !NORM) input.load(x, 0, rows);

    for (u32 tile = blockIdx.x, side = 0; tile < tiles; tile += gridDim.x, side ^= 1) {
        const u32 output = tile * TILE_OUTPUTS + line;
        const bool writes = row < rows && output < outputs;
        const T offset = writes && bias ? bias[output] : T();
        const T second_offset = GATED && writes && bias ? bias[outputs + output] : T();

        TileSums<T> sums;
#pragma unroll 1
        for (u32 round = 0; round < ROUNDS; round++) {
            if (ROUNDS > 1) input.load(x, round, rows);
            if (ROUNDS > 1 && NORM) input.weigh(load_gains(gains, round), input_scale);
#pragma unroll
            for (u32 step = 0; step < DEPTH; step++) {
                sums.add(held.upper[step], held.lower[step], input.steps[step], rows);
            }
            const bool is_last = round + 1 == ROUNDS;
            const u32 next = is_last ? tile + gridDim.x : tile;
            if (next < tiles) fetch(next, is_last ? 0 : round + 1);
        }
        sums.store(shares[side][threadIdx.x / 32]);
        __syncthreads();

        if (!writes) continue;
        float value = 0, second = 0;
#pragma unroll
        for (u32 warp = 0; warp < WARPS; warp++) {
            value += shares[side][warp][row][line];
            if (GATED) second += shares[side][warp][row][line + 8];
        }
        const float scale = NORM && !SCALES_INPUT ? scale_of(squares, row, epsilon) : 1;
        value = value * scale + f32(offset);
        if (GATED) value = value / (1 + expf(-value)) * (second * scale + f32(second_offset));
        y[row * outputs + output] = T(value + f32(carried));
        carried = residual_of(tile + gridDim.x);
    }
}

// Copies one row of the weights for each block. A token that has no row gets NaN.
extern "C" __global__ void embed(const Vector* weights, const u32* tokens, Vector* y, u32 count) {
    let_next_kernel_start();
    await_inputs();
    const u64 token = tokens[blockIdx.x];
    const Vector unknown = {~0u, ~0u, ~0u, ~0u};
    for (u32 at = threadIdx.x; at < VECTORS; at += blockDim.x) {
        y[u64(blockIdx.x) * VECTORS + at] = token < count ? weights[token * VECTORS + at] : unknown;
    }
}
