// The vector type, and the few operations that differ between instruction sets.
//
// Every other file is written against this one and compiled once per path. Builds turn
// contraction off, so a multiply-add is fused exactly where the source says so.
//
// All paths but the two with bf16 operands give the same bits. To keep that, add floats across lanes
// only with `sum_columns`, and take nothing from the maths library but its square root, which is exact.
#pragma once

#include <bit>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <limits>
#include <type_traits>

// CMakeLists.txt defines one PATH_ macro. These say which real instructions that path has.
#if defined(PATH_AVX512) || defined(PATH_AVX512VNNI) || defined(PATH_AVX512F)
#define HAS_AVX512
#elif defined(PATH_AVXVNNI) || defined(PATH_AVX2)
#define HAS_AVX2  // And nothing wider.
#endif
#if defined(PATH_AVX512) || defined(PATH_AVX512VNNI) || defined(PATH_AVXVNNI)
#define HAS_VNNI
#endif

#if defined(HAS_AVX512) || defined(HAS_AVX2)
#include <immintrin.h>
#elif defined(PATH_NEON)
#include <arm_neon.h>
#elif defined(__x86_64__) && defined(PATH_PORTABLE)
#define MAY_LACK_FMA
#endif
#if defined(MAY_LACK_FMA) || (defined(__x86_64__) && defined(PATH_AVX512F_EMULATED))
#include "portable_fma.h"
#endif

#define INLINE inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")

namespace PATH_NAMESPACE {

#if defined(PATH_AVX512) || defined(PATH_AVX512_EMULATED)
constexpr int kLanes = 16;
using Operand = uint16_t;  // The processor multiplies bf16 by bf16.
#elif defined(HAS_AVX512) || defined(PATH_AVX512F_EMULATED)
constexpr int kLanes = 16;
using Operand = float;  // Weights are widened, so activations need no rounding.
#elif defined(HAS_AVX2)
constexpr int kLanes = 8;
using Operand = float;
#else
constexpr int kLanes = 4;
using Operand = float;
#endif

using Vector = float __attribute__((vector_size(4 * kLanes)));
using Words = uint32_t __attribute__((vector_size(4 * kLanes)));
using Integers = int32_t __attribute__((vector_size(4 * kLanes)));
using Halves = uint16_t __attribute__((vector_size(2 * kLanes)));

constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr float kLog2E = 1.4426950408889634f;

constexpr int divide_up(int value, int step) { return (value + step - 1) / step; }
constexpr int round_up(int value, int step) { return divide_up(value, step) * step; }

template <class Result = Vector>
INLINE Result load(const void* source) {
  Result value;
  std::memcpy(&value, source, sizeof value);
  return value;
}

INLINE Vector splat(float value) { return value - Vector{}; }

#if defined(__x86_64__) && defined(PATH_AVX512F_EMULATED)
// Not inlined, which would take minutes to compile.
inline __attribute__((noinline)) void accumulate_quarters(Vector& sum, const Vector& left, const Vector& right) {
  const auto quarters = [](const Vector& whole) { return reinterpret_cast<const __m128*>(&whole); };
  UNROLL for (int part = 0; part < 4; ++part)
    reinterpret_cast<__m128*>(&sum)[part] = portable_fma(quarters(left)[part], quarters(right)[part], quarters(sum)[part]);
}
#endif

// Rounds once.
INLINE Vector multiply_add(Vector left, Vector right, Vector sum) {
#if defined(HAS_AVX512)
  return _mm512_fmadd_ps(left, right, sum);
#elif defined(HAS_AVX2)
  return _mm256_fmadd_ps(left, right, sum);
#elif defined(PATH_NEON)
  return vfmaq_f32(sum, left, right);
#elif defined(MAY_LACK_FMA)
  return portable_fma(left, right, sum);
#elif defined(PATH_AVX512_EMULATED)
  return left * right + sum;  // Twice, but no other path has to agree with this one.
#elif defined(__x86_64__)
  accumulate_quarters(sum, left, right);
  return sum;
#else
  UNROLL for (int lane = 0; lane < kLanes; ++lane) sum[lane] = __builtin_fmaf(left[lane], right[lane], sum[lane]);
  return sum;
#endif
}

const Words kHighHalves = Words{} + 0xffff0000u;

// A word holds two bf16 values that are neighbours along the inner dimension.
template <int Half>
INLINE Vector widen(Words pairs) {
#if defined(HAS_AVX2)
  if constexpr (Half == 1) {
    // The mask stays in memory: a tile has no register to spare for it.
    asm volatile("vpand %1, %0, %0" : "+x"(pairs) : "m"(kHighHalves));
    return (Vector)pairs;
  }
#elif defined(MAY_LACK_FMA)
  if constexpr (Half == 1) {
    asm volatile("pand %1, %0" : "+x"(pairs) : "m"(kHighHalves));
    return (Vector)pairs;
  }
#endif
  return (Vector)(Half == 0 ? pairs << 16 : pairs & kHighHalves);
}

// A tile's sums fill the register file. Left to choose the instruction's form, compilers move
// sums between registers and spill them, which halves the speed; these two fix the form.
INLINE void accumulate_fma(Vector& sum, Vector left, Vector right) {
#if defined(HAS_AVX512) || defined(HAS_AVX2)
  asm volatile("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(left), "v"(right));
#elif defined(PATH_NEON)
  asm volatile("fmla %0.4s, %1.4s, %2.4s" : "+w"(sum) : "w"(left), "w"(right));
#else
  sum = multiply_add(left, right, sum);
#endif
}

INLINE void accumulate_bf16_pairs(Vector& sum, Words left, Words right) {
#if defined(PATH_AVX512)
  asm volatile("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(left), "v"(right));
#else
  sum = widen<0>(left) * widen<0>(right) + (widen<1>(left) * widen<1>(right) + sum);
#endif
}

// Each word gets two neighbouring bytes, as signed 16-bit integers.
INLINE Words widen_bytes(const int8_t* source) {
#if defined(HAS_AVX512)
  return (Words)_mm512_cvtepi8_epi16(load<__m256i>(source));
#elif defined(HAS_AVX2)
  return (Words)_mm256_cvtepi8_epi16(load<__m128i>(source));
#elif defined(PATH_NEON)
  return (Words)vmovl_s8(vld1_s8(source));
#else
  using Bytes = int8_t __attribute__((vector_size(2 * kLanes)));
  using Shorts = int16_t __attribute__((vector_size(4 * kLanes)));
  return (Words) __builtin_convertvector(load<Bytes>(source), Shorts);
#endif
}

INLINE void accumulate_int16_pairs(Integers& sum, Words left, Words right) {
#if defined(PATH_AVXVNNI)
  // Without the prefix, the assembler chooses AVX-512's encoding.
  asm volatile("%{vex%} vpdpwssd %2, %1, %0" : "+x"(sum) : "x"(left), "x"(right));
#elif defined(HAS_VNNI)
  asm volatile("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(left), "v"(right));
#elif defined(PATH_NEON)
  Integers low, high;
  asm volatile("smull %1.4s, %3.4h, %4.4h\n\tsmull2 %2.4s, %3.8h, %4.8h\n\t"
               "addp %1.4s, %1.4s, %2.4s\n\tadd %0.4s, %0.4s, %1.4s"
               : "+w"(sum), "=&w"(low), "=&w"(high)
               : "w"(left), "w"(right));
#elif defined(HAS_AVX512) || defined(HAS_AVX2)
  Integers products;
  asm volatile("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0" : "+v"(sum), "=&v"(products) : "v"(left), "v"(right));
#else
  const auto low = [](Words pairs) { return (Integers)(pairs << 16) >> 16; };
  sum += low(left) * low(right) + ((Integers)left >> 16) * ((Integers)right >> 16);
#endif
}

INLINE bool any(Integers mask) {
#if defined(HAS_AVX512)
  return _mm512_test_epi32_mask((__m512i)mask, (__m512i)mask) != 0;
#elif defined(HAS_AVX2)
  return _mm256_movemask_ps((__m256)mask) != 0;
#elif defined(PATH_NEON)
  return vmaxvq_u32((uint32x4_t)mask) != 0;
#else
  int32_t found = 0;
  for (int lane = 0; lane < kLanes; ++lane) found |= mask[lane];
  return found != 0;
#endif
}

// Rounds to nearest even. NaN stays NaN.
INLINE Words round_to_bf16(Words bits) {
  Words rounded = (bits + 0x7fffu + ((bits >> 16) & 1u)) >> 16;
  return (bits & 0x7fffffffu) > 0x7f800000u ? Words{} + 0x7fc0u : rounded;
}

// Exact, for denormals and infinities too.
INLINE Vector widen_float16(Halves halves) {
#if defined(HAS_AVX512)
  return _mm512_maskz_cvtph_ps(0xffff, (__m256i)halves);  // GCC 12 warns falsely of the form without a mask.
#elif defined(HAS_AVX2)
  return _mm256_cvtph_ps((__m128i)halves);
#elif defined(PATH_NEON)
  return (Vector)vcvt_f32_f16((float16x4_t)halves);
#else
  const Integers bits = __builtin_convertvector(halves, Integers), size = bits & 0x7fff;
  // Masks from shifts, since compilers take wide comparisons apart lane by lane.
  const Integers is_denormal = (size - 0x400) >> 31, is_not_finite = (0x7bff - size) >> 31;
  const Integers normal = ((size << 13) + ((127 - 15) << 23)) | (is_not_finite & 0x7f800000);
  const Integers denormal = (Integers)(__builtin_convertvector(size, Vector) * 0x1p-24f);
  return (Vector)((Words)((denormal & is_denormal) | (normal & ~is_denormal)) | (Words)(bits ^ size) << 16);
#endif
}

INLINE float from_bf16(uint16_t bits) { return std::bit_cast<float>(uint32_t{bits} << 16); }

INLINE void store(float* target, Vector value) { std::memcpy(target, &value, sizeof value); }

INLINE void store(uint16_t* target, Vector value) {
#if defined(PATH_AVX512)
  // This also rounds denormals to zero, which is what vdpbf16ps takes them for.
  Halves narrow = (Halves)_mm512_cvtneps_pbh(value);
#else
  Halves narrow = __builtin_convertvector(round_to_bf16((Words)value), Halves);
#endif
  std::memcpy(target, &narrow, sizeof narrow);
}

INLINE Integers lane_numbers(int first) {
  Integers numbers;
  UNROLL for (int lane = 0; lane < kLanes; ++lane) numbers[lane] = lane;
  return numbers + first;
}

// Tails are masked, so that they go through the same arithmetic as everything else.
INLINE Vector load_masked(const float* row, int column, int width, float otherwise) {
  return lane_numbers(column) < width ? load(row + column) : splat(otherwise);
}

INLINE Vector maximum(Vector left, Vector right) { return left > right ? left : right; }

// Every path sums as if its vectors had this many lanes.
constexpr int kSumLanes = 16;

// Sums over the columns from `first` to `end`. add(column, sums) returns `sums` plus the terms of the vector at
// `column`, with zeros past `end`. Lane i takes every 16th column from `first` + i, and lanes are added in order.
template <class Add>
INLINE float sum_columns(int first, int end, const Add& add) {
  constexpr int kParts = kSumLanes / kLanes;
  Vector sums[kParts] = {};
  for (int column = first; column < end; column += kSumLanes)
    UNROLL for (int part = 0; part < kParts; ++part)
      if (column + part * kLanes < end) sums[part] = add(column + part * kLanes, sums[part]);
  float total = 0;
  UNROLL for (int lane = 0; lane < kSumLanes; ++lane) total += sums[lane / kLanes][lane % kLanes];
  return total;
}

// Never -0, since which of two zeros wins depends on the number of lanes.
INLINE float max_lane(Vector value) {
  float largest = value[0];
  UNROLL for (int lane = 1; lane < kLanes; ++lane) largest = value[lane] > largest ? value[lane] : largest;
  return largest + 0.0f;
}

// 2^x for x up to 127. Exactly zero below -100, which keeps denormals out of later matmuls.
INLINE Vector power_of_two(Vector x) {
  const Vector rounder = splat(12582912.0f + 127);  // 1.5 * 2^23, plus the exponent bias.
  Vector shifted = x + rounder;
  Vector fraction = x - (shifted - rounder);
  Vector series = splat(1.535336188e-4f);
  series = multiply_add(series, fraction, splat(1.339887440e-3f));
  series = multiply_add(series, fraction, splat(9.618437358e-3f));
  series = multiply_add(series, fraction, splat(5.550332471e-2f));
  series = multiply_add(series, fraction, splat(2.402264791e-1f));
  series = multiply_add(series, fraction, splat(6.931472029e-1f));
  series = multiply_add(series, fraction, splat(1.0f));
  return x < -100.0f ? Vector{} : series * (Vector)((Words)shifted << 23);
}

// Of a positive, normal x, to a few units in the last place.
INLINE double logarithm(double x) {
  constexpr int64_t kRootOfHalf = 0x3fe6a09e667f3bcd;
  const int64_t bits = std::bit_cast<int64_t>(x), exponent = (bits - kRootOfHalf) >> 52;
  const double near_one = std::bit_cast<double>(bits - (exponent << 52));
  // Its logarithm is 2 atanh(z), and z is within 0.18 of zero.
  const double z = (near_one - 1) / (near_one + 1);
  double series = 0;
  UNROLL for (int power = 21; power > 0; power -= 2) series = series * (z * z) + 1.0 / power;
  return exponent * 0.6931471805599453 + 2 * z * series;
}

INLINE Vector sigmoid(Vector x) {
  Vector exponent = x * -kLog2E;
  return 1.0f / (1.0f + power_of_two(exponent > 100.0f ? splat(100.0f) : exponent));
}

}  // namespace PATH_NAMESPACE
