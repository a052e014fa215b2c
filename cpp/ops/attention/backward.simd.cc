// dV = P^T dO,  dK = scale dS^T Q,  dQ = scale dS K: five matrix products a tile, and no buffer of Sq x Skv.
//
// One task owns a unit's gradients, so there are no atomics. Where units are too few for the threads, a unit's blocks
// and tiles are each dealt round-robin into n bands. In round r, task t takes key band t against query band (t + r) %
// n: no two tasks touch one row, and the order of every sum follows from the shapes. Dealing also evens out causal
// work.
//
// The bias is shared between units, so its gradient has a pass of its own, whose tasks own parts of that gradient.
//
// Scratch: float32 dK and dV of one unit per thread; with bands, one float32 copy of dQ, dK and dV.
#include <utility>

#include "ops/attention/score_gradient.h"
#include "simd/blocks.h"
#include "simd/math.h"
#include "simd/matmul.h"

ORTOPS_BEGIN_KERNELS
namespace ortops::ORTOPS_ISA {
namespace {

// Blocks that share one transposition of a tile.
constexpr int64_t kMostBlocksPerChunk = 6;
constexpr int64_t kEnoughUnits = 8;
constexpr int64_t kTasksWithBands = 16;

int64_t padded(const Tensor& tensor) { return round_up(tensor.shape[3], kLanes); }

struct Plan {
  explicit Plan(const AttentionInputs& in) : units(in.sequences() * in.key_heads()) {
    for (int64_t s = 0; s < in.sequences(); ++s) {
      const Unit unit(in, s, 0);
      most_blocks = std::max(most_blocks, unit.blocks());
      most_tiles = std::max(most_tiles, unit.tiles());
    }
    // An even number, since thread counts are.
    const int64_t possible = std::min({ceil_div(kTasksWithBands, units) + 1, most_blocks / 2, most_tiles / 2}) / 2 * 2;
    bands = units < kEnoughUnits ? std::max<int64_t>(possible, 1) : 1;
    chunk_blocks = ceil_div(most_blocks, bands * ceil_div(most_blocks, bands * kMostBlocksPerChunk));
    // A tile's dK, then its dV.
    tile_floats = kTile * (padded(in.key) + padded(in.value));
    block_floats = kTile * padded(in.query);
  }

  [[nodiscard]] Unit unit(const AttentionInputs& in, int64_t task) const {
    return {in, task / bands / in.key_heads(), task / bands % in.key_heads()};
  }

  int64_t units;
  int64_t most_blocks = 1;
  int64_t most_tiles = 0;
  int64_t bands;
  int64_t chunk_blocks;
  int64_t tile_floats;
  int64_t block_floats;
};

class BandWorker {
 public:
  BandWorker(const AttentionGradArgs& args, const Visibility& visibility, const Plan& plan, Tasks& tasks)
      : args_(args),
        in_(args.in),
        visibility_(visibility),
        plan_(plan),
        tasks_(tasks),
        gradient_(in_, visibility),
        keys_(kTile, padded(in_.key)),
        outputs_(kTile, padded(in_.value)) {
    std::fill_n(scales_, kTile, in_.scale);
    chunk_.reserve(plan.chunk_blocks);
    for (int64_t slot = 0; slot < plan.chunk_blocks; ++slot) chunk_.emplace_back(in_);
  }

  // `tile_sums` holds the whole unit. So does `block_sums` if there are bands, and otherwise one chunk.
  void run(const Unit& unit, int64_t key_band, int64_t round, float* tile_sums, float* block_sums) {
    const int64_t bands = plan_.bands;
    for (int64_t tile = key_band; tile < unit.tiles() && round == 0; tile += bands) {
      float* sums = tile_sums + tile * plan_.tile_floats;
      std::fill_n(sums, unit.keys_in(tile) * padded(in_.key), 0.0F);
      std::fill_n(sums + kTile * padded(in_.key), unit.keys_in(tile) * padded(in_.value), 0.0F);
    }
    const int64_t step = plan_.chunk_blocks;
    for (int64_t first = (key_band + round) % bands * step; first < unit.blocks(); first += bands * step) {
      const Range blocks{first, std::min(first + step, unit.blocks())};
      float* sums = block_sums + (bands > 1 ? first * plan_.block_floats : 0);
      for (int64_t slot = 0; slot < blocks.size() && round == 0; ++slot) {
        std::fill_n(sums + slot * plan_.block_floats, unit.most_rows() * padded(in_.query), 0.0F);
      }
      add_chunk(unit, blocks, key_band, tile_sums, sums);
      for (int64_t slot = 0; slot < blocks.size() && round == bands - 1; ++slot) {
        write_query_rows(unit, unit.block(first + slot), sums + slot * plan_.block_floats, args_.grad_query, scales_);
      }
    }
    for (int64_t tile = key_band; tile < unit.tiles() && round == bands - 1; tile += bands) {
      const float* sums = tile_sums + tile * plan_.tile_floats;
      write_key_rows(unit, tile, sums, args_.grad_key, scale_of_keys(in_, unit));
      write_key_rows(unit, tile, sums + kTile * padded(in_.key), args_.grad_value, 1);
    }
  }

 private:
  static void write_key_rows(const Unit& unit, int64_t tile, const float* from, const Tensor& to, float factor) {
    if (to.present()) write_block(from, padded(to), unit.keys_in(tile), to.shape[3], unit.key_rows(to, tile), factor);
  }

  void add_chunk(const Unit& unit, Range blocks, int64_t key_band, float* tile_sums, float* block_sums) {
    const Range tiles = visibility_.tiles(unit, blocks);
    const int64_t first = key_band + round_up(std::max<int64_t>(tiles.begin - key_band, 0), plan_.bands);
    for (int64_t slot = 0; slot < blocks.size() && first < tiles.end; ++slot) {
      chunk_[slot].read(args_, unit, unit.block(blocks.begin + slot), outputs_.get());
    }
    for (int64_t tile = first; tile < tiles.end; tile += plan_.bands) {
      Rows keys;
      bool loaded = false;
      for (int64_t slot = 0; slot < blocks.size(); ++slot) {
        const TileView view = visibility_.view(unit, chunk_[slot].block, tile);
        if (view.keys.empty()) continue;
        if (!std::exchange(loaded, true)) {
          gradient_.load_tile(unit, tile);
          keys = read_key_rows(unit, tile, in_.key, true, keys_.get());
        }
        if (slot + 1 == blocks.size() && gradient_.prefetches(unit)) {
          if (tile + plan_.bands < tiles.end) {
            look_at_tile(unit, tile + plan_.bands, view);
          } else if (plan_.bands == 1 && blocks.end == unit.blocks()) {
            look_at_next_unit(unit, chunk_[slot].block, view);
          }
        }
        if (!gradient_.compute(unit, chunk_[slot], view)) continue;
        add_tile(chunk_[slot], view, keys, tile_sums + tile * plan_.tile_floats,
                 block_sums + slot * plan_.block_floats);
      }
    }
  }

  // Starts the lookahead anew, to be done within the five products of the `present` view.
  Lookahead& restart_lookahead(const Unit& unit, const TileView& present) {
    gradient_.lookahead().restart(
        2 * lookahead_steps(unit.most_rows(), present.span.size(), in_.width()) +
        3 * lookahead_steps(std::min(unit.most_rows(), present.keys.size()), padded(in_.key), kTile));
    return gradient_.lookahead();
  }

  void look_at_tile(const Unit& unit, int64_t tile, const TileView& present) {
    Lookahead& lookahead = restart_lookahead(unit, present);
    for (const Tensor* tensor : {&in_.key, &in_.value})
      lookahead.add(unit.key_rows(*tensor, tile), unit.keys_in(tile), tensor->shape[3]);
  }

  // Short sequences spend as long waiting for their first rows as multiplying. Also asks for this unit's outputs.
  void look_at_next_unit(const Unit& unit, const Block& block, const TileView& present) {
    Lookahead& lookahead = restart_lookahead(unit, present);
    for (const Tensor* tensor : {&args_.grad_key, &args_.grad_value}) {
      if (tensor->present()) lookahead.add(unit.key_rows(*tensor, 0), unit.keys_in(0), tensor->shape[3]);
    }
    if (args_.grad_query.present())
      lookahead.add(unit.query_rows(args_.grad_query, block, 0), block.queries, in_.width());
    int64_t task = 0;
    if (!tasks_.peek(task)) return;
    const Unit next = plan_.unit(in_, task);
    if (next.blocks() == 0) return;
    for (const Tensor* tensor : {&in_.query, &args_.grad, &args_.output})
      lookahead.add(next.query_rows(*tensor, next.block(0), 0), next.block(0).queries, tensor->shape[3]);
    for (const Tensor* tensor : {&in_.key, &in_.value})
      lookahead.add(next.key_rows(*tensor, 0), next.keys_in(0), tensor->shape[3]);
  }

  void add_tile(const BlockRows& rows, const TileView& view, Rows keys, float* tile_sums, float* query_sums) {
    const int64_t first = view.keys.begin;
    const auto add_to_keys = [&](const float* tile, const float* factors, float* sums, int64_t stride) {
      multiply({.a = tile + first,
                .a_row_stride = 1,
                .a_depth_stride = kTile,
                .b = factors,
                .b_stride = stride,
                .c = sums + first * stride,
                .c_stride = stride,
                .rows = view.keys.size(),
                .columns = stride,
                .depth = rows.block.rows(),
                .accumulate = true,
                .lookahead = &gradient_.lookahead()});
    };
    const int64_t stride = padded(in_.key);
    if (args_.grad_value.present())
      add_to_keys(gradient_.weights(), rows.grads.get(), tile_sums + kTile * stride, padded(in_.value));
    gradient_.undo_softcap(rows.block.rows(), view.span);
    if (args_.grad_key.present()) add_to_keys(gradient_.gradient(), rows.queries.data, tile_sums, stride);
    if (!args_.grad_query.present()) return;
    Product to_queries =
        weighted_key_rows(gradient_.gradient(), rows.block.rows(), view.keys, keys, query_sums, stride);
    to_queries.lookahead = &gradient_.lookahead();
    multiply(to_queries);
  }

  const AttentionGradArgs& args_;
  const AttentionInputs& in_;
  const Visibility& visibility_;
  const Plan& plan_;
  Tasks& tasks_;
  float scales_[kTile] = {};
  ScoreGradient gradient_;
  Buffer<float> keys_;
  Buffer<float> outputs_;
  std::vector<BlockRows> chunk_;
};

void head_gradients(const AttentionGradArgs& args, const Visibility& visibility, Threads& threads) {
  const AttentionInputs& in = args.in;
  const Plan plan(in);
  const bool banded = plan.bands > 1;
  const int64_t tile_floats = element_count({plan.most_tiles, plan.tile_floats});
  const int64_t block_floats = (banded ? plan.most_blocks : plan.chunk_blocks) * plan.block_floats;
  const Buffer<float> shared(banded ? plan.units : 0, tile_floats + block_floats);
  for (int64_t round = 0; round < plan.bands; ++round) {
    threads.run(plan.units * plan.bands, 5 * product_cycles(in) / static_cast<double>(plan.bands), [&](Tasks& tasks) {
      BandWorker worker(args, visibility, plan, tasks);
      const Buffer<float> own(banded ? 0 : tile_floats + block_floats);
      for (int64_t task = 0; tasks.take(task);) {
        float* sums = banded ? &shared[task / plan.bands * (tile_floats + block_floats)] : own.get();
        worker.run(plan.unit(in, task), task % plan.bands, round, sums, sums + tile_floats);
      }
    });
  }
}

// Adds a tile of score gradients to `to`, summing along an axis whose stride is 0.
void add_to_bias(const float* gradient, int64_t rows, Range keys, Matrix to) {
  const Vec none = zeros();
  Vec total = none;
  for_each_vector(keys.size(), [&](int64_t i, auto lanes) ORTOPS_INLINE {
    Vec column = none;
    for (int64_t r = 0; r < rows; ++r) {
      column = column + lanes.load(gradient + r * kTile + keys.begin + i);
      if (to.row_stride == 0 && r + 1 < rows) continue;
      auto* target = to.at(r, keys.begin + i).as<float>();
      if (to.column_stride != 0) {
        lanes.store(lanes.load(target) + column, target);
      } else if (to.row_stride != 0) {
        *target += hn::ReduceSum(kF, column);
      } else {
        total = total + column;
      }
      column = none;
    }
  });
  if (to.row_stride == 0 && to.column_stride == 0) *to.as<float>() += hn::ReduceSum(kF, total);
}

void bias_gradient(const AttentionGradArgs& args, const Visibility& visibility, Threads& threads) {
  constexpr int64_t kTilesPerTask = 8;
  const AttentionInputs& in = args.in;
  const Dims scores = {in.query.shape[0], in.heads(), in.query.shape[2], in.key.shape[2]};
  const Tensor target = args.grad_bias.broadcast_to(scores);
  // A task owns one step along each axis that the bias has, and all steps along the others.
  const Dims steps = {in.sequences(), scores[1], ceil_div(scores[2], kTile),
                      ceil_div(scores[3], kTile * kTilesPerTask)};
  Dims owned = steps;
  for (size_t axis = 0; axis < 4; ++axis) owned[axis] = args.grad_bias.shape[axis] == 1 ? 1 : steps[axis];

  threads.run(element_count(owned), 2 * product_cycles(in), [&](Tasks& tasks) {
    ScoreGradient gradient(in, visibility);
    BlockRows rows(in);
    const Buffer<float> outputs(kTile, padded(in.value));
    const auto add_block = [&](int64_t sequence, int64_t head, int64_t first_query, Range runs) {
      const Unit unit(in, sequence, head / (in.heads() / in.key_heads()));
      const Block block{head, 1, first_query, std::min(kTile, unit.sequence.queries - first_query)};
      if (block.queries <= 0) return;
      const Range tiles = visibility.tiles(unit, block);
      bool loaded = false;
      for (int64_t tile = std::max(tiles.begin, runs.begin * kTilesPerTask);
           tile < std::min(tiles.end, runs.end * kTilesPerTask); ++tile) {
        const TileView view = visibility.view(unit, block, tile);
        if (view.keys.empty()) continue;
        if (!std::exchange(loaded, true)) rows.read(args, unit, block, outputs.get());
        gradient.load_tile(unit, tile);
        if (!gradient.compute(unit, rows, view)) continue;
        add_to_bias(gradient.gradient(), block.queries, view.keys,
                    unit.query_rows(target, block, 0).at(0, tile * kTile));
      }
    };
    for (int64_t task = 0; tasks.take(task);) {
      Range part[4] = {};
      int64_t rest = task;
      for (size_t axis = 4; axis-- > 0; rest /= owned[axis]) {
        part[axis] = owned[axis] == 1 ? Range{0, steps[axis]} : Range{rest % owned[axis], rest % owned[axis] + 1};
      }
      for (int64_t sequence = part[0].begin; sequence < part[0].end; ++sequence) {
        for (int64_t head = part[1].begin; head < part[1].end; ++head) {
          for (int64_t step = part[2].begin; step < part[2].end; ++step)
            add_block(sequence, head, step * kTile, part[3]);
        }
      }
    }
  });
}

// A sink is a logit with a value of zero, so its gradient is -P * delta, summed over all rows.
void sink_gradient(const AttentionGradArgs& args, Threads& threads) {
  const AttentionInputs& in = args.in;
  const int64_t sinks = args.grad_sinks.size();
  threads.run(sinks, static_cast<double>(args.grad.size()), [&](Tasks& tasks) {
    BlockRows rows(in);
    const Buffer<float> outputs(kTile, padded(in.value));
    for (int64_t task = 0; tasks.take(task);) {
      const float sink = read_one(in.sinks, in.sinks.offset_of(task));
      double total = 0;
      for (int64_t index = task; index < in.sequences() * in.heads(); index += sinks) {
        const Unit unit(in, index / in.heads(), 0);
        for (int64_t first = 0; first < unit.sequence.queries; first += kTile) {
          rows.read(args, unit, {index % in.heads(), 1, first, std::min(kTile, unit.sequence.queries - first)},
                    outputs.get());
          for (int64_t r = 0; r < rows.block.rows(); ++r) {
            total -= static_cast<double>(exp_shifted(sink - rows.maxima[r]) * rows.inverse_sums[r]) * rows.deltas[r];
          }
        }
      }
      static_cast<float*>(args.grad_sinks.data)[task] = static_cast<float>(total);
    }
  });
}

}  // namespace

void attention_grad(const AttentionGradArgs& args, Threads& threads) {
  args.grad_bias.fill_with_zeros();
  args.grad_sinks.fill_with_zeros();
  if (args.grad.size() == 0 || args.in.key.shape[2] == 0) {
    for (const Tensor* gradient : {&args.grad_query, &args.grad_key, &args.grad_value}) gradient->fill_with_zeros();
    return;
  }
  const Visibility visibility(args.in, threads);
  if (args.grad_query.present() || args.grad_key.present() || args.grad_value.present())
    head_gradients(args, visibility, threads);
  if (args.grad_bias.present()) bias_gradient(args, visibility, threads);
  if (args.grad_sinks.present() && args.in.sinks.present()) sink_gradient(args, threads);
}

}  // namespace ortops::ORTOPS_ISA
ORTOPS_END_KERNELS
