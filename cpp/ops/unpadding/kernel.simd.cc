// Between a padded batch and its packed tokens. Rows move in runs, so a sequence without holes is one copy.
//
// Memory: each packed row moves once, and Repad writes the padding's zeros. No scratch.
#include <algorithm>
#include <cstring>
#include <mutex>

#include "ops/unpadding/args.h"
#include "simd/blocks.h"
#include "simd/rows.h"

ORTOPS_BEGIN_KERNELS
namespace ortops::ORTOPS_ISA {
namespace {

constexpr int64_t kBytesPerTask = int64_t{64} << 10;
constexpr double kBytesPerCycle = 8;

// Calls `body(entry, begin, end)` for stretches of the places of each entry. Together they move `bytes`.
template <class Body>
void for_each_stretch(const PackingArgs& args, int64_t bytes, Threads& threads, const Body& body) {
  const int64_t length = args.tokens.length();
  const int64_t step = ceil_div(kBytesPerTask, args.input.row_bytes());
  const int64_t stretches = ceil_div(length, step);
  threads.for_each(args.tokens.batch() * stretches, static_cast<double>(bytes) / kBytesPerCycle, [&](int64_t task) {
    const int64_t begin = task % stretches * step;
    body(task / stretches, begin, std::min(length, begin + step));
  });
}

void copy_rows(const TokenRows& from, int64_t entry, int64_t first, int64_t count, std::byte* to) {
  const int64_t bytes = from.row_bytes() / from.pieces;
  for (int64_t index = 0; index < from.pieces; ++index) {
    const Matrix rows = from.piece(entry, index).at(first);
    if (from.pieces == 1 && rows.row_stride == from.width) {
      std::memcpy(to, rows.data, count * bytes);
      return;
    }
    for (int64_t r = 0; r < count; ++r) std::memcpy(to + (r * from.pieces + index) * bytes, rows.at(r).data, bytes);
  }
}

// Sets the flag of each element that is not 0, and returns the index of the first that is not 1 either, or `count`.
template <class T>
int64_t read_flags(const T* from, int64_t stride, int64_t count, uint8_t* flags) {
  if constexpr (std::is_integral_v<T>) {
    T high_bits = 0;
    for (int64_t i = 0; i < count; ++i) {
      flags[i] = from[i * stride] != 0 ? 1 : 0;
      high_bits |= from[i * stride] >> 1;
    }
    if (high_bits == 0) return count;
  }
  for (int64_t i = 0; i < count; ++i) {
    const auto value = hwy::ConvertScalarTo<float>(from[i * stride]);
    if (value != 0 && value != 1) return i;
    flags[i] = value != 0 ? 1 : 0;
  }
  return count;
}

int64_t read_flags(Matrix row, int64_t count, uint8_t* flags) {
  int64_t fault = count;
  const auto read = [&]<class T>(T) { fault = read_flags(row.as<const T>(), row.column_stride, count, flags); };
  if (row.dtype == DType::kInt64) {
    read(int64_t{});
  } else if (row.dtype == DType::kInt32) {
    read(int32_t{});
  } else if (size_of(row.dtype) == 1) {
    read(uint8_t{});
  } else {
    with_float_type(row.dtype, read);
  }
  return fault;
}

}  // namespace

void token_mask(const TokenMaskArgs& args, Threads& threads) {
  const Tensor& mask = args.mask;
  const Matrix rows{static_cast<std::byte*>(mask.data), mask.dtype, mask.strides[0], mask.strides[1]};
  const int64_t length = mask.shape[1];
  std::mutex reporting;
  threads.for_each(mask.shape[0], static_cast<double>(mask.size()), [&](int64_t entry) {
    uint8_t* tokens = static_cast<uint8_t*>(args.output.data) + entry * length;
    if (const int64_t fault = read_flags(rows.at(entry), length, tokens); fault < length) {
      const std::scoped_lock lock(reporting);
      *args.first_fault = std::min(*args.first_fault, entry * length + fault);
    }
    if (!args.keep_real) std::fill_n(tokens, length, 0);
    std::fill_n(tokens, std::min(args.keep_first, length), 1);
    std::fill(tokens + length - std::min(args.keep_last, length), tokens + length, 1);
  });
}

void unpad(const PackingArgs& args, Threads& threads) {
  const int64_t row_bytes = args.input.row_bytes();
  for_each_stretch(args, args.tokens.count() * row_bytes, threads, [&](int64_t entry, int64_t begin, int64_t end) {
    std::byte* packed = static_cast<std::byte*>(args.output.data) + args.tokens.start(entry) * row_bytes;
    const Places places = args.tokens.places(entry);
    places.for_each_run(places.before(begin), places.before(end), [&](int64_t token, int64_t place, int64_t length) {
      copy_rows(args.input, entry, place, length, packed + token * row_bytes);
    });
  });
}

void repad(const PackingArgs& args, Threads& threads) {
  const Tokens& tokens = args.tokens;
  const int64_t row_bytes = args.input.row_bytes();
  const int64_t entry_bytes = tokens.length() * row_bytes;
  for_each_stretch(args, tokens.batch() * entry_bytes, threads, [&](int64_t entry, int64_t begin, int64_t end) {
    std::byte* padded = static_cast<std::byte*>(args.output.data) + entry * entry_bytes;
    const auto clear = [&](int64_t place, int64_t count) {
      std::memset(padded + place * row_bytes, 0, count * row_bytes);
    };
    const auto is_hidden = [&](int64_t place) {
      const Dims& strides = args.mask.strides;
      return static_cast<const uint8_t*>(args.mask.data)[entry * strides[0] + place * strides[1]] == 0;
    };
    const Places places = tokens.places(entry);
    int64_t written = begin;
    places.for_each_run(places.before(begin), places.before(end), [&](int64_t token, int64_t place, int64_t length) {
      clear(written, place - written);
      copy_rows(args.input, 0, tokens.start(entry) + token, length, padded + place * row_bytes);
      written = place + length;
      for (; args.mask.present() && place < written; ++place) {
        if (is_hidden(place)) clear(place, 1);
      }
    });
    clear(written, end - written);
  });
}

// The order of a sum follows from its sequence's length alone.
void token_sum(const PackingArgs& args, Threads& threads) {
  constexpr int64_t kPanel = 128;
  const TokenRows& input = args.input;
  const int64_t panels = ceil_div(input.width, kPanel);
  const double cycles = static_cast<double>(args.tokens.count() * input.row_bytes()) / kBytesPerCycle;
  threads.for_each(args.tokens.batch() * input.pieces * panels, cycles, [&](int64_t task) {
    const int64_t piece = task / panels;  // among those of all entries
    const int64_t entry = piece / input.pieces;
    const int64_t column = task % panels * kPanel;
    const int64_t columns = std::min(kPanel, input.width - column);
    const Matrix rows = input.piece(0, piece % input.pieces);
    BlockSum sums[kPanel / kLanes];
    with_float_type(rows.dtype, [&]<class T>(T) {
      const int64_t end = args.tokens.start(entry + 1);
      for (int64_t first = args.tokens.start(entry); first < end; first += BlockSum::kSteps) {
        const T* corner = rows.at(first, column).as<const T>();
        const int64_t height = std::min(BlockSum::kSteps, end - first);
        for_each_vector(columns, [&](int64_t c, auto lanes) ORTOPS_INLINE {
          Vec block = zeros();
          for (int64_t r = 0; r < height; ++r) block = block + lanes.load(corner + r * rows.row_stride + c);
          sums[c / kLanes].add(block);
        });
      }
      T* output = static_cast<T*>(args.output.data) + piece * input.width + column;
      for_each_vector(columns,
                      [&](int64_t c, auto lanes) ORTOPS_INLINE { lanes.store(sums[c / kLanes].total(), output + c); });
    });
  });
}

}  // namespace ortops::ORTOPS_ISA
ORTOPS_END_KERNELS
