// Loading of segments, and their outputs and gradients once sorted. A segment is one channel of one
// window.
#ifndef ORDPOOL_CUDA_BLOCK_SORT_SEGMENT_CUH_
#define ORDPOOL_CUDA_BLOCK_SORT_SEGMENT_CUH_

#include "core/resample.h"
#include "cuda/block_sort/bitonic.cuh"
#include "cuda/runtime/indexing.cuh"
#include "cuda/runtime/tensors.cuh"

namespace ordpool::cuda {

// Coordinates within a window, padding included.
struct WindowPosition {
  uint32_t coordinates[kAxes];
};

// All the windows of a call. Slots number the positions of a window in tie order.
struct Windows {
  Geometry geometry;
  Strides input, output;
  const uint8_t* mask;
  int64_t count;
  int size;
  Divider sides[kAxes];

  explicit Windows(const Call& call)
      : geometry(call.geometry),
        input(Strides::ForInput(geometry)),
        output(Strides::ForOutput(geometry)),
        mask(call.mask),
        count(geometry.batch * geometry.output_positions()),
        size(geometry.window()) {
    for (int a = 0; a < kAxes; ++a) sides[a] = Divider(geometry.axes[a].window);
  }

  // The weight gradient is accumulated in about as many bins as a window has values, so that all
  // threads take part in the resampling even where there are few ranks.
  int bins() const { return geometry.ranks * std::max<int64_t>(size / geometry.ranks, 1); }

  ORDPOOL_INLINE WindowPosition GetPosition(uint32_t slot) const {
    const uint32_t first = sides[0].DivMod(slot), second = sides[1].DivMod(slot);
    return {{first, second, slot}};
  }

  // The input offset of `slot` from the window's corner.
  ORDPOOL_INLINE int64_t GetSlotOffset(uint32_t slot) const {
    const auto [coordinates] = GetPosition(slot);
    return coordinates[0] * input.axes[0] + coordinates[1] * input.axes[1] +
           coordinates[2] * input.axes[2];
  }
};

// The location of a segment in the tensors.
class Segment {
 public:
  ORDPOOL_DEVICE Segment(const Windows& windows, int64_t window, int64_t channel)
      : windows_(windows),
        corner_(channel * windows.input.channel),
        output_(channel * windows.output.channel),
        is_all_valid_(!windows.mask) {
#pragma unroll
    for (int a = kAxes - 1; a >= 0; --a) {
      const Axis& axis = windows.geometry.axes[a];
      const int64_t o = axis.output > 1 ? DivMod(window, axis.output) : 0;
      const int64_t start = o * axis.stride - axis.pad;
      const Range inputs = axis.GetInputRange(o);
      skipped_[a] = inputs.begin - start;
      valid_[a] = inputs.size();
      is_all_valid_ &= inputs.size() == axis.window;
      corner_ += start * windows.input.axes[a];
      output_ += o * windows.output.axes[a];
    }
    corner_ += window * windows.input.sample;
    output_ += window * windows.output.sample;
    mask_ = windows.mask ? windows.mask + window * windows.size : nullptr;
  }

  // Offsets in the tensors. The corner may lie in the padding.
  ORDPOOL_DEVICE int64_t corner() const { return corner_; }
  ORDPOOL_DEVICE int64_t output() const { return output_; }

  // Returns a bit for each of the kItems slots from `first` on, set if the slot is valid.
  ORDPOOL_DEVICE uint32_t GetValidSlots(int first) const {
    if (is_all_valid_) return (1u << std::min(std::max(windows_.size - first, 0), +kItems)) - 1;
    uint32_t bits = 0;
#pragma unroll 4
    for (int e = 0; e < kItems; ++e) bits |= IsValid(windows_.GetPosition(first + e)) << e;
    return bits;
  }

 private:
  ORDPOOL_DEVICE bool IsValid(const WindowPosition& position) const {
    bool inside = true;
    uint32_t mask_index = 0;
#pragma unroll
    for (int a = 0; a < kAxes; ++a) {
      inside &= position.coordinates[a] - skipped_[a] < valid_[a];
      mask_index = mask_index * valid_[a] + position.coordinates[a];
    }
    return inside && (!mask_ || mask_[mask_index]);
  }

  const Windows& windows_;
  const uint8_t* mask_;
  int64_t corner_, output_;
  uint32_t skipped_[kAxes], valid_[kAxes];
  bool is_all_valid_;
};

// The kItems slots that a thread reads in every segment.
template <class Offset>
class ThreadSlots {
 public:
  ORDPOOL_DEVICE ThreadSlots(const Windows& windows, int first) : first_(first) {
#pragma unroll
    for (int e = 0; e < kItems; ++e) {
      offsets_[e] = windows.GetSlotOffset(first + e);
      // Prevents recomputation for each segment.
      if constexpr (sizeof(Offset) == 4) asm("" : "+r"(offsets_[e]));
    }
  }

  ORDPOOL_DEVICE int first() const { return first_; }

  template <class C, class T>
  ORDPOOL_DEVICE void Read(const T* corner, uint32_t valid, bool relu,
                           typename C::Item (&items)[kItems]) const {
    const int first = HideValue(first_);
    Pack<T, 1> values[kItems];
    corner = HidePointer(corner);
#pragma unroll
    for (int e = 0; e < kItems; ++e) {
      values[e] =
          valid >> e & 1 ? Pack<T, 1>::Load(corner + offsets_[e]) : Pack<T, 1>::Broadcast(0);
    }
    if (relu) {
#pragma unroll
      for (int e = 0; e < kItems; ++e) values[e].ApplyRelu();
    }
#pragma unroll
    for (int e = 0; e < kItems; ++e) {
      items[e] = valid >> e & 1 ? C::Encode(values[e][0], first + e) : 0;
    }
  }

  template <class T, class F>
  ORDPOOL_DEVICE void Write(T* corner, uint32_t valid, F&& value) const {
    corner = HidePointer(corner);
#pragma unroll
    for (int e = 0; e < kItems; ++e) {
      const T rounded(value(e));
      if (valid >> e & 1) corner[offsets_[e]] = rounded;
    }
  }

 private:
  int first_;
  Offset offsets_[kItems];
};

// std::partition_point over [0, size): the number of leading indices that satisfy `predicate`.
template <class F>
ORDPOOL_DEVICE int FindPartitionPoint(int size, F&& predicate) {
  int low = 0;
  while (low < size) {
    const int middle = (low + size) / 2;
    if (predicate(middle)) {
      low = middle + 1;
    } else {
      size = middle;
    }
  }
  return low;
}

// One thread's view of a sorted segment, whose items are item(0), item(1) and so on. Of the
// segment's `members` threads, each takes every `members`th rank, and so has at most kItems.
template <class C, class Items>
class Ranking {
  using R = typename C::R;

 public:
  ORDPOOL_DEVICE Ranking(Items item, int window, int member, int members)
      : item_(item), n_(window), member_(HideValue(member)), members_(members) {
    if (item(window - 1) == 0) n_ = FindPartitionPoint(window, [&](int i) { return item(i) != 0; });
#pragma unroll
    for (int e = 0; e < kItems; ++e) own_items_[e] = HasRank(e) ? item(GetRank(e)) : 0;
  }

  ORDPOOL_DEVICE R ComputeWeightedSum(const Weights<R>& all_weights, int64_t channel) const {
    R weights[kItems], sum = 0;
    all_weights.Load(channel, n_, member_, members_, weights);
#pragma unroll
    for (int e = 0; e < kItems; ++e)
      sum += weights[e] * (HasRank(e) ? C::DecodeValue(own_items_[e]) : 0);
    return sum;
  }

  ORDPOOL_DEVICE void AddWeightGrad(R output_grad, R* sums, int bins) const {
    if (n_ != bins) {
      const auto value = [this](int64_t rank) { return C::DecodeValue(item_(rank)); };
#pragma unroll 1
      for (int bin = member_; n_ > 0 && bin < bins; bin += members_) {
        sums[bin] += output_grad * Resample<R>(value, n_, bins, bin, n_);
      }
      return;
    }
    R old[kItems];
    sums = HidePointer(sums);
#pragma unroll
    for (int e = 0; e < kItems; ++e) old[e] = HasRank(e) ? sums[GetRank(e)] : 0;
#pragma unroll
    for (int e = 0; e < kItems; ++e) {
      const R sum = old[e] + output_grad * C::DecodeValue(own_items_[e]);
      if (HasRank(e)) sums[GetRank(e)] = sum;
    }
  }

  // Calls visit(slot, input_grad) for this thread's ranks. Reads no item.
  template <class F>
  ORDPOOL_DEVICE void ForEachSlot(const Weights<R>& all_weights, int64_t channel, R output_grad,
                                  bool relu, F&& visit) const {
    R weights[kItems];
    all_weights.Load(channel, n_, member_, members_, weights);
    // Under a ReLU, zeros (ranked last) and NaN (ranked first) get no gradient.
    const typename C::Item zero = relu ? C::Encode(0, 0) : 0;
    const typename C::Item infinity = C::Encode(relu ? INFINITY : NAN, 0);
#pragma unroll
    for (int e = 0; e < kItems; ++e) {
      const bool has_grad = own_items_[e] > zero && own_items_[e] <= infinity;
      if (HasRank(e)) visit(C::DecodeSlot(own_items_[e]), has_grad ? weights[e] * output_grad : 0);
    }
  }

 private:
  ORDPOOL_DEVICE int GetRank(int e) const { return member_ + e * members_; }
  ORDPOOL_DEVICE bool HasRank(int e) const { return GetRank(e) < n_; }

  Items item_;
  int n_, member_, members_;
  typename C::Item own_items_[kItems];
};

template <class C, class Items>
ORDPOOL_DEVICE Ranking<C, Items> MakeRanking(Items item, int window, int member, int members) {
  return {item, window, member, members};
}

}  // namespace ordpool::cuda

#endif  // ORDPOOL_CUDA_BLOCK_SORT_SEGMENT_CUH_
