// OpenMP threads, for the CPU targets and for the bindings.
#pragma once

namespace otflow {

// All targets share this type. Its methods must be always inlined or instantiated with a target's
// own types, so that the linker cannot merge copies for different instruction sets.
struct ThreadPool {
  int thread_count;

  // Waking a thread is worthwhile from 250,000 multiply-adds, or about 10 microseconds.
  __attribute__((always_inline)) int choose_worker_count(double multiply_adds) const {
    const double limit = multiply_adds / 250e3;
    const int worker_count = limit < thread_count ? int(limit) : thread_count;
    return worker_count < 1 ? 1 : worker_count;
  }

  // Calls body(worker) for each worker. OpenMP may grant fewer threads than requested, so workers
  // are loop iterations.
  template <class Body> void run_workers(int worker_count, Body body) const {
    if (worker_count == 1)
      return body(0);
#ifdef _OPENMP
    // Always request `thread_count`: libgomp destroys and recreates threads when the count changes.
#pragma omp parallel for num_threads(thread_count) schedule(static, 1)
#endif
    for (int worker = 0; worker < worker_count; ++worker)
      body(worker);
  }
};

} // namespace otflow
