// How many threads come to one node's loops. A session does not tell its pool's size, and a job that is cut for 64
// cores takes a quarter longer on two threads than it need.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>

namespace ortops {

// Several runs may use it at once. A lost update only delays what it learns.
class Turnout {
 public:
  explicit Turnout(int64_t cores) : cores_(std::max(kFewest, cores)) {}

  // All cores, until some loops in a row have drawn no more threads than before.
  [[nodiscard]] int64_t expected() const { return shortages_ < kConvincing ? cores_ : most_.load(); }

  // A loop that has work for just the expected threads gets a spare slot, which shows if there are more.
  [[nodiscard]] int64_t to_offer(int64_t useful) const {
    return std::min(cores_, useful == expected() ? useful + 1 : useful);
  }

  // ONNX Runtime cuts a loop's slots into a run for each thread, eight at most. So threads start this far apart.
  [[nodiscard]] int64_t spacing(int64_t offered) const {
    constexpr int64_t kMostRuns = 8;
    return std::max<int64_t>(1, offered / std::min(expected(), kMostRuns));
  }

  [[nodiscard]] bool learns_from(int64_t offered) const { return offered > most_; }

  void record(int64_t offered, int64_t came) {
    if (came > most_) {
      most_ = came;
      shortages_ = 0;
    }
    if (came < offered && shortages_ < kConvincing) ++shortages_;
  }

 private:
  static constexpr int64_t kFewest = 2;  // a pool can be larger than a quota
  static constexpr int64_t kConvincing = 2;

  int64_t cores_;
  std::atomic<int64_t> most_ = kFewest;
  std::atomic<int64_t> shortages_ = 0;
};

// Numbers the slots by their run, so that each thread starts on another share of the tasks.
struct Runs {
  static void slot(void* self, size_t index) {
    const Runs& runs = *static_cast<Runs*>(self);
    runs.inner(runs.context, index / runs.spacing);
  }

  void (*inner)(void*, size_t);
  void* context;
  int64_t spacing;
};

// Counts the slots that begin before any has ended. Each of those has a thread of its own.
class Headcount {
 public:
  Headcount(void (*slot)(void*, size_t), void* context) : slot_(slot), context_(context) {}

  static void slot(void* self, size_t index) {
    Headcount& count = *static_cast<Headcount*>(self);
    if (!count.one_has_ended_.load(std::memory_order_relaxed)) count.came_.fetch_add(1, std::memory_order_relaxed);
    count.slot_(count.context_, index);
    count.one_has_ended_.store(true, std::memory_order_relaxed);
  }

  [[nodiscard]] int64_t came() const { return came_; }

 private:
  void (*slot_)(void*, size_t);
  void* context_;
  std::atomic<int64_t> came_ = 0;
  std::atomic<bool> one_has_ended_ = false;
};

}  // namespace ortops
