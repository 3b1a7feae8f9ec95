#include <unistd.h>

#include <iostream>

#include "io/encoding.h"
#include "src/data/examples/helper.h"
#include "src/data/tokenizer/encoder.h"
#include "src/data/tokenizer/settings.h"
#include "src/infer/generate.h"
#include "src/job/shared_errors.h"

namespace lockstep {
namespace {

// The tokens that ask for the next answer, and those that would follow it.
std::pair<TokenIds, TokenIds> around_answer(const Tokenizer& tokenizer,
                                            const nlohmann::json& messages) {
  const std::string answer = "\ufdd3";  // No text should have this character.
  const auto row = [&] {
    return nlohmann::json{{"prompt", messages}, {"completion", answer}}.dump();
  };
  std::pair<TokenIds, TokenIds> ids;
  render({{"the chat", "lines", row}}, tokenizer, {}, [&](const Rendered& chat) {
    Encoder encoder(tokenizer);
    encoder.encode(chat.prompt, ids.first);
    if (const size_t at = chat.text.rfind(answer); at != std::string::npos)
      encoder.encode(chat.text.substr(at + answer.size()), ids.second, true);
  });
  return ids;
}

}  // namespace

void chat(const Job& job, Generator& generator, Device& device, const ChatSettings& settings) {
  const Task& task = generator.task();
  const std::shared_ptr<const Tokenizer>& tokenizer = task.vocabulary->tokenizer();
  if (!tokenizer || io::member(tokenizer_settings(tokenizer->files()), "chat_template").is_null())
    refuse("this model has no chat template. Use generate, or a model such as an Instruct one.");
  const Index context = std::min(
      settings.context, task.pretrained ? task.pretrained->longest_context : task.input.front());
  generator.load(device, context);
  nlohmann::json messages = nlohmann::json::array();
  const auto add = [&](const char* role, const std::string& text) {
    messages.push_back({{"role", role}, {"content", io::without_controls(text)}});
  };
  if (!settings.system.empty()) add("system", settings.system);
  const Index first_turn = std::ssize(messages);
  for (std::string line;;) {
    if (isatty(STDIN_FILENO) != 0) print_err("> ");
    if (!std::getline(std::cin, line)) return;
    if (trim(line).empty()) continue;
    add("user", std::string(trim(line)));
    auto [prompt, closing] = around_answer(*tokenizer, messages);
    while (std::ssize(prompt) + std::min(settings.length, context / 2) > context &&
           std::ssize(messages) > first_turn + 1) {
      note(job, "the oldest turn is forgotten, to make room.");
      messages.erase(messages.begin() + first_turn, messages.begin() + first_turn + 2);
      prompt = around_answer(*tokenizer, messages).first;
    }
    if (std::ssize(prompt) >= context)
      refuse("the question takes {}, and the context has {}.",
             count_of(std::ssize(prompt), "token"), with_commas(context));
    // A base model's config may not list the token with which its template ends a turn.
    if (!closing.empty() && tokenizer->is_special(closing.front()))
      generator.stop_at(closing.front());
    const std::string answer =
        generator.continue_text({prompt.begin(), prompt.end()},
                                std::min(settings.length, context - std::ssize(prompt)), "");
    if (answer.empty()) print_out("\n");
    add("assistant", answer);
  }
}

}  // namespace lockstep
