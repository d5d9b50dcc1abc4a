// Draws a token for each row of logits. Grids are [blocks, rows], and a block takes BLOCK_TOKENS.
//
// A draw is the argmax of the logits plus Gumbel noise, over the tokens that reach a cutoff. Top-k
// and top-p each find theirs without a sort, one byte of it in each `tally`: that weighs the tokens
// which match the bytes so far, by their next byte. Weights are integers, so the order of the
// atomic additions does not matter.
//
// The launches are `survey` and the tallies, if there is a cutoff, and then `pick` and `conclude`.

constexpr u32 THREADS = 256;
constexpr u32 PER_THREAD = BLOCK_TOKENS / THREADS;
// The weight of the likeliest token in top-p is 2 to the power of twice this.
constexpr u32 HALF_BITS = 20;

// The state of the search for a cutoff.
struct Search {
    // The weight that is still to be found among the tokens that start with `prefix`.
    u64 wanted;
    u32 prefix;
    // The result of the last search that has ended.
    u32 cutoff;
};

// One row's working memory.
struct Scratch {
    u64 weights[2 * DIGITS][256];
    Search before[2 * DIGITS];
    // In fact one for each block: its largest logit, and later its best candidate.
    u64 best[1];
};

struct Settings {
    u32 vocabulary;
    float temperature;
    // Zero if there is none.
    u32 top_k;
    float top_p;

    __device__ bool is_for_top_p(u32 pass) const { return top_k == 0 || pass >= DIGITS; }
};

__device__ inline Scratch& own_scratch(u64* all, u32 blocks) {
    return *(Scratch*)(all + u64(blockIdx.y) * (sizeof(Scratch) / sizeof(u64) - 1 + blocks));
}

__device__ inline u32 own_token(u32 i) {
    return blockIdx.x * BLOCK_TOKENS + i * THREADS + threadIdx.x;
}

// NaN counts as minus infinity, and the two zeros as one.
__device__ inline float tidy(float value) {
    return value != value ? -INFINITE : value == 0 ? 0 : value;
}

__device__ inline void load(const T* logits, u32 vocabulary, float* values) {
#pragma unroll
    for (u32 i = 0; i < PER_THREAD; i++) {
        const u32 token = min(own_token(i), vocabulary - 1);
        values[i] = tidy(f32(logits[u64(blockIdx.y) * vocabulary + token]));
    }
}

// An integer that sorts as the number does.
__device__ inline u32 rank(float value) {
    const u32 bits = __float_as_uint(value);
    return bits >> 31 ? ~bits : bits | 0x80000000;
}

__device__ inline float of_rank(u32 rank) {
    return __uint_as_float(rank >> 31 ? rank & 0x7fffffff : ~rank);
}

// The bytes of the rank that can tell two values of `T` apart.
__device__ inline u32 key(float value) { return rank(value) >> (32 - 8 * DIGITS); }

// A kernel may call this only once.
__device__ inline u64 block_max(u64 value) {
    __shared__ u64 warps[THREADS / 32];
    for (u32 bit = 1; bit < 32; bit *= 2)
        value = max(value, __shfl_xor_sync(ALL_LANES, value, bit));
    if (threadIdx.x % 32 == 0) warps[threadIdx.x / 32] = value;
    __syncthreads();
    for (u32 warp = 0; warp < THREADS / 32; warp++) value = max(value, warps[warp]);
    return value;
}

__device__ inline u64 best_of_all(const Scratch& scratch, u32 blocks) {
    const u64* all = scratch.best;
    u64 best = 0;
    for (u32 block = threadIdx.x; block < blocks; block += THREADS) best = max(best, all[block]);
    return block_max(best);
}

// The state after `passes` tallies. Every block works it out from the latest one.
__device__ inline Search resume(const Scratch& scratch, u32 passes, Settings settings) {
    __shared__ u64 warps[THREADS / 32];
    __shared__ Search found;
    if (passes == 0) return {};
    const u32 pass = passes - 1, digit = 255 - threadIdx.x;
    const Search search = scratch.before[pass];
    const u64 own = scratch.weights[pass][digit];

    u64 reached = own, total = 0;
    for (u32 step = 1; step < 32; step *= 2) {
        const u64 above = __shfl_up_sync(ALL_LANES, reached, step);
        if (threadIdx.x % 32 >= step) reached += above;
    }
    if (threadIdx.x % 32 == 31) warps[threadIdx.x / 32] = reached;
    if (threadIdx.x == 0) found = {};
    __syncthreads();
    for (u32 warp = 0; warp < THREADS / 32; warp++) {
        total += warps[warp];
        if (warp < threadIdx.x / 32) reached += warps[warp];
    }

    u64 wanted = search.wanted;
    if (pass % DIGITS == 0) {
        wanted = settings.is_for_top_p(pass) ? u64(ceil(double(settings.top_p) * total))
                                             : settings.top_k;
        wanted = max(1ull, min(wanted, total));
    }
    if (reached - own < wanted && wanted <= reached) {
        const u32 prefix = search.prefix << 8 | digit;
        found = passes % DIGITS == 0 ? Search{0, 0, prefix}
                                     : Search{wanted - (reached - own), prefix, search.cutoff};
    }
    __syncthreads();
    return found;
}

// Finds each block's largest logit, and clears the weights.
extern "C" __global__ void survey(const T* logits, u64* all_scratch, u32 vocabulary) {
    let_next_kernel_start();
    await_inputs();
    Scratch& scratch = own_scratch(all_scratch, gridDim.x);
    float values[PER_THREAD];
    load(logits, vocabulary, values);
    u32 largest = 0;
    for (u32 i = 0; i < PER_THREAD; i++) largest = max(largest, rank(values[i]));
    largest = block_max(largest);
    if (threadIdx.x == 0) *(scratch.best + blockIdx.x) = largest;
    for (u32 pass = blockIdx.x; pass < 2 * DIGITS; pass += gridDim.x)
        scratch.weights[pass][threadIdx.x] = 0;
}

extern "C" __global__ void tally(const T* logits, u64* all_scratch, u32 pass, u32 vocabulary,
                                 float temperature, u32 top_k, float top_p) {
    // Shared memory has no fast 64-bit addition, so the halves of a weight are summed apart.
    __shared__ u32 high[256], low[256];
    let_next_kernel_start();
    await_inputs();
    const Settings settings = {vocabulary, temperature, top_k, top_p};
    Scratch& scratch = own_scratch(all_scratch, gridDim.x);
    float values[PER_THREAD];
    load(logits, vocabulary, values);
    high[threadIdx.x] = low[threadIdx.x] = 0;
    const float largest = of_rank(best_of_all(scratch, gridDim.x));
    const Search search = resume(scratch, pass, settings);
    if (blockIdx.x == 0 && threadIdx.x == 0) scratch.before[pass] = search;

    for (u32 i = 0; i < PER_THREAD; i++) {
        const u32 start = key(values[i]) >> 8 * (DIGITS - 1 - pass % DIGITS);
        if (own_token(i) >= vocabulary || key(values[i]) < search.cutoff ||
            start >> 8 != search.prefix)
            continue;
        const float share = values[i] == largest ? 1 : expf((values[i] - largest) / temperature);
        const u64 weight = settings.is_for_top_p(pass) ? u64(share * (1ull << 2 * HALF_BITS)) : 1;
        if (weight >> HALF_BITS) atomicAdd(high + start % 256, u32(weight >> HALF_BITS));
        atomicAdd(low + start % 256, u32(weight % (1 << HALF_BITS)));
    }
    __syncthreads();
    const u64 weight = (u64(high[threadIdx.x]) << HALF_BITS) + low[threadIdx.x];
    if (weight) atomicAdd(scratch.weights[pass] + threadIdx.x, weight);
}

// This and `gumbel` must stay the same as in `sampler.rs`.
__device__ inline u64 scramble(u64 bits) {
    bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
    bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
    return bits ^ bits >> 31;
}

__device__ inline float gumbel(u64 stream, u32 token) {
    const u32 bits = scramble(stream + (token + 1ull) * 0x9e3779b97f4a7c15) >> 32;
    const float uniform = fminf((float(bits) + 0.5f) * 0x1p-32f, 1 - 0x1p-24f);
    return -logf(-log1pf(-uniform));
}

// Finds each block's best candidate. `streams` is [rows, 3]: the halves of the seed, and the draws
// so far.
extern "C" __global__ void pick(const T* logits, u64* all_scratch, const u32* streams, u32 passes,
                                u32 vocabulary, float temperature, u32 top_k, float top_p) {
    let_next_kernel_start();
    await_inputs();
    Scratch& scratch = own_scratch(all_scratch, gridDim.x);
    float values[PER_THREAD];
    load(logits, vocabulary, values);
    const u32* own = streams + blockIdx.y * 3;
    const u64 stream =
        scramble(scramble(u64(own[1]) << 32 | own[0]) ^ (u64(blockIdx.y) << 32 | own[2]));
    const u32 cutoff = resume(scratch, passes, {vocabulary, temperature, top_k, top_p}).cutoff;

    u64 best = 0;
    for (u32 i = 0; i < PER_THREAD; i++) {
        if (own_token(i) >= vocabulary || key(values[i]) < cutoff) continue;
        const float noise = temperature > 0 ? temperature * gumbel(stream, own_token(i)) : 0;
        // Of equal scores, the first token wins.
        best = max(best, u64(rank(tidy(values[i] + noise))) << 32 | ~own_token(i));
    }
    best = block_max(best);
    if (threadIdx.x == 0) *(scratch.best + blockIdx.x) = best;
}

// The grid is [1, rows].
extern "C" __global__ void conclude(u64* all_scratch, u32* streams, u32* tokens, u32 blocks,
                                    u32 vocabulary) {
    let_next_kernel_start();
    await_inputs();
    const u64 best = best_of_all(own_scratch(all_scratch, blocks), blocks);
    if (threadIdx.x != 0) return;
    tokens[blockIdx.y] = min(~u32(best), vocabulary - 1);
    streams[blockIdx.y * 3 + 2]++;
}
