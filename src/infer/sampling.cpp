#include "src/infer/sampling.h"

#include <algorithm>
#include <cmath>
#include <queue>

namespace lockstep {

// Tokens are taken from a heap, likeliest first, since a few hold most of the probability.
Index Sampling::draw(const std::vector<double>& scores, double uniform) const {
  const auto best = std::ranges::max_element(scores);
  if (temperature == 0) return best - scores.begin();
  const auto weight_of = [&](double score) { return std::exp((score - *best) / temperature); };
  std::vector<std::pair<double, Index>> all(scores.size());
  double total = 0;
  for (Index token = 0; token < std::ssize(scores); ++token) {
    all[token] = {scores[token], -token};
    total += weight_of(scores[token]);
  }
  std::priority_queue left(std::less<>(), std::move(all));
  std::vector<Index> tokens;
  std::vector<double> sums;
  const auto take = [&] {
    sums.push_back((sums.empty() ? 0 : sums.back()) + weight_of(left.top().first));
    tokens.push_back(-left.top().second);
    left.pop();
  };
  // The rank of the first token with which the sum passes `weight`.
  const auto rank_past = [&](double weight) {
    while (!left.empty() && (sums.empty() || sums.back() <= weight)) take();
    return std::min(std::ssize(sums) - 1, std::ranges::upper_bound(sums, weight) - sums.begin());
  };
  if (top_k > 0) {
    while (!left.empty() && std::ssize(sums) < top_k) take();
    total = sums.back();
  }
  if (top_p < 1) {
    const Index last = rank_past(top_p * total);
    total = sums[last];
  }
  const Index drawn = rank_past(uniform * total);
  return tokens[drawn];
}

}  // namespace lockstep
