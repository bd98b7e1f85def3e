// LoRA inside a matmul: `shrink` multiplies each row by its adapter's A, and `expand` by a panel of B.
//
// Each output of either is one chain of multiply-adds, so a row's bits depend on nothing beside it.
#pragma once

#include "norm.h"
#include "packed_weight.h"
#include "step.h"

namespace PATH_NAMESPACE {

// One rank's part of an adapter, as lora_packing.py lays it out. A and B are in strips, as in tile.h.
struct LoraAdapter {
  // What it adds to one matmul or embedding of the program. The A of all modules there lie side by side.
  struct Site {
    int32_t a_line, a_strips, first_scale, first_b_strip;
  };
  // A strip of B has lines for only those pairs of A's columns that belong to its own modules.
  struct BStrip {
    int32_t line, first_pair, pairs;
  };

  const uint32_t* words;
  const float* scales;  // For each column of A.
  std::span<const Site> sites;
  const BStrip* b_strips;

  const uint32_t* line(size_t index) const { return words + index * kStripColumns; }

  const BStrip* b_panel(int site, int panel) const {
    return b_strips + sites[site].first_b_strip + panel * kPanelStrips;
  }

  // Those of the next panel, if it is as large as this one.
  Lines lines_after(const BStrip* panel) const {
    const int end = panel[kPanelStrips - 1].line + panel[kPanelStrips - 1].pairs;
    return {line(end), end - panel->line};
  }

  // Writes [row][column of the panel], for up to kTileRows rows.
  __attribute__((noinline)) void expand(int site, int panel, const Operand* shrunk, size_t stride, int rows,
                                        float* deltas) const {
    const BStrip* const first = b_panel(site, panel);
    const size_t panel_lines = lines_after(first).count;
    __builtin_prefetch(first + 3 * kPanelStrips);
    cover_with_tiles(rows, 1, [&]<int Rows, int Strips>(int) {
      if constexpr (Strips == 1) {
        for (int strip = 0; strip < kPanelStrips; ++strip) {
          const uint32_t* const strips[] = {line(first[strip].line)};
          const char* const ahead[] = {reinterpret_cast<const char*>(line(first[strip].line + panel_lines))};
          Tile<Rows, 1> tile;
          tile.clear();
          tile.accumulate(shrunk + 2 * first[strip].first_pair, stride, strips, first[strip].pairs, ahead, 64);
          tile.write(deltas + strip * kStripColumns, kPanelColumns);
        }
      }
    });
  }

  // Of up to kTileRows rows, which are `width` wide.
  __attribute__((noinline)) void shrink(int site, const Operand* left, size_t left_stride, int width, int rows,
                                        Operand* shrunk, size_t stride) const {
    constexpr int kLinesAhead = 48;
    const Site& own = sites[site];
    const size_t lines = divide_up(width, 2);
    for (int panel = 0; panel < 3; ++panel) __builtin_prefetch(b_panel(site, panel));
    cover_with_tiles(rows, own.a_strips, [&]<int Rows, int Strips>(int strip) __attribute__((noinline)) {
      const uint32_t* strips[Strips];
      const char* ahead[Strips];
      UNROLL for (int offset = 0; offset < Strips; ++offset) {
        strips[offset] = line(own.a_line + (strip + offset) * lines);
        ahead[offset] = reinterpret_cast<const char*>(strips[offset]) + kLinesAhead * 64;
      }
      Tile<Rows, Strips> tile;
      tile.clear();
      tile.accumulate(left, left_stride, strips, lines, ahead, 64);
      const float* const strip_scales = scales + own.first_scale + strip * kStripColumns;
      UNROLL for (int row = 0; row < Rows; ++row)
        UNROLL for (int column = 0; column < tile.kColumns; ++column)
          store(shrunk + row * stride + strip * kStripColumns + column * kLanes,
                tile.sums[row][column] * load(strip_scales + column * kLanes));
    });
  }

  // Adds to an embedding, whose A has an input for each of the table's `count` entries.
  void add_to_entry(int site, int index, int count, int width, float* target) const {
    static thread_local Scratch<Operand> scratch;
    const Site& own = sites[site];
    if (own.a_strips == 0) return;
    Operand* const shrunk = scratch.reserve(own.a_strips * kStripColumns);
    for (int column = 0; column < own.a_strips * kStripColumns; column += kLanes) {
      const size_t strip_line = own.a_line + size_t(column / kStripColumns) * divide_up(count, 2);
      const Words pairs = load<Words>(line(strip_line + index / 2) + column % kStripColumns);
      const Vector values = index % 2 ? widen<1>(pairs) : widen<0>(pairs);
      store(shrunk + column, values * load(scales + own.first_scale + column));
    }
    alignas(64) float deltas[kPanelColumns];
    for (int first = 0; first < width; first += kPanelColumns) {
      expand(site, first / kPanelColumns, shrunk, 0, 1, deltas);
      for (int column = first; column < std::min(width, first + kPanelColumns); ++column)
        target[column] += deltas[column - first];
    }
  }
};

// A matmul's input times each row's A. It lasts until the next is made.
class LoraRows {
 public:
  LoraRows(const Step& step, int site, const Matrix& input, const Norm& norm) : site_(site) {
    if (site < 0 || step.row_adapters.empty()) return;
    static thread_local std::vector<Run> run_scratch;
    static thread_local Scratch<Operand> shrunk_scratch;
    adapters_ = (input.logits_rows_only ? step.logits_adapters : step.row_adapters).data();
    // By reference, since the other threads have thread-locals of their own.
    std::vector<Run>& runs = run_scratch;
    runs.clear();
    const int rows = input.rows(step);
    for_each_run(0, rows, [&](const Run& run) {
      runs.push_back(run);
      stride_ = std::max<size_t>(stride_, run.adapter->sites[site].a_strips * kStripColumns);
    });
    if (runs.empty()) return;
    shrunk_ = shrunk_scratch.reserve(rows * stride_);
    step.pool.run(runs.size(), [&](int item) { shrink(runs[item], input, norm); });
  }

  bool is_empty() const { return !shrunk_; }

  // What `expand` will read for these rows in the next panel.
  std::span<const Lines> lines_after(int first, int rows, int panel, Lines (&found)[kTileRows]) const {
    size_t count = 0;
    for_each_run(first, first + rows, [&](const Run& run) {
      found[count++] = run.adapter->lines_after(run.adapter->b_panel(site_, panel));
    });
    return {found, count};
  }

  // Writes [row - first][column of the panel]. Returns a bit for each row that it wrote.
  unsigned expand(int first, int rows, int panel, float* deltas) const {
    unsigned written = 0;
    for_each_run(first, first + rows, [&](const Run& run) {
      const int offset = run.first - first;
      run.adapter->expand(site_, panel, shrunk_ + run.first * stride_, stride_, run.rows,
                          deltas + offset * kPanelColumns);
      written |= ((1u << run.rows) - 1) << offset;
    });
    return written;
  }

 private:
  // At most a tile of neighbouring rows, with one adapter.
  struct Run {
    const LoraAdapter* adapter;
    int first, rows;
  };

  template <class Visit>
  INLINE void for_each_run(int first, int end, const Visit& visit) const {
    while (first < end) {
      Run run{adapters_[first], first, 1};
      while (run.rows < kTileRows && first + run.rows < end && adapters_[first + run.rows] == run.adapter) ++run.rows;
      if (run.adapter && run.adapter->sites[site_].a_strips) visit(run);
      first += run.rows;
    }
  }

  // From the input itself, since the matmul's own operands may be quantized or reordered.
  void shrink(const Run& run, const Matrix& input, const Norm& norm) const {
    static thread_local Scratch<Operand> scratch;
    const size_t left_stride = spread_stride<Operand>(round_up(input.width, kStripColumns));
    Operand* const left = scratch.reserve(kTileRows * left_stride);
    for (int row = 0; row < run.rows; ++row)
      norm.apply(input.row(run.first + row), input.width, left + row * left_stride);
    run.adapter->shrink(site_, left, left_stride, input.width, run.rows, shrunk_ + run.first * stride_, stride_);
  }

  int site_;
  const LoraAdapter* const* adapters_ = nullptr;
  Operand* shrunk_ = nullptr;
  size_t stride_ = 0;
};

}  // namespace PATH_NAMESPACE
