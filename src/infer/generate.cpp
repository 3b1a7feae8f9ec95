#include "src/infer/generate.h"

#include <cstdio>

#include "io/encoding.h"
#include "io/predictions.h"
#include "src/checkpoint/open.h"
#include "src/data/corpus.h"
#include "src/data/tokenizer/tokenizer.h"
#include "src/job/shared_errors.h"

namespace lockstep {
namespace {

// Prints each token at once, and ends the last line.
class TokenPrinter {
 public:
  explicit TokenPrinter(const Vocabulary& vocabulary) : vocabulary_(vocabulary) {}

  void print(std::string_view text) {
    if (text.empty()) return;
    printed += text;
    std::fwrite(text.data(), 1, text.size(), stdout);
    std::fflush(stdout);
    at_line_start_ = text.back() == '\n';
  }

  void add(Index token) {
    const TokenKind kind = vocabulary_.kind();
    if (const auto& tokenizer = vocabulary_.tokenizer()) {
      const std::string_view bytes = tokenizer->bytes_of(token);
      // SentencePiece puts a space before a text's first word.
      unfinished_ +=
          bytes.substr(printed.empty() && unfinished_.empty() && bytes.starts_with(' ') ? 1 : 0);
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
    if (!at_line_start_) print_out("\n");
    std::fflush(stdout);
  }

  std::string printed;

 private:
  const Vocabulary& vocabulary_;
  std::string unfinished_;  // A token may end inside a character.
  bool at_line_start_ = true;
};

}  // namespace

Generator::Generator(const Job& job, const io::Path& path, Sampling& sampling,
                     const cli::Flags& flags)
    : checkpoint_(open_checkpoint(path, io::ReadMode::kModel)),
      saved_(SavedModel::read_from(checkpoint_)),
      sampling_(sampling) {
  if (!task().vocabulary) refuse("{} is not a language model.", checkpoint_.name);
  for (const std::string& text : sampling.follow(task(), flags)) note(job, text);
  if (const auto& tokenizer = task().vocabulary->tokenizer()) {
    if (const std::optional<TokenId> end = tokenizer->end_of_text()) stop_at(*end);
  }
  if (task().pretrained)
    stop_tokens_.insert(task().pretrained->stop_tokens.begin(),
                        task().pretrained->stop_tokens.end());
}

void Generator::load(Device& device, Index longest) {
  predictor_ = make_predictor(device, checkpoint_, saved_, longest);
}

std::string Generator::continue_text(
    std::vector<Index> text, Index length, const std::string& prompt,
    const std::function<void(const std::vector<double>&)>& on_scores) {
  const Vocabulary& vocabulary = *task().vocabulary;
  TokenPrinter printer(vocabulary);
  if (vocabulary.tokenizer()) {
    printer.print(prompt);
  } else {
    for (const Index token : text) printer.add(token);
  }
  const size_t before = printer.printed.size();
  for (Index i = 0; i < length; ++i) {
    std::vector<double> scores = predictor_->scores_after(text);
    if (std::ranges::any_of(scores, [](double score) { return std::isnan(score); }))
      fail("the model's scores for token {} are not finite.", text.size() + 1);
    if (on_scores) on_scores(scores);
    sampling_.penalize(scores, text);
    text.push_back(
        sampling_.draw(scores, key_for(sampling_.seed, Purpose::kGenerate).uniform(draws_++)));
    if (stop_tokens_.contains(text.back())) break;
    printer.add(text.back());
  }
  printer.finish();
  return printer.printed.substr(before);
}

void generate(Generator& generator, Device& device, const std::string& prompt, Index length,
              const io::Path& logits) {
  const Vocabulary& vocabulary = *generator.task().vocabulary;
  std::vector<Index> text;
  try {
    text = tokens_in(prompt, vocabulary);
  } catch (const Error& error) {
    refuse("--prompt: {}", error.what());
  }
  generator.load(device, std::ssize(text) + length);
  std::vector<double> all_scores;
  generator.continue_text(text, length, prompt, [&](const std::vector<double>& scores) {
    if (!logits.empty()) std::ranges::copy(scores, std::back_inserter(all_scores));
  });
  if (logits.empty()) return;
  const auto writer = io::write_predictions(logits, {std::ssize(all_scores) / vocabulary.size(),
                                                     std::vector<std::string>(vocabulary.size())});
  writer->add(all_scores);
  writer->finish();
}

}  // namespace lockstep
