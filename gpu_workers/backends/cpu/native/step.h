// What every operation is given: the batch of this step, and the shapes that it works on.
#pragma once

#include <span>
#include <vector>

#include "thread_pool.h"

namespace PATH_NAMESPACE {

// Consecutive rows of the batch that belong to one sequence.
struct Chunk {
  int32_t first_row, rows, first_position, first_table_entry;
};

struct Step {
  ThreadPool& pool;
  std::span<const int32_t> tokens;
  std::span<const Chunk> chunks;
  std::span<const int32_t> block_tables;
  std::span<const int32_t> output_rows;
  std::vector<int32_t> row_chunks;

  const Chunk& chunk_of(int row) const { return chunks[row_chunks[row]]; }
  const int32_t* table_of(int row) const { return &block_tables[chunk_of(row).first_table_entry]; }
  int position(int row) const { return chunk_of(row).first_position + row - chunk_of(row).first_row; }

  // Calls work(row) for each row, in groups big enough to be worth handing to another thread.
  template <class Work>
  void for_each_row(int rows, const Work& work) const {
    constexpr int kGroup = 8;
    pool.run(divide_up(rows, kGroup), [&](int group) {
      for (int row = group * kGroup; row < std::min(rows, (group + 1) * kGroup); ++row) work(row);
    });
  }
};

// Activations. Rows have room past `width`, up to a whole panel, so stores need no tails.
struct Matrix {
  float* values;
  int width;
  size_t stride;
  bool outputs_only;  // One row for each of the step's output rows, not for each token.

  float* row(int index) const { return values + index * stride; }
  int rows(const Step& step) const { return outputs_only ? step.output_rows.size() : step.tokens.size(); }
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
