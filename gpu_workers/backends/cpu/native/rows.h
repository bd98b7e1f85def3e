// Operations that only move rows.
#pragma once

#include "linear.h"

namespace PATH_NAMESPACE {

// Reads a column of a packed weight, so that a tied output layer is held only once.
struct Embed {
  PackedWeight table;
  bool by_position;
  Matrix residual;
  Matrix output;

  void run(const Step& step) const {
    step.for_each_row(step.tokens.size(), [&](int row) {
      const int index = by_position ? step.position(row) : step.tokens[row];
      const uint32_t* words = table.strip(index / kStripColumns) + index % kStripColumns;
      float* target = output.row(row);
      for (int column = 0; column < output.width; ++column)
        target[column] = from_bf16(words[column / 2 * kStripColumns] >> (column % 2 * 16));
      if (residual.values)
        for (int column = 0; column < output.width; ++column) target[column] += residual.row(row)[column];
    });
  }
};

struct SelectOutputs {
  Matrix input;
  Matrix output;

  void run(const Step& step) const {
    for (size_t row = 0; row < step.output_rows.size(); ++row)
      std::copy_n(input.row(step.output_rows[row]), input.width, output.row(row));
  }
};

}  // namespace PATH_NAMESPACE
