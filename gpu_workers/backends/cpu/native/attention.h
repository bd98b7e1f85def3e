// Rotary embedding, the KV cache write and paged attention, for prefill and decode alike.
//
// A row's scores are all computed before its softmax, and every sum runs in order of absolute
// position. Masked slots add exact zeros, because the cache never holds a non-finite value.
#pragma once

#include "kv_cache.h"
#include "norm.h"
#include "step.h"

namespace PATH_NAMESPACE {

struct Attention {
  Matrix input;  // Each row holds all query heads, then all key heads, then all value heads.
  int num_heads, num_kv_heads, head_dim;
  int sliding_window;  // 0 for none.
  float scale;
  Norm q_norm, k_norm, v_norm;
  const float* rotary_table;  // [position][cosines, then sines], or none.
  int rotary_dim;
  const float* sinks;         // For each head, or none.
  const float* query_scales;  // For each position, or none.
  bool shares_kv;             // Its input has only queries, and an earlier layer has written the cache.
  KvCache cache;
  bool in_window_blocks;
  Matrix output;

  void run(const Step& step) const {
    if (num_kv_heads == 0) return;
    static thread_local Scratch<Operand> query_scratch;
    static thread_local std::vector<Span> span_scratch;
    const int rows = step.input_ids.size();
    // Queries are regrouped by KV head, so that all rows that read one head are adjacent.
    const size_t head_stride = size_t(rows) * queries_per_kv() * cache.padded_head_dim;
    Operand* queries = query_scratch.reserve(num_kv_heads * head_stride);
    step.for_each_row(rows, [&](int row) { rotate_and_cache(step, row, queries, head_stride); });

    // By reference, since the other threads have thread-locals of their own.
    std::vector<Span>& spans = span_scratch;
    divide_into_spans(step, spans);
    step.pool.run(num_kv_heads * spans.size(), [&](int item) {
      const size_t head = item / spans.size(), index = item % spans.size();
      const Span* next = index + 1 < spans.size() ? &spans[index + 1] : nullptr;
      attend(step, spans[index], next, head, queries + head * head_stride);
    });
  }

 private:
  static constexpr int kSpanQueries = 24;
  static constexpr int kBlocksPerPass = 8;  // Stays in the level 1 cache for all of a span's tiles.
  static constexpr int kBlocksAhead = 4;    // How far ahead of its use a block is prefetched.

  // Rows that are attended together: of one sequence, or of several that begin with the same blocks.
  struct Span {
    int first_row, rows, shared_blocks;
  };

  // Queries of a span that read the same blocks.
  struct Part {
    int first_query, queries;
    int first_column;  // Of the scores.
    int blocks;
    // Each block's keys, then each block's values, then kBlocksAhead more that will be read afterwards.
    const uint32_t* const* reads;
  };

  const int32_t* block_table_of(const Step& step, int row) const {
    return &(in_window_blocks ? step.window_tables : step.block_tables)[step.chunk_of(row).block_table_start];
  }

  int queries_per_kv() const { return num_heads / num_kv_heads; }
  int first_visible(int position) const { return sliding_window ? std::max(0, position + 1 - sliding_window) : 0; }

  void divide_into_spans(const Step& step, std::vector<Span>& spans) const {
    const int max_rows = std::max(1, kSpanQueries / queries_per_kv());
    // Joining sequences must leave every thread something to do.
    const int rows_for_two_items_each = step.input_ids.size() * num_kv_heads / (2 * step.pool.size());
    const int max_joined_rows = sliding_window ? 0 : std::min(max_rows, rows_for_two_items_each);
    spans.clear();
    for (const Chunk& chunk : step.chunks) {
      if (!spans.empty() && spans.back().rows + chunk.rows <= max_joined_rows) {
        Span& span = spans.back();
        const int32_t* table = block_table_of(step, chunk.first_row);
        const int full = std::min(step.position(span.first_row), chunk.first_position) / kBlockSize;
        const int limit = span.shared_blocks ? std::min(full, span.shared_blocks) : full;
        const int shared = std::mismatch(table, table + limit, block_table_of(step, span.first_row)).first - table;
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

  void normalise_and_rotate(const Norm& norm, const float* source, int position, float* target) const {
    norm.apply(source, head_dim, target);
    if (!rotary_table) return;
    const int half = rotary_dim / 2;
    const float* cosines = rotary_table + size_t(position) * rotary_dim;
    const float* sines = cosines + half;
    for (int dim = 0; dim < half; ++dim) {
      const float first = target[dim], second = target[half + dim];
      target[dim] = first * cosines[dim] - second * sines[dim];
      target[half + dim] = second * cosines[dim] + first * sines[dim];
    }
  }

  void rotate_and_cache(const Step& step, int row, Operand* queries, size_t head_stride) const {
    static thread_local Scratch<float> rotated_scratch;
    static thread_local Scratch<uint16_t> bf16_scratch;
    const int size = cache.padded_head_dim, position = step.position(row);
    const int block = block_table_of(step, row)[position / kBlockSize], slot = position % kBlockSize;
    float* rotated = rotated_scratch.reserve(size);
    std::fill_n(rotated, size, 0.0f);
    uint16_t* key = bf16_scratch.reserve(2 * size);
    uint16_t* value = key + size;
    std::fill(value + head_dim, value + size, 0);
    const float* source = input.row(row);
    const float query_factor = (query_scales ? scale * query_scales[position] : scale) * kLog2E;
    for (int kv_head = 0; kv_head < num_kv_heads; ++kv_head) {
      if (!shares_kv) cache.prefetch_slot(block, kv_head, slot);
      for (int query = 0; query < queries_per_kv(); ++query) {
        normalise_and_rotate(q_norm, source + (kv_head * queries_per_kv() + query) * head_dim, position, rotated);
        Operand* target = queries + kv_head * head_stride + size_t(row * queries_per_kv() + query) * size;
        for (int dim = 0; dim < size; dim += kLanes) store(target + dim, load(rotated + dim) * query_factor);
      }
      if (shares_kv) continue;
      normalise_and_rotate(k_norm, source + (num_heads + kv_head) * head_dim, position, rotated);
      for (int dim = 0; dim < size; dim += kLanes) store(key + dim, load(rotated + dim));
      v_norm.apply(source + (num_heads + num_kv_heads + kv_head) * head_dim, head_dim, value);
      cache.write_slot(block, kv_head, slot, key, value);
    }
  }

  // `next` is the span that this thread will probably take afterwards.
  void attend(const Step& step, Span span, const Span* next, int head, const Operand* head_queries) const {
    static thread_local Scratch<float> score_scratch, sum_scratch;
    static thread_local Scratch<Operand> prob_scratch;
    static thread_local Scratch<const uint32_t*> read_scratch;
    const int size = cache.padded_head_dim, per_row = queries_per_kv();
    const int num_queries = span.rows * per_row, end_row = span.first_row + span.rows;
    const int first_block = first_visible(step.position(span.first_row)) / kBlockSize;
    const auto blocks_seen_by = [&](int row) { return step.position(row) / kBlockSize + 1 - first_block; };
    int max_blocks = 0;
    for (int row = span.first_row; row < end_row; ++row) max_blocks = std::max(max_blocks, blocks_seen_by(row));
    const size_t stride = spread_stride<Operand>(max_blocks * kBlockSize);
    const Operand* queries = head_queries + size_t(span.first_row) * per_row * size;
    float* scores = score_scratch.reserve(num_queries * stride);
    Operand* probs = std::is_same_v<Operand, float> ? reinterpret_cast<Operand*>(scores)
                                                    : prob_scratch.reserve(num_queries * stride);
    float* sums = sum_scratch.reserve(num_queries * (size + 1));
    float* exp_sums = sums + num_queries * size;

    // First the blocks that all rows share, then each sequence's own. So a row's sums run in order of position.
    const uint32_t** reads = read_scratch.reserve(2 * max_blocks + kBlocksAhead);
    const auto for_each_part = [&](const auto& work) {
      const auto run_part = [&](int row, int rows, int from_block, int to_block) {
        const int blocks = to_block - from_block;
        if (blocks == 0) return;
        const int32_t* table = block_table_of(step, row) + first_block + from_block;
        for (int index = 0; index < blocks; ++index) {
          reads[index] = cache.keys(table[index], head);
          reads[blocks + index] = reads[index] + cache.values_offset();
        }
        first_keys(step, next ? *next : span, head, reads + 2 * blocks);
        work(Part{(row - span.first_row) * per_row, rows * per_row, from_block * kBlockSize, blocks, reads});
      };
      run_part(span.first_row, span.rows, 0, span.shared_blocks);
      for (int row = span.first_row, end; row < end_row; row = end) {
        end = std::min(end_row, step.chunk_of(row).first_row + step.chunk_of(row).rows);
        run_part(row, end - row, span.shared_blocks, blocks_seen_by(end - 1));
      }
    };

    for_each_part([&](const Part& part) { score(part, queries, scores, stride); });
    const int first_position = first_block * kBlockSize;
    for (int query = 0; query < num_queries; ++query) {
      const int row = span.first_row + query / per_row, position = step.position(row);
      const int columns = blocks_seen_by(row) * kBlockSize;
      float* row_scores = scores + query * stride;
      Operand* row_probs = probs + query * stride;
      std::fill(row_scores, row_scores + first_visible(position) - first_position, -kInfinity);
      std::fill(row_scores + position + 1 - first_position, row_scores + columns, -kInfinity);
      const float* sink = sinks ? sinks + head * per_row + query % per_row : nullptr;
      exp_sums[query] = exponentiate(row_scores, columns, sink, row_probs);
      std::fill(row_probs + columns, row_probs + max_blocks * kBlockSize, 0);
    }
    std::fill_n(sums, num_queries * size, 0.0f);
    for_each_part([&](const Part& part) { accumulate_values(part, probs, stride, sums); });

    for (int query = 0; query < num_queries; ++query) {
      float* target = output.row(span.first_row + query / per_row) + (head * per_row + query % per_row) * head_dim;
      const float factor = 1.0f / exp_sums[query];
      for (int dim = 0; dim < head_dim; ++dim) target[dim] = sums[query * size + dim] * factor;
    }
  }

  // Lists the keys of a span's first kBlocksAhead blocks.
  void first_keys(const Step& step, Span span, int head, const uint32_t** keys) const {
    const int position = step.position(span.first_row), first_block = first_visible(position) / kBlockSize;
    const int32_t* table = block_table_of(step, span.first_row);
    for (int index = 0; index < kBlocksAhead; ++index)
      keys[index] = cache.keys(table[std::min(first_block + index, position / kBlockSize)], head);
  }

  void score(const Part& part, const Operand* queries, float* scores, size_t stride) const {
    const int size = cache.padded_head_dim, end_query = part.first_query + part.queries;
    for (int first = 0; first < part.blocks; first += kBlocksPerPass)
      for (int query = part.first_query; query < end_query; query += kTileRows)
        cover_with_tiles(std::min(kTileRows, end_query - query), std::min(kBlocksPerPass, part.blocks - first),
                         [&]<int Rows, int Strips>(int strip) __attribute__((noinline)) {
          const uint32_t* strips[Strips];
          const char* ahead[Strips];
          UNROLL for (int index = 0; index < Strips; ++index) {
            strips[index] = part.reads[first + strip + index];
            ahead[index] = reinterpret_cast<const char*>(part.reads[first + strip + index + kBlocksAhead]);
          }
          Tile<Rows, Strips> tile;
          tile.clear();
          tile.accumulate(queries + query * size, size, strips, size / 2, ahead, 64);
          tile.write(scores + query * stride + part.first_column + (first + strip) * kBlockSize, stride);
        });
  }

  // Writes unnormalised probabilities, and returns their sum with the sink's. Blocks are aligned, so a
  // position always falls in the same lane of that sum.
  static float exponentiate(const float* scores, int columns, const float* sink, Operand* probs) {
    Vector maxima = splat(-kInfinity);
    for (int column = 0; column < columns; column += kLanes) maxima = maximum(maxima, load(scores + column));
    const float max_score = max_lane(maxima);
    const float total = sum_columns(0, columns, [&](int column, Vector sums) {
      const Vector prob = power_of_two(load(scores + column) - max_score);
      store(probs + column, prob);
      return sums + prob;
    });
    if (!sink) return total;
    return total + power_of_two(splat(std::min(*sink * kLog2E - max_score, 100.0f)))[0];
  }

  void accumulate_values(const Part& part, const Operand* probs, size_t stride, float* sums) const {
    const int size = cache.padded_head_dim, end_query = part.first_query + part.queries;
    const uint32_t* const* values = part.reads + part.blocks;
    for (int first = 0; first < part.blocks; first += kBlocksPerPass)
      for (int query = part.first_query; query < end_query; query += kTileRows)
        cover_with_tiles(std::min(kTileRows, end_query - query), size / kStripColumns,
                         [&]<int Rows, int Strips>(int strip) __attribute__((noinline)) {
          float* target = sums + query * size + strip * kStripColumns;
          const Operand* tile_probs = probs + query * stride + part.first_column;
          Tile<Rows, Strips> tile;
          tile.read(target, size);
          for (int block = first; block < std::min(part.blocks, first + kBlocksPerPass); ++block) {
            const uint32_t* strips[Strips];
            const char* ahead[Strips];
            UNROLL for (int index = 0; index < Strips; ++index) {
              const size_t offset = (strip + index) * kValueStripWords;
              strips[index] = values[block] + offset;
              ahead[index] = reinterpret_cast<const char*>(values[block + kBlocksAhead] + offset);
            }
            tile.accumulate(tile_probs + block * kBlockSize, stride, strips, kBlockSize / 2, ahead, 64);
          }
          tile.write(target, size);
        });
  }
};

}  // namespace PATH_NAMESPACE
