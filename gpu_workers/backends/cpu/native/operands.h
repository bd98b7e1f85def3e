// A matmul's input, normalised and in the form that it reads.
#pragma once

#include "activation_blocks.h"
#include "int8.h"
#include "norm.h"
#include "step.h"

namespace PATH_NAMESPACE {

// What one row of operands is made from, and for.
struct RowSource {
  int input_row;
  const GroupedFormat* format;
};

template <class Element>
struct Operands {
  Element* values;
  size_t stride;
  float* row_scales;  // Of each row, when it has been made int16_t.

  // `source_of(row)` gives a RowSource. They last until the next are made.
  template <class SourceOf>
  static Operands prepare(const Step& step, const Matrix& input, const Norm& norm, int rows,
                          const SourceOf& source_of) {
    const Operands operands = reserve(rows, input.width);
    step.for_each_row(rows, [&](int row) {
      const auto [input_row, format] = source_of(row);
      const float* source = input.row(input_row);
      Element* target = operands.values + row * operands.stride;
      if constexpr (std::is_same_v<Element, ActivationBlock>) {
        quantize_blocks(normalise(source, input.width, norm, format->input_order), *format, target);
      } else if constexpr (std::is_same_v<Element, int16_t>) {
        operands.row_scales[row] = quantize_row(normalise(source, input.width, norm, nullptr), input.width, target);
      } else if (format && format->input_order) {
        Norm{}.apply(normalise(source, input.width, norm, format->input_order), input.width, target);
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
  static Operands reserve(int rows, int width) {
    static thread_local Scratch<Element> scratch;
    static thread_local Scratch<float> scale_scratch;
    size_t stride = divide_up(width, kBlockInputs);
    if constexpr (!std::is_same_v<Element, ActivationBlock>)
      stride = spread_stride<Element>(round_up(width, kStripColumns));
    return {scratch.reserve(rows * stride), stride, scale_scratch.reserve(rows)};
  }

  // In the order of the weight's inputs, with zeros to the end of the last block.
  static const float* normalise(const float* source, int width, const Norm& norm, const int32_t* input_order) {
    static thread_local Scratch<float> scratch;
    const int padded = round_up(width, kBlockInputs);
    if (!norm.weight && !input_order && width == padded) return source;
    float* normalised = scratch.reserve(2 * padded);
    norm.apply(source, width, normalised);
    if (input_order) {
      for (int input = 0; input < width; ++input) normalised[padded + input] = normalised[input_order[input]];
      normalised += padded;
    }
    std::fill(normalised + width, normalised + padded, 0.0f);
    return normalised;
  }
};

}  // namespace PATH_NAMESPACE
