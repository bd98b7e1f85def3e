// Matmuls with packed bf16 or int8 weights, fused with the norm before and the additions after.
#pragma once

#include "int8.h"
#include "norm.h"
#include "step.h"
#include "tile.h"

namespace PATH_NAMESPACE {

constexpr int kPanelStrips = 4;
constexpr int kPanelColumns = kPanelStrips * kStripColumns;

// Laid out as [strip][cache line][16 words], padded with zeros to whole panels. A line holds a pair
// of inputs in bf16, or two pairs in int8.
struct PackedWeight {
  const uint32_t* words;
  int lines;
  int panels;
  const float* scales;  // Of each column, when the weights are int8.

  const uint32_t* strip(int index) const { return words + size_t(index) * lines * kStripColumns; }

  float at(int column, int input) const {
    const uint32_t* its_strip = strip(column / kStripColumns);
    const int place = input / 2 * kStripColumns + column % kStripColumns;
    if (scales) return reinterpret_cast<const int8_t*>(its_strip)[2 * place + input % 2] * scales[column];
    return from_bf16(its_strip[place] >> (input % 2 * 16));
  }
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
  bool gated;  // Each panel is [gate_proj, up_proj], and the output is activation(gate) * up.
  Matrix residual;
  Matrix output;

  void run(const Step& step) const { weight.scales ? multiply<int16_t>(step) : multiply<Operand>(step); }

 private:
  static constexpr size_t kBandBytes = 256 << 10;

  // The input, normalised and in the form that the matmul reads.
  template <class Element>
  struct Operands {
    Element* values;
    size_t stride;
    float* row_scales;  // Of each row, when it has been made integers.
  };

  template <class Element>
  void multiply(const Step& step) const {
    const int rows = input.rows(step);
    if (rows == 0) return;
    static thread_local Scratch<Element> scratch;
    static thread_local Scratch<float> scale_scratch;
    const int width = round_up(input.width, kStripColumns);
    const size_t stride = spread_stride<Element>(width);
    const Operands<Element> operands{scratch.reserve(rows * stride), stride, scale_scratch.reserve(rows)};
    step.for_each_row(rows, [&](int row) {
      if constexpr (std::is_same_v<Element, int16_t>) {
        static thread_local Scratch<float> row_scratch;
        float* normalised = row_scratch.reserve(width);
        norm.apply(input.row(row), input.width, normalised);
        operands.row_scales[row] = quantize_row(normalised, input.width, operands.values + row * stride);
      } else {
        norm.apply(input.row(row), input.width, operands.values + row * stride);
      }
    });

    // A band of rows stays in the level 2 cache while the panels pass by.
    const int tiles = divide_up(rows, kTileRows);
    const int tiles_fitting = std::max<int>(12, kBandBytes / (kTileRows * stride * sizeof(Element)));
    const int bands = divide_up(tiles, tiles_fitting);
    step.pool.run_divisible(bands * weight.panels, [&](int item, Fraction part) {
      const int band = item / weight.panels;
      const int band_first = tiles * band / bands * kTileRows;
      const int band_rows = std::min(rows, tiles * (band + 1) / bands * kTileRows) - band_first;
      const int band_tiles = divide_up(band_rows, kTileRows);
      const int first = band_first + band_rows * part.begin(band_tiles) / band_tiles;
      const int end = band_first + band_rows * part.end(band_tiles) / band_tiles;
      if (first < end) multiply_panel(operands, first, end, item % weight.panels);
    });
  }

  template <class Element>
  void multiply_panel(const Operands<Element>& operands, int first, int end, int panel) const {
    constexpr bool kInt8 = std::is_same_v<Element, int16_t>;
    alignas(64) float sums[kTileRows * kPanelColumns];
    // The tiles share out the fetching of the next panel, so that memory is never idle.
    const int tiles = divide_up(end - first, kTileRows);
    const size_t ahead_step = divide_up(64, tiles);
    const size_t strip_bytes = size_t(weight.lines) * 64;
    size_t ahead_offset = 0;
    for (int index = 0; index < tiles; ++index) {
      // Even tiles: a last one of 1 or 2 rows would cost nearly as much as a full one.
      const int row = first + (end - first) * index / tiles;
      const int rows = first + (end - first) * (index + 1) / tiles - row;
      for (int offset = 0; offset < rows; ++offset) prefetch_outputs(row + offset, panel);
      cover_with_tiles(rows, kPanelStrips, [&]<int Rows, int Strips>(int strip) __attribute__((noinline)) {
        const uint32_t* strips[Strips];
        const char* ahead[Strips];
        UNROLL for (int offset = 0; offset < Strips; ++offset) {
          strips[offset] = weight.strip(panel * kPanelStrips + strip + offset);
          ahead[offset] = reinterpret_cast<const char*>(strips[offset]) + kPanelStrips * strip_bytes + ahead_offset;
        }
        const Element* left = operands.values + row * operands.stride;
        float* target = sums + strip * kStripColumns;
        if constexpr (kInt8) {
          multiply_int8<Rows>(left, operands.stride, strips, weight.lines, ahead, ahead_step, target, kPanelColumns);
        } else {
          Tile<Rows, Strips> tile;
          tile.clear();
          tile.accumulate(left, operands.stride, strips, weight.lines, ahead, ahead_step);
          tile.write(target, kPanelColumns);
        }
      });
      ahead_offset = std::min(ahead_offset + ahead_step * weight.lines, strip_bytes - ahead_step * weight.lines);
      for (int offset = 0; offset < rows; ++offset)
        epilogue<kInt8>(sums + offset * kPanelColumns, operands.row_scales, row + offset, panel);
    }
  }

  // Another core may hold the lines that `epilogue` needs, and they can travel while the tile runs.
  INLINE void prefetch_outputs(int row, int panel) const {
    const int columns = gated ? kPanelColumns / 2 : kPanelColumns;
    for (int column = panel * columns; column < (panel + 1) * columns; column += kStripColumns) {
      __builtin_prefetch(output.row(row) + column, 1);
      if (residual.values) __builtin_prefetch(residual.row(row) + column);
    }
  }

  template <bool Scaled>
  INLINE void epilogue(const float* sums, const float* row_scales, int row, int panel) const {
    const int columns = gated ? kPanelColumns / 2 : kPanelColumns;
    const auto biased = [&](int column) {
      Vector sum = load(sums + column);
      if constexpr (Scaled) sum *= load(weight.scales + panel * kPanelColumns + column) * row_scales[row];
      return bias ? sum + load(bias + panel * kPanelColumns + column) : sum;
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
