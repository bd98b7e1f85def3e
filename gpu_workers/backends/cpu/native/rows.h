// Operations that only move rows.
#pragma once

#include "linear.h"

namespace PATH_NAMESPACE {

INLINE void add_residual(const Matrix& residual, int row, const Matrix& output) {
  if (!residual.values) return;
  for (int column = 0; column < output.width; ++column) output.row(row)[column] += residual.row(row)[column];
}

// Reads a column of a packed weight, so that a tied output layer is held only once.
// The table holds `count` entries from `first` on; any other gives zeros.
struct Embed {
  PackedWeight table;
  int first, count;
  bool by_position;
  Matrix residual;
  Matrix output;
  int lora_site;  // In each adapter's `sites`, or -1.

  void run(const Step& step) const {
    step.for_each_row(step.input_ids.size(), [&](int row) {
      const int index = (by_position ? step.position(row) : step.input_ids[row]) - first;
      float* target = output.row(row);
      if (index < 0 || index >= count) {
        std::fill_n(target, output.width, 0.0f);
      } else {
        read_entry(index, target);
        if (lora_site >= 0 && !step.row_adapters.empty() && step.row_adapters[row])
          step.row_adapters[row]->add_to_entry(lora_site, index, count, output.width, target);
      }
      add_residual(residual, row, output);
    });
  }

 private:
  void read_entry(int index, float* target) const {
    visit_matmul(table, [&]<class Matmul>() {
      Matmul panel(table, index / kPanelColumns, table.panel(index / kPanelColumns), 1);
      panel.read_column(index % kPanelColumns, output.width, target);
    });
    if (!table.format || !table.format->input_order) return;
    const std::vector<float> stored(target, target + output.width);
    for (int input = 0; input < output.width; ++input) target[table.format->input_order[input]] = stored[input];
  }
};

struct SliceColumns {
  Matrix input;
  int first;
  Matrix residual;
  Matrix output;

  void run(const Step& step) const {
    step.for_each_row(input.rows(step), [&](int row) {
      std::copy_n(input.row(row) + first, output.width, output.row(row));
      add_residual(residual, row, output);
    });
  }
};

// Writes the input to the output's columns from `first` on.
struct PlaceColumns {
  Matrix input;
  int first;
  Matrix output;

  void run(const Step& step) const {
    step.for_each_row(input.rows(step), [&](int row) {
      std::copy_n(input.row(row), input.width, output.row(row) + first);
    });
  }
};

struct SelectLogitsRows {
  Matrix input;
  Matrix output;

  void run(const Step& step) const {
    for (size_t row = 0; row < step.logits_indices.size(); ++row)
      std::copy_n(input.row(step.logits_indices[row]), input.width, output.row(row));
  }
};

}  // namespace PATH_NAMESPACE
