// Layers with a state of fixed size. A chunk's rows go through it one at a time, in prefill as in decode.
#pragma once

#include "activation.h"
#include "step.h"

namespace PATH_NAMESPACE {

// A state's rows are padded to whole strips of this many columns, which stay in the level 1 cache for a chunk.
constexpr int kStateStripColumns = 32;
constexpr int kStateStripVectors = kStateStripColumns / kLanes;

// One operation's part of every slot, in float32: [strip][row][column in strip].
struct StateCache {
  float* values;
  size_t slot_floats;

  // Calls advance(row, strip) for each of the chunk's rows, and saves the strip wherever the step asks.
  template <class Advance>
  void run_strip(const Step& step, int chunk_index, int strip_index, int strip_rows, const Advance& advance) const {
    const Chunk& chunk = step.chunks[chunk_index];
    const size_t floats = size_t(strip_rows) * kStateStripColumns;
    const auto strip_in = [&](int slot) { return values + slot * slot_floats + strip_index * floats; };
    float* strip = strip_in(step.state_slots[chunk_index]);
    if (chunk.first_position == 0) std::fill_n(strip, floats, 0.0f);
    for (int row = chunk.first_row; row < chunk.first_row + chunk.rows; ++row) {
      advance(row, strip);
      if (step.row_save_slots[row] >= 0) std::copy_n(strip, floats, strip_in(step.row_save_slots[row]));
    }
  }
};

// The state's rows are the last inputs, oldest first.
struct CausalConv {
  Matrix input;
  const float* weight;  // [tap][column], and like `bias` padded to whole strips.
  int taps;
  const float* bias;
  Activation activation;
  StateCache states;
  Matrix output;

  void run(const Step& step) const {
    constexpr int kStripsPerItem = 16;
    const int strips = divide_up(input.width, kStateStripColumns), items_per_chunk = divide_up(strips, kStripsPerItem);
    step.pool.run(step.chunks.size() * items_per_chunk, [&](int item) {
      const int first = item % items_per_chunk * kStripsPerItem;
      for (int strip = first; strip < std::min(strips, first + kStripsPerItem); ++strip)
        states.run_strip(step, item / items_per_chunk, strip, taps - 1, [&](int row, float* history) {
          for (int offset = 0; offset < kStateStripColumns; offset += kLanes)
            advance(row, strip * kStateStripColumns + offset, history + offset);
        });
    });
  }

 private:
  INLINE void advance(int row, int column, float* history) const {
    const int padded_width = round_up(input.width, kStateStripColumns);
    const Vector newest = load_masked(input.row(row), column, input.width, 0);
    Vector sum = bias ? load(bias + column) : Vector{};
    for (int tap = 0; tap < taps; ++tap) {
      const Vector value = tap + 1 < taps ? load(history + tap * kStateStripColumns) : newest;
      sum = multiply_add(load(weight + tap * padded_width + column), value, sum);
      if (tap > 0) store(history + (tap - 1) * kStateStripColumns, value);
    }
    store(output.row(row) + column, activate(activation, sum));
  }
};

// For each value head: S = decay S; S += k (beta (v - k S)); output = q S. Columns of S never mix.
struct GatedDeltaRule {
  Matrix input;  // Each row holds all query heads, then all key heads, then all value heads.
  Matrix gates;  // Each value head's b, then each one's a.
  int num_key_heads, num_value_heads, key_dim, value_dim;
  const float* decay_rates;
  const float* dt_bias;
  StateCache states;
  Matrix output;

  void run(const Step& step) const {
    if (num_value_heads == 0) return;
    static thread_local Scratch<float> scratch;
    const int rows = step.input_ids.size(), keys_width = num_key_heads * key_dim;
    // For each row: its normalised queries and keys, then its betas, then its decays.
    const size_t stride = spread_stride<float>(2 * keys_width + 2 * num_value_heads);
    float* prepared = scratch.reserve(rows * stride);
    step.for_each_row(rows, [&](int row) { prepare(row, prepared + row * stride); });

    const int strips = divide_up(value_dim, kStateStripColumns);
    step.pool.run(step.chunks.size() * num_value_heads, [&](int item) {
      const int head = item % num_value_heads, key_head = head / (num_value_heads / num_key_heads);
      for (int strip = 0; strip < strips; ++strip) {
        const int first = strip * kStateStripColumns, columns = std::min(kStateStripColumns, value_dim - first);
        const int column = head * value_dim + first;
        states.run_strip(step, item / num_value_heads, head * strips + strip, key_dim, [&](int row, float* state) {
          const float* query = prepared + row * stride + key_head * key_dim;
          const float* beta = prepared + row * stride + 2 * keys_width + head;
          alignas(64) float values[kStateStripColumns] = {};
          std::copy_n(input.row(row) + 2 * keys_width + column, columns, values);
          advance(state, query, query + keys_width, *beta, beta[num_value_heads], values);
          std::copy_n(values, columns, output.row(row) + column);
        });
      }
    });
  }

 private:
  void prepare(int row, float* target) const {
    for (int head = 0; head < 2 * num_key_heads; ++head) {
      const float* source = input.row(row) + head * key_dim;
      const float squares = sum_columns(0, key_dim, [&](int dim, Vector sums) {
        const Vector value = load_masked(source, dim, key_dim, 0);
        return multiply_add(value, value, sums);
      });
      const float query_scale = head < num_key_heads ? std::sqrt(float(key_dim)) : 1.0f;
      const float factor = 1.0f / (std::sqrt(squares + 1e-6f) * query_scale);
      for (int dim = 0; dim < key_dim; ++dim) *target++ = source[dim] * factor;
    }
    for (int head = 0; head < num_value_heads; ++head) {
      const float b = gates.row(row)[head], a = gates.row(row)[num_value_heads + head];
      target[head] = sigmoid(splat(b))[0];
      target[num_value_heads + head] = exponential(-decay_rates[head] * softplus(a + dt_bias[head]));
    }
  }

  // Takes one strip's values, and leaves its outputs in their place.
  INLINE void advance(float* state, const float* query, const float* key, float beta, float decay,
                      float* values) const {
    Vector deltas[kStateStripVectors] = {}, outputs[kStateStripVectors] = {};
    const int dims = key_dim;
    for (int dim = 0; dim < dims; ++dim) {
      const float* state_row = state + dim * kStateStripColumns;
      UNROLL for (int part = 0; part < kStateStripVectors; ++part)
        deltas[part] = multiply_add(splat(key[dim]), load(state_row + part * kLanes), deltas[part]);
    }
    UNROLL for (int part = 0; part < kStateStripVectors; ++part)
      deltas[part] = (load(values + part * kLanes) - deltas[part] * decay) * beta;
    for (int dim = 0; dim < dims; ++dim) {
      const Vector key_value = splat(key[dim]), query_value = splat(query[dim]);
      UNROLL for (int part = 0; part < kStateStripVectors; ++part) {
        float* place = state + dim * kStateStripColumns + part * kLanes;
        const Vector updated = multiply_add(key_value, deltas[part], load(place) * decay);
        store(place, updated);
        outputs[part] = multiply_add(query_value, updated, outputs[part]);
      }
    }
    UNROLL for (int part = 0; part < kStateStripVectors; ++part) store(values + part * kLanes, outputs[part]);
  }
};

}  // namespace PATH_NAMESPACE
