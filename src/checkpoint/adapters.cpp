#include "src/checkpoint/adapters.h"

#include "src/checkpoint/restore.h"
#include "src/checkpoint/saved_json.h"
#include "src/checkpoint/saved_model.h"

namespace lockstep {

io::NamedArray plus_low_rank(const io::NamedArray& matrix, LowRank change) {
  const auto own = std::make_shared<const LowRank>(std::move(change));
  return {
      .path = matrix.path, .shape = matrix.shape, .source = [matrix, own](Index first, Floats out) {
        matrix.read(first, out);
        const Index width = matrix.shape.back();
        const Index rank = std::ssize(own->b) / own->columns.size();
        const Index end = first + std::ssize(out);
        std::vector<float> sums(own->columns.size());
        for (Index row = first / width; row * width < end; ++row) {
          std::ranges::fill(sums, 0.0F);
          for (Index k = 0; k < rank; ++k) {
            const float factor = own->a[row * rank + k];
            const float* b = &own->b[k * sums.size()];
            for (size_t i = 0; i < sums.size(); ++i) sums[i] += factor * b[i];
          }
          const Index start = row * width + own->columns.begin;
          for (Index at = std::max(first, start); at < std::min(end, start + std::ssize(sums));
               ++at)
            out[at - first] += static_cast<float>(own->scale) * sums[at - start];
        }
      }};
}

std::vector<std::pair<std::string, LowRank>> read_adapters(const io::Checkpoint& checkpoint) {
  const SavedModel saved = SavedModel::read_from(checkpoint);
  const Model model = saved.model();
  check_holds(checkpoint, model.parameters().state_dict());
  std::vector<std::pair<std::string, LowRank>> all;
  for (const Adapter& adapter : adapters_in(model.graph())) {
    const io::NamedArray& joined = *checkpoint.find("model/" + adapter.a);
    const std::vector<float> values = joined.read_all();
    LowRank change{{},
                   checkpoint.find("model/" + adapter.b)->read_all(),
                   adapter.of_weight,
                   saved.adapters().scale()};
    for (auto row = values.begin(); row != values.end(); row += joined.shape.back())
      change.a.insert(change.a.end(), row + adapter.of_a.begin, row + adapter.of_a.end);
    all.emplace_back("model/" + adapter.weight, std::move(change));
  }
  return all;
}

void merge_adapters(io::Checkpoint& checkpoint) {
  Json settings = json_in(checkpoint, "settings");
  if (settings.value("lora", "").empty()) return;
  // The other ranks have the arrays' shapes, and get their values from the leader.
  const bool has_values =
      checkpoint.arrays.front().source || !checkpoint.arrays.front().values.empty();
  const auto find = [&](const std::string& path) {
    return std::ranges::find(checkpoint.arrays, path, &io::NamedArray::path);
  };
  if (has_values) {
    for (auto& [path, change] : read_adapters(checkpoint))
      *find(path) = plus_low_rank(*find(path), std::move(change));
  }
  for (const Adapter& adapter : adapters_in(SavedModel::read_from(checkpoint).model().graph()))
    find("model/" + adapter.weight)->type = DType::kFp32;
  std::erase_if(checkpoint.arrays,
                [](const io::NamedArray& array) { return is_adapter(array.path); });
  for (const char* name : {"lora", "lora-alpha", "lora-layers"}) settings.erase(name);
  put_json(checkpoint, "settings", settings);
}

}  // namespace lockstep
