// Norms, scales and gates that are not fused into a matmul.
#pragma once

#include "rows.h"

namespace PATH_NAMESPACE {

// Stores value(row, column) + residual for each vector of the output.
template <class Value>
void fill_vectors(const Step& step, const Matrix& residual, const Matrix& output, const Value& value) {
  step.for_each_row(output.rows(step), [&](int row) {
    for (int column = 0; column < output.width; column += kLanes) {
      const Vector result = value(row, column);
      store(output.row(row) + column, residual.values ? result + load(residual.row(row) + column) : result);
    }
  });
}

// Of each run of `width` columns.
struct NormRows {
  Matrix input;
  Norm norm;
  int width;
  Matrix residual;
  Matrix output;

  void run(const Step& step) const {
    step.for_each_row(input.rows(step), [&](int row) {
      // Each run's last vector may reach into the next run, which is written after it.
      for (int first = 0; first < input.width; first += width)
        norm.apply(input.row(row) + first, width, output.row(row) + first);
      add_residual(residual, row, output);
    });
  }
};

struct Scale {
  Matrix input;
  float factor;
  Matrix residual;
  Matrix output;

  void run(const Step& step) const {
    fill_vectors(step, residual, output, [&](int row, int column) { return load(input.row(row) + column) * factor; });
  }
};

struct Softcap {
  Matrix input;
  float cap;
  Matrix output;

  void run(const Step& step) const {
    // tanh(x) is 2 sigmoid(2x) - 1.
    fill_vectors(step, Matrix{}, output, [&](int row, int column) {
      return (2.0f * sigmoid(load(input.row(row) + column) * (2 / cap)) - 1.0f) * cap;
    });
  }
};

struct Gate {
  Matrix input;
  Matrix gates;  // One for each column, or one for the whole row.
  Activation activation;
  Matrix residual;
  Matrix output;

  void run(const Step& step) const {
    fill_vectors(step, residual, output, [&](int row, int column) {
      const Vector gate = gates.width == 1 ? splat(*gates.row(row)) : load(gates.row(row) + column);
      return load(input.row(row) + column) * activate(activation, gate);
    });
  }
};

}  // namespace PATH_NAMESPACE
