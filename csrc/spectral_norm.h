// Spectral norm: the contract that the CPU and CUDA kernels share.
//
// `saved` is all that the backward needs beside the weight. It is float64 for a float64 weight and
// float32 otherwise, is aligned only to its element, and holds
//   [u (rows), v (columns), scale, coupling]
// such that  output = scale * W  and  grad_weight = scale * (G - coupling * <G, W> * u v^T).
//
// A call takes a list of layers, which is not empty. Their weights have one type, and each layer
// gets the bits that it would get alone. If there are several, no weight has 2^31 elements and no
// layer takes 256 iterations.
#pragma once

#include "common.h"

namespace ddpnorm {

// A weight as a matrix of `rows` by `outer * inner` columns. No size is zero.
struct Matrix {
  Array weight;  // [outer, rows, inner]
  int64_t outer = 1;
  int64_t rows = 0;
  int64_t inner = 0;
  // For a channels-last weight, the column at position j in memory belongs to
  // v[j % channels * (columns / channels) + j / channels]. Otherwise 1, which gives v[j].
  int64_t channels = 1;
};

// An iteration is  u = unit(W v), v = unit(W^T u),  or those two in the other order. Sigma is the
// norm of the last product, or u^T W v when there is no iteration. Norms neither overflow nor
// vanish while the product itself is representable.
//
// So that an iteration can restart, unit(0) is the vector whose entry i, of 1 to n, is
// sqrt(2 i / (n (n + 1))). If the last product is zero, or any is not finite, `u` and `v` are not
// written and `saved` holds their old values. Sigma is then 0 or NaN, respectively.
//
//   sigma                            scale            coupling
//   0, or (clip and <= target)       1                0
//   magnitude below eps              target / eps     0
//   otherwise, NaN included          target / sigma   1 / sigma
struct SpectralNormForward : Matrix {
  Array u;  // [rows], any floating type; replaced when iterations > 0
  Array v;  // [columns], likewise
  int64_t iterations = 0;
  bool u_first = false;
  double eps = 0;
  double target = 1;
  bool clip = false;

  Array output;  // like weight
  Array saved;   // optional: [rows + columns + 2]
};

struct SpectralNormBackward : Matrix {
  Array grad_output;  // like weight
  Array saved;

  Array grad_weight;  // like weight
};

}  // namespace ddpnorm
