#include <cmath>

#include "src/commands/command.h"
#include "src/infer/scoring.h"
#include "src/job/together.h"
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
    // Where every place predicts, a short text starts at the first, as the samples of training did.
    const Index row = task_.every_position ? std::min(length, context_ - 1) : 0;
    const Index before = task_.every_position ? row + 1 : context_;
    ConstTensor outputs;
    for (fed_ = task_.streams ? fed_ : length; fed_ <= length; ++fed_) {
      for (Index i = 0; i < context_; ++i) {
        const Index place = fed_ - before + i;
        ids[i] = place < 0 || place >= length ? task_.vocabulary->start() : text[place];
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

class GenerateCommand : public Command {
 public:
  void add_flags(cli::Flags& flags) override {
    flags.operand(cli::path(path_, "CHECKPOINT"));
    flags.add("prompt", cli::text(prompt_, "TEXT"), "",
              "The text to go on from. For a model of ids, their numbers.");
    flags.add("length", cli::whole(length_, 0, Index{1} << 30), "100", "How many tokens to add.");
    flags.add("temperature", cli::number(temperature_, cli::kNotNegative), "1",
              "Below 1 favours likely tokens; 0 takes the likeliest.");
    flags.add("top-k", cli::whole(top_k_, 1), "", "Draw only from the N likeliest tokens.");
    flags.add("seed", cli::whole(seed_, 0, std::numeric_limits<Index>::max()), "0",
              "The same seed gives the same text.");
    add_hardware_flags(flags, hardware_);
  }

  std::string_view usage() const override {
    return "lockstep generate CHECKPOINT [FLAGS]\n\nWrites text with a language model.";
  }

  std::string_view examples() const override {
    return "  lockstep generate runs/lstm/best.h5 --prompt \"in the beginning\" --temperature 0.8 "
           "--top-k 40\n";
  }

  ExitStatus run(Job& job, const cli::Flags& /*flags*/) override {
    const Hardware hardware = open_hardware(job, hardware_);
    by_leader(job, [&] { write_text(*hardware.device); });
    return ExitStatus::kDone;
  }

 private:
  void write_text(Device& device) const {
    const io::Checkpoint checkpoint = io::read_model(path_);
    const SavedModel saved = SavedModel::read_from(checkpoint);
    if (!saved.task.vocabulary) refuse("{} is not a language model.", path_.string());
    const Vocabulary& vocabulary = *saved.task.vocabulary;
    std::vector<Index> text;
    try {
      text = tokens_in(prompt_, vocabulary);
    } catch (const Error& error) {
      refuse("--prompt: {}", error.what());
    }
    Predictor predictor(device, checkpoint, saved);
    bool at_line_start = true;
    for (const Index token : text) at_line_start = print_token(vocabulary, token, at_line_start);
    for (Index i = 0; i < length_; ++i) {
      text.push_back(draw(predictor.scores_after(text), temperature_, top_k_,
                          key_for(seed_, Purpose::kGenerate).uniform(i)));
      at_line_start = print_token(vocabulary, text.back(), at_line_start);
    }
    if (!at_line_start) fmt::print("\n");
  }

  io::Path path_;
  std::string prompt_;
  Index length_ = 0;
  double temperature_ = 0;
  Index top_k_ = 0;
  Index seed_ = 0;
  HardwareSettings hardware_;
};

}  // namespace

std::unique_ptr<Command> make_generate_command() { return std::make_unique<GenerateCommand>(); }

}  // namespace lockstep
