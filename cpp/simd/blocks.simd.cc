#include "simd/blocks.h"

#include <algorithm>

#include "simd/transpose.h"

ORTOPS_BEGIN_KERNELS
namespace ortops::ORTOPS_ISA {
namespace {

template <class Body>
HWY_INLINE void with_element_type(DType dtype, const Body& body) {
  if (dtype == DType::kBool) {
    body(uint8_t{});
  } else {
    with_float_type(dtype, body);
  }
}

// Up to a vector of elements that are not adjacent.
template <class T>
HWY_INLINE Vec gather(const T* from, int64_t stride, int64_t count) {
  T lanes[kLanes] = {};
  for (int64_t i = 0; i < std::min(count, kLanes); ++i) lanes[i] = from[i * stride];
  return Whole::load(lanes);
}

template <class T, bool kPadded>
void read_rows(Matrix from, int64_t rows, int64_t columns, float* to, int64_t to_stride, float factor) {
  const Vec scale = splat(factor);
  const auto copy = [&](const auto& fetch) ORTOPS_INLINE {
    for (int64_t r = 0; r < rows; ++r) {
      const T* row = from.as<T>() + r * from.row_stride;
      for_each_vector(columns, [&](int64_t c, auto lanes) ORTOPS_INLINE {
        const Vec value = fetch(row, c, lanes) * scale;
        if constexpr (kPadded) {
          store(lanes.within(value, 0), to + r * to_stride + c);
        } else {
          lanes.store(value, to + r * to_stride + c);
        }
      });
    }
  };
  if (from.column_stride == 1) {
    copy([](const T* row, int64_t c, auto lanes) ORTOPS_INLINE { return lanes.load(row + c); });
  } else if (from.column_stride == 0) {
    copy([](const T* row, int64_t, auto) ORTOPS_INLINE { return widen(hn::Set(hn::Rebind<T, FloatTag>(), *row)); });
  } else {
    copy([&](const T* row, int64_t c, auto)
             ORTOPS_INLINE { return gather(row + c * from.column_stride, from.column_stride, columns - c); });
  }
}

template <class T>
void transpose_rows(Matrix from, int64_t rows, int64_t columns, float* to, int64_t to_stride, float factor) {
  for (int64_t r = 0; r < rows; r += kLanes) {
    for (int64_t c = 0; c < columns; c += kLanes) {
      const Matrix corner = from.at(r, c);
      float* target = to + c * to_stride + r;
      if (from.column_stride == 1 && c + kLanes <= columns) {
        transpose_square(
            [&](int64_t i) ORTOPS_INLINE { return Whole::load(corner.as<T>() + i * from.row_stride) * splat(factor); },
            rows - r, kLanes, target, to_stride);
        continue;
      }
      HWY_ALIGN float copy[kLanes * kLanes];
      read_rows<T, true>(corner, std::min(kLanes, rows - r), std::min(kLanes, columns - c), copy, kLanes, factor);
      transpose_square([&](int64_t i) ORTOPS_INLINE { return load(copy + i * kLanes); }, rows - r, columns - c, target,
                       to_stride);
    }
  }
}

template <class T>
void write_rows(const float* from, int64_t from_stride, int64_t rows, int64_t columns, Matrix to, const float* factors,
                int64_t factor_stride) {
  for (int64_t r = 0; r < rows; ++r) {
    const Vec scale = splat(factors[r * factor_stride]);
    const float* source = from + r * from_stride;
    T* row = to.as<T>() + r * to.row_stride;
    if (to.column_stride == 1) {
      for_each_vector(
          columns, [&](int64_t c, auto lanes) ORTOPS_INLINE { lanes.store(lanes.load(source + c) * scale, row + c); });
      continue;
    }
    for_each_vector(columns, [&](int64_t c, auto lanes) ORTOPS_INLINE {
      T rounded[kLanes];
      Whole::store(lanes.load(source + c) * scale, rounded);
      for (int64_t i = 0; i < std::min(kLanes, columns - c); ++i) row[(c + i) * to.column_stride] = rounded[i];
    });
  }
}

}  // namespace

void read_block(Matrix from, int64_t rows, int64_t columns, float* to, int64_t to_stride, float factor) {
  with_element_type(from.dtype, [&]<class T>(T) { read_rows<T, false>(from, rows, columns, to, to_stride, factor); });
}

void read_padded(Matrix from, int64_t rows, int64_t columns, float* to, float factor) {
  const int64_t stride = round_up(columns, kLanes);
  with_float_type(from.dtype, [&]<class T>(T) { read_rows<T, true>(from, rows, columns, to, stride, factor); });
}

void read_transposed(Matrix from, int64_t rows, int64_t columns, float* to, int64_t to_stride, float factor) {
  with_float_type(from.dtype, [&]<class T>(T) {
    if (from.row_stride == 1 && from.column_stride != 1) {
      // NOLINTNEXTLINE(readability-suspicious-call-argument): memory holds the transpose already
      read_rows<T, true>({from.data, from.dtype, from.column_stride, 1}, columns, rows, to, to_stride, factor);
    } else {
      transpose_rows<T>(from, rows, columns, to, to_stride, factor);
    }
  });
}

void write_block(const float* from, int64_t from_stride, int64_t rows, int64_t columns, Matrix to, float factor) {
  with_float_type(to.dtype, [&]<class T>(T) { write_rows<T>(from, from_stride, rows, columns, to, &factor, 0); });
}

void write_block(const float* from, int64_t from_stride, int64_t rows, int64_t columns, Matrix to,
                 const float* factors) {
  with_float_type(to.dtype, [&]<class T>(T) { write_rows<T>(from, from_stride, rows, columns, to, factors, 1); });
}

float read_one(const Tensor& tensor, int64_t offset) {
  float value = 0;
  read_block(Matrix{static_cast<std::byte*>(tensor.data), tensor.dtype}.shifted(offset), 1, 1, &value, 0);
  return value;
}

}  // namespace ortops::ORTOPS_ISA
ORTOPS_END_KERNELS
