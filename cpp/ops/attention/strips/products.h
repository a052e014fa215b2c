// The two products of a strip and a tile, with factors of some type.
#pragma once

#include <memory>

#include "ops/attention/strips/strip.h"
#include "simd/line_queue.h"

ORTOPS_BEGIN_KERNELS
namespace ortops::ORTOPS_ISA {

// Scratch for one thread.
class Products {
 public:
  Products() = default;
  Products(const Products&) = delete;
  Products& operator=(const Products&) = delete;
  virtual ~Products() = default;

  virtual void load_queries(Matrix queries, const Strip& strip) = 0;
  virtual void load_tile(Matrix keys, Matrix values, int64_t count) = 0;
  // scores = scale * keys · queries
  virtual void score(const Strip& strip, const StripView& view, float* scores) = 0;
  // Turns scores into weights in place, and moves the maxima and sums on.
  virtual void weigh(const Strip& strip, const StripView& view, float* scores) = 0;
  // output = output * decay + weights · values
  virtual void add_values(const Strip& strip, const StripView& view, const float* weights) = 0;
};

// Each works off the lines of `ahead` while it multiplies.
using MakeProducts = std::unique_ptr<Products> (*)(const AttentionInputs& in, LineQueue& ahead);

std::unique_ptr<Products> float32_products(const AttentionInputs& in, LineQueue& ahead);
#if HWY_TARGET == HWY_AVX3
std::unique_ptr<Products> bfloat16_products(const AttentionInputs& in, LineQueue& ahead);  // needs AVX-512 BF16
#endif
#if HWY_ARCH_X86
// Wider heads would leave integers fewer bits than bfloat16 has.
inline constexpr int64_t kWidestInt16Head = 1024;
std::unique_ptr<Products> int16_products(const AttentionInputs& in, LineQueue& ahead);  // AVX-512 needs VNNI
#endif

}  // namespace ortops::ORTOPS_ISA
ORTOPS_END_KERNELS
