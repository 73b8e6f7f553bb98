// The format of counted ranks. A word is a vector that holds, in each lane, four ranks as bytes.
#ifndef ORDPOOL_CPU_SORT_PACKED_RANKS_H_
#define ORDPOOL_CPU_SORT_PACKED_RANKS_H_

namespace ordpool::cpu {

constexpr int kRanksPerWord = 4;
constexpr int kMaxPackedRanks = 256;

constexpr int CountWords(int ranks) { return (ranks + kRanksPerWord - 1) / kRanksPerWord; }

}  // namespace ordpool::cpu

#endif  // ORDPOOL_CPU_SORT_PACKED_RANKS_H_
