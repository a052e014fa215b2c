// output[b, q, h, :] = Σ over points and corners of share * value[b, pixel, h, :]
//
// The work is a gather, bound by the cache that holds one head's values. With heads enough, a thread packs and samples
// whole ones, and never waits for another core's cache. Otherwise all threads stay on the same few heads: a wave is
// packed, sampled, and then replaced by the next. A corner that does not count reads a row of zeros with a share of
// zero, so neither its weight nor any value can leak.
//
// Memory: locations, weights and output move once. Scratch: at most one packed copy of the values.
#include <algorithm>

#include "ops/deformable_attention/sampler.h"

ORTOPS_BEGIN_KERNELS
namespace ortops::ORTOPS_ISA {
namespace {

constexpr int kMostVectors = kRegisters / 4;
constexpr int64_t kWaveBytes = int64_t{4} << 20;
constexpr int64_t kPointsPerTask = 4096;
constexpr int64_t kTasksPerThread = 4;
constexpr int64_t kPackedBytesPerTask = int64_t{128} << 10;

struct Gather {
  Corners values;
  const float* shares;
  int64_t points;
  int64_t queries;
  Matrix output;
};

// kVectors of channels from `first` on. `last` says how full the last one is.
template <class T, int kCorners, int kVectors, class Last>
HWY_NOINLINE void gather_channels(const Gather job, int64_t first, Last last) {
  // Separate sums for the corners, while registers allow, hide the latency of the additions.
  constexpr int kSets = std::clamp(8 / kVectors / 2 * 2, 1, kCorners);
  for (int64_t q = 0; q < job.queries; ++q) {
    if (first == 0) job.values.look_past(q * job.points, (q + 1) * job.points, kCorners);
    Vec sums[kSets][kVectors];
    HWY_UNROLL(16)
    for (int i = 0; i < kSets * kVectors; ++i) sums[i / kVectors][i % kVectors] = zeros();
    for (int64_t point = q * job.points; point < (q + 1) * job.points; ++point) {
      HWY_UNROLL(4)
      for (int corner = 0; corner < kCorners; ++corner) {
        const T* row = job.values.at<const T>(corner, point) + first;
        const Vec share = splat(job.shares[corner * job.values.capacity + point]);
        HWY_UNROLL(16)
        for (int v = 0; v < kVectors; ++v) {
          const Vec value = v + 1 < kVectors ? Whole::load(row + v * kLanes) : last.load(row + v * kLanes);
          sums[corner % kSets][v] = hn::MulAdd(share, value, sums[corner % kSets][v]);
        }
      }
    }
    T* output = job.output.as<T>() + q * job.output.row_stride + first;
    HWY_UNROLL(16)
    for (int v = 0; v < kVectors; ++v) {
      HWY_UNROLL(4)
      for (int set = 1; set < kSets; ++set) sums[0][v] = sums[0][v] + sums[set][v];
      if (v + 1 < kVectors) {
        Whole::store(sums[0][v], output + v * kLanes);
      } else {
        last.store(sums[0][v], output + v * kLanes);
      }
    }
  }
}

template <class T, int kCorners>
void gather(const Gather& job, int64_t channels) {
  for (int64_t first = 0; first < channels;) {
    const int64_t left = ceil_div(channels - first, kLanes);
    const int64_t vectors = ceil_div(left, ceil_div(left, kMostVectors));
    const int64_t in_last = channels - first - (vectors - 1) * kLanes;
    with_constant<kMostVectors>(vectors, [&](auto k) {
      if (in_last >= kLanes) {
        gather_channels<T, kCorners, k()>(job, first, Whole{});
      } else {
        gather_channels<T, kCorners, k()>(job, first, Part{static_cast<size_t>(in_last)});
      }
    });
    first += vectors * kLanes;
  }
}

class Worker {
 public:
  explicit Worker(const DeformableArgs& args)
      : args_(args), sampler_(args.in), addresses_(4, sampler_.capacity()), zero_row_(args.in.channels()) {
    std::fill_n(zero_row_.get(), args.in.channels(), 0.0F);
  }

  void run(int64_t batch, int64_t head, PixelTable values, int64_t first_query, int64_t end_query) {
    const DeformableInputs& in = args_.in;
    const int64_t step = Sampler::queries_at_once(in);
    for (int64_t first = first_query; first < end_query; first += step) {
      const int64_t queries = std::min(step, end_query - first);
      sampler_.locate(batch, head, first, queries);
      const Gather job{sampler_.address(values, zero_row_.get(), addresses_.get()), sampler_.shares(), in.points(),
                       queries, head_rows(args_.output, batch, head).at(first)};
      prefetch_rows(args_.output, batch, head, first + step, first + 2 * step, in.channels());
      with_float_type(in.value.dtype,
                      [&]<class T>(T) { (in.discrete ? gather<T, 1> : gather<T, 4>)(job, in.channels()); });
    }
  }

 private:
  const DeformableArgs& args_;
  Sampler sampler_;
  Buffer<uint64_t> addresses_;
  Buffer<float> zero_row_;
};

double packing_cycles(const ValuePacking& packing, int64_t heads) {
  return static_cast<double>(heads * packing.bytes_per_head()) / 4;
}

double sampling_cycles(const DeformableInputs& in, int64_t heads) {
  return static_cast<double>(heads * in.queries() * in.points()) * (8 + static_cast<double>(in.channels()) / 2);
}

void sample_whole_heads(const DeformableArgs& args, const ValuePacking& packing, Threads& threads) {
  const DeformableInputs& in = args.in;
  const int64_t all_heads = in.batch() * in.heads();
  threads.run(all_heads, sampling_cycles(in, all_heads) + packing_cycles(packing, all_heads), [&](Tasks& tasks) {
    Worker worker(args);
    const Buffer<std::byte> copy(packing.bytes_per_head());
    for (int64_t task = 0; tasks.take(task);) {
      const int64_t batch = task / in.heads();
      const int64_t head = task % in.heads();
      packing.pack(batch, head, 0, in.pixels(), copy.get());
      worker.run(batch, head, packing.table(batch, head, copy.get()), 0, in.queries());
    }
  });
}

void sample_in_waves(const DeformableArgs& args, const ValuePacking& packing, Threads& threads) {
  const DeformableInputs& in = args.in;
  const int64_t head_bytes = packing.bytes_per_head();
  const int64_t all_heads = in.batch() * in.heads();
  const int64_t enough_tasks = kTasksPerThread * threads.limit();
  const int64_t even_share = ceil_div(all_heads * in.queries(), enough_tasks);
  const int64_t task_queries =
      round_up(std::min(ceil_div(kPointsPerTask, in.points()), even_share), Sampler::queries_at_once(in));
  const int64_t runs = ceil_div(in.queries(), task_queries);
  const int64_t fitting = head_bytes == 0 ? all_heads : kWaveBytes / head_bytes;
  const int64_t wave = std::min(all_heads, std::max(fitting, ceil_div(enough_tasks, runs)));
  const Buffer<std::byte> copies(wave, head_bytes);
  const int64_t strips = ceil_div(head_bytes, kPackedBytesPerTask);

  for (int64_t first = 0; first < all_heads; first += wave) {
    const int64_t heads = std::min(wave, all_heads - first);
    threads.for_each(heads * strips, packing_cycles(packing, heads), [&](int64_t task) {
      const int64_t index = first + task / strips;
      const int64_t begin = in.pixels() * (task % strips) / strips;
      const int64_t end = in.pixels() * (task % strips + 1) / strips;
      packing.pack(index / in.heads(), index % in.heads(), begin, end - begin, &copies[task / strips * head_bytes]);
    });
    threads.run(heads * runs, sampling_cycles(in, heads), [&](Tasks& tasks) {
      Worker worker(args);
      for (int64_t task = 0; tasks.take(task);) {
        const int64_t batch = (first + task / runs) / in.heads();
        const int64_t head = (first + task / runs) % in.heads();
        const int64_t begin = task % runs * task_queries;
        worker.run(batch, head, packing.table(batch, head, &copies[task / runs * head_bytes]), begin,
                   std::min(begin + task_queries, in.queries()));
      }
    });
  }
}

}  // namespace

void deformable_attention(const DeformableArgs& args, Threads& threads) {
  const DeformableInputs& in = args.in;
  if (!args.output.present() || args.output.size() == 0) return;
  if (in.points() == 0 || in.pixels() == 0) {
    args.output.fill_with_zeros();
    return;
  }
  const ValuePacking packing(in);
  const bool has_heads_enough = in.batch() * in.heads() >= kTasksPerThread * threads.limit();
  (packing.bytes_per_head() > 0 && has_heads_enough ? sample_whole_heads : sample_in_waves)(args, packing, threads);
}

}  // namespace ortops::ORTOPS_ISA
ORTOPS_END_KERNELS
