// A bump allocator for tiles. An arena with null base pointers only measures the required size.
#pragma once

#include "common/tile.h"

#if defined(__SANITIZE_ADDRESS__) && !defined(__CUDACC__)
#include <sanitizer/asan_interface.h>
#define OTFLOW_TILE_REDZONES
#endif

namespace otflow::OTFLOW_TARGET {

class Arena {
public:
  // A request is served from `shared` (CUDA shared memory) if it fits, and otherwise from `global`.
  OTFLOW_HOST_DEVICE explicit Arena(void *global = nullptr, void *shared = nullptr,
                                    std::size_t shared_capacity = 0)
      : global_(reinterpret_cast<std::uintptr_t>(global)),
        shared_(reinterpret_cast<std::uintptr_t>(shared)), shared_capacity_(shared_capacity) {}

  OTFLOW_HOST_DEVICE std::size_t get_global_bytes() const { return global_bytes_; }
  OTFLOW_HOST_DEVICE std::size_t get_shared_bytes() const { return shared_bytes_; }

  template <class T> OTFLOW_HOST_DEVICE T *allocate_array(Index count, bool may_be_shared = true) {
    const std::size_t bytes = std::size_t(count) * sizeof(T);
    const std::size_t padded_bytes = round_up(bytes + redzone_bytes, std::size_t(cache_line_bytes));
    const bool is_shared = may_be_shared && shared_bytes_ + padded_bytes <= shared_capacity_;
    const std::uintptr_t address = is_shared ? shared_ + shared_bytes_ : global_ + global_bytes_;
    (is_shared ? shared_bytes_ : global_bytes_) += padded_bytes;
#ifdef OTFLOW_TILE_REDZONES
    if (is_shared ? shared_ : global_)
      ASAN_POISON_MEMORY_REGION(reinterpret_cast<void *>(address + bytes), padded_bytes - bytes);
#endif
    return reinterpret_cast<T *>(address);
  }

  template <class T> OTFLOW_HOST_DEVICE T *allocate_global_array(Index count) {
    return allocate_array<T>(count, false);
  }

  // Allocates `tile_count` tiles, which all alias one tile unless `are_distinct`.
  template <class T>
  OTFLOW_HOST_DEVICE TileArray<T> allocate_tiles(int tile_count, int row_count, int column_count,
                                                 bool are_distinct = true) {
    int stride = pad_to_vector<T>(column_count);
    // With a stride that is a multiple of 512 bytes, the rows would map to a few cache sets.
    if (stride * sizeof(T) % 512 == 0 && stride > 0)
      stride += cache_line_bytes / sizeof(T);
    const Index tile_size = Index(row_count) * stride;
    return {
        {allocate_array<T>(tile_size * (are_distinct ? tile_count : min(tile_count, 1))), stride},
        are_distinct ? tile_size : 0};
  }

  template <class T> OTFLOW_HOST_DEVICE Tile<T> allocate_tile(int row_count, int column_count) {
    return allocate_tiles<T>(1, row_count, column_count).first;
  }

  // Allocates one row, as a tile that broadcasts it.
  template <class T> OTFLOW_HOST_DEVICE Tile<T> allocate_row(int column_count) {
    return {allocate_array<T>(pad_to_vector<T>(column_count)), 0};
  }

  // Must be called before a new arena reuses `memory`.
  static void clear_redzones([[maybe_unused]] void *memory, [[maybe_unused]] std::size_t bytes) {
#ifdef OTFLOW_TILE_REDZONES
    ASAN_UNPOISON_MEMORY_REGION(memory, bytes);
#endif
  }

private:
  static constexpr std::size_t cache_line_bytes = 64;
#ifdef OTFLOW_TILE_REDZONES
  // A poisoned gap lets AddressSanitizer detect an overflow from one allocation into the next.
  static constexpr std::size_t redzone_bytes = 64;
#else
  static constexpr std::size_t redzone_bytes = 0;
#endif

  std::uintptr_t global_, shared_;
  std::size_t shared_capacity_, global_bytes_ = 0, shared_bytes_ = 0;
};

// The workers' scratch memory, reused by the successive launches of a call.
class Workspace {
public:
  template <class Allocator> char *reserve(Allocator &allocator, std::size_t bytes) {
    if (bytes > capacity_) {
      memory_ = static_cast<char *>(allocator.allocate(bytes));
      capacity_ = bytes;
    }
    Arena::clear_redzones(memory_, capacity_);
    return memory_;
  }

private:
  char *memory_ = nullptr;
  std::size_t capacity_ = 0;
};

} // namespace otflow::OTFLOW_TARGET
