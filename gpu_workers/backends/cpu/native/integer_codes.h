// Unpacks a grouped weight's integer codes to bytes.
//
// A quad is four neighbouring inputs of one column, which fill a word as bytes. A block of a strip has a
// cache line for each bit of a code, with a word for each column. Its first lines hold the low 2, 4 or 8
// bits of each code, and the others the rest; within a byte, earlier quads lie in lower bits.
#pragma once

#include "byte_products.h"
#include "packed_weight.h"

namespace PATH_NAMESPACE {

constexpr int kQuadsPerBlock = kBlockInputs / 4;

// A field of `Bits` bits from each byte of a quad, moved up to bit `Position`.
template <int Bits, int Position>
INLINE Words load_field(const uint32_t* lines, int quad) {
  constexpr int kQuadsPerLine = 8 / Bits;
  const Words packed = load<Words>(lines + quad / kQuadsPerLine * kStripColumns);
  if constexpr (Bits == 8) return packed;
  const int shift = quad % kQuadsPerLine * Bits - Position;
  return (shift >= 0 ? packed >> shift : packed << -shift) & (((1u << Bits) - 1) << Position) * 0x01010101u;
}

// `ValueBits` are those of a code's value: its own bits, or those of a table's entries.
template <int Bits, int GroupSize, int ValueBits = Bits>
struct IntegerCodes {
  static constexpr int kBlockWords = Bits * kStripColumns;
  static constexpr int kGroupSize = GroupSize;
  static constexpr int kCentre = 1 << (ValueBits - 1);
  // Sums of 16 bits cannot hold whole bytes' products, so each half of the bytes has a pass of its own.
  static constexpr bool kInHalves = ValueBits == 8 && !kHasByteDot;
  static_assert(kInHalves || kHasByteDot || kCentre * 127 * GroupSize / 2 < 1 << 15);

  Words table;

  explicit IntegerCodes(const GroupedFormat& format) : table(repeat_table(format.table)) {}

  // For kLanes columns, whose words of the block's first line are at `block`.
  INLINE Words values(const uint32_t* block, int quad) const {
    constexpr int kLowBits = Bits == 8 ? 8 : Bits >= 4 ? 4 : 2;
    Words codes = load_field<kLowBits, 0>(block, quad);
    if constexpr (Bits > kLowBits)
      codes |= load_field<Bits - kLowBits, kLowBits>(block + kLowBits * kStripColumns, quad);
    return ValueBits == Bits ? codes : look_up_bytes(table, codes);
  }
};

// Calls visit.operator()<Codes>().
template <class Visit>
INLINE void visit_integer_codes(CodeType type, const Visit& visit) {
  switch (type) {
#define CASE(name, ...) \
  case CodeType::name:  \
    return visit.template operator()<IntegerCodes<__VA_ARGS__>>();
    CASE(int2_by16, 2, 16)
    CASE(int3_by16, 3, 16)
    CASE(int4, 4, 32)
    CASE(int4_by16, 4, 16)
    CASE(int5, 5, 32)
    CASE(int6_by16, 6, 16)
    CASE(int8, 8, 32)
    CASE(int8_by16, 8, 16)
    CASE(small_table, 4, 32, 5)
    CASE(small_table_by16, 4, 16, 5)
    CASE(table, 4, 32, 8)
#undef CASE
    default:
      __builtin_unreachable();
  }
}

}  // namespace PATH_NAMESPACE
