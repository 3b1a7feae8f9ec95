#pragma once

#include "src/data/tokenizer/tokenizer.h"
#include "src/data/vocabulary.h"

namespace lockstep::huggingface {

// The files that give transformers the ids of this vocabulary. There are none for bare ids. Unless
// the tokenizer `came_with_model`, they name a class, since that of the model's family may not fit.
TextFiles tokenizer_files_for(const Vocabulary& vocabulary, bool came_with_model);

}  // namespace lockstep::huggingface
