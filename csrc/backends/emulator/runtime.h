// Runs CUDA thread blocks on the host, with the interface of backends/cuda/runtime.h.
//
// Each thread is a fiber that runs until its next barrier or warp instruction. Every fiber switch
// is reported to the sanitizers, and barriers are the only synchronization that ThreadSanitizer
// sees, so it detects a race in any execution order. Even and odd blocks use separate fibers, which
// exposes races between blocks too. Uninitialized memory is filled with NaN. The device limits are
// those of an H100; OTFLOW_EMULATED_SHARED_BYTES overrides the shared memory size.
#pragma once

#include "common/arena.h"
#include "common/fragment.h"

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <stdexcept>
#include <string>
#include <ucontext.h>

#ifdef __SANITIZE_THREAD__
#include <sanitizer/tsan_interface.h>
#define OTFLOW_IF_TSAN(...) __VA_ARGS__
#else
#define OTFLOW_IF_TSAN(...)
#endif
#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/common_interface_defs.h>
#define OTFLOW_IF_ASAN(...) __VA_ARGS__
#else
#define OTFLOW_IF_ASAN(...)
#endif

// For the emulator's own code. The fibers access its state without synchronization, intentionally,
// and it runs for every warp instruction, so it is optimized even in a sanitized build.
#define OTFLOW_UNINSTRUMENTED                                                                      \
  __attribute__((no_sanitize("address", "thread", "undefined"), optimize("O3"), noinline))

namespace otflow::OTFLOW_TARGET {

class FiberScheduler {
public:
  static constexpr int max_threads = 256;

  int thread_index = 0, block_index = 0, block_count = 0;
  char *shared_memory = nullptr;

  // Calls entry_point(kernel) for each thread of each block, one block at a time.
  OTFLOW_UNINSTRUMENTED void run_grid(void (*entry_point)(const void *), const void *kernel,
                                      int grid_size, int thread_count, std::size_t shared_bytes) {
    entry_point_ = entry_point, kernel_ = kernel, block_count = grid_size;
    OTFLOW_IF_TSAN(host_fiber_ = __tsan_get_current_fiber());
    // Exactly `shared_bytes` each, so that AddressSanitizer detects an overflow.
    char *shared_buffers[2];
    for (char *&buffer : shared_buffers)
      buffer = static_cast<char *>(::operator new(shared_bytes, std::align_val_t{64}));
    shared_bytes_ = shared_bytes;
    OTFLOW_IF_TSAN(__tsan_release(&launch_token_));
    for (block_index = 0; block_index < block_count; ++block_index) {
      shared_memory = shared_buffers[block_index % 2];
      run_block(thread_count);
    }
    OTFLOW_IF_TSAN(__tsan_acquire(&completion_token_));
    for (char *buffer : shared_buffers)
      ::operator delete(buffer, std::align_val_t{64});
  }

  // Consecutive barriers alternate between two tokens. With one, a thread that has reached the next
  // barrier would release its writes to the threads still leaving this one, and hide their races.
  OTFLOW_UNINSTRUMENTED void wait_at_barrier() {
    Fiber &fiber = get_current_fiber();
    [[maybe_unused]] char *token = &barrier_tokens_[block_index % 2][fiber.barrier_count++ % 2];
    OTFLOW_IF_TSAN(__tsan_release(token));
    suspend_fiber(fiber);
    OTFLOW_IF_TSAN(__tsan_acquire(token));
  }

  // Returns after all lanes of the warp have called this and `execute` has run once. It does not
  // order their memory accesses.
  OTFLOW_UNINSTRUMENTED void wait_for_warp(void (*execute)()) {
    Fiber &fiber = get_current_fiber();
    fiber.instruction = execute;
    suspend_fiber(fiber);
    fiber.instruction = nullptr;
  }

  static FiberScheduler &get_instance();

private:
  static constexpr std::size_t stack_bytes = 256 * 1024;

  using JumpBuffer = void *[5];

  struct Fiber {
    JumpBuffer context;
    void (*instruction)() = nullptr; // the warp instruction that it waits for
    char *stack = nullptr;
    void *sanitizer_state = nullptr;
    unsigned barrier_count = 0;
    bool is_finished = false;
  };

  OTFLOW_UNINSTRUMENTED Fiber &get_current_fiber() {
    return fibers_[block_index % 2][thread_index];
  }

  OTFLOW_UNINSTRUMENTED void run_block(int thread_count) {
    for (int finished_count = 0; finished_count < thread_count;) {
      finished_count = 0;
      for (int first_thread = 0; first_thread < thread_count; first_thread += warp_size)
        finished_count += run_warp(first_thread);
      if (finished_count % thread_count != 0) {
        std::fprintf(stderr, "emulator: divergent barrier: %d of %d threads have exited\n",
                     finished_count, thread_count);
        std::abort();
      }
    }
  }

  // Runs a warp until its next barrier, and returns the number of its threads that have exited.
  OTFLOW_UNINSTRUMENTED int run_warp(int first_thread) {
    for (const Fiber &first_lane = fibers_[block_index % 2][first_thread];;) {
      int finished_count = 0;
      for (thread_index = first_thread; thread_index < first_thread + warp_size; ++thread_index) {
        Fiber &fiber = get_current_fiber();
        resume_fiber(fiber);
        finished_count += fiber.is_finished;
        if (fiber.instruction != first_lane.instruction) {
          std::fprintf(stderr, "emulator: divergent warp instruction: threads %d and %d differ\n",
                       first_thread, thread_index);
          std::abort();
        }
      }
      if (!first_lane.instruction)
        return finished_count;
      first_lane.instruction();
    }
  }

  // swapcontext would make a system call at every switch, and the sanitizers intercept longjmp.
  // GCC's builtins must be in separate functions.
  OTFLOW_UNINSTRUMENTED static void jump_to_context(JumpBuffer &target) {
    __builtin_longjmp(target, 1);
  }
  OTFLOW_UNINSTRUMENTED static void switch_context(JumpBuffer &current, JumpBuffer &target) {
    if (!__builtin_setjmp(current))
      jump_to_context(target);
  }

  OTFLOW_UNINSTRUMENTED void start_fiber(Fiber &fiber) {
    ucontext_t context;
    getcontext(&context);
    context.uc_stack = {fiber.stack, 0, stack_bytes};
    makecontext(&context, run_fiber, 0);
    if (!__builtin_setjmp(host_context_))
      setcontext(&context);
  }

  OTFLOW_UNINSTRUMENTED void resume_fiber(Fiber &fiber) {
    const bool is_new = !fiber.stack;
    if (is_new) {
      fiber.stack = static_cast<char *>(std::calloc(stack_bytes, 1));
      OTFLOW_IF_TSAN(fiber.sanitizer_state = __tsan_create_fiber(0));
    }
    OTFLOW_IF_ASAN(void *fake_stack;
                   __sanitizer_start_switch_fiber(&fake_stack, fiber.stack, stack_bytes));
    OTFLOW_IF_TSAN(__tsan_switch_to_fiber(fiber.sanitizer_state, __tsan_switch_to_fiber_no_sync));
    is_new ? start_fiber(fiber) : switch_context(host_context_, fiber.context);
    OTFLOW_IF_ASAN(__sanitizer_finish_switch_fiber(fake_stack, nullptr, nullptr));
  }

  OTFLOW_UNINSTRUMENTED void suspend_fiber(Fiber &fiber) {
    OTFLOW_IF_ASAN(void *fake_stack;
                   __sanitizer_start_switch_fiber(&fake_stack, host_stack_, host_stack_bytes_));
    OTFLOW_IF_TSAN(__tsan_switch_to_fiber(host_fiber_, __tsan_switch_to_fiber_no_sync));
    switch_context(fiber.context, host_context_);
    OTFLOW_IF_ASAN(__sanitizer_finish_switch_fiber(fake_stack, &host_stack_, &host_stack_bytes_));
  }

  // The main loop of a fiber, which runs the same thread index in successive blocks and launches.
  OTFLOW_UNINSTRUMENTED static void run_fiber() {
    FiberScheduler &self = get_instance();
    OTFLOW_IF_ASAN(
        __sanitizer_finish_switch_fiber(nullptr, &self.host_stack_, &self.host_stack_bytes_));
    for (Fiber &fiber = self.get_current_fiber();; self.suspend_fiber(fiber)) {
      fiber.is_finished = false;
      OTFLOW_IF_TSAN(__tsan_acquire(&self.launch_token_));
      if (self.shared_bytes_) {
        self.wait_at_barrier();
        if (self.thread_index == 0) {
          Arena::clear_redzones(self.shared_memory, self.shared_bytes_);
          std::memset(self.shared_memory, 0xff, self.shared_bytes_);
        }
        self.wait_at_barrier();
      }
      self.entry_point_(self.kernel_);
      OTFLOW_IF_TSAN(__tsan_release(&self.completion_token_));
      fiber.is_finished = true;
    }
  }

  Fiber fibers_[2][max_threads]{};
  JumpBuffer host_context_{};
  void (*entry_point_)(const void *) = nullptr;
  const void *kernel_ = nullptr;
  std::size_t shared_bytes_ = 0;
  [[maybe_unused]] void *host_fiber_ = nullptr;
  [[maybe_unused]] const void *host_stack_ = nullptr;
  [[maybe_unused]] std::size_t host_stack_bytes_ = 0;
  // ThreadSanitizer identifies a synchronization object by its address.
  alignas(8) char barrier_tokens_[2][2]{}, launch_token_ = 0, completion_token_ = 0;
};

inline FiberScheduler scheduler;
inline FiberScheduler &FiberScheduler::get_instance() { return scheduler; }

OTFLOW_UNINSTRUMENTED inline int get_thread_index() { return scheduler.thread_index; }
inline int reload_thread_index() { return get_thread_index(); }
OTFLOW_UNINSTRUMENTED inline int get_block_index() { return scheduler.block_index; }
OTFLOW_UNINSTRUMENTED inline int get_block_count() { return scheduler.block_count; }
OTFLOW_UNINSTRUMENTED inline char *get_shared_memory() { return scheduler.shared_memory; }
inline void sync_threads() { scheduler.wait_at_barrier(); }

class Stream {
public:
  explicit Stream(Host &host) : host_(host) {
    if (const char *value = std::getenv("OTFLOW_EMULATED_SHARED_BYTES"))
      max_shared_bytes = std::atoi(value);
  }

  int multiprocessor_count = 132;
  std::size_t max_shared_bytes = 227 * 1024;

  void *allocate(std::size_t bytes) { return std::memset(host_.allocate(bytes), 0xff, bytes); }

  template <int Threads, class Kernel>
  void launch_kernel(const Kernel &kernel, int block_count, std::size_t shared_bytes) {
    static_assert(Threads <= FiberScheduler::max_threads);
    if (block_count < 1 || shared_bytes > max_shared_bytes)
      throw std::runtime_error(
          "emulator: invalid launch: block_count=" + std::to_string(block_count) +
          ", shared_bytes=" + std::to_string(shared_bytes));
    scheduler.run_grid([](const void *erased) { (*static_cast<const Kernel *>(erased))(); },
                       &kernel, block_count, Threads, shared_bytes);
  }

private:
  Host &host_;
};

} // namespace otflow::OTFLOW_TARGET
