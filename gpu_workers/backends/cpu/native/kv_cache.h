// The KV cache's layout: [slab][layer][KV head][block in slab][keys, values], in bf16.
//
// Within a block, both are in the strips that the matmul kernel reads: keys as [pair of dimensions][token],
// and values as [16 dimensions][pair of tokens][dimension].
#pragma once

#include "tile.h"

namespace PATH_NAMESPACE {

constexpr int kBlockSize = kStripColumns;
// A slab has this many neighbouring blocks of each head side by side, which suits prefetchers and cache sets.
constexpr int kBlocksPerSlab = 16;
constexpr int kValueStripWords = kBlockSize / 2 * kStripColumns;

// One layer's part of the cache.
struct KvCache {
  uint32_t* words;
  size_t slab_words;
  int padded_head_dim;

  // How far a block's values lie after its keys.
  size_t values_offset() const { return padded_head_dim * kBlockSize / 2; }

  uint32_t* keys(int block, int head) const {
    const size_t within_slab = head * kBlocksPerSlab + block % kBlocksPerSlab;
    return words + block / kBlocksPerSlab * slab_words + within_slab * 2 * values_offset();
  }

  // A token's key has a word in every line of its block's keys, and stores would wait for each in turn.
  void prefetch_slot(int block, int head, int slot) const {
    const uint32_t* lines = keys(block, head);
    for (int pair = 0; pair < padded_head_dim / 2; ++pair) __builtin_prefetch(lines + pair * kBlockSize, 1);
    lines += values_offset() + slot / 2 * kStripColumns;
    for (int strip = 0; strip < padded_head_dim / kStripColumns; ++strip)
      __builtin_prefetch(lines + strip * kValueStripWords, 1);
  }

  void write_slot(int block, int head, int slot, uint16_t* key, uint16_t* value) const {
    int not_finite = 0;
    for (int dim = 0; dim < padded_head_dim; ++dim) not_finite |= (value[dim] & 0x7f80) == 0x7f80;
    if (not_finite) {
      // Zero times NaN is NaN, so a masked slot's value must be finite. A NaN key in its place
      // spoils exactly the rows that may see this token.
      std::fill_n(value, padded_head_dim, 0);
      key[0] = 0x7fc0;
    }
    uint32_t* key_words = keys(block, head);
    for (int pair = 0; pair < padded_head_dim / 2; ++pair)
      key_words[pair * kBlockSize + slot] = load<uint32_t>(key + 2 * pair);
    // Only this token's half of each word: another thread may be writing its neighbour's.
    char* halves = reinterpret_cast<char*>(key_words + values_offset() + slot / 2 * kStripColumns) + slot % 2 * 2;
    for (int strip = 0; strip < padded_head_dim / kStripColumns; ++strip)
      UNROLL for (int column = 0; column < kStripColumns; ++column)
        std::memcpy(halves + 4 * (strip * kValueStripWords + column), value + strip * kStripColumns + column, 2);
  }
};

}  // namespace PATH_NAMESPACE
