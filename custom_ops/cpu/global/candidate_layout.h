// How top_k_candidates.h partitions the positions of a plane into groups.
#ifndef ORDPOOL_CPU_GLOBAL_CANDIDATE_LAYOUT_H_
#define ORDPOOL_CPU_GLOBAL_CANDIDATE_LAYOUT_H_

#include <cmath>

#include "cpu/global/rank_intervals.h"
#include "cpu/runtime/memory_budget.h"
#include "cpu/simd/target.h"

namespace ordpool::cpu {

// The first positions form a table with `blocks * kBlock` rows and `groups` columns. A group takes
// one position from each row, and keeps `kBlock` candidates. The positions after the table are all
// candidates.
struct CandidateLayout {
  static constexpr int kBlock = 16;
  // Keeps the rounding error of a group's sum small.
  static constexpr int64_t kMaxBlocks = 32;
  // A missed plane costs as much as about twenty others.
  static constexpr double kMaxMissProbability = 0.002;

  int64_t values, groups = 0, blocks = 0;

  // Minimizes the number of candidates, subject to `kMaxMissProbability`.
  template <class T>
  explicit CandidateLayout(const RankIntervals<T>& intervals) : values(intervals.values()) {
    const double top_count = intervals.sorted_count();
    for (int64_t count = 2; count <= std::min(kMaxBlocks, values / kBlock); ++count) {
      CandidateLayout other = *this;
      other.blocks = count;
      other.groups = values / (count * kBlock);
      // The Poisson probability of exactly `kBlock` top values in a group dominates the tail.
      const double mean = top_count * count * kBlock / values;
      const double probability = std::pow(mean, kBlock) * std::exp(-mean) / std::tgamma(kBlock + 1);
      if (mean > kBlock / 2 || probability * other.groups > kMaxMissProbability) break;
      if (other.candidate_count() < candidate_count()) *this = other;
    }
  }

  static CandidateLayout ForUnmasked(const Geometry& geometry) {
    RankIntervals<float> intervals(geometry);
    intervals.Resize(geometry.input_positions());
    return CandidateLayout(intervals);
  }

  int64_t grouped_count() const { return groups * blocks * kBlock; }
  int64_t candidate_count() const { return groups * kBlock + values - grouped_count(); }
  // The scratch rows of a vector of channels: a sum for each group, and the candidates to sort.
  int64_t capacity() const { return groups + candidate_count() + kBlock; }
  // The number of vectors of channels whose candidates fit in the memory budget.
  int64_t CountFittingLists(const Geometry& geometry, DType dtype) const {
    return GetBudgetBytes(geometry, dtype) / (capacity() * ORDPOOL_VECTOR_BYTES);
  }
};

}  // namespace ordpool::cpu

#endif  // ORDPOOL_CPU_GLOBAL_CANDIDATE_LAYOUT_H_
