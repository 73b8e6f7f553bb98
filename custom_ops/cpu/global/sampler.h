// Pseudo-random sampling that is the same on every run, and uncorrelated with periodic inputs.
#ifndef ORDPOOL_CPU_GLOBAL_SAMPLER_H_
#define ORDPOOL_CPU_GLOBAL_SAMPLER_H_

#include <algorithm>
#include <vector>

#include "cpu/runtime/indexing.h"

namespace ordpool::cpu {

// A linear congruential generator.
class Sampler {
 public:
  int64_t DrawBelow(int64_t end) {
    state_ = state_ * 6364136223846793005 + 1442695040888963407;
    return (state_ >> 32) * end >> 32;
  }

 private:
  uint64_t state_ = 0;
};

// A stratified sample of the positions of a plane.
inline std::vector<int32_t> SamplePositions(int64_t positions) {
  std::vector<int32_t> sampled(std::min<int64_t>(CeilDiv(positions, 16), 1024));
  Sampler sampler;
  for (size_t i = 0; i < sampled.size(); ++i) {
    const Range part = GetPart(positions, sampled.size(), i);
    sampled[i] = part.begin + sampler.DrawBelow(part.size());
  }
  return sampled;
}

}  // namespace ordpool::cpu

#endif  // ORDPOOL_CPU_GLOBAL_SAMPLER_H_
