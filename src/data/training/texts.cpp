#include "src/data/data_kind.h"
#include "src/data/text_dataset.h"
#include "src/data/tokenizer/tokenizer.h"
#include "src/data/training/readers.h"

namespace lockstep {
namespace {

// A model of bare ids may be given a tokenizer. Any other keeps the one that it has.
std::shared_ptr<const Vocabulary> inherited_vocabulary(
    const Task& task, const std::shared_ptr<const Tokenizer>& given) {
  const std::shared_ptr<const Vocabulary>& known = task.vocabulary;
  if (!known || !given || (known->tokenizer() && known->tokenizer()->digest() == given->digest()))
    return known;
  if (known->tokenizer() || known->kind() != TokenKind::kIds)
    refuse("--tokenizer has other tokens than the model of --init was trained on. Leave it out.");
  return std::make_shared<Vocabulary>(given, known->counts());
}

}  // namespace

Model read_data(const DataRequest& request, const CorpusSettings& own, TrainData& data) {
  const std::optional<InheritedTask>& inherited = request.inherited;
  const DataSettings& files = request.files;
  TextSettings text = own.text;
  if (!own.tokenizer.empty()) {
    text.tokenizer = Tokenizer::read(own.tokenizer);
  } else if (request.resumed != nullptr && request.resumed->vocabulary) {
    text.tokenizer = request.resumed->vocabulary->tokenizer();
  }
  text.threads = request.threads;
  const auto train = std::make_shared<Corpus>(
      files.train.inputs, text,
      inherited ? inherited_vocabulary(inherited->task, text.tokenizer) : nullptr);
  Task& task = data.task = {.loss = request.loss,
                            .outputs = train->vocabulary()->size(),
                            .vocabulary = train->vocabulary(),
                            .pretrained = inherited ? inherited->task.pretrained : nullptr};
  task.set_context(text.context);
  data.digests = {{"train", train->digest()}};
  if (const auto& tokenizer = task.vocabulary->tokenizer())
    data.digests["tokenizer"] = tokenizer->digest();
  data.findings = {train->describe()};
  Model model = task.build_model(request.model);
  const Shape& output = model.output_shape();

  if (output.back() != (is_tree(task.loss) ? 1 : task.outputs)) {
    refuse(
        "--model does not fit the data: it gives {} for a vocabulary of {}. End it with "
        "dense(outputs), or use --loss softmax-tree.",
        format_shape(output), with_commas(task.outputs));
  }
  if (task.streams && request.draws_epochs)
    refuse(
        "--epoch-size draws samples at random, and this model reads its text in order. Use "
        "--valid-every.");
  auto [trained, held] = hold_out(request, *train, data);
  data.train = std::make_unique<TextDataset>(train, std::move(trained), task);
  unsigned kinds = train->kinds();
  if (!files.valid.inputs.empty()) {
    const auto valid = std::make_shared<Corpus>(files.valid.inputs, text, task.vocabulary);
    data.digests["valid"] = valid->digest();
    data.findings.push_back(valid->describe());
    kinds |= valid->kinds();
    const Index size =
        files.valid_size > 0 ? std::min(files.valid_size, valid->size()) : valid->size();
    data.valid = std::make_unique<TextDataset>(valid, std::vector{Range{0, size}}, task);
  } else if (files.holds_out()) {
    if (held.empty())
      refuse("--{} holds out no token of {}. Raise it.", files.hold_out_flag(), train->name());
    data.valid = std::make_unique<TextDataset>(train, std::move(held), task);
  }
  check_flags_suit(own.flags, kinds, train->name());
  if (const TokenKind found = task.vocabulary->kind();
      own.flags.contains("tokens") && found != text.tokens)
    refuse("--tokens {} does not apply: {} {}.", name_in(kTokenKinds, text.tokens),
           inherited ? "the model takes" : train->name() + " holds", name_in(kTokenKinds, found));
  return model;
}

}  // namespace lockstep
