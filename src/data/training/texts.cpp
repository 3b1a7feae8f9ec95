#include "io/folders.h"
#include "src/data/data_kind.h"
#include "src/data/examples/example_dataset.h"
#include "src/data/text_dataset.h"
#include "src/data/tokenizer/tokenizer.h"
#include "src/data/training/readers.h"
#include "src/job/shared_errors.h"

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

void check_not_among(const io::Path& train, const io::Path& scored, std::string_view flag) {
  const std::vector<io::Path> files = io::text_files_named_by(train).files;
  if (scored.empty() || files.size() == 1) return;
  std::error_code ignored;
  std::set<io::Path> trained;
  for (const io::Path& file : files) trained.insert(canonical(file, ignored));
  for (const io::Path& file : io::text_files_named_by(scored).files) {
    if (trained.contains(canonical(file, ignored)))
      refuse("{} is among the files of both --train and --{}. Name other files for one of them.",
             file.string(), flag);
  }
}

// A text's documents as samples, so that they are held out like any others.
class DocumentFile : public SampleFile {
 public:
  explicit DocumentFile(const Corpus& text) : text_(text) {
    subset = Subset(std::ssize(text.documents()));
  }

  void read(Index /*sample*/, const SampleBuffers& /*buffers*/, Index /*row*/) const override {
    fail("a list of documents cannot be read.");
  }
  std::uint64_t fingerprint(Index in_file) const override {
    return text_.documents()[in_file].fingerprint;
  }
  std::string name_of(Index in_file) const override { return std::to_string(in_file + 1); }
  std::string_view kind_of_names() const override {
    return text_.has_examples() ? "examples, from 1" : "documents, from 1";
  }
  std::vector<Range> tokens_of(const Subset& some) const {
    std::vector<Range> parts(some.size());
    for (Index i = 0; i < some.size(); ++i) parts[i] = text_.documents()[some.in_file(i)].tokens;
    return parts;
  }

 private:
  const Corpus& text_;
};

// Whether a split takes whole documents, and sizes count them.
bool goes_by_documents(const Corpus& text, bool is_apart) {
  const auto is_short = [](const Corpus::Document& one) {
    return one.tokens.size() < kLongDocument;
  };
  return text.has_examples() || (is_apart && text.documents().size() > 1 &&
                                 std::ranges::all_of(text.documents(), is_short));
}

std::pair<std::vector<Range>, std::vector<Range>> split_text(const DataRequest& request,
                                                             const Corpus& text, bool is_apart,
                                                             TrainData& data) {
  if (!goes_by_documents(text, is_apart)) return hold_out(request, text, data);
  DocumentFile documents(text);
  const Subset held = hold_out(request, documents, data).value_or(Subset(0));
  return {documents.tokens_of(documents.subset), documents.tokens_of(held)};
}

// What is scored of the text of --valid or --test.
std::vector<Range> parts_to_score(const DataRequest& request, const Corpus& text, bool is_apart,
                                  std::string_view flag, TrainData& data) {
  const Index most = flag == "valid" ? request.files.valid_size : 0;
  if (!goes_by_documents(text, is_apart))
    return {{0, most > 0 ? std::min(most, text.size()) : text.size()}};
  DocumentFile documents(text);
  if (most > 0) limit_size(request, documents);
  find_trained_samples(request, documents, flag, data);
  return documents.tokens_of(documents.subset);
}

void check_language_model(const DataRequest& request, const Model& model, const Task& task) {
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
}

}  // namespace

void prepare_examples(const Job& job, DataSettings& files, const Task* start, bool prefers_text) {
  const auto* own = std::get_if<CorpusSettings>(&files.kind);
  if (own == nullptr) return;
  std::shared_ptr<const Tokenizer> tokenizer =
      start != nullptr && start->vocabulary ? start->vocabulary->tokenizer() : nullptr;
  run_on_leader(job, [&] {
    if (!own->tokenizer.empty()) tokenizer = Tokenizer::read(own->tokenizer);
    check_not_among(files.train.inputs, files.valid.inputs, "valid");
    check_not_among(files.train.inputs, files.test.inputs, "test");
  });
  const ExampleSettings settings{own->text.format, own->flags.contains("text-field"), prefers_text,
                                 own->loss_on == "all"};
  for (DataFiles* some : {&files.train, &files.valid, &files.test})
    some->examples = read_examples(job, some->inputs, tokenizer.get(), settings);
}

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
      inherited ? inherited_vocabulary(inherited->task, text.tokenizer) : nullptr,
      files.train.examples.get());
  Task& task = data.task = {.loss = request.loss,
                            .outputs = train->vocabulary()->size(),
                            .vocabulary = train->vocabulary(),
                            .pretrained = inherited ? inherited->task.pretrained : nullptr};
  std::vector<const Corpus*> all{train.get()};
  const auto read_scored = [&](const DataFiles& some) -> std::shared_ptr<Corpus> {
    if (some.inputs.empty()) return nullptr;
    auto scored = std::make_shared<Corpus>(some.inputs, text, task.vocabulary, some.examples.get());
    all.push_back(scored.get());
    return scored;
  };
  const std::shared_ptr<Corpus> valid = read_scored(files.valid);
  const std::shared_ptr<Corpus> test = read_scored(files.test);
  const bool has_examples = std::ranges::any_of(all, &Corpus::has_examples);
  if (has_examples && own.documents == "joined")
    refuse("--documents joined is for plain documents. Examples never see each other.");
  const bool is_apart = has_examples || own.documents == "apart";
  task.set_context(is_apart && own.fits_context ? context_for(all, task) : text.context);
  data.digests = {{"train", train->digest()}};
  if (const auto& tokenizer = task.vocabulary->tokenizer())
    data.digests["tokenizer"] = tokenizer->digest();
  Model model = task.build_model(request.model);
  check_language_model(request, model, task);
  if (is_apart) task.check_can_pack();
  const auto samples_of = [&](const std::shared_ptr<Corpus>& corpus,
                              std::vector<Range> parts) -> std::unique_ptr<Dataset> {
    if (is_apart) return std::make_unique<ExampleDataset>(corpus, parts, task, request.is_for_gpu);
    return std::make_unique<TextDataset>(corpus, std::move(parts), task);
  };
  auto [trained, held] = split_text(request, *train, is_apart, data);
  data.train = samples_of(train, std::move(trained));
  data.findings.insert(data.findings.begin(), data.train->findings.begin(),
                       data.train->findings.end());
  if (const auto* examples = dynamic_cast<const ExampleDataset*>(data.train.get())) {
    task.filled_share = examples->mean_length() / static_cast<double>(task.input.front());
    if (train->has_examples()) data.example = examples->show(0);
  }
  const auto scored = [&](const std::shared_ptr<Corpus>& corpus, std::string_view flag) {
    data.findings.push_back(corpus->describe());
    return samples_of(corpus, parts_to_score(request, *corpus, is_apart, flag, data));
  };
  if (valid) {
    data.digests["valid"] = valid->digest();
    data.valid = scored(valid, "valid");
  } else if (files.holds_out()) {
    if (held.empty())
      refuse("--{} holds out no token of {}. Raise it.", files.hold_out_flag(), train->name());
    data.valid = samples_of(train, std::move(held));
  }
  if (test) data.test = scored(test, "test");
  unsigned kinds = 0;
  for (const Corpus* corpus : all) kinds |= corpus->kinds();
  check_flags_suit(own.flags, kinds, train->name());
  if (const TokenKind found = task.vocabulary->kind();
      own.flags.contains("tokens") && found != text.tokens)
    refuse("--tokens {} does not apply: {} {}.", name_in(kTokenKinds, text.tokens),
           inherited ? "the model takes" : train->name() + " holds", name_in(kTokenKinds, found));
  return model;
}

}  // namespace lockstep
