#include "io/encoding.h"
#include "src/data/picture_dataset.h"
#include "src/data/training/readers.h"

namespace lockstep {
namespace {

Task task_for_pictures(const DataRequest& request, const PictureSettings& own,
                       const PictureDataset& train) {
  const std::optional<InheritedTask>& inherited = request.inherited;
  const ImageSettings& images = own.images;
  const bool keeps_alpha = own.transparency == Transparency::kAuto && train.first_transparent();
  Task task = inherited ? inherited->task : Task{.input = {0, 0, keeps_alpha ? 4 : 3}};
  task.transparency = own.transparency;
  task.loss = request.loss;
  task.crops = true;
  if (task.byte_scale == ByteScale::kNone) task.byte_scale = ByteScale::kDivided;
  if (task.input.size() > 1 && (!inherited || !images.crop.empty()))
    std::ranges::copy(images.crop.empty() ? train.common_size() : parse_sides(images.crop, 1),
                      task.input.begin());
  if (!task.pretrained) task.centre_share = images.augmentation.resizes ? 224.0 / 256 : 1;
  const std::vector<std::string>& classes = train.classes();
  const auto is_known = [&](const std::string& name) {
    return std::ranges::count(task.classes, name, io::composed) > 0;
  };
  if (inherited && inherited->keeps_outputs) {
    if (std::ssize(classes) > std::max<Index>(2, task.outputs) ||
        (!task.classes.empty() && !std::ranges::all_of(classes, is_known)))
      refuse("the subfolders of --train are not the classes of the model. {}",
             advice_on_outputs(request));
    return task;
  }
  if (classes.size() < 2)
    refuse("{} has only one subfolder of pictures: there is nothing to learn.",
           request.files.train.inputs.string());
  constexpr std::array kSplits{"train", "val", "valid", "validation", "test"};
  if (std::ranges::all_of(
          classes, [&](const std::string& name) { return std::ranges::count(kSplits, name) > 0; }))
    refuse(
        "{} has the subfolders {}, which look like no classes. Give them to --train, --valid and "
        "--test.",
        request.files.train.inputs.string(), join(classes, ", "));
  if (task.loss == LossKind::kLogistic && classes.size() > 2)
    refuse("there are {} classes, and --loss logistic takes two. Use --loss softmax.",
           classes.size());
  task.classes = classes;
  task.outputs = task.loss == LossKind::kLogistic ? 1 : std::ssize(classes);
  return task;
}

}  // namespace

Model read_data(const DataRequest& request, const PictureSettings& own, TrainData& data) {
  const DataSettings& files = request.files;
  PictureDataset train(files.train, true);
  data.digests = {{"train", train.digest()}};
  const std::optional<Subset> held = hold_out(request, train, data);
  Task& task = data.task = task_for_pictures(request, own, train);
  Model model = task.build_model(request.model);
  if (const Index outputs = check_output(model, task, files.train.inputs); outputs != task.outputs)
    refuse("--model does not fit the data: it has {}, and the subfolders need {}. {}",
           count_of(outputs, "output"), task.outputs, advice_on_outputs(request));
  train.serve(task);
  // A camera seldom fills 16 bits, and a model learns little from values that are all near 0.
  const bool may_be_dim =
      train.is_deep() && !request.inherited &&
      (request.resumed == nullptr || !request.resumed->normalization.mean.empty());
  if ((own.images.normalize || may_be_dim) && task.normalization.mean.empty()) {
    task.normalization = measure_channels(train, task.input);
    train.serve(task);
  }
  train.augmentation = own.images.augmentation;
  if (task.input.size() == 3 && task.input.back() == 4)
    train.findings.front() += "; transparency is a fourth channel";
  if (may_be_dim) train.findings.front() += "; normalised";
  std::optional<PictureDataset> valid;
  if (!files.valid.inputs.empty()) {
    valid.emplace(files.valid, true).serve(task);
    data.digests["valid"] = valid->digest();
  }
  hand_over(request, train, valid, held, data);
  return model;
}

}  // namespace lockstep
