#include "src/data/data_kind.h"

#include <algorithm>
#include <array>

#include "ops/base/error.h"
#include "ops/base/text.h"

namespace lockstep {
namespace {

struct FlagGroup {
  std::string_view flags;
  unsigned kinds;
  std::string_view purpose;
};

constexpr std::array kFlagGroups{
    FlagGroup{"crop crop-pad flip normalize", kArrayData | kPictureData,
              "arrays, with --train-labels, and for folders of pictures"},
    FlagGroup{"channels raw-values stored-axes pixel-labels", kArrayData,
              "arrays, with --train-labels"},
    FlagGroup{"random-resized-crop transparency", kPictureData, "a folder of pictures"},
    FlagGroup{
        "target ignore categorical numeric missing delimiter decimal header dates keep-columns "
        "valid-by",
        kTableData, "a table"},
    FlagGroup{"encoding", kTableData | kTextData, "a table or a text"},
    FlagGroup{"tokenizer tokens context documents", kCorpusData, "a text, with no labels"},
    FlagGroup{"text-field", kJsonLinesData, "JSON Lines"},
    FlagGroup{"loss-on", kExampleData, "chats, and for prompts with completions"},
    FlagGroup{"min-count", kWordData, "a text of --tokens words"},
    FlagGroup{"vocab-size", kWordData | kTokenizedData | kIdData, "words or token ids"}};

constexpr std::array<Named<unsigned>, 7> kKindsOfData{{{"an array", kArrayData},
                                                       {"pictures", kPictureData},
                                                       {"a table", kTableData},
                                                       {"text", kWordData},
                                                       {"bytes of text", kByteData},
                                                       {"text for a tokenizer", kTokenizedData},
                                                       {"token ids", kIdData}}};

}  // namespace

void check_flags_suit(const std::set<std::string>& flags, unsigned kinds, const std::string& name) {
  for (const FlagGroup& group : kFlagGroups) {
    for (const std::string& flag : split(group.flags, ' ')) {
      if ((group.kinds & kinds) != 0 || !flags.contains(flag)) continue;
      const auto* kind = std::ranges::find_if(
          kKindsOfData, [&](const auto& entry) { return (entry.value & kinds) != 0; });
      refuse("--{} is for {}. {} is read as {}{}, so leave the flag out{}.", flag, group.purpose,
             name, group.kinds == kJsonLinesData && (kinds & kTextData) != 0 ? "plain " : "",
             kind->name,
             group.kinds == kTableData && kinds == kCorpusData ? ", or give --target" : "");
    }
  }
}

}  // namespace lockstep
