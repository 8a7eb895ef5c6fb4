// Keeps running statistics of 16 bits moving. The reference backend does the same.
#pragma once

#include <cmath>

#include "common.h"

namespace ddpnorm {

DDPNORM_HOST_DEVICE static constexpr bool has_16_bits(DType dtype) {
  return dtype == DType::kBFloat16 || dtype == DType::kFloat16;
}

// The value to store, for a statistic that should move from `old` to `next`.
//
// A step of under half the type's spacing would be rounded away in every batch. It becomes a whole
// spacing instead, in a matching share of the batches. Their count picks which, so that all ranks
// pick the same ones. With a count of 0, the step's own low digits do.
DDPNORM_HOST_DEVICE static inline double dithered(DType dtype, double old, double next,
                                                  int64_t batches) {
  if (!has_16_bits(dtype)) return next;
  const bool is_half = dtype == DType::kFloat16;
  const int exponent = ilogb(fmax(fabs(old), is_half ? 0x1p-14 : 0x1p-126));
  const double spacing = ldexp(1.0, exponent - (is_half ? 10 : 7));
  const double share = fabs(next - old) / spacing;
  if (!(share < 0.5)) return next;
  // Multiples of the golden ratio fill the unit interval evenly.
  const double turn = (batches ? double(batches) : share * 4096) * 0.6180339887498949;
  return turn - floor(turn) < share ? old + copysign(spacing, next - old) : old;
}

}  // namespace ddpnorm
