// Matmuls with packed weights, fused with the norm before and the additions after.
#pragma once

#include "activation.h"
#include "dense_matmul.h"
#include "float_matmul.h"
#include "integer_matmul.h"
#include "lora.h"
#include "operands.h"

namespace PATH_NAMESPACE {

// Calls visit.operator()<Matmul>(), with the class that multiplies by this weight.
template <class Visit>
void visit_matmul(const PackedWeight& weight, const Visit& visit) {
  if (weight.format && weight.format->has_float_codes()) return visit.template operator()<FloatMatmul>();
  if (weight.format) return visit.template operator()<IntegerMatmul>();
  if (weight.scales) return visit.template operator()<DenseMatmul<int16_t>>();
  visit.template operator()<DenseMatmul<Operand>>();
}

// Where the `up` of activation(gate) * up is.
enum class Gating {
  none,
  in_panel,     // Each panel is [gate_proj, up_proj].
  by_residual,  // The two have different forms, so up_proj's result is given in place of a residual.
};

// What becomes of a matmul's sums, as in a FusedLinear of layers/operations.py.
struct Epilogue {
  Activation activation;
  Gating gating;
  float scale;
  float swiglu_alpha, swiglu_limit;  // With a limit, the gating is `clamped_swiglu`.

  int outputs_per_panel() const { return gating == Gating::in_panel ? kPanelColumns / 2 : kPanelColumns; }
};

// Multiplies some rows by one panel of a weight.
struct PanelMatmul {
  const PackedWeight& weight;
  const Epilogue& epilogue;
  const Matrix& residual;
  const Matrix& output;
  const LoraRows* lora = nullptr;

  // `next_panel` is the one that this thread will probably take afterwards.
  template <class Matmul, class Element>
  void run(const Operands<Element>& operands, int first, int end, int panel, const uint32_t* next_panel) const {
    constexpr bool kInt8 = std::is_same_v<Element, int16_t>;
    alignas(64) float sums[kTileRows * kPanelColumns], deltas[kTileRows * kPanelColumns];
    const int tiles = divide_up(end - first, Matmul::kMaxRows);
    Matmul matmul(weight, panel, next_panel, tiles);
    for (int index = 0; index < tiles; ++index) {
      // Even tiles: a last one of 1 or 2 rows would cost nearly as much as a full one.
      const int row = first + (end - first) * index / tiles;
      const int rows = first + (end - first) * (index + 1) / tiles - row;
      for (int offset = 0; offset < rows; ++offset) prefetch_outputs(row + offset, panel);
      multiply_tile(matmul, operands, row, rows, panel, sums);
      const unsigned has_deltas = lora ? lora->expand(row, rows, panel, deltas) : 0;
      for (int offset = 0; offset < rows; ++offset) {
        const float* row_deltas = has_deltas >> offset & 1 ? deltas + offset * kPanelColumns : nullptr;
        finish_row<kInt8>(sums + offset * kPanelColumns, row_deltas, operands.row_scales, row + offset, panel);
      }
    }
  }

 private:
  template <class Matmul, class Element>
  INLINE void multiply_tile(Matmul& matmul, const Operands<Element>& operands, int row, int rows, int panel,
                            float* sums) const {
    const Element* const left = operands.values + row * operands.stride;
    if constexpr (std::is_same_v<Matmul, DenseMatmul<Operand>>) {
      // With an adapter for each row, there is too much of B to ask for between two tiles.
      Lines found[kTileRows];
      const auto wanted = lora ? lora->lines_after(row, rows, panel, found) : std::span<const Lines>();
      if (wanted.size() > 1) return matmul.template multiply<true>(left, operands.stride, rows, sums, wanted);
    }
    matmul.multiply(left, operands.stride, rows, sums);
  }

  // Another core may hold the lines that `finish_row` needs, and they can travel while the tile runs.
  INLINE void prefetch_outputs(int row, int panel) const {
    const int columns = epilogue.outputs_per_panel();
    for (int column = panel * columns; column < (panel + 1) * columns; column += kStripColumns) {
      __builtin_prefetch(output.row(row) + column, 1);
      if (residual.values) __builtin_prefetch(residual.row(row) + column);
    }
  }

  template <bool Scaled>
  INLINE void finish_row(const float* sums, const float* deltas, const float* row_scales, int row, int panel) const {
    // Copies, since the compiler must assume that a store can change what a reference names.
    const auto [activation, gating, scale, swiglu_alpha, swiglu_limit] = epilogue;
    const int columns = epilogue.outputs_per_panel();
    const float* const scales = weight.scales;
    const float* const bias = weight.bias;
    const float* const added = residual.values ? residual.row(row) + panel * columns : nullptr;
    float* const target = output.row(row) + panel * columns;
    const auto biased = [&](int column) {
      Vector sum = load(sums + column);
      if constexpr (Scaled) sum *= load(scales + panel * kPanelColumns + column) * row_scales[row];
      if (bias) sum += load(bias + panel * kPanelColumns + column);
      return deltas ? sum + load(deltas + column) : sum;
    };
    for (int column = 0; column < columns; column += kLanes) {
      Vector value = activate(activation, biased(column));
      if (gating != Gating::none) {
        const Vector up = gating == Gating::in_panel ? biased(columns + column) : load(added + column);
        value = swiglu_limit ? clamped_swiglu(value, up, swiglu_alpha, swiglu_limit) : value * up;
      }
      value *= scale;
      if (added && gating == Gating::none) value += load(added + column);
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
  int lora_site;               // In each adapter's `sites`, or -1.
  PackedWeight next_weight{};  // Of the program's next Linear.

  void run(const Step& step) const {
    visit_matmul(weight, [&]<class Matmul>() { multiply<Matmul>(step); });
  }

 private:
  // At the end of its run, a thread goes on to its run of the next weight.
  const uint32_t* panel_after(int panel, const ThreadPool& pool) const {
    const int thread = pool.owner_of(weight.panels, panel);
    const bool ends_run = panel + 1 == pool.run_start(weight.panels, thread + 1);
    if (!ends_run || !next_weight.words) return weight.panel(panel + 1);
    return next_weight.panel(pool.run_start(next_weight.panels, thread));
  }

  template <class Matmul>
  void multiply(const Step& step) const {
    const int rows = input.rows(step);
    if (rows == 0) return;
    const auto source_of = [&](int row) { return RowSource{row, weight.format}; };
    const LoraRows lora(step, lora_site, input, norm);
    const auto operands = Operands<typename Matmul::Element>::prepare(step, input, norm, rows, source_of);
    const int tiles = divide_up(rows, kTileRows), bands = operands.bands_for(rows);
    const PanelMatmul matmul{weight, epilogue, residual, output, lora.is_empty() ? nullptr : &lora};
    step.pool.run_divisible(bands * weight.panels, [&](int item, Fraction part) {
      const int band = item / weight.panels, panel = item % weight.panels;
      const int band_first = tiles * band / bands * kTileRows;
      const int band_rows = std::min(rows, tiles * (band + 1) / bands * kTileRows) - band_first;
      const int band_tiles = divide_up(band_rows, kTileRows);
      const int first = band_first + band_rows * part.begin(band_tiles) / band_tiles;
      const int end = band_first + band_rows * part.end(band_tiles) / band_tiles;
      const uint32_t* next_panel = tiles == 1 ? panel_after(panel, step.pool) : weight.panel(panel + 1);
      if (first < end) matmul.run<Matmul>(operands, first, end, panel, next_panel);
    });
  }
};

}  // namespace PATH_NAMESPACE
