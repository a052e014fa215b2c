// Checked arguments of Dropout and DropoutMask.
#pragma once

#include "core/dropout.h"
#include "core/isa.h"
#include "core/tensor.h"

namespace ortops {

struct DropoutArgs {
  Tensor input;
  Dropout dropout;
  const uint8_t* mask = nullptr;  // the caller's bits, in place of drawn ones
  Tensor output;
};

struct DropoutMaskArgs {
  int64_t elements = 0;
  Dropout dropout;
  Tensor output;
};

ORTOPS_DECLARE_KERNEL(dropout, DropoutArgs);
ORTOPS_DECLARE_KERNEL(dropout_mask, DropoutMaskArgs);

}  // namespace ortops
