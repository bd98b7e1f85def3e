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
        num_groups_(format_.num_groups()),
        // Several tiles share the decoding of all scales. One alone keeps a few in the level 1 cache.
        groups_per_pass_(tiles > 1 ? num_groups_ : 16),
        ahead_(next_panel, weight.panel_bytes(),
               num_groups_ + divide_up(format_.num_inputs, kBlockInputs) * tiles * kPanelStrips),
        groups_(format_, weight.panel(panel), groups_per_pass_) {}

  // Writes [row][column of the panel].
  void multiply(const ActivationBlock* left, size_t stride, int rows, float* sums) {
    std::fill_n(sums, rows * kPanelColumns, 0.0f);
    with_constant_rows(rows, [&]<int Rows>() {
      visit_integer_codes(format_.code_type, [&]<class Codes>() {
        for_each_pass([&](int first_group, int groups) {
          const int first_block = first_group * Codes::kGroupSize / kBlockInputs;
          for (int strip = 0; strip < kPanelStrips; strip += strips_for(Rows)) {
            const uint32_t* codes = strip_codes(strip) + first_block * Codes::kBlockWords;
            add_products<Codes, Rows>(left + first_block, stride, codes, strip * kStripColumns, groups, sums);
          }
        });
      });
    });
  }

  // One column's weights.
  void read_column(int column, int num_inputs, float* target) {
    visit_integer_codes(format_.code_type, [&]<class Codes>() {
      const Codes codes(format_);
      const uint32_t* words = strip_codes(column / kStripColumns) + column % kStripColumns / kLanes * kLanes;
      for_each_pass([&](int first_group, int groups) {
        const int end = std::min((first_group + groups) * Codes::kGroupSize, num_inputs);
        for (int first = first_group * Codes::kGroupSize; first < end; first += 4) {
          const uint32_t* block = words + first / kBlockInputs * Codes::kBlockWords;
          const uint32_t quad = codes.values(block, first % kBlockInputs / 4)[column % kLanes];
          const size_t place = (first / Codes::kGroupSize - first_group) * kPanelColumns + column;
          const float offset = groups_.offsets ? groups_.offsets[place] : 0;
          for (int input = first; input < std::min(first + 4, end); ++input)
            target[input] = (int(quad >> input % 4 * 8 & 0xff) - Codes::kCentre) * groups_.scales[place] + offset;
        }
      });
    });
  }

 private:
  enum class Part { whole, low_half, high_half };

  // Few rows leave registers for more columns.
  static constexpr int strips_for(int rows) {
    if (kMaxRows < kTileRows) return kLanes == 16 ? 2 : 1;
    const int fitting = kTileSums * 2 / 3 / (rows * kVectorsPerStrip);
    return fitting >= 4 ? 4 : fitting >= 2 ? 2 : 1;
  }

  template <int Rows = kMaxRows, class Visit>
  static INLINE void with_constant_rows(int rows, const Visit& visit) {
    if constexpr (Rows > 1) {
      if (rows < Rows) return with_constant_rows<Rows - 1>(rows, visit);
    }
    visit.template operator()<Rows>();
  }

  // Otherwise it works out each address that a loop derives from this one, and runs out of registers.
  template <class Pointer>
  static INLINE void hide_from_compiler(Pointer& pointer) {
    Pointer hidden = pointer;
    asm volatile("" : "+r"(hidden));
    pointer = hidden;
  }

  const uint32_t* strip_codes(int strip) const {
    return reinterpret_cast<const uint32_t*>(codes_ + strip * format_.strip_bytes);
  }

  // Calls work(first group, groups), with their scales in groups_.
  template <class Work>
  INLINE void for_each_pass(const Work& work) {
    for (int first = 0; first < num_groups_; first += groups_per_pass_) {
      const int groups = std::min(groups_per_pass_, num_groups_ - first);
      if (num_decoded_ == first) {
        groups_.decode_next(groups, ahead_);
        num_decoded_ += groups;
      }
      work(first, groups);
    }
  }

  template <class Codes, int Rows>
  __attribute__((noinline)) void add_products(const ActivationBlock* left, size_t stride, const uint32_t* first_block,
                                              int first_column, int groups, float* sums) {
    constexpr int kStrips = strips_for(Rows), kVectors = kStrips * kVectorsPerStrip;
    const Codes codes(format_);
    const uint32_t* blocks[kStrips];
    UNROLL for (int strip = 0; strip < kStrips; ++strip) blocks[strip] = first_block + strip * format_.strip_bytes / 4;
    const float* scales = groups_.scales + first_column;
    const ptrdiff_t scales_to_offsets = groups_.offsets ? groups_.offsets - groups_.scales : 0;
    float* totals = sums + first_column;
    Prefetcher ahead = ahead_;
    for (; groups > 0; ++left) {
      UNROLL for (int strip = 0; strip < kStrips; ++strip) ahead.advance();
      UNROLL for (int group = 0; group < kBlockInputs / Codes::kGroupSize; ++group) {
        if (groups-- == 0) break;
        Words products[Rows][kVectors];
        [[maybe_unused]] Integers high_sums[Rows][kVectors];
        if constexpr (Codes::kInHalves) {
          sum_group<Part::high_half>(codes, blocks, left, stride, group, products);
          UNROLL for (int row = 0; row < Rows; ++row)
            UNROLL for (int index = 0; index < kVectors; ++index)
              high_sums[row][index] = finish_bytes<16>(products[row][index]);
        }
        constexpr Part kRest = Codes::kInHalves ? Part::low_half : Part::whole;
        sum_group<kRest>(codes, blocks, left, stride, group, products);

        hide_from_compiler(totals);
        hide_from_compiler(scales);
        const float* offsets = scales + scales_to_offsets;
        hide_from_compiler(offsets);
        const auto add_to_totals = [&](auto has_offsets) __attribute__((always_inline)) {
          UNROLL for (int row = 0; row < Rows; ++row) {
            const ActivationBlock& activations = left[row * stride];
            const Vector row_scale = splat(activations.scale), row_sum = splat(activations.sums[group]);
            UNROLL for (int index = 0; index < kVectors; ++index) {
              Integers sum = finish_bytes(products[row][index]);
              if constexpr (Codes::kInHalves) sum += high_sums[row][index];
              float* const place = totals + row * kPanelColumns + index * kLanes;
              Vector total = multiply_add(to_float(sum), load(scales + index * kLanes) * row_scale, load(place));
              if (has_offsets) total = multiply_add(load(offsets + index * kLanes), row_sum, total);
              store(place, total);
            }
          }
        };
        scales_to_offsets ? add_to_totals(std::true_type{}) : add_to_totals(std::false_type{});
        scales += kPanelColumns;
      }
      UNROLL for (int strip = 0; strip < kStrips; ++strip) hide_from_compiler(blocks[strip] += Codes::kBlockWords);
    }
    ahead_ = ahead;
  }

  template <Part Which, class Codes, int Rows, int Vectors>
  static INLINE void sum_group(const Codes& codes, const uint32_t* const* blocks, const ActivationBlock* left,
                               size_t stride, int group, Words (&products)[Rows][Vectors]) {
    UNROLL for (int row = 0; row < Rows; ++row)
      UNROLL for (int index = 0; index < Vectors; ++index)
        products[row][index] = Words{} + (Which == Part::low_half ? 0 : left[row * stride].starting_words[group]);
    constexpr int kQuads = Codes::kGroupSize / 4;
    UNROLL for (int quad = group * kQuads; quad < (group + 1) * kQuads; ++quad) {
      const auto activations_of = [&](int row) __attribute__((always_inline)) {
        return Words{} + load<uint32_t>(left[row * stride].values + 4 * quad);
      };
      const auto codes_of = [&](int index) __attribute__((always_inline)) {
        const Words values = codes.values(blocks[index / kVectorsPerStrip] + index % kVectorsPerStrip * kLanes, quad);
        if constexpr (kCodesAreSigned) return subtract_from_bytes(values, Codes::kCentre);
        return Which == Part::whole ? values : (Which == Part::high_half ? values >> 4 : values) & 0x0f0f0f0fu;
      };
      // Loading a line again is free; keeping it for its next quad would spill a sum.
      asm volatile("" ::: "memory");
      // The shorter side of the tile stays in registers while the longer one passes through.
      if constexpr (Rows < Vectors) {
        Words held[Rows];
        UNROLL for (int row = 0; row < Rows; ++row) held[row] = activations_of(row);
        UNROLL for (int index = 0; index < Vectors; ++index) {
          const Words right = codes_of(index);
          UNROLL for (int row = 0; row < Rows; ++row) accumulate_bytes(products[row][index], right, held[row]);
        }
      } else {
        Words held[Vectors];
        UNROLL for (int index = 0; index < Vectors; ++index) held[index] = codes_of(index);
        UNROLL for (int row = 0; row < Rows; ++row) {
          const Words activations = activations_of(row);
          UNROLL for (int index = 0; index < Vectors; ++index)
            accumulate_bytes(products[row][index], held[index], activations);
        }
      }
    }
  }

  const GroupedFormat& format_;
  const char* codes_;
  int num_groups_, groups_per_pass_, num_decoded_ = 0;
  Prefetcher ahead_;
  GroupScales groups_;
};

}  // namespace PATH_NAMESPACE
