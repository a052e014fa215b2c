#include "ops/attention/visibility.h"

#include <atomic>
#include <bit>

#include "simd/blocks.h"

ORTOPS_BEGIN_KERNELS
namespace ortops::ORTOPS_ISA {
namespace {

constexpr TileFacts kNoRows{0, ~uint64_t{0}, -kInfinity};

// The edges of a window or a triangle cross a few tiles of each strip of queries. Their bits are kept for all heads;
// keeping every tile's would grow with Sq x Skv.
constexpr int64_t kKeptTiles = 4;

void merge(TileFacts& into, const TileFacts& other) {
  into.any |= other.any;
  into.all &= other.all;
  into.peak = std::max(into.peak, other.peak);
}

// Row by row, which is the order in memory.
void summarise_mask(Matrix mask, int64_t rows, int64_t columns, TileFacts* facts, uint64_t* words) {
  std::fill_n(facts, ceil_div(columns, kTile), kNoRows);
  for (int64_t r = 0; r < rows; ++r) {
    for (int64_t c = 0; c < columns; c += kTile) {
      const uint64_t bits = read_bits(mask.at(r, c), std::min(kTile, columns - c));
      facts[c / kTile].any |= bits;
      facts[c / kTile].all &= bits;
    }
  }
  for (int64_t c = 0, kept = 0; c < columns && kept < kKeptTiles && rows > 1; c += kTile) {
    if (facts[c / kTile].any == facts[c / kTile].all) continue;
    uint64_t* own = words + kept++ * kTile;
    for (int64_t r = 0; r < rows; ++r) own[r] = read_bits(mask.at(r, c), std::min(kTile, columns - c));
    facts[c / kTile].words = own;
  }
}

void summarise_bias(Matrix bias, int64_t rows, int64_t columns, TileFacts* facts) {
  // Eight rows at a time are few enough streams for the prefetcher.
  constexpr int64_t kRows = 8;
  HWY_ALIGN float values[kRows * kTile];
  std::fill_n(facts, ceil_div(columns, kTile), kNoRows);
  for (int64_t first_row = 0; first_row < rows; first_row += kRows) {
    const int64_t height = std::min(kRows, rows - first_row);
    for (int64_t c = 0; c < columns; c += kTile) {
      const int64_t width = std::min(kTile, columns - c);
      read_block(bias.at(first_row, c), height, width, values, kTile);
      TileFacts seen{0, 0, 0};
      Vec peak = splat(-kInfinity);
      for_each_vector(width, [&](int64_t i, auto lanes) ORTOPS_INLINE {
        Vec highest = splat(-kInfinity);
        Vec magnitude = zeros();
        for (int64_t r = 0; r < height; ++r) {
          const Vec value = lanes.load(values + r * kTile + i);
          highest = hn::Max(highest, value);
          magnitude = magnitude + hn::Abs(value);
        }
        highest = lanes.within(hn::IfThenElse(hn::IsNaN(magnitude), splat(kInfinity), highest), -kInfinity);
        seen.any |= hn::BitsFromMask(kF, highest > splat(-kInfinity)) << i;
        seen.all |= hn::BitsFromMask(kF, magnitude == zeros()) << i;
        peak = hn::Max(peak, highest);
      });
      seen.peak = hn::ReduceMax(kF, peak);
      merge(facts[c / kTile], seen);
    }
  }
}

}  // namespace

OverlaySummary::OverlaySummary(const Overlay& overlay, const AttentionInputs& in, Threads& threads) {
  if (!overlay.present() || in.key.shape[2] == 0) return;
  const int64_t rows = overlay.row_stride == 0 ? 1 : in.query.shape[2];
  const int64_t columns = overlay.column_stride == 0 ? std::min(kTile, in.key.shape[2]) : in.key.shape[2];
  batches_ = overlay.varies_by_batch ? in.query.shape[0] : 1;
  heads_ = overlay.head_stride == 0 ? 1 : in.heads();
  query_tiles_ = ceil_div(rows, kTile);
  key_tiles_ = ceil_div(columns, kTile);
  const int64_t strips = batches_ * heads_ * query_tiles_;
  facts_ = Buffer<TileFacts>(strips, key_tiles_);
  const bool is_mask = overlay.batches.dtype == DType::kBool;
  const double cycles =
      static_cast<double>(batches_ * heads_ * rows) * static_cast<double>(key_tiles_) * (is_mask ? 8 : 32);
  const int64_t words_per_strip = is_mask && rows > 1 ? std::min(kKeptTiles, key_tiles_) * kTile : 0;
  words_ = Buffer<uint64_t>(strips, words_per_strip);
  seen_tiles_ = Buffer<Range>(strips);
  std::atomic<bool> faint = false;
  threads.for_each(strips, cycles, [&](int64_t strip) {
    const int64_t plane = strip / query_tiles_;
    const int64_t first_row = strip % query_tiles_ * kTile;
    TileFacts* facts = &facts_[strip * key_tiles_];
    const Matrix strip_rows = overlay.plane(plane / heads_, plane % heads_).at(first_row);
    if (is_mask) {
      summarise_mask(strip_rows, std::min(kTile, rows - first_row), columns, facts, &words_[strip * words_per_strip]);
    } else {
      summarise_bias(strip_rows, std::min(kTile, rows - first_row), columns, facts);
      const auto is_faint = [](const TileFacts& tile) { return tile.any != 0 && tile.peak < kFaintBias; };
      if (std::any_of(facts, facts + key_tiles_, is_faint)) faint = true;
    }
    Range seen{0, key_tiles_};
    while (!seen.empty() && facts[seen.begin].any == 0) ++seen.begin;
    while (!seen.empty() && facts[seen.end - 1].any == 0) --seen.end;
    seen_tiles_[strip] = seen;
  });
  has_faint_tiles_ = faint;
}

TileFacts OverlaySummary::facts(int64_t batch, const Block& block, int64_t tile) const {
  if (batches_ == 0) return {};
  const auto of_head = [&](int64_t head) {
    return facts_[strip(batch, block, head) * key_tiles_ + (key_tiles_ == 1 ? 0 : tile)];
  };
  if (heads_ == 1 || block.heads == 1) return of_head(0);
  TileFacts facts = kNoRows;
  for (int64_t head = 0; head < block.heads; ++head) merge(facts, of_head(head));
  return facts;
}

Range OverlaySummary::trim(int64_t batch, const Block& block, Range tiles) const {
  if (key_tiles_ <= 1) return tiles;  // one tile may stand for all
  Range seen{0, 0};
  for (int64_t head = 0; head < std::min(block.heads, heads_); ++head)
    seen = seen.around(seen_tiles_[strip(batch, block, head)]);
  return tiles.within(seen);
}

Range Visibility::tiles(const Unit& unit, const Block& block) const {
  const int64_t keys = unit.sequence.keys;
  const int64_t top = position(unit, block.first_query, 0);
  const int64_t begin = std::clamp<int64_t>(top - in_.left, 0, keys);
  const int64_t end = std::clamp<int64_t>(top + block.queries + in_.right, 0, keys);
  if (begin >= end) return {0, 0};
  const int64_t batch = unit.sequence.batch;
  return bias_.trim(batch, block, mask_.trim(batch, block, {begin / kTile, ceil_div(end, kTile)}));
}

Range Visibility::tiles(const Unit& unit, Range blocks) const {
  Range all{0, 0};
  for (int64_t index = blocks.begin; index < blocks.end; ++index) all = all.around(tiles(unit, unit.block(index)));
  return all;
}

TileView Visibility::view(const Unit& unit, const Block& block, int64_t tile) const {
  const int64_t top = position(unit, block.first_query, tile);
  const int64_t bottom = top + block.queries - 1;
  const uint64_t existing = low_bits(unit.keys_in(tile));
  const TileFacts mask = mask_.facts(unit.sequence.batch, block, tile);
  const TileFacts bias = bias_.facts(unit.sequence.batch, block, tile);
  const uint64_t any = bits_between(top - in_.left, bottom + in_.right) & existing & mask.any & bias.any;
  if (any == 0) return {};
  const uint64_t all = bits_between(bottom - in_.left, top + in_.right) & existing & mask.all;
  const Range keys{std::countr_zero(any), kTile - std::countl_zero(any)};
  const Range span{keys.begin / kLanes * kLanes, round_up(keys.end, kLanes)};
  const uint64_t spanned = bits_between(span.begin, span.end - 1);
  return {tile, keys, span, mask, (spanned & ~all) != 0, (spanned & existing & ~bias.all) != 0, bias.peak};
}

void Visibility::visible_words(const Unit& unit, const Block& block, const TileView& view, uint64_t* words) const {
  const int64_t columns = unit.keys_in(view.tile);
  const int64_t top = position(unit, block.first_query, view.tile);
  const uint64_t shared = low_bits(columns) & view.mask.any;
  const bool rules_hide = (shared & ~bits_between(top + block.queries - 1 - in_.left, top + in_.right)) != 0;
  for (int64_t head = 0; head < block.heads; ++head, words += block.queries) {
    std::fill_n(words, block.queries, shared);
    for (int64_t i = 0; i < block.queries && rules_hide; ++i)
      words[i] &= bits_between(top + i - in_.left, top + i + in_.right);
    if (view.mask.any == view.mask.all) continue;
    if (view.mask.words != nullptr) {
      for (int64_t i = 0; i < block.queries; ++i) words[i] &= view.mask.words[i];
      continue;
    }
    const Matrix mask =
        in_.mask.plane(unit.sequence.batch, block.first_head + head).at(block.first_query, view.tile * kTile);
    for (int64_t i = 0; i < block.queries; ++i) words[i] &= read_bits(mask.at(i), columns);
  }
}

bool fits_second_level(const AttentionInputs& in) {
  constexpr int64_t kElements = int64_t{128} << 10;  // of the queries and keys
  return std::min(in.query.size(), kElements + 1) + std::min(in.key.size(), kElements + 1) <= kElements;
}

double product_cycles(const AttentionInputs& in) {
  const auto real = [](int64_t count) { return static_cast<double>(count); };
  // Packing a key costs about as much as multiplying it with eight rows.
  const double rows = real(in.query.shape[0]) * (real(in.heads()) * real(in.query.shape[2]) + 8 * real(in.key_heads()));
  const double keys = real(in.key.shape[2]) / real(std::max<int64_t>(std::ssize(in.packed), 1));
  const int64_t widths = round_up(in.width(), kLanes) + round_up(in.value_width(), kLanes);
  return rows * (keys + kLanes) * real(widths + kLanes) / (4 * kLanes);
}

}  // namespace ortops::ORTOPS_ISA
ORTOPS_END_KERNELS
