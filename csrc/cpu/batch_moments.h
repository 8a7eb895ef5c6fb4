// The mean and the sum of squared deviations of each channel, accurate for any data.
//
// Each piece sums the deviations from a value of its own, so no large mean can cancel. The sums are
// float64, unless the input has 16 bits and float32 turns out to have been enough.
#pragma once

#include "batch_walks.h"

namespace ddpnorm::DDPNORM_ISA {

// Parts of a batch, each with a count and, per channel, sums of deviations from a pivot.
struct Parts {
  int64_t size;
  int64_t stride, count_stride;
  const double *count, *pivot, *linear, *quadratic;  // `linear` is null if the pivots are means

  static Parts of_ranks(const BatchNormNormalize& p) {
    const double* moments = as<double>(p.moments);
    const double *squares = moments + p.channels, *count = squares + p.channels;
    const int64_t stride = record_size(p.channels);
    return {p.ranks, stride, stride, count, moments, nullptr, squares};
  }

  double total_count() const {
    double total = 0;
    for (int64_t i = 0; i < size; ++i) total += count[i * count_stride];
    return total;
  }

  // Gives the mean and the sum of squared deviations of at most Tiling::kGroup channels.
  [[gnu::noinline]] void merge(Range channels, double total, double* means, double* spreads) const {
    const int64_t count = channels.size();
    const double share = 1 / std::max(total, 1.0);
    PerChannel center, drift, squares;
    for (int64_t c = 0; c < count; ++c) center[c] = drift[c] = squares[c] = 0;
    for_each(channels, [&](int64_t c, double n, double pivot, double linear, double) {
      center[c] += (n * pivot + linear) * share;
    });
    for_each(channels, [&](int64_t c, double n, double pivot, double linear, double quadratic) {
      const double gap = pivot - center[c];
      drift[c] += linear + n * gap;
      squares[c] += quadratic + gap * (2 * linear + n * gap);
    });
    for (int64_t c = 0; c < count; ++c) {
      const double spread = squares[c] - drift[c] * drift[c] * share;
      means[c] = center[c] + drift[c] * share;
      // An infinite variance would give a finite, wrong output.
      spreads[c] = spread < 0 ? 0 : spread == INFINITY ? NAN : spread;
    }
  }

 private:
  template <class Visit>
  void for_each(Range channels, Visit visit) const {
    static constexpr PerChannel kZeros = {};
    for (int64_t i = 0; i < size; ++i) {
      const double n = count[i * count_stride];
      if (n == 0) continue;
      const int64_t at = i * stride + channels.begin;
      const double* linears = linear ? linear + at : kZeros;
      for (int64_t c = 0; c < channels.size(); ++c) {
        visit(c, n, pivot[at + c], linears[c], quadratic[at + c]);
      }
    }
  }
};

// The Parts of a batch's own pieces.
class PieceMoments {
 public:
  [[gnu::noinline]] PieceMoments(const Batch& batch, const Tiling& tiling)
      : batch_(batch),
        tiling_(tiling),
        size_(tiling.pieces * tiling.channels),
        count_(tiling.pieces),
        first_real_(tiling.pieces),
        sums_(3 * size_) {
    for (int64_t piece = 0; piece < tiling.pieces; ++piece) count_real(tiling.tile(0, piece));
  }

  Parts parts() const {
    return {tiling_.pieces, tiling_.channels, 1, count_, sums_, sums_ + size_, sums_ + 2 * size_};
  }

  [[gnu::noinline]] void reduce(const Tile& tile) const {
    if (count_[tile.piece] == 0) return;
    with_type(batch_.input, [&](const auto* input) {
      batch_.mask.data ? sum_deviations<true>(input, tile) : sum_deviations<false>(input, tile);
    });
  }

 private:
  void count_real(const Tile& tile) {
    const uint8_t* mask = as<uint8_t>(batch_.mask);
    int64_t count = 0;
    for (int64_t sample = tile.samples.end - 1; sample >= tile.samples.begin; --sample) {
      int64_t first = sample * tiling_.spatial + tile.spatial.begin, real = tile.spatial.size();
      if (mask) {
        const uint8_t *begin = mask + first, *end = begin + real;
        real -= std::count(begin, end, 0);
        first = std::find_if(begin, end, [](uint8_t flag) { return flag; }) - mask;
      }
      if (real) first_real_[tile.piece] = first;
      count += real;
    }
    count_[tile.piece] = count;
  }

  template <bool kMasked, class T>
  void sum_deviations(const T* input, const Tile& tile) const {
    double* pivot = sums_ + tile.piece * tiling_.channels;
    const Pair sums{pivot + size_, pivot + 2 * size_};
    const int64_t sample = first_real_[tile.piece] / tiling_.spatial;
    const int64_t position = first_real_[tile.piece] % tiling_.spatial;
    const int64_t first = tile.channels.begin, size = tile.channels.size();
    const double count = count_[tile.piece];
    const auto sum_around = [&](const auto* centers) {  // which start at the first channel
      using A = std::decay_t<decltype(*centers)>;
      const uint8_t* mask = as<uint8_t>(batch_.mask);
      DDPNORM_ISA::reduce<T, A>(tiling_, tile, sums, [=](auto channels) {
        channels.first -= first;
        return [=, center = channels.load(centers)](auto at) {
          auto deviation = at.load(input) - center;
          if constexpr (kMasked) deviation = at.keep(mask, deviation);
          return Pair{deviation, deviation * deviation};
        };
      });
    };

    const int64_t start = tiling_.offset(sample, first, position);
    if (tiling_.channels_last) {
      read_run(batch_.input, start, size, pivot + first);
    } else {
      for (int64_t c = 0; c < size; ++c) {
        pivot[first + c] = load<double, 1>(input + start + c * tiling_.spatial);
      }
    }
    if constexpr (sizeof(T) == 2 && !kMasked) {
      float narrow[Tiling::kMaxStrip];
      std::copy_n(pivot + first, size, narrow);
      tiling_.arrange<T>(narrow, size);
      sum_around(narrow);
      if (float32_was_enough(sums.first + first, sums.second + first, size, count)) return;
    }

    // A pivot that is an outlier costs a few digits. Only float64 has none to spare, so it goes
    // round again with the mean as the pivot.
    for (int rounds = std::is_same_v<T, double> ? 2 : 1;;) {
      sum_around(pivot + first);
      if (--rounds == 0) return;
      for (int64_t c = first; c < first + size; ++c) pivot[c] += sums.first[c] / count;
    }
  }

  // Not if a pivot is over 16 deviations from its mean, or if squares overflowed or vanished.
  static bool float32_was_enough(const double* linear, const double* quadratic, int64_t size,
                                 double count) {
    int64_t failures = 0;
    for (int64_t c = 0; c < size; ++c) {
      const bool cancels = linear[c] * linear[c] > 255.0 / 256 * count * quadratic[c];
      const bool vanishes = (quadratic[c] < 0x1p-100) & (linear[c] != 0);
      failures += cancels | vanishes | !(quadratic[c] < INFINITY);
    }
    return failures == 0;
  }

  const Batch& batch_;
  const Tiling& tiling_;
  const int64_t size_;
  Buffer<double> count_;
  Buffer<int64_t> first_real_;
  Buffer<double> sums_;  // pivots, then linear sums, then quadratic ones: each [pieces, channels]
};

}  // namespace ddpnorm::DDPNORM_ISA
