#include "core/threads.h"

#include <algorithm>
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
  int64_t tasks;
  int64_t run;
  const void* worker;
  void (*call)(const void*, Tasks&);
  std::atomic<int64_t> unclaimed = 0;
  std::atomic<bool> failed = false;
  std::exception_ptr error = nullptr;
};

void work(void* context) {
  Loop& loop = *static_cast<Loop*>(context);
  if (loop.unclaimed.load(std::memory_order_relaxed) >= loop.tasks) return;
  const FloatMode mode;
  try {
    Tasks tasks(loop.unclaimed, loop.tasks, loop.run);
    loop.call(loop.worker, tasks);
  } catch (...) {
    loop.unclaimed.store(loop.tasks, std::memory_order_relaxed);
    if (!loop.failed.exchange(true)) loop.error = std::current_exception();
  }
}

}  // namespace

void Threads::run_erased(int64_t tasks, double cycles, const void* worker, void (*call)(const void*, Tasks&)) {
  const double runs = std::max(cycles / kCyclesPerRun, static_cast<double>(kRunsPerThread * limit()));
  Loop loop{tasks, std::max<int64_t>(1, static_cast<int64_t>(static_cast<double>(tasks) / runs)), worker, call};
  const auto worthwhile = static_cast<int64_t>(std::min(cycles / kCyclesPerThread, static_cast<double>(limit())));
  const int64_t slots = std::min(tasks, worthwhile);
  if (slots > 1) {
    spread(slots, work, &loop);
  } else {
    work(&loop);
  }
  if (loop.error) std::rethrow_exception(loop.error);
}

}  // namespace ortops
