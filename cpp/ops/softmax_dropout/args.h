// Checked arguments of SoftmaxDropout and SoftmaxDropoutGrad.
#pragma once

#include "core/dropout.h"
#include "core/isa.h"
#include "core/tensor.h"

namespace ortops {

// Every input is a view with the shape of the scores, which is [outer, length, inner] around the softmax axis.
struct SoftmaxDropoutArgs {
  Tensor scores;
  Tensor mask;
  Tensor bias;
  int64_t length = 1;
  int64_t inner = 1;
  float scale = 1;
  Dropout dropout;
  Tensor grad;       // backward only
  Tensor output;     // backward: the gradient of the scores
  Tensor grad_bias;  // in the bias's own shape
};

ORTOPS_DECLARE_KERNEL(softmax_dropout, SoftmaxDropoutArgs);
ORTOPS_DECLARE_KERNEL(softmax_dropout_grad, SoftmaxDropoutArgs);

}  // namespace ortops
