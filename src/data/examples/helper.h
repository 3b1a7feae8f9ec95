#pragma once

#include "src/data/documents.h"
#include "src/data/tokenizer/tokenizer.h"

// Chat templates are Jinja and Parquet needs Arrow, so a Python process reads and renders examples.
namespace lockstep {

struct ExampleSettings {
  TextFormat format;
  bool only_text = false;     // The user has named the field to learn.
  bool prefers_text = false;  // Where a row has that field beside those of an example.
  bool counts_all = false;    // The loss covers prompts too.
};

struct ExampleSource {
  std::string name;
  std::string kind;                   // lines, array, csv or parquet.
  std::function<std::string()> text;  // Parquet is read by its name.
};

struct Rendered {
  std::string place;  // Such as chats.jsonl line 3.
  std::string kind;   // chat, completion or text.
  std::string text;
  std::vector<Range> answers;  // In bytes.
  std::string prompt;          // Of a prompt of messages, as the model gets it to answer.
};

void render(const std::vector<ExampleSource>& sources, const Tokenizer& tokenizer,
            const ExampleSettings& settings, const std::function<void(const Rendered&)>& take);

}  // namespace lockstep
