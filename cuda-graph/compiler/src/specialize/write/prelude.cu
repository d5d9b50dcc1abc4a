// What kernels with sizes compiled in need beyond the general prelude.

typedef Pack<f32, 4> Four;

extern __shared__ Vector shared_vectors[];

INLINE f32 *shared_memory() { return reinterpret_cast<f32 *>(shared_vectors); }

// Takes the low bytes of `from`.
template <class T, class From> INLINE T from_bits(From from) {
  T to;
  memcpy(&to, &from, sizeof to);
  return to;
}

// An index out of range ends the launch, and with it the context, before anything is read there.
template <class T> INLINE u32 checked_index(T index, u32 len, bool is_used) {
  const bool is_valid = u64(index) < len;
  if (is_used && !is_valid) __trap();
  return is_valid ? u32(index) : 0;
}
