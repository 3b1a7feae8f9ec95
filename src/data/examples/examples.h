#pragma once

#include "src/data/examples/helper.h"
#include "src/job/job.h"

namespace lockstep {

// The tokens of chats, of prompts with completions, or of the documents in a table.
struct Examples {
  TokenIds tokens;
  std::vector<Index> ends;
  std::vector<std::uint8_t> is_counted;  // By token. Empty if all are documents.
};

// Every rank calls it. The leader reads the files, and only it needs the tokenizer and Python.
// Gives null for what Corpus reads by itself: text, ids, and JSON Lines of documents.
std::shared_ptr<const Examples> read_examples(const Job& job, const io::Path& path,
                                              const Tokenizer* tokenizer,
                                              const ExampleSettings& settings);

}  // namespace lockstep
