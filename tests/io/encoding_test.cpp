#include "io/encoding.h"

#include <gmock/gmock.h>
#include <unistd.h>

#include "io/text_file.h"
#include "tests/support/numbers.h"

namespace lockstep::test {
namespace {

TEST(Encodings, NothingThatIsPrintedCanSteerATerminal) {
  EXPECT_EQ(io::without_controls("a\x1b[2J\r\a\tñ\n"), "a?[2J??\tñ\n");
  EXPECT_EQ(io::without_controls("\u009bz\x9bz"), "?z\ufffdz");
  EXPECT_EQ(io::on_one_line("a\nb"), "a?b");
}

TEST(Encodings, NamesMatchWhateverTheirCaseAndComposition) {
  EXPECT_EQ(io::folded("GRÖSSE Цена"), "grösse цена");
  EXPECT_EQ(io::folded("E\u0301TE\u0301"), "été");
  EXPECT_NE(io::folded("Maße"), io::folded("Masse"));
  EXPECT_EQ(io::folded(""), "");
}

TEST(Encodings, ATextMayHaveACharacterAcrossTwoPiecesButNoMalformedOne) {
  const io::Path path = io::Path(testing::TempDir()) / fmt::format("lockstep-text-{}", getpid());
  const auto read = [&](const std::string& contents) {
    io::replace_file(path, contents);
    std::string text;
    io::read_text(path, "", [&](std::string_view piece) { text += piece; });
    return text;
  };
  for (int before = 0; before < 4; ++before) {
    std::string text(before, 'x');
    while (text.size() < size_t{3} << 20) text += "😀";
    EXPECT_TRUE(read(text) == text);
  }
  for (const char* bad : {"\xc0\xaf", "\xed\xa0\x80", "\xf4\x90\x80\x80", "\xe9"})
    EXPECT_THAT(message_of([&] { read(fmt::format("one\r\ntwo {}\n", bad)); }),
                testing::HasSubstr("see line 2"));
  EXPECT_THAT(message_of([&] { read("caf\xc3"); }), testing::HasSubstr("is truncated"));
  std::filesystem::remove(path);
}

}  // namespace
}  // namespace lockstep::test
