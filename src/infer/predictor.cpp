#include "src/infer/predictor.h"

#include "src/infer/scoring.h"
#include "src/model/layers/layers.h"
#include "src/model/passes/causality.h"

namespace lockstep {
namespace {

std::unique_ptr<Replica> load_alone(Device& device, const io::Checkpoint& checkpoint,
                                    const SavedModel& saved, const InferenceUse& use) {
  std::vector<std::string> notes;  // With no passes to plan for, there are none.
  return load_replica(Job(ProcessGroup()), device, checkpoint, saved, use, notes);
}

// Runs the model as it was trained: on the whole context, or for an LSTM on one more token.
class PlainPredictor : public Predictor {
 public:
  PlainPredictor(Device& device, const io::Checkpoint& checkpoint, SavedModel saved)
      : task_(saved.task) {
    if (task_.streams) saved.task.input = {1};
    context_ = saved.task.input.front();
    replica_ = load_alone(device, checkpoint, saved, {{1}});
  }

  std::vector<double> scores_after(const std::vector<Index>& text) override {
    const Index length = std::ssize(text);
    std::vector<Index> ids(context_);
    // Where every position predicts, a short text starts at the first, as the samples of training
    // did.
    const Index row = task_.every_position ? std::min(length, context_ - 1) : 0;
    const Index before = task_.every_position ? row + 1 : context_;
    ConstTensor outputs;
    for (fed_ = task_.streams ? fed_ : length; fed_ <= length; ++fed_) {
      for (Index i = 0; i < context_; ++i) {
        const Index position = fed_ - before + i;
        ids[i] = position < 0 || position >= length ? task_.vocabulary->start() : text[position];
      }
      outputs = replica_->model.forward({.stream = *replica_->stream,
                                         .samples = 1,
                                         .tokens = {ids},
                                         .continues = task_.streams && fed_ > 0},
                                        {});
    }
    if (is_tree(task_.loss))
      return tree_log_probabilities(*replica_->model.nodes().back().layer, replica_->device,
                                    *replica_->stream, row);
    const std::vector<float> logits = read_back(*replica_->stream, outputs.row(row));
    return {logits.begin(), logits.end()};
  }

 private:
  Task task_;
  Index context_ = 0;
  Index fed_ = 0;
  std::unique_ptr<Replica> replica_;
};

void keep_all_positions(std::vector<LayerSpec>& layers, Index context) {
  for (LayerSpec& layer : layers) {
    keep_all_positions(layer.body, context);
    if (layer.kind == "positions" && layer.arguments.empty())
      layer.arguments.push_back({"max", std::to_string(context)});
  }
}

// Keeps the keys and values of attention, so that each token goes through the model once.
class CachingPredictor : public Predictor {
 public:
  CachingPredictor(Device& device, const io::Checkpoint& checkpoint, SavedModel saved,
                   Index longest)
      : is_bare_(sees_bare_text(saved.task)), start_(saved.task.vocabulary->start()) {
    Task& task = saved.task;
    context_ = task.pretrained ? task.pretrained->longest_context : task.input.front();
    std::vector<LayerSpec> layers = parse_model(saved.settings.at("model"));
    keep_all_positions(layers, task.input.front());
    saved.settings["model"] = to_spec(layers);
    task.input = {1};
    replica_ = load_alone(
        device, checkpoint, saved,
        {.capacity = {.samples = kMostAtOnce, .cached_positions = std::min(context_, longest + 1)},
         .advice = "A shorter --length needs less."});
    replica_->model.parameters().fix_for_decoding();
  }

  std::vector<double> scores_after(const std::vector<Index>& text) override {
    const Index length = std::ssize(text);
    const Index same = std::ranges::mismatch(text, last_text_).in1 - text.begin();
    if (same < first_ + fed_ || same == length) {  // A template may rewrite earlier turns.
      fed_ = std::min(same, length - 1) - first_;
      if (fed_ < 0) first_ = fed_ = 0;
    }
    last_text_ = text;
    if (fed_ == 0 && (!is_bare_ || length == 0)) first_ = -1;
    if (length - first_ > context_) {
      // Every position moves, so the cache is void. A bare text drops more, to do this seldom.
      first_ = length - (is_bare_ ? context_ - context_ / 4 : context_);
      fed_ = 0;
    }
    ConstTensor outputs;
    std::vector<Index> ids;
    for (; first_ + fed_ < length; fed_ += std::ssize(ids)) {
      ids.clear();
      for (Index at = first_ + fed_; at < std::min(length, first_ + fed_ + kMostAtOnce); ++at)
        ids.push_back(at < 0 ? start_ : text[at]);
      outputs = replica_->model.forward({.stream = *replica_->stream,
                                         .samples = std::ssize(ids),
                                         .tokens = {ids},
                                         .position = fed_},
                                        {});
    }
    const std::vector<float> logits = read_back(*replica_->stream, outputs.row(outputs.rows - 1));
    return {logits.begin(), logits.end()};
  }

 private:
  static constexpr Index kMostAtOnce = 64;

  bool is_bare_;
  Index start_;
  std::vector<Index> last_text_;
  Index context_ = 0;
  Index first_ = 0;  // Where in the text the cache starts. The start token stands at -1.
  Index fed_ = 0;    // The positions in the cache.
  std::unique_ptr<Replica> replica_;
};

}  // namespace

std::unique_ptr<Predictor> make_predictor(Device& device, const io::Checkpoint& checkpoint,
                                          SavedModel saved, Index longest) {
  if (!saved.task.is_transformer || !find_leaks(saved.model().graph()).values.empty())
    return std::make_unique<PlainPredictor>(device, checkpoint, std::move(saved));
  return std::make_unique<CachingPredictor>(device, checkpoint, std::move(saved), longest);
}

}  // namespace lockstep
