#include "src/data/picture_check.h"

#include "io/misplaced.h"
#include "ops/base/clock.h"
#include "src/data/parallel.h"
#include "src/job/shared_errors.h"

namespace lockstep {
namespace {

// Ranks meet after so many, so that none waits long for another.
constexpr Index kPicturesInARound = 4096;

// A damaged picture gets no width.
void examine_together(const Job& job, io::PictureFolder& folder, int threads) {
  const Index count = std::ssize(folder.files);
  const Index share = std::min(kPicturesInARound, ceil_div(count, job.size()));
  folder.facts.resize(round_up(count, share * job.size()));
  double reported = now();
  for (Index first = 0; first < count; first += share * job.size()) {
    std::vector<io::PictureFacts> mine(share);
    const Index begin = first + job.rank() * share;
    run_and_share_errors(job, [&] {
      for_each_in_parallel({begin, std::clamp(count, begin, begin + share)}, threads,
                           [&](Index file) {
                             try {
                               mine[file - begin] = folder.examine(file);
                             } catch (const Error&) {  // It is named at the end, with the others.
                             }
                           });
    });
    job.all_gather_bytes(
        std::as_bytes(std::span(mine)),
        std::as_writable_bytes(std::span(folder.facts).subspan(first, share * job.size())));
    if (now() - reported < 30) continue;
    say(job, fmt::format("checked {} of {} in {}",
                         with_commas(std::min(count, first + share * job.size())),
                         count_of(count, "picture"), folder.root.string()));
    reported = now();
  }
  folder.facts.resize(count);
}

void refuse_damaged(const io::PictureFolder& folder) {
  constexpr Index kMostNamed = 20;
  std::vector<std::string> faults;
  Index count = 0;
  for (Index file = 0; file < std::ssize(folder.files); ++file) {
    if (folder.facts[file].width > 0 || ++count > kMostNamed) continue;
    try {
      folder.examine(file);
      faults.push_back(fmt::format("{} cannot be read on all ranks.",
                                   (folder.root / folder.files[file].name).string()));
    } catch (const Error& error) {
      faults.emplace_back(error.what());
    }
  }
  if (count > kMostNamed)
    faults.push_back(fmt::format("and {} more.", with_commas(count - kMostNamed)));
  if (count > 0) refuse("{}", join(faults, "\n  "));
}

}  // namespace

void check_pictures(const Job& job, DataFiles& files, bool labelled, int threads) {
  if (files.inputs.empty()) return;
  std::shared_ptr<io::PictureFolder> folder;
  Digest names;
  run_and_share_errors(job, [&] {
    if (!io::holds_pictures(files.inputs)) return;
    folder = std::make_shared<io::PictureFolder>(files.inputs, labelled);
    for (const io::PictureFolder::File& file : folder->files) names.add(file.name).add("//");
  });
  check_same(job, {{"the list of pictures", folder ? names.hex() : ""}});
  if (!folder) return;
  examine_together(job, *folder, threads);
  run_on_leader(job, [&] { refuse_damaged(*folder); });
  files.pictures = std::move(folder);
}

}  // namespace lockstep
