// What simulated CUDA code calls, through the headers in include/.
#pragma once

#include <cstddef>

namespace simulator {

struct Dim3 {
  constexpr Dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}

  unsigned x, y, z;
};

// A place in the source.
struct Site {
  const char* file;
  int line;
};

struct Kernel {
  void (*call)(void* function, const void* argument);
  void* function;
  const void* argument;
  size_t argument_bytes;
};

// Runs every block before it returns a cudaError_t.
int launch(const Kernel& kernel, Dim3 grid, Dim3 block, size_t shared_bytes, void* stream);

Dim3 thread_index();
Dim3 block_index();
Dim3 grid_size();
void barrier(Site site);
unsigned shuffle_down(Site site, unsigned mask, unsigned value, int distance);
void check_read_only(const void* address);

void* open_driver(const char* name, int flags);
void* driver_symbol(void* library, const char* name);

}  // namespace simulator
