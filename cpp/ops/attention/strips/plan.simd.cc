#include "ops/attention/strips/plan.h"

#include <utility>

ORTOPS_BEGIN_KERNELS
namespace ortops::ORTOPS_ISA {
namespace {

constexpr int64_t kTasksPerThread = 4;
constexpr int64_t kMostLinesAhead = 4096;

}  // namespace

StripPlan::StripPlan(const AttentionInputs& in, Threads& threads)
    : in_(in), group_(in.heads() / in.key_heads()), first_task_(in.sequences() + 1) {
  if (in.key_tokens == nullptr && (in.mask.present() || in.bias.present())) visibility_.emplace(in, threads);
  // Narrower strips, if threads would be left without one.
  while (widest_ > kLanes && all_strips() < threads.limit()) widest_ -= kLanes;
  // The softmax of a vector of scores takes as long as this many channels, and loading a query as this many keys.
  constexpr double kSoftmaxChannels = 12;
  constexpr double kLoadingKeys = 16;
  int64_t most_strips = 0;
  for (int64_t s = 0; s < in.sequences(); ++s) {
    const Sequence sequence = in.sequence(s);
    most_strips = std::max(most_strips, strips_per_unit(sequence.queries));
    cycles_ +=
        static_cast<double>(ceil_div(sequence.queries, kLanes)) * (static_cast<double>(sequence.keys) + kLoadingKeys);
  }
  cycles_ *=
      static_cast<double>(in.heads()) * (static_cast<double>(in.width() + in.value_width()) + kSoftmaxChannels) / 2;
  const int64_t fitting = std::min({kMostStripsPerTask, kTaskFloats / Strip::floats(in), most_strips});
  strips_per_task_ = std::max<int64_t>(1, std::min(fitting, all_strips() / (threads.limit() * kTasksPerThread)));
  for (int64_t s = 0; s < in.sequences(); ++s) {
    const int64_t per_unit = ceil_div(strips_per_unit(in.sequence(s).queries), strips_per_task_);
    first_task_[s + 1] = first_task_[s] + per_unit * in.key_heads();
  }
}

int64_t StripPlan::heads_per_strip(int64_t queries) const {
  if (group_ == 1 || queries == 0 || !treats_heads_alike(in_)) return 1;
  return std::clamp<int64_t>(widest_ / queries, 1, group_);
}

int64_t StripPlan::strips_per_unit(int64_t queries) const {
  return ceil_div(queries, widest_) * ceil_div(group_, heads_per_strip(queries));
}

int64_t StripPlan::all_strips() const {
  int64_t strips = 0;
  for (int64_t s = 0; s < in_.sequences(); ++s) strips += strips_per_unit(in_.sequence(s).queries);
  return strips * in_.key_heads();
}

// A unit's strips go by queries, then by head. Its last task comes first: under a causal rule that costs most.
const StripTask& StripPlan::describe(int64_t index, std::optional<StripTask>& room) const {
  const int64_t sequence = std::ranges::upper_bound(first_task_, index) - first_task_.begin() - 1;
  const int64_t per_unit = (first_task_[sequence + 1] - first_task_[sequence]) / in_.key_heads();
  index -= first_task_[sequence];
  StripTask& task = room.emplace(in_, sequence, index / per_unit);

  const int64_t queries = task.unit.sequence.queries;
  const int64_t heads = heads_per_strip(queries);
  const int64_t vectors = ceil_div(queries, kLanes);
  const int64_t cuts = ceil_div(queries, widest_);
  const int64_t per_cut = ceil_div(group_, heads);
  const int64_t place = per_unit - 1 - index % per_unit;
  const int64_t first = cuts * per_cut * place / per_unit;
  task.strips = cuts * per_cut * (place + 1) / per_unit - first;
  // A head's strips differ by one vector at most: a strip of one loads as much as it multiplies.
  const auto edge = [&](int64_t cut) { return std::min(queries, vectors * cut / cuts * kLanes); };
  for (int64_t slot = 0; slot < task.strips; ++slot) {
    const int64_t cut = (first + slot) / per_cut;
    const int64_t head = (first + slot) % per_cut * heads;
    task.blocks[slot] = {task.unit.key_head * group_ + head, std::min(heads, group_ - head), edge(cut),
                         edge(cut + 1) - edge(cut)};
    task.tiles_of_strip[slot] = tiles_of(task, task.blocks[slot]);
    task.tiles = task.tiles.around(task.tiles_of_strip[slot]);
  }
  return task;
}

Range StripPlan::tiles_of(const StripTask& task, const Block& block) const {
  const int64_t end = block.first_query + block.queries;
  if (!visibility_) return visible_tiles(in_, task.placement, {block.first_query, end});
  // Masks are summarised by tiles of queries, and a strip may lie in two.
  const int64_t middle = std::min(end, round_up(block.first_query + 1, kTile));
  const auto part = [&](int64_t first, int64_t last) {
    return first < last ? visibility_->tiles(task.unit, Block{block.first_head, block.heads, first, last - first})
                        : Range{0, 0};
  };
  return part(block.first_query, middle).around(part(middle, end));
}

StripQueue::StripQueue(const AttentionArgs& args, const StripPlan& plan, Tasks& tasks)
    : args_(args),
      plan_(plan),
      tasks_(tasks),
      prefetches_(!fits_second_level(args.in)),
      lines_(prefetches_ ? kMostLinesAhead : 0) {}

const StripTask* StripQueue::take() {
  int64_t index = 0;
  if (!tasks_.take(index)) return nullptr;
  present_ = next_ != nullptr ? std::exchange(next_, nullptr) : &describe(index);
  return present_;
}

void StripQueue::look_past(int64_t tile) {
  if (!prefetches_) return;
  const AttentionInputs& in = args_.in;
  const StripTask& task = *present_;
  lines_.clear();
  if (tile + 1 < task.tiles.end) {
    add_tile(task, tile + 1);
  } else {
    if (args_.output.present()) add_strips(task, args_.output);
    if (int64_t index = 0; tasks_.peek(index)) {
      next_ = &describe(index);
      add_strips(*next_, in.query);
      if (!next_->tiles.empty()) add_tile(*next_, next_->tiles.begin);
    }
  }
  // A step of a product takes in about this many of a strip's keys times channels.
  constexpr int64_t kPerStep = 16;
  lines_.finish_within(task.strips * task.unit.keys_in(tile) * (in.width() + in.value_width()) / kPerStep);
}

void StripQueue::add_tile(const StripTask& task, int64_t tile) {
  const AttentionInputs& in = args_.in;
  const int64_t keys = task.unit.keys_in(tile);
  for (const Tensor* tensor : {&in.key, &in.value})
    lines_.add(task.unit.key_rows(*tensor, tile), keys, tensor->shape[3]);
  if (!in.bias.present() || in.bias.row_stride == 0) return;
  const Placement& placement = task.placement;
  for (const Block& block : std::span(task.blocks, task.strips)) {
    const Matrix plane = in.bias.plane(placement.entry, block.first_head);
    lines_.add(plane.at(placement.queries[block.first_query], placement.keys[tile * kTile]), block.queries, keys);
  }
}

void StripQueue::add_strips(const StripTask& task, const Tensor& tensor) {
  for (const Block& block : std::span(task.blocks, task.strips)) {
    for (int64_t head = 0; head < block.heads; ++head)
      lines_.add(task.unit.query_rows(tensor, block, head), block.queries, tensor.shape[3]);
  }
}

}  // namespace ortops::ORTOPS_ISA
ORTOPS_END_KERNELS
