#include "io/folders.h"

#include <fnmatch.h>
#include <glob.h>

#include <algorithm>
#include <array>
#include <set>

#include "io/encoding.h"
#include "ops/base/error.h"
#include "ops/base/text.h"

namespace lockstep::io {
namespace {

// `above` has the real paths of the folders that led here.
void add_files_below(const Path& folder, std::vector<Path>& above, std::vector<Path>& files) {
  const Path real = std::filesystem::canonical(folder);
  if (std::ranges::count(above, real) > 0)
    refuse("{} is a link that leads in a circle.", folder.string());
  above.push_back(real);
  for (const auto& entry : std::filesystem::directory_iterator(folder)) {
    if (is_hidden(entry.path())) continue;
    entry.is_directory() ? add_files_below(entry.path(), above, files)
                         : files.push_back(entry.path());
  }
  above.pop_back();
}

std::vector<Path> globbed(const std::string& pattern) {
  glob_t found{};
  std::vector<Path> paths;
  if (glob(pattern.c_str(), 0, nullptr, &found) == 0)
    paths.assign(found.gl_pathv, found.gl_pathv + found.gl_pathc);
  globfree(&found);
  return paths;
}

// Whether the pattern matches the end of the path, from some folder on.
bool ends_as(const Path& path, const std::string& pattern) {
  const size_t stars = pattern.find("**/");
  const std::string text = path.string();
  for (size_t start = 0;; start = text.find('/', start) + 1) {
    if (stars == std::string::npos) {
      if (fnmatch(pattern.c_str(), &text[start], FNM_PATHNAME) == 0) return true;
    } else {
      for (size_t end = start; end != std::string::npos; end = text.find('/', end + 1)) {
        const size_t rest = end == start ? start : end + 1;
        if (fnmatch(pattern.substr(0, stars).c_str(), text.substr(start, rest - start).c_str(),
                    FNM_PATHNAME) == 0 &&
            ends_as(text.substr(rest), pattern.substr(stars + 3)))
          return true;
      }
    }
    if (text.find('/', start) == std::string::npos) return false;
  }
}

// glob(3) knows no **, so it serves only for the part before that.
std::vector<Path> files_matching(const std::string& pattern) {
  const size_t stars = pattern.find("**");
  const size_t slash = stars == std::string::npos ? stars : pattern.rfind('/', stars);
  const std::string start = stars == std::string::npos   ? pattern
                            : slash == std::string::npos ? "."
                                                         : pattern.substr(0, slash + 1);
  std::string rest = stars == std::string::npos ? "*" : pattern.substr(slash + 1);
  if (rest.starts_with("**/")) rest.erase(0, 3);
  std::vector<Path> files;
  for (const Path& match : globbed(start)) {
    if (!is_directory(match)) {
      if (!is_hidden(match) && stars == std::string::npos) files.push_back(match);
    } else if (!is_hidden(match) || stars != std::string::npos) {
      for (const Path& file : files_below(match)) {
        if (ends_as(file.lexically_relative(match), rest.empty() ? "*" : rest))
          files.push_back(file);
      }
    }
  }
  return files;
}

// What hubs and archives put beside the data.
bool describes_data(const Path& file) {
  constexpr std::array kStems{"readme",        "license",      "licence",          "copying",
                              "citation",      "dataset_card", "datacard",         "dataset_info",
                              "dataset_infos", "dataset_dict", "dataset-metadata", "croissant",
                              "sha256sums",    "md5sums"};
  return std::ranges::count(kStems, folded(file.stem().string())) > 0;
}

// A downloaded data set has its splits side by side, as train.jsonl or test/0.txt.
void check_is_one_split(const Path& folder, const std::vector<Path>& files) {
  std::set<std::string> splits;
  for (const Path& file : files) {
    for (const Path& part : file.lexically_relative(folder)) {
      std::string name = folded(part.string());
      std::ranges::replace_if(
          name, [](char letter) { return letter < 'a' || letter > 'z'; }, ' ');
      for (const std::string& word : split(name, ' ')) {
        if (word == "train" || word == "test" || word == "val" || word == "valid" ||
            word == "validation" || word == "dev")
          splits.insert(word);
      }
    }
  }
  if (splits.contains("train") && splits.size() > 1)
    refuse(
        "{0} seems to hold several splits: {1}. Name the files of one, as in '{2}', or take them "
        "all with '{3}'.",
        folder.string(), join(std::vector(splits.begin(), splits.end()), ", "),
        (folder / "**/*train*").string(), (folder / "**").string());
}

}  // namespace

bool is_hidden(const Path& path) {
  const std::string name = path.filename();
  return name.starts_with('.') || name == "__MACOSX" || name == "@eaDir" || name == "Thumbs.db" ||
         name == "desktop.ini";
}

std::vector<Path> files_below(const Path& folder) {
  std::vector<Path> above;
  std::vector<Path> files;
  try {
    add_files_below(folder, above, files);
  } catch (const std::filesystem::filesystem_error& error) {
    refuse("cannot read {}: {}.", (error.path1().empty() ? folder : error.path1()).string(),
           error.code().message());
  }
  return files;
}

TextListing text_files_named_by(const Path& path) {
  std::error_code error;
  const bool is_folder = is_directory(path, error);
  if (!is_folder && exists(path, error)) return {{path}};
  std::vector<Path> all = is_folder ? files_below(path) : files_matching(path);
  if (all.empty() && is_folder)
    refuse("the folder {} holds no files that can be read.", path.string());
  if (all.empty()) return {{path}};  // Its reader says that it is missing.
  std::ranges::sort(all);
  if (std::ranges::all_of(all, describes_data)) return {all};
  TextListing listing;
  for (const Path& file : all)
    describes_data(file) ? listing.left_out.push_back(file.filename())
                         : listing.files.push_back(file);
  if (is_folder) check_is_one_split(path, listing.files);
  return listing;
}

}  // namespace lockstep::io
