// Parallel loops on the threads of the host, ONNX Runtime or PyTorch. Kernels never start threads.
#pragma once

#include <atomic>
#include <cstdint>

namespace ortops {

// One thread's access to a queue of the indices 0 to count - 1. It claims `run` of them at a time: neighbouring small
// tasks share pages and cache lines.
class Tasks {
 public:
  Tasks(std::atomic<int64_t>& unclaimed, int64_t count, int64_t run)
      : unclaimed_(unclaimed), count_(count), run_(run) {}

  bool take(int64_t& task) {
    if (next_ == end_) {
      next_ = unclaimed_.fetch_add(run_, std::memory_order_relaxed);
      end_ = next_ + run_;
    }
    task = next_++;
    return task < count_;
  }

 private:
  std::atomic<int64_t>& unclaimed_;
  int64_t count_;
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

  // At least as many threads as may take part. It may steer how work is cut, but never the order of a sum.
  [[nodiscard]] virtual int64_t limit() const = 0;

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
  // Calls `slot(context)`, which never throws, up to `slots` times and at least once, and waits for all of them.
  virtual void spread(int64_t slots, void (*slot)(void*), void* context) = 0;

 private:
  void run_erased(int64_t tasks, double cycles, const void* worker, void (*call)(const void*, Tasks&));
};

}  // namespace ortops
