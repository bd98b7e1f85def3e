// The matmul with int8 weights: rows become 16-bit integers, and sums are exact 32-bit ones.
//
// Eight bits would not do for rows, whose outliers are thousands of times their other values.
// Strips are as in tile.h, but a cache line holds two pairs of inner positions.
#pragma once

#include "tile.h"

namespace PATH_NAMESPACE {

// Writes whole vectors. Returns the row's scale, which is NaN if any value is not finite.
inline float quantize_row(const float* source, int width, int16_t* target) {
  Vector maxima{};
  const float total = sum_columns(0, width, [&](int column, Vector sums) {
    const Vector size = (Vector)(load<Words>(source + column) & 0x7fffffffu);
    maxima = maximum(maxima, size);
    return sums + size;
  });
  // With weights up to 127, a row whose sizes add up to under 2^24 cannot overflow a sum.
  const float scale = std::max({max_lane(maxima) / 32767, total / 0x1p24f, 1e-30f});
  const bool finite = total < kInfinity;
  const Vector rounder = splat(12582912.0f);  // Adding it leaves the nearest integer in the low bits.
  for (int column = 0; column < width; column += kLanes) {
    const Vector scaled = finite ? load(source + column) * (1 / scale) : Vector{};
    const Halves narrow = __builtin_convertvector((Words)(scaled + rounder), Halves);
    std::memcpy(target + column, &narrow, sizeof narrow);
  }
  return finite ? scale : std::numeric_limits<float>::quiet_NaN();
}

// Meanwhile asks for the memory at `ahead`, `ahead_step` bytes further on for each line.
template <int Rows, int Strips>
INLINE void multiply_int8(const int16_t* left, size_t stride, const uint32_t* const (&strips)[Strips], int lines,
                          const char* const (&ahead)[Strips], size_t ahead_step, float* target, size_t target_stride) {
  constexpr int kColumns = Strips * kVectorsPerStrip;
  Integers sums[Rows][kColumns] = {};
  for (size_t line = 0; line < size_t(lines); ++line) {
    UNROLL for (int strip = 0; strip < Strips; ++strip) __builtin_prefetch(ahead[strip] + line * ahead_step, 0, 2);
    UNROLL for (int half = 0; half < 2; ++half) {
      const size_t pair = 2 * line + half;
      UNROLL for (int strip = 0; strip < Strips; ++strip) {
        const int8_t* bytes = reinterpret_cast<const int8_t*>(strips[strip]) + pair * 2 * kStripColumns;
        Words right[kVectorsPerStrip];
        UNROLL for (int part = 0; part < kVectorsPerStrip; ++part) right[part] = widen_bytes(bytes + part * 2 * kLanes);
        UNROLL for (int row = 0; row < Rows; ++row) {
          const Words both = Words{} + load<uint32_t>(left + row * stride + 2 * pair);
          UNROLL for (int part = 0; part < kVectorsPerStrip; ++part)
            accumulate_int16_pairs(sums[row][strip * kVectorsPerStrip + part], both, right[part]);
        }
        // Loading the row's pair again is free; keeping it would spill a sum.
        asm volatile("" ::: "memory");
      }
    }
  }
  UNROLL for (int row = 0; row < Rows; ++row)
    UNROLL for (int column = 0; column < kColumns; ++column)
      store(target + row * target_stride + column * kLanes, __builtin_convertvector(sums[row][column], Vector));
}

}  // namespace PATH_NAMESPACE
