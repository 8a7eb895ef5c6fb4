// The normal distribution's tail in float32, for GELU: Abramowitz and Stegun, formula 26.2.17.
#pragma once

#include "common.h"

namespace ddpnorm {

constexpr double kPeakDensity = 0.3989422804014327;
constexpr float kMillsScale = 0.2316419f;

// The probability beyond |z| over the density there, given t = 1 / (1 + kMillsScale * |z|). That
// probability is then good to 7.5e-8.
template <class V>
DDPNORM_HOST_DEVICE static V mills_ratio(V t) {
  return t * (0.31938153f +
              t * (-0.356563782f + t * (1.781477937f + t * (-1.821255978f + t * 1.330274429f))));
}

}  // namespace ddpnorm
