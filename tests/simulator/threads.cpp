// Runs a block's threads as fibers. Each runs until it meets a barrier or a shuffle, or returns.
#undef _FORTIFY_SOURCE  // whose longjmp refuses to change stacks

#include <setjmp.h>
#include <sys/mman.h>
#include <ucontext.h>

#include <algorithm>
#include <cstdarg>
#include <cstdio>
#include <cstring>
#include <numeric>
#include <random>
#include <vector>

#include "machine.h"

namespace simulator {
namespace {

constexpr int kWarp = 32;
constexpr size_t kStackBytes = 128 * 1024, kGuardBytes = 64 * 1024;

enum class Stop { kBarrier, kShuffle, kReturn };

struct Fiber {
  jmp_buf start, resume;
  char* stack;
  bool started;
  Stop stop;
  Site site;
  unsigned offered, received;
  int distance;
};

Fiber fibers[kMostThreads];
jmp_buf scheduler, launch_exit;
const Kernel* kernel;
Settings settings;
Dim3 grid, block, this_block;
std::mt19937 random_order;
char fault_text[512];

Fiber& self() { return fibers[memory::running.thread]; }

// swapcontext makes a system call, so it only enters a new stack. The rest is done with longjmp.
void stop(Stop reason, Site site) {
  Fiber& fiber = self();
  fiber.stop = reason;
  fiber.site = site;
  if (!_setjmp(fiber.resume)) _longjmp(scheduler, 1);
}

void fiber_main() {
  if (!_setjmp(self().start)) _longjmp(scheduler, 1);
  kernel->call(kernel->function, kernel->argument);
  stop(Stop::kReturn, {"the end of the kernel", 0});
}

void create(int thread) {
  Fiber& fiber = fibers[thread];
  char* mapping = static_cast<char*>(
      mmap(nullptr, kGuardBytes + kStackBytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
  fiber.stack = mapping + kGuardBytes;
  mprotect(fiber.stack, kStackBytes, PROT_READ | PROT_WRITE);
  ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_sp = fiber.stack;
  context.uc_stack.ss_size = kStackBytes - thread % 64 * 320;  // or all would share a cache set
  makecontext(&context, fiber_main, 0);
  memory::running.thread = thread;
  if (!_setjmp(scheduler)) setcontext(&context);
}

void run_thread(int thread) {
  Fiber& fiber = fibers[thread];
  memory::running = {thread, reinterpret_cast<uintptr_t>(fiber.stack), kStackBytes};
  const bool started = fiber.started;
  fiber.started = true;
  if (!_setjmp(scheduler)) _longjmp(started ? fiber.resume : fiber.start, 1);
}

// All of `count` threads must have stopped at one place.
Stop common_stop(const Fiber* first, int count) {
  for (const Fiber* other = first + 1; other < first + count; ++other) {
    if (other->site.line != first->site.line || other->site.file != first->site.file) {
      threads::fault("divergent threads: %d is at %s:%d, and %d at %s:%d", int(first - fibers),
                     first->site.file, first->site.line, int(other - fibers), other->site.file,
                     other->site.line);
    }
  }
  return first->stop;
}

// A warp runs to its next barrier before another starts, as far ahead as a real one could get.
void run_warp(int warp) {
  Fiber* lanes = fibers + warp * kWarp;
  while (true) {
    // An odd stride from any start visits every lane.
    const unsigned start = random_order(), stride = random_order() | 1;
    for (unsigned i = 0; i < kWarp; ++i) run_thread(warp * kWarp + (start + i * stride) % kWarp);
    if (common_stop(lanes, kWarp) != Stop::kShuffle) return;
    for (int lane = 0; lane < kWarp; ++lane) {
      const int source = lane + lanes[lane].distance;
      lanes[lane].received = lanes[source < kWarp ? source : lane].offered;
    }
  }
}

void run_block() {
  int warps[kMostThreads / kWarp];
  const int warp_count = block.x / kWarp;
  std::iota(warps, warps + warp_count, 0);
  for (unsigned thread = 0; thread < block.x; ++thread) fibers[thread].started = false;
  memory::begin_block();
  while (true) {
    std::shuffle(warps, warps + warp_count, random_order);
    std::for_each(warps, warps + warp_count, run_warp);
    if (common_stop(fibers, block.x) == Stop::kReturn) return;
    memory::pass_barrier();
  }
}

}  // namespace

std::string threads::run(const Kernel& code, Dim3 grid_size, Dim3 block_size, size_t shared_bytes,
                         Settings chosen) {
  kernel = &code, grid = grid_size, block = block_size, settings = chosen;
  random_order.seed(settings.seed);
  for (unsigned thread = 0; thread < block.x; ++thread) {
    if (!fibers[thread].stack) create(thread);
  }
  std::vector<int64_t> order(int64_t(grid.x) * grid.y * grid.z);
  std::iota(order.rbegin(), order.rend(), 0);
  if (settings.last_blocks) order.resize(std::min<size_t>(order.size(), settings.last_blocks));
  std::shuffle(order.begin(), order.end(), random_order);

  fault_text[0] = 0;
  memory::begin_launch(code, shared_bytes, settings.last_blocks);
  if (!_setjmp(launch_exit)) {
    for (const int64_t index : order) {
      this_block = Dim3(index % grid.x, index / grid.x % grid.y, index / grid.x / grid.y);
      run_block();
    }
  }
  memory::running = {};
  return fault_text;
}

void threads::fault(const char* format, ...) {
  const int used =
      snprintf(fault_text, sizeof fault_text, "block (%d, %d), thread %d: ", this_block.x,
               this_block.y, memory::running.thread);
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(fault_text + used, sizeof fault_text - used, format, arguments);
  va_end(arguments);
  _longjmp(launch_exit, 1);
}

Dim3 thread_index() { return Dim3(memory::running.thread, 0, 0); }
Dim3 block_index() { return this_block; }
Dim3 grid_size() { return grid; }

void barrier(Site site) {
  if (site.line == settings.dropped_line && strstr(site.file, settings.dropped_file)) return;
  stop(Stop::kBarrier, site);
}

unsigned shuffle_down(Site site, unsigned mask, unsigned value, int distance) {
  if (mask != ~0u) threads::fault("only shuffles of a whole warp are simulated");
  self().offered = value;
  self().distance = distance;
  stop(Stop::kShuffle, site);
  return self().received;
}

}  // namespace simulator
