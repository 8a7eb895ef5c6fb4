#include "launch.h"

#include <dlfcn.h>

#include <sstream>
#include <stdexcept>

#include "kernels.h"

namespace ddpnorm {
namespace cuda {
namespace {

// Looked up rather than linked, so that the module builds and imports where there is no driver.
struct Driver {
  Driver() {
    void* library = dlopen("libcuda.so.1", RTLD_NOW);
    if (!library) throw std::runtime_error("the NVIDIA driver, libcuda.so.1, can't be loaded");
    get_context = reinterpret_cast<decltype(get_context)>(dlsym(library, "cuCtxGetCurrent"));
    set_context = reinterpret_cast<decltype(set_context)>(dlsym(library, "cuCtxSetCurrent"));
    if (!get_context || !set_context) throw std::runtime_error("libcuda.so.1 is not a driver");
  }

  int (*get_context)(void**);
  int (*set_context)(void*);
};

const Driver& driver() {
  static const Driver instance;
  return instance;
}

std::string release(int version) {
  return std::to_string(version / 1000) + "." + std::to_string(version % 1000 / 10);
}

}  // namespace

void check(cudaError_t status) {
  if (status == cudaSuccess) return;
  std::string message = std::string("CUDA error: ") + cudaGetErrorString(status);
  if (status == cudaErrorInsufficientDriver || status == cudaErrorUnsupportedPtxVersion) {
    int supported = 0;
    cudaDriverGetVersion(&supported);
    message += " (the kernels were built with CUDA " + release(CUDART_VERSION) +
               ", and the driver supports " + release(supported) +
               "; update the driver, or reinstall with an older nvcc)";
  }
  throw std::runtime_error(message);
}

DeviceGuard::DeviceGuard(int device) {
  driver().get_context(&previous_context_);  // fails only before the driver has any context
  check(cudaDeviceGetAttribute(&multiprocessors_, cudaDevAttrMultiProcessorCount, device));
  check(cudaSetDevice(device));
}

DeviceGuard::~DeviceGuard() { driver().set_context(previous_context_); }

}  // namespace cuda

std::vector<std::string> targets() {
  std::vector<std::string> names;
  std::istringstream built(DDPNORM_ARCHITECTURES);
  for (std::string name; std::getline(built, name, '+');) names.push_back(name);
  return names;
}

bool is_brief(int64_t) { return false; }  // a launch may wait for room in its queue

}  // namespace ddpnorm
