// Rotary positions, the cache write and paged attention, for prefill and decode alike.
//
// A block of the cache holds 16 tokens, in the strips that the product kernel reads: keys as
// [pair of dimensions][token], then values as [16 dimensions][pair of tokens][dimension].
// A row's scores are all computed before its softmax, and every sum runs in order of absolute
// position. Masked slots add exact zeros, because the cache never holds a non-finite value.
#pragma once

#include "norm.h"
#include "step.h"
#include "tile.h"

namespace PATH_NAMESPACE {

constexpr int kBlockTokens = kStripColumns;
// Neighbouring blocks of one head lie together, which suits both prefetchers and cache sets.
constexpr int kBlocksPerGroup = 16;

struct Attention {
  Matrix input;  // Each row holds all query heads, then all key heads, then all value heads.
  int query_heads, kv_heads, head_size;
  int window;  // 0 for none.
  float scale;
  Norm query_norm, key_norm;
  const float* rotary;  // [position][cosines, then sines], or none.
  int rotary_size;
  uint32_t* cache;  // This layer's part of [group][layer][head][block in group][keys, values].
  size_t group_words;
  Matrix output;

  void run(const Step& step) const {
    if (kv_heads == 0) return;
    static thread_local Scratch<Operand> scratch;
    static thread_local std::vector<Span> span_list;
    const int rows = step.tokens.size();
    // Queries are regrouped by KV head, so that all rows that read one head are adjacent.
    const size_t head_stride = size_t(rows) * group() * padded_size();
    Operand* queries = scratch.reserve(kv_heads * head_stride);
    step.for_each_row(rows, [&](int row) { prepare_row(step, row, queries, head_stride); });

    std::vector<Span>& spans = span_list;
    divide_into_spans(step, spans);
    step.pool.run(kv_heads * spans.size(), [&](int item) {
      const int head = item / spans.size();
      attend(step, spans[item % spans.size()], head, queries + head * head_stride);
    });
  }

 private:
  static constexpr int kSpanQueries = 24;
  static constexpr int kBlocksPerPass = 8;  // Stays in the level 1 cache for all of a span's tiles.
  static constexpr int kValueStripWords = kBlockTokens / 2 * kStripColumns;

  // Rows that are attended together: of one sequence, or of several that begin with the same blocks.
  struct Span {
    int first_row, rows, shared_blocks;
  };

  void divide_into_spans(const Step& step, std::vector<Span>& spans) const {
    const int most = std::max(1, kSpanQueries / group());
    // Joining sequences must leave every thread something to do.
    const int most_joined = window ? 0 : std::min<int>(most, step.tokens.size() * kv_heads / (2 * step.pool.size()));
    spans.clear();
    for (const Chunk& chunk : step.chunks) {
      if (!spans.empty() && spans.back().rows + chunk.rows <= most_joined) {
        Span& span = spans.back();
        const int32_t* own = step.table_of(chunk.first_row);
        const int full = std::min(step.position(span.first_row), chunk.first_position) / kBlockTokens;
        const int limit = span.shared_blocks ? std::min(full, span.shared_blocks) : full;
        const int shared = std::mismatch(own, own + limit, step.table_of(span.first_row)).first - own;
        if (2 * shared > std::max(span.shared_blocks, 1)) {
          span = {span.first_row, span.rows + chunk.rows, shared};
          continue;
        }
      }
      for (int done = 0; done < chunk.rows; done += most)
        spans.push_back({chunk.first_row + done, std::min(most, chunk.rows - done), 0});
    }
  }

  int group() const { return query_heads / kv_heads; }
  int padded_size() const { return round_up(head_size, kStripColumns); }
  size_t half_block_words() const { return padded_size() * kBlockTokens / 2; }

  uint32_t* keys(int block, int head) const {
    return cache + block / kBlocksPerGroup * group_words +
           (head * kBlocksPerGroup + block % kBlocksPerGroup) * 2 * half_block_words();
  }

  void normalise_and_rotate(const Norm& norm, const float* source, int position, float* target) const {
    norm.apply(source, head_size, target);
    if (!rotary) return;
    const int half = rotary_size / 2;
    const float* cosines = rotary + size_t(position) * rotary_size;
    for (int index = 0; index < half; ++index) {
      const float first = target[index], second = target[half + index];
      target[index] = first * cosines[index] - second * cosines[half + index];
      target[half + index] = second * cosines[index] + first * cosines[half + index];
    }
  }

  void prepare_row(const Step& step, int row, Operand* queries, size_t head_stride) const {
    static thread_local Scratch<float> scratch;
    static thread_local Scratch<uint16_t> narrow_scratch;
    const int size = padded_size(), position = step.position(row);
    float* wide = scratch.reserve(size);
    std::fill_n(wide, size, 0.0f);
    const float* source = input.row(row);
    for (int head = 0; head < query_heads; ++head) {
      normalise_and_rotate(query_norm, source + head * head_size, position, wide);
      Operand* target = queries + head / group() * head_stride + size_t(row * group() + head % group()) * size;
      for (int index = 0; index < size; index += kLanes) store(target + index, load(wide + index) * (scale * kLog2E));
    }
    const int block = step.table_of(row)[position / kBlockTokens];
    uint16_t* key = narrow_scratch.reserve(2 * size);
    uint16_t* value = key + size;
    for (int head = 0; head < kv_heads; ++head) {
      normalise_and_rotate(key_norm, source + (query_heads + head) * head_size, position, wide);
      for (int index = 0; index < size; index += kLanes) {
        store(key + index, load(wide + index));
        store(value + index, load_masked(source + (query_heads + kv_heads + head) * head_size, index, head_size, 0));
      }
      write_slot(keys(block, head), position % kBlockTokens, key, value);
    }
  }

  void write_slot(uint32_t* block, int slot, uint16_t* key, uint16_t* value) const {
    const int size = padded_size();
    int broken = 0;
    for (int index = 0; index < size; ++index) broken |= (value[index] & 0x7f80) == 0x7f80;
    if (broken) {
      // Moved to the key, the fault reaches exactly the rows that may see this token.
      std::fill_n(value, size, 0);
      key[0] = 0x7fc0;
    }
    for (int pair = 0; pair < size / 2; ++pair) block[pair * kBlockTokens + slot] = load<uint32_t>(key + 2 * pair);
    char* values = reinterpret_cast<char*>(block + half_block_words() + slot / 2 * kStripColumns) + slot % 2 * 2;
    for (int index = 0; index < size; ++index)
      std::memcpy(values + 4 * (index / kStripColumns * kValueStripWords + index % kStripColumns), value + index, 2);
  }

  int first_visible(int position) const { return window ? std::max(0, position + 1 - window) : 0; }

  void attend(const Step& step, Span span, int head, const Operand* head_queries) const {
    static thread_local Scratch<float> score_scratch, sum_scratch;
    static thread_local Scratch<Operand> weight_scratch;
    static thread_local Scratch<const uint32_t*> block_scratch;
    const int size = padded_size(), count = span.rows * group(), end_row = span.first_row + span.rows;
    const int first_block = first_visible(step.position(span.first_row)) / kBlockTokens;
    const int origin = first_block * kBlockTokens, shared = span.shared_blocks;
    const auto blocks_to = [&](int row) { return step.position(row) / kBlockTokens + 1 - first_block; };
    int most_blocks = 0;
    for (int row = span.first_row; row < end_row; ++row) most_blocks = std::max(most_blocks, blocks_to(row));
    const size_t stride = spread_stride<Operand>(most_blocks * kBlockTokens);
    const Operand* queries = head_queries + size_t(span.first_row) * group() * size;
    float* scores = score_scratch.reserve(count * stride);
    Operand* weights = std::is_same_v<Operand, float> ? reinterpret_cast<Operand*>(scores)
                                                      : weight_scratch.reserve(count * stride);
    float* sums = sum_scratch.reserve(count * (size + 1));
    float* totals = sums + count * size;

    // Calls work(first query, queries, first column, blocks, block count) for what all rows share, then
    // for each sequence's own blocks. A row's sums thus still run in order of position.
    const uint32_t** blocks = block_scratch.reserve(most_blocks);
    const auto for_each_part = [&](const auto& work) {
      const auto part = [&](int row, int rows, int from, int to) {
        const int32_t* table = step.table_of(row) + first_block;
        for (int index = from; index < to; ++index) blocks[index - from] = keys(table[index], head);
        work((row - span.first_row) * group(), rows * group(), from * kBlockTokens, blocks, to - from);
      };
      part(span.first_row, span.rows, 0, shared);
      for (int row = span.first_row, end; row < end_row; row = end) {
        end = std::min(end_row, step.chunk_of(row).first_row + step.chunk_of(row).rows);
        part(row, end - row, shared, blocks_to(end - 1));
      }
    };

    for_each_part([&](int query, int queries_here, int column, const uint32_t* const* own, int own_count) {
      score(queries + query * size, queries_here, own, own_count, scores + query * stride + column, stride);
    });
    for (int query = 0; query < count; ++query) {
      const int row = span.first_row + query / group(), position = step.position(row);
      const int columns = blocks_to(row) * kBlockTokens;
      float* own = scores + query * stride;
      std::fill(own, own + first_visible(position) - origin, -kInfinity);
      std::fill(own + position + 1 - origin, own + columns, -kInfinity);
      totals[query] = exponentiate(own, columns, weights + query * stride);
      std::fill(weights + query * stride + columns, weights + query * stride + most_blocks * kBlockTokens, 0);
    }
    std::fill_n(sums, count * size, 0.0f);
    for_each_part([&](int query, int queries_here, int column, const uint32_t* const* own, int own_count) {
      weigh_values(weights + query * stride + column, stride, queries_here, own, own_count, sums + query * size);
    });

    for (int query = 0; query < count; ++query) {
      float* target = output.row(span.first_row + query / group()) + (head * group() + query % group()) * head_size;
      const float factor = 1.0f / totals[query];
      for (int index = 0; index < head_size; ++index) target[index] = sums[query * size + index] * factor;
    }
  }

  void score(const Operand* queries, int count, const uint32_t* const* blocks, int block_count, float* scores,
             size_t stride) const {
    const int size = padded_size();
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
          tile.write(scores + query * stride + (first + strip) * kBlockTokens, stride);
        });
  }

  // Returns the sum of the weights. Lanes are tied to absolute positions, as blocks are aligned.
  static float exponentiate(const float* scores, int columns, Operand* weights) {
    Vector peaks = splat(-kInfinity), total{};
    for (int column = 0; column < columns; column += kLanes) peaks = maximum(peaks, load(scores + column));
    const float peak = largest_lane(peaks);
    for (int column = 0; column < columns; column += kLanes) {
      const Vector weight = power_of_two(load(scores + column) - peak);
      total += weight;
      store(weights + column, weight);
    }
    return sum_lanes(total);
  }

  void weigh_values(const Operand* weights, size_t stride, int count, const uint32_t* const* blocks,
                    int block_count, float* sums) const {
    const int size = padded_size();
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
            tile.accumulate(weights + query * stride + block * kBlockTokens, stride, strips, kBlockTokens / 2, ahead, 64);
          }
          tile.write(target, size);
        });
  }
};

}  // namespace PATH_NAMESPACE
