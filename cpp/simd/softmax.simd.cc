#include "simd/softmax.h"

#include <algorithm>

#include "simd/math.h"
#include "simd/rows.h"

ORTOPS_BEGIN_KERNELS
namespace ortops::ORTOPS_ISA {
namespace {

// A short line is one long chain of dependent steps, so a group goes through each stage together, and they overlap.
constexpr int64_t kGroup = kLanes;
// Of longer rows, too few are in the cache at once for a shared step across the lanes to pay.
constexpr int64_t kLongestGroupedRow = 8 * kLanes;

// A row that leaves its last step, across the lanes, to its group: for all rows at once it costs far less.
struct GroupedRow : Row {
  template <class Combine>
  static HWY_INLINE Vec across_lanes(Vec partial, Combine) {
    return partial;
  }
};

template <class LineAt>
struct Group {
  int64_t count;
  LineAt line_at;

  // Calls `stage(line, slot)` for each line.
  template <class Stage>
  HWY_INLINE void each(const Stage& stage) const {
    for (int64_t slot = 0; slot < count; ++slot) stage(line_at(slot), slot);
  }

  // Takes what `across_lanes` gave for each line, a vector apart, to `map` of the line's whole result.
  template <class Combine, class Map>
  HWY_INLINE void settle(float* results, const Map& map) const {
    if constexpr (kOfRows) {
      store(map(reduce_each<Combine>(results, count)), results);
    } else {
      for (int64_t i = 0; i < count * kLanes; i += kLanes) store(map(load(results + i)), results + i);
    }
  }
  static HWY_INLINE Vec settled(const float* results, int64_t slot) {
    return kOfRows ? splat(results[slot]) : load(results + slot * kLanes);
  }

  static constexpr bool kOfRows = std::is_same_v<std::invoke_result_t<LineAt, int64_t>, GroupedRow>;
};

// Calls `body(group)` for groups of lines.
template <class Body>
HWY_INLINE void for_each_group(int64_t outer, int64_t length, int64_t inner, const Body& body) {
  const auto run = [&]<class LineAt>(int64_t count, LineAt line_at)
                       ORTOPS_INLINE { body(Group<LineAt>{count, line_at}); };
  const auto in_groups = [&](const auto& line_from) ORTOPS_INLINE {
    for (int64_t first = 0; first < outer; first += kGroup) {
      run(std::min(kGroup, outer - first),
          [&](int64_t slot) ORTOPS_INLINE { return line_from((first + slot) * length * inner); });
    }
  };
  if (inner == 1 && length > kLongestGroupedRow) {
    in_groups([&](int64_t first) ORTOPS_INLINE { return Row{first, length}; });
  } else if (inner == 1) {
    in_groups([&](int64_t first) ORTOPS_INLINE { return GroupedRow{{first, length}}; });
  } else if (inner <= kLanes / 2) {
    const Interleaved line(length, inner);
    in_groups([&](int64_t first) ORTOPS_INLINE { return line.from(first); });
  } else {
    for (int64_t first = 0; first < outer * length * inner; first += length * inner) {
      for_each_vector(inner, [&]<class Lanes>(int64_t i, Lanes lanes) ORTOPS_INLINE {
        run(1, [&](int64_t) ORTOPS_INLINE { return Columns<Lanes>{first + i, length, inner, lanes}; });
      });
    }
  }
}

}  // namespace

// No stage writes the array that it reads: a load that overlaps a partial store has to wait for it.
void softmax(float* logits, float* spare, int64_t outer, int64_t length, int64_t inner, HiddenLines hidden) {
  const Vec hidden_factor = hidden == HiddenLines::kZeros ? zeros() : hn::NaN(kF);
  for_each_group(outer, length, inner, [=](const auto& group) ORTOPS_INLINE {
    HWY_ALIGN float shifts[kGroup * kLanes];
    HWY_ALIGN float factors[kGroup * kLanes];
    group.each([&](const auto& line, int64_t slot) ORTOPS_INLINE {
      store(max_along(line, [&](int64_t i, auto lanes) ORTOPS_INLINE { return lanes.load(logits + i); }),
            shifts + slot * kLanes);
    });
    group.template settle<Larger>(shifts, [](Vec maximum) ORTOPS_INLINE { return shift_for(maximum); });
    group.each([&](const auto& line, int64_t slot) ORTOPS_INLINE {
      const Vec shift = group.settled(shifts, slot);
      const Vec sum = sum_along(line, [&](int64_t i, auto lanes) ORTOPS_INLINE {
        const Vec weight = exp_shifted(lanes.load(logits + i) - shift);
        lanes.store(weight, spare + i);
        return weight;
      });
      store(sum, factors + slot * kLanes);
    });
    group.template settle<Plus>(
        factors, [&](Vec sum) ORTOPS_INLINE { return hn::IfThenElse(sum == zeros(), hidden_factor, splat(1) / sum); });
    group.each([&](const auto& line, int64_t slot) ORTOPS_INLINE {
      const Vec factor = group.settled(factors, slot);
      for_each_step(
          line, [&](int64_t i, auto lanes) ORTOPS_INLINE { lanes.store(lanes.load(spare + i) * factor, logits + i); });
    });
  });
}

void softmax_grad(const float* probabilities, const float* grad, float* result, int64_t outer, int64_t length,
                  int64_t inner) {
  for_each_group(outer, length, inner, [=](const auto& group) ORTOPS_INLINE {
    HWY_ALIGN float dots[kGroup * kLanes];
    HWY_ALIGN float masses[kGroup * kLanes];
    group.each([&](const auto& line, int64_t slot) ORTOPS_INLINE {
      Vec mass = zeros();
      const Vec dot = sum_along(line, [&](int64_t i, auto lanes) ORTOPS_INLINE {
        mass = mass + lanes.load(probabilities + i);
        return lanes.load(probabilities + i) * lanes.load(grad + i);
      });
      store(dot, dots + slot * kLanes);
      store(line.across_lanes(mass, Plus()), masses + slot * kLanes);
    });
    for (float* sums : {dots, masses}) group.template settle<Plus>(sums, [](Vec sum) ORTOPS_INLINE { return sum; });
    group.each([&](const auto& line, int64_t slot) ORTOPS_INLINE {
      const Vec dot = group.settled(dots, slot);
      const Mask is_hidden = group.settled(masses, slot) == zeros();
      for_each_step(line, [&](int64_t i, auto lanes) ORTOPS_INLINE {
        lanes.store(hn::IfThenZeroElse(is_hidden, lanes.load(probabilities + i) * (lanes.load(grad + i) - dot)),
                    result + i);
      });
    });
  });
}

}  // namespace ortops::ORTOPS_ISA
ORTOPS_END_KERNELS
