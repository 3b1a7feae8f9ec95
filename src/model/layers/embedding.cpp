#include <cmath>

#include "ops/base/error.h"
#include "ops/upload.h"
#include "src/model/layers/layers.h"

namespace lockstep {
namespace {

// The index arrays of one SumRows, on the host.
struct RowGroups {
  // Ends the group whose members were added last.
  void close() { starts.push_back(std::ssize(members)); }
  Index count() const { return std::ssize(starts) - 1; }

  std::vector<Index> starts{0};
  std::vector<Index> members;
  std::vector<Index> targets;
};

// Both levels of a sum over so many tokens take at most this many terms.
Index longest_sum(Index tokens) {
  constexpr Index kShortest = 32;
  return std::max(kShortest, static_cast<Index>(std::ceil(std::sqrt(static_cast<double>(tokens)))));
}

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
    // A CPU has few threads to keep busy, so it sums each id's rows in one go.
    const Index partials = device.is_host() ? 0 : 2 * longest_sum(tokens);
    partials_ = {device, partials * table_.width()};
    groups_ = {device, 3 * tokens + 3};
  }

  // Rows of the fp32 master weights are rounded as they are read, so no 16-bit copy is needed.
  void forward(const LayerContext& context) override {
    const Pass& pass = context.pass;
    context.run(
        ops::GatherRows{table_.values, ids_.send(pass.stream, pass.tokens.ids), context.output});
  }

  // Each id's rows of grad_output are added in order of position, which is deterministic. A
  // frequent id would keep a few threads busy for long, so its rows are first summed in pieces.
  void backward(const LayerContext& context) override {
    const Pass& pass = context.pass;
    const std::array<RowGroups, 3> sums = group_rows(pass.tokens.ids);
    lists_.clear();
    for (const RowGroups& sum : sums) {
      for (const std::vector<Index>* list : {&sum.starts, &sum.members, &sum.targets})
        lists_.insert(lists_.end(), list->begin(), list->end());
    }
    ConstIndices sent = groups_.send(pass.stream, lists_);
    const auto next = [&](const std::vector<Index>& list) {
      return std::exchange(sent, sent.subspan(list.size())).first(list.size());
    };
    const auto reduce_sum = [&](const RowGroups& sum, const ConstTensor& source,
                                const Tensor& out) {
      const ops::SumRows op{source, next(sum.starts), next(sum.members), next(sum.targets), out};
      if (sum.count() > 0) context.run(op);
    };
    const Tensor partials = Tensor(partials_.span()).with_columns(table_.width());
    reduce_sum(sums[kRare], context.grad_output, table_.gradient);
    reduce_sum(sums[kPieces], context.grad_output, partials);
    reduce_sum(sums[kFrequent], partials, table_.gradient);
    announce_gradients(pass.gradient_ready);
  }

 private:
  enum Sum { kRare, kPieces, kFrequent };

  std::array<RowGroups, 3> group_rows(ConstIndices ids) {
    const Index count = std::ssize(ids);
    const Index longest = partials_.size() == 0 ? count : longest_sum(count);
    occurrences_.clear();
    for (Index i = 0; i < count; ++i) occurrences_.emplace_back(ids[i], i);
    std::ranges::sort(occurrences_);
    std::array<RowGroups, 3> sums;
    for (Index begin = 0, end = 0; begin < count; begin = end) {
      const Index id = occurrences_[begin].first;
      while (end < count && occurrences_[end].first == id) ++end;
      const bool is_frequent = end - begin > longest;
      RowGroups& first_level = sums[is_frequent ? kPieces : kRare];
      for_each_piece(end - begin, longest, [&](Range piece) {
        if (is_frequent) sums[kFrequent].members.push_back(first_level.count());
        for (Index i = piece.begin; i < piece.end; ++i)
          first_level.members.push_back(occurrences_[begin + i].second);
        first_level.close();
      });
      if (is_frequent) sums[kFrequent].close();
      sums[is_frequent ? kFrequent : kRare].targets.push_back(is_shared() ? id
                                                                          : table_.slot_of(id));
    }
    return sums;
  }

  bool is_shared() const { return table_.role == Parameter::Role::kDense; }

  Parameter table_;
  Upload<Index> ids_;
  Upload<Index> groups_;
  Buffer<float> partials_;  // A row for each piece of a frequent id.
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
