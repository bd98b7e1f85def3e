// The matmul with integer codes. A group's products are summed exactly, and groups are added in order.
#pragma once

#include "activation_blocks.h"
#include "group_scales.h"
#include "integer_codes.h"

namespace PATH_NAMESPACE {

// Multiplies tiles of rows by one panel.
class IntegerMatmul {
 public:
  using Element = ActivationBlock;
  static constexpr int kMaxRows = kGroupedTileRows;

  IntegerMatmul(const PackedWeight& weight, int panel, const uint32_t* next_panel, int tiles)
      : format_(*weight.format),
        codes_(reinterpret_cast<const char*>(weight.panel(panel)) + format_.codes_start),
        num_blocks_(divide_up(format_.num_inputs, kBlockInputs)),
        ahead_(next_panel, weight.panel_bytes(), format_.num_groups() + num_blocks_ * tiles * kPanelStrips / kStrips),
        groups_(format_, weight.panel(panel), ahead_) {}

  // Writes [row][column of the panel].
  void multiply(const ActivationBlock* left, size_t stride, int rows, float* sums) {
    std::fill_n(sums, rows * kPanelColumns, 0.0f);
    with_constant_rows(rows, [&]<int Rows>() {
      visit_integer_codes(format_.code_type, [&]<class Codes>() {
        for (int strip = 0; strip < kPanelStrips; strip += kStrips) add_products<Codes, Rows>(left, stride, strip, sums);
      });
    });
  }

  // One column's weights.
  void read_column(int column, int num_inputs, float* target) const {
    visit_integer_codes(format_.code_type, [&]<class Codes>() {
      const Codes codes(format_);
      const uint32_t* words = strip_codes(column / kStripColumns) + column % kStripColumns / kLanes * kLanes;
      for (int first = 0; first < num_inputs; first += 4) {
        const uint32_t* block = words + first / kBlockInputs * Codes::kBlockWords;
        const uint32_t quad = codes.values(block, first % kBlockInputs / 4)[column % kLanes];
        const size_t place = first / Codes::kGroupSize * kPanelColumns + column;
        const float offset = groups_.offsets ? groups_.offsets[place] : 0;
        for (int input = first; input < std::min(first + 4, num_inputs); ++input)
          target[input] = (int(quad >> input % 4 * 8 & 0xff) - Codes::kCentre) * groups_.scales[place] + offset;
      }
    });
  }

 private:
  static constexpr int kStrips = kVectorsPerStrip == 1 ? 2 : 1;
  static constexpr int kVectors = kStrips * kVectorsPerStrip;

  enum class Part { whole, low_half, high_half };

  template <int Rows = kMaxRows, class Visit>
  static INLINE void with_constant_rows(int rows, const Visit& visit) {
    if constexpr (Rows > 1) {
      if (rows < Rows) return with_constant_rows<Rows - 1>(rows, visit);
    }
    visit.template operator()<Rows>();
  }

  const uint32_t* strip_codes(int strip) const {
    return reinterpret_cast<const uint32_t*>(codes_ + strip * format_.strip_bytes);
  }

  template <class Codes, int Rows>
  __attribute__((noinline)) void add_products(const ActivationBlock* left, size_t stride, int strip, float* sums) {
    const Codes codes(format_);
    const uint32_t* block = strip_codes(strip);
    const size_t strip_words = format_.strip_bytes / 4;
    const float* scales = groups_.scales + strip * kStripColumns;
    const ptrdiff_t scales_to_offsets = groups_.offsets ? groups_.offsets - groups_.scales : 0;
    float* totals = sums + strip * kStripColumns;
    Prefetcher ahead = ahead_;
    for (int remaining = format_.num_groups(); remaining > 0; ++left, block += Codes::kBlockWords) {
      ahead.advance();
      UNROLL for (int group = 0; group < kBlockInputs / Codes::kGroupSize; ++group) {
        if (remaining-- == 0) break;
        Words products[Rows][kVectors];
        [[maybe_unused]] Integers high_sums[Rows][kVectors];
        if constexpr (Codes::kInHalves) {
          sum_group<Part::high_half>(codes, block, strip_words, left, stride, group, products);
          UNROLL for (int row = 0; row < Rows; ++row)
            UNROLL for (int index = 0; index < kVectors; ++index)
              high_sums[row][index] = finish_bytes<16>(products[row][index]);
        }
        sum_group<Codes::kInHalves ? Part::low_half : Part::whole>(codes, block, strip_words, left, stride, group, products);
        // Otherwise the compiler keeps an address for each total, and runs out of registers.
        asm("" : "+r"(totals));
        const auto add_to_totals = [&](auto has_offsets) __attribute__((always_inline)) {
          UNROLL for (int row = 0; row < Rows; ++row) {
            const ActivationBlock& activations = left[row * stride];
            const Vector row_scale = splat(activations.scale), row_sum = splat(activations.sums[group]);
            UNROLL for (int index = 0; index < kVectors; ++index) {
              Integers sum = finish_bytes(products[row][index]);
              if constexpr (Codes::kInHalves) sum += high_sums[row][index];
              float* const place = totals + row * kPanelColumns + index * kLanes;
              Vector total = multiply_add(to_float(sum), load(scales + index * kLanes) * row_scale, load(place));
              if (has_offsets) total = multiply_add(load(scales + scales_to_offsets + index * kLanes), row_sum, total);
              store(place, total);
            }
          }
        };
        scales_to_offsets ? add_to_totals(std::true_type{}) : add_to_totals(std::false_type{});
        scales += kPanelColumns;
      }
    }
    ahead_ = ahead;
  }

  template <Part Which, class Codes, int Rows>
  static INLINE void sum_group(const Codes& codes, const uint32_t* block, size_t strip_words, const ActivationBlock* left,
                               size_t stride, int group, Words (&products)[Rows][kVectors]) {
    UNROLL for (int row = 0; row < Rows; ++row)
      UNROLL for (int index = 0; index < kVectors; ++index)
        products[row][index] = Words{} + (Which == Part::low_half ? 0 : left[row * stride].starting_words[group]);
    constexpr int kQuads = Codes::kGroupSize / 4;
    UNROLL for (int quad = group * kQuads; quad < (group + 1) * kQuads; ++quad) {
      // Loading a line again is free; keeping it for its next quad would spill a sum.
      if constexpr (Rows > 2) asm volatile("" ::: "memory");
      Words right[kVectors];
      UNROLL for (int index = 0; index < kVectors; ++index) {
        const Words values = codes.values(block + index / kVectorsPerStrip * strip_words + index % kVectorsPerStrip * kLanes, quad);
        right[index] = Which == Part::whole ? values : (Which == Part::high_half ? values >> 4 : values) & 0x0f0f0f0fu;
        if constexpr (kCodesAreSigned) right[index] = subtract_from_bytes(right[index], Codes::kCentre);
      }
      UNROLL for (int row = 0; row < Rows; ++row) {
        const Words activations = Words{} + load<uint32_t>(left[row * stride].values + 4 * quad);
        UNROLL for (int index = 0; index < kVectors; ++index)
          accumulate_bytes(products[row][index], right[index], activations);
      }
    }
  }

  const GroupedFormat& format_;
  const char* codes_;
  int num_blocks_;
  Prefetcher ahead_;
  GroupScales groups_;
};

}  // namespace PATH_NAMESPACE
