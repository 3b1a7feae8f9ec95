#pragma once

#include <set>
#include <string>

namespace lockstep {

// Bits that say what a file holds.
enum DataKind : unsigned {
  kArrayData = 1,
  kPictureData = 2,
  kTableData = 4,
  kWordData = 8,
  kByteData = 16,
  kTokenizedData = 32,  // A text that a tokenizer cuts.
  kIdData = 64,
  kJsonLinesData = 128,
  kExampleData = 256,
  kTextData = kWordData | kByteData | kTokenizedData,
  kCorpusData = kTextData | kIdData | kJsonLinesData | kExampleData
};

// Refuses any of the user's flags that would have no effect on the data of this name.
void check_flags_suit(const std::set<std::string>& flags, unsigned kinds, const std::string& name);

}  // namespace lockstep
