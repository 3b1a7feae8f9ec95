#include "src/checkpoint/open.h"

#include "src/checkpoint/saved_json.h"
#include "src/data/documents.h"

namespace lockstep {
namespace {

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
