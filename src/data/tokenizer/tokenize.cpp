#include "src/data/tokenizer/tokenize.h"

#include <deque>
#include <future>

#include "io/text_file.h"
#include "ops/base/error.h"
#include "ops/base/text.h"
#include "src/data/tokenizer/encoder.h"

namespace lockstep {
namespace {

constexpr Index kBytesOfATask = Index{1} << 18;
constexpr Index kLongestUncutText = Index{64} << 20;

struct Passage {
  std::string text;
  bool opens = false;  // Its document starts or ends with it.
  bool closes = false;
};

// Encodes passages on other threads, and hands over their ids in order.
class EncoderRing {
 public:
  EncoderRing(const Tokenizer& tokenizer, int threads, std::function<void(const Encoded&)> take)
      : encoders_(threads + 1, Encoder(tokenizer)), take_(std::move(take)) {}

  void add(Passage passage) {
    bytes_ += std::ssize(passage.text);
    task_.push_back(std::move(passage));
    if (bytes_ >= kBytesOfATask) start_task();
  }

  void finish() {
    start_task();
    while (!running_.empty()) take_oldest();
  }

 private:
  void start_task() {
    if (running_.size() == encoders_.size()) take_oldest();
    running_.push_back(std::async(std::launch::async, &EncoderRing::encode,
                                  std::ref(encoders_[started_++ % encoders_.size()]),
                                  std::exchange(task_, {})));
    bytes_ = 0;
  }

  void take_oldest() {
    take_(running_.front().get());
    running_.pop_front();
  }

  static Encoded encode(Encoder& encoder, const std::vector<Passage>& passages) {
    Encoded all;
    for (const Passage& passage : passages) {
      const size_t first = all.ids.size();
      passage.opens ? encoder.encode_opened(passage.text, all.ids)
                    : encoder.encode(passage.text, all.ids, true);
      if (!passage.closes) continue;
      encoder.close(all.ids, first);
      all.ends.push_back(std::ssize(all.ids));
    }
    return all;
  }

  std::vector<Encoder> encoders_;
  std::function<void(const Encoded&)> take_;
  std::vector<Passage> task_;
  Index bytes_ = 0;
  size_t started_ = 0;
  std::deque<std::future<Encoded>> running_;  // It comes last, so that it ends first.
};

// Returns whether the file had any text.
bool add_plain_text(const io::Path& file, const std::string& encoding, Encoder& cutter,
                    EncoderRing& ring) {
  Passage pending{.opens = true};
  io::read_text(file, encoding, [&](std::string_view piece) {
    const Index searched = std::ssize(pending.text);
    pending.text += piece;
    if (const std::optional<Index> cut = cutter.find_cut(pending.text, searched)) {
      ring.add({pending.text.substr(0, *cut), pending.opens});
      pending = {pending.text.substr(*cut)};
    }
    if (std::ssize(pending.text) > kLongestUncutText)
      refuse("{} has more than the limit of {} with no end of a word.", file.string(),
             format_bytes(kLongestUncutText));
  });
  if (pending.text.empty()) return false;
  pending.closes = true;
  ring.add(std::move(pending));
  return true;
}

}  // namespace

std::string Tokenized::describe(const Tokenizer& tokenizer) const {
  const std::optional<TokenId> end = tokenizer.end_of_text();
  return count_of(documents, "document") +
         (end ? ", each ended by " + printable(tokenizer.bytes_of(*end))
              : ", not parted, since the tokenizer names no eos_token");
}

Tokenized tokenize(const Tokenizer& tokenizer, const std::vector<io::Path>& files,
                   const TextFormat& format, int threads,
                   const std::function<void(const Encoded&)>& take) {
  Tokenized found;
  Encoder cutter(tokenizer);
  EncoderRing ring(tokenizer, threads, take);
  for (const io::Path& file : files) {
    const bool is_json_lines = read_json_lines(file, format, [&](std::string text) {
      if (text.empty()) return;
      ring.add({std::move(text), true, true});
      ++found.documents;
    });
    found.had_json_lines |= is_json_lines;
    if (!is_json_lines && add_plain_text(file, format.encoding, cutter, ring)) ++found.documents;
  }
  ring.finish();
  return found;
}

}  // namespace lockstep
