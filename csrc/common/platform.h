// Function qualifiers and integer helpers for the code that every target compiles.
//
// The build defines OTFLOW_TARGET, which names a separate namespace for each target. Otherwise the
// linker would merge inline functions that were compiled for different instruction sets. For the
// same reason, and because it is unavailable in device code, <algorithm> is not used.
#pragma once

#include "api.h"

// OTFLOW_INLINE, OTFLOW_DEVICE and OTFLOW_NOINLINE mark device code. OTFLOW_DEVICE is for large
// functions, whose inlining is left to the compiler on the CPU.
#ifdef __CUDACC__
#define OTFLOW_HOST_DEVICE __host__ __device__ __forceinline__
#define OTFLOW_INLINE __device__ __forceinline__
#define OTFLOW_DEVICE __device__ __forceinline__
#define OTFLOW_NOINLINE __device__ __noinline__
#define OTFLOW_UNROLL _Pragma("unroll")
#define OTFLOW_PRAGMA(text) _Pragma(#text)
#define OTFLOW_UNROLL_BY(count) OTFLOW_PRAGMA(unroll count)
#else
#define OTFLOW_HOST_DEVICE inline __attribute__((always_inline))
#define OTFLOW_INLINE inline __attribute__((always_inline))
#define OTFLOW_DEVICE inline
#define OTFLOW_NOINLINE __attribute__((noinline))
#define OTFLOW_UNROLL _Pragma("GCC unroll 16")
#define OTFLOW_UNROLL_BY(count)
#endif

namespace otflow::OTFLOW_TARGET {

#ifdef OTFLOW_TENSOR_CORES
constexpr bool has_tensor_cores = true;
#else
constexpr bool has_tensor_cores = false;
#endif

template <class N> OTFLOW_HOST_DEVICE constexpr N min(N a, N b) { return b < a ? b : a; }
template <class N> OTFLOW_HOST_DEVICE constexpr N max(N a, N b) { return a < b ? b : a; }
template <class N> OTFLOW_HOST_DEVICE constexpr N ceil_div(N a, N b) { return (a + b - 1) / b; }
template <class N> OTFLOW_HOST_DEVICE constexpr N round_up(N a, N b) { return ceil_div(a, b) * b; }

template <class To, class From> OTFLOW_HOST_DEVICE To cast_bits(const From &value) {
  return __builtin_bit_cast(To, value);
}

// Returns `pointer + offset`, or null if `pointer` is null.
template <class T> OTFLOW_HOST_DEVICE T *offset_pointer(T *pointer, Index offset) {
  return pointer ? pointer + offset : nullptr;
}

} // namespace otflow::OTFLOW_TARGET
