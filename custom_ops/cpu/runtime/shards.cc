#include "cpu/runtime/shards.h"

#include <unistd.h>

#include <atomic>
#include <condition_variable>
#include <exception>
#include <memory>
#include <mutex>

namespace ordpool::cpu {
namespace {

// Outlives the call, for threads that start after the last shard is done.
struct Progress {
  std::atomic<int64_t> claimed{0};
  std::mutex mutex;
  std::condition_variable idle;
  int active_threads = 0;
  std::exception_ptr error;  // The first that was thrown.
};

// Divides the shards into a run for each thread, and takes from the runs round-robin. Adjacent
// shards often share cache lines, so running them concurrently would cause false sharing.
int64_t GetInterleavedIndex(int64_t claim, int64_t shards, int64_t runs) {
  const int64_t run = claim % runs;
  return run * (shards / runs) + std::min(run, shards % runs) + claim / runs;
}

}  // namespace

int64_t GetCacheBytes() {
  // A virtual machine reports a cache that it shares, and some systems report none.
  constexpr int64_t kMinBytes = 8 << 20;
#ifdef _SC_LEVEL3_CACHE_SIZE
  static const int64_t bytes =
      std::clamp<int64_t>(sysconf(_SC_LEVEL3_CACHE_SIZE), kMinBytes, 32 << 20);
  return bytes;
#else
  return kMinBytes;
#endif
}

void ForEachShard(int64_t shards, const ExecutionContext& context,
                  const std::function<void(const NextShard&)>& work) {
  const auto progress = std::make_shared<Progress>();
  const auto run_shards = [progress, shards, &context, &work] {
    std::unique_lock lock(progress->mutex);
    if (progress->claimed >= shards) return;
    ++progress->active_threads;
    lock.unlock();
    std::exception_ptr error;
    try {
      const AllocatorScope scope(context.allocator);
      work([&]() -> std::optional<int64_t> {
        const int64_t claim = progress->claimed++;
        if (claim >= shards) return std::nullopt;
        return GetInterleavedIndex(claim, shards, context.threads);
      });
    } catch (...) {
      error = std::current_exception();
      progress->claimed = shards;
    }
    lock.lock();
    if (!progress->error) progress->error = error;
    if (--progress->active_threads == 0) progress->idle.notify_one();
  };
  const int threads = std::min<int64_t>(context.threads, shards);
  if (threads > 1) context.schedule(threads - 1, run_shards);
  run_shards();
  std::unique_lock lock(progress->mutex);
  progress->idle.wait(lock, [&] { return progress->active_threads == 0; });
  if (progress->error) std::rethrow_exception(progress->error);
}

}  // namespace ordpool::cpu
