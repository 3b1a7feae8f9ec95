#include "io/zip_file.h"

#include <zip.h>

#include "io/source.h"
#include "ops/base/error.h"
#include "ops/base/machine.h"
#include "ops/base/text.h"

namespace lockstep::io {

ZipFile::ZipFile(const Path& path) : path_(path) {
  int code = 0;
  zip_t* archive = zip_open(path.c_str(), ZIP_RDONLY, &code);
  if (archive == nullptr) {
    zip_error_t error;
    zip_error_init_with_code(&error, code);
    const std::string cause = zip_error_strerror(&error);
    zip_error_fini(&error);
    refuse("{} is a truncated or damaged zip archive: {}.", path.string(), cause);
  }
  archive_.reset(archive, zip_discard);
}

std::vector<std::string> ZipFile::members() const {
  std::vector<std::string> names;
  for (Index i = 0; i < zip_get_num_entries(archive_.get(), 0); ++i) {
    if (const char* name = zip_get_name(archive_.get(), i, 0)) names.emplace_back(name);
  }
  return names;
}

Mapping ZipFile::unpack(const std::string& member) const {
  const std::string name = fmt::format("{}:{}", path_.string(), printable(member));
  zip_stat_t entry;
  if (zip_stat(archive_.get(), member.c_str(), 0, &entry) != 0 || entry.size == 0)
    refuse("{} is missing or empty.", name);
  const auto size = static_cast<Index>(std::min<zip_uint64_t>(entry.size, Index{1} << 62));
  check_expansion(name,
                  static_cast<Index>(
                      std::min<zip_uint64_t>(entry.comp_size, std::filesystem::file_size(path_))),
                  size);
  if (size > available_host_bytes()) {
    refuse(
        "{} unpacks to {}, more than the free memory. Unzip it: plain files are mapped, not "
        "loaded.",
        name, format_bytes(static_cast<double>(size)));
  }
  const std::unique_ptr<zip_file_t, int (*)(zip_file_t*)> file(
      zip_fopen(archive_.get(), member.c_str(), 0), zip_fclose);
  if (!file) refuse("cannot unpack {}: {}.", name, zip_strerror(archive_.get()));
  Mapping memory = Mapping::anonymous(size);
  char beyond = 0;  // Reading on to the end checks the checksum.
  if (zip_fread(file.get(), memory.bytes().data(), size) != size ||
      zip_fread(file.get(), &beyond, 1) != 0)
    refuse("{} is damaged: it does not match its size or its checksum.", name);
  return memory;
}

}  // namespace lockstep::io
