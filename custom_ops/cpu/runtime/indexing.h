// Index arithmetic for tensors and windows.
#ifndef ORDPOOL_CPU_RUNTIME_INDEXING_H_
#define ORDPOOL_CPU_RUNTIME_INDEXING_H_

#include <array>

#include "core/geometry.h"

namespace ordpool::cpu {

using Point = std::array<int64_t, kAxes>;

inline int64_t CeilDiv(int64_t a, int64_t b) { return (a + b - 1) / b; }

// Part `index` of [0, size), divided into `parts` nearly equal parts.
inline Range GetPart(int64_t size, int64_t parts, int64_t index) {
  return {size * index / parts, size * (index + 1) / parts};
}

inline int64_t Dot(const Point& a, const Point& b) {
  return a[0] * b[0] + a[1] * b[1] + a[2] * b[2];
}
inline int64_t GetVolume(const Point& size) { return size[0] * size[1] * size[2]; }
// The steps of a row-major array of `size`, with `position_step` elements at each position.
inline Point GetDenseSteps(const Point& size, int64_t position_step) {
  return {size[1] * size[2] * position_step, size[2] * position_step, position_step};
}

inline int GetElementBytes(DType dtype) {
  return dtype == DType::kFloat64 ? 8 : dtype == DType::kFloat32 ? 4 : 2;
}

inline int64_t GetInputBytes(const Geometry& geometry, DType dtype) {
  return geometry.batch * geometry.channels * geometry.input_positions() * GetElementBytes(dtype);
}

// Drops the leading axes of size one from `size` and `steps`, which lengthens the inner loop.
template <class... Steps>
void DropLeadingUnitAxes(Point& size, Steps&... steps) {
  for (int i = 1; i < kAxes && size[0] == 1; ++i) {
    size = {size[1], size[2], 1};
    ((steps = {steps[1], steps[2], 0}), ...);
  }
}

// Writes a window's taps: the offset of each unmasked position in a region of `size`, in tie order.
// Returns their number. `mask` may be null.
inline int ListTaps(Point size, Point step, const uint8_t* mask, int64_t* taps) {
  Point mask_step = GetDenseSteps(size, 1);
  DropLeadingUnitAxes(size, step, mask_step);
  int count = 0;
  for (int64_t x = 0; x < size[2]; ++x) {
    for (int64_t y = 0; y < size[1]; ++y) {
      int64_t tap = Dot({0, y, x}, step), position = Dot({0, y, x}, mask_step);
      for (int64_t z = 0; z < size[0]; ++z, tap += step[0], position += mask_step[0]) {
        if (!mask || mask[position]) taps[count++] = tap;
      }
    }
  }
  return count;
}

inline const uint8_t* GetSampleMask(const Call& call, int64_t sample) {
  return call.mask ? call.mask + sample * call.geometry.input_positions() : nullptr;
}

}  // namespace ordpool::cpu

#endif  // ORDPOOL_CPU_RUNTIME_INDEXING_H_
