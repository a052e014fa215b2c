// The softmax of a block's rows, taken one tile of scores at a time. For each row it keeps a reference r, and
//   sum = Σ exp(s - r),  output = Σ exp(s - r) v.
// r need not be the maximum, only close to it. So it moves, and the row is rescaled, only when a score exceeds it by
// kHeadroom, which is rare after its first tile.
#pragma once

#include <bit>

#include "ops/attention/visibility.h"
#include "simd/math.h"
#include "simd/rows.h"

ORTOPS_BEGIN_KERNELS
namespace ortops::ORTOPS_ISA {

inline constexpr float kHeadroom = 4;

// The running softmax of one block, laid out in a caller's floats. `sums` holds a vector per row.
struct State {
  State(float* memory, int64_t padded_rows, int64_t value_stride)
      : references(memory),
        peaks(references + padded_rows),
        sums(peaks + padded_rows),
        output(sums + padded_rows * kLanes),
        stride(value_stride) {}

  static int64_t floats(int64_t padded_rows, int64_t value_stride) { return padded_rows * (2 + kLanes + value_stride); }

  // All but the output, which the first tile overwrites.
  void reset(int64_t rows) const {
    for (float* at = references; at < sums; at += kLanes) store(splat(-kInfinity), at);
    std::fill_n(sums, rows * kLanes, 0.0F);
  }

  // Restates a row's sums against a higher reference.
  HWY_INLINE void rescale(int64_t row, float reference) const {
    const Vec factor = exp_shifted(splat(references[row] - reference));
    store(load(sums + row * kLanes) * factor, sums + row * kLanes);
    for (int64_t i = row * stride; i < (row + 1) * stride; i += kLanes) store(load(output + i) * factor, output + i);
    references[row] = reference;
  }

  void merge(const State& other, int64_t rows) const {
    for (int64_t row = 0; row < rows; ++row) {
      if (other.references[row] > references[row]) rescale(row, other.references[row]);
      const Vec factor = exp_shifted(splat(other.references[row] - shift_for(references[row])));
      const int64_t at = row * kLanes;
      peaks[row] = std::max(peaks[row], other.peaks[row]);
      store(hn::MulAdd(load(other.sums + at), factor, load(sums + at)), sums + at);
      for (int64_t i = row * stride; i < (row + 1) * stride; i += kLanes) {
        store(hn::MulAdd(load(other.output + i), factor, load(output + i)), output + i);
      }
    }
  }

  float* references;
  float* peaks;
  float* sums;
  float* output;
  int64_t stride;
};

// Takes in the maxima of a tile's rows, and gives what to subtract from each.
HWY_INLINE void follow_maxima(const State& state, int64_t rows, Range span, const float* scores, float* shifts) {
  for (int64_t first = 0; first < rows; first += kLanes) {
    HWY_ALIGN float partial[kLanes * kLanes];
    const int64_t count = std::min(kLanes, rows - first);
    for (int64_t r = 0; r < count; ++r) {
      const float* row = scores + (first + r) * kTile;
      Vec peak = load(row + span.begin);
      HWY_UNROLL(16)
      for (int64_t c = span.begin + kLanes; c < span.end; c += kLanes) peak = hn::Max(peak, load(row + c));
      store(peak, partial + r * kLanes);
    }
    const Vec peaks = reduce_each<Larger>(partial, count);
    const Vec references = load(state.references + first);
    const Mask raised = peaks > references + splat(kHeadroom);
    const Vec next = hn::IfThenElse(raised, peaks, references);
    store(hn::Max(peaks, load(state.peaks + first)), state.peaks + first);
    store(shift_for(next), shifts + first);
    for (uint64_t stale = hn::BitsFromMask(kF, hn::And(raised, references > splat(-kInfinity))); stale != 0;
         stale &= stale - 1) {
      const int64_t row = first + std::countr_zero(stale);
      state.rescale(row, shifts[row]);
    }
    store(next, state.references + first);
  }
}

// Turns scores into weights in place, kAtOnce vectors at a time. The sum is taken before dropout.
template <bool kDropout, int kAtOnce>
HWY_INLINE void exponentiate(const State state, int64_t rows, Range span, const uint64_t* kept, float* scores) {
  HWY_ALIGN float shifts[kTile];
  follow_maxima(state, rows, span, scores, shifts);
  for (int64_t r = 0; r < rows; ++r, scores += kTile) {
    const Vec shift = splat(shifts[r]);
    Vec sum = load(state.sums + r * kLanes);
    for (int64_t c = span.begin; c < span.end; c += kAtOnce * kLanes) {
      Vec weights[kAtOnce];
      HWY_UNROLL(4)
      for (int i = 0; i < kAtOnce; ++i) weights[i] = load(scores + c + i * kLanes) - shift;
      exp_shifted(weights);
      Vec part = weights[0];
      HWY_UNROLL(4)
      for (int i = 0; i < kAtOnce; ++i) {
        const int64_t at = c + i * kLanes;
        if (i > 0) part = part + weights[i];
        store(kDropout ? hn::IfThenElseZero(mask_from_bits(kept[r] >> at), weights[i]) : weights[i], scores + at);
      }
      sum = sum + part;
    }
    store(sum, state.sums + r * kLanes);
  }
}

}  // namespace ortops::ORTOPS_ISA
ORTOPS_END_KERNELS
