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
  Tasks tasks;
  const void* worker;
  void (*call)(const void*, Tasks&);
  std::atomic<bool> failed = false;
  std::exception_ptr error = nullptr;
};

void work(void* context) {
  Loop& loop = *static_cast<Loop*>(context);
  if (loop.tasks.done()) return;
  const FloatMode mode;
  try {
    loop.call(loop.worker, loop.tasks);
  } catch (...) {
    loop.tasks.cancel();
    if (!loop.failed.exchange(true)) loop.error = std::current_exception();
  }
}

}  // namespace

void Threads::run_erased(int64_t tasks, double cycles, const void* worker, void (*call)(const void*, Tasks&)) {
  Loop loop{Tasks(tasks), worker, call};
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
