#include "core/threads.h"

#include <algorithm>
#include <array>
#include <exception>

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

namespace ortops {
namespace {

// Waking a thread costs about this much.
constexpr double kCyclesPerThread = 12000;
// Small tasks are claimed in runs of about this cost, as long as enough runs remain to even out the threads.
constexpr double kCyclesPerRun = 50000;
constexpr int64_t kRunsPerThread = 4;
// Each thread starts on a share of its own, and so finds in its own caches what it touched in the last call or node.
constexpr int64_t kMostShares = 8;

int64_t threads_for(double cycles, int64_t most) {
  return std::max<int64_t>(1, static_cast<int64_t>(std::min(cycles / kCyclesPerThread, static_cast<double>(most))));
}

// Round to nearest and flush subnormals, whatever the host chose for this thread: results must not depend on which
// thread ran a task, and subnormal arithmetic is many times slower on some processors.
class FloatMode {
 public:
  FloatMode() : saved_(read()) { write(kKernelMode); }
  FloatMode(const FloatMode&) = delete;
  FloatMode& operator=(const FloatMode&) = delete;
  ~FloatMode() { write(saved_); }

 private:
#ifdef __x86_64__
  static constexpr uint64_t kKernelMode = 0x9FC0;  // MXCSR: FTZ, DAZ, exceptions masked
  static uint64_t read() { return _mm_getcsr(); }
  static void write(uint64_t mode) { _mm_setcsr(static_cast<unsigned>(mode)); }
#else
  static constexpr uint64_t kKernelMode = uint64_t{1} << 24;  // FPCR: FZ
  static uint64_t read() {
    uint64_t mode = 0;
    asm volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
  }
  static void write(uint64_t mode) { asm volatile("msr fpcr, %0" : : "r"(mode) : "memory"); }
#endif
  uint64_t saved_;
};

struct Loop {
  std::span<Share> shares;
  int64_t run;
  const void* worker;
  void (*call)(const void*, Tasks&);
  std::atomic<bool> failed = false;
  std::exception_ptr error = nullptr;
};

void work(void* context, size_t slot) {
  Loop& loop = *static_cast<Loop*>(context);
  Tasks tasks(loop.shares, slot % loop.shares.size(), loop.run);
  if (!tasks.any_left()) return;
  const FloatMode mode;
  try {
    loop.call(loop.worker, tasks);
  } catch (...) {
    for (Share& share : loop.shares) share.unclaimed.store(share.end, std::memory_order_relaxed);
    if (!loop.failed.exchange(true)) loop.error = std::current_exception();
  }
}

}  // namespace

bool Tasks::claim() {
  for (; shares_left_ > 0; --shares_left_, share_ = (share_ + 1) % shares_.size()) {
    Share& share = shares_[share_];
    if (share.unclaimed.load(std::memory_order_relaxed) >= share.end) continue;
    next_ = share.unclaimed.fetch_add(run_, std::memory_order_relaxed);
    end_ = std::min(next_ + run_, share.end);
    if (next_ < end_) return true;
  }
  return false;
}

int64_t Threads::worth_waking(double cycles) const { return threads_for(cycles, limit()); }

void Threads::run_erased(int64_t tasks, double cycles, const void* worker, void (*call)(const void*, Tasks&)) {
  const int64_t useful = threads_for(cycles, tasks);
  const int64_t slots = std::min(useful, limit());
  const double runs = slots == 1 ? 1 : std::max(cycles / kCyclesPerRun, static_cast<double>(kRunsPerThread * slots));
  std::array<Share, kMostShares> storage;
  const int64_t shares = std::min(slots, kMostShares);
  for (int64_t share = 0; share < shares; ++share) {
    storage[share].unclaimed.store(tasks * share / shares, std::memory_order_relaxed);
    storage[share].end = tasks * (share + 1) / shares;
  }
  Loop loop{std::span(storage).first(shares),
            std::max<int64_t>(1, static_cast<int64_t>(static_cast<double>(tasks) / runs)), worker, call};
  if (slots > 1) {
    spread(useful, work, &loop);
  } else {
    work(&loop, 0);
  }
  if (loop.error) std::rethrow_exception(loop.error);
}

}  // namespace ortops
