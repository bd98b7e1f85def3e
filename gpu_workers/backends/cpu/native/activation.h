// Activation functions. None calls the system's maths library, whose last bits vary.
#pragma once

#include "vector.h"

namespace PATH_NAMESPACE {

enum class Activation { none, silu, gelu_tanh, sigmoid };

INLINE Vector activate(Activation activation, Vector x) {
  switch (activation) {
    case Activation::silu:
      return x * sigmoid(x);
    case Activation::gelu_tanh:
      return x * sigmoid(1.5957691216f * (x + 0.044715f * x * x * x));
    case Activation::sigmoid:
      return sigmoid(x);
    default:
      return x;
  }
}

// Written so that NaN stays NaN.
INLINE Vector clamped_swiglu(Vector gate, Vector up, float alpha, float limit) {
  gate = gate > limit ? splat(limit) : gate;
  up = up > limit ? splat(limit) : up < -limit ? splat(-limit) : up;
  return (up + 1.0f) * (gate * sigmoid(gate * alpha));
}

// For x up to 88.
INLINE float exponential(float x) { return power_of_two(splat(x * kLog2E))[0]; }

// log(1 + exp(x)).
INLINE float softplus(float x) {
  // log(1 + u) is 2 atanh(z), and with u up to 1, z is at most a third.
  const float u = exponential(-std::fabs(x)), z = u / (2 + u);
  float series = 0;
  for (int power = 15; power > 0; power -= 2) series = series * z * z + 1.0f / power;
  return (x > 0 ? x : 0) + 2 * z * series;
}

}  // namespace PATH_NAMESPACE
