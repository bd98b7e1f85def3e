// Rounds a row of activations to 8 bits, with a scale for each block of 32 inputs.
#pragma once

#include "byte_products.h"
#include "packed_weight.h"

namespace PATH_NAMESPACE {

struct ActivationBlock {
  int8_t values[kBlockInputs];
  float scale;  // NaN if any of its inputs is not finite.
  // For each of the weight's groups in this block.
  uint32_t starting_words[2];
  float sums[2];
};

// `source` has kBlockInputs values.
INLINE void quantize_block(const float* source, int group_size, int centre, ActivationBlock& block) {
  // As integers, the sizes of floats are in order, and NaN is above all.
  int32_t largest_bits = 0;
  for (int input = 0; input < kBlockInputs; ++input)
    largest_bits = std::max(largest_bits, load<int32_t>(source + input) & 0x7fffffff);
  const float largest = std::bit_cast<float>(largest_bits);
  if (!(largest > 1e-20f && largest < kInfinity)) {
    block = {.scale = largest * 0.0f};
    return;
  }
  block.scale = largest / 127;

  const float inverse = 127 / largest, rounder = 12582912.0f;  // Adding it leaves the nearest integer in the low bits.
  alignas(64) int32_t integers[kBlockInputs];
  for (int input = 0; input < kBlockInputs; ++input)
    integers[input] = std::bit_cast<int32_t>(source[input] * inverse + rounder) - std::bit_cast<int32_t>(rounder);
  for (int input = 0; input < kBlockInputs; ++input) block.values[input] = integers[input];

  using Quad = int32_t __attribute__((vector_size(16)));
  const auto half_sum = [&](int first) {
    const auto quad = [&](int index) { return load<Quad>(integers + first + 4 * index); };
    return quad(0) + quad(1) + quad(2) + quad(3);
  };
  const auto finish_group = [&](int group, Quad sums) {
    const int low = sums[0] + sums[1], high = sums[2] + sums[3];
    block.starting_words[group] = starting_word(centre, low, high);
    block.sums[group] = (low + high) * block.scale;
  };
  if (group_size == kBlockInputs) return finish_group(0, half_sum(0) + half_sum(16));
  finish_group(0, half_sum(0));
  finish_group(1, half_sum(16));
}

// `source` has zeros from the format's last input to the end of its block.
inline void quantize_blocks(const float* source, const GroupedFormat& format, ActivationBlock* blocks) {
  // Where bytes are multiplied in halves, the centre is taken from the high half.
  const int centre = format.centre == 128 && !kHasByteDot ? 8 : format.centre;
  for (int input = 0; input < format.num_inputs; input += kBlockInputs)
    quantize_block(source + input, format.group_size, centre, *blocks++);
}

}  // namespace PATH_NAMESPACE
