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

// A vector rather than a struct, so that each access stays whole and has its alignment checked.
using uint4 = unsigned __attribute__((vector_size(16)));

template <class T>
T __ldg(const T* address) {
  simulator::check_read_only(address);
  return *static_cast<const volatile T*>(address);
}

inline float __fdividef(float a, float b) { return b > 0x1p126f ? 0 : a / b; }
inline double rsqrt(double value) { return 1 / sqrt(value); }

inline int __popc(unsigned bits) { return __builtin_popcount(bits); }

using cudaStream_t = struct CUstream_st*;

enum cudaError_t {
  cudaSuccess = 0,
  cudaErrorInsufficientDriver = 35,
  cudaErrorUnsupportedPtxVersion = 222,
  cudaErrorLaunchFailure = 719,
};

enum cudaDeviceAttr { cudaDevAttrMultiProcessorCount = 16 };
enum cudaMemcpyKind { cudaMemcpyDeviceToDevice = 3 };

const char* cudaGetErrorString(cudaError_t status);
cudaError_t cudaDriverGetVersion(int* version);
cudaError_t cudaSetDevice(int device);
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int device);
cudaError_t cudaMemcpyAsync(void* target, const void* source, size_t bytes, cudaMemcpyKind kind,
                            cudaStream_t stream);

template <class Plan>
cudaError_t cudaLaunchKernel(void (*kernel)(Plan), dim3 grid, dim3 block, void** arguments,
                             size_t shared_bytes, cudaStream_t stream) {
  const auto call = [](void* function, const void* argument) {
    reinterpret_cast<void (*)(Plan)>(function)(*static_cast<const Plan*>(argument));
  };
  const simulator::Kernel bound{call, reinterpret_cast<void*>(kernel), arguments[0], sizeof(Plan)};
  return cudaError_t(simulator::launch(bound, grid, block, shared_bytes, stream));
}
