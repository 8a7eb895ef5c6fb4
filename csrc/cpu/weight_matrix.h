// A dense weight as a matrix: its two products, and walks over its elements.
#pragma once

#include <algorithm>

#include "../spectral_norm.h"
#include "parallel.h"
#include "storage.h"

namespace ddpnorm::DDPNORM_ISA {

// Memory is [outer, rows, inner], so each row is `outer` segments of `inner` elements.
template <class T>
class WeightMatrix {
  using A = Wide<T>;
  static constexpr int64_t kTileRows = 32, kTileColumns = 2048;
  static constexpr int kBand = 4;  // rows that share one load of a vector

 public:
  WeightMatrix(const Matrix& p, const Launch& launch)
      : transposed(p.inner == 1 && p.outer > 1),
        rows(transposed ? p.outer : p.rows),
        columns(transposed ? p.rows : p.outer * p.inner),
        inner_(transposed ? p.rows : p.inner),
        data_(as<T>(p.weight)),
        row_tiles_(ceil_div(rows, kTileRows)),
        column_tiles_(ceil_div(columns, kTileColumns)),
        threads_(threads_for(rows * columns, launch)) {}

  // result[row] = the sum over columns of matrix * vector[column]
  void times(const A* vector, double* result, Order order) const {
    const Buffer<double> partial(column_tiles_ * rows);
    for_tiles(order, [&](Range tile_rows, Range tile_columns) {
      double* dots = partial + tile_columns.begin / kTileColumns * rows;
      for_bands(tile_rows, [&](int64_t row, auto band) {
        dot_rows<band>(row, tile_columns, vector, dots + row);
      });
    });
    add_up<double>(partial, column_tiles_, rows, result);
  }

  // result[column] = the sum over rows of matrix * vector[row]
  void transposed_times(const A* vector, double* result, Order order) const {
    const Buffer<A> partial(row_tiles_ * columns);
    for_tiles(order, [&](Range tile_rows, Range tile_columns) {
      A* sums = partial + tile_rows.begin / kTileRows * columns;
      std::fill(sums + tile_columns.begin, sums + tile_columns.end, 0);
      for_bands(tile_rows, [&](int64_t row, auto band) {
        add_rows<band>(row, tile_columns, vector + row, sums);
      });
    });
    add_up<A>(partial, row_tiles_, columns, result);
  }

  // The sum of matrix * other, where `other` is laid out like the matrix.
  double dot(const T* other, Order order) const {
    const Buffer<double> partial(ceil_div(rows * columns, kChunk));
    for_chunks(order,
               [&](Range chunk) { partial[chunk.begin / kChunk] = dot_chunk(other, chunk); });
    double result;
    add_up<double>(partial, ceil_div(rows * columns, kChunk), 1, &result);
    return result;
  }

  void scale(A factor, T* result, Order order) const {
    for_chunks(order, [&](Range chunk) {
      const T* source = data_ + chunk.begin;
      T* target = result + chunk.begin;
      for_lanes<A>(chunk.size(), [=](auto width, int64_t i) {
        store<width>(target + i, load<A, width>(source + i) * factor);
      });
    });
  }

  // result = other * factor + left right^T, where `other` is laid out like the matrix.
  void add_outer_product(const T* other, A factor, const A* left, const A* right, T* result,
                         Order order) const {
    for_tiles(order, [&](Range tile_rows, Range tile_columns) {
      for_segments(tile_columns, [&](int64_t column, int64_t offset, int64_t size) {
        for (int64_t row = tile_rows.begin; row < tile_rows.end; ++row) {
          const T* source = other + offset + row * inner_;
          T* target = result + offset + row * inner_;
          for_lanes<A>(size, [=, height = left[row]](auto width, int64_t i) {
            const auto outer = load<A, width>(right + column + i) * height;
            store<width>(target + i, load<A, width>(source + i) * factor + outer);
          });
        }
      });
    });
  }

  // With one element to a segment, the columns are what is contiguous, and serve as the rows.
  const bool transposed;
  const int64_t rows, columns;

 private:
  static constexpr int64_t kChunk = 8192;

  template <class Body>
  void for_chunks(Order order, Body body) const {
    parallel_for(ceil_div(rows * columns, kChunk), threads_, order,
                 [&](int64_t i) { body(block(i, kChunk, rows * columns)); });
  }

  // Tiles go in the order of memory, so each thread meets the same part of it in every pass.
  template <class Body>
  void for_tiles(Order order, Body body) const {
    const bool by_rows = inner_ == columns;
    parallel_for(row_tiles_ * column_tiles_, threads_, order, [&](int64_t i) {
      body(block(by_rows ? i / column_tiles_ : i % row_tiles_, kTileRows, rows),
           block(by_rows ? i % column_tiles_ : i / row_tiles_, kTileColumns, columns));
    });
  }

  template <class Body>
  static void for_bands(Range tile_rows, Body body) {
    int64_t row = tile_rows.begin;
    for (; row + kBand <= tile_rows.end; row += kBand) body(row, Width<kBand>{});
    for (; row < tile_rows.end; ++row) body(row, Width<1>{});
  }

  // Calls body(first column, its offset in row 0, size) for each contiguous part of the columns.
  template <class Body>
  void for_segments(Range range, Body body) const {
    int64_t skipped = range.begin % inner_, offset = (range.begin - skipped) * rows;
    for (int64_t column = range.begin; column < range.end; offset += rows * inner_, skipped = 0) {
      const int64_t size = std::min(inner_ - skipped, range.end - column);
      body(column, offset + skipped, size);
      column += size;
    }
  }

  template <int kRows>
  [[gnu::flatten]] void dot_rows(int64_t row, Range range, const A* vector, double* dots) const {
    Sum<A> sums[kRows] = {};
    for_segments(range, [&](int64_t column, int64_t offset, int64_t size) {
      const T* source = data_ + offset + row * inner_;
      for_lanes<A>(size, [&](auto width, int64_t i) {
        const auto factor = load<A, width>(vector + column + i);
#pragma GCC unroll 8
        for (int r = 0; r < kRows; ++r) sums[r] += load<A, width>(source + r * inner_ + i) * factor;
      });
    });
#pragma GCC unroll 8
    for (int r = 0; r < kRows; ++r) dots[r] = sums[r].total();
  }

  template <int kRows>
  [[gnu::flatten]] void add_rows(int64_t row, Range range, const A* factors, A* sums) const {
    A factor[kRows];
    std::copy_n(factors, kRows, factor);
    const int64_t stride = inner_;
    for_segments(range, [&](int64_t column, int64_t offset, int64_t size) {
      const T* source = data_ + offset + row * stride;
      for_lanes<A>(size, [&](auto width, int64_t i) {
        auto sum = load<A, width>(source + i) * factor[0];
#pragma GCC unroll 8
        for (int r = 1; r < kRows; ++r) sum += load<A, width>(source + r * stride + i) * factor[r];
        store<width>(sums + column + i, load<A, width>(sums + column + i) + sum);
      });
    });
  }

  [[gnu::flatten]] double dot_chunk(const T* other, Range chunk) const {
    Pair<Sum<A>> sums{};
    accumulate(sums, chunk.size(), [&](auto width, int64_t i) {
      i += chunk.begin;
      return Pair{load<A, width>(data_ + i) * load<A, width>(other + i), Vec<A, width>{}};
    });
    return sums.first.total();
  }

  template <class P>
  static void add_up(const P* partial, int64_t parts, int64_t size, double* result) {
    std::copy_n(partial, size, result);
    for (int64_t part = 1; part < parts; ++part) {
      for (int64_t i = 0; i < size; ++i) result[i] += partial[part * size + i];
    }
  }

  const int64_t inner_;
  const T* const data_;
  const int64_t row_tiles_, column_tiles_;
  const int threads_;
};

}  // namespace ddpnorm::DDPNORM_ISA
