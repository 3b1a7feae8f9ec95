#include "io/token_writer.h"

#include <unistd.h>

#include "io/array.h"
#include "ops/base/error.h"
#include "ops/base/text.h"

namespace lockstep::io {
namespace {

constexpr std::string_view kTokensMark = "Lockstep token ids";

}  // namespace

TokenWriter::TokenWriter(const Path& path, Index vocabulary, std::string tokenizer)
    : path_(path),
      tokenizer_(std::move(tokenizer)),
      is_narrow_(vocabulary <= Index{1} << 16),
      pending_(path),
      file_(pending_.create()) {
  write_header();
}

std::string TokenWriter::tokenizer_of(const Path& path) {
  const std::string header = start_of(path, 128);
  const std::string before = fmt::format("{} of ", kTokensMark);
  const size_t found = header.find(before);
  return found == std::string::npos
             ? ""
             : std::string(trim(std::string_view(header).substr(found + before.size())));
}

OutputKind TokenWriter::kind() {
  return {"a file of token ids", [](const Path& path) { return has_npy_mark(path, kTokensMark); }};
}

void TokenWriter::write_header() const {
  lseek(file_.get(), 0, SEEK_SET);
  write_all(file_,
            npy_header(is_narrow_ ? "u2" : "u4", {size_},
                       fmt::format("{} of {}", kTokensMark, tokenizer_)),
            path_);
}

void TokenWriter::add(std::span<const std::uint32_t> ids) {
  const std::vector<std::uint16_t> narrow(ids.begin(), is_narrow_ ? ids.end() : ids.begin());
  const ConstBytes bytes = is_narrow_ ? std::as_bytes(std::span(narrow)) : std::as_bytes(ids);
  write_all(file_, {reinterpret_cast<const char*>(bytes.data()), bytes.size()}, path_);
  size_ += std::ssize(ids);
}

void TokenWriter::finish() {
  write_header();
  pending_.commit();
}

}  // namespace lockstep::io
