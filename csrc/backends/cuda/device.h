// Plans launches of one persistent block for each multiprocessor. A block keeps its tiles in shared
// memory as far as they fit, and the rest in a global workspace whose size is independent of the
// batch size. backends/device.h describes the interface.
#pragma once

#include "backends/thread_group.h"
#include "common/arena.h"

#ifdef OTFLOW_TENSOR_CORES
#include "backends/cuda/mma/planner.h"
#else
#include "backends/cuda/planner.h"
#endif

#include <cstdlib>
#include <new>

namespace otflow::OTFLOW_TARGET {

template <class Job> struct TiledKernel {
  using Scratch = typename Job::Scratch;
  // Shared memory holds the staging buffer, the `Scratch` (to keep the tiles' addresses out of
  // registers) and then the tiles.
  static constexpr std::size_t scratch_bytes = round_up<std::size_t>(sizeof(Scratch), 64);

  Job job;
  Index item_count;
  char *workspace;
  std::size_t global_bytes, shared_capacity; // for the tiles of each block

  OTFLOW_INLINE void operator()() const {
    char *scratch_address = get_shared_memory() + job.plan.staging_bytes;
    if (get_thread_index() == 0) {
      Arena arena(workspace + get_block_index() * global_bytes, scratch_address + scratch_bytes,
                  shared_capacity);
      new (scratch_address) Scratch(job, get_block_index(), arena);
    }
    sync_threads();
    ThreadGroup group(item_count, job.plan.rows_per_tile);
    job.run(group, *reinterpret_cast<const Scratch *>(scratch_address));
  }
};

template <class Job> struct ElementwiseKernel {
  Job job;

  OTFLOW_INLINE void operator()() const { job.run(Grid{}); }
};

class Device {
public:
  // Large enough that a batch of ordinary size is a single chunk.
  static constexpr std::size_t chunk_bytes = std::size_t(512) << 20;
  // These disable the special cases that backends/cpu/device.h has for few rows.
  static constexpr int small_gemm_rows = 0, single_thread_rows = 0;

  explicit Device(Host &host) : stream_(host) {}

  void *allocate(std::size_t bytes) { return stream_.allocate(bytes); }

  template <class T> static int get_max_unpacked_rows(int, int, double) { return always_packed; }

  // The activation cache is disabled, because its benefit on a GPU has not been measured.
  static Index get_cached_chunk_rows(Index, std::size_t) { return 0; }

  // Returns the limit on a tile's rows with error control: 4 MiB of panels for each block.
  static int get_max_panel_rows(std::size_t bytes_per_row, bool) {
    return int((std::size_t(4) << 20) / bytes_per_row);
  }

  template <class T> LaunchPlan plan_launch(const Workload &workload) const {
    const Index block_count =
        min<Index>(get_max_blocks(), workload.get_max_workers(max_gradient_bytes));
    LaunchPlan plan = plan_tiles<T>(workload, block_count, stream_.max_shared_bytes);
    plan.worker_count =
        int(min(block_count, ceil_div<Index>(workload.item_count, plan.rows_per_tile)));
    plan.queue_capacity = queue_capacity;
    return plan;
  }

  template <class Job> void launch_tiled(const Job &job, Index item_count) {
    using Kernel = TiledKernel<Job>;
    static_assert(Kernel::scratch_bytes <= max_scratch_bytes);
    const std::size_t reserved_bytes = job.plan.staging_bytes + Kernel::scratch_bytes;
    const int block_count =
        int(min<Index>(job.plan.worker_count, ceil_div<Index>(item_count, job.plan.rows_per_tile)));
    const std::size_t shared_capacity = stream_.max_shared_bytes - reserved_bytes;
    Arena sizing_arena(nullptr, nullptr, shared_capacity);
    [[maybe_unused]] const typename Job::Scratch layout(job, 0, sizing_arena);
    char *workspace = workspace_.reserve(stream_, sizing_arena.get_global_bytes() * block_count);
    launch_kernel(
        Kernel{job, item_count, workspace, sizing_arena.get_global_bytes(), shared_capacity},
        block_count, reserved_bytes + sizing_arena.get_shared_bytes());
  }

  template <class Job> void launch_elementwise(const Job &job, Index element_count) {
    const Index block_count = ceil_div<Index>(element_count, threads_per_block);
    launch_kernel(ElementwiseKernel<Job>{job}, int(min<Index>(block_count, 2 * get_max_blocks())),
                  0);
  }

  static bool is_cancelled() { return false; }

private:
  static constexpr std::size_t max_gradient_bytes = std::size_t(1) << 30;
  static constexpr int queue_capacity = 128;
  // With this, any staging buffer fits in the shared memory of a device that runs its kernels.
  static constexpr std::size_t max_scratch_bytes = 4096;

  // Tests set OTFLOW_CUDA_BLOCKS, so that a small batch gets the launch plan of a large one.
  int get_max_blocks() const {
    const char *limit = std::getenv("OTFLOW_CUDA_BLOCKS");
    return limit ? max(1, min(std::atoi(limit), stream_.multiprocessor_count))
                 : stream_.multiprocessor_count;
  }

  template <class Kernel>
  void launch_kernel(const Kernel &kernel, int block_count, std::size_t shared_bytes) {
    static_assert(sizeof(Kernel) <= 4096, "CUDA limits a kernel's arguments to 4096 bytes");
    stream_.launch_kernel<threads_per_block>(kernel, block_count, shared_bytes);
  }

  Stream stream_;
  Workspace workspace_;
};

} // namespace otflow::OTFLOW_TARGET
