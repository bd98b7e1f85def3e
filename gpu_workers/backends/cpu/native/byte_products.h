// Exact sums of products of bytes: a weight's unsigned codes by signed activations, four in each word.
//
// Processors differ in how they get there, but an exact sum has the same bits on all of them.
#pragma once

#include <array>

#include "vector.h"

namespace PATH_NAMESPACE {

using Shorts = int16_t __attribute__((vector_size(4 * kLanes)));
using UnsignedShorts = uint16_t __attribute__((vector_size(4 * kLanes)));

// With a dot instruction, a word sums its four products in 32 bits. Without one, each half of it sums two
// in 16 bits. That may wrap around on the way, so long as the half's whole sum fits.
#if defined(HAS_VNNI) || defined(PATH_NEON) || defined(PATH_AVX512_EMULATED)
constexpr bool kHasByteDot = true;
#else
constexpr bool kHasByteDot = false;
#endif

// Arm's dot instruction takes signed codes.
#if defined(PATH_NEON)
constexpr bool kCodesAreSigned = true;
#else
constexpr bool kCodesAreSigned = false;
#endif

// The assembly fixes each instruction's form, as in `accumulate_fma`.
INLINE void accumulate_bytes(Words& sum, Words codes, Words activations) {
#if defined(HAS_VNNI) && defined(HAS_AVX512)
  asm volatile("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(codes), "v"(activations));
#elif defined(HAS_VNNI)
  asm volatile("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(codes), "x"(activations));
#elif defined(HAS_AVX512) || defined(HAS_AVX2)
  Words products;
  asm volatile("vpmaddubsw %3, %2, %1\n\tvpaddw %1, %0, %0"
               : "+v"(sum), "=&v"(products)
               : "v"(codes), "v"(activations));
#elif defined(PATH_NEON)
  sum = (Words)vdotq_s32((int32x4_t)sum, (int8x16_t)codes, (int8x16_t)activations);
#elif defined(PATH_AVX512_EMULATED)
  for (int shift = 0; shift < 32; shift += 8)
    sum += (codes >> shift & 0xff) * (Words)((Integers)(activations << (24 - shift)) >> 24);
#else
  const UnsignedShorts left = (UnsignedShorts)codes, right = (UnsignedShorts)activations;
  const UnsignedShorts low = (UnsignedShorts)((Shorts)(right << 8) >> 8), high = (UnsignedShorts)((Shorts)right >> 8);
  sum = (Words)((UnsignedShorts)sum + (left & 0xff) * low + (left >> 8) * high);
#endif
}

// Each word's sum, times `Factor`.
template <int Factor = 1>
INLINE Integers finish_bytes(Words sum) {
  if constexpr (kHasByteDot) return (Integers)sum * Factor;
#if defined(HAS_AVX512)
  return (Integers)_mm512_madd_epi16((__m512i)sum, _mm512_set1_epi16(Factor));
#elif defined(HAS_AVX2)
  return (Integers)_mm256_madd_epi16((__m256i)sum, _mm256_set1_epi16(Factor));
#else
  return (((Integers)(sum << 16) >> 16) + ((Integers)sum >> 16)) * Factor;
#endif
}

// The word that a sum starts from, so that it ends as if `centre` had been taken from each code. The other
// arguments are the sums of the activations that the word's two halves multiply.
INLINE uint32_t starting_word(int centre, int low_sum, int high_sum) {
  if (kCodesAreSigned) return 0;
  if (kHasByteDot) return -centre * (low_sum + high_sum);
  return uint16_t(-centre * low_sum) | uint32_t(-centre * high_sum) << 16;
}

INLINE Words subtract_from_bytes(Words bytes, uint8_t number) {
  using Bytes = uint8_t __attribute__((vector_size(4 * kLanes)));
  return (Words)((Bytes)bytes - number);
}

// A table of 16 bytes, repeated to fill a vector.
INLINE Words repeat_table(const std::array<uint8_t, 16>& table) {
  Words repeated;
  UNROLL for (int lane = 0; lane < kLanes; ++lane) repeated[lane] = load<uint32_t>(&table[lane % 4 * 4]);
  return repeated;
}

// Each byte of `indices` is below 16.
INLINE Words look_up_bytes(Words table, Words indices) {
#if defined(HAS_AVX512)
  return (Words)_mm512_shuffle_epi8((__m512i)table, (__m512i)indices);
#elif defined(HAS_AVX2)
  return (Words)_mm256_shuffle_epi8((__m256i)table, (__m256i)indices);
#elif defined(PATH_NEON)
  return (Words)vqtbl1q_u8((uint8x16_t)table, (uint8x16_t)indices);
#else
  auto bytes = std::bit_cast<std::array<uint8_t, sizeof(Words)>>(indices);
  for (uint8_t& byte : bytes) byte = reinterpret_cast<const uint8_t*>(&table)[byte];
  return std::bit_cast<Words>(bytes);
#endif
}

}  // namespace PATH_NAMESPACE
