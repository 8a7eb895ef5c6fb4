// Stands in for the real file, with one mistake for each value of `rows`: see test_simulator.py.
#include "cuda/block.cuh"
#include "cuda/pack.cuh"
#include "kernels.h"

namespace ddpnorm {
namespace cuda {

enum Mistake {
  kNone = 1,
  kDivergentBarrier,
  kEarlyReturn,
  kDivergentShuffle,
  kMisaligned,
  kPastTheEnd,
  kPastSharedMemory,
  kUnwrittenSharedMemory,
  kRaceInABlock,
  kRaceBetweenBlocks,
  kWriteToInput,
  kCachedReadOfOutput,
  kUnwrittenOutput,
  kEmptyGrid,
  kTallGrid,
  kTooMuchSharedMemory,
};

// Without a mistake, block b writes  weight[b * kThreads + t + 1]  to thread t's output, in a ring.
__global__ void faulty_kernel(const SpectralNormBackward p) {
  const int thread = threadIdx.x, index = blockIdx.x * kThreads + thread;
  float* const input = elements<float>(p.weight);
  float* const output = elements<float>(p.grad_weight);
  const auto makes = [&](Mistake mistake) { return p.rows == mistake && thread == 7; };

  if (makes(kEarlyReturn)) return;
  if (makes(kDivergentBarrier)) __syncthreads();
  if (makes(kDivergentShuffle)) shuffle_down(thread, 1);
  if (makes(kMisaligned)) __ldg(reinterpret_cast<const Pack*>(input + 1));
  if (makes(kCachedReadOfOutput)) __ldg(reinterpret_cast<const Pack*>(output));
  if (makes(kPastTheEnd)) output[p.inner] = 0;
  if (makes(kPastSharedMemory)) shared<float>()[kThreads] = 0;
  if (makes(kWriteToInput)) input[index] = 0;
  if (!makes(kUnwrittenSharedMemory)) shared<float>()[thread] = input[index];
  __syncthreads();
  if (makes(kRaceInABlock)) shared<float>()[thread] = 0;
  if (!makes(kUnwrittenOutput)) output[index] = shared<float>()[(thread + 1) % kThreads];
  if (makes(kRaceBetweenBlocks)) output[thread] = 0;
}

}  // namespace cuda

void run(List<SpectralNormBackward> layers, const Launch& launch) {
  using namespace cuda;
  const SpectralNormBackward& p = *layers.items;
  const DeviceGuard guard(launch.device);
  const dim3 grid(p.rows == kEmptyGrid ? 0 : p.inner / kThreads, p.rows == kTallGrid ? 65536 : 1);
  const size_t bytes = sizeof(float) * kThreads * (p.rows == kTooMuchSharedMemory ? 49 : 1);
  start(faulty_kernel, grid, bytes, p, launch);
}

}  // namespace ddpnorm
