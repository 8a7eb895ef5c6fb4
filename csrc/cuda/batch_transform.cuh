// What batch norm does to a standardized value, and the derivative of that.
#pragma once

#include "batch_tile.cuh"
#include "normal.h"

namespace ddpnorm::cuda {

inline Kind kind_of(const Transform& transform, bool has_residual) {
  if (has_residual) return Kind::kAny;
  if (transform.activation == Activation::kRelu) return Kind::kRelu;
  return transform.activation == Activation::kIdentity ? Kind::kPlain : Kind::kAny;
}

// With an affine map per sample, each sample has an output for each channel.
__device__ inline int64_t channel_of(const Batch& batch, int64_t output) {
  return output < batch.channels ? output : output % batch.channels;
}

struct ChannelStatistics {
  __device__ static ChannelStatistics in(const Array& record, int64_t channels, int64_t channel) {
    return {elements<double>(record)[channel], elements<double>(record)[channels + channel]};
  }

  double mean, invstd;
};

// xhat * weight + bias, as (input - center) * scale + shift. The backward repeats the forward's
// arithmetic exactly, so both see the same side of an activation's kink.
template <class Real>
struct Affine {
  __device__ static Affine of(const Transform& transform, int64_t index, ChannelStatistics stats) {
    const Real center = Real(stats.mean);
    const double scale = stats.invstd * read_or(transform.weight, index, 1);
    const double shift = read_or(transform.bias, index, 0) - (stats.mean - center) * scale;
    return {center, Real(scale), Real(shift)};
  }

  __device__ Real operator()(Real input) const { return fma(input - center, scale, shift); }

  Real center, scale, shift;
};

// The residual, the activation and the mask, for one pack.
template <class Tile>
struct Variant {
  using Real = typename Tile::Real;
  using Values = typename Tile::Values;
  using Raw = typename Tile::Raw;

  __device__ bool has_residual() const { return Tile::kind == Kind::kAny && p.residual.data; }

  __device__ bool is(Activation activation) const {
    if (Tile::kind == Kind::kAny) return activation == p.activation;
    return activation == (Tile::kind == Kind::kRelu ? Activation::kRelu : Activation::kIdentity);
  }

  __device__ static Values keep(unsigned real, Values values) {
    if (real != Tile::kAllReal) each([&](int i) { values[i] = real >> i & 1 ? values[i] : 0; });
    return values;
  }

  // `outputs[i]` is an Affine, or derives from one.
  template <class Outputs>
  __device__ Values forward(const Outputs& outputs, const Raw& input, const Raw& residual) const {
    Values z = preactivation(outputs, input, residual);
    if (is(Activation::kRelu)) {
      each([&](int i) { z[i] = z[i] < 0 ? 0 : z[i]; });
    } else if (is(Activation::kLeakyRelu)) {
      each([&](int i) { z[i] *= z[i] > 0 ? 1 : slope(); });
    } else if (is(Activation::kSilu)) {
      each([&](int i) { z[i] *= sigmoid(z[i]); });
    } else if (is(Activation::kRelu6)) {
      each([&](int i) { z[i] = relu6(z[i]); });
    } else if (is(Activation::kHardswish)) {
      each([&](int i) { z[i] *= relu6(z[i] + 3) * (Real(1) / 6); });
    } else if (is(Activation::kGelu)) {
      each([&](int i) { z[i] *= normal_below(z[i]); });
    }
    return z;
  }

  // g: the gradient at the activation's input, which is computed again rather than stored.
  template <class Outputs>
  __device__ Values backward(const Outputs& outputs, const Raw& input, const Raw& residual,
                             Values grad) const {
    if (is(Activation::kIdentity)) return grad;
    const Values z = preactivation(outputs, input, residual);
    if (is(Activation::kRelu)) {
      each([&](int i) { grad[i] = z[i] <= 0 ? 0 : grad[i]; });
    } else if (is(Activation::kLeakyRelu)) {
      each([&](int i) { grad[i] *= z[i] > 0 ? 1 : slope(); });
    } else if (is(Activation::kRelu6)) {
      each([&](int i) { grad[i] = z[i] <= 0 || z[i] >= 6 ? 0 : grad[i]; });
    } else if (is(Activation::kHardswish)) {
      each([&](int i) {
        const Real ramp = z[i] >= 3 ? 1 : fma(z[i], Real(1) / 3, Real(0.5));
        grad[i] = z[i] <= -3 ? 0 : grad[i] * ramp;
      });
    } else if (is(Activation::kGelu)) {
      each([&](int i) { grad[i] *= fma(z[i], normal_density(z[i]), normal_below(z[i])); });
    } else {
      each([&](int i) {
        const Real gate = sigmoid(z[i]);
        grad[i] *= gate * fma(z[i], 1 - gate, Real(1));
      });
    }
    return grad;
  }

  template <class Outputs>
  __device__ Values preactivation(const Outputs& outputs, const Raw& input,
                                  const Raw& residual) const {
    Values z = Tile::decode(input);
    each([&](int i) { z[i] = outputs[i % Tile::kOutputs](z[i]); });
    if (has_residual()) {
      const Values added = Tile::decode(residual);
      each([&](int i) { z[i] += added[i]; });
    }
    return z;
  }

  __device__ Real slope() const {
    return std::is_same_v<Real, float> ? narrow_slope : Real(p.negative_slope);
  }

  __device__ static Real sigmoid(Real value) { return quick_inverse(1 + exp(-value)); }

  __device__ static Real relu6(Real z) { return z < 0 ? 0 : z > 6 ? 6 : z; }

  __device__ static Real normal_density(Real z) {
    return exp(z * z * Real(-0.5)) * Real(kPeakDensity);
  }

  __device__ static Real normal_below(Real z) {
    if constexpr (std::is_same_v<Real, double>) {
      return (1 + erf(z * M_SQRT1_2)) * 0.5;
    } else {
      const Real tail = normal_density(z) * mills_ratio(quick_inverse(1 + kMillsScale * fabs(z)));
      return z < 0 ? tail : 1 - tail;
    }
  }

  template <class Body>
  __device__ static void each(Body body) {
#pragma unroll
    for (int i = 0; i < Tile::kSize; ++i) body(i);
  }

  const Transform& p;
  float narrow_slope;  // from the host, or the conversion would be repeated for each pack
};

}  // namespace ddpnorm::cuda
