#include "src/data/tokenizer/tokenizer.h"

#include "io/digest.h"
#include "io/encoding.h"
#include "io/json.h"
#include "io/text_file.h"

namespace lockstep {
namespace {

constexpr Index kLargestTokenizerFile = Index{64} << 20;
constexpr size_t kMostTokenizerSteps = 32;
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
  refuse("the {} {} is not built. Lockstep reads byte-level BPE, as GPT-2, Llama 3 and Qwen2 have.",
         part, printable(type));
}

std::string eos_token_in(const TextFiles& files) {
  for (const char* name : {"tokenizer_config.json", "special_tokens_map.json"}) {
    if (!files.contains(name)) continue;
    const nlohmann::json token =
        io::member(io::parse_json_object(files.at(name), name), "eos_token");
    if (!token.is_null()) return token.is_object() ? token.at("content") : token;
  }
  return "";
}

}  // namespace

Tokenizer::Tokenizer(TextFiles files, const std::string& name)
    : Tokenizer([&] {
        const nlohmann::json json = io::parse_json_object(files["tokenizer.json"], name);
        if (!json.contains("model")) refuse("{} is not a tokenizer.json: it has no model.", name);
        return io::blaming(name, [&] { return Tokenizer(json, files); });
      }()) {
  files_ = std::move(files);
}

Tokenizer::Tokenizer(const nlohmann::json& json, const TextFiles& files) : bpe_(json.at("model")) {
  for (const auto& [bytes, id] : bpe_.ids()) {
    bytes_.resize(std::max<size_t>(bytes_.size(), id + 1));
    bytes_[id] = bytes;
  }
  read_normalizer(io::member(json, "normalizer"));
  read_pre_tokenizer(io::member(json, "pre_tokenizer"));
  read_added_tokens(io::member(json, "added_tokens"));
  read_post_processor(io::member(json, "post_processor"));
  find_end_of_text(io::member(json, "added_tokens"), files);
  if (bytes_.empty()) refuse("its vocabulary is empty.");
}

void Tokenizer::read_normalizer(const nlohmann::json& json) {
  for_each_step(json, "normalizers", [&](const nlohmann::json& /*step*/, const std::string& type) {
    if (type != "NFC" && type != "NFD" && type != "NFKC" && type != "NFKD")
      refuse_step("normalizer", type);
    check_step_count(normal_forms_.size());
    normal_forms_.push_back(type);
  });
}

void Tokenizer::read_pre_tokenizer(const nlohmann::json& json) {
  for_each_step(json, "pretokenizers", [&](const nlohmann::json& step, const std::string& type) {
    if (is_byte_level_)
      refuse("the pre_tokenizer {} after ByteLevel is not built.", printable(type));
    check_step_count(normal_forms_.size() + splits_.size());
    Split& split = splits_.emplace_back();
    if (type == "ByteLevel") {
      is_byte_level_ = true;
      split.adds_prefix_space = step.value("add_prefix_space", true);
      if (step.value("use_regex", true)) split.pattern.emplace(kGpt2Words);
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
  if (!is_byte_level_)
    refuse("its pre_tokenizer lacks ByteLevel, and only byte-level BPE is built.");
}

void Tokenizer::read_added_tokens(const nlohmann::json& tokens) {
  for (const nlohmann::json& json : tokens) {
    std::string text = json.at("content");
    if (json.value("single_word", false))
      refuse("the added token {} is a single_word, which is not built.", printable(text));
    if (std::ssize(text) > kLongestAddedToken)
      refuse("the added token {} is longer than the limit of {} bytes.", printable(text),
             kLongestAddedToken);
    const AddedTokens::Token token{token_id_in(json.at("id")), json.value("lstrip", false),
                                   json.value("rstrip", false)};
    bytes_.resize(std::max<size_t>(bytes_.size(), token.id + 1));
    bytes_[token.id] = text;
    if (!json.value("normalized", false)) {
      added_.add(text, token);
      continue;
    }
    for (const std::string& form : normal_forms_) text = io::normalized(text, form);
    added_once_normalized_.add(text, token);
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

void Tokenizer::find_end_of_text(const nlohmann::json& added, const TextFiles& files) {
  for (const std::string& name : std::vector<std::string>{eos_token_in(files), "<|endoftext|>",
                                                          "<|end_of_text|>", "</s>", "<eos>"}) {
    const auto found = name.empty() ? bytes_.end() : std::ranges::find(bytes_, name);
    if (found != bytes_.end()) return void(end_of_text_ = found - bytes_.begin());
  }
  if (added.size() == 1 && added.front().value("special", false))
    end_of_text_ = token_id_in(added.front().at("id"));
}

std::shared_ptr<const Tokenizer> Tokenizer::read(const io::Path& path) {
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
  return std::make_shared<Tokenizer>(std::move(files), main.string());
}

std::string Tokenizer::digest() const {
  io::Digest digest;
  for (const std::string& bytes : bytes_) digest.add(bytes).add("\n");
  return digest.hex();
}

}  // namespace lockstep
