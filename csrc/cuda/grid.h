// The arithmetic of sharing work among blocks.
#pragma once

#include "launch.h"

namespace ddpnorm::cuda {

__host__ __device__ constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
__host__ __device__ constexpr int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }
__host__ __device__ constexpr int64_t larger(int64_t a, int64_t b) { return a < b ? b : a; }

// The least power of two that holds `count`, up to a block's threads.
__host__ __device__ constexpr int threads_for(int64_t count) {
  int threads = 1;
  while (threads < count && threads < kThreads) threads *= 2;
  return threads;
}

// Blocks that all run at once, and take equal shares of `tasks` in turn. A block for each task
// could leave a last wave too small to keep the memory busy.
__host__ __device__ constexpr int one_wave(int64_t tasks, int64_t slots) {
  return int(ceil_div(tasks, ceil_div(tasks, slots)));
}

// A pass that follows another starts where that one ended, on data that is still in the L2 cache.
enum class Order { kForward, kBackward };

}  // namespace ddpnorm::cuda
