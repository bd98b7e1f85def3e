// Chooses each token's experts, and sorts the step's rows by expert.
#pragma once

#include <numeric>

#include "activation.h"
#include "step.h"

namespace PATH_NAMESPACE {

// A step has `top_k` expert rows for each token. They are in order of expert, and then of token.
struct Routing {
  struct Choice {
    int expert;
    float weight;
    int expert_row;
  };

  int top_k = 0;
  std::vector<Choice> choices;  // [token][top_k], in order of expert.
  std::vector<int> tokens;      // Of each expert row.
  std::vector<int> starts;      // Each expert's first row, and then the number of rows.
};

// The fields are those of a RouterSpec of layers/operations.py.
struct Route {
  Matrix logits;
  int top_k;
  bool is_sigmoid, renormalize;
  const float* expert_scales;
  const float* selection_bias;
  int num_groups, top_k_groups;
  Routing* routing;

  void run(const Step& step) const {
    const int rows = logits.rows(step);
    auto& choices = routing->choices;
    routing->top_k = top_k;
    choices.resize(rows * top_k);
    step.for_each_row(rows, [&](int row) { choose(logits.row(row), &choices[row * top_k]); });

    std::vector<int>& starts = routing->starts;
    starts.assign(logits.width + 1, 0);
    for (Routing::Choice& choice : choices) choice.expert_row = starts[choice.expert + 1]++;
    std::partial_sum(starts.begin(), starts.end(), starts.begin());
    routing->tokens.resize(choices.size());
    for (size_t index = 0; index < choices.size(); ++index) {
      choices[index].expert_row += starts[choices[index].expert];
      routing->tokens[choices[index].expert_row] = index / top_k;
    }
  }

 private:
  // Keeps the `count` candidates with the largest keys, in order of id. Ties go to the lower id. Unlike a
  // sort, this is safe when a key is NaN.
  static void keep_best(std::vector<int>& candidates, int count, const float* keys) {
    const auto is_less = [&](int left, int right) { return keys[left] < keys[right]; };
    for (auto next = candidates.begin(); next < candidates.begin() + count; ++next) {
      const auto best = std::max_element(next, candidates.end(), is_less);
      std::rotate(next, best, best + 1);
    }
    candidates.resize(count);
    std::sort(candidates.begin(), candidates.end());
  }

  void list_candidates(const float* keys, std::vector<int>& candidates) const {
    static thread_local std::vector<int> groups;
    static thread_local std::vector<float> group_keys;
    const int group_size = logits.width / num_groups;
    groups.resize(num_groups);
    std::iota(groups.begin(), groups.end(), 0);
    if (top_k_groups < num_groups) {
      group_keys.assign(num_groups, 0.0f);
      for (int group : groups) {
        candidates.resize(group_size);
        std::iota(candidates.begin(), candidates.end(), group * group_size);
        keep_best(candidates, std::min(2, group_size), keys);
        for (int expert : candidates) group_keys[group] += keys[expert];
      }
      keep_best(groups, top_k_groups, group_keys.data());
    }
    candidates.clear();
    for (int group : groups)
      for (int offset = 0; offset < group_size; ++offset) candidates.push_back(group * group_size + offset);
  }

  void choose(const float* row_logits, Routing::Choice* choices) const {
    static thread_local Scratch<float> scratch;
    static thread_local std::vector<int> chosen;
    const int num_experts = logits.width, padded = round_up(num_experts, kLanes);
    // A softmax's scores are not yet divided by their sum.
    float* scores = scratch.reserve(2 * padded);
    const float max_logit = *std::max_element(row_logits, row_logits + num_experts);
    for (int expert = 0; expert < num_experts; expert += kLanes) {
      const Vector values = load_masked(row_logits, expert, num_experts, max_logit);
      store(scores + expert, is_sigmoid ? sigmoid(values) : power_of_two((values - max_logit) * kLog2E));
    }
    // Logits keep apart what their scores would round together.
    const float* keys = row_logits;
    if (selection_bias) {
      for (int expert = 0; expert < num_experts; ++expert)
        scores[padded + expert] = scores[expert] + selection_bias[expert];
      keys = scores + padded;
    }
    list_candidates(keys, chosen);
    keep_best(chosen, top_k, keys);

    float total = 0;
    if (renormalize) {
      for (int expert : chosen) total += scores[expert];
      total += 1e-20f;
    } else {
      total = is_sigmoid ? 1.0f : std::accumulate(scores, scores + num_experts, 0.0f);
    }
    for (int expert : chosen) *choices++ = {expert, scores[expert] / total * expert_scales[expert], 0};
  }
};

}  // namespace PATH_NAMESPACE
