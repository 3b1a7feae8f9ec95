#include "src/checkpoint/replica_check.h"

#include "src/job/shared_errors.h"

namespace lockstep {

io::NamedArray array_on_device(const StateTensor& tensor, Stream& stream) {
  return {.path = tensor.path,
          .shape = tensor.shape,
          .source = [&stream, values = tensor.values](Index first, Floats out) {
            stream.copy(values.subspan(first, out.size()), out);
            stream.synchronize();
          }};
}

std::string replica_digest(const StateDict& state, Stream& stream) {
  Digest digest;
  for (const StateTensor& tensor : state) {
    const Tensor common = tensor.slices.empty() ? Tensor(tensor.values) : tensor.narrow;
    if (!tensor.path.starts_with("model/") || common.empty()) continue;
    for_each_piece(common.size(), io::kArrayPiece, [&](Range piece) {
      digest.add(read_back(stream, common.column_range(piece).bytes()));
    });
  }
  return digest.hex();
}

void check_replicas(const Job& job, const StateDict& state, Stream& stream, Index step) {
  if (job.size() == 1) return;
  const std::vector<std::string> digests = job.all_gather(replica_digest(state, stream));
  std::vector<std::string> sorted = digests;
  std::ranges::sort(sorted);
  const auto is_usual = [&](const std::string& other) {
    return other == sorted[sorted.size() / 2];
  };
  const auto name_of = [&](auto digest) {
    return rank_name(job, static_cast<int>(digest - digests.begin()));
  };
  const auto odd = std::ranges::find_if_not(digests, is_usual);
  if (odd == digests.end()) return;
  throw SharedError(
      ExitStatus::kFailed,
      fmt::format("at step {} the weights on {} differ from those on {}, and were not saved. "
                  "Suspect its hardware, and run lockstep selftest.",
                  step, name_of(odd), name_of(std::ranges::find_if(digests, is_usual))));
}

}  // namespace lockstep
