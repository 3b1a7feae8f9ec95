#include "io/picture_folder.h"

#include <algorithm>
#include <array>

#include "io/encoding.h"
#include "ops/base/error.h"
#include "ops/base/text.h"

namespace lockstep::io {
namespace {

constexpr int kDeepestFolder = 16;
constexpr Index kLargestPictureFile = Index{1} << 30;

bool is_named_as_picture(const Path& path) {
  constexpr std::array kEndings{".jpg", ".jpeg", ".jpe", ".jfif", ".png"};
  return std::ranges::count(kEndings, folded(as_utf8(path.extension().string()))) > 0;
}

void list_files(PictureFolder& folder, bool needs_subfolder) {
  using Walk = std::filesystem::recursive_directory_iterator;
  for (Walk entry(folder.root, std::filesystem::directory_options::follow_directory_symlink);
       entry != Walk(); ++entry) {
    if (is_hidden(entry->path())) {
      entry.disable_recursion_pending();
    } else if (entry.depth() > kDeepestFolder) {
      refuse("{} lies more than {} folders deep. Does a link lead in a circle?",
             entry->path().string(), kDeepestFolder);
    } else if (!entry->is_directory()) {
      std::string name = entry->path().lexically_relative(folder.root);
      if (is_named_as_picture(name) && (entry.depth() > 0 || !needs_subfolder)) {
        folder.files.push_back({std::move(name), static_cast<Index>(entry->file_size())});
      } else {
        folder.left_out.push_back(std::move(name));
      }
    }
  }
}

std::string_view top_folder(std::string_view name) {
  const size_t slash = name.find('/');
  return name.substr(0, slash == std::string_view::npos ? 0 : slash);
}

}  // namespace

bool is_hidden(const Path& path) {
  const std::string name = path.filename();
  return name.starts_with('.') || name == "__MACOSX" || name == "@eaDir" || name == "Thumbs.db" ||
         name == "desktop.ini";
}

PictureFolder::PictureFolder(const Path& path, bool needs_subfolder) : root(path) {
  try {
    if (is_directory(path)) {
      list_files(*this, needs_subfolder);
    } else if (!needs_subfolder) {
      root = path.parent_path();
      files = {{path.filename(), static_cast<Index>(file_size(path))}};
    }
  } catch (const std::filesystem::filesystem_error& error) {
    refuse("cannot read {}: {}.", (error.path1().empty() ? path : error.path1()).string(),
           error.code().message());
  }
  if (files.empty())
    refuse("{} has no JPEG or PNG files{}.", path.string(),
           needs_subfolder ? " in subfolders, which would name their classes" : "");
  std::ranges::sort(left_out);
  std::ranges::sort(files, {}, [](const File& file) {
    return std::pair(top_folder(file.name), std::string_view(file.name));
  });
  for (File& file : files) {
    if (file.bytes > kLargestPictureFile)
      refuse("{} is larger than the limit of {} for a picture.", (root / file.name).string(),
             format_bytes(kLargestPictureFile));
    const std::string_view top = top_folder(file.name);
    if (top.empty()) continue;
    if (subfolders.empty() || subfolders.back() != top) subfolders.emplace_back(top);
    file.subfolder = std::ssize(subfolders) - 1;
  }
}

std::string PictureFolder::contents(Index file) const {
  const Path path = root / files[file].name;
  std::string bytes = start_of(path, files[file].bytes + 1);
  if (std::ssize(bytes) != files[file].bytes)
    refuse("{} cannot be read, or has changed since its folder was listed.", path.string());
  return bytes;
}

Picture PictureFolder::decode(Index file) const {
  return decode_picture(contents(file), root / files[file].name);
}

}  // namespace lockstep::io
