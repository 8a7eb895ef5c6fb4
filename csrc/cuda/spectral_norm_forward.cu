// Spectral norm's forward: a stage for each product, and a last one that scales and publishes.
//
// A stage is a launch, unless one block can do them all. No block sees a whole product, so each is
// left as it comes, with what the next stage's blocks need to find its norm for themselves.
// That takes no float64 arithmetic, which most GPUs are slow at, unless the weight is float64.
#include "kernels.h"
#include "norm.cuh"
#include "spectral_norm.cuh"

namespace ddpnorm {
namespace cuda {

template <>
struct Abridged<SpectralNormForward> {
  static Brief abridge(const SpectralNormForward& f) {
    Brief brief{{f.weight.data, f.u.data, f.v.data, f.output.data, f.saved.data}};
    brief.u_dtype = uint8_t(f.u.dtype), brief.v_dtype = uint8_t(f.v.dtype);
    brief.iterations = uint8_t(f.iterations), brief.u_first = f.u_first, brief.clip = f.clip;
    return brief;
  }

  static std::pair<double, double> shared_options(const SpectralNormForward& f) {
    return {f.eps, f.target};
  }

  __device__ static SpectralNormForward expand(const Brief& brief, double eps, double target) {
    SpectralNormForward f;
    f.weight.data = brief.arrays[0], f.output.data = brief.arrays[3];
    f.saved.data = brief.arrays[4];
    f.u = {brief.arrays[1], DType(brief.u_dtype)}, f.v = {brief.arrays[2], DType(brief.v_dtype)};
    f.iterations = brief.iterations, f.u_first = brief.u_first, f.clip = brief.clip;
    f.eps = eps, f.target = target;
    return f;
  }
};

namespace {

// Every block of the next stage adds up a sliced product's partial results, so they must be few.
constexpr int kMostPartials = 4096;
// How much of an operand is in shared memory at a time.
constexpr int kStaged = 2048;

// One side of the matrix: its vector, and the product that has an entry for each of the vector's.
struct Side {
  Vector vector;
  Tiling tiling;
  void* partials;  // [slices, length]
  // Squares from each block: of its entries, or with no iteration, their product with `vector`.
  void* totals;
};

__host__ __device__ Side make_side(const Vector& vector, Tiling tiling, bool one_block, int slots) {
  return {vector, one_block ? tiling : shared_out(tiling, slots, kMostPartials / vector.length)};
}

struct ForwardPlan {
  using Layer = SpectralNormForward;

  template <class T>
  __host__ __device__ static ForwardPlan of(const Layer& f, int slots) {
    const Orientation matrix = orient(f, f.u, f.v);
    const Tiling by_rows = tile_rows(matrix.shape, kPackSize<T>);
    const Tiling by_columns = tile_columns(matrix.shape, kPackSize<T>);

    ForwardPlan p{f.weight, f.output, f.saved};
    p.one_block = fits_one_block(by_rows) && fits_one_block(by_columns);
    p.rows = make_side(matrix.rows, by_rows, p.one_block, slots);
    p.columns = make_side(matrix.columns, by_columns, p.one_block, slots);
    p.scale_offset = matrix.scale_offset();
    p.iterates = f.iterations > 0;
    p.rows_first = !p.iterates || f.u_first != matrix.transposed;
    p.clip = f.clip, p.eps = f.eps, p.target = f.target, p.floored_scale = f.target / f.eps;
    p.products = p.iterates ? 2 * f.iterations : 1;
    p.real_bytes = sizeof(RealOf<T>);
    p.blocks = larger(p.rows.tiling.blocks(), p.iterates ? p.columns.tiling.blocks() : 1);
    return p;
  }

  __host__ __device__ size_t partial_bytes(const Side& side) const {
    return real_bytes * side.tiling.slices * side.vector.length;
  }

  __host__ __device__ size_t side_bytes(const Side& side) const {
    return partial_bytes(side) + 3 * real_bytes * side.tiling.blocks();
  }

  size_t scratch_bytes() const { return side_bytes(rows) + side_bytes(columns); }

  __host__ __device__ void use(char* scratch) {
    rows.partials = scratch, rows.totals = scratch + partial_bytes(rows);
    scratch += side_bytes(rows);
    columns.partials = scratch, columns.totals = scratch + partial_bytes(columns);
  }

  // The last stage goes back over the tiles of the last product.
  __host__ __device__ bool is_by_rows(int64_t stage) const {
    return rows_first == (smaller(stage, products - 1) % 2 == 0);
  }

  __host__ __device__ dim3 grid(int64_t stage) const {
    return is_by_rows(stage) ? rows.tiling.grid() : columns.tiling.grid();
  }

  Array weight, output, saved;
  Side rows, columns;
  int64_t scale_offset;
  bool iterates, rows_first, clip, one_block;
  int real_bytes;
  double eps, target, floored_scale;
  int64_t products;
  unsigned first_block, blocks;
  Block block;
};

using Plan = ForwardPlan;

template <class Real>
struct Shared {
  Registers<float, 8> workspace[kThreads];  // block.cuh's, for the most that a thread reduces
  Real merged[kMostPartials / 2];           // the last product, if it was sliced
  Real staged[kStaged];
  Plan plan;
};

// The product that an earlier stage left on a side. Creating one is a collective of the block.
template <class Real>
class Product {
 public:
  Product() = default;

  __device__ explicit Product(const Side& side) {
    if (side.tiling.slices == 1) {
      entries_ = static_cast<const Real*>(side.partials);
      norm_ = add_up<Squares<Real>>(side.totals, side.tiling.blocks()).norm();
    } else {
      entries_ = shared<Shared<Real>>()->merged;
      norm_ = all_reduce(merge_slices(side)).norm();
    }
    inverse_ = 1 / norm_.root;
  }

  __device__ Norm<Real> norm() const { return norm_; }

  // A norm of NaN gives entries of NaN, and so carries through to the last product.
  __device__ Real unit(const Vector& vector, int64_t position) const {
    if (norm_.root == 0) {
      const Real length = Real(vector.length);
      return sqrt(2 * Real(vector.index(position) + 1) / (length * (length + 1)));
    }
    // A quotient, corrected by its remainder.
    const Real entry = entries_[position] * norm_.factor, rough = entry * inverse_;
    return fma(fma(-rough, norm_.root, entry), inverse_, rough);
  }

 private:
  __device__ static Squares<Real> merge_slices(const Side& side) {
    const int thread = threadIdx.x, length = int(side.vector.length), width = threads_for(length);
    const Real* partials = static_cast<const Real*>(side.partials);
    Squares<Real> squares{};
    for (int first = 0; first < length; first += width) {
      const int position = first + thread % width;
      Real entry = 0;
      if (position < length) {
        for (int slice = thread / width; slice < side.tiling.slices; slice += kThreads / width) {
          entry += partials[slice * length + position];
        }
      }
      if (width < kThreads) entry = reduce(entry, width);
      if (thread < width && position < length) {
        shared<Shared<Real>>()->merged[position] = entry;
        squares = squares + Squares<Real>::of(entry);
      }
    }
    return squares;
  }

  const Real* entries_ = nullptr;
  Norm<Real> norm_{};
  Real inverse_ = 0;
};

// This block's slice of a tile's entries, in their owners. `operand(position)` is the other vector.
template <class Tile, class Operand>
__device__ TileReal<Tile> multiply_tile(const Plan& p, const Tile& tile, Operand operand) {
  using T = typename Tile::Element;
  using Real = RealOf<T>;
  constexpr int kOutputs = Tile::kOutputs;
  constexpr int kStagedSteps = Tile::kWalksAlongPacks ? kStaged / kPackSize<T> : kStaged;
  Real* staged = shared<Shared<Real>>()->staged;
  Registers<Real, kOutputs> totals{};
  const Range steps = block_steps(tile.tiling, p.block);
  for (int64_t begin = steps.begin; begin < steps.end; begin += kStagedSteps) {
    const int64_t end = smaller(begin + kStagedSteps, steps.end);
    const int64_t first = Tile::first_position(tile.tiling, begin);
    const int count = int(Tile::first_position(tile.tiling, end) - first);
    if (begin > steps.begin) __syncthreads();
    for (int i = threadIdx.x; i < count; i += kThreads) staged[i] = operand(first + i);
    __syncthreads();

    Registers<Real, kOutputs> sums{};
    const auto fetch = [&](const Place& place) { return load<T>(p.weight, place); };
    walk<4>(tile, {begin, end}, fetch, [&](const Place& place, const Pack& pack) {
      const Values<T> values = decode<T>(pack);
      const Real* factors = staged + int(place.position - first);
      if constexpr (Tile::kWalksAlongPacks) {
        Real sum = 0;
#pragma unroll
        for (int i = 0; i < kPackSize<T>; ++i) {
          if (i < place.size) sum = fma(values[i], factors[i], sum);
        }
        sums[0] += sum;
      } else {
#pragma unroll
        for (int i = 0; i < kOutputs; ++i) sums[i] = fma(values[i], *factors, sums[i]);
      }
    });
#pragma unroll
    for (int i = 0; i < kOutputs; ++i) totals[i] += sums[i];
  }
  return reduce(totals, tile.tiling.width);
}

// One stage: the weight times the vector of side `from`, left on side `to`.
template <class Tile>
__device__ void multiply(const Plan& p, const Side& from, const Side& to, bool from_buffer) {
  using Real = TileReal<Tile>;
  Product<Real> previous;
  if (!from_buffer) previous = Product<Real>(from);
  const auto operand = [&](int64_t position) {
    if (!from_buffer) return previous.unit(from.vector, position);
    return read<Real>(from.vector.buffer, from.vector.index(position));
  };

  Squares<Real> squares{};
  Real& dot = squares.plain;  // only one of them is wanted, and registers are short
  const auto find_entry = [&](const Tile& tile) {
    const Real entry = multiply_tile(p, tile, operand);
    const int64_t position = tile.output(threadIdx.x);
    if (position < 0) return;
    if (p.iterates) {
      static_cast<Real*>(to.partials)[p.block.y * to.vector.length + position] = entry;
      squares = squares + Squares<Real>::of(entry);
    } else {
      dot = fma(read<Real>(to.vector.buffer, to.vector.index(position)), entry, dot);
    }
  };
  for_each_tile<Tile>(to.tiling, p.block, find_entry);
  squares = reduce(squares, 1);
  if (threadIdx.x == 0) static_cast<Squares<Real>*>(to.totals)[p.block.index()] = squares;
}

// The last stage's blocks share out a vector, starting here.
__device__ int64_t block_start(const Plan& p) { return int64_t{p.block.index()} * kThreads; }

// Saves a vector as it is, or else replaces it with `product` at unit length and saves that.
template <class Real>
__device__ void finish_vector(const Plan& p, const Vector& vector, bool replaced,
                              const Product<Real>& product) {
  for (int64_t i = block_start(p) + threadIdx.x; i < vector.length;
       i += p.block.width * p.block.height * kThreads) {
    const int64_t index = vector.index(i);
    const Real value = replaced ? product.unit(vector, i) : read<Real>(vector.buffer, index);
    if (p.saved.data) elements<Real>(p.saved)[vector.saved_offset + index] = value;
    if (replaced) write(vector.buffer, index, value);
  }
}

// Finishes both vectors, and gives every thread sigma. `last` is the side of the last product.
template <class Real>
__device__ Norm<Real> finish_vectors(const Plan& p, const Side& earlier, const Side& last) {
  Product<Real> product;
  if (p.iterates) product = Product<Real>(last);
  Norm<Real> sigma = product.norm();
  if (!p.iterates) sigma = {add_up<Squares<Real>>(p.rows.totals, p.rows.tiling.blocks()).plain, 1};
  const bool replaced = p.iterates && sigma.root > 0;
  finish_vector(p, last.vector, replaced, product);
  // No barrier: of `merged`, each thread has read only the entries that it writes.
  if (replaced && block_start(p) < earlier.vector.length) product = Product<Real>(earlier);
  finish_vector(p, earlier.vector, replaced, product);
  return sigma;
}

template <class Tile>
__device__ void write_scaled(const Plan& p, const Tiling& tiling, TileReal<Tile> scale) {
  using T = typename Tile::Element;
  const auto fetch = [&](const Place& place) { return load<T>(p.weight, place); };
  for_each_tile<Tile, Order::kBackward>(tiling, p.block, [&](const Tile& tile) {
    walk_back<4>(tile, block_steps(tiling, p.block), fetch, [&](const Place& place, Pack pack) {
      Values<T> values = decode<T>(pack);
#pragma unroll
      for (int i = 0; i < kPackSize<T>; ++i) values[i] *= scale;
      store<T>(p.output, place, values);
    });
  });
}

template <class T>
__device__ void finish(const Plan& p) {
  using Real = RealOf<T>;
  const auto [root, factor] =
      finish_vectors<Real>(p, p.rows_first ? p.rows : p.columns, p.rows_first ? p.columns : p.rows);
  const bool unscaled = root == 0 || (p.clip && root <= Real(p.target) * factor);
  const bool floored = fabs(root) < Real(p.eps) * factor;
  const Real scale = unscaled  ? 1
                     : floored ? Real(p.floored_scale)
                               : Real(p.target) / root * factor;
  if (p.saved.data && p.block.index() == 0 && threadIdx.x == 0) {
    elements<Real>(p.saved)[p.scale_offset] = scale;
    elements<Real>(p.saved)[p.scale_offset + 1] = unscaled || floored ? 0 : factor / root;
  }
  if (p.is_by_rows(p.products)) {
    write_scaled<RowTile<T>>(p, p.rows.tiling, scale);
  } else {
    write_scaled<ColumnTile<T>>(p, p.columns.tiling, scale);
  }
}

template <class T>
__global__ void __launch_bounds__(kThreads, kResidentBlocks)
    spectral_norm_kernel(const Job<Plan> job) {
  Plan& p = shared<Shared<RealOf<T>>>()->plan;
  if (!find_plan(job, p, [&](const Plan& own) { return own.grid(job.step); })) return;
  if (job.step > (p.one_block ? 0 : p.products)) return;

  // In one block, the reduction that ends a stage is also its barrier. The total written after it
  // is read by the same thread.
  for (int stage = job.step;; ++stage) {
    if (stage == p.products) {
      finish<T>(p);
    } else if (p.is_by_rows(stage)) {
      multiply<RowTile<T>>(p, p.columns, p.rows, stage == 0);
    } else {
      multiply<ColumnTile<T>>(p, p.rows, p.columns, stage == 0);
    }
    if (!p.one_block || stage == p.products) return;
  }
}

template <class T>
void forward(List<SpectralNormForward> layers, int slots, const Launch& launch) {
  int64_t last = 0;
  const auto note = [&](const Plan& p) { last = larger(last, p.one_block ? 0 : p.products); };
  for (Job<Plan> job = make_job<T, Plan>(layers, slots, launch, note); job.step <= last;
       ++job.step) {
    const dim3 grid = job.table ? dim3(job.blocks) : job.only.grid(job.step);
    start(spectral_norm_kernel<T>, grid, sizeof(Shared<RealOf<T>>), job, launch);
  }
}

}  // namespace
}  // namespace cuda

void run(List<SpectralNormForward> layers, const Launch& launch) {
  const cuda::DeviceGuard guard(launch.device);
  cuda::dispatch(layers.items->weight.dtype, [&](auto element) {
    cuda::forward<decltype(element)>(layers, guard.slots(), launch);
  });
}

}  // namespace ddpnorm
