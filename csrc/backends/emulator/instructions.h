// A host model of backends/cuda/mma/instructions.h.
//
// The register layouts of mma.m16n8k16 are those of `MMA_Traits<SM80_16x8x16_F32F16F16F32_TN>` in
// CUTLASS. Its arithmetic is that which Khattak and Mikaitis measured on an H100 ("Accurate Models
// of NVIDIA Tensor Cores", 2025): 16 exact products and the addend are aligned to their largest
// exponent, truncated to 25 fractional bits and added, and the sum is rounded toward zero. The
// special functions are those of libm, which is more accurate than the hardware.
#pragma once

#include "backends/emulator/runtime.h"
#include "common/fragment.h"

#include <cmath>

namespace otflow::OTFLOW_TARGET {

inline float convert_float16(std::uint16_t bits) { return float(cast_bits<_Float16>(bits)); }

template <HalfFormat Format> std::uint32_t round_to_half(float value) {
  if constexpr (Format == HalfFormat::float16)
    return cast_bits<std::uint16_t>(_Float16(value));
  const std::uint32_t bits = cast_bits<std::uint32_t>(value);
  return value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

template <HalfFormat Format> std::uint32_t pack_pair(float first, float second) {
  return round_to_half<Format>(first) | round_to_half<Format>(second) << 16;
}

// The registers that the lanes of the current warp exchange.
struct WarpRegisters {
  Fragment left[warp_size], right[warp_size];
  float sums[warp_size][2][4];
  float values[warp_size], shuffled[warp_size];
  int masks[warp_size];
};
inline WarpRegisters warp_registers;

// The value of each bit pattern, and the power of two of its exponent field.
template <HalfFormat Format> struct HalfTable {
  float values[1 << 16], powers[1 << 16];

  HalfTable() {
    constexpr bool is_float16 = Format == HalfFormat::float16;
    for (std::uint32_t bits = 0; bits < 1 << 16; ++bits) {
      values[bits] = is_float16 ? convert_float16(bits) : cast_bits<float>(bits << 16);
      const float power = cast_bits<float>(cast_bits<std::uint32_t>(values[bits]) & 0x7f800000);
      powers[bits] = values[bits] == 0 ? 0 : max(power, is_float16 ? 0x1p-14f : 0x1p-126f);
    }
  }
};
template <HalfFormat Format> inline const HalfTable<Format> half_table;

template <HalfFormat Format> OTFLOW_UNINSTRUMENTED void execute_mma() {
  const HalfTable<Format> &table = half_table<Format>;
  WarpRegisters &registers = warp_registers;
  // Columns 8 to 15 belong to the second instruction.
  double left[16][16], left_powers[16][16], right[16][16], right_powers[16][16];
  bool is_right_finite = true;
  for (int lane = 0; lane < warp_size; ++lane)
    for (int i = 0; i < 8; ++i) {
      const int group = lane / 4, k = lane % 4 * 2 + i % 2, shift = i % 2 * 16;
      const std::uint16_t a = registers.left[lane].words[i / 2] >> shift,
                          b = registers.right[lane].words[i / 2] >> shift;
      const int second = i / 2 % 2 * 8, third = i / 4 * 8;
      left[group + second][k + third] = table.values[a];
      left_powers[group + second][k + third] = table.powers[a];
      right[k + second][group + third] = table.values[b];
      right_powers[k + second][group + third] = table.powers[b];
      is_right_finite &= table.values[b] * 0 == 0;
    }
  for (int row = 0; row < 16; ++row) {
    float *outputs[16];
    double totals[16], powers[16], scales[16];
    for (int n = 0; n < 16; ++n) {
      outputs[n] = &registers.sums[row % 8 * 4 + n % 8 / 2][n / 8][row / 8 * 2 + n % 2];
      powers[n] = cast_bits<float>(cast_bits<std::uint32_t>(*outputs[n]) & 0x7f800000);
    }
    for (int k = 0; k < 16; ++k)
      for (int n = 0; n < 16; ++n)
        powers[n] = max(powers[n], left_powers[row][k] * right_powers[k][n]);
    bool is_finite = is_right_finite;
    for (int n = 0; n < 16; ++n) {
      scales[n] = 0x1p25 / max(powers[n], 0x1p-133);
      is_finite &= scales[n] > 0 && left[row][n] * 0 == 0;
    }
    // A row with a non-finite term is summed without truncation.
    for (int n = 0; n < 16; ++n)
      totals[n] = is_finite ? int(*outputs[n] * scales[n]) : double(*outputs[n]);
    for (int k = 0; k < 16; ++k) {
      for (int n = 0; is_finite && n < 16; ++n)
        totals[n] += int(left[row][k] * right[k][n] * scales[n]);
      for (int n = 0; !is_finite && n < 16; ++n)
        totals[n] += left[row][k] * right[k][n];
    }
    for (int n = 0; n < 16; ++n) {
      const double total = is_finite ? totals[n] / scales[n] : totals[n];
      // float32 has 29 fewer bits of mantissa.
      *outputs[n] = float(cast_bits<double>(cast_bits<std::uint64_t>(total) >> 29 << 29));
    }
  }
}

template <HalfFormat Format>
OTFLOW_UNINSTRUMENTED void run_mma(float (&sums)[2][4], const Fragment &left,
                                   const Fragment &right) {
  const int lane = get_thread_index() % warp_size;
  warp_registers.left[lane] = left, warp_registers.right[lane] = right;
  __builtin_memcpy(warp_registers.sums[lane], sums, sizeof(sums));
  scheduler.wait_for_warp(execute_mma<Format>);
  __builtin_memcpy(sums, warp_registers.sums[lane], sizeof(sums));
}

OTFLOW_UNINSTRUMENTED inline void execute_shuffle() {
  for (int lane = 0; lane < warp_size; ++lane)
    warp_registers.shuffled[lane] = warp_registers.values[lane ^ warp_registers.masks[lane]];
}

OTFLOW_UNINSTRUMENTED inline float shuffle_xor(float value, int mask) {
  const int lane = get_thread_index() % warp_size;
  warp_registers.values[lane] = value, warp_registers.masks[lane] = mask;
  scheduler.wait_for_warp(execute_shuffle);
  return warp_registers.shuffled[lane];
}

template <class Value> Value load_constant(const Value *address) { return *address; }

inline float approximate_exp2(float a) { return ::exp2f(a); }
inline float approximate_log2(float a) { return ::log2f(a); }
inline float approximate_reciprocal(float a) { return 1 / a; }

} // namespace otflow::OTFLOW_TARGET
