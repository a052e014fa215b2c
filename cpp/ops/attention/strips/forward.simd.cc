// output = softmax(scores) V, a strip of queries against a tile of keys at a time. For each query and tile:
//   m' = max(m, max s);  decay = exp(m - m');  sum = sum * decay + Σ exp(s - m');  output = output * decay + Σ exp(s -
//   m') v
//
// Tiles start at a sequence's first key, and a hidden key adds an exact zero. So a query's bits follow from its own
// sequence alone: not from the batch, the padding, the other queries or the threads.
//
// Memory: Q and the output move once, K and V once per task. Scratch: under 1 MiB a thread for widths up to 512.
#include "ops/attention/strips/forward.h"

#include "ops/attention/finisher.h"
#include "ops/attention/strips/float_products.h"
#include "ops/attention/strips/pair_products.h"
#include "ops/attention/strips/plan.h"

ORTOPS_BEGIN_KERNELS
namespace ortops::ORTOPS_ISA {
namespace {

// Turns scores into weights in place, and moves the maxima and sums on.
template <ExpAccuracy kAccuracy>
HWY_NOINLINE void weigh(const Strip& strip, Range span, float* scores) {
  const auto each = [](const auto& step) ORTOPS_INLINE {
    HWY_UNROLL(4)
    for (int i = 0; i < kKeyGroup; ++i) step(i);
  };
  for (int64_t lane = 0; lane < strip.lanes; lane += kLanes) {
    float* const begin = scores + span.begin * kStrip + lane;
    const float* const end = scores + span.end * kStrip + lane;
    const Vec before = load(strip.maxima + lane);
    Vec group[kKeyGroup] = {before, before, before, before};
    for (const float* at = begin; at != end; at += kKeyGroup * kStrip)
      each([&](int i) ORTOPS_INLINE { group[i] = hn::Max(group[i], load(at + i * kStrip)); });
    const Vec maximum = hn::Max(hn::Max(group[0], group[1]), hn::Max(group[2], group[3]));
    const Vec shift = shift_for(maximum);
    const Vec decay = exp_shifted(before - shift);

    Vec sum = zeros();
    for (float* at = begin; at != end; at += kKeyGroup * kStrip) {
      each([&](int i) ORTOPS_INLINE { group[i] = load(at + i * kStrip) - shift; });
      exp_shifted<kAccuracy>(group);
      each([&](int i) ORTOPS_INLINE { store(group[i], at + i * kStrip); });
      sum = sum + ((group[0] + group[1]) + (group[2] + group[3]));
    }
    store(maximum, strip.maxima + lane);
    store(decay, strip.decays + lane);
    store(hn::MulAdd(load(strip.sums + lane), decay, sum), strip.sums + lane);
  }
}

// Scratch for one thread.
template <class Products>
class Worker {
 public:
  Worker(const AttentionArgs& args, const StripPlan& plan, Tasks& tasks)
      : in_(args.in),
        prefetcher_(args, plan, tasks),
        products_(in_, prefetcher_.lines()),
        rules_(in_),
        finisher_(args),
        states_(plan.strips_per_task(), Strip::floats(in_)),
        scores_(kStrip, std::max(kTile, round_up(in_.value_width(), kLanes))) {}

  void run(const StripTask& task) {
    const Unit& unit = task.unit;
    const std::span<Strip> strips = start(task);
    for (int64_t tile = task.tiles.begin; tile < task.tiles.end; ++tile) {
      bool loaded = false;
      for (const Strip& strip : strips) {
        const StripView view = rules_.view(task.placement, strip.block, tile);
        if (view.any == 0) continue;
        if (!std::exchange(loaded, true)) {
          products_.load_tile(unit.key_rows(in_.key, tile), unit.key_rows(in_.value, tile), unit.keys_in(tile));
          prefetcher_.look_past(task, tile);
        }
        products_.score(strip, view, scores_.get());
        rules_.apply(task.placement, strip, view, scores_.get());
        weigh<Products::kExpAccuracy>(strip, view.span, scores_.get());
        products_.add_values(strip, view, scores_.get());
      }
    }
    for (const Strip& strip : strips) finish(unit, strip);
  }

 private:
  std::span<Strip> start(const StripTask& task) {
    for (int64_t slot = 0; slot < task.strips; ++slot) {
      const Strip strip = strips_[slot] = Strip(in_, task.blocks[slot], &states_[slot * Strip::floats(in_)]);
      products_.load_queries(task.unit.query_rows(in_.query, strip.block, 0), strip);
      for (int64_t lane = 0; lane < strip.lanes; lane += kLanes) {
        store(splat(-kInfinity), strip.maxima + lane);
        store(zeros(), strip.sums + lane);
      }
      for_each_score(strip, {0, in_.value_width()},
                     [&](int64_t, int64_t, int64_t i) ORTOPS_INLINE { store(zeros(), strip.output + i); });
    }
    return std::span(strips_).first(task.strips);
  }

  void finish(const Unit& unit, const Strip& strip) {
    const int64_t stride = round_up(in_.value_width(), kLanes);
    const Matrix channels{reinterpret_cast<std::byte*>(strip.output), DType::kFloat32, kStrip};
    read_transposed(channels, in_.value_width(), strip.lanes, scores_.get(), stride);
    finisher_.run(unit, strip.block, RowSums{strip.maxima, strip.maxima, strip.sums, scores_.get(), stride});
  }

  const AttentionInputs& in_;
  StripPrefetcher prefetcher_;
  Products products_;
  Rules rules_;
  Finisher finisher_;
  Buffer<float> states_;
  Buffer<float> scores_;  // at the end, a strip's output with a row for each query
  Strip strips_[kMostStripsPerTask];
};

template <class Products>
void attend(const AttentionArgs& args, Threads& threads) {
  const StripPlan plan(args.in, threads.limit());
  threads.run(plan.tasks(), plan.cycles(), [&](Tasks& tasks) {
    Worker<Products> worker(args, plan, tasks);
    for (int64_t task = 0; tasks.take(task);) worker.run(plan.task(task));
  });
}

// The fastest products that the precision allows. Plain AVX-512 and Arm multiply integers no faster than floats.
Kernel<AttentionArgs> kernel_for([[maybe_unused]] const AttentionArgs& args) {
#if HWY_ARCH_X86
  if (args.precision == Precision::kFloat32 || args.in.width() > kWidestPairedHead) return attend<FloatProducts>;
#if HWY_TARGET == HWY_AVX3
  if (args.precision == Precision::kInt8 && args.tiles >= TileSet::kAvx512Vnni) return attend<PairProducts<VnniDot>>;
#else
  if (args.precision == Precision::kInt8) return attend<PairProducts<Int16Dot>>;
#endif
#endif
  return attend<FloatProducts>;
}

}  // namespace

bool suits_strips(const AttentionInputs& in) {
  if (in.key_tokens != nullptr) return true;
  return false;
}

void attend_by_strips(const AttentionArgs& args, Threads& threads) { kernel_for(args)(args, threads); }

}  // namespace ortops::ORTOPS_ISA
ORTOPS_END_KERNELS
