#include "src/data/tokenizer/tokenizer.h"

#include <boost/algorithm/string/replace.hpp>

#include "io/encoding.h"
#include "io/json.h"
#include "io/text_file.h"
#include "ops/base/digest.h"
#include "src/data/tokenizer/settings.h"

namespace lockstep {
namespace {

constexpr Index kLargestTokenizerFile = Index{64} << 20;
constexpr size_t kMostTokenizerSteps = 32;
constexpr const char* kMetaspace = "\u2581";
constexpr std::string_view kGpt2Words =
    R"('s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+)";

// Calls `visit` with each step of a part of the tokenizer and its type. Sequences are unfolded.
template <class Visit>
void for_each_step(const nlohmann::json& part, const char* list, const Visit& visit) {
  if (part.is_null()) return;
  if (part.at("type") != "Sequence") return visit(part, part.at("type").get<std::string>());
  for (const nlohmann::json& step : part.at(list)) for_each_step(step, list, visit);
}

// Before each step is added, since compiling its expression takes time and memory.
void check_step_count(size_t so_far) {
  if (so_far >= kMostTokenizerSteps)
    refuse("it has more than the limit of {} steps.", kMostTokenizerSteps);
}

[[noreturn]] void refuse_step(std::string_view part, const std::string& type) {
  refuse("the {} {} is not built. Lockstep reads BPE, as GPT-2, Llama, Qwen and Gemma have it.",
         part, printable(type));
}

bool has_byte_level(const nlohmann::json& pre_tokenizer) {
  bool found = false;
  for_each_step(pre_tokenizer, "pretokenizers",
                [&](const nlohmann::json& /*step*/, const std::string& type) {
                  if (found)
                    refuse("the pre_tokenizer {} after ByteLevel is not built.", printable(type));
                  found = type == "ByteLevel";
                });
  return found;
}

}  // namespace

Tokenizer::Tokenizer(TextFiles files, const std::string& name, Index most_ids)
    : Tokenizer([&] {
        const nlohmann::json json = io::parse_json_object(files["tokenizer.json"], name);
        if (!json.contains("model")) refuse("{} is not a tokenizer.json: it has no model.", name);
        return io::blaming(name,
                           [&] { return Tokenizer(json, tokenizer_settings(files), most_ids); });
      }()) {
  files_ = std::move(files);
}

Tokenizer::Tokenizer(const nlohmann::json& json, const nlohmann::json& settings, Index most_ids)
    : is_byte_level_(has_byte_level(io::member(json, "pre_tokenizer"))),
      bpe_(json.at("model"), is_byte_level_) {
  for (const auto& [text, id] : bpe_.ids()) {
    bytes_.resize(std::max<size_t>(bytes_.size(), id + 1));
    const std::optional<char> byte =
        text.starts_with("<0x") ? bpe_.fallback_byte(id) : std::nullopt;
    bytes_[id] = byte             ? std::string(1, *byte)
                 : is_byte_level_ ? text
                                  : boost::replace_all_copy(text, kMetaspace, " ");
  }
  mark_ = digest().substr(0, 8);
  read_normalizer(io::member(json, "normalizer"));
  read_pre_tokenizer(io::member(json, "pre_tokenizer"));
  follow_class(settings);
  nlohmann::json added = json.value("added_tokens", nlohmann::json::array());
  std::set<std::string> known;
  for (const nlohmann::json& token : added) known.insert(token.at("id").dump());
  for (const auto& [id, token] : io::member(settings, "added_tokens_decoder").items()) {
    if (known.contains(id)) continue;
    added.push_back(token);
    added.back()["id"] = nlohmann::json::parse(id);
  }
  read_added_tokens(added, io::member(settings, "split_special_tokens") == true, most_ids);
  read_post_processor(io::member(json, "post_processor"));
  find_end_of_text(io::member(json, "added_tokens"), settings);
  if (bytes_.empty()) refuse("its vocabulary is empty.");
}

void Tokenizer::read_normalizer(const nlohmann::json& json) {
  for_each_step(json, "normalizers", [&](const nlohmann::json& step, const std::string& type) {
    check_step_count(normalizers_.size());
    Normalizer& own = normalizers_.emplace_back(Normalizer{type});
    if (type == "Prepend") {
      own.to = step.at("prepend");
    } else if (type == "Replace" && io::member(step.at("pattern"), "String") == " " &&
               step.at("content") == kMetaspace) {
      own = {type, " ", kMetaspace};
    } else if (type != "NFC" && type != "NFD" && type != "NFKC" && type != "NFKD") {
      refuse_step("normalizer", type);
    }
  });
}

std::string Tokenizer::normalized(std::string_view text, bool continues) const {
  std::string result(text);
  for (const Normalizer& step : normalizers_) {
    if (step.type == "Prepend") {
      if (!continues) result.insert(0, step.to);
    } else if (step.type == "Replace") {
      result = boost::replace_all_copy(result, step.from, step.to);
    } else if (!std::ranges::all_of(result, isascii)) {
      result = io::normalized(result, step.type);
    }
  }
  return result;
}

// For these classes transformers takes the space before a text from the settings.
void Tokenizer::follow_class(const nlohmann::json& settings) {
  const nlohmann::json& named = io::member(settings, "tokenizer_class");
  const std::string name = named.is_string() ? named.get<std::string>() : "";
  const nlohmann::json& adds = io::member(settings, "add_prefix_space");
  if (is_byte_level_ && name.starts_with("GPT2Tokenizer") && adds.is_boolean())
    splits_.back().prefix = adds == true ? Prefix::kAlways : Prefix::kNever;
  if (is_byte_level_ || !name.starts_with("LlamaTokenizer")) return;
  normalizers_.clear();
  const Prefix prefix = io::member(settings, "legacy") == true ? Prefix::kAlways : Prefix::kFirst;
  splits_ = {{.prefix = adds == false ? Prefix::kNever : prefix, .space = kMetaspace}};
}

void Tokenizer::read_pre_tokenizer(const nlohmann::json& json) {
  for_each_step(json, "pretokenizers", [&](const nlohmann::json& step, const std::string& type) {
    check_step_count(normalizers_.size() + splits_.size());
    Split& split = splits_.emplace_back();
    if (type == "ByteLevel") {
      if (step.value("add_prefix_space", true)) split.prefix = Prefix::kAlways;
      if (step.value("use_regex", true)) split.pattern.emplace(kGpt2Words);
    } else if (type == "Metaspace" && io::member(step, "replacement") == kMetaspace) {
      constexpr std::array<Named<Prefix>, 3> kSchemes{
          {{"never", Prefix::kNever}, {"first", Prefix::kFirst}, {"always", Prefix::kAlways}}};
      split.space = kMetaspace;
      if (step.value("add_prefix_space", true))
        split.prefix = value_in(kSchemes, step.value("prepend_scheme", "always"));
      if (step.value("split", true)) split.pattern.emplace(fmt::format("{0}[^{0}]*", kMetaspace));
    } else if (type == "Split" && step.at("behavior") == "MergedWithPrevious" &&
               !step.value("invert", false) && io::member(step.at("pattern"), "String") == " ") {
      split.pattern.emplace("[^ ]++ ?| ");
    } else if (type == "Digits") {
      split.pattern.emplace(step.value("individual_digits", false) ? R"(\p{N})" : R"(\p{N}+)");
    } else if (type == "Split") {
      split.drops_the_rest = step.at("behavior") == "Removed" && step.value("invert", false);
      if (!split.drops_the_rest && step.at("behavior") != "Isolated")
        refuse_step("pre_tokenizer", "Split with the behavior " + step.at("behavior").dump());
      const bool is_literal = step.at("pattern").contains("String");
      split.pattern.emplace(
          step.at("pattern").at(is_literal ? "String" : "Regex").get<std::string>(), is_literal);
    } else {
      refuse_step("pre_tokenizer", type);
    }
  });
}

void Tokenizer::read_added_tokens(const nlohmann::json& tokens, bool splits_special,
                                  Index most_ids) {
  for (const nlohmann::json& json : tokens) {
    const std::string text = json.at("content");
    if (json.value("single_word", false))
      refuse("the added token {} is a single_word, which is not built.", printable(text));
    if (std::ssize(text) > kLongestAddedToken)
      refuse("the added token {} is longer than the limit of {} bytes.", printable(text),
             kLongestAddedToken);
    const AddedTokens::Token token{token_id_in(json.at("id")), json.value("lstrip", false),
                                   json.value("rstrip", false)};
    if (token.id >= most_ids) continue;
    bytes_.resize(std::max<size_t>(bytes_.size(), token.id + 1));
    bytes_[token.id] = text;
    const bool is_special = json.value("special", false);
    if (is_special) special_ids_.insert(token.id);
    if (is_special && splits_special) continue;
    json.value("normalized", false) ? added_once_normalized_.add(normalized(text, false), token)
                                    : added_.add(text, token);
  }
}

void Tokenizer::read_post_processor(const nlohmann::json& json) {
  for_each_step(json, "processors", [&](const nlohmann::json& step, const std::string& type) {
    if (type == "ByteLevel") return;  // It only moves offsets.
    if (type != "TemplateProcessing") refuse_step("post_processor", type);
    TokenIds* side = &opening_;
    for (const nlohmann::json& item : step.at("single")) {
      if (item.contains("Sequence")) {
        side = &closing_;
        continue;
      }
      const std::string name = item.at("SpecialToken").at("id");
      for (const nlohmann::json& id : step.at("special_tokens").at(name).at("ids")) {
        if (side->emplace_back(token_id_in(id)) >= size() || side->size() > kMostTokenizerSteps)
          refuse("the post_processor adds {}, which is not in its vocabulary, or adds too many.",
                 printable(name));
      }
    }
  });
}

void Tokenizer::find_end_of_text(const nlohmann::json& added, const nlohmann::json& settings) {
  for (const std::string& name :
       std::vector<std::string>{special_token(settings, "eos_token"), "<|endoftext|>",
                                "<|end_of_text|>", "</s>", "<eos>"}) {
    const auto found = name.empty() ? bytes_.end() : std::ranges::find(bytes_, name);
    if (found != bytes_.end()) return void(end_of_text_ = found - bytes_.begin());
  }
  if (added.size() == 1 && added.front().value("special", false))
    end_of_text_ = token_id_in(added.front().at("id"));
}

std::shared_ptr<const Tokenizer> Tokenizer::read(const io::Path& path, Index most_ids) {
  const io::Path main = is_directory(path) ? path / kTokenizerFiles.front() : path;
  if (is_directory(path) && !exists(main))
    refuse(
        "{} holds no tokenizer.json. In transformers, save_pretrained of a tokenizer writes one.",
        path.string());
  TextFiles files{{kTokenizerFiles.front(), io::read_whole_text(main, kLargestTokenizerFile)}};
  for (const char* name : std::span(kTokenizerFiles).subspan(1)) {
    const io::Path other = main.parent_path() / name;
    if (main.filename() == kTokenizerFiles.front() && exists(other) && !is_empty(other))
      files[name] = io::read_whole_text(other, kLargestTokenizerFile);
  }
  return std::make_shared<Tokenizer>(std::move(files), main.string(), most_ids);
}

std::string Tokenizer::digest() const {
  Digest digest;
  for (const std::string& bytes : bytes_) digest.add(bytes).add("\n");
  return digest.hex();
}

}  // namespace lockstep
