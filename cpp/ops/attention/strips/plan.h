// How the strips are dealt out to threads, and what is fetched ahead of them. Neither bears on the result.
#pragma once

#include <optional>

#include "ops/attention/strips/rules.h"
#include "simd/line_queue.h"

ORTOPS_BEGIN_KERNELS
namespace ortops::ORTOPS_ISA {

inline constexpr int64_t kMostStripsPerTask = 12;

// Some strips that read one key head, so that each of its tiles is loaded once for all of them.
struct StripTask {
  StripTask(const AttentionInputs& in, int64_t sequence, int64_t key_head)
      : unit(in, sequence, key_head), placement(in.placement(sequence)) {}

  Unit unit;
  Placement placement;
  int64_t strips = 0;
  Block blocks[kMostStripsPerTask];
  // Outside these, nothing is visible.
  Range tiles_of_strip[kMostStripsPerTask];
  Range tiles = {};
};

class StripPlan {
 public:
  StripPlan(const AttentionInputs& in, Threads& threads);

  [[nodiscard]] int64_t tasks() const { return first_task_.back(); }
  [[nodiscard]] int64_t strips_per_task() const { return strips_per_task_; }
  [[nodiscard]] double cycles() const { return cycles_; }
  const StripTask& describe(int64_t index, std::optional<StripTask>& room) const;

 private:
  [[nodiscard]] int64_t heads_per_strip(int64_t queries) const;
  [[nodiscard]] int64_t strips_per_unit(int64_t queries) const;
  [[nodiscard]] int64_t all_strips() const;
  [[nodiscard]] Range tiles_of(const StripTask& task, const Block& block) const;

  const AttentionInputs& in_;
  int64_t group_;                         // the heads that share a key head
  std::optional<Visibility> visibility_;  // of a padded batch with a mask or a bias
  int64_t widest_ = kStrip;               // in lanes
  int64_t strips_per_task_ = 1;
  double cycles_ = 0;
  Dims first_task_;  // of each sequence
};

// One thread's tasks, and the cache lines that it needs next. The products work those off.
class StripQueue {
 public:
  StripQueue(const AttentionArgs& args, const StripPlan& plan, Tasks& tasks);

  // Null at the end.
  const StripTask* take();
  // Asks for what follows this tile: the next one, or the task's output and the start of the next task.
  void look_past(int64_t tile);
  LineQueue& lines() { return lines_; }

 private:
  const StripTask& describe(int64_t index) { return plan_.describe(index, rooms_[described_++ % 2]); }
  void add_tile(const StripTask& task, int64_t tile);
  void add_strips(const StripTask& task, const Tensor& tensor);

  const AttentionArgs& args_;
  const StripPlan& plan_;
  Tasks& tasks_;
  bool prefetches_;
  LineQueue lines_;
  std::optional<StripTask> rooms_[2];  // they take turns
  size_t described_ = 0;
  const StripTask* present_ = nullptr;
  const StripTask* next_ = nullptr;  // once it has been looked at
};

}  // namespace ortops::ORTOPS_ISA
ORTOPS_END_KERNELS
