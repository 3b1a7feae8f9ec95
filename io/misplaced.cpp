#include "io/misplaced.h"

#include <algorithm>
#include <array>

#include "io/folders.h"
#include "io/pictures/picture.h"

namespace lockstep::io {
namespace {

using namespace std::string_view_literals;

constexpr std::string_view kOnPictures =
    "Pictures go to --train, --valid, --test or --data, in a subfolder for "
    "each class.";
constexpr std::string_view kOnModels =
    "lockstep import makes a checkpoint from the whole folder of a Hugging Face model, with its "
    "config.json and safetensors, or from a Keras file.";

// Some formats have no mark at their start. A failed download is often a web page.
bool is_picture(const Path& file) {
  const std::string start = start_of(file, 256);
  return starts_as_picture(start) || (is_named_as_picture(file) && !start.starts_with('<'));
}

std::string_view model_format(std::string_view start) {
  if (start.size() > 10 && start.substr(4, 6) == "\0\0\0\0{\""sv) return "a safetensors file";
  if (start.starts_with("GGUF") && start.find("\0\0\0"sv) == 5) return "a GGUF model";
  if (start.starts_with("PK\3\4") && start.find("/data.pkl") != std::string_view::npos)
    return "a file from torch.save";
  return "";
}

}  // namespace

// It looks at only a few files, since a folder may hold millions. A picture may well have a file of
// notes beside it.
bool holds_pictures(const Path& path) {
  std::error_code error;
  if (is_regular_file(path, error)) return is_picture(path);
  int pictures = 0;
  int others = 0;
  std::filesystem::recursive_directory_iterator entry(
      path, std::filesystem::directory_options::follow_directory_symlink, error);
  for (int seen = 0; entry != end(entry) && seen < 200; entry.increment(error), ++seen) {
    if (is_hidden(entry->path())) {
      entry.disable_recursion_pending();
    } else if (entry->is_regular_file(error)) {
      ++(is_picture(entry->path()) ? pictures : others);
    }
  }
  return 2 * pictures > others;
}

bool is_huggingface_folder(const Path& path) {
  std::error_code ignored;
  const auto has = [&](const char* name) { return exists(path / name, ignored); };
  return has("config.json") && (has("model.safetensors") || has("model.safetensors.index.json") ||
                                has("pytorch_model.bin") || has("tokenizer.json"));
}

std::string describe_misplaced(const Path& path) {
  std::error_code ignored;
  const auto verdict = [&](std::string_view what, std::string_view advice) {
    return path.string().append(" is ").append(what).append(". ").append(advice);
  };
  if (is_regular_file(path, ignored)) {
    const std::string start = start_of(path, 256);
    if (is_picture(path)) return verdict("a picture", kOnPictures);
    return model_format(start).empty() ? "" : verdict(model_format(start), kOnModels);
  }
  if (!is_directory(path, ignored)) return "";
  const auto has = [&](const char* name) { return exists(path / name, ignored); };
  if (has("latest.h5"))
    return verdict("the folder of a run", "For a checkpoint, name latest.h5 or best.h5 in it.");
  if (is_huggingface_folder(path)) return verdict("the folder of a Hugging Face model", kOnModels);
  if (has("saved_model.pb"))
    return verdict("the folder of a TensorFlow SavedModel",
                   "Save it as .keras, and use lockstep import.");
  return holds_pictures(path) ? verdict("a folder of pictures", kOnPictures) : "";
}

}  // namespace lockstep::io
