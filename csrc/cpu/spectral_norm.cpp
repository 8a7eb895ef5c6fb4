// Spectral norm, forward and backward.
#include <atomic>
#include <new>

#include "entry_points.h"
#include "weight_matrix.h"

namespace ddpnorm::DDPNORM_ISA {
namespace {

// Calls visit(position in memory, index in v) for each column.
template <class Visit>
void for_columns(const Matrix& p, Visit visit) {
  const int64_t columns = p.outer * p.inner, taps = columns / p.channels;
  if (p.channels == 1) {
    for (int64_t j = 0; j < columns; ++j) visit(j, j);
    return;
  }
  for (int64_t tap = 0; tap < taps; ++tap) {
    for (int64_t c = 0; c < p.channels; ++c) visit(tap * p.channels + c, c * taps + tap);
  }
}

double sum_of_squares(const double* values, int64_t size, double factor) {
  Pair<Sum<double>> sums{};
  accumulate(sums, size, [&](auto width, int64_t i) {
    const auto value = load<double, width>(values + i) * factor;
    return Pair{value * value, decltype(value){}};
  });
  return sums.first.total();
}

// Writes `values` at length 1, and returns their norm. That is NaN if it isn't finite.
template <class A>
double to_unit(const double* values, int64_t size, A* unit) {
  double factor = 1, squares = sum_of_squares(values, size, factor);
  if (!(squares > 0x1p-900 && squares < 0x1p900)) {  // only a float64 weight can get so far
    factor = squares < 1 ? 0x1p600 : 0x1p-600;
    squares = sum_of_squares(values, size, factor);
  }
  const double length = std::sqrt(squares), inverse = 1 / length;
  for (int64_t i = 0; i < size; ++i) unit[i] = values[i] * factor * inverse;
  return std::isfinite(length / factor) ? length / factor : NAN;
}

double restart_entry(double index, double length) {
  return std::sqrt(2 * (index + 1) / (length * (length + 1)));
}

template <class T>
void forward(const SpectralNormForward& p, const Launch& launch) {
  using A = Wide<T>;
  const WeightMatrix<T> matrix(p, launch);
  const int64_t rows = p.rows, columns = p.outer * p.inner;
  const Buffer<A> unsaved(p.saved.data ? 0 : rows + columns + 2);
  A *const saved_u = p.saved.data ? as<A>(p.saved) : +unsaved, *const saved_v = saved_u + rows;
  read_run(p.u, 0, rows, saved_u);
  read_run(p.v, 0, columns, saved_v);
  const Buffer<A> u(rows), v(columns);
  std::copy_n(saved_u, rows, +u);
  for_columns(p, [&](int64_t j, int64_t index) { v[j] = saved_v[index]; });

  const Buffer<double> product(std::max(rows, columns));
  int passes = 0;
  const auto next_order = [&] { return passes++ % 2 ? Order::kBackward : Order::kForward; };
  const auto multiply = [&](bool for_u) {
    const A* vector = for_u ? v : u;
    for_u != matrix.transposed ? matrix.times(vector, product, next_order())
                               : matrix.transposed_times(vector, product, next_order());
  };

  double sigma = 0;
  if (p.iterations == 0) {
    multiply(true);
    for (int64_t row = 0; row < rows; ++row) sigma += u[row] * product[row];
  }
  for (int64_t step = 0; step < 2 * p.iterations; ++step) {
    const bool for_u = (step % 2 == 0) == p.u_first;
    multiply(for_u);
    sigma = for_u ? to_unit<A>(product, rows, u) : to_unit<A>(product, columns, v);
    if (std::isnan(sigma)) break;
    if (sigma == 0 && for_u) {
      for (int64_t row = 0; row < rows; ++row) u[row] = restart_entry(row, rows);
    } else if (sigma == 0) {
      for_columns(p, [&](int64_t j, int64_t index) { v[j] = restart_entry(index, columns); });
    }
  }
  if (p.iterations > 0 && sigma > 0) {
    std::copy_n(+u, rows, saved_u);
    for_columns(p, [&](int64_t j, int64_t index) { saved_v[index] = v[j]; });
    write_run(saved_u, 0, rows, p.u);
    write_run(saved_v, 0, columns, p.v);
  }

  A &scale = saved_v[columns], &coupling = saved_v[columns + 1];
  if (sigma == 0 || (p.clip && sigma <= p.target)) {
    scale = 1, coupling = 0;
  } else if (std::abs(sigma) < p.eps) {
    scale = p.target / p.eps, coupling = 0;
  } else {
    scale = p.target / sigma, coupling = 1 / sigma;
  }
  matrix.scale(scale, as<T>(p.output), next_order());
}

template <class T>
void backward(const SpectralNormBackward& p, const Launch& launch) {
  using A = Wide<T>;
  const WeightMatrix<T> matrix(p, launch);
  const int64_t rows = p.rows, columns = p.outer * p.inner;
  const A *const saved_u = as<A>(p.saved), *const saved_v = saved_u + rows;
  const double scale = saved_v[columns], coupling = saved_v[columns + 1];
  const T* grad = as<T>(p.grad_output);

  const double along = coupling == 0 ? 0 : -scale * (coupling * matrix.dot(grad, Order::kForward));
  const Buffer<A> u(rows), v(columns);
  for (int64_t row = 0; row < rows; ++row) u[row] = saved_u[row] * along;
  for_columns(p, [&](int64_t j, int64_t index) { v[j] = saved_v[index]; });
  matrix.add_outer_product(grad, scale, matrix.transposed ? v : u, matrix.transposed ? u : v,
                           as<T>(p.grad_weight), Order::kBackward);
}

// A layer that is a good part of all the work takes every thread. The rest take one each.
template <class Layer, class Work>
void share_out(List<Layer> layers, const Launch& launch, const Work& work) {
  if (layers.size == 1 || launch.threads == 1) {
    for (const Layer& p : layers) work(p, launch);
    return;
  }
  const auto size = [](const Matrix& p) { return p.outer * p.rows * p.inner; };
  int64_t total = 0, shared = 0;
  for (const Layer& p : layers) total += size(p);
  const auto takes_all = [&](const Matrix& p) {
    return threads_for(size(p), launch) > 1 && size(p) * 4 * launch.threads > total;
  };
  for (const Layer& p : layers) {
    if (takes_all(p)) {
      work(p, launch);
    } else {
      shared += size(p);
    }
  }

  Launch alone = launch;
  alone.threads = 1;
  std::atomic<bool> out_of_memory{false};  // an exception can't leave the loop
#pragma omp parallel for schedule(dynamic) num_threads(threads_for(shared, launch))
  for (size_t i = 0; i < layers.size; ++i) {
    try {
      if (!takes_all(layers.items[i])) work(layers.items[i], alone);
    } catch (const std::bad_alloc&) {
      out_of_memory = true;
    }
  }
  if (out_of_memory) throw std::bad_alloc();
}

}  // namespace

void run(List<SpectralNormForward> layers, const Launch& launch) {
  with_type(layers.items->weight,
            [&](auto* data) { share_out(layers, launch, forward<std::decay_t<decltype(*data)>>); });
}

void run(List<SpectralNormBackward> layers, const Launch& launch) {
  with_type(layers.items->weight, [&](auto* data) {
    share_out(layers, launch, backward<std::decay_t<decltype(*data)>>);
  });
}

}  // namespace ddpnorm::DDPNORM_ISA
