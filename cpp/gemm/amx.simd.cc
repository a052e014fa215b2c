// The AMX tile: two by two accumulators of 16 rows and a panel each. Sixteen stored lines are one operand as they lie.
#include <algorithm>
#include <array>

#include "gemm/ahead.h"

#if HWY_TARGET == HWY_AVX3
ORTOPS_BEGIN_KERNELS
namespace ortops::ORTOPS_ISA {
namespace {

constexpr int64_t kRows = 16;
constexpr int64_t kSpan = 2;                           // accumulators along the rows, and along the panels
constexpr int64_t kErrandColumns = 4 * kPanelColumns;  // fetched at each step
// Registers 0 to 3 accumulate.
constexpr int kFirstOfRows = 4;
constexpr int kFirstOfWeights = 6;

struct alignas(kCacheLine) Configuration {
  uint8_t palette = 1;
  std::array<uint8_t, 15> reserved{};
  std::array<uint16_t, 16> row_bytes{64, 64, 64, 64, 64, 64, 64, 64};
  std::array<uint8_t, 16> rows{16, 16, 16, 16, 16, 16, 16, 16};
};

// On every entry, since another library may have configured this thread's registers in between.
void configure() {
  static constexpr Configuration kConfiguration;
  asm volatile("ldtilecfg %0" : : "m"(kConfiguration));
}

void release() { asm volatile("tilerelease"); }

template <int kTile>
HWY_INLINE void load_tile(const std::byte* from, int64_t stride) {
  asm volatile("tileloadd (%0,%1,1), %%tmm%c2" : : "r"(from), "r"(stride), "i"(kTile) : "memory");
}

template <bool kIsInteger, int kRow, int kPanel>
HWY_INLINE void add_product() {
  constexpr int kSum = kRow * kSpan + kPanel;
  if constexpr (kIsInteger) {
    asm volatile("tdpbssd %%tmm%c2, %%tmm%c1, %%tmm%c0"
                 :
                 : "i"(kSum), "i"(kFirstOfRows + kRow), "i"(kFirstOfWeights + kPanel));
  } else {
    asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0"
                 :
                 : "i"(kSum), "i"(kFirstOfRows + kRow), "i"(kFirstOfWeights + kPanel));
  }
}

// Sums that have left the tile registers. Vector units add them to the block's, a few rows at a time, while the tile
// unit works on the next ones.
template <bool kIsInteger>
class Pending {
 public:
  explicit Pending(const TileBlock& block) : block_(block) {}

  template <int kRow, int kPanel>
  HWY_INLINE void take() {
    asm volatile("tilestored %%tmm%c2, (%0,%1,1)"
                 :
                 : "r"(&sums_[kRow * kRows][kPanel * kPanelColumns]), "r"(sizeof(sums_[0])), "i"(kRow * kSpan + kPanel)
                 : "memory");
  }

  void place(int64_t first_row, int64_t panel) {
    first_row_ = row_ = first_row;
    end_ = std::min(block_.rows, first_row + kSpan * kRows);
    panel_ = panel;
    panels_ = std::min(kSpan, block_.panels - panel);
  }

  HWY_INLINE void drain(int64_t rows) {
    for (const int64_t end = std::min(end_, row_ + rows); row_ < end; ++row_) {
      for (int64_t panel = 0; panel < panels_; ++panel) {
        float* at = block_.sums + row_ * kGroupColumns + (panel_ + panel) * kPanelColumns;
        const Vec sum = load(&sums_[row_ - first_row_][panel * kPanelColumns]);
        if constexpr (kIsInteger) {
          const Vec exact = hn::ConvertTo(kF, hn::BitCast(kI, sum));
          const Vec scale = splat(block_.row_scales[row_]);
          store(block_.accumulate ? hn::MulAdd(exact, scale, load(at)) : exact * scale, at);
        } else {
          store(block_.accumulate ? load(at) + sum : sum, at);
        }
      }
    }
  }

 private:
  HWY_ALIGN_MAX float sums_[kSpan * kRows][kSpan * kPanelColumns];
  const TileBlock& block_;
  int64_t first_row_ = 0;
  int64_t row_ = 0;
  int64_t end_ = 0;
  int64_t panel_ = 0;
  int64_t panels_ = 0;
};

template <bool kIsInteger>
void multiply_in_tiles(const TileBlock& block) {
  const Chunk& weights = block.weights;
  const int64_t steps = weights.lines / kLinesPerBlock;
  const int64_t all_steps = ceil_div(block.panels, kSpan) * ceil_div(block.rows, kSpan * kRows) * steps;
  const int64_t lines_ahead_per_step = ceil_div(block.ahead.lines, all_steps);
  Ahead ahead(block.ahead, 0, lines_ahead_per_step * all_steps + 1);
  Pending<kIsInteger> pending(block);
  for (int64_t row = 0; row < block.rows; row += kSpan * kRows) {
    const bool has_lower = row + kRows < block.rows;
    for (int64_t panel = 0; panel < block.panels; panel += kSpan) {
      // A lone last panel is taken twice, and its second sums are dropped.
      const int64_t to_right = panel + 1 < block.panels ? weights.panel_stride : 0;
      asm volatile("tilezero %tmm0; tilezero %tmm1; tilezero %tmm2; tilezero %tmm3");
      for (int64_t step = 0; step < steps; ++step) {
        prefetch(block.errands->take(kErrandColumns, block.factors), kErrandColumns * sizeof(float));
        const std::byte* factors = block.factors + row * kSegmentBytes + step * kLineBytes;
        const std::byte* lines = weights.data + panel * weights.panel_stride + step * kLinesPerBlock * kLineBytes;
        load_tile<kFirstOfRows>(factors, kSegmentBytes);
        load_tile<kFirstOfWeights>(lines, kLineBytes);
        add_product<kIsInteger, 0, 0>();
        load_tile<kFirstOfWeights + 1>(lines + to_right, kLineBytes);
        add_product<kIsInteger, 0, 1>();
        if (has_lower) {
          load_tile<kFirstOfRows + 1>(factors + kRows * kSegmentBytes, kSegmentBytes);
          add_product<kIsInteger, 1, 0>();
          add_product<kIsInteger, 1, 1>();
        }
        for (int64_t line = 0; line < lines_ahead_per_step; ++line) ahead.step<kStripPanels>();
        pending.drain(ceil_div(kSpan * kRows, steps));
      }
      pending.template take<0, 0>();
      pending.template take<0, 1>();
      if (has_lower) {
        pending.template take<1, 0>();
        pending.template take<1, 1>();
      }
      pending.place(row, panel);
    }
  }
  pending.drain(kSpan * kRows);
}

}  // namespace

Tile amx_tile(DType weights) {
  const bool is_int8 = weights == DType::kInt8;
  return {is_int8 ? Encoding::kInt8 : Encoding::kBfloat16,
          kSegmentLines * depths_per_line(weights),
          kLinesPerBlock * depths_per_line(weights),
          kRows,
          is_int8 ? multiply_in_tiles<true> : multiply_in_tiles<false>,
          configure,
          release};
}

}  // namespace ortops::ORTOPS_ISA
ORTOPS_END_KERNELS
#endif
