#include "simd/philox.h"

#include <algorithm>

ORTOPS_BEGIN_KERNELS
namespace ortops::ORTOPS_ISA {
namespace {

// Each 32-bit word of the state sits in the low half of a 64-bit lane, which is what the widening multiply reads.
// The high halves hold leftovers.
constexpr hn::Repartition<uint64_t, FloatTag> kWide;
constexpr hn::Repartition<uint32_t, FloatTag> kWords;
constexpr hn::Repartition<uint16_t, FloatTag> kHalves;
using Wide = hn::Vec<decltype(kWide)>;
constexpr int64_t kCounters = kLanes / 2;
// Independent chains that hide the multiplier's latency.
constexpr int kChains = kRegisters / 8;
constexpr int64_t kBatch = kCounters * kChains;

HWY_INLINE Wide multiply_words(Wide a, uint32_t factor) {
  return hn::MulEven(hn::BitCast(kWords, a), hn::Set(kWords, factor));
}

HWY_INLINE Wide high_word(Wide a) { return hn::BitCast(kWide, hn::Reverse2(kWords, hn::BitCast(kWords, a))); }

HWY_INLINE Wide join_words(Wide low, Wide high) {
  return hn::BitCast(kWide, hn::InterleaveEven(kWords, hn::BitCast(kWords, low), hn::BitCast(kWords, high)));
}

// Writes one byte for each of `count` counters, rounded up to a batch. `counters(i)` gives a vector of them.
template <class Counters>
HWY_INLINE void generate(const Dropout& dropout, int64_t count, const Counters& counters, uint8_t* bytes) {
  if (dropout.threshold == 0) {
    std::fill_n(bytes, count, uint8_t{0xFF});
    return;
  }
  constexpr int kRounds = 10;
  uint64_t keys[kRounds][2];
  for (uint64_t round = 0; round < kRounds; ++round) {
    keys[round][0] = dropout.seed + round * 0x9E3779B9;
    keys[round][1] = (dropout.seed >> 32) + round * 0xBB67AE85;
  }
  const auto dropped = hn::Set(kHalves, static_cast<uint16_t>(dropout.threshold - 1));
  for (int64_t i = 0; i < count; i += kBatch) {
    Wide state[kChains][4];
    HWY_UNROLL(4)
    for (int chain = 0; chain < kChains; ++chain) {
      state[chain][0] = counters(i + chain * kCounters);
      state[chain][1] = high_word(state[chain][0]);
      state[chain][2] = hn::Set(kWide, dropout.offset);
      state[chain][3] = hn::Set(kWide, dropout.offset >> 32);
    }
    HWY_UNROLL(10)
    for (const auto& key : keys) {
      HWY_UNROLL(4)
      for (auto& x : state) {
        const Wide first = multiply_words(x[0], 0xD2511F53);
        const Wide second = multiply_words(x[2], 0xCD9E8D57);
        x[0] = hn::Xor3(high_word(second), x[1], hn::Set(kWide, key[0]));
        x[2] = hn::Xor3(high_word(first), x[3], hn::Set(kWide, key[1]));
        x[1] = second;
        x[3] = first;
      }
    }
    HWY_UNROLL(4)
    for (int chain = 0; chain < kChains; ++chain) {
      const Wide front = join_words(state[chain][0], state[chain][1]);
      const Wide back = join_words(state[chain][2], state[chain][3]);
      const auto keep = [&](Wide lanes, uint8_t* to) ORTOPS_INLINE {
        const uint64_t bits = hn::BitsFromMask(kHalves, hn::BitCast(kHalves, lanes) > dropped);
        std::memcpy(to, &bits, kCounters / 2);
      };
      keep(hn::InterleaveWholeLower(kWide, front, back), bytes + i + chain * kCounters);
      keep(hn::InterleaveWholeUpper(kWide, front, back), bytes + i + chain * kCounters + kCounters / 2);
    }
  }
}

// The 64 bits from bit `shift` (below 8) of `bytes` on. Reads nine bytes.
HWY_INLINE uint64_t bits_at(const uint8_t* bytes, uint64_t shift) {
  uint64_t low = 0;
  std::memcpy(&low, bytes, sizeof(low));
  return low >> shift | uint64_t{bytes[8]} << 1 << (63 - shift);
}

}  // namespace

void mask_bytes(const Dropout& dropout, uint64_t first, int64_t count, uint8_t* bytes) {
  const auto run = [&](int64_t begin, int64_t length, uint8_t* to) {
    const Wide start = hn::Iota(kWide, first + begin);
    generate(dropout, length, [&](int64_t i) ORTOPS_INLINE { return start + hn::Set(kWide, i); }, to);
  };
  const int64_t whole = count / kBatch * kBatch;
  run(0, whole, bytes);
  if (whole == count) return;
  uint8_t tail[kBatch];
  run(whole, count - whole, tail);
  std::copy_n(tail, count - whole, bytes + whole);
}

void mask_words(const Dropout& dropout, const uint64_t* firsts, int64_t rows, uint64_t* words) {
  constexpr int64_t kMost = int64_t{64} * 9 + kBatch;
  // A row that starts inside a byte spills into a ninth.
  const int64_t per_row = std::all_of(firsts, firsts + rows, [](uint64_t first) { return first % 8 == 0; }) ? 8 : 9;
  uint64_t counters[kMost];
  uint8_t bytes[kMost] = {};
  for (int64_t r = 0; r < rows; ++r) {
    for (int64_t i = 0; i < 8; i += kCounters) {
      hn::StoreU(hn::Iota(kWide, firsts[r] / 8 + i), kWide, counters + r * per_row + i);
    }
    counters[r * per_row + 8] = firsts[r] / 8 + 8;
  }
  std::fill_n(counters + rows * per_row, kBatch, 0);
  generate(dropout, rows * per_row, [&](int64_t i) ORTOPS_INLINE { return hn::LoadU(kWide, counters + i); }, bytes);
  for (int64_t r = 0; r < rows; ++r) words[r] = bits_at(bytes + r * per_row, firsts[r] % 8);
}

void apply_dropout(const Dropout& dropout, int64_t first, int64_t count, const float* from, float* to,
                   const uint8_t* mask) {
  constexpr int64_t kChunk = 4096;
  const Vec scale = splat(dropout.scale);
  const int64_t shift = first % 8;
  uint8_t bytes[kChunk / 8 + kBatch + 16];
  for (int64_t done = 0; done < count; done += kChunk) {
    const int64_t length = std::min(kChunk, count - done);
    const int64_t needed = ceil_div(shift + length, 8);
    if (mask != nullptr) {
      std::copy_n(mask + (first + done) / 8, needed, bytes);
    } else {
      mask_bytes(dropout, (first + done) / 8, round_up(needed, kBatch), bytes);
    }
    std::fill_n(bytes + needed, 9, uint8_t{0});
    for (int64_t begin = 0; begin < length; begin += 64) {
      // With p = 1 nothing is kept, whatever a caller's mask says.
      const uint64_t bits = dropout.scale == 0 ? 0 : bits_at(bytes + begin / 8, shift);
      const int64_t at = done + begin;
      const auto step = [&](int64_t i, auto lanes) ORTOPS_INLINE {
        lanes.store(hn::IfThenElseZero(mask_from_bits(bits >> i), lanes.load(from + at + i) * scale), to + at + i);
      };
      if (length - begin >= 64) {
        for_each_vector(64, step);
      } else {
        for_each_vector(length - begin, step);
      }
    }
  }
}

}  // namespace ortops::ORTOPS_ISA
ORTOPS_END_KERNELS
