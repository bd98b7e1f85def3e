// Picks one token from one row of logits, without sorting the vocabulary.
//
// Tokens rank by logit, then by lower id. Each filter comes down to the last token that it
// keeps, found by selection. The draw then walks the kept tokens in order of id.
#pragma once

#include <algorithm>
#include <utility>
#include <vector>

#include "step.h"

namespace PATH_NAMESPACE {

struct Draw {
  int row;
  float temperature;
  int top_k;
  float top_p, min_p;
  double uniform;
  int top_logprobs;
  std::vector<std::pair<int, float>> biases;  // Minus infinity bans a token.
  float repetition_penalty, frequency_penalty, presence_penalty;
  std::span<const int32_t> history;  // Empty when there is no penalty.
  int prompt_length;
  const char* allowed;  // One bit for each token, or none.
  int forced;           // The token to report, or -1 to pick one.
  int candidates;       // Above 0, only list this many of the best adjusted logprobs.
  float typical_p;
};

struct Pick {
  int token = -1;  // Stays -1 if a logit is not finite or every token is banned.
  float logprob = 0;
  std::vector<std::pair<int, float>> top;
};

class Sampler {
 public:
  Pick pick(const float* logits, int vocabulary, const Draw& draw) {
    size_ = vocabulary;
    Vector poison{};
    for (int token = 0; token < size_; token += kLanes) poison += load_masked(logits, token, size_, 0) * 0.0f;
    if (sum_lanes(poison) != 0) return {};

    weights_ = weight_scratch_.reserve(round_up(size_, kRun));
    const float peak = largest(logits);
    const float log_total = std::log(weigh(logits, peak, 1.0f));
    Pick result;
    if (draw.candidates > 0) return {0, 0, list_best(adjust(logits, draw, peak, log_total), draw.candidates, 0, 0)};
    if (draw.top_logprobs > 0) result.top = list_best(logits, draw.top_logprobs, peak, log_total);

    const float* adjusted = adjust(logits, draw, 0, 0);
    const float adjusted_peak = adjusted == logits ? peak : largest(adjusted);
    if (adjusted_peak == -kInfinity) return {};
    if (draw.forced >= 0) {
      result.token = draw.forced;
    } else if (draw.temperature == 0) {
      result.token = first_equal(adjusted, adjusted_peak);
    } else {
      double total = weigh(adjusted, adjusted_peak, std::min(1.0f / draw.temperature, kLargest));
      if (draw.top_k > 0 || draw.top_p < 1 || draw.min_p > 0)
        total = drop_after(last_kept(adjusted, total, draw), adjusted, draw.min_p);
      if (draw.typical_p < 1) total = keep_typical(adjusted, total, draw.typical_p);
      result.token = walk(draw.uniform * total);
    }
    result.logprob = logits[result.token] - peak - log_total;
    return result;
  }

 private:
  static constexpr int kRun = 256;  // Weights are summed in runs, so the walk can skip ahead.
  static constexpr float kLargest = 1e30f;

  struct Candidate {
    float logit;
    int token;
    bool operator<(const Candidate& other) const {
      return logit > other.logit || (logit == other.logit && token < other.token);
    }
  };

  INLINE Vector at(const float* logits, int token) const {
    return token + kLanes <= size_ ? load(logits + token) : load_masked(logits, token, size_, -kInfinity);
  }

  float largest(const float* logits) const {
    Vector peaks = splat(-kInfinity);
    for (int token = 0; token < size_; token += kLanes) peaks = maximum(peaks, at(logits, token));
    return largest_lane(peaks);
  }

  int first_equal(const float* logits, float value) const {
    int token = 0;
    while (!any(at(logits, token) == value)) token += kLanes;
    while (logits[token] != value) ++token;
    return token;
  }

  template <class Weight>
  INLINE double fill_weights(const Weight& weight_of) {
    run_totals_.clear();
    double total = 0;
    for (int first = 0; first < size_; first += kRun) {
      Vector sum{};
      for (int token = first; token < std::min(size_, first + kRun); token += kLanes) {
        const Vector weight = weight_of(token);
        store(weights_ + token, weight);
        sum += weight;
      }
      total += run_totals_.emplace_back(sum_lanes(sum));
    }
    return total;
  }

  double weigh(const float* logits, float peak, float inverse_temperature) {
    const float factor = inverse_temperature * kLog2E;
    return fill_weights([&](int token) { return power_of_two((at(logits, token) - peak) * factor); });
  }

  double drop_after(Candidate last, const float* logits, float min_p) {
    return fill_weights([&](int token) {
      const Vector logit = at(logits, token), weight = load(weights_ + token);
      const Integers ranked = (logit > last.logit) | ((logit == last.logit) & (lane_numbers(token) <= last.token));
      return ranked & (weight >= min_p) ? weight : Vector{};
    });
  }

  std::vector<std::pair<int, float>> list_best(const float* logits, int count, float peak, float log_total) {
    keep_best(logits, count);
    std::sort(candidates_.begin(), candidates_.end());
    std::vector<std::pair<int, float>> listed;
    for (Candidate best : candidates_) listed.emplace_back(best.token, best.logit - peak - log_total);
    return listed;
  }

  // Leaves the best `count` tokens in candidates_, the worst of them last.
  void keep_best(const float* logits, int count) {
    candidates_.clear();
    float bar = -kInfinity;
    const auto trim = [&] {
      const size_t kept = std::min<size_t>(count, candidates_.size());
      if (kept == 0) return;
      std::nth_element(candidates_.begin(), candidates_.begin() + kept - 1, candidates_.end());
      candidates_.resize(kept);
      bar = candidates_.back().logit;
    };
    for (int first = 0; first < size_; first += kLanes) {
      if (!any(at(logits, first) > bar)) continue;
      for (int token = first; token < std::min(size_, first + kLanes); ++token)
        if (logits[token] > bar) candidates_.push_back({logits[token], token});
      if (candidates_.size() >= 2 * size_t(count)) trim();
    }
    trim();
  }

  // Whole numbers, so that a sum is the same in whatever order selection leaves the candidates.
  uint64_t mass(size_t first, size_t end) const {
    uint64_t sum = 0;
    for (size_t index = first; index < end; ++index) sum += int64_t(weights_[candidates_[index].token] * 0x1p40f);
    return sum;
  }

  Candidate last_kept(const float* logits, double total, const Draw& draw) {
    double wanted;
    if (draw.top_k > 0 && draw.top_k < size_) {
      keep_best(logits, draw.top_k);
      if (draw.top_p >= 1) return candidates_.back();
      wanted = double(draw.top_p) * mass(0, candidates_.size());
    } else if (draw.top_p < 1) {
      // All tokens below this weight together hold less than top-p leaves out.
      const float least = std::min(1.0, (1.0 - draw.top_p) * total / size_);
      candidates_.clear();
      for (int first = 0; first < size_; first += kLanes) {
        if (!any(load(weights_ + first) >= least)) continue;
        for (int token = first; token < std::min(size_, first + kLanes); ++token)
          if (weights_[token] >= least) candidates_.push_back({logits[token], token});
      }
      wanted = draw.top_p * total * 0x1p40;
    } else {
      return {-kInfinity, size_};
    }
    return last_within(wanted);
  }

  // Ranks tokens by how near their logit is to the expected one, which is nearness to the entropy.
  double keep_typical(const float* logits, double total, float typical_p) {
    double expected = 0;
    for (int token = 0; token < size_; ++token)
      if (weights_[token] > 0) expected += weights_[token] / total * logits[token];
    float* nearness = nearness_scratch_.reserve(round_up(size_, kLanes));
    candidates_.clear();
    for (int token = 0; token < size_; ++token) {
      nearness[token] = -std::abs(logits[token] - expected);
      if (weights_[token] > 0) candidates_.push_back({nearness[token], token});
    }
    return drop_after(last_within(typical_p * total * 0x1p40), nearness, 0);
  }

  // The candidate at which the best ones' mass reaches `wanted`.
  Candidate last_within(double wanted) {
    size_t first = 0, end = candidates_.size();
    uint64_t before = 0;
    while (end - first > 1) {
      const size_t middle = (first + end) / 2;
      std::nth_element(candidates_.begin() + first, candidates_.begin() + middle, candidates_.begin() + end);
      const uint64_t reached = before + mass(first, middle);
      if (reached >= wanted) {
        end = middle;
      } else {
        first = middle;
        before = reached;
      }
    }
    return candidates_[first];
  }

  // Rounding may leave a little of `target` over; the last token with any weight takes it.
  int walk(double target) const {
    int chosen_run = 0;
    double remaining = target;
    for (size_t run = 0; run < run_totals_.size() && target >= 0; ++run) {
      if (run_totals_[run] == 0) continue;
      chosen_run = run;
      remaining = target;
      target -= run_totals_[run];
    }
    int chosen = 0;
    for (int token = chosen_run * kRun; token < std::min(size_, (chosen_run + 1) * kRun) && remaining >= 0; ++token) {
      if (weights_[token] == 0) continue;
      chosen = token;
      remaining -= weights_[token];
    }
    return chosen;
  }

  const float* adjust(const float* logits, const Draw& draw, float peak, float log_total) {
    if (draw.biases.empty() && draw.history.empty() && !draw.allowed && !draw.candidates) return logits;
    float* adjusted = adjusted_scratch_.reserve(round_up(size_, kLanes));
    for (int token = 0; token < size_; token += kLanes) {
      Vector value = at(logits, token) - peak - log_total;
      if (draw.allowed) {
        const Words bits = Words{} + (load<uint32_t>(draw.allowed + token / 32 * 4) >> token % 32);
        value = (bits >> (Words)lane_numbers(0) & 1u) != 0 ? value : splat(-kInfinity);
      }
      store(adjusted + token, value);
    }
    for (auto [token, bias] : draw.biases) adjusted[token] += bias;
    counts_.resize(size_);
    // The low bit says that a token was seen at all; the rest counts it in the output.
    for (size_t index = 0; index < draw.history.size(); ++index) {
      int& count = counts_[draw.history[index]];
      count = (count | 1) + (int(index) >= draw.prompt_length ? 2 : 0);
    }
    for (int token : draw.history) {
      const int count = std::exchange(counts_[token], 0);
      float& logit = adjusted[token];
      if (count == 0 || logit == -kInfinity) continue;
      logit = logit > 0 ? logit / draw.repetition_penalty : logit * draw.repetition_penalty;
      logit = std::clamp(logit, -kLargest, kLargest);
      if (count > 1) logit -= draw.frequency_penalty * (count / 2) + draw.presence_penalty;
    }
    return adjusted;
  }

  int size_ = 0;
  float* weights_ = nullptr;
  Scratch<float> weight_scratch_, adjusted_scratch_, nearness_scratch_;
  std::vector<float> run_totals_;
  std::vector<Candidate> candidates_;
  std::vector<int> counts_;
};

}  // namespace PATH_NAMESPACE
