// Weights as packing.py and grouped_packing.py lay them out.
#pragma once

#include <array>
#include <vector>

#include "tile.h"

namespace PATH_NAMESPACE {

constexpr int kPanelStrips = 4;
constexpr int kPanelColumns = kPanelStrips * kStripColumns;
// Integer codes come in blocks of this many inputs. Each block of a row of activations has its own scale.
constexpr int kBlockInputs = 32;

// Each number of rows has a kernel for each type of code. Paths in plain C++ have few, to compile quickly.
#if defined(HAS_AVX512) || defined(HAS_AVX2) || defined(PATH_NEON)
constexpr int kGroupedTileRows = kTileRows;
#else
constexpr int kGroupedTileRows = 2;
#endif

// How a grouped weight's codes are stored and multiplied. `by16` has two scales in a block.
enum class CodeType {
  int2_by16, int3_by16, int4, int4_by16, int5, int6_by16, int8, int8_by16,
  small_table, small_table_by16,  // 4-bit indices of values from -16 to 15.
  table,                          // The same, from -128 to 127.
  float8_e4m3, float8_e5m2, float16,
};

enum class NumberType { uint4, uint8, int8, float8_e4m3, float16, bfloat16, float32 };

// One level of scales, offsets or zero points: [group][column of the panel], from a panel's byte `start`.
struct Level {
  NumberType type;
  int group_size;
  size_t start;
};

// A GroupedWeight of layers/grouped_weight.py. Each panel has its levels, and then each strip's codes.
struct GroupedFormat {
  CodeType code_type;
  int num_inputs;
  // The inputs that are summed before a scale is applied. It divides every level's group size.
  int group_size;
  std::vector<Level> scales, offsets, zero_points;
  // Kernels subtract this from each code, which keeps their sums small. Offsets make up the difference.
  int centre;
  int zero_point;
  std::array<uint8_t, 16> table;  // With `centre` added.
  const int32_t* input_order;
  size_t codes_start, strip_bytes;

  bool has_float_codes() const { return code_type >= CodeType::float8_e4m3; }
  bool has_offsets() const { return !offsets.empty() || !zero_points.empty() || zero_point != centre; }
  int num_groups() const { return divide_up(num_inputs, group_size); }
};

// Padded with zeros to whole panels. Without a `format` it is [strip][cache line][16 words], and a line
// holds a pair of inputs in bf16, or two pairs in int8.
struct PackedWeight {
  const uint32_t* words;
  int lines;
  int panels;
  const float* scales;  // Of each column, when the weights are int8.
  const float* bias;
  const GroupedFormat* format;

  const uint32_t* strip(int index) const { return words + size_t(index) * lines * kStripColumns; }
  const uint32_t* panel(int index) const { return strip(index * kPanelStrips); }
  size_t panel_bytes() const { return size_t(lines) * kPanelStrips * 64; }
};

// Cache lines that will soon be needed.
struct Lines {
  const uint32_t* first;
  int count;
};

// Asks for memory a little at a time, so that it is never idle while a core computes.
class Prefetcher {
 public:
  // Spreads `bytes` over `turns` calls of `advance`.
  Prefetcher(const void* first, size_t bytes, size_t turns)
      : next_(static_cast<const char*>(first)),
        stream_bytes_(bytes / kStreams),
        step_((stream_bytes_ + turns - 1) / turns) {}

  INLINE void advance() {
    size_t offset = 0;
    do {
      UNROLL for (int stream = 0; stream < kStreams; ++stream)
        __builtin_prefetch(next_ + stream * stream_bytes_ + offset, 0, 2);
    } while ((offset += 64) < step_);
    next_ += step_;
  }

 private:
  // The processor's own prefetcher follows each, so several keep more lines on their way than one.
  static constexpr int kStreams = 4;

  const char* next_;
  size_t stream_bytes_, step_;
};

}  // namespace PATH_NAMESPACE
