// Matmuls with packed bf16 or int8 weights, fused with the norm before and the additions after.
#pragma once

#include "activation.h"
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
  const float* bias;

  const uint32_t* strip(int index) const { return words + size_t(index) * lines * kStripColumns; }
  const uint32_t* panel(int index) const { return strip(index * kPanelStrips); }

  float at(int column, int input) const {
    const uint32_t* its_strip = strip(column / kStripColumns);
    const int place = input / 2 * kStripColumns + column % kStripColumns;
    if (scales) return reinterpret_cast<const int8_t*>(its_strip)[2 * place + input % 2] * scales[column];
    return from_bf16(its_strip[place] >> (input % 2 * 16));
  }
};

// What becomes of a matmul's sums, as in a FusedLinear of layers/operations.py.
struct Epilogue {
  Activation activation;
  bool gated;  // Each panel is [gate_proj, up_proj], and the output is activation(gate) * up.
  float scale;
  float swiglu_alpha, swiglu_limit;  // With a limit, the gating is `clamped_swiglu`.
};

// A matmul's input, normalised and in the form that it reads.
template <class Element>
struct Operands {
  Element* values;
  size_t stride;
  float* row_scales;  // Of each row, when it has been made integers.

  // Row i is made from the input's row source_row(i). They last until the next are made.
  template <class SourceRow>
  static Operands prepare(const Step& step, const Matrix& input, const Norm& norm, int rows,
                          const SourceRow& source_row) {
    const int width = round_up(input.width, kStripColumns);
    const Operands operands = reserve(rows, spread_stride<Element>(width));
    step.for_each_row(rows, [&](int row) {
      const float* source = input.row(source_row(row));
      Element* target = operands.values + row * operands.stride;
      if constexpr (std::is_same_v<Element, int16_t>) {
        static thread_local Scratch<float> row_scratch;
        float* normalised = row_scratch.reserve(width);
        norm.apply(source, input.width, normalised);
        operands.row_scales[row] = quantize_row(normalised, input.width, target);
      } else {
        norm.apply(source, input.width, target);
      }
    });
    return operands;
  }

  // A band of rows stays in the level 2 cache while the panels pass by.
  int bands_for(int rows) const {
    constexpr size_t kBandBytes = 256 << 10;
    const int tiles_fitting = std::max<int>(12, kBandBytes / (kTileRows * stride * sizeof(Element)));
    return divide_up(divide_up(rows, kTileRows), tiles_fitting);
  }

 private:
  static Operands reserve(int rows, size_t stride) {
    static thread_local Scratch<Element> scratch;
    static thread_local Scratch<float> scale_scratch;
    return {scratch.reserve(rows * stride), stride, scale_scratch.reserve(rows)};
  }
};

// Multiplies some rows by one panel of a weight.
struct PanelMatmul {
  const PackedWeight& weight;
  const Epilogue& epilogue;
  const Matrix& residual;
  const Matrix& output;

  // `next_panel` is the one that this thread will probably take afterwards.
  template <class Element>
  void run(const Operands<Element>& operands, int first, int end, int panel, const uint32_t* next_panel) const {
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
          ahead[offset] = reinterpret_cast<const char*>(next_panel) + (strip + offset) * strip_bytes + ahead_offset;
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
        finish_row<kInt8>(sums + offset * kPanelColumns, operands.row_scales, row + offset, panel);
    }
  }

 private:
  // Another core may hold the lines that `finish_row` needs, and they can travel while the tile runs.
  INLINE void prefetch_outputs(int row, int panel) const {
    const int columns = epilogue.gated ? kPanelColumns / 2 : kPanelColumns;
    for (int column = panel * columns; column < (panel + 1) * columns; column += kStripColumns) {
      __builtin_prefetch(output.row(row) + column, 1);
      if (residual.values) __builtin_prefetch(residual.row(row) + column);
    }
  }

  template <bool Scaled>
  INLINE void finish_row(const float* sums, const float* row_scales, int row, int panel) const {
    // Copies, since the compiler must assume that a store can change what a reference names.
    const auto [activation, gated, scale, swiglu_alpha, swiglu_limit] = epilogue;
    const int columns = gated ? kPanelColumns / 2 : kPanelColumns;
    const float* const scales = weight.scales;
    const float* const bias = weight.bias;
    const float* const added = residual.values ? residual.row(row) + panel * columns : nullptr;
    float* const target = output.row(row) + panel * columns;
    const auto biased = [&](int column) {
      Vector sum = load(sums + column);
      if constexpr (Scaled) sum *= load(scales + panel * kPanelColumns + column) * row_scales[row];
      return bias ? sum + load(bias + panel * kPanelColumns + column) : sum;
    };
    for (int column = 0; column < columns; column += kLanes) {
      Vector value = activate(activation, biased(column));
      if (swiglu_limit) {
        value = clamped_swiglu(value, biased(columns + column), swiglu_alpha, swiglu_limit);
      } else if (gated) {
        value *= biased(columns + column);
      }
      value *= scale;
      if (added) value += load(added + column);
      store(target + column, value);
    }
  }
};

struct Linear {
  Matrix input;
  Norm norm;
  PackedWeight weight;
  Epilogue epilogue;
  Matrix residual;
  Matrix output;

  void run(const Step& step) const { weight.scales ? multiply<int16_t>(step) : multiply<Operand>(step); }

 private:
  template <class Element>
  void multiply(const Step& step) const {
    const int rows = input.rows(step);
    if (rows == 0) return;
    const auto operands = Operands<Element>::prepare(step, input, norm, rows, [](int row) { return row; });
    const int tiles = divide_up(rows, kTileRows), bands = operands.bands_for(rows);
    const PanelMatmul matmul{weight, epilogue, residual, output};
    step.pool.run_divisible(bands * weight.panels, [&](int item, Fraction part) {
      const int band = item / weight.panels, panel = item % weight.panels;
      const int band_first = tiles * band / bands * kTileRows;
      const int band_rows = std::min(rows, tiles * (band + 1) / bands * kTileRows) - band_first;
      const int band_tiles = divide_up(band_rows, kTileRows);
      const int first = band_first + band_rows * part.begin(band_tiles) / band_tiles;
      const int end = band_first + band_rows * part.end(band_tiles) / band_tiles;
      if (first < end) matmul.run(operands, first, end, panel, weight.panel(panel + 1));
    });
  }
};

}  // namespace PATH_NAMESPACE
