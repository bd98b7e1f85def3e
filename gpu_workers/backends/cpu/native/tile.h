// The one matmul kernel. Linear layers and both halves of attention are built from it.
//
// The right-hand side comes in strips of 16 columns, a cache line for each pair of inner
// positions. Each output is a single chain of multiply-adds in inner order, whatever the
// tile's shape, so a row's bits do not depend on the rows beside it.
#pragma once

#include <algorithm>

#include "vector.h"

namespace PATH_NAMESPACE {

constexpr int kStripColumns = 16;
constexpr int kVectorsPerStrip = kStripColumns / kLanes;
#if defined(PATH_NEON)
constexpr int kTileSums = 24;
#else
constexpr int kTileSums = kLanes == 16 ? 24 : 12;  // Three quarters of the registers.
#endif
constexpr int kTileRows = std::min(6, kTileSums / kVectorsPerStrip);

// As many strips as the registers have sums for.
constexpr int strips_per_tile(int rows) {
  const int fitting = kTileSums / (rows * kVectorsPerStrip);
  return fitting >= 4 ? 4 : fitting >= 2 ? 2 : 1;
}

INLINE Vector multiply_add_in_place(Vector left, Vector right, Vector sum) {
  accumulate_fma(sum, left, right);
  return sum;
}

#if defined(MAY_LACK_FMA)
template <auto Fma>
INLINE void accumulate_with(Vector& sum, Vector left, Vector right) {
  sum = Fma(left, right, sum);
}
#endif

template <int Rows, int Strips>
struct Tile {
  static constexpr int kColumns = Strips * kVectorsPerStrip;
  Vector sums[Rows][kColumns];

  INLINE void clear() {
    UNROLL for (int row = 0; row < Rows; ++row)
      UNROLL for (int column = 0; column < kColumns; ++column) sums[row][column] = Vector{};
  }

  INLINE void read(const float* source, size_t stride) {
    UNROLL for (int row = 0; row < Rows; ++row)
      UNROLL for (int column = 0; column < kColumns; ++column)
        sums[row][column] = load(source + row * stride + column * kLanes);
  }

  INLINE void write(float* target, size_t stride) const {
    UNROLL for (int row = 0; row < Rows; ++row)
      UNROLL for (int column = 0; column < kColumns; ++column)
        store(target + row * stride + column * kLanes, sums[row][column]);
  }

  // Meanwhile asks for the memory at `ahead`, `ahead_step` bytes further on for each pair.
  template <class Left>
  INLINE void accumulate(const Left* left, size_t stride, const uint32_t* const (&strips)[Strips],
                         int pairs, const char* const (&ahead)[Strips], size_t ahead_step) {
#if defined(MAY_LACK_FMA)
    // Asked once for the whole tile, which keeps its sums in registers.
    if (!kHasFma) return add_pairs<accumulate_with<fma_in_software>>(left, stride, strips, pairs, ahead, ahead_step);
    add_pairs<accumulate_with<fma_by_instruction>>(left, stride, strips, pairs, ahead, ahead_step);
#else
    add_pairs<accumulate_fma>(left, stride, strips, pairs, ahead, ahead_step);
#endif
  }

 private:
  template <auto Accumulate, class Left>
  INLINE void add_pairs(const Left* left, size_t stride, const uint32_t* const (&strips)[Strips], int pairs,
                        const char* const (&ahead)[Strips], size_t ahead_step) {
    for (size_t pair = 0; pair < size_t(pairs); ++pair) {
      UNROLL for (int strip = 0; strip < Strips; ++strip)
        __builtin_prefetch(ahead[strip] + pair * ahead_step, 0, 2);
      if constexpr (std::is_same_v<Left, uint16_t>) {
        add_pair(left + 2 * pair, stride, strips, pair);
      } else {
        add_half<0, Accumulate>(left + 2 * pair, stride, strips, pair);
        // Reloading is free; keeping the words for the second half would spill a sum.
        asm volatile("" ::: "memory");
        add_half<1, Accumulate>(left + 2 * pair + 1, stride, strips, pair);
      }
    }
  }

  static INLINE Words words(const uint32_t* const (&strips)[Strips], size_t pair, int column) {
    return load<Words>(strips[column / kVectorsPerStrip] + pair * kStripColumns +
                       column % kVectorsPerStrip * kLanes);
  }

  INLINE void add_pair(const uint16_t* left, size_t stride, const uint32_t* const (&strips)[Strips],
                       size_t pair) {
    Words right[kColumns];
    UNROLL for (int column = 0; column < kColumns; ++column) right[column] = words(strips, pair, column);
    UNROLL for (int row = 0; row < Rows; ++row) {
      const Words both = Words{} + load<uint32_t>(left + row * stride);
      UNROLL for (int column = 0; column < kColumns; ++column)
        accumulate_bf16_pairs(sums[row][column], both, right[column]);
    }
  }

  // The shorter side of the tile stays in registers while the longer one passes through.
  template <int Half, auto Accumulate>
  INLINE void add_half(const float* left, size_t stride, const uint32_t* const (&strips)[Strips],
                       size_t pair) {
    if constexpr (Rows < kColumns) {
      Vector held[Rows];
      UNROLL for (int row = 0; row < Rows; ++row) held[row] = splat(left[row * stride]);
      UNROLL for (int column = 0; column < kColumns; ++column) {
        const Vector right = widen<Half>(words(strips, pair, column));
        UNROLL for (int row = 0; row < Rows; ++row)
          Accumulate(sums[row][column], held[row], right);
      }
    } else {
      Vector held[kColumns];
      UNROLL for (int column = 0; column < kColumns; ++column)
        held[column] = widen<Half>(words(strips, pair, column));
      UNROLL for (int row = 0; row < Rows; ++row) {
        const Vector value = splat(left[row * stride]);
        UNROLL for (int column = 0; column < kColumns; ++column)
          Accumulate(sums[row][column], value, held[column]);
      }
    }
  }
};

// Covers `rows` (at most kTileRows) by `strips` with tiles: visit.operator()<Rows, Strips>(first strip).
template <int Rows = kTileRows, class Visit>
INLINE void cover_with_tiles(int rows, int strips, const Visit& visit) {
  if constexpr (Rows > 1) {
    if (rows < Rows) return cover_with_tiles<Rows - 1>(rows, strips, visit);
  }
  constexpr int kWide = strips_per_tile(Rows);
  int strip = 0;
  for (; strip + kWide <= strips; strip += kWide) visit.template operator()<Rows, kWide>(strip);
  if constexpr (kWide > 2) {
    for (; strip + 2 <= strips; strip += 2) visit.template operator()<Rows, 2>(strip);
  }
  if constexpr (kWide > 1) {
    if (strip < strips) visit.template operator()<Rows, 1>(strip);
  }
}

}  // namespace PATH_NAMESPACE
