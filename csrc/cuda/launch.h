// Starts a kernel on the caller's stream. Each run() first makes the caller's device current.
#pragma once

#include <cuda_runtime.h>

#include "common.h"

namespace ddpnorm::cuda {

constexpr int kThreads = 256;  // in every block
// Allows 128 registers a thread. Left to itself, ptxas spills some to fit in a third block.
constexpr int kResidentBlocks = 2;

// Throws if `status` is a failure.
void check(cudaError_t status);

// Makes a device current, then puts back the thread's own context, or its lack of one. Going back
// with cudaSetDevice would create a context, and so leave one on GPU 0 for every rank.
class DeviceGuard {
 public:
  explicit DeviceGuard(int device);
  ~DeviceGuard();
  DeviceGuard(const DeviceGuard&) = delete;
  DeviceGuard& operator=(const DeviceGuard&) = delete;

  // How many blocks the device is sure to run at once.
  int slots() const { return multiprocessors_ * kResidentBlocks; }

 private:
  int multiprocessors_ = 0;
  void* previous_context_ = nullptr;
};

template <class Plan>
void start(void (*kernel)(Plan), dim3 grid, size_t shared_bytes, Plan plan, const Launch& launch) {
  void* arguments[] = {&plan};
  check(cudaLaunchKernel(kernel, grid, dim3(kThreads), arguments, shared_bytes,
                         static_cast<cudaStream_t>(launch.stream)));
}

}  // namespace ddpnorm::cuda
