// A parallel for over shards. Shards depend only on the call, so results are bit-identical for any
// number of threads.
#ifndef ORDPOOL_CPU_RUNTIME_SHARDS_H_
#define ORDPOOL_CPU_RUNTIME_SHARDS_H_

#include <optional>

#include "cpu/runtime/context.h"
#include "cpu/runtime/indexing.h"

namespace ordpool::cpu {

struct Shard {
  Range jobs;
  Range channels;  // All that its jobs access.
};

constexpr int64_t kMaxShards = 256;

// Claims the index of an unprocessed shard, if there is one.
using NextShard = std::function<std::optional<int64_t>()>;

// Runs `work` on up to `context.threads` threads, this one included, until all shards are done.
// Never waits for a thread that has not started, so it is safe to call from the pool itself.
// Rethrows the first exception of any thread, after all started threads have finished.
void ForEachShard(int64_t shards, const ExecutionContext& context,
                  const std::function<void(const NextShard&)>& work);

}  // namespace ordpool::cpu

#endif  // ORDPOOL_CPU_RUNTIME_SHARDS_H_
