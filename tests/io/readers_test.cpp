// Cuts and spoils files at every byte. The build with sanitizers makes this a search for bad reads.
#include <unistd.h>

#include <fstream>
#include <sstream>

#include "io/array.h"
#include "io/checkpoint.h"
#include "tests/support/numbers.h"

namespace lockstep::test {
namespace {

using namespace std::string_literals;

class Readers : public testing::Test {
 protected:
  ~Readers() override { std::filesystem::remove(path); }

  void store(const std::string& bytes) const { std::ofstream(path, std::ios::binary) << bytes; }

  Vector read_all() const {
    const io::Array array = io::load_array(path);
    Vector values(array.samples() * array.sample_size());
    for (Index i = 0; i < array.samples(); ++i) {
      array.read(i, Floats(values).subspan(i * array.sample_size(), array.sample_size()));
    }
    return values;
  }

  const io::Path path = io::Path(testing::TempDir()) / fmt::format("lockstep-{}", getpid());
};

std::vector<std::string> files_of_one_to_six() {
  const std::string header = "{'descr': '>i2', 'fortran_order': True, 'shape': (2, 3), }\n";
  return {"\0\0\x08\x02\0\0\0\x02\0\0\0\x03\1\2\3\4\5\6"s,
          "\x93NUMPY\1\0"s + static_cast<char>(header.size()) + '\0' + header +
              "\0\1\0\4\0\2\0\5\0\3\0\6"s};
}

TEST_F(Readers, ReadAWholeFileAndRefuseEveryPartOfIt) {
  for (const std::string& file : files_of_one_to_six()) {
    store(file);
    EXPECT_EQ(read_all(), (Vector{1, 2, 3, 4, 5, 6}));
    for (size_t length = 0; length < file.size(); ++length) {
      store(file.substr(0, length));
      EXPECT_NE(message_of([&] { read_all(); }).find(path.string()), std::string::npos) << length;
    }
  }
}

TEST_F(Readers, NameTheFileOrReadSixValuesWhenAByteIsSpoiled) {
  for (const std::string& file : files_of_one_to_six()) {
    for (size_t place = 0; place < file.size(); ++place) {
      for (const char byte : {'\0', '9', '(', '\xff'}) {
        store(std::string(file).replace(place, 1, 1, byte));
        const std::string message = message_of([&] { EXPECT_EQ(read_all().size(), 6); });
        EXPECT_TRUE(message == "(no error)" || message.find(path.string()) != std::string::npos)
            << message;
      }
    }
  }
}

TEST_F(Readers, NeverReturnOtherValuesFromASpoiledCheckpoint) {
  const io::Checkpoint written{.texts = {{"settings", "{}"}},
                               .arrays = {{"model/dense_1/weight", {5, 4}, normal_values(20, 1)}}};
  io::write_checkpoint(path, written);
  const std::string file =
      (std::ostringstream() << std::ifstream(path, std::ios::binary).rdbuf()).str();
  int refused = 0;
  for (size_t place = 0; place < file.size(); place += 3) {
    store(std::string(file).replace(place, 1, 1, static_cast<char>(file[place] ^ 0x41)));
    const std::string message = message_of([&] {
      const io::Checkpoint read = io::read_checkpoint(path, io::ReadMode::kModel);
      EXPECT_EQ(read.weights_digest(), written.weights_digest()) << place;
      EXPECT_EQ(read.texts, written.texts) << place;
    });
    refused += message == "(no error)" ? 0 : 1;
  }
  EXPECT_GT(refused, 100);
}

}  // namespace
}  // namespace lockstep::test
