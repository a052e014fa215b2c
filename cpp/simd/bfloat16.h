// Rounding by AVX-512 BF16. It is written in assembly, so the compiler can never use that feature elsewhere.
#pragma once

#include "simd/vector.h"

#if HWY_TARGET == HWY_AVX3
ORTOPS_BEGIN_KERNELS
namespace ortops::ORTOPS_ISA {

// All of `first`, then all of `second`, rounded to the nearest.
HWY_INLINE Vec end_to_end(Vec first, Vec second) {
  __m512 raw;
  asm("vcvtne2ps2bf16 %1, %2, %0" : "=v"(raw) : "v"(first.raw), "v"(second.raw));
  return Vec{raw};
}

}  // namespace ortops::ORTOPS_ISA
ORTOPS_END_KERNELS
#endif
