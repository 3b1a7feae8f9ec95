#pragma once

#include <variant>

#include "src/data/images.h"
#include "src/data/new_data.h"

namespace lockstep {

struct ImageSettings {
  std::string crop;
  Augmentation augmentation;
  bool normalize = false;
};

struct ArraySettings {
  ImageSettings images;
  std::optional<bool> channels_first;
  bool raw_values = false;
};

struct PictureSettings {
  ImageSettings images;
};

struct CorpusSettings {
  TextSettings text;
  io::Path tokenizer;
};

// The files of a run, and how they are read.
struct DataSettings {
  DataFiles train;
  DataFiles valid;
  DataFiles test;
  double valid_split = 0;
  Index valid_size = 0;
  std::variant<ArraySettings, PictureSettings, TableSettings, CorpusSettings> kind;

  bool is_text() const { return std::holds_alternative<CorpusSettings>(kind); }
  bool validates() const { return !valid.inputs.empty() || valid_split > 0 || valid_size > 0; }
};

// The flags of `train` for every kind of data, until the kind is known.
class DataFlags {
 public:
  void add_to(cli::Flags& flags, Index& valid_every);
  // Refuses flags that do not suit the kind, or each other.
  DataSettings resolve(const cli::Flags& flags) const;

 private:
  DataSettings common_;
  ArraySettings arrays_;
  TableSettings tables_;
  CorpusSettings corpus_;
};

}  // namespace lockstep
