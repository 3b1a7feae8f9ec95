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
  ArrayOptions options;
};

struct PictureSettings {
  ImageSettings images;
  Transparency transparency = Transparency::kAuto;
};

struct CorpusSettings {
  TextSettings text;
  io::Path tokenizer;
  std::string documents;  // These two are their flags' words, or empty.
  std::string loss_on;
  bool fits_context = false;    // Neither the user nor an earlier start has set the context.
  std::set<std::string> flags;  // Those that the user gave. Only the files show which apply.
};

// The files of a run, and how they are read.
struct DataSettings {
  DataFiles train;
  DataFiles valid;
  DataFiles test;
  double valid_split = 0;
  Index valid_size = 0;
  std::optional<Index> split_seed;
  std::string valid_by;
  std::variant<ArraySettings, PictureSettings, TableSettings, CorpusSettings> kind;

  bool is_text() const { return std::holds_alternative<CorpusSettings>(kind); }
  bool validates() const { return !valid.inputs.empty() || valid_split > 0 || valid_size > 0; }
  bool holds_out() const { return valid.inputs.empty() && validates(); }
  std::string hold_out_flag() const { return valid_split > 0 ? "valid-split" : "valid-size"; }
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
  Transparency transparency_ = Transparency::kAuto;
  TableSettings tables_;
  CorpusSettings corpus_;
};

}  // namespace lockstep
