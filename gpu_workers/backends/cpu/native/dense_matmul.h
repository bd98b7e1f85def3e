// The matmul with bf16 weights, or with int8 ones that have a scale for each column.
#pragma once

#include <span>

#include "int8.h"
#include "packed_weight.h"

namespace PATH_NAMESPACE {

// Multiplies tiles of rows by one panel. With int8 weights, rows are of int16_t.
template <class Left>
class DenseMatmul {
 public:
  using Element = Left;
  static constexpr int kMaxRows = kTileRows;
  static constexpr bool kInt8 = std::is_same_v<Element, int16_t>;

  // The tiles share out the fetching of the next panel, so that memory is never idle.
  DenseMatmul(const PackedWeight& weight, int panel, const uint32_t* next_panel, int tiles)
      : weight_(weight), panel_(panel), next_panel_(next_panel), ahead_step_(divide_up(64, tiles)) {}

  // Writes [row][column of the panel]. Sums of int8 weights are not yet scaled.
  // If it is `Fetching`, it also asks for `wanted`, a piece at a time, so that those arrive while it computes.
  template <bool Fetching = false>
  INLINE void multiply(const Element* left, size_t stride, int rows, float* sums, std::span<const Lines> wanted = {}) {
    const size_t strip_bytes = size_t(weight_.lines) * 64;
    cover_with_tiles(rows, kPanelStrips, [&]<int Rows, int Strips>(int strip) __attribute__((noinline)) {
      const uint32_t* strips[Strips];
      const char* ahead[Strips];
      UNROLL for (int offset = 0; offset < Strips; ++offset) {
        strips[offset] = weight_.strip(panel_ * kPanelStrips + strip + offset);
        ahead[offset] = reinterpret_cast<const char*>(next_panel_) + (strip + offset) * strip_bytes + ahead_offset_;
      }
      float* target = sums + strip * kStripColumns;
      if constexpr (kInt8) {
        multiply_int8<Rows>(left, stride, strips, weight_.lines, ahead, ahead_step_, target, kPanelColumns);
      } else {
        Tile<Rows, Strips> tile;
        tile.clear();
        if constexpr (Fetching) {
          for (size_t piece = 0; piece < wanted.size(); ++piece) {
            const auto [first, count] = wanted[piece];
            for (int line = count * strip / kPanelStrips; line < count * (strip + Strips) / kPanelStrips; ++line)
              __builtin_prefetch(first + line * kStripColumns, 0, 2);
            const int done = weight_.lines * piece / wanted.size();
            const int pairs = weight_.lines * (piece + 1) / wanted.size() - done;
            tile.accumulate(left + 2 * done, stride, strips, pairs, ahead, ahead_step_);
            UNROLL for (int offset = 0; offset < Strips; ++offset) {
              strips[offset] += pairs * kStripColumns;
              ahead[offset] += pairs * ahead_step_;
            }
          }
        } else {
          tile.accumulate(left, stride, strips, weight_.lines, ahead, ahead_step_);
        }
        tile.write(target, kPanelColumns);
      }
    });
    const size_t fetched = ahead_step_ * weight_.lines;
    ahead_offset_ = std::min(ahead_offset_ + fetched, strip_bytes - fetched);
  }

  // One column's weights.
  void read_column(int column, int num_inputs, float* target) const {
    const uint32_t* strip = weight_.strip(panel_ * kPanelStrips + column / kStripColumns);
    for (int input = 0; input < num_inputs; ++input) {
      const int place = input / 2 * kStripColumns + column % kStripColumns;
      if constexpr (kInt8) {
        const float scale = weight_.scales[panel_ * kPanelColumns + column];
        target[input] = reinterpret_cast<const int8_t*>(strip)[2 * place + input % 2] * scale;
      } else {
        target[input] = from_bf16(strip[place] >> (input % 2 * 16));
      }
    }
  }

 private:
  const PackedWeight& weight_;
  int panel_;
  const uint32_t* next_panel_;
  size_t ahead_step_, ahead_offset_ = 0;
};

}  // namespace PATH_NAMESPACE
