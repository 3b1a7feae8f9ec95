#include "src/data/array_dataset.h"
#include "src/data/training/readers.h"

namespace lockstep {
namespace {

// A model that starts by flattening or reshaping takes the axes as they are, whatever they mean.
bool moves_channels(const DataRequest& request, const ArraySettings& own, const Shape& shape) {
  const ImageSettings& images = own.images;
  if (own.channels_first.value_or(false) && shape.size() != 3)
    refuse("--channels first needs samples with three axes, and these have the shape {}.",
           format_shape(shape));
  const std::string first = parse_model(request.model).front().kind;
  const bool sees_pixels =
      !images.crop.empty() || images.augmentation.pad > 0 || images.augmentation.flip ||
      images.normalize ||
      (first != "flatten" && first != "reshape" && first != "dense" && first != "embedding");
  return own.channels_first.value_or(sees_pixels && looks_channels_first(shape));
}

// The shape and the scale in which the model gets its samples.
// Samples are read in fp32, in which times since 1970 that lie a minute apart are the same.
void check_fits_fp32(const io::Array& array) {
  constexpr double kLeastSpread = 1e-5;  // About a hundred steps of fp32.
  if (array.type().bytes < 4 ||
      (array.type().bytes == 4 && array.type().kind == io::ElementType::Kind::kFloat))
    return;
  const Index samples = array.layout().shape.front();
  const Index looked_at =
      std::min({samples, Index{1024}, ceil_div(Index{1} << 22, array.sample_size())});
  std::vector<double> values(array.sample_size());
  std::vector<double> least(array.axes() == 2 ? values.size() : 1, INFINITY);
  std::vector<double> most(least.size(), -INFINITY);
  for (Index i = 0; i < looked_at; ++i) {
    array.read(piece_of({0, samples}, i, looked_at).begin, values);
    for (size_t at = 0; at < values.size(); ++at) {
      least[at % least.size()] = std::min(least[at % least.size()], values[at]);
      most[at % most.size()] = std::max(most[at % most.size()], values[at]);
    }
  }
  for (size_t column = 0; column < least.size(); ++column) {
    const double size = std::abs(most[column]);
    const double spread = most[column] - least[column];
    // A smaller spread than the first bound is the rounding of a constant.
    if (spread > 1e-12 * size && spread < kLeastSpread * size)
      refuse(
          "{}: the values{} lie from {} to {}, and differ only in digits that fp32 lacks. Subtract "
          "their mean, or give them as a table, which keeps such digits.",
          array.name(), least.size() > 1 ? fmt::format(" of column {}", column) : "", least[column],
          most[column]);
  }
}

Task prepare_images(const DataRequest& request, const ArraySettings& own, ArrayDataset& train) {
  const std::optional<InheritedTask>& inherited = request.inherited;
  const ImageSettings& images = own.images;
  if (request.resumed == nullptr) check_fits_fp32(train.inputs());
  Task task = train.least_task();
  task.channels_first =
      moves_channels(request, own, task.input) &&
      !(inherited && task.input == inherited->task.input && !inherited->task.channels_first);
  if (task.channels_first) task.input = with_channels_last(task.input);
  task.arrays = own.options;
  task.byte_scale = byte_scale_of(train.inputs());
  if (inherited && inherited->task.byte_scale != ByteScale::kNone &&
      task.byte_scale != ByteScale::kNone)
    task.byte_scale = inherited->task.byte_scale;
  if (request.resumed != nullptr && train.inputs().is_uint8())
    task.byte_scale = request.resumed->byte_scale == ByteScale::kUndivided ? ByteScale::kUndivided
                                                                           : ByteScale::kDivided;
  const bool varies =
      !images.crop.empty() || images.augmentation.pad > 0 || images.augmentation.flip;
  if (varies && task.input.size() != 2 && task.input.size() != 3)
    refuse("--crop, --crop-pad and --flip need images, and {} has samples of shape {}.",
           train.inputs().name(), format_shape(task.input));
  if (varies && train.labels().axes() > 2)
    refuse("--crop, --crop-pad and --flip would move the images, but not their targets.");
  if (inherited && (is_alike(task.input, inherited->task.input) ||
                    (inherited->task.crops && images.crop.empty()))) {
    task.input = inherited->task.input;
    task.crops = inherited->task.crops;
  }
  if (!images.crop.empty()) {
    std::ranges::copy(parse_sides(images.crop, 1), task.input.begin());
    task.crops = true;
  }
  train.serve(task);
  train.augmentation = images.augmentation;
  if (inherited) task.normalization = inherited->task.normalization;
  if (images.normalize && task.normalization.mean.empty())
    task.normalization = measure_channels(train, task.input);
  return task;
}

}  // namespace

Model read_data(const DataRequest& request, const ArraySettings& own, TrainData& data) {
  const std::optional<InheritedTask>& inherited = request.inherited;
  const DataSettings& files = request.files;
  ArrayDataset train(files.train.inputs, files.train.labels, request.loss, own.options);
  if (request.has_default_loss && train.has_amounts())
    refuse("{} holds whole numbers that look more like amounts than like classes. {}",
           train.labels().name(), kOnAmounts);
  data.digests = {{"train", train.inputs().digest()}, {"train-labels", train.labels().digest()}};
  const std::optional<Subset> held = hold_out(request, train, data);
  Task& task = data.task = prepare_images(request, own, train);
  if (inherited && inherited->keeps_outputs) task.outputs = inherited->task.outputs;
  Model model = task.build_model(request.model);
  if (task.ids == 0) task.largest_input = train.largest_input();
  task.outputs = check_output(model, task, train.labels().name());
  if (task.loss == LossKind::kSoftmax && task.outputs == 1 && train.least_task().outputs == 1)
    refuse("{} holds only class 0: there is nothing to learn.", train.labels().name());
  try {
    train.serve(task);
  } catch (const Error& error) {
    refuse("--model does not fit the data: {} {}", error.what(),
           task.outputs < train.least_task().outputs || task.ids == 0 ? advice_on_outputs(request)
                                                                      : "");
  }
  if (task.largest_input > 100 && task.normalization.mean.empty() && !inherited)
    train.findings.front() +=
        fmt::format("; values reach {:.4g}, which most models learn better with --normalize",
                    task.largest_input);
  std::optional<ArrayDataset> valid;
  if (!files.valid.inputs.empty()) {
    valid.emplace(files.valid.inputs, files.valid.labels, request.loss, own.options, task.input)
        .serve(task);
    data.digests["valid"] = valid->inputs().digest();
    data.digests["valid-labels"] = valid->labels().digest();
  }
  hand_over(request, train, valid, held, data);
  return model;
}

}  // namespace lockstep
