#include "ops/base/error.h"
#include "ops/upload.h"
#include "src/model/layers/layers.h"

namespace lockstep {
namespace {

class Embedding : public Layer {
 public:
  Embedding(const LayerSetup& setup, Index width, Index tokens)
      : Layer({.output = {setup.input.front(), width}, .reach = Reach::kRow}),
        table_{.name = setup.name + "/weight",
               .shape = {tokens, width},
               .initial_bound = 0.1F,
               .role = Parameter::Role::kTable,
               .rows_of_a_sample = setup.input.front(),
               .unit_shape = {width, 1},
               .is_operand = true} {
    parameters_ = {&table_};
    announced_ = {&table_};
    table_.want_rows = [this](const Tokens& wanted) {
      table_.rows.insert(table_.rows.end(), wanted.ids.begin(), wanted.ids.end());
    };
  }

  void allocate(Device& device, Stream& /*stream*/, const Capacity& capacity,
                Precision /*precision*/) override {
    const Index tokens = capacity.samples * table_.rows_of_a_sample;
    ids_ = {device, tokens};
    groups_ = {device, 3 * tokens + 1};
  }

  // Rows of the fp32 master weights are rounded as they are read, so no 16-bit copy is needed.
  void forward(const LayerContext& context) override {
    const Pass& pass = context.pass;
    context.run(
        ops::GatherRows{table_.values, ids_.send(pass.stream, pass.tokens.ids), context.output});
  }

  // Each id's rows of grad_output are added in order of position, which is deterministic.
  void backward(const LayerContext& context) override {
    const Pass& pass = context.pass;
    const ConstIndices ids = pass.tokens.ids;
    const Index count = std::ssize(ids);
    occurrences_.clear();
    for (Index i = 0; i < count; ++i) occurrences_.emplace_back(ids[i], i);
    std::ranges::sort(occurrences_);
    lists_.resize(3 * count + 1);  // Members, starts and targets.
    Index groups = 0;
    for (Index i = 0; i < count; ++i) {
      lists_[i] = occurrences_[i].second;
      if (i > 0 && occurrences_[i].first == occurrences_[i - 1].first) continue;
      lists_[count + groups] = i;
      lists_[2 * count + 1 + groups++] =
          is_shared() ? occurrences_[i].first : table_.slot_of(occurrences_[i].first);
    }
    lists_[count + groups] = count;
    const ConstIndices lists = groups_.send(pass.stream, lists_);
    context.run(ops::SumRows{context.grad_output, lists.subspan(count, groups + 1),
                             lists.first(count), lists.subspan(2 * count + 1, groups),
                             table_.gradient});
    announce_gradients(pass.gradient_ready);
  }

 private:
  bool is_shared() const { return table_.role == Parameter::Role::kDense; }

  Parameter table_;
  Upload<Index> ids_;
  Upload<Index> groups_;
  std::vector<std::pair<Index, Index>> occurrences_;
  std::vector<Index> lists_;
};

}  // namespace

Layers make_embedding(const LayerSetup& setup) {
  if (setup.number > 0) refuse("it must be the first layer.");
  const Index width = setup.arguments.size("width");
  const Index given = setup.arguments.optional_size("tokens");
  const Index known = std::ssize(setup.counts);
  if (given == 0 && known == 0)
    refuse("for samples with labels, say how many ids there are: embedding({}, tokens=N).", width);
  if (given > 0 && known > 0 && given != known)
    refuse("the vocabulary has {}.", count_of(known, "token"));
  if (setup.input.size() != 1)
    refuse("it takes a row of ids for each sample, not {}.", format_shape(setup.input));
  return only(std::make_unique<Embedding>(setup, width, std::max(given, known)));
}

}  // namespace lockstep
