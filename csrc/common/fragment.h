// The operands of the tensor cores' instructions.
#pragma once

#include "common/platform.h"

namespace otflow::OTFLOW_TARGET {

constexpr int warp_size = 32;

enum class HalfFormat { float16, bfloat16 };

// One lane's part of a 16 x 16 matrix. Each word holds two values, the first in its low half.
struct alignas(16) Fragment {
  std::uint32_t words[4];
};

} // namespace otflow::OTFLOW_TARGET
