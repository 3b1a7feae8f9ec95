#include "src/infer/generate.h"

#include <cmath>

#include "src/infer/scoring.h"
#include "src/model/layers/layers.h"

namespace lockstep {
namespace {

// Gives the scores of the token that follows a text, which may only grow from call to call.
class Predictor {
 public:
  Predictor(Device& device, const io::Checkpoint& checkpoint, SavedModel saved)
      : task_(saved.task) {
    if (task_.streams) saved.task.input = {1};
    context_ = saved.task.input.front();
    replica_ = std::make_unique<Replica>(device, saved.model(), saved.task, Capacity{1});
    load_weights(checkpoint, *replica_);
  }

  std::vector<double> scores_after(const std::vector<Index>& text) {
    const Index length = std::ssize(text);
    std::vector<Index> ids(context_);
    // Where every position predicts, a short text starts at the first, as the samples of training
    // did.
    const Index row = task_.every_position ? std::min(length, context_ - 1) : 0;
    const Index before = task_.every_position ? row + 1 : context_;
    ConstTensor outputs;
    for (fed_ = task_.streams ? fed_ : length; fed_ <= length; ++fed_) {
      for (Index i = 0; i < context_; ++i) {
        const Index position = fed_ - before + i;
        ids[i] = position < 0 || position >= length ? task_.vocabulary->start() : text[position];
      }
      outputs = replica_->model.forward({.stream = *replica_->stream,
                                         .samples = 1,
                                         .tokens = {ids},
                                         .continues = task_.streams && fed_ > 0},
                                        {});
    }
    if (is_tree(task_.loss))
      return tree_log_probabilities(*replica_->model.nodes().back().layer, replica_->device,
                                    *replica_->stream, row);
    const std::vector<float> logits = read_back(*replica_->stream, outputs.row(row));
    return {logits.begin(), logits.end()};
  }

 private:
  Task task_;
  Index context_ = 0;
  Index fed_ = 0;
  std::unique_ptr<Replica> replica_;
};

Index draw(const std::vector<double>& scores, double temperature, Index top_k, double uniform) {
  std::vector<Index> likeliest(scores.size());
  std::iota(likeliest.begin(), likeliest.end(), 0);
  const Index count = temperature == 0 ? 1
                      : top_k > 0      ? std::min(top_k, std::ssize(scores))
                                       : std::ssize(scores);
  std::ranges::partial_sort(likeliest, likeliest.begin() + count, {},
                            [&](Index token) { return std::pair(-scores[token], token); });
  std::vector<double> below(count, 1);
  for (Index i = 1; i < count; ++i)
    below[i] = below[i - 1] + std::exp((scores[likeliest[i]] - scores[likeliest[0]]) / temperature);
  return likeliest[std::min<Index>(
      count - 1, std::ranges::upper_bound(below, uniform * below.back()) - below.begin())];
}

// Returns whether the text now ends a line.
bool print_token(const Vocabulary& vocabulary, Index token, bool at_line_start) {
  const bool ends_line = vocabulary.kind() != TokenKind::kIds && token == vocabulary.start();
  if (ends_line || vocabulary.kind() == TokenKind::kBytes) {
    std::putchar(ends_line ? '\n' : static_cast<int>(token));
  } else {
    fmt::print(
        "{}{}", at_line_start ? "" : " ",
        vocabulary.kind() == TokenKind::kIds ? std::to_string(token) : vocabulary.words()[token]);
  }
  std::fflush(stdout);
  return ends_line;
}

}  // namespace

void generate(const io::Checkpoint& checkpoint, const GenerateSettings& settings, Device& device) {
  const SavedModel saved = SavedModel::read_from(checkpoint);
  if (!saved.task.vocabulary) refuse("{} is not a language model.", checkpoint.name);
  const Vocabulary& vocabulary = *saved.task.vocabulary;
  std::vector<Index> text;
  try {
    text = tokens_in(settings.prompt, vocabulary);
  } catch (const Error& error) {
    refuse("--prompt: {}", error.what());
  }
  Predictor predictor(device, checkpoint, saved);
  bool at_line_start = true;
  for (const Index token : text) at_line_start = print_token(vocabulary, token, at_line_start);
  for (Index i = 0; i < settings.length; ++i) {
    text.push_back(draw(predictor.scores_after(text), settings.temperature, settings.top_k,
                        key_for(settings.seed, Purpose::kGenerate).uniform(i)));
    at_line_start = print_token(vocabulary, text.back(), at_line_start);
  }
  if (!at_line_start) fmt::print("\n");
}

}  // namespace lockstep
