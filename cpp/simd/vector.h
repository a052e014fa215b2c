// Highway, set up for the one instruction set that this translation unit is compiled for.
//
// The build names no instruction set. Only code between ORTOPS_BEGIN_KERNELS and ORTOPS_END_KERNELS gets the
// instruction set, and it lives in that set's namespace. An inline function from any other header is therefore baseline
// code in every object, whichever copy the linker keeps. So include every header before ORTOPS_BEGIN_KERNELS.
#pragma once

#include <cstdint>
#include <cstring>
#include <limits>
#include <type_traits>

#include "hwy/cache_control.h"
#include "hwy/highway.h"

#include "core/buffer.h"
#include "core/tensor.h"

#define ORTOPS_BEGIN_KERNELS HWY_BEFORE_NAMESPACE();
#define ORTOPS_END_KERNELS HWY_AFTER_NAMESPACE();
// For a lambda that is the body of a vector loop.
#define ORTOPS_INLINE __attribute__((always_inline)) HWY_ATTR

ORTOPS_BEGIN_KERNELS
namespace ortops::ORTOPS_ISA {

namespace hn = hwy::HWY_NAMESPACE;

using FloatTag = hn::ScalableTag<float>;
using Vec = hn::Vec<FloatTag>;
using Mask = hn::Mask<FloatTag>;
inline constexpr FloatTag kF;
inline constexpr hn::RebindToSigned<FloatTag> kI;
inline constexpr int64_t kLanes = hn::MaxLanes(kF);
inline constexpr int64_t kRegisters = HWY_ARCH_X86 && kLanes < 16 ? 16 : 32;

inline constexpr float kInfinity = std::numeric_limits<float>::infinity();

HWY_INLINE Vec splat(float value) { return hn::Set(kF, value); }
HWY_INLINE Vec zeros() { return hn::Zero(kF); }

// Lane i is on if bit i is.
HWY_INLINE Mask mask_from_bits(uint64_t bits) {
  uint8_t bytes[sizeof(bits)];
  std::memcpy(bytes, &bits, sizeof(bits));
  return hn::LoadMaskBits(kF, bytes);
}

// Booleans are read as uint8_t, and widen to zero or not zero.
template <class V>
HWY_INLINE Vec widen(V narrow) {
  using T = hn::TFromV<V>;
  if constexpr (std::is_same_v<T, float>) {
    return narrow;
  } else if constexpr (std::is_same_v<T, uint8_t>) {
    return hn::ConvertTo(kF, hn::PromoteTo(kI, narrow));
  } else if constexpr (std::is_same_v<T, hwy::float16_t> && HWY_ARCH_X86 && kLanes < 8) {
    // Without F16C, Highway reads infinities and NaNs as numbers from 65536 on.
    const Vec wide = hn::PromoteTo(kF, narrow);
    return hn::Or(wide, hn::IfThenElseZero(hn::Abs(wide) >= splat(65536), splat(kInfinity)));
  } else {
    return hn::PromoteTo(kF, narrow);
  }
}

template <class T>
HWY_INLINE auto narrow(Vec wide) {
  if constexpr (std::is_same_v<T, float>) {
    return wide;
  } else {
    return hn::DemoteTo(hn::Rebind<T, FloatTag>(), wide);
  }
}

// `Whole` and `Part` move float32 lanes to and from memory of any of our types. A loop body written against either
// serves both the full vectors of a row and its tail, and never touches memory past the end.
struct Whole {
  template <class T>
  static HWY_INLINE Vec load(const T* from) {
    return widen(hn::LoadU(hn::Rebind<T, FloatTag>(), from));
  }
  template <class T>
  static HWY_INLINE void store(Vec value, T* to) {
    hn::StoreU(narrow<T>(value), hn::Rebind<T, FloatTag>(), to);
  }
  // `value`, with `outside` in the lanes past the end.
  static HWY_INLINE Vec within(Vec value, float /*outside*/) { return value; }
};

struct Part {
  size_t count;

  template <class T>
  HWY_INLINE Vec load(const T* from) const {
    // For AVX2, LoadN is a tree of branches, since AMD's manual lets a masked lane fault, and under QEMU it does.
    // Within a page it cannot. The sanitizers do not follow a masked load.
    if constexpr (HWY_TARGET == HWY_AVX2 && !HWY_IS_SANITIZER && std::is_same_v<T, float>) {
      constexpr uintptr_t kPage = 4096;
      if (HWY_LIKELY(reinterpret_cast<uintptr_t>(from) % kPage <= kPage - sizeof(Vec)))
        return hn::MaskedLoad(hn::FirstN(kF, count), kF, from);
    }
    return widen(hn::LoadN(hn::Rebind<T, FloatTag>(), from, count));
  }
  template <class T>
  HWY_INLINE void store(Vec value, T* to) const {
    // For AVX2, StoreN is a masked store, which takes some 20 cycles on AMD's processors.
    if constexpr (HWY_TARGET != HWY_AVX2) {
      hn::StoreN(narrow<T>(value), hn::Rebind<T, FloatTag>(), to, count);
    } else if (count >= kLanes) {
      Whole::store(value, to);
    } else {
      store_by_halves(hn::Rebind<T, FloatTag>(), narrow<T>(value), to);
    }
  }
  [[nodiscard]] HWY_INLINE Vec within(Vec value, float outside) const {
    return hn::IfThenElse(hn::FirstN(kF, count), value, splat(outside));
  }

  template <class Tag>
  HWY_INLINE void store_by_halves(Tag, hn::Vec<Tag> value, hn::TFromD<Tag>* to) const {
    constexpr hn::Half<Tag> kHalf;
    auto rest = hn::LowerHalf(kHalf, value);
    if ((count & hn::MaxLanes(kHalf)) != 0) {
      hn::StoreU(rest, kHalf, to);
      rest = hn::UpperHalf(kHalf, value);
      to += hn::MaxLanes(kHalf);
    }
    if constexpr (hn::MaxLanes(kHalf) > 1) store_by_halves(kHalf, rest, to);
  }
};

HWY_INLINE Vec load(const float* from) { return Whole::load(from); }
HWY_INLINE void store(Vec value, float* to) { Whole::store(value, to); }

// Calls `body(index, lanes)` for each vector of a row.
template <class Body>
HWY_INLINE void for_each_vector(int64_t count, const Body& body) {
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) body(i, Whole{});
  if (i < count) body(i, Part{static_cast<size_t>(count - i)});
}

// Calls `body(T{})` with the element type of a float tensor.
template <class Body>
HWY_INLINE void with_float_type(DType dtype, const Body& body) {
  if (dtype == DType::kFloat32) {
    body(float{});
  } else if (dtype == DType::kFloat16) {
    body(hwy::float16_t{});
  } else {
    body(hwy::bfloat16_t{});
  }
}

// Calls `body(std::integral_constant<int, value>)` for a value from 1 to kMost.
template <int kMost, class Body>
HWY_INLINE void with_constant(int64_t value, const Body& body) {
  if constexpr (kMost > 1) {
    if (value < kMost) return with_constant<kMost - 1>(value, body);
  }
  return body(std::integral_constant<int, kMost>{});
}

// Into the second cache level: the first can wait for too few lines at once, and some processors drop the rest.
// Any address will do, so it is a number.
HWY_INLINE void prefetch_line(uintptr_t address) {
  constexpr int kSecondLevel = 2;
  __builtin_prefetch(reinterpret_cast<const void*>(address), 0, kSecondLevel);  // NOLINT(performance-no-int-to-ptr)
}

HWY_INLINE void prefetch(const void* data, int64_t bytes) {
  const auto first = reinterpret_cast<uintptr_t>(data);
  for (uintptr_t line = first - first % kCacheLine; line < first + bytes; line += kCacheLine) prefetch_line(line);
  asm volatile("");  // GCC takes a function that only prefetches for pure, and deletes its calls
}

}  // namespace ortops::ORTOPS_ISA
ORTOPS_END_KERNELS
