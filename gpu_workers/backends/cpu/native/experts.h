// The matmuls of a mixture of experts. A step reads only the experts that its tokens chose, each once.
#pragma once

#include "elementwise.h"
#include "routing.h"

namespace PATH_NAMESPACE {

// Multiplies each expert row by its expert's weight.
struct ExpertLinear {
  Matrix input;
  bool input_is_by_token;  // Otherwise it has expert rows, as the output does.
  Norm norm;
  std::vector<PackedWeight> weights;
  Epilogue epilogue;
  const Routing* routing;
  Matrix residual;
  Matrix output;

  void run(const Step& step) const {
    visit_matmul(weights[0], [&]<class Matmul>() { multiply<Matmul>(step); });
  }

 private:
  struct Band {
    int expert, first_row, end_row;
  };

  template <class Matmul>
  void multiply(const Step& step) const {
    static thread_local std::vector<Band> band_scratch;
    const auto source_of = [&](int row) {
      const int expert = std::ranges::upper_bound(routing->starts, row) - routing->starts.begin() - 1;
      return RowSource{input_is_by_token ? routing->tokens[row] : row, weights[expert].format};
    };
    const auto operands =
        Operands<typename Matmul::Element>::prepare(step, input, norm, routing->tokens.size(), source_of);

    // By reference, since the other threads have thread-locals of their own.
    std::vector<Band>& bands = band_scratch;
    bands.clear();
    for (int expert = 0; expert < int(weights.size()); ++expert) {
      const int first = routing->starts[expert], rows = routing->starts[expert + 1] - first;
      const int count = operands.bands_for(rows);
      for (int band = 0; band < count; ++band)
        bands.push_back({expert, first + rows * band / count, first + rows * (band + 1) / count});
    }
    const int panels = weights[0].panels, items = bands.size() * panels;
    step.pool.run(items, [&](int item) {
      const Band& band = bands[item / panels];
      const int next = std::min(item + 1, items - 1);
      const uint32_t* next_panel = weights[bands[next / panels].expert].panel(next % panels);
      const PanelMatmul matmul{weights[band.expert], epilogue, residual, output};
      matmul.run<Matmul>(operands, band.first_row, band.end_row, item % panels, next_panel);
    });
  }
};

// Gives each token the weighted sum of its expert rows, in order of expert.
struct CombineExperts {
  Matrix input;
  const Routing* routing;
  Matrix residual;
  Matrix output;

  void run(const Step& step) const {
    const size_t top_k = routing->top_k;
    fill_vectors(step, residual, output, [&](int token, int column) {
      Vector sum{};
      for (const Routing::Choice& choice : std::span(routing->choices).subspan(token * top_k, top_k))
        sum = multiply_add(splat(choice.weight), load(input.row(choice.expert_row) + column), sum);
      return sum;
    });
  }
};

}  // namespace PATH_NAMESPACE
