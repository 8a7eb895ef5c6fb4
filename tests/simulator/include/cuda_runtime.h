// As much of CUDA as csrc/cuda uses, for the host compiler.
#pragma once

#include <math.h>
#include <string.h>

#include <cstdint>

#include "../simulator.h"

#define CUDART_VERSION 13000

#define __global__
#define __device__
#define __host__
#define __launch_bounds__(...)
// Only `extern __shared__` is allowed, which memory.cpp defines.
#define __shared__

#define threadIdx simulator::thread_index()
#define blockIdx simulator::block_index()
#define gridDim simulator::grid_size()

#define __syncthreads() simulator::barrier({__FILE__, __LINE__})
#define __shfl_down_sync(mask, value, distance) \
  simulator::shuffle_down({__FILE__, __LINE__}, mask, value, distance)

using dim3 = simulator::Dim3;

struct alignas(16) uint4 {
  unsigned x, y, z, w;
};

// Volatile keeps each as one access of 16 bytes, whose alignment is then checked.
inline uint4 __ldg(const uint4* address) {
  simulator::check_read_only(address);
  using Wide = __attribute__((may_alias)) unsigned __int128;
  const unsigned __int128 bits = *reinterpret_cast<const volatile Wide*>(address);
  uint4 value;
  memcpy(&value, &bits, sizeof value);
  return value;
}

inline void __stwb(uint4* address, uint4 value) {
  using Wide = __attribute__((may_alias)) unsigned __int128;
  unsigned __int128 bits;
  memcpy(&bits, &value, sizeof bits);
  *reinterpret_cast<volatile Wide*>(address) = bits;
}

inline int __popc(unsigned bits) { return __builtin_popcount(bits); }

using cudaStream_t = struct CUstream_st*;

enum cudaError_t {
  cudaSuccess = 0,
  cudaErrorInsufficientDriver = 35,
  cudaErrorUnsupportedPtxVersion = 222,
  cudaErrorLaunchFailure = 719,
};

const char* cudaGetErrorString(cudaError_t status);
cudaError_t cudaDriverGetVersion(int* version);
cudaError_t cudaSetDevice(int device);

template <class Plan>
cudaError_t cudaLaunchKernel(void (*kernel)(Plan), dim3 grid, dim3 block, void** arguments,
                             size_t shared_bytes, cudaStream_t stream) {
  const auto call = [](void* function, const void* argument) {
    reinterpret_cast<void (*)(Plan)>(function)(*static_cast<const Plan*>(argument));
  };
  const simulator::Kernel bound{call, reinterpret_cast<void*>(kernel), arguments[0], sizeof(Plan)};
  return cudaError_t(simulator::launch(bound, grid, block, shared_bytes, stream));
}
