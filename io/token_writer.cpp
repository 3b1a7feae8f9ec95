#include "io/token_writer.h"

#include <unistd.h>

#include "io/array.h"

namespace lockstep::io {
namespace {

constexpr std::string_view kTokensMark = "Lockstep token ids";

}  // namespace

TokenWriter::TokenWriter(const Path& path, Index vocabulary)
    : path_(path),
      is_narrow_(vocabulary <= Index{1} << 16),
      pending_(path),
      file_(pending_.create()) {
  write_header();
}

OutputKind TokenWriter::kind() {
  return {"a file of token ids", [](const Path& path) { return has_npy_mark(path, kTokensMark); }};
}

void TokenWriter::write_header() const {
  lseek(file_.get(), 0, SEEK_SET);
  write_all(file_, npy_header(is_narrow_ ? "u2" : "u4", {size_}, kTokensMark), path_);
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
