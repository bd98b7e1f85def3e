// Turns the levels of a panel of a grouped weight into a float scale and offset for each group and column.
#pragma once

#include "packed_weight.h"
#include "step.h"

namespace PATH_NAMESPACE {

template <class Byte>
INLINE Integers load_bytes_as_integers(const void* source) {
#if defined(HAS_AVX512)
  const __m128i bytes = load<__m128i>(source);
  return (Integers)(std::is_signed_v<Byte> ? _mm512_cvtepi8_epi32(bytes) : _mm512_cvtepu8_epi32(bytes));
#elif defined(HAS_AVX2)
  const __m128i bytes = _mm_loadl_epi64(static_cast<const __m128i*>(source));
  return (Integers)(std::is_signed_v<Byte> ? _mm256_cvtepi8_epi32(bytes) : _mm256_cvtepu8_epi32(bytes));
#else
  Integers numbers;
  UNROLL for (int lane = 0; lane < kLanes; ++lane) numbers[lane] = static_cast<const Byte*>(source)[lane];
  return numbers;
#endif
}

// Each byte, with its sign extended.
INLINE Halves load_bytes_as_halves(const void* source) {
#if defined(HAS_AVX512)
  return (Halves)_mm256_cvtepi8_epi16(load<__m128i>(source));
#elif defined(HAS_AVX2)
  return (Halves)_mm_cvtepi8_epi16(_mm_loadl_epi64(static_cast<const __m128i*>(source)));
#else
  using Bytes = int8_t __attribute__((vector_size(kLanes)));
  return __builtin_convertvector(load<Bytes>(source), Halves);
#endif
}

// An e4m3 number's bits, moved into those of a float16, mean this many times less.
constexpr float kE4m3Factor = 256;

INLINE Vector load_e4m3_over_factor(const void* source) {
  return widen_float16(load_bytes_as_halves(source) << 7 & 0xbf80);
}

INLINE Vector to_float(Integers numbers) { return __builtin_convertvector(numbers, Vector); }

// The numbers of one group, from `column` on.
template <NumberType Type>
INLINE Vector load_numbers(const char* level, size_t group, int column) {
  const size_t index = group * kPanelColumns + column;
  if constexpr (Type == NumberType::uint4) {
    // The low halves of the bytes hold the first half of the columns.
    constexpr int kBytes = kPanelColumns / 2;
    const Integers both = load_bytes_as_integers<uint8_t>(level + group * kBytes + column % kBytes);
    return to_float(column < kBytes ? both & 15 : both >> 4);
  }
  if constexpr (Type == NumberType::uint8) return to_float(load_bytes_as_integers<uint8_t>(level + index));
  if constexpr (Type == NumberType::int8) return to_float(load_bytes_as_integers<int8_t>(level + index));
  if constexpr (Type == NumberType::float8_e4m3) return load_e4m3_over_factor(level + index) * kE4m3Factor;
  if constexpr (Type == NumberType::float16) return widen_float16(load<Halves>(level + 2 * index));
  if constexpr (Type == NumberType::bfloat16)
    return (Vector)(__builtin_convertvector(load<Halves>(level + 2 * index), Words) << 16);
  return load(level + 4 * index);
}

// Both are [group][column of the panel]. They last until this thread makes the next.
class GroupScales {
 public:
  float* scales;
  float* offsets = nullptr;  // Of codes less the format's centre; none if they would all be zero.

  // It calls `ahead.advance()` once for each group.
  GroupScales(const GroupedFormat& format, const uint32_t* panel, Prefetcher& ahead) {
    static thread_local Scratch<float> scratch;
    const size_t count = size_t(format.num_groups()) * kPanelColumns;
    scales = scratch.reserve(2 * count);
    if (format.has_offsets()) offsets = scales + count;

    const char* bytes = reinterpret_cast<const char*>(panel);
    Product scale_product(format.scales, bytes, 1), offset_product(format.offsets, bytes, 0);
    Product zero_points(format.zero_points, bytes, format.zero_point);
    const float centre = format.centre;
    for (int group = 0, input = 0; input < format.num_inputs; ++group, input += format.group_size) {
      ahead.advance();
      float* const scale_row = scales + group * kPanelColumns;
      scale_product.for_each_vector(input, [&](int column, Vector scale) { store(scale_row + column, scale); });
      if (!offsets) continue;
      float* const offset_row = offsets + group * kPanelColumns;
      const float* const zeros = zero_points.row(input);
      offset_product.for_each_vector(input, [&](int column, Vector offset) {
        store(offset_row + column, multiply_add(load(scale_row + column), centre - load(zeros + column), offset));
      });
    }
  }

 private:
  // One level's numbers, for inputs that only rise.
  struct Cursor {
    const char* numbers = nullptr;
    NumberType type{};
    int group_size = 0, group = -1, end = std::numeric_limits<int>::max();

    Cursor() = default;
    Cursor(const Level& level, const char* panel)
        : numbers(panel + level.start), type(level.type), group_size(level.group_size), end(0) {}

    // Whether `input` begins another group.
    INLINE bool move_to(int input) {
      if (input < end) return false;
      ++group, end += group_size;
      return true;
    }

    template <class Visit>
    INLINE void for_each_vector(const Visit& visit) const {
      switch (type) {
#define CASE(name)                                                        \
  case NumberType::name:                                                  \
    UNROLL for (int column = 0; column < kPanelColumns; column += kLanes) \
      visit(column, load_numbers<NumberType::name>(numbers, group, column)); \
    break;
        CASE(uint4) CASE(uint8) CASE(int8) CASE(float8_e4m3) CASE(float16) CASE(bfloat16) CASE(float32)
#undef CASE
      }
    }
  };

  // Of up to two levels, the coarser first; or else `constant`.
  class Product {
   public:
    Product(const std::vector<Level>& levels, const char* panel, float constant) : has_fine_(levels.size() == 2) {
      if (levels.empty()) std::fill_n(coarse_row_, kPanelColumns, constant);
      if (!levels.empty()) coarse_ = Cursor(levels[0], panel);
      if (has_fine_) fine_ = Cursor(levels[1], panel);
    }

    // Of the coarser level.
    INLINE const float* row(int input) {
      if (coarse_.move_to(input))
        coarse_.for_each_vector([&](int column, Vector number) { store(coarse_row_ + column, number); });
      return coarse_row_;
    }

    template <class Visit>
    INLINE void for_each_vector(int input, const Visit& visit) {
      const float* const coarse = row(input);
      if (has_fine_) {
        fine_.move_to(input);
        fine_.for_each_vector([&](int column, Vector number) { visit(column, load(coarse + column) * number); });
      } else {
        UNROLL for (int column = 0; column < kPanelColumns; column += kLanes) visit(column, load(coarse + column));
      }
    }

   private:
    bool has_fine_;
    Cursor coarse_, fine_;
    alignas(64) float coarse_row_[kPanelColumns];
  };
};

}  // namespace PATH_NAMESPACE
