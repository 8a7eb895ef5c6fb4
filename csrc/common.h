// What every kernel is given: untyped arrays, and where to run.
#pragma once

#include <cstddef>
#include <cstdint>

// For functions that both modules use. They are static too, because the CPU module compiles each
// for several instruction sets.
#ifdef __CUDACC__
#define DDPNORM_HOST_DEVICE __host__ __device__
#else
#define DDPNORM_HOST_DEVICE
#endif

namespace ddpnorm {

enum class DType : int32_t { kFloat32, kFloat64, kBFloat16, kFloat16, kInt64, kBool };

// A dense array, aligned to its element, or to 16 bytes if it is an output that torch has just
// allocated. Null when absent, or when empty.
struct Array {
  void* data = nullptr;
  DType dtype = DType::kFloat32;
};

template <class Item>
struct List {
  const Item* begin() const { return items; }
  const Item* end() const { return items + size; }

  const Item* items;
  size_t size;
};

struct NeedsScratch {
  size_t bytes;
};

// On the CPU, fewer elements than this are not worth sharing out.
constexpr int64_t kFewestForThreads = 32768;

struct Launch {
  // A kernel may ask once, and before it starts anything: if there is too little, it is run again.
  void* scratch(size_t bytes) const {
    if (bytes > scratch_bytes) throw NeedsScratch{bytes};
    return scratch_memory.data;
  }

  // CPU
  int threads = 1;
  int instruction_set = 0;  // an index into targets()

  // CUDA
  int device = 0;
  void* stream = nullptr;
  // Uninitialized device memory from torch's allocator, which orders its reuse on `stream`.
  Array scratch_memory;
  size_t scratch_bytes = 0;
};

}  // namespace ddpnorm
