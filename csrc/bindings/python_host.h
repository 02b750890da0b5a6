// The kernels' `Host`: memory from the heap or from torch, and Python's signal handlers.
#pragma once

#include "bindings/tensors.h"

#include <new>

namespace otflow::bindings {

class PythonHost final : public Host {
public:
  // `config` is a `KernelConfig` of `_ops/kernel_call.py`.
  PythonHost(py::handle config, TensorScope &tensors) : tensors_(tensors) {
    thread_count = get_field<"thread_count", int>(config);
    device_index = get_field<"device_index", int>(config);
    stream = Pointer{get_field<"stream", std::uintptr_t>(config)};
  }

  void *allocate(std::size_t byte_count) override {
    if (tensors_.is_cpu()) {
      void *block = blocks_.emplace_back(::operator new(byte_count, alignment)).get();
      advise_huge_pages(block, byte_count);
      return block;
    }
    // torch's allocator orders the reuse of a block on its stream, and supports CUDA graphs.
    const py::gil_scoped_acquire gil;
    return tensors_.allocate_temporary({Index(byte_count / tensors_.get_item_size() + 1)}).data;
  }

  bool is_interrupted() override {
    const py::gil_scoped_acquire gil;
    if (!interruption_ && PyErr_CheckSignals() != 0)
      interruption_.emplace();
    return interruption_.has_value();
  }

  // Throws the exception of a signal handler, if one has cancelled the kernel.
  void throw_if_interrupted() const {
    if (interruption_)
      throw *interruption_;
  }

private:
  static constexpr std::align_val_t alignment{64};
  struct Deleter {
    void operator()(void *block) const { ::operator delete(block, alignment); }
  };

  TensorScope &tensors_;
  std::vector<std::unique_ptr<void, Deleter>> blocks_;
  std::optional<py::error_already_set> interruption_;
};

} // namespace otflow::bindings
