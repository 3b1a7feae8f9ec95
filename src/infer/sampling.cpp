#include "src/infer/sampling.h"

#include <algorithm>
#include <cmath>
#include <queue>

#include "io/json.h"

namespace lockstep {

void Sampling::add_flags(cli::Flags& flags) {
  flags.topic("Sampling, where the model's generation_config.json does not give other defaults");
  flags.add("repetition-penalty", cli::number(repetition_penalty, cli::kPositive), "1",
            "Above 1 makes tokens less likely that the text has already.");
  flags.add("temperature", cli::number(temperature, cli::kNotNegative), "1",
            "Below 1 favours likely tokens; 0 takes the likeliest.");
  flags.add("top-k", cli::whole(top_k, 0), "",
            "Draw only from the N likeliest tokens, or with 0 from all.");
  flags.add(
      "top-p", cli::number(top_p, {.high = 1, .takes_low = false}), "1",
      "Then draw only from the fewest likeliest tokens that hold this share of the probability.");
  flags.add("seed", cli::whole(seed, 0, std::numeric_limits<Index>::max()), "0",
            "The same seed gives the same text.");
}

std::vector<std::string> Sampling::follow(const Task& task, const cli::Flags& flags) {
  constexpr const char* kName = "generation_config.json";
  if (!task.pretrained || !task.pretrained->files.contains(kName)) return {};
  nlohmann::json config = io::parse_json_object(task.pretrained->files.at(kName), kName);
  // Unless it is told to sample, transformers takes the likeliest token. These flags tell it so.
  if (io::member(config, "do_sample") == true) {
    if (io::member(config, "top_k").is_null()) config["top_k"] = 50;
  } else if (!flags.given("seed") && !flags.given("top-k") && !flags.given("top-p")) {
    config["temperature"] = 0;
  }
  std::vector<std::string> taken;
  for (const cli::Flag& flag : flags.all()) {
    std::string key = flag.name;
    std::ranges::replace(key, '-', '_');
    const nlohmann::json& value = io::member(config, key.c_str());
    const bool is_ours =
        key == "repetition_penalty" || key == "temperature" || key.starts_with("top_");
    if (!is_ours || flag.given() || value.is_null()) continue;
    flag.set(value.dump(), fmt::format("{}: {}", kName, key));
    taken.push_back(fmt::format("--{} {}", flag.name, flag.value.show()));
  }
  std::vector<std::string> notes;
  if (!taken.empty())
    notes.push_back(fmt::format("the model's own settings give {}.", join(taken, " ")));
  for (const auto& [key, neutral] : std::map<std::string, int>{
           {"min_p", 0}, {"no_repeat_ngram_size", 0}, {"num_beams", 1}, {"typical_p", 1}}) {
    if (const nlohmann::json& value = io::member(config, key.c_str());
        !value.is_null() && value != neutral)
      notes.push_back(fmt::format("{} sets {}, which is not built.", kName, key));
  }
  return notes;
}

void Sampling::penalize(std::vector<double>& scores, const std::vector<Index>& text) const {
  if (repetition_penalty == 1) return;
  for (const Index token : std::set(text.begin(), text.end()))
    scores[token] *= scores[token] < 0 ? repetition_penalty : 1 / repetition_penalty;
}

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
