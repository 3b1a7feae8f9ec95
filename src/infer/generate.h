#pragma once

#include "src/infer/predictor.h"
#include "src/infer/sampling.h"
#include "src/job/job.h"

namespace lockstep {

// Draws tokens from a language model, and prints each at once.
class Generator {
 public:
  // `sampling` is the one that `flags` are bound to.
  Generator(const Job& job, const io::Path& path, Sampling& sampling, const cli::Flags& flags);

  const Task& task() const { return saved_.task; }
  void load(Device& device, Index longest);  // That is the length that a text will reach.
  void stop_at(Index token) { stop_tokens_.insert(token); }

  // Prints `prompt`, and then up to `length` tokens after `text`. Returns what it added.
  std::string continue_text(std::vector<Index> text, Index length, const std::string& prompt,
                            const std::function<void(const std::vector<double>&)>& on_scores = {});

 private:
  io::Checkpoint checkpoint_;
  SavedModel saved_;
  const Sampling& sampling_;
  std::set<Index> stop_tokens_;
  std::unique_ptr<Predictor> predictor_;
  Index draws_ = 0;
};

// Prints the prompt and what follows it. `logits` may be empty.
void generate(Generator& generator, Device& device, const std::string& prompt, Index length,
              const io::Path& logits);

struct ChatSettings {
  std::string system;
  Index length = 0;
  Index context = 0;
};

// Answers each line of standard input.
void chat(const Job& job, Generator& generator, Device& device, const ChatSettings& settings);

}  // namespace lockstep
