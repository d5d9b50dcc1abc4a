// Notes each row's new token, and decides whether the loop goes on. `progress.rs` has the layout.

enum Field { LIMIT, COUNT, STOP, POSITION, TEXT };
enum Stop { RUNNING, END_TOKEN, TOKEN_LIMIT, CACHE_FULL };

// One block. `goes_on` may be null.
extern "C" __global__ void record(u32* table, u32* positions, const u32* tokens,
                                  const u32* end_tokens, unsigned char* goes_on, u32 rows,
                                  u32 chunk, u32 ends, u32 capacity) {
    let_next_kernel_start();
    await_inputs();
    bool is_any_running = false;
    for (u32 row = threadIdx.x; row < rows; row += blockDim.x) {
        u32* own = table + u64(row) * (TEXT + chunk);
        const u32 token = tokens[row], position = positions[row], count = own[COUNT],
                  limit = own[LIMIT];
        if (own[STOP] != RUNNING) {
            // The step has moved this row on with the others.
            positions[row] = own[POSITION];
            continue;
        }
        Stop stop = count + 1 >= limit ? TOKEN_LIMIT : position >= capacity ? CACHE_FULL : RUNNING;
        for (u32 i = 0; i < ends; i++) {
            if (token == end_tokens[i]) stop = END_TOKEN;
        }
        own[TEXT + count % chunk] = token;
        own[COUNT] = count + 1;
        own[STOP] = stop;
        own[POSITION] = position;
        is_any_running |= stop == RUNNING;
    }
    is_any_running = __syncthreads_or(is_any_running);
    if (goes_on && threadIdx.x == 0) *goes_on = is_any_running;
}
