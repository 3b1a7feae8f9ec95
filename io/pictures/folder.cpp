#include "io/pictures/folder.h"

#include <algorithm>
#include <array>

#include "io/encoding.h"
#include "io/folders.h"
#include "ops/base/digest.h"
#include "ops/base/error.h"
#include "ops/base/text.h"

namespace lockstep::io {
namespace {

constexpr Index kLargestPictureFile = Index{1} << 30;

std::string top_folder(std::string_view name) {
  const size_t slash = name.find('/');
  return composed(name.substr(0, slash == std::string_view::npos ? 0 : slash));
}

std::string contents_of(const Path& path) {
  std::error_code error;
  const auto size = static_cast<Index>(file_size(path, error));
  if (error) refuse("cannot read {}: {}.", path.string(), error.message());
  if (size > kLargestPictureFile)
    refuse("{} is larger than the limit of {} for a picture.", path.string(),
           format_bytes(kLargestPictureFile));
  std::string bytes = start_of(path, size);
  if (std::ssize(bytes) != size) refuse("cannot read {}: {}.", path.string(), last_system_error());
  return bytes;
}

void check_classes(const PictureFolder& folder) {
  const PictureFolder::File& first = folder.files.front();
  if (first.subfolder < 0)
    refuse("{} lies in no subfolder, so it has no class. Move it into one, or away.",
           (folder.root / first.name).string());
  for (const std::string& name : folder.subfolders) {
    if (utf8_prefix(name) < name.size())
      refuse("the name of {} is not UTF-8, so it cannot name a class. Rename it.",
             (folder.root / name).string());
  }
  // Notes may have a subfolder of their own. Other files there would be a class that vanishes.
  for (const std::string& name : folder.left_out) {
    const std::string top = top_folder(name);
    if (!top.empty() && !std::ranges::binary_search(folder.subfolders, top) &&
        start_of(folder.root / name, 1024).find('\0') != std::string::npos)
      refuse(
          "{} holds no picture that Lockstep can read, but files such as {}. Convert them, or move "
          "it away.",
          (folder.root / top).string(), name);
  }
}

}  // namespace

PictureFolder::PictureFolder(const Path& path, bool needs_subfolder) : root(path) {
  std::vector<std::array<std::string, 3>> found;  // The first two decide the order.
  std::error_code error;
  if (is_directory(path, error)) {
    for (const Path& file : files_below(path)) {
      std::string name = file.lexically_relative(root);
      if (is_named_as_picture(name) ||
          (is_regular_file(file, error) && starts_as_picture(start_of(file, 32)))) {
        found.push_back({top_folder(name), composed(name), std::move(name)});
      } else {
        left_out.push_back(std::move(name));
      }
    }
  } else {
    root = path.parent_path();
    found.push_back({"", "", path.filename()});
  }
  std::ranges::sort(left_out);
  std::ranges::sort(found);
  if (found.empty() || (needs_subfolder && found.back()[0].empty()))
    refuse("{} has no pictures{}.", path.string(),
           needs_subfolder ? " in subfolders, which would name their classes" : "");
  for (auto& [top, order, name] : found) {
    if (!top.empty() && (subfolders.empty() || subfolders.back() != top)) subfolders.push_back(top);
    files.push_back({std::move(name), std::ssize(subfolders) - 1});
  }
  if (needs_subfolder) check_classes(*this);
}

PictureFacts PictureFolder::examine(Index file) const {
  const Path path = root / files[file].name;
  const std::string bytes = contents_of(path);
  const Picture picture = decode_picture(bytes, path);
  const auto hash = [&](const auto& values) {
    return hash_of(std::as_bytes(std::span(values)), picture.width);
  };
  return {hash_of(bytes),
          std::visit(hash, picture.values),
          static_cast<std::int32_t>(picture.height),
          static_cast<std::int32_t>(picture.width),
          picture.channels == 4,
          picture.is_deep()};
}

Picture PictureFolder::decode(Index file) const {
  const Path path = root / files[file].name;
  const std::string bytes = contents_of(path);
  if (hash_of(bytes) != facts[file].file_hash)
    refuse(
        "{} has changed since it was checked, or differs between the ranks. Restore it, and run "
        "the command again.",
        path.string());
  return decode_picture(bytes, path);
}

}  // namespace lockstep::io
