#include "ops/attention/strips/plan.h"

ORTOPS_BEGIN_KERNELS
namespace ortops::ORTOPS_ISA {
namespace {

constexpr int64_t kTasksPerThread = 4;
constexpr int64_t kMostLinesAhead = 4096;

}  // namespace

StripPlan::StripPlan(const AttentionInputs& in, int64_t threads) : in_(in), first_task_(in.sequences() + 1) {
  const int64_t group = in.heads() / in.key_heads();
  // The softmax of a vector of scores takes as long as this many channels, and loading a query as this many keys.
  constexpr double kSoftmaxChannels = 12;
  constexpr double kLoadingKeys = 16;
  int64_t strips = 0;
  int64_t most_strips = 0;
  for (int64_t s = 0; s < in.sequences(); ++s) {
    const Sequence sequence = in.sequence(s);
    strips += ceil_div(sequence.queries, kStrip) * in.heads();
    most_strips = std::max(most_strips, ceil_div(sequence.queries, kStrip) * group);
    cycles_ +=
        static_cast<double>(ceil_div(sequence.queries, kLanes)) * (static_cast<double>(sequence.keys) + kLoadingKeys);
  }
  cycles_ *=
      static_cast<double>(in.heads()) * (static_cast<double>(in.width() + in.value_width()) + kSoftmaxChannels) / 2;
  const int64_t fitting = std::min({kMostStripsPerTask, kTaskFloats / Strip::floats(in), most_strips});
  strips_per_task_ = std::max<int64_t>(1, std::min(fitting, strips / (threads * kTasksPerThread)));
  for (int64_t s = 0; s < in.sequences(); ++s) {
    const int64_t per_unit = ceil_div(ceil_div(in.sequence(s).queries, kStrip) * group, strips_per_task_);
    first_task_[s + 1] = first_task_[s] + per_unit * in.key_heads();
  }
}

// A unit's strips go by queries, then by head. Its last task comes first: under a causal rule that costs most.
StripTask StripPlan::task(int64_t index) const {
  const int64_t sequence = std::ranges::upper_bound(first_task_, index) - first_task_.begin() - 1;
  const int64_t per_unit = (first_task_[sequence + 1] - first_task_[sequence]) / in_.key_heads();
  index -= first_task_[sequence];
  StripTask task{Unit(in_, sequence, index / per_unit), in_.placement(sequence)};

  const int64_t queries = task.unit.sequence.queries;
  const int64_t group = in_.heads() / in_.key_heads();
  const int64_t vectors = ceil_div(queries, kLanes);
  const int64_t cuts = ceil_div(queries, kStrip);
  const int64_t place = per_unit - 1 - index % per_unit;
  const int64_t first = cuts * group * place / per_unit;
  task.strips = cuts * group * (place + 1) / per_unit - first;
  // A head's strips differ by one vector at most: a strip of one loads as much as it multiplies.
  const auto edge = [&](int64_t cut) { return std::min(queries, vectors * cut / cuts * kLanes); };
  Range all{edge(first / group), 0};
  for (int64_t slot = 0; slot < task.strips; ++slot) {
    const int64_t cut = (first + slot) / group;
    all.end = edge(cut + 1);
    task.blocks[slot] = {task.unit.key_head * group + (first + slot) % group, 1, edge(cut), all.end - edge(cut)};
  }
  task.tiles = visible_tiles(in_, task.placement, all);
  return task;
}

StripPrefetcher::StripPrefetcher(const AttentionArgs& args, const StripPlan& plan, Tasks& tasks)
    : args_(args),
      plan_(plan),
      tasks_(tasks),
      pays_(!fits_second_level(args.in)),
      lines_(pays_ ? kMostLinesAhead : 0) {}

void StripPrefetcher::look_past(const StripTask& task, int64_t tile) {
  if (!pays_) return;
  lines_.clear();
  if (tile + 1 < task.tiles.end) {
    add_tile(task, tile + 1);
    return;
  }
  if (args_.output.present()) add_strips(task, args_.output);
  if (int64_t index = 0; tasks_.peek(index)) {
    const StripTask next = plan_.task(index);
    add_strips(next, args_.in.query);
    if (!next.tiles.empty()) add_tile(next, next.tiles.begin);
  }
}

void StripPrefetcher::add_tile(const StripTask& task, int64_t tile) {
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

void StripPrefetcher::add_strips(const StripTask& task, const Tensor& tensor) {
  for (const Block& block : std::span(task.blocks, task.strips))
    lines_.add(task.unit.query_rows(tensor, block, 0), block.queries, tensor.shape[3]);
}

}  // namespace ortops::ORTOPS_ISA
ORTOPS_END_KERNELS
