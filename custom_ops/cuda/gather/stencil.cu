// The input gradient of overlapping windows of a fixed size and stride, by rank counting in a
// stencil that is held in registers.
//
// Cost: for each input, one comparison with every value of the windows that cover it. Invariant: a
// thread writes only its own cell's gradients, so no atomics are needed. A ReLU does not change the
// ranks of positive values, which alone get a gradient.

#include "cuda/algorithms.cuh"
#include "cuda/runtime/tensors.cuh"
#include "cuda/runtime/tiling.cuh"

namespace ordpool::cuda {
namespace {

// One axis, divided into cells of `Stride` inputs. Each cell starts where a window does, and a
// thread reads the `kReach` inputs of the `kWindows` windows that cover its cell.
template <int Window, int Stride>
struct StencilAxis {
  static_assert(Stride <= Window);
  static constexpr int kWindow = Window, kStride = Stride, kWindows = (Window - 1) / Stride + 1;
  static constexpr int kCell = (kWindows - 1) * Stride, kReach = kCell + Window;
  // The number of sizes that a window can have, unclipped or clipped.
  static constexpr int kSizes = 1 + Window / 2;

  static constexpr bool Covers(int window, int i) { return kCell + i < window * Stride + Window; }
};

// A block tabulates its weights for each kind of window: one for each pair of sizes, and a last one
// of zeros for absent windows. One page holds a channel of each lane, as [kind][rank][lane].
constexpr int kStencilLanes = 32;
template <class Rows, class Columns>
struct WeightTable {
  static constexpr int kRanks = Rows::kWindow * Columns::kWindow;
  static constexpr int kAbsent = Rows::kSizes * Columns::kSizes, kKinds = kAbsent + 1;
  static constexpr int kPage = kKinds * kRanks * kStencilLanes;
};

constexpr int kMinStripWidth = 16;

struct AxisLayout {
  int inputs, outputs, pad;
  uint32_t input_stride, output_stride;
  int min_size;  // The size of the smallest clipped window, or 0 if none is clipped.

  // The inverse of `AxisView::size_index`.
  ORDPOOL_DEVICE int GetSize(int index, int window) const {
    return index ? min_size + index - 1 : window;
  }
};

template <class T>
struct StencilParams {
  Tensors<T> tensors;
  Tiling tiling;
  Strides32 input, output;
  bool relu;
  AxisLayout axes[2] = {};
  // Cells are visited in vertical strips, so that the rows last read are still cached.
  Divider strip_width = {}, height = {}, strips = {};
  uint32_t cells = 0;
};

// A thread's offsets along one axis. They are clamped to the border, so every load is in bounds.
template <class C>
struct AxisView {
  uint32_t inputs[C::kReach], outputs[C::kWindows];
  bool is_valid[C::kReach], has_window[C::kWindows];
  int size_index[C::kWindows];  // 0 for an unclipped window, then from `min_size` up.

  ORDPOOL_DEVICE AxisView(const AxisLayout& axis, int cell) {
    const int first_output = cell + int(uint32_t(axis.pad) / C::kStride) - (C::kWindows - 1);
    const int first_input = first_output * C::kStride - axis.pad;
#pragma unroll
    for (int i = 0; i < C::kReach; ++i) {
      const int nearest = std::min(std::max(first_input + i, 0), axis.inputs - 1);
      inputs[i] = nearest * axis.input_stride;
      is_valid[i] = nearest == first_input + i;
    }
#pragma unroll
    for (int w = 0; w < C::kWindows; ++w) {
      const int nearest = std::min(std::max(first_output + w, 0), axis.outputs - 1);
      outputs[w] = nearest * axis.output_stride;
      has_window[w] = nearest == first_output + w;
      const int start = first_input + w * C::kStride;
      const int size = std::min(start + C::kWindow, axis.inputs) - std::max(start, 0);
      const bool is_unclipped =
          is_valid[w * C::kStride] && is_valid[w * C::kStride + C::kWindow - 1];
      size_index[w] = is_unclipped ? 0 : C::kSizes > 2 ? 1 + size - axis.min_size : 1;
      ORDPOOL_CUDA_ASSERT(!has_window[w] || (size_index[w] < C::kSizes &&
                                             axis.GetSize(size_index[w], C::kWindow) == size));
    }
  }
};

// The inputs around one cell.
template <class Rows, class Columns, class T, int V>
struct Stencil {
  using L = LanesFor<T, V>;
  AxisView<Columns> columns;
  AxisView<Rows> rows;
  Pack<T, V> inputs[Rows::kReach][Columns::kReach];

  // The rank of inputs[y][x] in the window with the corner (top, left), for the channels from `v`
  // on. Summing by column lets the compiler reuse counts between windows.
  ORDPOOL_DEVICE typename L::Count CountRanks(int v, int top, int left, int y, int x) const {
    typename L::Count rank = L::MakeCount(0);
#pragma unroll
    for (int j = left; j < left + Columns::kWindow; ++j) {
      typename L::Count column = L::MakeCount(0);
#pragma unroll
      for (int i = top; i < top + Rows::kWindow; ++i) {
        if (i == y && j == x) continue;
        const auto outranks =
            L::CountIfAbove(inputs[i][j].template GetLanes<L>(v),
                            inputs[y][x].template GetLanes<L>(v), j < x || (j == x && i < y));
        column = L::AddIf(rows.is_valid[i], outranks, column);
      }
      rank = L::AddIf(columns.is_valid[j], column, rank);
    }
    return rank;
  }
};

template <class Rows, class Columns, int V, class T>
ORDPOOL_DEVICE void GatherCell(const StencilParams<T>& params, uint32_t cell, uint32_t channel,
                               const float* table, int lanes) {
  using L = LanesFor<T, V>;
  using Table = WeightTable<Rows, Columns>;
  const int strip_column = params.strip_width.DivMod(cell), cell_row = params.height.DivMod(cell);
  const int strip = params.strips.DivMod(cell);
  Stencil<Rows, Columns, T, V> stencil = {
      {params.axes[1], strip * int(params.strip_width.divisor()) + strip_column},
      {params.axes[0], cell_row},
      {}};
  const auto& [columns, rows, inputs] = stencil;
  const Tensors<T> tensors = params.tensors.WithOffsets(
      params.input.GetSampleOffset(cell) + channel * params.input.channel,
      params.output.GetSampleOffset(cell) + channel * params.output.channel);
#pragma unroll
  for (int s = 0; s < Rows::kReach * Columns::kReach; ++s) {
    const int i = s / Columns::kReach, j = s % Columns::kReach;
    stencil.inputs[i][j] = Pack<T, V>::Load(tensors.input + (rows.inputs[i] + columns.inputs[j]));
  }

  float grads[Rows::kStride * Columns::kStride][V] = {};
#pragma unroll
  for (int w = 0; w < Rows::kWindows * Columns::kWindows; ++w) {
    const int wy = w / Columns::kWindows, wx = w % Columns::kWindows;
    const bool exists = rows.has_window[wy] && columns.has_window[wx];
    auto output_grad = Pack<T, V>::Broadcast(0);
    if (exists) {
      output_grad =
          Pack<T, V>::Load(tensors.output_grad + (rows.outputs[wy] + columns.outputs[wx]));
    }
    const int kind =
        exists ? Columns::kSizes * rows.size_index[wy] + columns.size_index[wx] : Table::kAbsent;
    const float* weights = table + kind * Table::kRanks * lanes;
#pragma unroll
    for (int p = 0; p < Rows::kStride * Columns::kStride; ++p) {
      const int y = p / Columns::kStride, x = p % Columns::kStride;
      if (!Rows::Covers(wy, y) || !Columns::Covers(wx, x)) continue;
#pragma unroll
      for (int first = 0; first < V; first += L::kSize) {
        const auto ranks = stencil.CountRanks(first, wy * Rows::kStride, wx * Columns::kStride,
                                              Rows::kCell + y, Columns::kCell + x);
#pragma unroll
        for (int v = first; v < first + L::kSize; ++v) {
          const int rank = L::Get(ranks, v - first);
          grads[p][v] += weights[v * Table::kPage + rank * lanes] * output_grad[v];
        }
      }
    }
  }

  if (params.relu) {
#pragma unroll
    for (int p = 0; p < Rows::kStride * Columns::kStride; ++p) {
      inputs[Rows::kCell + p / Columns::kStride][Columns::kCell + p % Columns::kStride]
          .ApplyReluGrad(grads[p]);
    }
  }
#pragma unroll
  for (int p = 0; p < Rows::kStride * Columns::kStride; ++p) {
    const int i = Rows::kCell + p / Columns::kStride, j = Columns::kCell + p % Columns::kStride;

    if (rows.is_valid[i] && columns.is_valid[j]) {
      Pack<T, V>::FromValues(grads[p]).Store(tensors.input_grad +
                                             (rows.inputs[i] + columns.inputs[j]));
    }
  }
}

template <class Rows, class Columns, class T, int V>
__global__ void __launch_bounds__(kThreads, Rows::kReach > 5 ? 1 : 2)
    StencilKernel(const __grid_constant__ StencilParams<T> params) {
  using Table = WeightTable<Rows, Columns>;
  constexpr int kRanks = Table::kRanks, kKinds = Table::kKinds;
  __shared__ float table[V][Table::kPage];
  const Tiling& tiling = params.tiling;
  const ThreadCoordinates thread = tiling.GetThreadCoordinates();

#pragma unroll 1
  for (int entry = thread.row; thread.active && entry < V * kKinds * kRanks; entry += tiling.rows) {
    const int rank = entry % kRanks, kind = entry / kRanks % kKinds, v = entry / kRanks / kKinds;
    const int n = params.axes[0].GetSize(kind / Columns::kSizes, Rows::kWindow) *
                  params.axes[1].GetSize(kind % Columns::kSizes, Columns::kWindow);
    table[v][(kind * kRanks + rank) * tiling.lanes + thread.lane] =
        kind != Table::kAbsent && rank < n ? params.tensors.weights(thread.channel + v, n, rank)
                                           : 0;
  }
  __syncthreads();

  const uint32_t begin = thread.part * tiling.run;
  const uint32_t end = thread.active ? std::min(begin + tiling.run, params.cells) : 0;
#pragma unroll 1
  for (uint32_t cell = begin + thread.row; cell < end; cell += tiling.rows) {
    GatherCell<Rows, Columns, V>(params, cell, thread.channel, table[0] + thread.lane,
                                 tiling.lanes);
  }
}

template <class Rows, class Columns, class T, int V>
void Launch(const Call& call, Queue& queue) {
  const Geometry& geometry = call.geometry;
  StencilParams<T> params = {Tensors<T>(call),
                             Tiling(geometry, {0, geometry.channels}, {kThreads, kStencilLanes, V}),
                             Strides32(Strides::ForInput(geometry)),
                             Strides32(Strides::ForOutput(geometry)), geometry.relu};
  int64_t cells[2];
  for (int i = 0; i < 2; ++i) {
    const Axis& axis = geometry.axes[1 + i];
    const int64_t min_size =
        std::min(axis.GetInputRange(0).size(), axis.GetInputRange(axis.output - 1).size());
    params.axes[i] = {int(axis.input),
                      int(axis.output),
                      int(axis.pad),
                      params.input.axes[1 + i],
                      params.output.axes[1 + i],
                      min_size < axis.window ? int(min_size) : 0};
    cells[i] = CeilDiv(axis.input + axis.pad % axis.stride, axis.stride);
  }
  const int64_t strips = CeilDiv(cells[1], std::max(params.tiling.rows, kMinStripWidth));
  params.strip_width = Divider(CeilDiv(cells[1], strips));
  params.height = Divider(cells[0]);
  params.strips = Divider(strips);
  params.cells = geometry.batch * cells[0] * strips * params.strip_width.divisor();
  params.tiling.SplitPositions(params.cells, V * Rows::kWindow * Columns::kWindow, queue);
  queue.Launch(StencilKernel<Rows, Columns, T, V>,
               CeilDiv(params.cells, params.tiling.run) * params.tiling.tiles, params);
}

}  // namespace

template <int RowWindow, int RowStride, int ColumnWindow, int ColumnStride>
void RunStencilGather(const Call& call, Queue& queue) {
  using Rows = StencilAxis<RowWindow, RowStride>;
  using Columns = StencilAxis<ColumnWindow, ColumnStride>;
  VisitElementType(call.dtype, [&](auto element) {
    using T = decltype(element);
    if constexpr (!std::is_same_v<T, double>) {
      // As many channels as fit the registers.
      constexpr int kPack = Rows::kReach > 5                                           ? 1
                            : sizeof(T) == 4 && Rows::kWindows * Columns::kWindows > 4 ? 2
                                                                                       : 4;
      (CanPackChannels<T>(call, kPack) ? Launch<Rows, Columns, T, kPack>
                                       : Launch<Rows, Columns, T, 1>)(call, queue);
    }
  });
}

template void RunStencilGather<1, 1, 3, 1>(const Call&, Queue&);
template void RunStencilGather<1, 1, 3, 2>(const Call&, Queue&);
template void RunStencilGather<2, 1, 2, 1>(const Call&, Queue&);
template void RunStencilGather<3, 1, 3, 1>(const Call&, Queue&);
template void RunStencilGather<3, 2, 3, 2>(const Call&, Queue&);
template void RunStencilGather<5, 1, 5, 1>(const Call&, Queue&);
template void RunStencilGather<5, 2, 5, 2>(const Call&, Queue&);

}  // namespace ordpool::cuda
