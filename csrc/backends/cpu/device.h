// Plans launches and runs them on OpenMP threads. backends/device.h describes the interface.
#pragma once

#include "backends/thread_group.h"
#include "common/arena.h"

namespace otflow::OTFLOW_TARGET {

class Device {
public:
  // Rows are processed in chunks whose intermediate arrays take about this much memory.
  static constexpr std::size_t chunk_bytes = std::size_t(16) << 20;
  // A GEMM with at most this many rows reads a large weight matrix in place.
  static constexpr int small_gemm_rows = 2;
  // The path of at most this many rows runs on one thread, which then also packs the weights, so
  // that they are in its cache.
  static constexpr int single_thread_rows = 1;

  explicit Device(Host &host) : host_(host), pool_{host.thread_count}, poller_(host) {}

  void *allocate(std::size_t bytes) { return host_.allocate(bytes); }

  // `total_rows` is the number of rows that multiply the matrix in GEMMs above `small_gemm_rows`.
  // Packing costs about as much as 40 rows and saves up to 25% of each, so it is faster for 160
  // rows or more. For a matrix that fits in the L2 cache it is faster for any row count.
  template <class T>
  static int get_max_unpacked_rows(int output_count, int input_count, double total_rows) {
    if (input_count < 64 || std::size_t(output_count) * input_count * sizeof(T) < 512 * 1024)
      return always_packed;
    return total_rows < 160 ? never_packed : small_gemm_rows;
  }

  // Returns how many rows to recompute at a time with an activation cache, which saves 25% of the
  // adjoint's work. Returns 0 if half a tile for each thread would exceed the memory limit.
  Index get_cached_chunk_rows(Index row_count, std::size_t bytes_per_row) const {
    const Index thread_count = pool_.thread_count, rows_per_round = thread_count * max_tile_rows;
    const Index max_rows = min<Index>(thread_count, 4) * max_cache_bytes / bytes_per_row;
    const Index preferred_rows =
        rows_per_round * max<Index>(1, preferred_cache_bytes / (bytes_per_row * max_tile_rows));
    for (const Index chunk_rows :
         {min(row_count, preferred_rows), min(row_count, rows_per_round / 2)})
      if (chunk_rows <= max_rows)
        return chunk_rows;
    return 0;
  }

  // Returns the limit on a tile's rows with error control. Its rounds use only some of the rows, so
  // a tile is larger if its panels fit in the L2 cache. Otherwise a trace halves it, because the
  // nodes of the quadrature read the factors of the whole panel.
  static int get_max_panel_rows(std::size_t bytes_per_row, bool has_trace) {
    const std::size_t preferred_rows =
        max<std::size_t>(l2_cache_bytes / bytes_per_row, max_tile_rows / (1 + has_trace));
    return int(
        min(max_cache_bytes / bytes_per_row, min<std::size_t>(preferred_rows, max_panel_rows)));
  }

  template <class T> LaunchPlan plan_launch(const Workload &workload) const {
    const int preferred_workers = should_split_gemms(workload)
                                      ? 1
                                      : pool_.choose_worker_count(double(workload.item_count) *
                                                                  workload.multiply_adds_per_item);
    const int worker_count =
        int(min<Index>(workload.get_max_workers(max_gradient_bytes), preferred_workers));
    const int row_limit = workload.has_error_control ? workload.max_tile_rows : max_tile_rows;
    const Index tile_count =
        round_up<Index>(ceil_div<Index>(workload.item_count, row_limit), worker_count);
    // Not rounded to a multiple of `microkernel_rows`: load balance matters more.
    const int rows_per_tile = int(ceil_div(workload.item_count, tile_count));
    return {.worker_count = worker_count,
            .rows_per_tile = rows_per_tile,
            .directions_per_pass =
                min(workload.direction_count, max(1, 2 * max_tile_rows / rows_per_tile)),
            .queue_capacity = 3 * max_tile_rows};
  }

  template <class Job> void launch_tiled(const Job &job, Index item_count) {
    const LaunchPlan &plan = job.plan;
    const int worker_count =
        int(min<Index>(plan.worker_count, ceil_div<Index>(item_count, plan.rows_per_tile)));
    Arena sizing_arena;
    [[maybe_unused]] const typename Job::Scratch layout(job, 0, sizing_arena);
    // A one-page gap keeps each core's prefetcher out of the next worker's tiles.
    const std::size_t bytes_per_worker = sizing_arena.get_global_bytes() + 4096;
    char *memory = workspace_.reserve(host_, bytes_per_worker * worker_count);
    std::atomic<Index> tile_counter{0};
    // A static schedule fixes the order of the gradient sums. It also makes the adjoint read each
    // activation cache entry on the core that wrote it.
    bool is_static = Job::accumulates_gradient;
    if constexpr (requires { job.cache; })
      is_static = is_static || job.cache.data;
    run_workers(worker_count, [&](int worker) {
      Arena arena(memory + bytes_per_worker * worker);
      const typename Job::Scratch scratch(job, worker, arena);
      ThreadGroup group(worker, worker_count, item_count, plan.rows_per_tile,
                        is_static ? nullptr : &tile_counter,
                        worker_count == 1 ? pool_ : ThreadPool{1}, poller_);
      job.run(group, scratch);
    });
  }

  template <class Job> void launch_elementwise(const Job &job, Index element_count) {
    const int worker_count = pool_.choose_worker_count(double(element_count) * 16);
    run_workers(worker_count, [&](int worker) { job.run(Grid{worker, worker_count}); });
  }

  bool is_cancelled() const { return poller_.is_interrupted(); }

private:
  static constexpr std::size_t max_gradient_bytes = std::size_t(2) << 30;
  // The activation cache's limit for each of up to four threads.
  static constexpr std::size_t max_cache_bytes = std::size_t(64) << 20;
  // The activation cache size that stays in one core's CPU cache until it is read back.
  static constexpr std::size_t preferred_cache_bytes = std::size_t(2) << 20;
  // Amortises the cost of streaming the weights. Timings are flat from 24 to 96 rows.
  static constexpr int max_tile_rows = 48, max_panel_rows = 96;
  static constexpr std::size_t l2_cache_bytes = std::size_t(512) << 10;

  // Returns true if one worker that splits each GEMM among the threads is faster than one worker
  // for each thread. That is so for a wide model in three cases: each worker would be bound by
  // reading the weights; the gradient sums would have less than one tile of rows for every 4 MiB;
  // or the items would use less than 85% of the threads' time.
  bool should_split_gemms(const Workload &workload) const {
    const Index thread_count = pool_.thread_count, item_count = workload.item_count;
    const Index gemm_rows = item_count * max(workload.direction_count, 1);
    const bool is_weight_bound =
        Index(workload.max_tile_width) * workload.hidden_width >= 384 * 384 && item_count <= 24 &&
        gemm_rows < 12 * thread_count;
    const bool is_gradient_bound =
        gemm_rows <= max_tile_rows * Index(workload.gradient_bytes >> 22);
    const bool is_unbalanced = workload.hidden_width >= 96 * thread_count &&
                               20 * item_count < 17 * round_up(item_count, thread_count);
    return is_weight_bound || is_gradient_bound || is_unbalanced;
  }

  template <class Body> void run_workers(int worker_count, Body body) {
    if (!is_cancelled())
      pool_.run_workers(worker_count, body);
  }

  Host &host_;
  ThreadPool pool_;
  InterruptPoller poller_;
  Workspace workspace_;
};

} // namespace otflow::OTFLOW_TARGET
