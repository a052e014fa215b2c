// Checked arguments of Attention, UnpaddedAttention and AttentionGrad. Every rank-4 tensor is a [B, H, S, D] view.
#pragma once

#include <vector>

#include "core/dropout.h"
#include "core/isa.h"
#include "core/tensor.h"
#include "core/tile_set.h"
#include "ops/unpadding/tokens.h"

namespace ortops {

// One entry of the batch, or one of the sequences that are packed end to end.
struct Sequence {
  int64_t batch;
  int64_t first_query;
  int64_t queries;
  int64_t first_key;
  int64_t keys;
  uint64_t first_probability;  // where its [H, queries, keys] begin among the dropout bits
};

// Where a sequence stands in the padded batch, by which masks, biases and positions are counted.
struct Placement {
  int64_t sequence;
  int64_t entry;
  Places queries;
  Places keys;
  int64_t shift;  // from a query's place to its position among the keys
};

// A mask or a bias, broadcast to [B, H, Sq, Skv] by strides of 0.
struct Overlay {
  Tensor batches;  // one element per batch entry; of rank above 1 if the caller's batch has several axes
  int64_t head_stride = 0;
  int64_t row_stride = 0;
  int64_t column_stride = 0;
  bool varies_by_batch = false;

  [[nodiscard]] bool present() const { return batches.present(); }
  [[nodiscard]] Matrix plane(int64_t batch, int64_t head) const {
    const Matrix first{static_cast<std::byte*>(batches.data), batches.dtype, row_stride, column_stride};
    return first.shifted((varies_by_batch ? batches.offset_of(batch) : 0) + head * head_stride);
  }
};

struct AttentionInputs {
  Tensor query;
  Tensor key;
  Tensor value;
  Overlay mask;
  Overlay bias;
  Tensor slopes;                         // [B, H]
  Tensor sinks;                          // [H]
  std::vector<Sequence> packed;          // empty for a dense batch
  const Tokens* query_tokens = nullptr;  // these two only in UnpaddedAttention, whose sequences are their entries
  const Tokens* key_tokens = nullptr;
  float scale = 1;
  float softcap = 0;
  // A query at `pos` sees the keys from pos - left to pos + right. A causal rule is folded into `right`.
  int64_t left = 0;
  int64_t right = 0;
  bool bottom_right = false;
  Dropout dropout;

  [[nodiscard]] int64_t heads() const { return query.shape[1]; }
  [[nodiscard]] int64_t key_heads() const { return key.shape[1]; }
  [[nodiscard]] int64_t width() const { return query.shape[3]; }
  [[nodiscard]] int64_t value_width() const { return value.shape[3]; }
  [[nodiscard]] int64_t sequences() const { return packed.empty() ? query.shape[0] : std::ssize(packed); }
  [[nodiscard]] Sequence sequence(int64_t index) const {
    if (!packed.empty()) return packed[index];
    const uint64_t before = static_cast<uint64_t>(index * heads()) * query.shape[2] * key.shape[2];
    return {index, 0, query.shape[2], 0, key.shape[2], before};
  }
  [[nodiscard]] Placement placement(int64_t index) const {
    if (key_tokens != nullptr) {
      const int64_t shift = bottom_right ? key_tokens->length() - query_tokens->length() : 0;
      return {index, index, query_tokens->places(index), key_tokens->places(index), shift};
    }
    const Sequence own = sequence(index);
    return {index, own.batch, {own.queries}, {own.keys}, bottom_right ? own.keys - own.queries : 0};
  }
};

// The precision of the model, as ONNX numbers it. Below float32, the two products may have factors of 16 bits.
enum class Precision : uint8_t { kFloat32 = 1, kInt8 = 3, kBfloat16 = 16 };

// Any output may be absent. The statistics are [B, H, Sq, 1] views.
struct AttentionArgs {
  AttentionInputs in;
  bool mean_of_hidden_rows = false;
  Precision precision = Precision::kFloat32;
  TileSet tiles = {};  // the hardware for that
  Tensor output;
  Tensor row_max;
  Tensor row_sum;
  Tensor unrounded;
};

// The keys that the mask hides, and with `faint_band` those outside the band, get `faint_bias` instead of the bias.
struct FaintAttentionArgs {
  AttentionArgs attention;
  Overlay faint_bias;
  bool faint_band = false;
  bool faint_fills = false;  // it takes the place of their scores too
};

struct AttentionGradArgs {
  AttentionInputs in;
  Tensor grad;
  Tensor output;
  Tensor row_max;
  Tensor row_sum;
  Tensor grad_query;
  Tensor grad_key;
  Tensor grad_value;
  Tensor grad_bias;  // contiguous, of rank 4, with one element along each axis that the bias broadcasts
  Tensor grad_sinks;
};

ORTOPS_DECLARE_KERNEL(attention, AttentionArgs);
ORTOPS_DECLARE_KERNEL(faint_attention, FaintAttentionArgs);
ORTOPS_DECLARE_KERNEL(attention_grad, AttentionGradArgs);

}  // namespace ortops
