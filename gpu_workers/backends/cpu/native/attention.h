// Rotary positions, the cache write and paged attention, for prefill and decode alike.
//
// A block of the cache holds 16 tokens, in the strips that the matmul kernel reads: keys as
// [pair of dimensions][token], then values as [16 dimensions][pair of tokens][dimension].
// A row's scores are all computed before its softmax, and every sum runs in order of absolute
// position. Masked slots add exact zeros, because the cache never holds a non-finite value.
#pragma once

#include "norm.h"
#include "step.h"
#include "tile.h"

namespace PATH_NAMESPACE {

constexpr int kBlockSize = kStripColumns;
// A slab has this many neighbouring blocks of each head side by side, which suits both prefetchers and cache sets.
constexpr int kBlocksPerSlab = 16;

struct Attention {
  Matrix input;  // Each row holds all query heads, then all key heads, then all value heads.
  int num_heads, num_kv_heads, head_dim;
  int sliding_window;  // 0 for none.
  float scale;
  Norm q_norm, k_norm;
  const float* rotary_table;  // [position][cosines, then sines], or none.
  int rotary_dim;
  uint32_t* cache;  // This layer's part of [slab][layer][head][block in slab][keys, values].
  size_t slab_words;
  Matrix output;

  void run(const Step& step) const {
    if (num_kv_heads == 0) return;
    static thread_local Scratch<Operand> scratch;
    static thread_local std::vector<Span> span_list;
    const int rows = step.input_ids.size();
    // Queries are regrouped by KV head, so that all rows that read one head are adjacent.
    const size_t head_stride = size_t(rows) * queries_per_kv() * padded_head_dim();
    Operand* queries = scratch.reserve(num_kv_heads * head_stride);
    step.for_each_row(rows, [&](int row) { prepare_row(step, row, queries, head_stride); });

    std::vector<Span>& spans = span_list;
    divide_into_spans(step, spans);
    step.pool.run(num_kv_heads * spans.size(), [&](int item) {
      const int head = item / spans.size();
      attend(step, spans[item % spans.size()], head, queries + head * head_stride);
    });
  }

 private:
  static constexpr int kSpanQueries = 24;
  static constexpr int kBlocksPerPass = 8;  // Stays in the level 1 cache for all of a span's tiles.
  static constexpr int kValueStripWords = kBlockSize / 2 * kStripColumns;

  // Rows that are attended together: of one sequence, or of several that begin with the same blocks.
  struct Span {
    int first_row, rows, shared_blocks;
  };

  void divide_into_spans(const Step& step, std::vector<Span>& spans) const {
    const int max_rows = std::max(1, kSpanQueries / queries_per_kv());
    // Joining sequences must leave every thread something to do.
    const int max_joined_rows = sliding_window ? 0 : std::min<int>(max_rows, step.input_ids.size() * num_kv_heads / (2 * step.pool.size()));
    spans.clear();
    for (const Chunk& chunk : step.chunks) {
      if (!spans.empty() && spans.back().rows + chunk.rows <= max_joined_rows) {
        Span& span = spans.back();
        const int32_t* table = step.block_table_of(chunk.first_row);
        const int full = std::min(step.position(span.first_row), chunk.first_position) / kBlockSize;
        const int limit = span.shared_blocks ? std::min(full, span.shared_blocks) : full;
        const int shared = std::mismatch(table, table + limit, step.block_table_of(span.first_row)).first - table;
        // Not if it would halve what the span's rows read together.
        if (2 * shared > std::max(span.shared_blocks, 1)) {
          span = {span.first_row, span.rows + chunk.rows, shared};
          continue;
        }
      }
      for (int done = 0; done < chunk.rows; done += max_rows)
        spans.push_back({chunk.first_row + done, std::min(max_rows, chunk.rows - done), 0});
    }
  }

  int queries_per_kv() const { return num_heads / num_kv_heads; }
  int padded_head_dim() const { return round_up(head_dim, kStripColumns); }
  size_t half_block_words() const { return padded_head_dim() * kBlockSize / 2; }

  uint32_t* keys(int block, int head) const {
    return cache + block / kBlocksPerSlab * slab_words +
           (head * kBlocksPerSlab + block % kBlocksPerSlab) * 2 * half_block_words();
  }

  void normalise_and_rotate(const Norm& norm, const float* source, int position, float* target) const {
    norm.apply(source, head_dim, target);
    if (!rotary_table) return;
    const int half = rotary_dim / 2;
    const float* cosines = rotary_table + size_t(position) * rotary_dim;
    for (int index = 0; index < half; ++index) {
      const float first = target[index], second = target[half + index];
      target[index] = first * cosines[index] - second * cosines[half + index];
      target[half + index] = second * cosines[index] + first * cosines[half + index];
    }
  }

  void prepare_row(const Step& step, int row, Operand* queries, size_t head_stride) const {
    static thread_local Scratch<float> scratch;
    static thread_local Scratch<uint16_t> narrow_scratch;
    const int size = padded_head_dim(), position = step.position(row);
    float* wide = scratch.reserve(size);
    std::fill_n(wide, size, 0.0f);
    const float* source = input.row(row);
    for (int head = 0; head < num_heads; ++head) {
      normalise_and_rotate(q_norm, source + head * head_dim, position, wide);
      Operand* target = queries + head / queries_per_kv() * head_stride + size_t(row * queries_per_kv() + head % queries_per_kv()) * size;
      for (int index = 0; index < size; index += kLanes) store(target + index, load(wide + index) * (scale * kLog2E));
    }
    const int block = step.block_table_of(row)[position / kBlockSize];
    uint16_t* key = narrow_scratch.reserve(2 * size);
    uint16_t* value = key + size;
    for (int head = 0; head < num_kv_heads; ++head) {
      normalise_and_rotate(k_norm, source + (num_heads + head) * head_dim, position, wide);
      for (int index = 0; index < size; index += kLanes) {
        store(key + index, load(wide + index));
        store(value + index, load_masked(source + (num_heads + num_kv_heads + head) * head_dim, index, head_dim, 0));
      }
      write_slot(keys(block, head), position % kBlockSize, key, value);
    }
  }

  void write_slot(uint32_t* block, int slot, uint16_t* key, uint16_t* value) const {
    const int size = padded_head_dim();
    int not_finite = 0;
    for (int index = 0; index < size; ++index) not_finite |= (value[index] & 0x7f80) == 0x7f80;
    if (not_finite) {
      // Zero times NaN is NaN, so a masked slot's value must be finite. A NaN key in its place
      // spoils exactly the rows that may see this token.
      std::fill_n(value, size, 0);
      key[0] = 0x7fc0;
    }
    for (int pair = 0; pair < size / 2; ++pair) block[pair * kBlockSize + slot] = load<uint32_t>(key + 2 * pair);
    char* values = reinterpret_cast<char*>(block + half_block_words() + slot / 2 * kStripColumns) + slot % 2 * 2;
    for (int index = 0; index < size; ++index)
      std::memcpy(values + 4 * (index / kStripColumns * kValueStripWords + index % kStripColumns), value + index, 2);
  }

  int first_visible(int position) const { return sliding_window ? std::max(0, position + 1 - sliding_window) : 0; }

  void attend(const Step& step, Span span, int head, const Operand* head_queries) const {
    static thread_local Scratch<float> score_scratch, sum_scratch;
    static thread_local Scratch<Operand> prob_scratch;
    static thread_local Scratch<const uint32_t*> block_scratch;
    const int size = padded_head_dim(), count = span.rows * queries_per_kv(), end_row = span.first_row + span.rows;
    const int first_block = first_visible(step.position(span.first_row)) / kBlockSize;
    const int origin = first_block * kBlockSize, shared = span.shared_blocks;
    const auto blocks_to = [&](int row) { return step.position(row) / kBlockSize + 1 - first_block; };
    int max_blocks = 0;
    for (int row = span.first_row; row < end_row; ++row) max_blocks = std::max(max_blocks, blocks_to(row));
    const size_t stride = spread_stride<Operand>(max_blocks * kBlockSize);
    const Operand* queries = head_queries + size_t(span.first_row) * queries_per_kv() * size;
    float* scores = score_scratch.reserve(count * stride);
    Operand* probs = std::is_same_v<Operand, float> ? reinterpret_cast<Operand*>(scores)
                                                      : prob_scratch.reserve(count * stride);
    float* sums = sum_scratch.reserve(count * (size + 1));
    float* exp_sums = sums + count * size;

    // Calls work(first query, queries, first column, blocks, block count) for what all rows share, then
    // for each sequence's own blocks. A row's sums thus still run in order of position.
    const uint32_t** blocks = block_scratch.reserve(max_blocks);
    const auto for_each_part = [&](const auto& work) {
      const auto run_part = [&](int row, int rows, int from, int to) {
        const int32_t* table = step.block_table_of(row) + first_block;
        for (int index = from; index < to; ++index) blocks[index - from] = keys(table[index], head);
        work((row - span.first_row) * queries_per_kv(), rows * queries_per_kv(), from * kBlockSize, blocks, to - from);
      };
      run_part(span.first_row, span.rows, 0, shared);
      for (int row = span.first_row, end; row < end_row; row = end) {
        end = std::min(end_row, step.chunk_of(row).first_row + step.chunk_of(row).rows);
        run_part(row, end - row, shared, blocks_to(end - 1));
      }
    };

    for_each_part([&](int query, int queries_here, int column, const uint32_t* const* part, int part_blocks) {
      score(queries + query * size, queries_here, part, part_blocks, scores + query * stride + column, stride);
    });
    for (int query = 0; query < count; ++query) {
      const int row = span.first_row + query / queries_per_kv(), position = step.position(row);
      const int columns = blocks_to(row) * kBlockSize;
      float* row_scores = scores + query * stride;
      std::fill(row_scores, row_scores + first_visible(position) - origin, -kInfinity);
      std::fill(row_scores + position + 1 - origin, row_scores + columns, -kInfinity);
      exp_sums[query] = exponentiate(row_scores, columns, probs + query * stride);
      std::fill(probs + query * stride + columns, probs + query * stride + max_blocks * kBlockSize, 0);
    }
    std::fill_n(sums, count * size, 0.0f);
    for_each_part([&](int query, int queries_here, int column, const uint32_t* const* part, int part_blocks) {
      accumulate_values(probs + query * stride + column, stride, queries_here, part, part_blocks, sums + query * size);
    });

    for (int query = 0; query < count; ++query) {
      float* target = output.row(span.first_row + query / queries_per_kv()) + (head * queries_per_kv() + query % queries_per_kv()) * head_dim;
      const float factor = 1.0f / exp_sums[query];
      for (int index = 0; index < head_dim; ++index) target[index] = sums[query * size + index] * factor;
    }
  }

  void score(const Operand* queries, int count, const uint32_t* const* blocks, int block_count, float* scores,
             size_t stride) const {
    const int size = padded_head_dim();
    for (int first = 0; first < block_count; first += kBlocksPerPass)
      for (int query = 0; query < count; query += kTileRows)
        cover_with_tiles(std::min(kTileRows, count - query), std::min(kBlocksPerPass, block_count - first),
                         [&]<int Rows, int Strips>(int strip) __attribute__((noinline)) {
          const uint32_t* strips[Strips];
          const char* ahead[Strips];
          UNROLL for (int index = 0; index < Strips; ++index) {
            const int block = first + strip + index;
            strips[index] = blocks[block];
            ahead[index] = reinterpret_cast<const char*>(
                block + 4 < block_count ? blocks[block + 4] : blocks[(block + 4) % block_count] + half_block_words());
          }
          Tile<Rows, Strips> tile;
          tile.clear();
          tile.accumulate(queries + query * size, size, strips, size / 2, ahead, 64);
          tile.write(scores + query * stride + (first + strip) * kBlockSize, stride);
        });
  }

  // Writes unnormalised probabilities, and returns their sum. Lanes are tied to absolute positions, as blocks are aligned.
  static float exponentiate(const float* scores, int columns, Operand* probs) {
    Vector maxima = splat(-kInfinity), total{};
    for (int column = 0; column < columns; column += kLanes) maxima = maximum(maxima, load(scores + column));
    const float max_score = max_lane(maxima);
    for (int column = 0; column < columns; column += kLanes) {
      const Vector prob = power_of_two(load(scores + column) - max_score);
      total += prob;
      store(probs + column, prob);
    }
    return sum_lanes(total);
  }

  void accumulate_values(const Operand* probs, size_t stride, int count, const uint32_t* const* blocks,
                    int block_count, float* sums) const {
    const int size = padded_head_dim();
    for (int first = 0; first < block_count; first += kBlocksPerPass)
      for (int query = 0; query < count; query += kTileRows)
        cover_with_tiles(std::min(kTileRows, count - query), size / kStripColumns,
                         [&]<int Rows, int Strips>(int strip) __attribute__((noinline)) {
          float* target = sums + query * size + strip * kStripColumns;
          Tile<Rows, Strips> tile;
          tile.read(target, size);
          for (int block = first; block < std::min(block_count, first + kBlocksPerPass); ++block) {
            const uint32_t* later = blocks[std::min(block + kBlocksPerPass, block_count - 1)];
            const uint32_t* strips[Strips];
            const char* ahead[Strips];
            UNROLL for (int index = 0; index < Strips; ++index) {
              const size_t offset = half_block_words() + (strip + index) * kValueStripWords;
              strips[index] = blocks[block] + offset;
              ahead[index] = reinterpret_cast<const char*>(later + offset);
            }
            tile.accumulate(probs + query * stride + block * kBlockSize, stride, strips, kBlockSize / 2, ahead, 64);
          }
          tile.write(target, size);
        });
  }
};

}  // namespace PATH_NAMESPACE
