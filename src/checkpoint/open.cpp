#include "src/checkpoint/open.h"

#include "src/checkpoint/saved_json.h"
#include "src/data/documents.h"

namespace lockstep {
namespace {

// Formats 1 and 2 held out samples by the seed, took 1.0 for 1 in any column, ignored alpha, knew
// no MATLAB, and divided all labels that were images of bytes.
void upgrade_reading(io::Checkpoint& checkpoint, Json& settings) {
  if (settings.value("valid-split", "0") != "0" || !settings.value("valid-size", "").empty())
    settings["split-seed"] = settings.value("seed", "0");
  Json data = json_in(checkpoint, "data");
  const Json digests = data.value("digests", Json::object());
  const bool has_pictures =
      data.contains("classes") || (digests.contains("train") && !digests.contains("train-labels"));
  settings["transparency"] = "auto";
  if (checkpoint.texts.contains("columns")) {
    Json columns = json_in(checkpoint, "columns");
    for (Json& group : columns) {
      for (Json& column : group) column["by_value"] = true;
    }
    put_json(checkpoint, "columns", columns);
  } else if (checkpoint.texts.contains("vocabulary")) {
    return;
  } else if (has_pictures) {
    settings["transparency"] = "drop";
    // Their digests were of names and sizes. An empty one stands for whatever the run finds next.
    for (const char* flag : {"train", "valid"}) {
      if (digests.contains(flag)) data["digests"][flag] = "";
    }
    put_json(checkpoint, "data", data);
  } else if (settings.contains("seed")) {  // It was trained here, and not imported.
    settings["stored-axes"] = "true";
    if (settings.at("loss") != "softmax") settings["pixel-labels"] = "true";
  }
}

// Turns what formats 1 and 2 implied into ordinary settings.
void upgrade(io::Checkpoint& checkpoint) {
  Json settings = json_in(checkpoint, "settings");
  // Format 1 knew no JSON Lines, no channels but last ones, and no attributes of HDF5. Runs of
  // format 2 that stem from it say so. A table needs nothing, since its columns are stored.
  if (json_in(checkpoint, "data").value("as_stored", checkpoint.kind != "weights")) {
    if (checkpoint.texts.contains("vocabulary")) {
      settings["text-field"] = kWholeLines;
    } else if (!checkpoint.texts.contains("columns")) {
      settings["raw-values"] = "true";
      if (settings.value("channels", "auto") == "auto") settings["channels"] = "last";
    }
  }
  if (checkpoint.kind == "training") {  // The flags that format 1 lacked, where they have defaults.
    settings.emplace("channels", "auto");
    settings.emplace("sync-every", "1");
    settings.emplace("text-field", "text");
  }
  upgrade_reading(checkpoint, settings);
  put_json(checkpoint, "settings", settings);
  if (!checkpoint.texts.contains("workers")) return;
  Json parts = json_in(checkpoint, "workers");  // Each worker had exactly one.
  for (size_t worker = 0; worker < parts.size(); ++worker) parts.at(worker)["worker"] = worker;
  put_json(checkpoint, "workers", parts);
}

}  // namespace

io::Checkpoint open_checkpoint(const io::Path& path, io::ReadMode mode) {
  io::Checkpoint checkpoint = io::read_checkpoint(path, mode);
  if (checkpoint.format_version < io::kNewestFormat && checkpoint.texts.contains("settings"))
    unless_damaged(checkpoint, [&] { upgrade(checkpoint); });
  return checkpoint;
}

}  // namespace lockstep
