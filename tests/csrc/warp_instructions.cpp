// Exports the emulator's mma for test_warp_instructions.py.
#include "backends/emulator/instructions.h"

using namespace otflow::OTFLOW_TARGET;

using Sums = float[2][4];

// Each array has one element for each lane. The operands hold each lane's values in register order.
template <HalfFormat Format>
void run_warp(Sums *sums, const float (*left)[8], const float (*right)[8]) {
  const auto kernel = [=] {
    const int lane = get_thread_index();
    Fragment a, b;
    for (int i = 0; i < 4; ++i) {
      a.words[i] = pack_pair<Format>(left[lane][2 * i], left[lane][2 * i + 1]);
      b.words[i] = pack_pair<Format>(right[lane][2 * i], right[lane][2 * i + 1]);
    }
    run_mma<Format>(sums[lane], a, b);
  };
  scheduler.run_grid([](const void *erased) { (*static_cast<decltype(&kernel)>(erased))(); },
                     &kernel, 1, warp_size, 0);
}

extern "C" void run_emulated_mma(bool is_float16, Sums *sums, const float (*left)[8],
                                 const float (*right)[8]) {
  is_float16 ? run_warp<HalfFormat::float16>(sums, left, right)
             : run_warp<HalfFormat::bfloat16>(sums, left, right);
}
