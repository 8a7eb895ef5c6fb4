// What the parts of the simulator know of each other.
#pragma once

#include <cstdint>
#include <string>

#include "simulator.h"

namespace simulator {

// Python sets these through ctypes: keep device.py in step.
struct Settings {
  uint64_t seed;
  int64_t last_blocks;  // if not 0, the other blocks are skipped, and unwritten memory may be read
  int32_t launch_status;  // if not 0, every launch fails with it
  int32_t dropped_line;   // the barrier at this line of `dropped_file` does nothing
  const char* dropped_file;
  int32_t multiprocessors;
};

struct Traffic {
  int64_t read, written;  // bytes of tensors and scratch
  int64_t wide;           // of those, bytes that moved 16 at a time
  int64_t backward;       // bytes of inputs that lie before the same thread's last read there
  int64_t barriers;       // that blocks passed
};

constexpr int kMostThreads = 1024;

namespace threads {

// Runs the grid. Returns the first fault, or an empty string.
std::string run(const Kernel& kernel, Dim3 grid, Dim3 block, size_t shared_bytes,
                Settings settings);

// Abandons the launch from within one of its threads.
[[noreturn]] void fault(const char* format, ...) __attribute__((format(printf, 1, 2)));

}  // namespace threads

namespace memory {

constexpr size_t kMostShared = 48 * 1024;  // without opting in to more

// The thread that is running, or -1 while the host is, and its stack.
struct Running {
  int thread = -1;
  uintptr_t stack = 0;
  size_t stack_bytes = 0;
};
extern Running running;

void begin_launch(const Kernel& kernel, size_t shared_bytes, bool allow_unwritten);
void begin_block();
void pass_barrier();
Traffic traffic();

// The host's copy into scratch memory. Returns false if either end is out of bounds.
bool copy(void* target, const void* source, size_t bytes);

}  // namespace memory
}  // namespace simulator
