#pragma once

#include <map>
#include <memory>

#include "io/csv_dialect.h"
#include "src/data/vocabulary.h"
#include "src/model/model.h"

namespace lockstep {

struct Column {
  std::string name;
  bool is_text = false;
  std::vector<std::string> categories;  // Only a text column has any.
  double mean = 0;                      // The model sees (number - mean) / deviation.
  double deviation = 1;
  io::NumberFormat format;
  bool takes_any_text = false;  // In this target, a word such as NA is a class.
  bool goes_by_value = false;   // Among its categories, 1.0 is 1.

  Index width() const { return is_text ? std::ssize(categories) : 1; }
};

// How the rows of a table become samples.
struct Schema {
  std::vector<Column> features;
  std::vector<Column> targets;

  Index inputs() const;
  Index outputs(LossKind loss) const;
};

// Statistics for each channel of an image, or each value of a row. Empty: no normalisation.
struct Normalization {
  std::vector<float> mean;
  std::vector<float> deviation;
};

// How the values from 0 to 255 in its training array reached a model. Later arrays must match.
enum class ByteScale { kNone, kDivided, kUndivided };

// Departures from the usual way to read arrays. data_settings.cpp has their flags.
struct ArrayOptions {
  bool raw_values = false;
  bool stored_axes = false;
  bool pixel_labels = false;
};

// What becomes of a picture's alpha channel. kAuto keeps it for a model that has room for it.
enum class Transparency { kAuto, kWhite, kBlack, kDrop };

inline constexpr std::array<Named<Transparency>, 4> kTransparencies{
    {{"auto", Transparency::kAuto},
     {"white", Transparency::kWhite},
     {"black", Transparency::kBlack},
     {"drop", Transparency::kDrop}}};

// How a picture is brought to a model's size outside training. A published model keeps the way of
// its library, since a shift of half a pixel can change its answer.
struct Scaling {
  enum class Way {
    kOwn,           // In one step, from a cutout that need not end at whole pixels.
    kTransformers,  // To whole pixels, and then a crop whose odd margin rounds down.
    kTimm,          // The same, but that margin rounds to even.
    kStretched,     // The whole picture, whatever its proportions.
  };
  Way way = Way::kOwn;
  bool is_bicubic = false;

  bool is_published() const { return way != Way::kOwn; }
};

inline constexpr std::array<Named<Scaling::Way>, 4> kScalings{
    {{"own", Scaling::Way::kOwn},
     {"transformers", Scaling::Way::kTransformers},
     {"timm", Scaling::Way::kTimm},
     {"stretched", Scaling::Way::kStretched}}};

// What is known of a model from Hugging Face beside its layers. Fine-tuned models inherit it.
struct Pretrained {
  Index longest_context = 0;  // A model of pictures has no such limit, and none of the rest.
  std::vector<Index> stop_tokens;
  std::map<std::string, std::string>
      files;  // config.json and generation_config.json, as they were.
  std::map<std::string, std::string> types;  // Such as BF16, by the name that a tensor had.
  bool is_changed = false;  // The weights that this stage started from are not the published ones.
};

// Describes a model's inputs and outputs. A checkpoint stores it, to read new data the same way.
struct Task {
  LossKind loss = LossKind::kSoftmax;
  Shape input;
  Index outputs = 0;
  std::shared_ptr<const Vocabulary> vocabulary;  // Null unless the samples are text.
  std::shared_ptr<const Schema> schema;          // Null unless they are rows of a table.
  std::shared_ptr<const Pretrained> pretrained;  // Null unless it stems from Hugging Face.
  Normalization normalization;
  bool crops = false;                // Larger images are cut to the input's size.
  std::vector<std::string> classes;  // The names of the folders that its pictures lay in.
  double centre_share = 1;           // Of a picture's shorter side, outside training.
  Scaling scaling;
  ByteScale byte_scale = ByteScale::kNone;
  double largest_input = 0;     // In size, in its training array, before it is normalised.
  bool channels_first = false;  // In the training file. The model gets them last.
  ArrayOptions arrays;
  Transparency transparency = Transparency::kAuto;

  // build_model sets the rest.
  Index ids = 0;                // The embedding's number of ids, or 0 if the inputs are values.
  bool every_position = false;  // The model predicts a token at each position of a sample.
  // The text is read as one contiguous stream for each row of a batch, so that an LSTM's state
  // carries over from batch to batch.
  bool streams = false;
  bool is_transformer = false;
  double filled_share = 1;  // Of the context, by a mean training sample. It is not saved.

  Model build_model(const std::string& text);
  // Refuses a model that sees the tokens it must predict, and returns warnings on lesser leaks. A
  // model that `was_trained` only gets a warning, since every checkpoint must still open.
  std::vector<std::string> check_causality(const Model& model, bool was_trained) const;

  LossSettings loss_settings() const;  // Those that do not depend on how it is trained.

  void check_can_pack() const;
  // For a language model. Refuses more tokens than a pretrained one was made for.
  void set_context(Index tokens);

  // Whether each sample belongs to one class. One logistic output stands for two classes.
  bool classifies() const {
    return !vocabulary &&
           (loss == LossKind::kSoftmax || (loss == LossKind::kLogistic && outputs == 1));
  }
  // Whether that one output stands for two classes that have names.
  bool has_two_classes() const {
    return loss == LossKind::kLogistic && outputs == 1 &&
           (schema ? schema->targets[0].width() == 2 : !classes.empty());
  }
  // For a square sample that is cut as its library does: the shorter side before the crop.
  std::optional<Index> scaled_edge() const {
    if (scaling.way == Scaling::Way::kOwn || scaling.way == Scaling::Way::kStretched ||
        input[0] != input[1])
      return {};
    return static_cast<Index>(static_cast<double>(input[0]) / centre_share);
  }
  std::vector<std::string> class_names() const;  // Their numbers, where they have no names.

  Index labels_in_sample() const {
    return !takes_classes(loss) ? 0 : every_position ? input.front() : 1;
  }
  Metric metric() const {
    return vocabulary            ? Metric::kPerplexity
           : is_regression(loss) ? Metric::kRmse
                                 : Metric::kAccuracy;
  }
  bool has_many_classes() const {
    return !vocabulary && loss == LossKind::kSoftmax && outputs > 10;
  }
};

}  // namespace lockstep
