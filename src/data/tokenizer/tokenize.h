#pragma once

#include <functional>

#include "src/data/documents.h"
#include "src/data/tokenizer/tokenizer.h"

namespace lockstep {

struct Tokenized {
  Index documents = 0;
  bool had_json_lines = false;

  std::string describe(const Tokenizer& tokenizer) const;
};

struct Encoded {
  TokenIds ids;
  std::vector<Index> ends;  // Of the documents that end among them.
};

// Hands over the ids of all documents in order, each with the end-of-text token after it. A
// document is a line of JSON Lines, or a whole file of plain text. Memory does not grow with the
// files, and the number of threads changes no id.
Tokenized tokenize(const Tokenizer& tokenizer, const std::vector<io::Path>& files,
                   const TextFormat& format, int threads,
                   const std::function<void(const Encoded&)>& take);

}  // namespace lockstep
