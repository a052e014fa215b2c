// Rows of a table that is stored as a weight.
#include <algorithm>

#include "gemm/rotation.h"
#include "ops/layers/args.h"

ORTOPS_BEGIN_KERNELS
namespace ortops::ORTOPS_ISA {
namespace {

const std::byte* first_word(const EmbeddingArgs& args, int64_t index) {
  const int64_t columns = args.panel_columns;
  return args.table.data + (index / columns * args.table.lines() * columns + index % columns) * kWordBytes;
}

// The values of kLinesPerBlock adjacent words.
template <class T>
HWY_INLINE void decode(const T* stored, float* values) {
  if constexpr (std::is_same_v<T, int8_t>) {
    static constexpr auto kSigns = rotation_signs(1 / kHadamardGain);
    Vec x[kRotatedVectors];
    for (int i = 0; i < kRotatedVectors; ++i)
      x[i] = hn::ConvertTo(kF, hn::PromoteTo(kI, hn::LoadU(hn::Rebind<T, FloatTag>(), stored + i * kLanes)));
    hadamard(x);
    for (int i = 0; i < kRotatedVectors; ++i) store(x[i] * load(&kSigns[i * kLanes]), values + i * kLanes);
  } else {
    for (size_t i = 0; i < kLineBytes / sizeof(T); i += kLanes) store(Whole::load(stored + i), values + i);
  }
}

template <class T>
void look_up(const EmbeddingArgs& args, int64_t row) {
  constexpr int64_t kCount = kLineBytes / sizeof(T);
  const int64_t width = args.table.depth;
  const int64_t stride = args.panel_columns * kWordBytes;
  const int64_t index = args.indices[row];
  if (args.panel_columns == 1 && row + 1 < std::ssize(args.indices))
    prefetch(first_word(args, args.indices[row + 1]), args.table.lines() * kWordBytes);
  const std::byte* word = first_word(args, index);
  const Vec scale = splat(args.scale == nullptr ? 1 : args.scale[index]);
  const float* residual = args.residual.at(row);
  for (int64_t first = 0; first < width; first += kCount, word += kLinesPerBlock * stride) {
    T gathered[kCount];
    float values[kCount];
    for (int64_t line = 0; args.panel_columns > 1 && line < kLinesPerBlock; ++line)
      std::memcpy(reinterpret_cast<std::byte*>(gathered) + line * kWordBytes, word + line * stride, kWordBytes);
    decode(args.panel_columns > 1 ? gathered : reinterpret_cast<const T*>(word), values);
    for_each_vector(std::min(kCount, width - first), [&](int64_t i, auto lanes) ORTOPS_INLINE {
      const Vec value = load(values + i) * scale;
      lanes.store(residual == nullptr ? value : value + lanes.load(residual + first + i),
                  args.output + row * width + first + i);
    });
  }
}

}  // namespace

void embedding(const EmbeddingArgs& args, Threads& threads) {
  auto* one_row = look_up<float>;
  if (args.table.dtype == DType::kInt8) one_row = look_up<int8_t>;
  if (args.table.dtype == DType::kBfloat16) one_row = look_up<hwy::bfloat16_t>;
  const int64_t rows = std::ssize(args.indices);
  threads.for_each(rows, 2.0 * static_cast<double>(rows * args.table.depth), [&](int64_t row) { one_row(args, row); });
}

}  // namespace ortops::ORTOPS_ISA
ORTOPS_END_KERNELS
