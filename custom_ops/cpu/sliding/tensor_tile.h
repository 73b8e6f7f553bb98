// Copies tiles between tensors of any layout and type, and scratch memory that holds whole vectors
// of the compute type.
#ifndef ORDPOOL_CPU_SLIDING_TENSOR_TILE_H_
#define ORDPOOL_CPU_SLIDING_TENSOR_TILE_H_

#include "cpu/simd/elements.h"
#include "cpu/simd/transpose.h"
#include "cpu/sliding/tiling.h"

namespace ordpool::cpu {

// One job's tile in one tensor, with compute type `T`.
template <class T>
struct TensorTile {
  using V = WideVector<T>;

  const Job& job;
  bool transposed;
  DType dtype;
  void* tensor;
  const int64_t* starts;    // Of the lanes.
  Point step;               // In the tensor.
  Point size;               // Of the tile, which is dense in scratch memory.
  int64_t prefetch_offset;  // Elements from this tile to the next job's.

  int64_t vectors() const { return GetVolume(size) * job.groups; }

  void Read(V* to) const;

  // Writes the region of `extent` positions at `origin`. Unless the tile is transposed, `streaming`
  // requires whole cache lines of `T`.
  void Write(const V* from, const Point& origin, const Point& extent, bool streaming) const;

  // The same with non-temporal stores, for a job that holds all channels in its lanes.
  // If `packed`, scratch memory already holds the tensor's type, with no gaps between positions.
  void WriteStreaming(const V* from, bool packed, const Point& origin, const Point& extent,
                      Scratch<char>& row) const;
};

// Calls `visit(row in the tensor, its first vector in scratch memory, positions)`, with the
// tensor's storage type. Merges rows that are contiguous in both.
template <class T, class F>
ORDPOOL_INLINE void ForEachTileRow(const TensorTile<T>& tile, const Point& origin, Point extent,
                                   F&& visit) {
  const Point &step = tile.step, dense = GetDenseSteps(tile.size, tile.job.groups);
  for (int i = 1; i >= 0 && step[i] == extent[2] * step[2] && dense[i] == extent[2] * dense[2];
       --i) {
    extent[2] *= std::exchange(extent[i], 1);
  }
  VisitElements<T>(tile.dtype, tile.tensor, [&](auto* tensor) {
    for (int64_t z = 0; z < extent[0]; ++z) {
      for (int64_t y = 0; y < extent[1]; ++y) {
        const Point at = {origin[0] + z, origin[1] + y, origin[2]};
        visit(tensor + Dot(at, step), Dot(at, dense), extent[2]);
      }
    }
  });
}

// Calls `visit(vector, element)` along a row, with a count of lanes too if they are not all used.
template <class T, class F>
ORDPOOL_INLINE void ForEachRowVector(const TensorTile<T>& tile, int64_t positions, F&& visit) {
  constexpr int kLanes = Lanes<T>::kCount;
  const int64_t channels = tile.job.channels.size(), groups = tile.job.groups;
  const int64_t position_step = tile.step[2];
  if (groups * kLanes == position_step && channels == position_step) {
    for (int64_t i = 0; i < positions * groups; ++i) visit(i, i * kLanes);
    return;
  }
  for (int64_t position = 0; position < positions; ++position) {
    if (channels < kLanes) {
      visit(position, position * position_step, int(channels));
      continue;
    }
    for (int64_t group = 0; group < groups; ++group) {
      visit(position * groups + group,
            position * position_step + std::min(group * kLanes, channels - kLanes));
    }
  }
}

template <class T, class S>
void WriteTileRow(const TensorTile<T>& tile, const WideVector<T>* from, int64_t positions, S* to,
                  int64_t prefetch_offset) {
  ForEachRowVector(tile, positions, [=](int64_t vector, int64_t element, auto... partial) {
    Store(to + element, from[vector], partial...);
    Prefetch(to + element, prefetch_offset);
  });
}

template <class T>
void TensorTile<T>::Read(V* to) const {
  ForEachTileRow(*this, {}, size, [&](const auto* from, int64_t at, int64_t positions) {
    if (transposed)
      return GatherLanes(from, starts, positions * job.groups, to + at, prefetch_offset);
    ForEachRowVector(*this, positions,
                     [offset = prefetch_offset, to = to + at, from = from + starts[0]](
                         int64_t vector, int64_t element, auto... partial) {
                       to[vector] = Load(from + element, partial...);
                       Prefetch(from + element, offset);
                     });
  });
}

template <class T>
void TensorTile<T>::Write(const V* from, const Point& origin, const Point& extent,
                          bool streaming) const {
  ForEachTileRow(*this, origin, extent, [&](auto* to, int64_t at, int64_t positions) {
    if (transposed)
      return ScatterLanes(from + at, starts, positions * job.groups, to, prefetch_offset,
                          streaming);
    if (!streaming)
      return WriteTileRow(*this, from + at, positions, to + starts[0], prefetch_offset);
    assert(sizeof *to == sizeof(T));
    ForEachRowVector(
        *this, positions,
        [from = from + at, to = to + starts[0]](int64_t vector, int64_t element, auto...) {
          Stream(to + element, from[vector]);
        });
  });
}

template <class T>
void TensorTile<T>::WriteStreaming(const V* from, bool packed, const Point& origin,
                                   const Point& extent, Scratch<char>& row) const {
  ForEachTileRow(*this, origin, extent, [&](auto* to, int64_t at, int64_t positions) {
    const int64_t bytes = positions * step[2] * sizeof *to;
    if (packed) {
      const T* first = reinterpret_cast<const T*>(from) + at / job.groups * step[2];
      return StreamBytes(first, to + starts[0], bytes);
    }
    WriteTileRow(*this, from + at, positions, reinterpret_cast<decltype(to)>(row.Reserve(bytes)),
                 0);
    StreamBytes(row.data(), to + starts[0], bytes);
  });
}

}  // namespace ordpool::cpu

#endif  // ORDPOOL_CPU_SLIDING_TENSOR_TILE_H_
