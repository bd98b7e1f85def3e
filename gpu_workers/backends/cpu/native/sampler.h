// Samples one token from one row of logits, without sorting the vocabulary.
//
// Tokens rank by logit, then by lower id. Each filter comes down to the last token that it
// keeps, found by selection. Sampling then walks the kept tokens in order of id.
#pragma once

#include <algorithm>
#include <string_view>
#include <utility>
#include <vector>

#include "step.h"

namespace PATH_NAMESPACE {

using TokenValues = std::vector<std::pair<int, float>>;

// The fields of SamplerInput in sampling/interface.py, which says what they mean. module.cpp reads each
// from Python by this name.
#define SAMPLER_INPUT_FIELDS(FIELD)        \
  FIELD(int, row)                          \
  FIELD(float, temperature)                \
  FIELD(double, uniform)                   \
  FIELD(int, top_k)                        \
  FIELD(float, top_p)                      \
  FIELD(float, min_p)                      \
  FIELD(float, typical_p)                  \
  FIELD(TokenValues, logit_bias)           \
  FIELD(float, repetition_penalty)         \
  FIELD(float, frequency_penalty)          \
  FIELD(float, presence_penalty)           \
  FIELD(Int32Span, history)                \
  FIELD(int, num_prompt_tokens)            \
  FIELD(std::string_view, grammar_bitmask) \
  FIELD(int, num_top_logprobs)             \
  FIELD(int, forced_token)                 \
  FIELD(int, num_beam_candidates)

struct SamplerInput {
#define DECLARE(Type, name) Type name;
  SAMPLER_INPUT_FIELDS(DECLARE)
#undef DECLARE
};

struct SamplerOutput {
  int token_id = -1;  // Stays -1 if a logit is not finite or every token is banned.
  float logprob = 0;
  TokenValues top_logprobs;
  int rank = 0;
};

class Sampler {
 public:
  // Probabilities here are unnormalised: the likeliest token has 1.
  SamplerOutput sample(const float* logits, int vocab_size, const SamplerInput& params) {
    vocab_size_ = vocab_size;
    // Zero times a logit is zero, unless the logit is not finite.
    Vector zeros{}, maxima = splat(-kInfinity);
    for (int token = 0; token < vocab_size_; token += kLanes) {
      const Vector logit = at(logits, token, /*past_the_end=*/logits[0]);
      zeros += logit * 0.0f;
      maxima = maximum(maxima, logit);
    }
    if (any(zeros != 0)) return {};

    probs_ = prob_scratch_.reserve(round_up(vocab_size_, kRun));
    const float max_logit = max_lane(maxima);
    const float log_total = logarithm(compute_probs(logits, max_logit, 1.0f));
    SamplerOutput result;
    if (params.num_beam_candidates > 0) {
      const float* logprobs = process_logits(logits, params, max_logit, log_total);
      return {.token_id = 0, .top_logprobs = list_best(logprobs, params.num_beam_candidates, 0, 0)};
    }
    if (params.num_top_logprobs > 0)
      result.top_logprobs = list_best(logits, params.num_top_logprobs, max_logit, log_total);

    const float* processed = process_logits(logits, params, 0, 0);
    const float max_processed = processed == logits ? max_logit : largest(processed);
    if (max_processed == -kInfinity) return {};
    if (params.forced_token >= 0) {
      result.token_id = params.forced_token;
      result.rank = rank_of(logits, params.forced_token);
    } else if (params.temperature == 0) {
      result.token_id = first_equal(processed, max_processed);
    } else {
      double total = compute_probs(processed, max_processed, std::min(1.0f / params.temperature, kLargest));
      if (params.top_k > 0 || params.top_p < 1 || params.min_p > 0)
        total = drop_after(last_kept(processed, total, params), processed, params.min_p);
      if (params.typical_p < 1) total = keep_typical(processed, total, params.typical_p);
      result.token_id = walk(params.uniform * total);
    }
    result.logprob = logits[result.token_id] - max_logit - log_total;
    return result;
  }

 private:
  static constexpr int kRun = 256;  // Probabilities are summed in runs, so the walk can skip ahead.
  static constexpr float kLargest = 1e30f;

  struct Candidate {
    float logit;
    int token;
    bool operator<(const Candidate& other) const {
      return logit > other.logit || (logit == other.logit && token < other.token);
    }
  };

  INLINE Vector at(const float* logits, int token, float past_the_end = -kInfinity) const {
    return token + kLanes <= vocab_size_ ? load(logits + token) : load_masked(logits, token, vocab_size_, past_the_end);
  }

  float largest(const float* logits) const {
    Vector maxima = splat(-kInfinity);
    for (int token = 0; token < vocab_size_; token += kLanes) maxima = maximum(maxima, at(logits, token));
    return max_lane(maxima);
  }

  int first_equal(const float* logits, float value) const {
    int token = 0;
    while (!any(at(logits, token) == value)) token += kLanes;
    while (logits[token] != value) ++token;
    return token;
  }

  int rank_of(const float* logits, int token) const {
    const float logit = logits[token];
    int rank = 1;
    for (int other = 0; other < token; ++other) rank += logits[other] >= logit;
    for (int other = token + 1; other < vocab_size_; ++other) rank += logits[other] > logit;
    return rank;
  }

  template <class Prob>
  INLINE double fill_probs(const Prob& prob_of) {
    run_totals_.clear();
    double total = 0;
    for (int first = 0; first < vocab_size_; first += kRun) {
      const float run_total = sum_columns(first, std::min(vocab_size_, first + kRun), [&](int token, Vector sums) {
        const Vector prob = prob_of(token);
        store(probs_ + token, prob);
        return sums + prob;
      });
      total += run_totals_.emplace_back(run_total);
    }
    return total;
  }

  double compute_probs(const float* logits, float max_logit, float inverse_temperature) {
    const float factor = inverse_temperature * kLog2E;
    return fill_probs([&](int token) { return power_of_two((at(logits, token) - max_logit) * factor); });
  }

  double drop_after(Candidate last, const float* logits, float min_p) {
    return fill_probs([&](int token) {
      const Vector logit = at(logits, token), prob = load(probs_ + token);
      const Integers ranked = (logit > last.logit) | ((logit == last.logit) & (lane_numbers(token) <= last.token));
      return ranked & (prob >= min_p) ? prob : Vector{};
    });
  }

  TokenValues list_best(const float* logits, int count, float max_logit, float log_total) {
    keep_best(logits, count);
    std::sort(candidates_.begin(), candidates_.end());
    TokenValues listed;
    for (Candidate best : candidates_) listed.emplace_back(best.token, best.logit - max_logit - log_total);
    return listed;
  }

  // Leaves the best `count` tokens in candidates_, the worst of them last.
  void keep_best(const float* logits, int count) {
    candidates_.clear();
    float threshold = -kInfinity;
    const auto trim = [&] {
      const size_t kept = std::min<size_t>(count, candidates_.size());
      if (kept == 0) return;
      std::nth_element(candidates_.begin(), candidates_.begin() + kept - 1, candidates_.end());
      candidates_.resize(kept);
      threshold = candidates_.back().logit;
    };
    for (int first = 0; first < vocab_size_; first += kLanes) {
      if (!any(at(logits, first) > threshold)) continue;
      for (int token = first; token < std::min(vocab_size_, first + kLanes); ++token)
        if (logits[token] > threshold) candidates_.push_back({logits[token], token});
      if (candidates_.size() >= 2 * size_t(count)) trim();
    }
    trim();
  }

  // Whole numbers, so that a sum is the same in whatever order selection leaves the candidates.
  uint64_t mass(size_t first, size_t end) const {
    uint64_t sum = 0;
    for (size_t index = first; index < end; ++index) sum += int64_t(probs_[candidates_[index].token] * 0x1p40f);
    return sum;
  }

  Candidate last_kept(const float* logits, double total, const SamplerInput& params) {
    double wanted;
    if (params.top_k > 0 && params.top_k < vocab_size_) {
      keep_best(logits, params.top_k);
      if (params.top_p >= 1) return candidates_.back();
      wanted = double(params.top_p) * mass(0, candidates_.size());
    } else if (params.top_p < 1) {
      // All tokens below this probability together hold less than top-p leaves out.
      const float least = std::min(1.0, (1.0 - params.top_p) * total / vocab_size_);
      candidates_.clear();
      for (int first = 0; first < vocab_size_; first += kLanes) {
        if (!any(load(probs_ + first) >= least)) continue;
        for (int token = first; token < std::min(vocab_size_, first + kLanes); ++token)
          if (probs_[token] >= least) candidates_.push_back({logits[token], token});
      }
      wanted = params.top_p * total * 0x1p40;
    } else {
      return {-kInfinity, vocab_size_};
    }
    return last_within(wanted);
  }

  // Ranks tokens by how near their logit is to the expected one, which is nearness to the entropy.
  double keep_typical(const float* logits, double total, float typical_p) {
    double expected = 0;
    for (int token = 0; token < vocab_size_; ++token)
      if (probs_[token] > 0) expected += probs_[token] / total * logits[token];
    float* nearness = nearness_scratch_.reserve(round_up(vocab_size_, kLanes));
    candidates_.clear();
    for (int token = 0; token < vocab_size_; ++token) {
      nearness[token] = -std::abs(logits[token] - expected);
      if (probs_[token] > 0) candidates_.push_back({nearness[token], token});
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

  // Rounding may leave a little of `target` over; the last token with any probability takes it.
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
    const int end = std::min(vocab_size_, (chosen_run + 1) * kRun);
    for (int token = chosen_run * kRun; token < end && remaining >= 0; ++token) {
      if (probs_[token] == 0) continue;
      chosen = token;
      remaining -= probs_[token];
    }
    return chosen;
  }

  // Subtracts the last two arguments, then applies the grammar, the biases and the penalties.
  const float* process_logits(const float* logits, const SamplerInput& params, float max_logit, float log_total) {
    const bool is_plain = params.logit_bias.empty() && params.history.empty() && params.grammar_bitmask.empty();
    if (is_plain && !params.num_beam_candidates) return logits;
    float* processed = processed_scratch_.reserve(round_up(vocab_size_, kLanes));
    for (int token = 0; token < vocab_size_; token += kLanes) {
      Vector value = at(logits, token) - max_logit - log_total;
      if (!params.grammar_bitmask.empty()) {
        const Words bits = Words{} + (load<uint32_t>(params.grammar_bitmask.data() + token / 32 * 4) >> token % 32);
        value = (bits >> (Words)lane_numbers(0) & 1u) != 0 ? value : splat(-kInfinity);
      }
      store(processed + token, value);
    }
    for (auto [token, bias] : params.logit_bias) processed[token] += bias;
    counts_.resize(vocab_size_);
    // The low bit says that a token was seen at all; the rest counts it in the output.
    for (size_t index = 0; index < params.history.size(); ++index) {
      int& count = counts_[params.history[index]];
      count = (count | 1) + (int(index) >= params.num_prompt_tokens ? 2 : 0);
    }
    for (int token : params.history) {
      const int count = std::exchange(counts_[token], 0);
      float& logit = processed[token];
      if (count == 0 || logit == -kInfinity) continue;
      logit = logit > 0 ? logit / params.repetition_penalty : logit * params.repetition_penalty;
      logit = std::clamp(logit, -kLargest, kLargest);
      if (count > 1) logit -= params.frequency_penalty * (count / 2) + params.presence_penalty;
    }
    return processed;
  }

  int vocab_size_ = 0;
  float* probs_ = nullptr;
  Scratch<float> prob_scratch_, processed_scratch_, nearness_scratch_;
  std::vector<float> run_totals_;
  std::vector<Candidate> candidates_;
  std::vector<int> counts_;
};

}  // namespace PATH_NAMESPACE
