#include "ops/error.h"
#include "ops/upload.h"
#include "src/model/layer.h"

namespace lockstep {
namespace {

class Embedding : public Layer {
 public:
  Embedding(const LayerSetup& setup, Index width, Index tokens)
      : Layer({setup.input.front(), width}),
        width_(width),
        table_{.name = setup.name + "/weight",
               .shape = {tokens, width},
               .initial_bound = 0.1F,
               .role = Parameter::Role::kTable,
               .rows_of_a_sample = setup.input.front(),
               .unit_shape = {width, 1}} {}

  std::vector<Parameter*> parameters() override { return {&table_}; }

  MemoryUse memory_use() const override { return {}; }

  const Parameter* share_table() override {
    if (is_shared()) return nullptr;
    table_.role = Parameter::Role::kDense;
    table_.initial_bound = kTransformerBound;
    table_.is_sensitive = true;
    return &table_;
  }

  void allocate(Device& device, Stream& /*stream*/, const Capacity& capacity) override {
    const Index tokens = capacity.samples * table_.rows_of_a_sample;
    ids_ = {device, tokens};
    groups_ = {device, 3 * tokens + 1};
  }

  void want_rows(const Tokens& tokens) override {
    if (!is_shared()) table_.rows.insert(table_.rows.end(), tokens.ids.begin(), tokens.ids.end());
  }
  void announce_gradients(const GradientReady& ready) const override { ready(table_); }

  ConstFloats forward(const Pass& pass, ConstFloats /*in*/, Floats out) override {
    pass.stream.run(
        ops::GatherRows{table_.values, ids_.send(pass.stream, pass.tokens.ids), out, width_});
    return out;
  }

  // The places of each id are added in rising order.
  Floats backward(const Pass& pass, Floats gradient, Floats spare) override {
    const ConstIndices ids = pass.tokens.ids;
    const Index count = std::ssize(ids);
    places_.clear();
    for (Index i = 0; i < count; ++i) places_.emplace_back(ids[i], i);
    std::ranges::sort(places_);
    lists_.resize(3 * count + 1);  // Members, starts and targets.
    Index groups = 0;
    for (Index i = 0; i < count; ++i) {
      lists_[i] = places_[i].second;
      if (i > 0 && places_[i].first == places_[i - 1].first) continue;
      lists_[count + groups] = i;
      lists_[2 * count + 1 + groups++] =
          is_shared() ? places_[i].first : table_.slot_of(places_[i].first);
    }
    lists_[count + groups] = count;
    const ConstIndices lists = groups_.send(pass.stream, lists_);
    pass.stream.run(ops::SumRows{gradient, lists.subspan(count, groups + 1), lists.first(count),
                                 lists.subspan(2 * count + 1, groups), table_.gradient, width_});
    if (pass.gradient_ready) pass.gradient_ready(table_);
    return spare;
  }

 private:
  bool is_shared() const { return table_.role == Parameter::Role::kDense; }

  Index width_;
  Parameter table_;
  Upload<Index> ids_;
  Upload<Index> groups_;
  std::vector<std::pair<Index, Index>> places_;
  std::vector<Index> lists_;
};

}  // namespace

std::unique_ptr<Layer> make_embedding(const LayerSetup& setup, Layer* previous) {
  if (previous != nullptr) refuse("it must be the first layer.");
  const Index width = setup.arguments.size("width");
  const Index given = setup.arguments.optional_size("tokens");
  const Index known = std::ssize(setup.counts);
  if (given == 0 && known == 0)
    refuse("for samples with labels, say how many ids there are: embedding({}, tokens=N).", width);
  if (given > 0 && known > 0 && given != known)
    refuse("the vocabulary has {}.", count_of(known, "token"));
  if (setup.input.size() != 1)
    refuse("it takes a row of ids for each sample, not {}.", format_shape(setup.input));
  return std::make_unique<Embedding>(setup, width, std::max(given, known));
}

}  // namespace lockstep
