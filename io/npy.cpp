// NumPy's .npy, versions 1 to 3. The header is a Python dictionary:
//   {'descr': '<f4', 'fortran_order': False, 'shape': (60000, 784), }
#include <fmt/ranges.h>

#include <charconv>

#include "io/array.h"
#include "ops/base/error.h"
#include "ops/base/text.h"

namespace lockstep::io {
namespace {

constexpr Index kLongestHeader = Index{1} << 16;

class NpyHeader {
 public:
  NpyHeader(std::string text, std::string file) : text_(std::move(text)), file_(std::move(file)) {}

  ElementType type() const {
    using enum ElementType::Kind;

    const std::string_view value = after("descr");
    if (value.starts_with('[')) {
      refuse("{} holds records with named fields. Save a plain array of numbers.", file_);
    }
    const std::string_view code = enclosed(value, value.starts_with('"') ? "\"\"" : "''", "descr");
    if (code.size() == 3 && std::string_view("<>|=").find(code[0]) != std::string_view::npos) {
      const int bytes = code[2] - '0';
      const std::endian order = code[0] == '>' ? std::endian::big : std::endian::little;
      const bool usual = bytes == 1 || bytes == 2 || bytes == 4 || bytes == 8;
      if (usual && code[1] == 'u') return {kUnsigned, bytes, order};
      if (usual && code[1] == 'i') return {kSigned, bytes, order};
      if (usual && code[1] == 'f' && bytes > 1) return {kFloat, bytes, order};
      if (code[1] == 'b' && bytes == 1) return {kBool, bytes, order};
    }
    refuse(
        "{} holds values of NumPy's type '{}', which are not real numbers of at most 64 bits. "
        "Convert them with astype.",
        file_, printable(code));
  }

  bool fortran_order() const {
    const std::string_view value = after("fortran_order");
    if (!value.starts_with("True") && !value.starts_with("False")) damaged("fortran_order");
    return value.starts_with("True");
  }

  std::vector<Index> shape() const {
    std::vector<std::string> parts = split(enclosed(after("shape"), "()", "shape"), ',');
    if (trim(parts.back()).empty()) parts.pop_back();
    std::vector<Index> extents;
    for (const std::string& part : parts) {
      std::string_view digits = trim(part);
      if (digits.ends_with('L')) digits.remove_suffix(1);  // Python 2's long.
      Index extent = 0;
      const char* end = digits.data() + digits.size();
      const auto parsed = std::from_chars(digits.data(), end, extent);
      if (parsed.ec != std::errc() || parsed.ptr != end || extent < 0) damaged("shape");
      extents.push_back(extent);
    }
    return extents;
  }

 private:
  std::string_view after(std::string_view key) const {
    const size_t colon = text_.find(':', text_.find(key));
    if (colon == std::string::npos) damaged(key);
    return trim(std::string_view(text_).substr(colon + 1));
  }

  std::string_view enclosed(std::string_view value, std::string_view marks,
                            std::string_view key) const {
    const size_t end = value.find(marks[1], 1);
    if (!value.starts_with(marks[0]) || end == std::string_view::npos) damaged(key);
    return value.substr(1, end - 1);
  }

  [[noreturn]] void damaged(std::string_view key) const {
    refuse("{} is damaged: its .npy header has no valid '{}'.", file_, key);
  }

  std::string text_;
  std::string file_;
};

}  // namespace

ArrayLayout read_npy_header(Source& source) {
  const int version = static_cast<unsigned char>(source.read_header(8)[6]);
  if (version < 1 || version > 3) {
    refuse("{} has .npy version {}; versions 1 to 3 can be read.", source.name(), version);
  }
  Index length = 0;
  int shift = 0;
  for (const unsigned char byte : source.read_header(version == 1 ? 2 : 4)) {
    length |= Index{byte} << std::exchange(shift, shift + 8);
  }
  if (length > kLongestHeader) {
    refuse("{} is damaged: it claims a .npy header of {} bytes.", source.name(),
           with_commas(length));
  }
  const NpyHeader header(source.read_header(length), source.name());
  return {header.type(), header.shape(), header.fortran_order()};
}

std::string npy_header(std::string_view type, const std::vector<Index>& shape,
                       std::string_view mark) {
  const std::string text =
      fmt::format("{{'descr': '{}{}', 'fortran_order': False, 'shape': ({}{}), }} # {}",
                  std::endian::native == std::endian::little ? '<' : '>', type,
                  fmt::join(shape, ", "), shape.size() == 1 ? "," : "", mark);
  return std::string("\x93NUMPY\1\0\x76\0", 10) + fmt::format("{:<117}\n", text);
}

bool has_npy_mark(const Path& path, std::string_view mark) {
  const std::string start = start_of(path, 128);
  return start.starts_with("\x93NUMPY") && start.find(mark) != std::string::npos;
}

}  // namespace lockstep::io
