// output = softmax(scores) V, a strip of queries against a tile of keys at a time. For each query and tile:
//   m' = max(m, max s);  decay = exp(m - m');  p = exp(s - m');  sum = sum * decay + Σ p;  output = output * decay + p
//   V
//
// Tiles start at a sequence's first key, and a hidden key adds an exact zero. So a query's bits follow from its own
// sequence alone: not from the batch, the padding, the other queries or the threads.
//
// Memory: Q and the output move once, K and V once per task. Scratch: under 1 MiB a thread for widths up to 512.
#include "ops/attention/strips/forward.h"

#include "ops/attention/finisher.h"
#include "ops/attention/scorer.h"
#include "ops/attention/strips/plan.h"
#include "ops/attention/strips/products.h"

ORTOPS_BEGIN_KERNELS
namespace ortops::ORTOPS_ISA {
namespace {

// The fastest products that the precision allows for a sequence. Plain AVX-512 and Arm have none beyond float32's.
MakeProducts products_for([[maybe_unused]] const AttentionArgs& args, [[maybe_unused]] int64_t keys) {
#if HWY_ARCH_X86
  if (args.precision == Precision::kFloat32) return float32_products;
  // Choosing units takes longer than integers save on less than a tile.
  const bool integers_pay = keys >= kTile && args.in.width() <= kWidestInt16Head;
#if HWY_TARGET == HWY_AVX3
  if (args.tiles == TileSet::kAvx512Bf16) return bfloat16_products;
  // The processors with AMX multiply vectors of bfloat16 no faster than floats.
  if (args.tiles == TileSet::kAmx && integers_pay) return int16_products;
  if (args.tiles != TileSet::kAvx512Vnni) return float32_products;
#endif
  if (args.precision == Precision::kInt8 && integers_pay) return int16_products;
#endif
  return float32_products;
}

// Scratch for one thread.
class Worker {
 public:
  Worker(const AttentionArgs& args, const StripPlan& plan, StripQueue& queue)
      : args_(args),
        in_(args.in),
        queue_(queue),
        rules_(in_),
        finisher_(args),
        states_(plan.strips_per_task(), Strip::floats(in_)),
        scores_(kStrip, std::max(kTile, round_up(in_.width(), kLanes))) {}

  void run(const StripTask& task) {
    const Unit& unit = task.unit;
    Products& products = products_of(unit);
    float* scores = scores_.get();
    for (int64_t slot = 0; slot < task.strips; ++slot) start(products, task, slot);
    for (int64_t tile = task.tiles.begin; tile < task.tiles.end; ++tile) {
      bool loaded = false;
      for (int64_t slot = 0; slot < task.strips; ++slot) {
        if (!task.tiles_of_strip[slot].holds(tile)) continue;
        Strip& strip = strips_[slot];
        const StripView& view = rules_.view(task.placement, strip.block, tile);
        if (view.any == 0) continue;
        if (!std::exchange(loaded, true)) {
          products.load_tile(unit.key_rows(in_.key, tile), unit.key_rows(in_.value, tile), unit.keys_in(tile));
          queue_.look_past(tile);
        }
        products.score(strip, view, scores);
        rules_.apply(task.placement, strip, view, scores);
        products.weigh(strip, view, scores);
        products.add_values(strip, view, scores);
        strip.has_output = true;
      }
    }
    for (const Strip& strip : std::span(strips_).first(task.strips))
      finisher_.run(unit, strip.block, RowSums{strip.maxima, strip.maxima, strip.sums, strip.output, strip.stride});
  }

 private:
  Products& products_of(const Unit& unit) {
    const MakeProducts make = products_for(args_, unit.sequence.keys);
    std::unique_ptr<Products>& products = make == float32_products ? exact_ : rounding_;
    if (products == nullptr) products = make(in_, queue_.lines());
    return *products;
  }

  void start(Products& products, const StripTask& task, int64_t slot) {
    const Strip& strip = strips_[slot] = Strip(in_, task.blocks[slot], &states_[slot * Strip::floats(in_)]);
    Matrix queries = task.unit.query_rows(in_.query, strip.block, 0);
    if (strip.block.heads > 1) {
      read_query_rows(task.unit, strip.block, in_.query, scores_.get());
      queries = {reinterpret_cast<std::byte*>(scores_.get()), DType::kFloat32, round_up(in_.width(), kLanes)};
    }
    products.load_queries(queries, strip);
    for (int64_t lane = 0; lane < kStrip; lane += kLanes) {
      store(splat(-kInfinity), strip.maxima + lane);
      store(zeros(), strip.sums + lane);
    }
  }

  const AttentionArgs& args_;
  const AttentionInputs& in_;
  StripQueue& queue_;
  std::unique_ptr<Products> exact_;
  std::unique_ptr<Products> rounding_;
  Rules rules_;
  Finisher finisher_;
  Buffer<float> states_;
  Buffer<float> scores_;  // before that, the queries of several heads
  Strip strips_[kMostStripsPerTask];
};

}  // namespace

bool suits_strips(const AttentionArgs& args) {
  const AttentionInputs& in = args.in;
  if (in.key_tokens != nullptr) return true;
  if (in.dropout.active()) return false;
  if (!in.packed.empty()) return args.precision != Precision::kFloat32;
  const int64_t queries = in.query.shape[2];
  const int64_t keys = in.key.shape[2];
  if (products_for(args, keys) != float32_products) {
    constexpr int64_t kFewestRows = 16;  // that pay for rounding a tile
    return queries * (treats_heads_alike(in) ? in.heads() / in.key_heads() : 1) >= kFewestRows;
  }
  // Strips have the cheaper softmax. Blocks start and finish a query sooner, and skip more of what is hidden.
  constexpr int64_t kLengthPerChannel = 6;
  const bool is_long = std::min(queries, keys) >= kLengthPerChannel * std::max({in.width(), in.value_width(), kTile});
  return is_long && !in.mask.present() && !in.bias.present() && in.left >= keys;
}

void attend_by_strips(const AttentionArgs& args, Threads& threads) {
  const StripPlan plan(args.in, threads);
  threads.run(plan.tasks(), plan.cycles(), [&](Tasks& tasks) {
    StripQueue queue(args, plan, tasks);
    Worker worker(args, plan, queue);
    while (const StripTask* task = queue.take()) worker.run(*task);
  });
}

}  // namespace ortops::ORTOPS_ISA
ORTOPS_END_KERNELS
