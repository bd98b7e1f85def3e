// The matmul with FP8 or float16 codes. They are widened exactly, and activations stay in float32.
//
// A strip's codes are [input][column].
#pragma once

#include "group_scales.h"

namespace PATH_NAMESPACE {

template <CodeType Type>
struct FloatCodes {
  static constexpr int kBytes = Type == CodeType::float16 ? 2 : 1;
  static constexpr float kFactor = Type == CodeType::float8_e4m3 ? kE4m3Factor : 1;

  // Of kLanes columns, divided by kFactor.
  static INLINE Vector values(const char* strip, size_t input, int column) {
    const char* source = strip + (input * kStripColumns + column) * kBytes;
    if constexpr (Type == CodeType::float8_e4m3) return load_e4m3_over_factor(source);
    if constexpr (Type == CodeType::float8_e5m2) return widen_float16(load_bytes_as_halves(source) << 8);
    return widen_float16(load<Halves>(source));
  }
};

// Multiplies tiles of rows by one panel.
class FloatMatmul {
 public:
  using Element = float;
  static constexpr int kMaxRows = kGroupedTileRows;

  FloatMatmul(const PackedWeight& weight, int panel, const uint32_t* next_panel, int tiles)
      : format_(*weight.format),
        codes_(reinterpret_cast<const char*>(weight.panel(panel)) + format_.codes_start),
        ahead_(next_panel, weight.panel_bytes(),
               format_.num_groups() + divide_up(format_.num_inputs, kInputsPerTurn) * kPanelStrips * tiles),
        groups_(format_, weight.panel(panel), format_.num_groups()) {
    groups_.decode_next(format_.num_groups(), ahead_);
  }

  // Writes [row][column of the panel].
  void multiply(const float* left, size_t stride, int rows, float* sums) {
    std::fill_n(sums, rows * kPanelColumns, 0.0f);
    visit_codes([&]<class Codes>() {
      cover_with_tiles<kMaxRows>(rows, kPanelStrips, [&]<int Rows, int Strips>(int strip) __attribute__((noinline)) {
        for (int group = 0; group < format_.num_groups(); ++group)
          add_group<Codes, Rows, Strips>(left, stride, strip, group, sums);
      });
    });
  }

  // One column's weights.
  void read_column(int column, int num_inputs, float* target) const {
    visit_codes([&]<class Codes>() {
      const char* strip = codes_ + column / kStripColumns * format_.strip_bytes;
      for (int input = 0; input < num_inputs; ++input) {
        const float value = Codes::values(strip, input, column % kStripColumns / kLanes * kLanes)[column % kLanes];
        target[input] = value * Codes::kFactor * groups_.scales[input / format_.group_size * kPanelColumns + column];
      }
    });
  }

 private:
  static constexpr int kInputsPerTurn = 16;

  template <class Visit>
  INLINE void visit_codes(const Visit& visit) const {
    using enum CodeType;
    if (format_.code_type == float8_e4m3) return visit.template operator()<FloatCodes<float8_e4m3>>();
    if (format_.code_type == float8_e5m2) return visit.template operator()<FloatCodes<float8_e5m2>>();
    visit.template operator()<FloatCodes<float16>>();
  }

  template <class Codes, int Rows, int Strips>
  INLINE void add_group(const float* left, size_t stride, int strip, int group, float* sums) {
    constexpr int kVectors = Strips * kVectorsPerStrip;
    const size_t strip_bytes = format_.strip_bytes;
    const char* const codes = codes_ + strip * strip_bytes;
    const auto right = [&](size_t input, int index) __attribute__((always_inline)) {
      return Codes::values(codes + index / kVectorsPerStrip * strip_bytes, input, index % kVectorsPerStrip * kLanes);
    };
    Vector products[Rows][kVectors] = {};
    const size_t end = std::min((group + 1) * format_.group_size, format_.num_inputs);
    for (size_t input = group * format_.group_size; input < end;) {
      for (int turn = 0; turn < Strips; ++turn) ahead_.advance();
      for (const size_t turn_end = std::min(input + kInputsPerTurn, end); input < turn_end; ++input) {
        // The shorter side of the tile stays in registers while the longer one passes through.
        if constexpr (Rows < kVectors) {
          Vector held[Rows];
          UNROLL for (int row = 0; row < Rows; ++row) held[row] = splat(left[row * stride + input]);
          UNROLL for (int index = 0; index < kVectors; ++index) {
            const Vector weights = right(input, index);
            UNROLL for (int row = 0; row < Rows; ++row)
              products[row][index] = multiply_add_in_place(held[row], weights, products[row][index]);
          }
        } else {
          Vector held[kVectors];
          UNROLL for (int index = 0; index < kVectors; ++index) held[index] = right(input, index);
          UNROLL for (int row = 0; row < Rows; ++row) {
            const Vector value = splat(left[row * stride + input]);
            UNROLL for (int index = 0; index < kVectors; ++index)
              products[row][index] = multiply_add_in_place(value, held[index], products[row][index]);
          }
        }
      }
    }
    const float* scales = groups_.scales + group * kPanelColumns + strip * kStripColumns;
    UNROLL for (int row = 0; row < Rows; ++row)
      UNROLL for (int index = 0; index < kVectors; ++index) {
        float* total = sums + row * kPanelColumns + strip * kStripColumns + index * kLanes;
        store(total, multiply_add(products[row][index] * Codes::kFactor, load(scales + index * kLanes), load(total)));
      }
  }

  const GroupedFormat& format_;
  const char* codes_;
  Prefetcher ahead_;
  GroupScales groups_;
};

}  // namespace PATH_NAMESPACE
