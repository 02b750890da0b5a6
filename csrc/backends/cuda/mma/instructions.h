// The instructions of sm_80 that the tensor-core kernels use. backends/emulator/instructions.h
// implements them on the host. Every lane of a warp must execute `run_mma` and `shuffle_xor`.
#pragma once

#include "backends/cuda/runtime.h"
#include "common/fragment.h"

#include <cuda_bf16.h>
#include <cuda_fp16.h>

namespace otflow::OTFLOW_TARGET {

// Two mma.m16n8k16: sums[i] += left * (words 2 i and 2 i + 1 of `right`).
template <HalfFormat Format>
OTFLOW_INLINE void run_mma(float (&sums)[2][4], const Fragment &left, const Fragment &right) {
#if __CUDA_ARCH__ >= 800
#define OTFLOW_RUN_MMA(type)                                                                       \
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32 "                      \
               "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                   \
               : "+f"(sums[i][0]), "+f"(sums[i][1]), "+f"(sums[i][2]), "+f"(sums[i][3])            \
               : "r"(left.words[0]), "r"(left.words[1]), "r"(left.words[2]), "r"(left.words[3]),   \
                 "r"(right.words[2 * i]), "r"(right.words[2 * i + 1]))
  OTFLOW_UNROLL for (int i = 0; i < 2; ++i) {
    if constexpr (Format == HalfFormat::float16)
      OTFLOW_RUN_MMA("f16");
    else
      OTFLOW_RUN_MMA("bf16");
  }
#undef OTFLOW_RUN_MMA
#else
  // A later device can run this architecture's PTX. The self-test then finds the NaN.
  sums[0][0] = __builtin_nanf("") + float(left.words[0] + right.words[0]);
#endif
}

// Returns the `value` of the lane whose index differs from this one's in the bits of `mask`.
OTFLOW_INLINE float shuffle_xor(float value, int mask) { return __shfl_xor_sync(~0u, value, mask); }

// Rounds to nearest, with ties to even.
template <HalfFormat Format> OTFLOW_INLINE std::uint32_t pack_pair(float first, float second) {
  if constexpr (Format == HalfFormat::float16)
    return cast_bits<std::uint32_t>(__half2_raw(__floats2half2_rn(first, second)));
  else
    return cast_bits<std::uint32_t>(__nv_bfloat162_raw(__floats2bfloat162_rn(first, second)));
}

OTFLOW_INLINE float convert_float16(std::uint16_t bits) {
  return __half2float(__ushort_as_half(bits));
}

// Reads 16 bytes that no thread writes during the launch. The compiler may reorder the load.
template <class Value> OTFLOW_INLINE Value load_constant(const Value *address) {
  return cast_bits<Value>(__ldg(reinterpret_cast<const uint4 *>(address)));
}

// The special function unit. Each error is about 2^-22: absolute for log2, otherwise relative.
OTFLOW_INLINE float approximate_exp2(float a) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(a));
  return a;
}
OTFLOW_INLINE float approximate_log2(float a) {
  asm("lg2.approx.ftz.f32 %0, %0;" : "+f"(a));
  return a;
}
OTFLOW_INLINE float approximate_reciprocal(float a) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(a));
  return a;
}

} // namespace otflow::OTFLOW_TARGET
