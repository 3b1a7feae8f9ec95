#include "src/convert/huggingface/tokenizer_files.h"

#include "io/json.h"

namespace lockstep::huggingface {
namespace {

constexpr const char* kTokenizerConfigName = "tokenizer_config.json";

nlohmann::json tokenizer_of_bytes() {
  nlohmann::json ids;
  for (int byte = 0; byte < 256; ++byte) ids[spelling_of_byte(byte)] = byte;
  const nlohmann::json byte_level{{"type", "ByteLevel"},
                                  {"add_prefix_space", false},
                                  {"trim_offsets", false},
                                  {"use_regex", false}};
  return {{"pre_tokenizer", byte_level},
          {"decoder", byte_level},
          {"model", {{"type", "BPE"}, {"vocab", ids}, {"merges", nlohmann::json::array()}}}};
}

// It cuts a text as Corpus does: a line with words ends with kLineEnd.
nlohmann::json tokenizer_of_words(const Vocabulary& vocabulary) {
  nlohmann::json ids;
  for (Index id = 0; id < vocabulary.size(); ++id) ids[vocabulary.words()[id]] = id;
  const std::string space = R"( \t-\r\x{a0})";
  return {{"normalizer",
           {{"type", "Replace"},
            {"pattern", {{"Regex", fmt::format(R"((?<=[^{0}])[{0}]*\n)", space)}}},
            {"content", fmt::format(" {} ", Vocabulary::kLineEnd)}}},
          {"pre_tokenizer",
           {{"type", "Split"},
            {"pattern", {{"Regex", fmt::format("[{}]+", space)}}},
            {"behavior", "Removed"},
            {"invert", false}}},
          {"model", {{"type", "WordLevel"}, {"vocab", ids}, {"unk_token", Vocabulary::kUnknown}}}};
}

}  // namespace

TextFiles tokenizer_files_for(const Vocabulary& vocabulary, bool came_with_model) {
  TextFiles files;
  nlohmann::json config = nlohmann::json::object();
  if (const auto& tokenizer = vocabulary.tokenizer()) {
    files = tokenizer->files();
    if (came_with_model) return files;
    if (files.contains(kTokenizerConfigName))
      config = io::parse_json_object(files[kTokenizerConfigName], kTokenizerConfigName);
    if (const std::optional<TokenId> end = tokenizer->end_of_text())
      config["eos_token"] = tokenizer->bytes_of(*end);
  } else if (vocabulary.kind() == TokenKind::kIds) {
    return {};
  } else {
    nlohmann::json json = vocabulary.kind() == TokenKind::kBytes ? tokenizer_of_bytes()
                                                                 : tokenizer_of_words(vocabulary);
    json.update({{"version", "1.0"}, {"added_tokens", nlohmann::json::array()}});
    files[kTokenizerFiles.front()] = json.dump();
  }
  config["tokenizer_class"] = "PreTrainedTokenizerFast";
  config["model_input_names"] = nlohmann::json::array({"input_ids", "attention_mask"});
  files[kTokenizerConfigName] = config.dump(2) + "\n";
  return files;
}

}  // namespace lockstep::huggingface
