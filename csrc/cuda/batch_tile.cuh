// One thread's view of a task, as batch_tiling.h lays it out.
//
// A thread works on kOutputs outputs, and element i of a pack belongs to number i % kOutputs. Each
// output of the tile also has one owner among the threads, which does its float64 arithmetic.
#pragma once

#include "batch_tiling.h"
#include "block.cuh"
#include "pack.cuh"

namespace ddpnorm::cuda {

// The two commonest cases are compiled without the tests for the others, and with 32-bit indices.
enum class Kind { kPlain, kRelu, kAny };

template <class T, Packing kPacking, Kind kKind>
class BatchTile {
 public:
  static constexpr Kind kind = kKind;
  static constexpr int kSize = kPacking == Packing::kElements ? 1 : kPackSize<T>;
  static constexpr int kOutputs = kPacking == Packing::kColumns ? kSize : 1;
  static constexpr int kInFlight = loads_in_flight(kPacking);
  static constexpr unsigned kAllReal = (1u << kSize) - 1;

  using Real = RealOf<T>;
  using Values = Registers<Real, kSize>;
  using Raw = Bits<sizeof(T) * kSize>;
  using Index = std::conditional_t<kKind == Kind::kAny, uint64_t, uint32_t>;

  struct Place {
    Index pack;
    int step;  // after this thread's first
  };

  __device__ BatchTile(const BatchTiling& tiling, Index task)
      : slice(task / Index(tiling.tiles)), t_(tiling) {
    const Index tile = task - slice * Index(t_.tiles);
    const unsigned thread = threadIdx.x, across = is_planar() ? t_.depth : t_.width;
    lane_ = is_planar() ? thread / across : thread % across;
    member_ = is_planar() ? thread % across : thread / across;
    const int64_t owned = int64_t(tile) * t_.tile_outputs + thread;
    output = int(thread) < t_.tile_outputs && owned < t_.outputs ? owned : -1;

    const Index lane = tile * t_.width + lane_, lanes = Index(t_.lanes);
    const Index group = t_.groups == 1 ? 0 : lane / lanes;
    first_pack_ = group * lanes * Index(t_.steps) + (lane - group * lanes) * run_packs();
    first_step_ = slice * Index(t_.slice_steps) + member_;
    first_flag_ = group * Index(t_.steps) + first_step_;
    const int ahead = int(smaller(t_.steps - first_step_, t_.slice_steps - member_));
    const bool works = member_ < t_.depth && lane < t_.groups * t_.lanes && ahead > 0;
    steps_ = works ? unsigned(ahead - 1) / t_.depth + 1 : 0;
  }

  __device__ static Raw load(const Array& array, Place place) {
    return __ldg(elements<const Raw>(array) + place.pack);
  }
  __device__ static Values decode(const Raw& raw) { return cuda::decode<T>(raw); }
  __device__ static void store(const Array& array, Place place, const Values& values) {
    elements<Raw>(array)[place.pack] = encode<T>(values);
  }

  // A bit for each element of a pack that is not masked out.
  __device__ unsigned real_elements(const Array& mask, Place place) const {
    if (kKind != Kind::kAny || !mask.data) return kAllReal;
    constexpr int kFlags = kSize / kOutputs;
    const uint8_t* flags = elements<uint8_t>(mask) + (first_flag_ + place.step) * kFlags;
    unsigned real = 0;
#pragma unroll
    for (int i = 0; i < kFlags; ++i) real |= flags[i] ? (kAllReal >> (kFlags - 1)) << i : 0;
    return real;
  }

  // Calls `use(places, fetched, count)` for each kSteps of this thread's steps, once it has called
  // `fetch(place)` for them all. If `count` is under kSteps, only that many are there.
  template <int kSteps, Order kOrder, class Fetch, class Use>
  __device__ void in_turns(Fetch fetch, Use use) const {
    Cursor<kOrder> cursor(*this);
    // Left unset, these would hold their registers from the start of the kernel.
    decltype(fetch(Place{})) fetched[kSteps] = {};
#pragma unroll 1
    for (int count = steps_; count > 0; count -= kSteps) {
      Place places[kSteps];
#pragma unroll
      for (int i = 0; i < kSteps; ++i) {
        places[i] = cursor.next();
        if (i < count) fetched[i] = fetch(places[i]);
      }
      use(places, fetched, count);
    }
  }

  // The same, with a call of `use(place, fetched)` for each step.
  template <int kSteps, Order kOrder, class Fetch, class Use>
  __device__ void walk(Fetch fetch, Use use) const {
    in_turns<kSteps, kOrder>(fetch, [&](const Place* places, const auto* fetched, int count) {
#pragma unroll
      for (int i = 0; i < kSteps; ++i) {
        if (i == count) break;  // a branch, which keeps the compiler from moving a load after a use
        use(places[i], fetched[i]);
      }
    });
  }

  // Each owner gets the total of its output. Takes kOutputs * kThreads values of shared memory.
  template <class V>
  __device__ V gather(const Registers<V, kOutputs>& values) const {
    const int outputs = t_.tile_outputs, owners = threads_for(outputs);
    if (member_ < t_.depth) {
      for_each_column([&](int i, int output, int column) {
        shared<V>()[(member_ * fold() + column) * outputs + output] = values[i];
      });
    }
    __syncthreads();
    V total{};
    if (const int output = threadIdx.x & (owners - 1); output < outputs) {
#pragma unroll 1
      for (int row = threadIdx.x / owners; row < t_.depth * fold(); row += kThreads / owners) {
        total = total + shared<V>()[row * outputs + output];
      }
    }
    __syncthreads();
    return reduce(total, owners);
  }

  // The way back: each thread gets the values of its outputs' owners.
  template <class V>
  __device__ Registers<V, kOutputs> scatter(const V& owned) const {
    shared<V>()[threadIdx.x] = owned;
    __syncthreads();
    Registers<V, kOutputs> values;
    for_each_column([&](int i, int output, int) { values[i] = shared<V>()[output]; });
    __syncthreads();
    return values;
  }

  const Index slice;
  int64_t output;  // that this thread owns, or -1

 private:
  // Moves by the tiling's depth, without dividing.
  template <Order kOrder>
  class Cursor {
   public:
    __device__ explicit Cursor(const BatchTile& tile)
        : depth_(tile.t_.depth), run_packs_(tile.run_packs()) {
      const int skipped = kForward ? 0 : (tile.steps_ - 1) * depth_;
      const Index step = tile.first_step_ + skipped;
      const Index run = step / run_packs_, run_stride = Index(tile.t_.lanes) * run_packs_;
      const Index along = step - run * run_packs_, whole_runs = depth_ / run_packs_;
      place_ = {tile.first_pack_ + run * run_stride + along, skipped};
      passed_ = kForward ? along : run_packs_ - 1 - along;
      rest_ = depth_ - whole_runs * run_packs_;
      jump_ = whole_runs * run_stride + rest_, gap_ = run_stride - run_packs_;
    }

    __device__ Place next() {
      const Place here = place_;
      Index distance = jump_;
      passed_ += rest_;
      if (kPacking != Packing::kColumns && passed_ >= run_packs_) {
        passed_ -= run_packs_, distance += gap_;
      }
      place_ = kForward ? Place{here.pack + distance, here.step + depth_}
                        : Place{here.pack - distance, here.step - depth_};
      return here;
    }

   private:
    static constexpr bool kForward = kOrder == Order::kForward;
    Place place_;
    int depth_;
    Index run_packs_, passed_, rest_, jump_, gap_;
  };

  __device__ bool is_planar() const {
    return kPacking == Packing::kElements ? t_.planar : kPacking == Packing::kRows;
  }
  __device__ int fold() const { return kPacking == Packing::kColumns ? t_.fold : 1; }
  __device__ Index run_packs() const { return kPacking == Packing::kColumns ? 1 : t_.run_packs; }

  // Calls `body(i, output in the tile, column in the output)` for each of this thread's outputs.
  template <class Body>
  __device__ void for_each_column(Body body) const {
    int output = unsigned(lane_ * kOutputs) / fold(), column = lane_ * kOutputs - output * fold();
#pragma unroll
    for (int i = 0; i < kOutputs; ++i) {
      body(i, output, column);
      if (++column == fold()) column = 0, ++output;
    }
  }

  const BatchTiling& t_;
  int lane_, member_;  // in the tile, and among the lane's threads
  int steps_;
  Index first_pack_, first_step_, first_flag_;
};

template <class Tile, class Body>
__device__ void for_each_task(const BatchTiling& tiling, Order order, Body body) {
#pragma unroll 1
  for (int64_t i = 0; i < tiling.block_tasks; ++i) {
    const int64_t turn = order == Order::kForward ? i : tiling.block_tasks - 1 - i;
    const int64_t task = turn * gridDim.x + blockIdx.x;
    if (task < tiling.tiles * tiling.slices) body(Tile(tiling, task));
  }
}

// Calls `body` with a null pointer to the kind of BatchTile for this batch.
template <class Body>
void with_tile(const Batch& batch, const BatchTiling& tiling, Kind kind, Body body) {
  if (batch.mask.data || tiling.packs > INT32_MAX) kind = Kind::kAny;
  dispatch(batch.input.dtype, [&](auto element) {
    using T = decltype(element);
    if constexpr (std::is_same_v<T, double>) {
      body(static_cast<BatchTile<T, Packing::kElements, Kind::kAny>*>(nullptr));
    } else {
      with_constant<3>(tiling.packing, [&](auto packing) {
        with_constant<3>(kind, [&](auto constant) {
          body(static_cast<BatchTile<T, decltype(packing)::value, constant.value>*>(nullptr));
        });
      });
    }
  });
}

}  // namespace ddpnorm::cuda
