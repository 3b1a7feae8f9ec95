#include "src/data/tokenizer/settings.h"

namespace lockstep {

nlohmann::json tokenizer_settings(const TextFiles& files) {
  const auto object_in = [&](const char* name) {
    return files.contains(name) ? io::parse_json_object(files.at(name), name)
                                : nlohmann::json::object();
  };
  nlohmann::json settings = object_in("tokenizer_config.json");
  if (!settings.contains("added_tokens_decoder")) {  // Older folders have two more files instead.
    settings.update(object_in("special_tokens_map.json"));
    const nlohmann::json added = object_in("added_tokens.json");
    for (const auto& [text, id] : added.items())
      settings["added_tokens_decoder"][id.dump()] = {{"content", text}};
  }
  if (files.contains("chat_template.jinja")) {
    settings["chat_template"] = files.at("chat_template.jinja");
  } else if (!settings.contains("chat_template")) {
    settings.update(object_in("chat_template.json"));
  }
  return settings;
}

std::string special_token(const nlohmann::json& settings, const char* name) {
  const nlohmann::json& token = io::member(settings, name);
  if (token.is_null()) return "";
  return (token.is_object() ? token.at("content") : token).get<std::string>();
}

}  // namespace lockstep
