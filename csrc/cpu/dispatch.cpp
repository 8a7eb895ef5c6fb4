// Sends each call to the kernels of the instruction set that it asks for.
#include <stdexcept>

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

void run(List<SpectralNormForward> p, const Launch& launch) { dispatch(p, launch); }
void run(List<SpectralNormBackward> p, const Launch& launch) { dispatch(p, launch); }
void run(const BatchNormStatistics& p, const Launch& launch) { dispatch(p, launch); }
void run(const BatchNormNormalize& p, const Launch& launch) { dispatch(p, launch); }
void run(const BatchNormGradientSums& p, const Launch& launch) { dispatch(p, launch); }
void run(const BatchNormInputGradient& p, const Launch& launch) { dispatch(p, launch); }

}  // namespace ddpnorm
