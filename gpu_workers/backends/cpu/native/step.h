// What every operation is given: the batch of this step, and the shapes that it works on.
#pragma once

#include <span>
#include <vector>

#include "thread_pool.h"

namespace PATH_NAMESPACE {

using Int32Span = std::span<const int32_t>;

// Consecutive rows of the batch that belong to one sequence.
struct Chunk {
  int first_row, rows, first_position, block_table_start;
};

struct LoraAdapter;

// A batch of batch.py, whose fields are described there.
struct Step {
  ThreadPool& pool;
  Int32Span input_ids;
  std::vector<Chunk> chunks;
  Int32Span block_tables;
  Int32Span logits_indices;
  Int32Span window_tables;
  Int32Span state_slots;
  std::vector<int32_t> row_chunks;      // Each row's index in `chunks`.
  std::vector<int32_t> row_save_slots;  // Where to save the recurrent state after each row, or -1.
  // For each row, and each of `logits_indices`: its adapter, or null. Empty if no row has one.
  std::vector<const LoraAdapter*> row_adapters, logits_adapters;

  const Chunk& chunk_of(int row) const { return chunks[row_chunks[row]]; }
  int position(int row) const { return chunk_of(row).first_position + row - chunk_of(row).first_row; }

  // Calls work(row) for each row, in runs long enough to be worth handing to another thread.
  template <class Work>
  void for_each_row(int rows, const Work& work) const {
    constexpr int kRowsPerItem = 8;
    pool.run(divide_up(rows, kRowsPerItem), [&](int item) {
      for (int row = item * kRowsPerItem; row < std::min(rows, (item + 1) * kRowsPerItem); ++row) work(row);
    });
  }
};

// Activations. Rows have room past `width`, up to a whole panel, so stores need no tails.
struct Matrix {
  float* values;
  int width;
  size_t stride;
  bool logits_rows_only;  // One row for each of the step's `logits_indices`, not for each token.
  int rows_per_token;     // More than one between the matmuls of experts.

  float* row(int index) const { return values + index * stride; }
  int rows(const Step& step) const {
    return rows_per_token * (logits_rows_only ? step.logits_indices.size() : step.input_ids.size());
  }
};

// Memory that starts on a cache line and only grows, so that steps do not allocate.
template <class Element>
class Scratch {
 public:
  Element* reserve(size_t count) {
    const size_t lines = count * sizeof(Element) / sizeof(Line) + 1;
    if (lines > lines_.size()) lines_ = std::vector<Line>(lines + lines / 2);
    return reinterpret_cast<Element*>(lines_.data());
  }

 private:
  struct alignas(64) Line {
    char bytes[64];
  };
  std::vector<Line> lines_;
};

// An odd number of cache lines, so that the rows of a tile fall in different cache sets.
template <class Element>
constexpr size_t spread_stride(int width) {
  constexpr int kPerLine = 64 / sizeof(Element);
  return size_t(divide_up(width, kPerLine) | 1) * kPerLine;
}

}  // namespace PATH_NAMESPACE
