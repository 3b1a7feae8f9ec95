#include "src/infer/generate.h"

#include <cstdio>

#include "io/encoding.h"
#include "io/predictions.h"
#include "src/checkpoint/open.h"
#include "src/data/corpus.h"
#include "src/data/tokenizer/tokenizer.h"
#include "src/infer/predictor.h"

namespace lockstep {
namespace {

// Prints each token at once, and ends the last line.
class TokenPrinter {
 public:
  explicit TokenPrinter(const Vocabulary& vocabulary) : vocabulary_(vocabulary) {}

  void print(std::string_view text) {
    if (text.empty()) return;
    std::fwrite(text.data(), 1, text.size(), stdout);
    std::fflush(stdout);
    at_line_start_ = text.back() == '\n';
  }

  void add(Index token) {
    const TokenKind kind = vocabulary_.kind();
    if (const auto& tokenizer = vocabulary_.tokenizer()) {
      unfinished_ += tokenizer->bytes_of(token);
      print(io::take_whole_characters(unfinished_, false));
    } else if (kind != TokenKind::kIds && token == vocabulary_.start()) {
      print("\n");
    } else if (kind == TokenKind::kBytes) {
      print(std::string(1, static_cast<char>(token)));
    } else {
      print((at_line_start_ ? "" : " ") +
            (kind == TokenKind::kIds ? std::to_string(token) : vocabulary_.words()[token]));
    }
  }

  void finish() {
    print(io::take_whole_characters(unfinished_, true));
    if (!at_line_start_) print("\n");
  }

 private:
  const Vocabulary& vocabulary_;
  std::string unfinished_;  // A token may end inside a character.
  bool at_line_start_ = true;
};

bool ends_text(const Task& task, Index token) {
  const auto& tokenizer = task.vocabulary->tokenizer();
  return (tokenizer && tokenizer->end_of_text() == token) ||
         (task.pretrained && std::ranges::count(task.pretrained->stop_tokens, token) > 0);
}

}  // namespace

void generate(const io::Path& path, const GenerateSettings& settings, Device& device) {
  const io::Checkpoint checkpoint = open_checkpoint(path, io::ReadMode::kModel);
  const SavedModel saved = SavedModel::read_from(checkpoint);
  if (!saved.task.vocabulary) refuse("{} is not a language model.", checkpoint.name);
  const Vocabulary& vocabulary = *saved.task.vocabulary;
  std::vector<Index> text;
  try {
    text = tokens_in(settings.prompt, vocabulary);
  } catch (const Error& error) {
    refuse("--prompt: {}", error.what());
  }
  io::PredictionLayout layout{.columns = std::vector<std::string>(vocabulary.size())};
  if (!settings.logits.empty()) {
    if (settings.logits.extension() != ".npy") refuse("--logits: its name must end in .npy.");
    io::check_output("--logits", settings.logits, io::predictions_kind(), {path});
  }
  const std::unique_ptr<Predictor> predictor =
      make_predictor(device, checkpoint, saved, std::ssize(text) + settings.length);

  TokenPrinter printer(vocabulary);
  if (vocabulary.tokenizer()) {
    printer.print(settings.prompt);
  } else {
    for (const Index token : text) printer.add(token);
  }
  std::vector<double> all_scores;
  for (Index i = 0; i < settings.length; ++i) {
    const std::vector<double> scores = predictor->scores_after(text);
    if (std::ranges::any_of(scores, [](double score) { return std::isnan(score); }))
      fail("the model's scores for token {} are not finite.", text.size() + 1);
    if (!settings.logits.empty()) std::ranges::copy(scores, std::back_inserter(all_scores));
    text.push_back(
        settings.sampling.draw(scores, key_for(settings.seed, Purpose::kGenerate).uniform(i)));
    if (ends_text(saved.task, text.back())) break;
    printer.add(text.back());
  }
  printer.finish();
  if (settings.logits.empty()) return;
  layout.rows = std::ssize(all_scores) / vocabulary.size();
  const auto writer = io::write_predictions(settings.logits, layout);
  writer->add(all_scores);
  writer->finish();
}

}  // namespace lockstep
