// How the strips are dealt out to threads, and what is fetched ahead of them. Neither bears on the result.
#pragma once

#include "ops/attention/strips/rules.h"

ORTOPS_BEGIN_KERNELS
namespace ortops::ORTOPS_ISA {

inline constexpr int64_t kMostStripsPerTask = 12;

// Some strips that read one key head, so that each of its tiles is loaded once for all of them.
struct StripTask {
  Unit unit;
  Placement placement;
  int64_t strips;
  Block blocks[kMostStripsPerTask];
  Range tiles;
};

class StripPlan {
 public:
  StripPlan(const AttentionInputs& in, int64_t threads);

  [[nodiscard]] int64_t tasks() const { return first_task_.back(); }
  [[nodiscard]] int64_t strips_per_task() const { return strips_per_task_; }
  [[nodiscard]] double cycles() const { return cycles_; }
  [[nodiscard]] StripTask task(int64_t index) const;

 private:
  const AttentionInputs& in_;
  int64_t strips_per_task_ = 1;
  double cycles_ = 0;
  Dims first_task_;  // of each sequence
};

// Scratch for one thread. The products work off its `lines`.
class StripPrefetcher {
 public:
  StripPrefetcher(const AttentionArgs& args, const StripPlan& plan, Tasks& tasks);

  // Asks for what follows this tile: the next one, or the task's output and the start of the thread's next task.
  void look_past(const StripTask& task, int64_t tile);
  LineQueue& lines() { return lines_; }

 private:
  void add_tile(const StripTask& task, int64_t tile);
  void add_strips(const StripTask& task, const Tensor& tensor);

  const AttentionArgs& args_;
  const StripPlan& plan_;
  Tasks& tasks_;
  bool pays_;
  LineQueue lines_;
};

}  // namespace ortops::ORTOPS_ISA
ORTOPS_END_KERNELS
