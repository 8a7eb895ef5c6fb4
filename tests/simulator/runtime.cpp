// The CUDA runtime and driver: contexts, launches and their log.
#include <dlfcn.h>

#include <cstring>
#include <vector>

#include "include/cuda_runtime.h"
#include "machine.h"

namespace simulator {
namespace {

// Python reads these through ctypes: keep device.py in step.
struct LaunchRecord {
  uint64_t kernel;  // its address in the module's file, or 0 for a copy
  uint64_t stream;
  int64_t device, grid_x, grid_y;
  Traffic traffic;
};

Settings settings;
std::vector<LaunchRecord> launches;
std::string last_fault;

// A context is its device's index plus one. As in CUDA, choosing a device creates its context.
thread_local intptr_t current_context;
uint64_t devices_with_context;

int get_context(void** context) {
  *context = reinterpret_cast<void*>(current_context);
  return 0;
}

int set_context(void* context) {
  current_context = reinterpret_cast<intptr_t>(context);
  return 0;
}

const char* illegal(const Kernel& kernel, Dim3 grid, Dim3 block, size_t shared_bytes) {
  if (!grid.x || !grid.y || !grid.z) return "illegal launch: an empty grid";
  if (grid.x > INT32_MAX || grid.y > 65535 || grid.z > 65535) return "illegal launch: a huge grid";
  if (!block.x || block.x > 1024) return "illegal launch: a block needs 1 to 1024 threads";
  if (shared_bytes > memory::kMostShared) return "illegal launch: too much shared memory";
  if (kernel.argument_bytes > 4096) return "illegal launch: too large an argument";
  if (block.x % 32 || block.y * block.z != 1) return "only rows of whole warps are simulated";
  return nullptr;
}

}  // namespace

int launch(const Kernel& kernel, Dim3 grid, Dim3 block, size_t shared_bytes, void* stream) {
  if (settings.launch_status) return settings.launch_status;
  const char* const refusal = illegal(kernel, grid, block, shared_bytes);
  last_fault = refusal ? refusal : threads::run(kernel, grid, block, shared_bytes, settings);
  if (!last_fault.empty()) return cudaErrorLaunchFailure;

  Dl_info module;
  dladdr(kernel.function, &module);
  launches.push_back({uintptr_t(kernel.function) - uintptr_t(module.dli_fbase), uintptr_t(stream),
                      current_context - 1, grid.x, grid.y, memory::traffic()});
  return cudaSuccess;
}

void* open_driver(const char*, int) { return &settings; }

void* driver_symbol(void*, const char* name) {
  if (!strcmp(name, "cuCtxGetCurrent")) return reinterpret_cast<void*>(get_context);
  if (!strcmp(name, "cuCtxSetCurrent")) return reinterpret_cast<void*>(set_context);
  return nullptr;
}

}  // namespace simulator

using namespace simulator;

const char* cudaGetErrorString(cudaError_t status) {
  return settings.launch_status ? "a simulated failure" : last_fault.c_str();
}

cudaError_t cudaDriverGetVersion(int* version) {
  *version = 12040;
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
  devices_with_context |= uint64_t{1} << device;
  current_context = device + 1;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr, int) {
  *value = settings.multiprocessors;
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* target, const void* source, size_t bytes, cudaMemcpyKind,
                            cudaStream_t stream) {
  last_fault = "a copy out of bounds";
  if (!memory::copy(target, source, bytes)) return cudaErrorLaunchFailure;
  const Traffic traffic{int64_t(bytes), int64_t(bytes)};
  launches.push_back({0, uintptr_t(stream), current_context - 1, 0, 0, traffic});
  return cudaSuccess;
}

#pragma GCC visibility push(default)
extern "C" {

Settings* simulator_settings() { return &settings; }

// Moves the oldest launch of the log into `record`. Returns false if there is none.
bool simulator_take_launch(LaunchRecord* record) {
  if (launches.empty()) return false;
  *record = launches.front();
  launches.erase(launches.begin());
  return true;
}

// Makes `device` this thread's, or none for -1, and forgets every other context.
void simulator_reset_contexts(int device) {
  current_context = device + 1;
  devices_with_context = device < 0 ? 0 : uint64_t{1} << device;
}

int simulator_current_device() { return current_context - 1; }
uint64_t simulator_devices_with_context() { return devices_with_context; }
}
#pragma GCC visibility pop
