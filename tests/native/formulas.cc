#include "formulas.h"

#include <algorithm>
#include <array>

namespace ortops::tests {

Dropping::Dropping(Draw& draw, Arguments& arguments, bool active)
    : p_(active ? draw.among({0.1F, 0.1F, 0.5F, 0.5F, 0.9F, 1.0F}) : 0),
      seed_(static_cast<int64_t>(draw.bits()) >> 11),  // a double holds it
      offset_(static_cast<int64_t>(draw.bits())) {
  arguments.input("seed", Array(DType::kInt64, {}, static_cast<double>(seed_)));
  arguments.set("dropout_p", p_);
  arguments.set("offset", offset_);
}

// Philox4x32-10 (Salmon et al., 2011).
bool Dropping::keeps(int64_t element) const {
  if (p_ == 0) return true;
  const auto low = [](uint64_t number) { return static_cast<uint32_t>(number); };
  const auto high = [](uint64_t number) { return static_cast<uint32_t>(number >> 32); };
  std::array words = {low(element / 8), high(element / 8), low(offset_), high(offset_)};
  for (uint32_t round = 0; round < 10; ++round) {
    const uint64_t left = uint64_t{0xD2511F53} * words[0];
    const uint64_t right = uint64_t{0xCD9E8D57} * words[2];
    words = {high(right) ^ words[1] ^ (low(seed_) + round * 0x9E3779B9), low(right),
             high(left) ^ words[3] ^ (high(seed_) + round * 0xBB67AE85), low(left)};
  }
  return (words[element % 8 / 2] >> (element % 2 * 16) & 0xFFFF) >= std::round(double{p_} * 65536);
}

std::vector<double> softmax(std::vector<double> logits) {
  double largest = -INFINITY;
  for (const double logit : logits) largest = std::fmax(largest, logit);
  if (std::isinf(largest)) return std::vector<double>(logits.size());
  double sum = 0;
  for (double& logit : logits) sum += logit = std::exp(logit - largest);
  for (double& logit : logits) logit /= sum;
  return logits;
}

Sums softmax_gradient(const std::vector<double>& weights, const Sums& grad) {
  double mean = 0;
  double magnitude = 0;
  for (int64_t i = 0; i < grad.size(); ++i) {
    mean += weights[i] * grad.values[i];
    magnitude += weights[i] * grad.magnitudes[i];
  }
  Sums result(grad.dtype, grad.shape);
  for (int64_t i = 0; i < grad.size(); ++i) {
    result.add(i, weights[i] * (grad.values[i] - mean), weights[i] * (grad.magnitudes[i] + magnitude));
  }
  return result;
}

Array packed(const Array& padded, const Array& tokens) {
  const Dims row(padded.shape.begin() + 2, padded.shape.end());
  const int64_t width = element_count(row);
  Array result(padded.dtype, joined({1, std::ranges::count(tokens.values, 1)}, row));
  for (int64_t i = 0, next = 0; i < padded.size(); ++i) {
    if (tokens.values[i / width] != 0) result.values[next++] = padded.values[i];
  }
  return result;
}

}  // namespace ortops::tests
