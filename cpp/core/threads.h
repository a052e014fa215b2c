// Parallel loops on the threads of the host, ONNX Runtime or PyTorch. Kernels never start threads.
#pragma once

#include <atomic>
#include <cstdint>

namespace ortops {

// Hands out the indices 0 to count - 1, each once, to whichever thread asks first.
class Tasks {
 public:
  explicit Tasks(int64_t count) : count_(count) {}

  bool take(int64_t& task) {
    task = next_.fetch_add(1, std::memory_order_relaxed);
    return task < count_;
  }
  [[nodiscard]] bool done() const { return next_.load(std::memory_order_relaxed) >= count_; }
  void cancel() { next_.store(count_, std::memory_order_relaxed); }

 private:
  int64_t count_;
  std::atomic<int64_t> next_ = 0;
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
