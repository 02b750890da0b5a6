// The cancellation of a kernel's threads on an interrupt.
#pragma once

#include "common/platform.h"

#include <atomic>
#include <chrono>

namespace otflow::OTFLOW_TARGET {

// Polls `Host::is_interrupted` from the calling thread every 100 ms, and publishes the result to
// the other threads.
class InterruptPoller {
public:
  explicit InterruptPoller(Host &host) : host_(host) {}

  bool is_interrupted() const { return is_interrupted_.load(std::memory_order_relaxed); }

  // Reading the clock costs as much as a small GEMM, so it is read every 2^24 multiply-adds.
  void report_work(Index multiply_adds) {
    if ((pending_multiply_adds_ += multiply_adds) < Index(1) << 24)
      return;
    pending_multiply_adds_ = 0;
    const auto now = Clock::now();
    if (next_poll_time_ != Clock::time_point{} && now < next_poll_time_)
      return;
    if (next_poll_time_ != Clock::time_point{} && host_.is_interrupted())
      is_interrupted_.store(true, std::memory_order_relaxed);
    next_poll_time_ = now + std::chrono::milliseconds(100);
  }

private:
  using Clock = std::chrono::steady_clock;
  Host &host_;
  Index pending_multiply_adds_ = 0;
  Clock::time_point next_poll_time_{}; // zero until the clock is first read
  alignas(64) std::atomic<bool> is_interrupted_{false};
};

} // namespace otflow::OTFLOW_TARGET
