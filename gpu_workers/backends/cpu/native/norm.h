// RMS norm and layer norm of one row.
#pragma once

#include "vector.h"

namespace PATH_NAMESPACE {

// `weight` and `bias` are padded to whole vectors. With no `weight` the row is only copied.
struct Norm {
  const float* weight = nullptr;
  const float* bias = nullptr;
  float eps = 0;
  bool is_layer_norm = false;

  // Writes whole vectors, with zeros past `width`.
  template <class Element>
  void apply(const float* source, int width, Element* target) const {
    if (!weight) {
      for (int column = 0; column < width; column += kLanes)
        store(target + column, load_masked(source, column, width, 0));
      return;
    }
    float mean = 0;
    if (is_layer_norm) {
      const auto add = [&](int column, Vector sums) { return sums + load_masked(source, column, width, 0); };
      mean = sum_columns(0, width, add) / width;
    }
    const float squares = sum_columns(0, width, [&](int column, Vector sums) {
      const Vector value = load_masked(source, column, width, mean) - mean;
      return multiply_add(value, value, sums);
    });
    const float factor = 1.0f / std::sqrt(squares / width + eps);
    for (int column = 0; column < width; column += kLanes) {
      Vector value = (load_masked(source, column, width, mean) - mean) * factor * load(weight + column);
      if (bias) value += load(bias + column);
      store(target + column, value);
    }
  }
};

}  // namespace PATH_NAMESPACE
