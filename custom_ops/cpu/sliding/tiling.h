// Cache blocking: divides a call into jobs, which are tiles whose lanes all have the same window
// geometry. Lanes run over channels, or over equally shaped tiles.
//
// Invariant: a job owns its part of the input gradient and recomputes the adjacent tiles' windows
// that overlap it (the halo), so no two jobs write the same element and half types are rounded
// once.
#ifndef ORDPOOL_CPU_SLIDING_TILING_H_
#define ORDPOOL_CPU_SLIDING_TILING_H_

#include <vector>

#include "cpu/runtime/shards.h"

namespace ordpool::cpu {

constexpr int kMaxLanes = 16;
// Input vectors in a tile. Small tiles stay in the L1 cache, but overlapping windows recompute less
// in large ones, and transposed lanes get rows long enough for the prefetcher.
constexpr int64_t kSmallTile = 512, kLargeTile = 8192;

// Consecutive windows along one axis with the same number of valid values.
struct Segment {
  Range windows;
  bool recomputed;  // They belong to the previous tile, which accumulates their weight gradient.
};

// Consecutive tiles along one axis that are equally shaped.
struct TileRun {
  Axis local;           // The windows, relative to the inputs that the tile spans.
  int64_t recomputed;   // The number of leading windows that belong to the previous tile.
  int64_t first_owned;  // The tile owns its inputs from here up to `owned_end`.
  int64_t owned_end;
  int64_t first_input, first_window;  // Where the run's first tile starts.
  int64_t count = 1;
  std::vector<Segment> segments = {};
};

struct TileShape {
  std::array<TileRun, kAxes> runs;
  Point inputs, windows;
  bool windows_abut;  // They neither overlap nor leave gaps, though inputs may remain at the end.
  int64_t tiles;      // In one sample.
  int64_t first_job, jobs;
};

struct Job {
  const TileShape* shape;
  int64_t sample;  // Lane 0's; all lanes' if there is a mask.
  Range channels;  // All that the job accesses.
  int groups;      // Vectors per position.
  int lanes;       // The number in use. The others repeat lane 0.
  // Where each lane's tile starts, in elements, and its first channel.
  int64_t input[kMaxLanes], pooled[kMaxLanes], channel[kMaxLanes];
};

class TilePlan {
 public:
  TilePlan(const Call& call, bool across_channels);

  const std::vector<Shard>& shards() const { return shards_; }
  Job GetJob(int64_t index) const;

  // Whether a vector's lanes are non-contiguous in the tensors.
  bool transposed() const { return !across_channels_ || geometry_.channels_first; }
  // Elements between adjacent positions of the tensors.
  const Point& input_step() const { return input_step_; }
  const Point& pooled_step() const { return pooled_step_; }
  // The total number of vectors that the jobs load, however many of their lanes are in use.
  int64_t work() const { return work_; }

 private:
  void ChooseTile(int64_t groups);
  std::vector<TileRun> SplitAxis(int index, bool backward) const;
  void AddShape(const std::array<TileRun, kAxes>& runs);
  void AddShards();
  void SetLane(int lane, int64_t tile, int64_t channel, Job& job) const;

  Geometry geometry_;
  int lanes_;
  bool across_channels_;
  int64_t input_bytes_;
  Point input_step_, pooled_step_, tile_;
  int64_t blocks_ = 1;  // Across channels: the number of jobs that share a tile.
  int64_t work_ = 0;
  std::vector<TileShape> shapes_;
  std::vector<Shard> shards_;
};

}  // namespace ordpool::cpu

#endif  // ORDPOOL_CPU_SLIDING_TILING_H_
