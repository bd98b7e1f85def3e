// The fused multiply-add of x86 builds that cannot count on the instruction. It is used if it is there.
#pragma once

#include <emmintrin.h>

#include <bit>
#include <cstdint>

namespace PATH_NAMESPACE {

const bool kHasFma = (__builtin_cpu_init(), __builtin_cpu_supports("fma"));

inline __attribute__((always_inline)) __m128 fma_by_instruction(__m128 left, __m128 right, __m128 sum) {
  // Volatile, so that it is never moved ahead of the test of kHasFma.
  asm volatile("vfmadd231ps %2, %1, %0" : "+x"(sum) : "x"(left), "x"(right));
  return sum;
}

// A double holds the product exactly. A sum that is rounded to an odd double remembers that it was
// inexact, and then rounds to the float that the exact sum would.
inline __attribute__((noinline, cold)) __m128 fma_by_rounding_to_odd(__m128 left, __m128 right, __m128 addends) {
  __m128 result{};
  for (int lane = 0; lane < 4; ++lane) {
    const double product = double(left[lane]) * right[lane], addend = addends[lane], sum = product + addend;
    const double added = sum - product, error = (product - (sum - added)) + (addend - added);
    uint64_t bits = std::bit_cast<uint64_t>(sum);
    // The error is NaN if the sum is not finite.
    if ((error > 0 || error < 0) && bits % 2 == 0) bits += (error > 0) == (sum > 0) ? 1 : -1;
    result[lane] = float(std::bit_cast<double>(bits));
  }
  return result;
}

// Rounding twice does harm only if the double lies halfway between two floats, which is rare.
inline __attribute__((always_inline)) __m128 fma_in_software(__m128 left, __m128 right, __m128 sum) {
  using Bits = int32_t __attribute__((vector_size(16)));
  constexpr int32_t kDroppedBits = 0x1fffffff, kHalfway = 0x10000000, kLeastNormalFloat = 0x38100000;
  const auto upper = [](__m128 values) { return _mm_cvtps_pd(_mm_movehl_ps(values, values)); };
  const __m128d first = _mm_cvtps_pd(left) * _mm_cvtps_pd(right) + _mm_cvtps_pd(sum);
  const __m128d second = upper(left) * upper(right) + upper(sum);
  const Bits low_words = (Bits)_mm_shuffle_ps((__m128)first, (__m128)second, 0x88);
  const Bits high_words = (Bits)_mm_shuffle_ps((__m128)first, (__m128)second, 0xdd) & 0x7fffffff;
  // Denormals drop more bits, so their halfway points look different.
  const Bits in_doubt = ((low_words & kDroppedBits) == kHalfway) | ((high_words > 0) & (high_words < kLeastNormalFloat));
  if (_mm_movemask_ps((__m128)in_doubt)) return fma_by_rounding_to_odd(left, right, sum);
  return _mm_movelh_ps(_mm_cvtpd_ps(first), _mm_cvtpd_ps(second));
}

inline __attribute__((noinline)) __m128 fma_out_of_line(__m128 left, __m128 right, __m128 sum) {
  return fma_in_software(left, right, sum);
}

inline __attribute__((always_inline)) __m128 portable_fma(__m128 left, __m128 right, __m128 sum) {
  if (__builtin_expect(kHasFma, true)) return fma_by_instruction(left, right, sum);
  return fma_out_of_line(left, right, sum);
}

}  // namespace PATH_NAMESPACE
