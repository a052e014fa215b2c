// Each of these draws one case, works out its results in double precision, and checks it forward and backward.
#pragma once

#include "draw.h"

namespace ortops::tests {

void test_attention(Draw& draw);
void test_rounded_attention(Draw& draw);
void test_unpadded_attention(Draw& draw);
void test_unpadding(Draw& draw);
void test_deformable_attention(Draw& draw);
void test_softmax_dropout(Draw& draw);
void test_dropout(Draw& draw);
void test_large_dropout(Draw& draw);
void test_dropout_mask(Draw& draw);
void test_kl_div(Draw& draw);
void test_kl_div_logits(Draw& draw);
void test_linear(Draw& draw);
void test_feed_forward(Draw& draw);
void test_norm(Draw& draw);
void test_rotary(Draw& draw);
void test_embedding(Draw& draw);

// Not operators: affinity and quotas on made-up systems, and the size of made-up pools.
void test_usable_cores(Draw& draw);
void test_turnout(Draw& draw);
void test_spares(Draw& draw);

}  // namespace ortops::tests
