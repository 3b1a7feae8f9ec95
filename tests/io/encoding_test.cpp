#include "io/encoding.h"

#include <gmock/gmock.h>
#include <unistd.h>

#include "io/text_file.h"
#include "tests/support/numbers.h"

namespace lockstep::test {
namespace {

using namespace std::string_view_literals;

TEST(Encodings, AreKnownByTheirMarksOrTheirZeros) {
  for (const auto& [start, name] : {std::pair("\xff\xfez\0"sv, "UTF-16LE"),
                                    {"\xfe\xff\0z"sv, "UTF-16BE"},
                                    {"x\0y\0"sv, "UTF-16LE"},
                                    {"\0x\0y"sv, "UTF-16BE"},
                                    {"\xff\xfe\0\0"sv, "UTF-32LE"},
                                    {"\0\0\xfe\xff"sv, "UTF-32BE"},
                                    {"\xef\xbb\xbfx"sv, ""},
                                    {"x,y\n"sv, ""},
                                    {"\0\0\x08\x01"sv, ""},
                                    {"x"sv, ""}})
    EXPECT_EQ(io::wide_encoding(start), name);
}

TEST(Encodings, CellsAreUtf8OrElseWestern) {
  EXPECT_EQ(io::as_utf8("España €"), "España €");
  EXPECT_EQ(io::as_utf8("Espa\xf1z \x80"), "Españz €");
  EXPECT_EQ(io::as_utf8("Z\x81rich"), "Z\u0081rich");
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
    io::read_text(path, [&](std::string_view piece) { text += piece; });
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
  EXPECT_THAT(message_of([&] { read("caf\xc3"); }), testing::HasSubstr("ends inside a character"));
  std::filesystem::remove(path);
}

}  // namespace
}  // namespace lockstep::test
