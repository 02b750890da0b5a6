// A small kernel with selectable faults, which test_emulator.py runs under the sanitizers.
// Usage: injected_faults none|race|race-between-blocks|overflow|divergent-barrier|divergent-warp|
// race-across-shuffle
#include "backends/cuda/mma/fragments.h"
#include "backends/device.h"

#include <string>
#include <vector>

using namespace otflow::OTFLOW_TARGET;

struct StubHost final : otflow::Host {
  void *allocate(std::size_t) override { return nullptr; }
  bool is_interrupted() override { return false; }
};

int main(int, char **arguments) {
  const std::string fault = arguments[1];
  const bool has_race = fault == "race", has_block_race = fault == "race-between-blocks";
  const bool has_divergence = fault == "divergent-barrier";
  const bool has_warp_divergence = fault == "divergent-warp";
  const bool has_shuffle_race = fault == "race-across-shuffle";
  const int write_offset = fault == "overflow";
  constexpr int block_count = 2, round_count = 3;
  std::vector<float> results(block_count * threads_per_block);

  // Each round rotates the threads' values by one position through shared memory.
  const auto kernel = [=, output = results.data()] {
    const int thread = get_thread_index();
    float *buffer = get_staging_buffer<float>();
    float value = float(thread);
    for (int round = 0; round < round_count; ++round) {
      buffer[thread + write_offset] = value;
      if (!has_divergence && !(has_warp_divergence && thread == 7))
        shuffle_xor(value, 1);
      // A shuffle does not order memory accesses.
      if (has_shuffle_race)
        output[thread] = buffer[thread ^ 1];
      sync_threads();
      value = buffer[(thread + 1) % threads_per_block];
      if (!(has_race && round == 1) && !(has_divergence && thread == 7))
        sync_threads();
    }
    output[(has_block_race ? 0 : get_block_index() * threads_per_block) + thread] = value;
  };
  StubHost host;
  Stream(host).launch_kernel<threads_per_block>(kernel, block_count,
                                                threads_per_block * sizeof(float));
  for (std::size_t i = 0; i < results.size(); ++i)
    if (results[i] != float((i + round_count) % threads_per_block))
      return 2;
}
