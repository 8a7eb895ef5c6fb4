// What batch norm does to a standardised value, and the derivative of that.
#pragma once

#include "batch_tiles.h"

namespace ddpnorm::DDPNORM_ISA {

// xhat * weight + bias  as  (input - centre) * scale + shift. `centre` is the mean rounded to A,
// which subtracts exactly from nearby values, and `shift` makes up for the rounding.
template <class A>
class Affine {
 public:
  Affine(const Batch& batch, const Transform& transform)
      : groups(transform.per_sample ? batch.samples : 1),
        stride(transform.per_sample ? batch.channels : 0),
        centre(batch.channels),
        scale(groups * batch.channels),
        shift(groups * batch.channels),
        transform_(transform) {}

  double weight(int64_t i) const { return transform_.weight.data ? get(transform_.weight, i) : 1; }

  void set(int64_t channel, double mean, double invstd) const {
    centre[channel] = mean;
    for (int64_t group = 0; group < groups; ++group) {
      const int64_t i = group * stride + channel;
      const double gain = invstd * weight(i);
      const double bias = transform_.bias.data ? get(transform_.bias, i) : 0;
      scale[i] = gain;
      shift[i] = bias + (centre[channel] - mean) * gain;
    }
  }

  template <int W>
  struct Constants {
    Vec<A, W> centre, scale, shift;
  };

  // Bare pointers, which a loop can keep in registers.
  struct View {
    const A *centre, *scale, *shift;
    int64_t stride;

    template <int W>
    Constants<W> load(Channels<W> channels) const {
      return {channels.load(centre), channels.load(scale, stride), channels.load(shift, stride)};
    }
  };

  View view() const { return {centre, scale, shift, stride}; }

  const int64_t groups, stride;  // of `scale` and `shift`, which are [groups, channels]
  const Buffer<A> centre, scale, shift;

 private:
  const Transform& transform_;
};

// The two commonest cases are compiled without the tests for the others.
enum class Kind { kPlain, kRelu, kAny };

// The mask, the residual and the activation.
template <class T, Kind kKind>
struct Variant {
  using Element = T;
  static constexpr Kind kind = kKind;
  const uint8_t* mask;
  const T* residual;
  Activation activation;
  Wide<T> negative_slope;

  template <class At, class V>
  V keep(At at, V value) const {
    return kind == Kind::kAny && mask ? at.keep(mask, value) : value;
  }

  template <class At, class V>
  V forward(At at, V affine) const {
    if constexpr (kind == Kind::kPlain) return affine;
    V z = residual ? affine + at.load(residual) : affine;
    if (kind == Kind::kRelu || activation == Activation::kRelu) {
      z = V{} > z ? V{} : z;  // which keeps a NaN
    } else if (activation == Activation::kLeakyRelu) {
      z = z > 0 ? z : z * negative_slope;
    } else if (activation == Activation::kSilu) {
      z *= sigmoid<Wide<T>, At::width>(z);
    }
    return keep(at, z);
  }

  // The gradient of `affine`, which is computed again rather than stored.
  template <class At, class V>
  V backward(At at, V affine, V grad) const {
    if constexpr (kind == Kind::kPlain) return grad;
    const V z = residual ? affine + at.load(residual) : affine;
    if (kind == Kind::kRelu || activation == Activation::kRelu) {
      grad = z <= 0 ? V{} : grad;
    } else if (activation == Activation::kLeakyRelu) {
      grad = z > 0 ? grad : grad * negative_slope;
    } else if (activation == Activation::kSilu) {
      const V gate = sigmoid<Wide<T>, At::width>(z);
      grad *= gate * (1 + z * (1 - gate));
    }
    return keep(at, grad);
  }
};

// Calls body(Variant) for the type of the input.
template <class Parameters, class Body>
void with_variant(const Parameters& p, bool has_residual, Body body) {
  with_type(p.input, [&](auto* input) {
    using T = std::remove_pointer_t<decltype(input)>;
    const Wide<T> slope = p.negative_slope;
    if (p.activation == Activation::kRelu && !p.mask.data) {
      body(Variant<T, Kind::kRelu>{nullptr, as<T>(p.residual)});
    } else if (p.activation != Activation::kIdentity || p.mask.data || has_residual) {
      body(Variant<T, Kind::kAny>{as<uint8_t>(p.mask), as<T>(p.residual), p.activation, slope});
    } else {
      body(Variant<T, Kind::kPlain>{});
    }
  });
}

}  // namespace ddpnorm::DDPNORM_ISA
