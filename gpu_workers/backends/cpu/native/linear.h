// Products with packed bf16 weights, fused with the norm before and the additions after.
#pragma once

#include "norm.h"
#include "step.h"
#include "tile.h"

namespace PATH_NAMESPACE {

constexpr int kPanelStrips = 4;
constexpr int kPanelColumns = kPanelStrips * kStripColumns;

// Laid out as [strip][pair of inputs][16 columns], padded with zeros to whole panels.
struct PackedWeight {
  const uint32_t* words;
  int pairs;
  int panels;

  const uint32_t* strip(int index) const { return words + size_t(index) * pairs * kStripColumns; }
};

enum class Activation { none, silu, gelu_tanh };

INLINE Vector activate(Activation activation, Vector x) {
  switch (activation) {
    case Activation::silu:
      return x * sigmoid(x);
    case Activation::gelu_tanh:
      return x * sigmoid(1.5957691216f * (x + 0.044715f * x * x * x));
    default:
      return x;
  }
}

struct Linear {
  Matrix input;
  Norm norm;
  PackedWeight weight;
  const float* bias;
  Activation activation;
  bool gated;  // The first half of each panel is activated and multiplies the second half.
  Matrix residual;
  Matrix output;

  void run(const Step& step) const {
    const int rows = input.rows(step);
    if (rows == 0) return;
    static thread_local Scratch<Operand> scratch;
    const size_t stride = spread_stride<Operand>(round_up(input.width, kStripColumns));
    Operand* operands = scratch.reserve(rows * stride);
    step.for_each_row(rows, [&](int row) { norm.apply(input.row(row), input.width, operands + row * stride); });

    // A band of rows stays in the level 2 cache while the panels pass by.
    const int tiles = divide_up(rows, kTileRows);
    const int tiles_fitting = std::max<int>(12, kBandBytes / (kTileRows * stride * sizeof(Operand)));
    const int bands = divide_up(tiles, tiles_fitting);
    step.pool.run(bands * weight.panels, [&](int item) {
      const int band = item / weight.panels;
      const int first = tiles * band / bands * kTileRows;
      const int end = std::min(rows, tiles * (band + 1) / bands * kTileRows);
      multiply_panel(operands, stride, first, end, item % weight.panels);
    });
  }

 private:
  static constexpr size_t kBandBytes = 256 << 10;

  void multiply_panel(const Operand* operands, size_t stride, int first, int end, int panel) const {
    alignas(64) float sums[kTileRows * kPanelColumns];
    // The tiles share out the fetching of the next panel, so that memory is never idle.
    const size_t ahead_step = divide_up(64, divide_up(end - first, kTileRows));
    const size_t strip_bytes = size_t(weight.pairs) * 64;
    size_t ahead_offset = 0;
    for (int row = first; row < end; row += kTileRows) {
      const int rows = std::min(kTileRows, end - row);
      cover_with_tiles(rows, kPanelStrips, [&]<int Rows, int Strips>(int strip) __attribute__((noinline)) {
        const uint32_t* strips[Strips];
        const char* ahead[Strips];
        UNROLL for (int index = 0; index < Strips; ++index) {
          strips[index] = weight.strip(panel * kPanelStrips + strip + index);
          ahead[index] = reinterpret_cast<const char*>(strips[index]) + kPanelStrips * strip_bytes + ahead_offset;
        }
        Tile<Rows, Strips> tile;
        tile.clear();
        tile.accumulate(operands + row * stride, stride, strips, weight.pairs, ahead, ahead_step);
        tile.write(sums + strip * kStripColumns, kPanelColumns);
      });
      ahead_offset = std::min(ahead_offset + ahead_step * weight.pairs, strip_bytes - ahead_step * weight.pairs);
      for (int index = 0; index < rows; ++index) finish(sums + index * kPanelColumns, row + index, panel);
    }
  }

  INLINE void finish(const float* sums, int row, int panel) const {
    const int columns = gated ? kPanelColumns / 2 : kPanelColumns;
    const auto biased = [&](int column) {
      return bias ? load(sums + column) + load(bias + panel * kPanelColumns + column) : load(sums + column);
    };
    for (int column = 0; column < columns; column += kLanes) {
      Vector value = activate(activation, biased(column));
      if (gated) value *= biased(columns + column);
      if (residual.values) value += load(residual.row(row) + panel * columns + column);
      store(output.row(row) + panel * columns + column, value);
    }
  }
};

}  // namespace PATH_NAMESPACE
