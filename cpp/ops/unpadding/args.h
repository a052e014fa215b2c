// Checked arguments of TokenMask, Unpad, Repad and TokenSum.
#pragma once

#include "core/isa.h"
#include "core/tensor.h"
#include "ops/unpadding/tokens.h"

namespace ortops {

// A tensor [B, S, ...] as a row for each token. A row is `pieces` stretches of `width` adjacent elements.
struct TokenRows {
  Tensor starts;  // of the pieces: [B, S, ...]
  int64_t pieces;
  int64_t width;

  [[nodiscard]] int64_t row_bytes() const { return pieces * width * size_of(starts.dtype); }
  // One piece of an entry's rows.
  [[nodiscard]] Matrix piece(int64_t entry, int64_t index) const {
    const Matrix first{static_cast<std::byte*>(starts.data), starts.dtype, starts.strides[1], 1};
    return first.shifted(entry * starts.strides[0] + starts.offset_of(index));
  }
};

struct TokenMaskArgs {
  Tensor mask;  // [B, S]
  bool keep_real;
  int64_t keep_first;
  int64_t keep_last;
  Tensor output;
  int64_t* first_fault;  // takes the lowest index of an element that is neither 0 nor 1, if there is one
};

// Of the other three.
struct PackingArgs {
  const Tokens& tokens;
  TokenRows input;
  Tensor mask;  // Repad's: [B, S], or absent
  Tensor output;
};

ORTOPS_DECLARE_KERNEL(token_mask, TokenMaskArgs);
ORTOPS_DECLARE_KERNEL(unpad, PackingArgs);
ORTOPS_DECLARE_KERNEL(repad, PackingArgs);
ORTOPS_DECLARE_KERNEL(token_sum, PackingArgs);

}  // namespace ortops
