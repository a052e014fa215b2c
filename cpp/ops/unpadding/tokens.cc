#include "ops/unpadding/tokens.h"

#include <limits>

namespace ortops {

Tokens::Tokens(const Call& call, Name name) {
  call.expect_type(name, {DType::kBool});
  call.expect_rank(name, 2, "[B, S]");
  const Tensor& mask = call.input(name);
  batch_ = mask.shape[0];
  length_ = mask.shape[1];
  if (length_ > std::numeric_limits<int32_t>::max()) call.reject(name, "rows shorter than 2^31", to_string(mask.shape));
  if (mask.data == nullptr || mask.size() == 0) return;

  starts_ = Dims(batch_ + 1);
  const int64_t stride = mask.strides[1];
  for (int64_t entry = 0; entry < batch_; ++entry) {
    const uint8_t* flags = static_cast<const uint8_t*>(mask.data) + entry * mask.strides[0];
    int64_t count = starts_[entry];
    // Every place is written, and kept only if it counts: padding of any pattern costs no branch.
    places_.resize(count + length_);
    int32_t* places = places_.data();
    for (int64_t place = 0; place < length_; ++place) {
      places[count] = static_cast<int32_t>(place);
      count += flags[place * stride] != 0 ? 1 : 0;
    }
    starts_[entry + 1] = count;
  }
}

Places Tokens::places(int64_t entry) const {
  const int64_t count = start(entry + 1) - start(entry);
  if (count == 0) return {};
  const int32_t* list = &places_[start(entry)];
  const Places listed{count, list[0], list};
  return listed.are_adjacent(0, count) ? Places{count, list[0]} : listed;
}

void Tokens::expect_count(const Call& call, Name name, int64_t rows) const {
  if (rows != count()) call.reject(name, "a row for each token of the mask, " + to_string(count()), to_string(rows));
}

}  // namespace ortops
