// What a block's threads do together. All of them must call each function, in the same order.
//
// Reductions have a fixed shape, so they are deterministic. `a + b` combines two values.
#pragma once

#include "grid.h"
#include "numbers.cuh"

namespace ddpnorm::cuda {

// The functions here share the start of shared memory, and leave it free when they return.
extern __shared__ uint4 shared_memory[];

template <class T>
__device__ T* shared() {
  return reinterpret_cast<T*>(shared_memory);
}

constexpr int kWarp = 32;

// Whether this is the first thread of a one-dimensional grid.
__device__ inline bool is_first_thread() { return blockIdx.x == 0 && threadIdx.x == 0; }

template <class T>
__device__ T shuffle_down(const T& value, int distance) {
  constexpr int kWords = sizeof(T) / sizeof(unsigned);
  auto words = bit_cast<Registers<unsigned, kWords>>(value);
#pragma unroll
  for (int i = 0; i < kWords; ++i) words[i] = __shfl_down_sync(~0u, words[i], distance);
  return bit_cast<T>(words);
}

// Thread t < width gets the total of threads t, t + width, and so on. `width` is a power of two.
// Takes kThreads values of shared memory.
template <class T>
__device__ T reduce(T value, int width) {
  const int thread = threadIdx.x;
  for (int distance = kWarp / 2; distance >= width; distance /= 2) {
    value = value + shuffle_down(value, distance);
  }
  if (thread % kWarp < width) shared<T>()[thread] = value;
  __syncthreads();
  if (thread < width) {
    const int stride = width > kWarp ? width : kWarp;
#pragma unroll 1
    for (int i = thread + stride; i < kThreads; i += stride) value = value + shared<T>()[i];
  }
  __syncthreads();
  return value;
}

// The same for several values a thread: thread t < width * kCount gets the total of value
// t % kCount of threads t / kCount, t / kCount + width, and so on. Takes kCount times the memory.
template <class T, int kCount>
__device__ T reduce(const Registers<T, kCount>& values, int width) {
  T total = values[0];
  if constexpr (kCount > 1) {
    shared<Registers<T, kCount>>()[threadIdx.x] = values;
    __syncthreads();
    total = shared<T>()[threadIdx.x];
#pragma unroll 1
    for (int i = 1; i < kCount; ++i) total = total + shared<T>()[threadIdx.x + i * kThreads];
    // No barrier: the next write is to an entry that only this thread has just read.
  }
  return reduce(total, width * kCount);
}

// The way back: each thread gets the values of the threads that got its totals.
template <int kCount, class T>
__device__ Registers<T, kCount> spread(const T& value, int width) {
  const int thread = threadIdx.x;
  if (thread < width * kCount) shared<T>()[thread] = value;
  __syncthreads();
  const auto values = shared<Registers<T, kCount>>()[thread & (width - 1)];
  __syncthreads();
  return values;
}

// Every thread gets the total of all.
template <class T>
__device__ T all_reduce(const T& value) {
  return spread<1>(reduce(value, 1), 1)[0];
}

// How a small launch adds up the rows of a table. A block takes `width` of its columns.
struct RowMerge {
  __host__ __device__ RowMerge(int64_t rows, int64_t columns)
      : rows(rows), columns(columns), width(kThreads / threads_for(ceil_div(rows, 2))) {}

  unsigned blocks() const { return unsigned(ceil_div(columns, width)); }
  __device__ int64_t column() const { return int64_t{blockIdx.x} * width + threadIdx.x % width; }
  // Whether `reduce(..., width)` leaves a column's total in this thread.
  __device__ bool owns() const { return int(threadIdx.x) < width && column() < columns; }

  // Calls `body(row, column)` for this thread's share.
  template <class Body>
  __device__ void for_each_row(Body body) const {
    if (column() >= columns) return;
#pragma unroll 2
    for (int64_t row = threadIdx.x / width; row < rows; row += kThreads / width)
      body(row, column());
  }

  int64_t rows, columns;
  int width;
};

}  // namespace ddpnorm::cuda
