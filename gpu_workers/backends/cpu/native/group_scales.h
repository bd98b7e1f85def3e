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

constexpr int bits_of(NumberType type) {
  return type == NumberType::uint4 ? 4 : type < NumberType::float16 ? 8 : type == NumberType::float32 ? 32 : 16;
}

// Of one group, from `column` on.
template <NumberType Type>
INLINE Vector load_numbers(const char* group, int column) {
  if constexpr (Type == NumberType::uint4) {
    // The low halves of the bytes hold the first half of the columns.
    constexpr int kBytes = kPanelColumns / 2;
    const Integers both = load_bytes_as_integers<uint8_t>(group + column % kBytes);
    return to_float(column < kBytes ? both & 15 : both >> 4);
  }
  const char* const first = group + column * bits_of(Type) / 8;
  if constexpr (Type == NumberType::uint8) return to_float(load_bytes_as_integers<uint8_t>(first));
  if constexpr (Type == NumberType::int8) return to_float(load_bytes_as_integers<int8_t>(first));
  if constexpr (Type == NumberType::float8_e4m3) return load_e4m3_over_factor(first) * kE4m3Factor;
  if constexpr (Type == NumberType::float16) return widen_float16(load<Halves>(first));
  if constexpr (Type == NumberType::bfloat16)
    return (Vector)(__builtin_convertvector(load<Halves>(first), Words) << 16);
  return load(first);
}

// One level's numbers, for inputs that only rise.
class LevelCursor {
 public:
  LevelCursor() = default;
  LevelCursor(const Level& level, const char* panel)
      : group_bytes_(kPanelColumns * bits_of(level.type) / 8),
        group_(panel + level.start - group_bytes_),
        type_(level.type),
        group_size_(level.group_size),
        end_(0) {}

  bool exists() const { return group_; }

  // Whether `input` begins another group.
  INLINE bool move_to(int input) {
    if (input < end_) return false;
    group_ += group_bytes_;
    end_ += group_size_;
    return true;
  }

  // Calls visit(column, numbers) across the panel.
  template <class Visit>
  INLINE void for_each_vector(const Visit& visit) const {
    const char* const group = group_;
    switch (type_) {
#define CASE(name)                                                        \
  case NumberType::name:                                                  \
    UNROLL for (int column = 0; column < kPanelColumns; column += kLanes) \
      visit(column, load_numbers<NumberType::name>(group, column));       \
    break;
      CASE(uint4) CASE(uint8) CASE(int8) CASE(float8_e4m3) CASE(float16) CASE(bfloat16) CASE(float32)
#undef CASE
    }
  }

 private:
  int group_bytes_ = 0;
  const char* group_ = nullptr;
  NumberType type_{};
  int group_size_ = 0, end_ = std::numeric_limits<int>::max();
};

// Of up to two levels, the coarser first; or else `constant`.
class LevelProduct {
 public:
  LevelProduct(const std::vector<Level>& levels, const char* panel, int group_size, float constant) {
    const bool has_fine = levels.size() == 2 || (levels.size() == 1 && levels[0].group_size == group_size);
    if (has_fine) fine_ = LevelCursor(levels.back(), panel);
    if (levels.size() > has_fine) coarse_ = LevelCursor(levels[0], panel);
    std::fill_n(coarse_row_, kPanelColumns, levels.empty() ? constant : 1.0f);
  }

  template <class Visit>
  INLINE void for_each_vector(int input, const Visit& visit) {
    if (coarse_.move_to(input))
      coarse_.for_each_vector([&](int column, Vector numbers) { store(coarse_row_ + column, numbers); });
    if (fine_.exists()) {
      fine_.move_to(input);
      fine_.for_each_vector([&](int column, Vector numbers) { visit(column, load(coarse_row_ + column) * numbers); });
    } else {
      UNROLL for (int column = 0; column < kPanelColumns; column += kLanes) visit(column, load(coarse_row_ + column));
    }
  }

 private:
  LevelCursor coarse_, fine_;
  alignas(64) float coarse_row_[kPanelColumns];
};

// Goes through a panel's groups in order. What it gives lasts until this thread decodes more.
class GroupScales {
 public:
  // Both are [group][column of the panel].
  float* scales;
  float* offsets = nullptr;  // Of codes less the format's centre; none if they would all be zero.

  // It decodes up to `max_groups` at a time.
  GroupScales(const GroupedFormat& format, const uint32_t* panel, int max_groups)
      : format_(format),
        scale_levels_(format.scales, reinterpret_cast<const char*>(panel), format.group_size, 1),
        offset_levels_(format.offsets, reinterpret_cast<const char*>(panel), format.group_size, 0),
        zero_points_(format.zero_points, reinterpret_cast<const char*>(panel), format.group_size, format.zero_point) {
    static thread_local Scratch<float> scratch;
    scales = scratch.reserve(2 * max_groups * kPanelColumns);
    if (format.has_offsets()) offsets = scales + max_groups * kPanelColumns;
  }

  // It advances `ahead` once for each group.
  __attribute__((noinline)) void decode_next(int groups, Prefetcher& ahead) {
    // Copies, since the compiler must assume that a store can change a member.
    Prefetcher own_ahead = ahead;
    const int group_size = format_.group_size;
    const float centre = format_.centre;
    const bool has_zero_points = !format_.zero_points.empty();
    const Vector shift = splat(centre - format_.zero_point);
    for (int group = 0; group < groups; ++group, input_ += group_size) {
      own_ahead.advance();
      float* const scale_row = scales + group * kPanelColumns;
      scale_levels_.for_each_vector(input_, [=](int column, Vector scale) { store(scale_row + column, scale); });
      if (!offsets) continue;
      float* const offset_row = offsets + group * kPanelColumns;
      // With zero points for each group, the format's own is the centre.
      offset_levels_.for_each_vector(input_, [=](int column, Vector offset) {
        store(offset_row + column, multiply_add(load(scale_row + column), shift, offset));
      });
      if (!has_zero_points) continue;
      zero_points_.for_each_vector(input_, [=](int column, Vector zero) {
        store(offset_row + column, multiply_add(load(scale_row + column), centre - zero, load(offset_row + column)));
      });
    }
    ahead = own_ahead;
  }

 private:
  const GroupedFormat& format_;
  LevelProduct scale_levels_, offset_levels_, zero_points_;
  int input_ = 0;
};

}  // namespace PATH_NAMESPACE
