// Checks and counts every load and store of a kernel.
//
// The kernels are compiled with -fsanitize=thread, which calls a hook before each access. These are
// the hooks; the sanitizer's own library is not linked.
#include <link.h>
#include <sys/mman.h>

#include <cstring>
#include <utility>
#include <vector>

#include "include/cuda_runtime.h"
#include "machine.h"

namespace ddpnorm::cuda {
uint4 shared_memory[simulator::memory::kMostShared / sizeof(uint4)];
}

namespace simulator::memory {

Running running;

namespace {

// Time moves on at each barrier and each block. A launch's blocks could really run in any order, so
// only a barrier of one block, or the end of a launch, orders two accesses.
uint64_t now, block_start, launch_start;

constexpr int kSeveralThreads = 0xffff;

struct Access {
  uint64_t time : 48, thread : 16;

  bool races_with_this_thread() const {
    return time == now ? thread != uint64_t(running.thread)
                       : time >= launch_start && time < block_start;
  }
};

struct History {
  Access write, read;
};

// Keep device.py in step.
enum class Role : int { kInput, kOutput, kState, kScratch };

struct Region {
  char name[32];
  uintptr_t start;
  size_t bytes;
  int unit_shift;  // log2 of the bytes that share a History
  Role role;
  History* history;
  std::vector<uintptr_t> last_reads;  // of an input, by each thread of this block

  bool holds(uintptr_t address, size_t size) const {
    return address - start < bytes && address - start + size <= bytes;
  }
  size_t units() const { return (bytes + (1 << unit_shift) - 1) >> unit_shift; }
};

std::vector<Region> regions;
History shared_history[kMostShared / 4];
Region shared{"shared memory",
              reinterpret_cast<uintptr_t>(ddpnorm::cuda::shared_memory),
              0,
              2,
              Role::kScratch,
              shared_history};
const Kernel* kernel;
bool unwritten_allowed;
Traffic counted;

void track(const Region& region, uintptr_t address, size_t size, bool writes) {
  const size_t offset = address - region.start;
  History* history = region.history + (offset >> region.unit_shift);
  History* const last = region.history + ((offset + size - 1) >> region.unit_shift);
  for (; history <= last; ++history) {
    if (history->write.races_with_this_thread() ||
        (writes && history->read.races_with_this_thread())) {
      threads::fault("race on %s, at byte %zu", region.name, offset);
    }
    if (writes) {
      history->write = {now, uint64_t(running.thread)};
      continue;
    }
    if (!history->write.time && region.role != Role::kState && !unwritten_allowed) {
      threads::fault("read of unwritten %s, at byte %zu", region.name, offset);
    }
    // Keep a read that this thread's own write would race with.
    if (!history->read.races_with_this_thread()) {
      history->read = {now, uint64_t(running.thread)};
    } else if (history->read.time == now) {
      history->read.thread = kSeveralThreads;
    }
  }
}

// The compiler keeps some constants in the module's read-only segments.
bool is_constant(uintptr_t address) {
  const auto holds = [](dl_phdr_info* module, size_t, void* address) {
    bool is_this_module = false, is_read_only = false;
    for (const auto* part = module->dlpi_phdr; part < module->dlpi_phdr + module->dlpi_phnum;
         ++part) {
      const auto within = [&](const void* pointer) {
        const uintptr_t start = module->dlpi_addr + part->p_vaddr;
        return part->p_type == PT_LOAD && uintptr_t(pointer) - start < part->p_memsz;
      };
      is_this_module |= within(&running);
      is_read_only |= within(address) && !(part->p_flags & PF_W);
    }
    return int(is_this_module && is_read_only);
  };
  return dl_iterate_phdr(holds, reinterpret_cast<void*>(address));
}

[[gnu::noinline]] void check(uintptr_t address, size_t size, size_t alignment, bool writes) {
  const char* const verb = writes ? "write" : "read";
  if (address % alignment) threads::fault("misaligned %s of %zu bytes", verb, size);
  if (shared.holds(address, size)) return track(shared, address, size, writes);

  for (Region& region : regions) {
    if (!region.holds(address, size)) continue;
    const bool is_input = region.role == Role::kInput;
    if (is_input && writes) threads::fault("write to the input %s", region.name);
    if (!is_input) {
      track(region, address, size, writes);
    } else if (address < std::exchange(region.last_reads[running.thread], address)) {
      counted.backward += size;
    }
    (writes ? counted.written : counted.read) += size;
    if (size == 16) counted.wide += size;
    return;
  }

  if (!writes && is_constant(address)) return;
  threads::fault("%s of %zu bytes out of bounds", verb, size);
}

inline void access(void* pointer, size_t size, size_t alignment, bool writes) {
  const auto address = reinterpret_cast<uintptr_t>(pointer);
  if (address - running.stack < running.stack_bytes || running.thread < 0) return;
  if (!writes && address - uintptr_t(kernel->argument) < kernel->argument_bytes) return;
  check(address, size, alignment, writes);
}

}  // namespace

void begin_launch(const Kernel& code, size_t shared_bytes, bool allow_unwritten) {
  kernel = &code;
  shared.bytes = shared_bytes;
  unwritten_allowed = allow_unwritten;
  launch_start = ++now;
  counted = {};
}

void begin_block() {
  block_start = ++now;
  memset(ddpnorm::cuda::shared_memory, 0xff, shared.bytes);  // NaN in every floating type
  memset(shared_history, 0, shared.units() * sizeof(History));
  for (Region& region : regions) region.last_reads.assign(kMostThreads, 0);
}

void pass_barrier() { ++now, ++counted.barriers; }

Traffic traffic() { return counted; }

bool copy(void* target, const void* source, size_t bytes) {
  const Region *to = nullptr, *from = nullptr;
  for (const Region& region : regions) {
    if (region.holds(uintptr_t(target), bytes) && region.role == Role::kScratch) to = &region;
    if (region.holds(uintptr_t(source), bytes)) from = &region;
  }
  if (!to || !from) return false;
  memcpy(target, source, bytes);
  History* const first = to->history + ((uintptr_t(target) - to->start) >> to->unit_shift);
  std::fill_n(first, bytes >> to->unit_shift, History{{++now, 0}, {}});
  return true;
}

}  // namespace simulator::memory

using namespace simulator::memory;

void simulator::check_read_only(const void* address) {
  for (const Region& region : regions) {
    if (!region.holds(uintptr_t(address), 1) || region.role == Role::kInput) continue;
    const History& history =
        region.history[(uintptr_t(address) - region.start) >> region.unit_shift];
    if (region.role != Role::kScratch || history.write.time >= launch_start) {
      threads::fault("__ldg from %s, which is not read-only", region.name);
    }
  }
}

#pragma GCC visibility push(default)
extern "C" {

// Lets kernels use an array until simulator_release.
void simulator_admit(const char* name, uintptr_t start, size_t bytes, int unit_bytes, int role) {
  if (!bytes) return;
  Region region{"", start, bytes, __builtin_ctz(unit_bytes), Role(role), nullptr};
  strncpy(region.name, name, sizeof region.name - 1);
  if (region.role != Role::kInput) {
    region.history = static_cast<History*>(
        mmap(nullptr, region.units() * sizeof(History), PROT_READ | PROT_WRITE,
             MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
    // Only a few blocks are ever run on so large an array, and they touch scattered pages.
    if (bytes >> 30) madvise(region.history, region.units() * sizeof(History), MADV_NOHUGEPAGE);
  }
  regions.push_back(region);
}

// The name of an output with an element that no launch has written, or null.
const char* simulator_incomplete_output() {
  for (const Region& region : regions) {
    for (size_t i = 0; region.role == Role::kOutput && i < region.units(); ++i) {
      if (!region.history[i].write.time) return region.name;
    }
  }
  return nullptr;
}

void simulator_release() {
  for (const Region& region : regions) {
    if (region.history) munmap(region.history, region.units() * sizeof(History));
  }
  regions.clear();
}
}
#pragma GCC visibility pop

extern "C" {

#define HOOKS(size)                                                          \
  void __tsan_read##size(void* at) { access(at, size, size, false); }        \
  void __tsan_write##size(void* at) { access(at, size, size, true); }        \
  void __tsan_unaligned_read##size(void* at) { access(at, size, 1, false); } \
  void __tsan_unaligned_write##size(void* at) { access(at, size, 1, true); }
HOOKS(1)
HOOKS(2)
HOOKS(4)
HOOKS(8)
HOOKS(16)

void __tsan_read_range(void* at, size_t size) { access(at, size, 1, false); }
void __tsan_write_range(void* at, size_t size) { access(at, size, 1, true); }
void __tsan_init() {}
void __tsan_vptr_update(void*, void*) {}
}
