// Parallel loops on the threads of the host, ONNX Runtime or PyTorch. Kernels never start threads.
#pragma once

#include <atomic>
#include <cstdint>
#include <span>

#include "core/buffer.h"

namespace ortops {

// A stretch of task indices, on a cache line of its own.
struct alignas(kCacheLine) Share {
  std::atomic<int64_t> unclaimed;
  int64_t end;
};

// One thread's access to the tasks: those of its own share, and then what is left of the others. It claims `run` of
// them at a time, since neighbouring small tasks share pages and cache lines.
class Tasks {
 public:
  Tasks(std::span<Share> shares, size_t own, int64_t run)
      : shares_(shares), share_(own), shares_left_(shares.size()), run_(run) {}

  bool take(int64_t& task) {
    if (!any_left()) return false;
    task = next_++;
    return true;
  }
  // The task that `take` gives next. No other thread can have it from now on, so ask late.
  bool peek(int64_t& task) {
    if (!any_left()) return false;
    task = next_;
    return true;
  }
  bool any_left() { return next_ < end_ || claim(); }

 private:
  bool claim();

  std::span<Share> shares_;
  size_t share_;
  size_t shares_left_;
  int64_t run_;
  int64_t next_ = 0;
  int64_t end_ = 0;
};

class Threads {
 public:
  Threads() = default;
  Threads(const Threads&) = delete;
  Threads& operator=(const Threads&) = delete;
  virtual ~Threads() = default;

  // About as many threads as may take part. It may steer how work is cut, but never the order of a sum.
  [[nodiscard]] virtual int64_t limit() const = 0;
  // Those of them that a job of this cost repays.
  [[nodiscard]] int64_t worth_waking(double cycles) const;

  // Calls `worker(Tasks&)` on each thread that joins in; a worker makes its scratch, then takes tasks until none are
  // left. `cycles` is a rough total cost, which keeps small jobs on the calling thread. Workers run with subnormals
  // flushed to zero, and their first exception is rethrown here.
  template <class Worker>
  void run(int64_t tasks, double cycles, const Worker& worker) {
    run_erased(tasks, cycles, &worker,
               [](const void* erased, Tasks& queue) { (*static_cast<const Worker*>(erased))(queue); });
  }

  // The same for tasks that need no scratch: `body(task)`.
  template <class Body>
  void for_each(int64_t tasks, double cycles, const Body& body) {
    run(tasks, cycles, [&](Tasks& queue) {
      for (int64_t task = 0; queue.take(task);) body(task);
    });
  }

 protected:
  // Calls `slot(context, index)`, which never throws, once or more with any indices, and waits. The job has work for
  // `slots` threads, which may be more than there are.
  virtual void spread(int64_t slots, void (*slot)(void*, size_t), void* context) = 0;

 private:
  void run_erased(int64_t tasks, double cycles, const void* worker, void (*call)(const void*, Tasks&));
};

}  // namespace ortops
