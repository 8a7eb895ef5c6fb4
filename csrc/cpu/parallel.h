// Loops on torch's threads: this module and torch share one OpenMP runtime.
//
// Work is cut into tasks by its shape alone, and partial results are added in task order, so the
// number of threads never changes a bit.
#pragma once

#include <omp.h>

#include <algorithm>
#include <cstdint>

#include "common.h"

namespace ddpnorm::DDPNORM_ISA {

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

struct Range {
  int64_t begin, end;
  int64_t size() const { return end - begin; }
};

inline Range block(int64_t index, int64_t size, int64_t limit) {
  return {index * size, std::min((index + 1) * size, limit)};
}

// All threads or one, since OpenMP ends those that a smaller team leaves out.
inline int threads_for(int64_t elements, const Launch& launch) {
  return elements < kFewestForThreads ? 1 : launch.threads;
}

// A pass that follows another starts where that one ended, on data that is still in the cache.
enum class Order { kForward, kBackward };

// Each thread takes the same run of tasks in every call.
template <class Task>
void parallel_for(int64_t tasks, int threads, Order order, const Task& task) {
  const auto run = [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) task(order == Order::kForward ? i : begin + end - 1 - i);
  };
  if (threads == 1 || tasks <= 1) return run(0, tasks);
#pragma omp parallel num_threads(threads)
  {
    const int64_t team = omp_get_num_threads(), member = omp_get_thread_num();
    run(tasks * member / team, tasks * (member + 1) / team);
  }
}

}  // namespace ddpnorm::DDPNORM_ISA
