// Walks a tile in either layout, so that batch norm states each formula once.
#pragma once

#include "batch_tiles.h"

namespace ddpnorm::DDPNORM_ISA {

// A vector's worth of neighboring channels of one sample. An Extent is a Width or a Part.
template <class Extent>
struct Channels {
  Extent extent;
  int64_t sample, first;

  // `stride` is that of the samples, and 0 for an array that all samples share.
  template <class A>
  Lanes<A, Extent::value> load(const A* array, int64_t stride = 0) const {
    return DDPNORM_ISA::load<A, Extent::value>(array + sample * stride + first, extent);
  }
};

// Neighboring elements: of one position if kOnePosition, and otherwise of one channel.
template <class A, class Extent, bool kOnePosition>
struct Elements {
  static constexpr int W = Extent::value;
  using Vector = Lanes<A, W>;
  Extent extent;
  int64_t offset, position;
  bool stream;
  int64_t ahead;  // the distance to prefetch at, if any

  template <class T>
  Vector load(const T* array) const {
    if (W > 4 && ahead) __builtin_prefetch(array + offset + ahead, 0, 2);
    return DDPNORM_ISA::load<A, W>(array + offset, extent);
  }

  template <class T>
  void store(T* array, Vector value) const {
    if (W > 4 && ahead && !stream) __builtin_prefetch(array + offset + ahead, 0, 2);
    DDPNORM_ISA::store<W>(array + offset, value, stream, extent);
  }

  // `value` where the mask is set, and 0 elsewhere.
  Vector keep(const uint8_t* mask, Vector value) const {
    if constexpr (kOnePosition || W == 1) {
      return mask[position] ? value : Vector{};
    } else if constexpr (std::is_same_v<Vector, Interleaved>) {
      const auto raw = read<Vec<uint16_t, W / 2>>(mask + position, extent);
      const auto flags = convert<uint32_t, uint16_t, W / 2>(raw);
      return {(flags & 0xff) != 0 ? value.even : 0, flags >> 8 != 0 ? value.odd : 0};
    } else {
      const auto flags = Vec<int32_t, W>(DDPNORM_ISA::load<uint32_t, W>(mask + position, extent));
      return convert<A, int32_t, W>(flags) != 0 ? value : Vector{};
    }
  }
};

// `sums` with 0 in the lanes that `extent` leaves out.
template <class A, class V, class Extent>
Pair<V> trimmed(Pair<V> sums, Extent extent) {
  if constexpr (kIsPart<Extent>) {
    static constexpr uint8_t kOnes[32] = {1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1,
                                          1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1};
    const Elements<A, Extent, false> at{extent};
    return {at.keep(kOnes, sums.first), at.keep(kOnes, sums.second)};
  } else {
    return sums;
  }
}

// A band is a few positions or samples, which share one load of their channels'
// constants, and one pass through the tests for a row's end.

// Calls body(first row, Width<rows>) for each band. Unless `banded`, each has one row.
template <class Body>
void for_bands(Range rows, bool banded, Body body) {
  constexpr int kBand = Tiling::kBand;
  int64_t row = rows.begin;
  for (; banded && row + kBand <= rows.end; row += kBand) body(row, Width<kBand>{});
  for (; row < rows.end; ++row) body(row, Width<1>{});
}

// Calls visit(Channels, each) for each vector of each band. each(body) calls body(Elements).
template <class T, class A, class Visit>
void walk_channels_last(const Tiling& tiling, const Tile& tile, bool sums, bool stream,
                        Visit visit) {
  const int64_t sample = tile.samples.begin, channels = tiling.channels;
  const int64_t ahead = tiling.prefetched_rows * channels;
  // A band leaves a line half written in each row, which is slow when its rows are far apart.
  const bool splits_lines = kWidest<T, A> * sizeof(T) < 64 && channels * sizeof(T) >= 1024;
  // Long rows of wide elements have little arithmetic to share, and are faster in memory's order.
  const bool is_long = sizeof(T) >= 4 && channels * sizeof(T) >= 512;
  const bool banded = (sums && !stream) || !(splits_lines || (is_long && !stream));
  for_bands(tile.spatial, banded, [&](int64_t row, auto rows) {
    const int64_t first = sample * tiling.spatial + row;
    for_vectors<A, kWidest<T, A>>(tile.channels.size(), [&](auto extent, int64_t i) {
      using Extent = decltype(extent);
      const int64_t channel = tile.channels.begin + i;
      visit(Channels<Extent>{extent, sample, channel}, [&](auto body) {
        for (int k = 0; k < rows; ++k) {
          const int64_t offset = (first + k) * channels + channel;
          body(Elements<A, Extent, true>{extent, offset, first + k, stream, ahead});
        }
      });
    });
  });
}

// How far a planar walk prefetches, from `count` samples that start at `first`: to its next ones.
inline int64_t planar_ahead(const Tiling& tiling, const Tile& tile, int64_t first, int count) {
  const int64_t stride = tiling.channels * tiling.spatial;
  if (!tiling.prefetched_rows) return 0;
  if (first + count < tile.samples.end) return count * stride;
  return tile.next - (first - tile.samples.begin) * stride;
}

// bind(channels) loads their constants, and returns the function to call on their Elements.
template <class T, class Bind>
[[gnu::flatten]] void map(const Tiling tiling, const Tile tile, const Bind bind) {
  using A = Wide<T>;
  if (tiling.channels_last) {
    walk_channels_last<T, A>(tiling, tile, false, tiling.streams,
                             [&](auto channels, auto each) { each(bind(channels)); });
  } else {
    for (int64_t sample = tile.samples.begin; sample < tile.samples.end; ++sample) {
      const int64_t ahead = planar_ahead(tiling, tile, sample, 1), size = tile.spatial.size();
      const int64_t position = sample * tiling.spatial + tile.spatial.begin;
      const auto for_channels = [&](auto along) {
        int64_t offset =
            (sample * tiling.channels + tile.channels.begin) * tiling.spatial + tile.spatial.begin;
        for (int64_t c = tile.channels.begin; c < tile.channels.end;
             ++c, offset += tiling.spatial) {
          along([&, body = bind(Channels<Width<1>>{{}, sample, c})](auto extent, int64_t i) {
            body(Elements<A, decltype(extent), false>{extent, offset + i, position + i,
                                                      tiling.streams, ahead});
          });
        }
      };
      if (size <= kWidest<T, A>) {  // so short a row would mostly be the tests for its end
        for_vectors<A, kWidest<T, A>>(size, [&](auto extent, int64_t i) {
          for_channels([&](auto vector) { vector(extent, i); });
        });
      } else {
        for_channels([&](auto vector) { for_vectors<A, kWidest<T, A>>(size, vector); });
      }
    }
  }
  if (tiling.streams) finish_streaming();
}

// What the function given to reduce() does beside summing.
enum class Writes { kNothing, kToCache, kStreaming };

// Like map(), for a function that returns a Pair. Writes the tile's two sums for each channel.
template <class T, class A, class Bind>
[[gnu::flatten]] void reduce(const Tiling tiling, const Tile tile, Pair<double*> result,
                             const Bind bind, const Writes writes = Writes::kNothing) {
  const bool stream = writes == Writes::kStreaming;
  const int64_t first = tile.channels.begin, count = tile.channels.size();
  if (tiling.channels_last) {
    alignas(kVectorBytes) A firsts[Tiling::kMaxStrip], seconds[Tiling::kMaxStrip];
    const int64_t padded = kMasksLanes ? ceil_div(count, kLanes<A>) * kLanes<A> : count;
    std::fill_n(firsts, padded, 0);
    std::fill_n(seconds, padded, 0);
    walk_channels_last<T, A>(tiling, tile, true, stream, [&](auto channels, auto each) {
      constexpr int W = decltype(channels.extent)::value;
      Pair<Lanes<A, W>> band{};
      each([&, term = bind(channels)](auto at) { band += term(at); });
      const int64_t i = channels.first - first;
      store<W>(firsts + i, load<A, W>(firsts + i) + band.first);
      store<W>(seconds + i, load<A, W>(seconds + i) + band.second);
    });
    if constexpr (kWidest<T, A> > kLanes<A>) {
      Interleaved::unarrange(firsts, padded);
      Interleaved::unarrange(seconds, padded);
    }
    std::copy_n(firsts, count, result.first + first);
    std::copy_n(seconds, count, result.second + first);
  } else {
    Pair<Sum<A>> totals[Tiling::kMaxPlanarStrip];
    std::fill_n(totals, count, Pair<Sum<A>>{});
    const int64_t stride = tiling.channels * tiling.spatial;
    // Samples are often whole pages apart, and a load waits for a store to its place in any page.
    for_bands(tile.samples, writes == Writes::kNothing, [&](int64_t sample, auto rows) {
      const int64_t ahead = planar_ahead(tiling, tile, sample, rows);
      const int64_t position = sample * tiling.spatial + tile.spatial.begin;
      for (int64_t c = tile.channels.begin; c < tile.channels.end; ++c) {
        const int64_t offset = sample * stride + c * tiling.spatial + tile.spatial.begin;
        const auto term = bind(Channels<Width<1>>{{}, sample, c});
        Pair<Sum<A>> sums{};
        for_vectors<A, kWidest<T, A>>(tile.spatial.size(), [&](auto extent, int64_t i) {
          using At = Elements<A, decltype(extent), false>;
          Pair<typename At::Vector> band{};
          for (int k = 0; k < rows; ++k) {
            band += term(At{extent, offset + k * stride + i, position + k * tiling.spatial + i,
                            stream, ahead});
          }
          sums += trimmed<A>(band, extent);
        });
        totals[c - first] += sums;
      }
    });
    for (int64_t i = 0; i < count; ++i) {
      result.first[first + i] = totals[i].first.total();
      result.second[first + i] = totals[i].second.total();
    }
  }
  if (stream) finish_streaming();
}

}  // namespace ddpnorm::DDPNORM_ISA
