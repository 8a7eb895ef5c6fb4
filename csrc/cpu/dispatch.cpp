// Sends each call to the kernels of the instruction set that it asks for.
#include <stdexcept>

#ifdef __linux__
#include <sys/mman.h>
#endif

#define DDPNORM_ISA baseline
#include "entry_points.h"
#undef DDPNORM_ISA
#define DDPNORM_ISA avx2
#include "entry_points.h"
#undef DDPNORM_ISA
#define DDPNORM_ISA avx512
#include "entry_points.h"

namespace ddpnorm {

std::vector<std::string> targets() {
  std::vector<std::string> names = {"baseline"};
#ifdef __x86_64__
  // Every processor with the first two has F16C, which older compilers can't ask about.
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return names;
  names.push_back("avx2");
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
    names.push_back("avx512");
  }
#endif
  return names;
}

bool is_brief(int64_t elements) { return elements < kFewestForThreads; }

template <class Parameters>
static void dispatch(const Parameters& p, const Launch& launch) {
  static const int supported = targets().size();
  if (launch.instruction_set >= supported) {
    throw std::invalid_argument("this processor lacks the instruction set that was asked for");
  }
#ifdef __x86_64__
  if (launch.instruction_set == 2) return avx512::run(p, launch);
  if (launch.instruction_set == 1) return avx2::run(p, launch);
#endif
  baseline::run(p, launch);
}

// From 32 MB on, malloc maps new memory for each tensor, and faulting that in by small pages takes
// longer than a kernel's own work.
static void ask_for_huge_pages([[maybe_unused]] const Batch& batch,
                               [[maybe_unused]] const Array& output) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kFewestBytes = 32 << 20, kHugePage = 2 << 20;
  const int width = output.dtype == DType::kFloat64 ? 8 : has_16_bits(output.dtype) ? 2 : 4;
  const uintptr_t bytes = batch.samples * batch.channels * batch.spatial * width;
  if (!output.data || bytes < kFewestBytes) return;
  const uintptr_t start = reinterpret_cast<uintptr_t>(output.data);
  const uintptr_t first = (start + kHugePage - 1) / kHugePage * kHugePage;
  const uintptr_t end = (start + bytes) / kHugePage * kHugePage;
  madvise(reinterpret_cast<void*>(first), end - first, MADV_HUGEPAGE);  // only a hint
#endif
}

void run(List<SpectralNormForward> p, const Launch& launch) { dispatch(p, launch); }
void run(List<SpectralNormBackward> p, const Launch& launch) { dispatch(p, launch); }
void run(const BatchNormStatistics& p, const Launch& launch) { dispatch(p, launch); }
void run(const BatchNormGradientSums& p, const Launch& launch) { dispatch(p, launch); }

void run(const BatchNormNormalize& p, const Launch& launch) {
  ask_for_huge_pages(p, p.output);
  dispatch(p, launch);
}

void run(const BatchNormInputGradient& p, const Launch& launch) {
  ask_for_huge_pages(p, p.grad_input);
  ask_for_huge_pages(p, p.grad_residual);
  dispatch(p, launch);
}

}  // namespace ddpnorm
