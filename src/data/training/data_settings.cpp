#include "src/data/training/data_settings.h"

#include "io/misplaced.h"
#include "src/data/data_kind.h"
#include "src/model/spec.h"

namespace lockstep {
namespace {

constexpr std::array<Named<std::optional<bool>>, 3> kChannelOrders{
    {{"auto", std::nullopt}, {"first", true}, {"last", false}}};

void check_pair(const DataFiles& files, std::string_view flag, bool labelled) {
  if (files.inputs.empty() && !files.labels.empty()) refuse("--{0}-labels needs --{0}.", flag);
  if (files.inputs.empty() || files.labels.empty() != labelled) return;
  if (labelled) refuse("--{0} needs --{0}-labels.", flag);
  refuse("--{}-labels needs --train-labels.", flag);
}

void check_picture_flags(const cli::Flags& flags, const DataSettings& data, bool are_pictures) {
  for (const char* name : {"train-labels", "target"}) {
    if (are_pictures && flags.given(name))
      refuse("--train: {} is {}, so --{} has no use: subfolders name the classes.",
             data.train.inputs.string(),
             is_directory(data.train.inputs) ? "a folder of pictures" : "a picture", name);
  }
  if (flags.given("valid") && io::holds_pictures(data.valid.inputs) != are_pictures)
    refuse("one of --train and --valid is a folder of pictures, and the other is not.");
}

void add_text_flags(cli::Flags& flags, CorpusSettings& corpus) {
  flags.topic("Text");
  flags.add(
      "tokenizer", cli::file_or_model_folder(corpus.tokenizer), "",
      "Cut text with this tokenizer.json, or that of a Hugging Face folder. Checkpoints keep it.");
  flags.topic("Text", cli::Role::kDefines);
  flags.add("text-field", cli::once(cli::text(corpus.text.format.field, "NAME")), "text",
            "The field of JSON Lines or of a table that holds the text. With *, such a file counts "
            "as plain text.");
  flags.add("documents", cli::one_of(corpus.documents, {"apart", "joined"}), "",
            "Whether a sample is one document, or a window of all of them. Default: apart for a "
            "pretrained model, and else joined.");
  flags.add("loss-on", cli::one_of(corpus.loss_on, {"answers", "all"}), "",
            "The tokens of a chat or of a prompt with its completion that the loss covers. "
            "Default: answers.");
  flags.add("tokens", cli::choice(corpus.text.tokens, kTokenKinds), "words",
            "What a text is made of. A .npy file always holds ids. Give ids for nanoGPT's .bin.");
  flags.add("context", cli::whole(corpus.text.context, 1, Index{1} << 20), "5",
            "The tokens in a sample. Examples and documents that are kept apart choose their own.");
  flags.add("min-count", cli::whole(corpus.text.min_count, 1), "1", "Rarer words become <unk>.");
  flags.add("vocab-size", cli::whole(corpus.text.largest_vocabulary, 3, Index{1} << 27), "",
            "Keep at most N words. For ids: how many there are.");
  flags.mutually_exclusive("tokens", "tokenizer");
}

}  // namespace

void DataFlags::add_to(cli::Flags& flags, Index& valid_every) {
  DataSettings& data = common_;
  ImageSettings& images = arrays_.images;
  flags.topic("Data");
  flags.add("train", cli::once(cli::samples(data.train.inputs)), "",
            "Training samples: IDX, .npy, FILE.npz:NAME or FILE.h5:/NAME, or a folder with a "
            "subfolder of pictures for each class. With --target: a CSV or "
            "TSV file. With neither that nor labels: token ids in a .npy or .bin file, or text or "
            "JSON Lines in a file, a folder or files that match a pattern. With a tokenizer also "
            "chats and other examples, as JSON, CSV or Parquet.");
  flags.add("train-labels", cli::path(data.train.labels), "", "Their classes or targets.");
  flags.add("valid", cli::samples(data.valid.inputs), "", "Validation samples.");
  flags.add("valid-labels", cli::path(data.valid.labels), "", "Their classes or targets.");
  flags.add("test", cli::samples(data.test.inputs), "", "Samples to score once, with best.h5.");
  flags.add("test-labels", cli::path(data.test.labels), "", "Their classes or targets.");
  flags.topic("Data", cli::Role::kDefines);
  flags.add("valid-split", cli::number(data.valid_split, cli::kBelowOne), "",
            "Hold out about this share of the training samples for validation, chosen by their "
            "contents.");
  flags.add("valid-size", cli::whole(data.valid_size, 1), "",
            "Validate on at most N samples, or tokens of a running text. Alone, it holds out so "
            "many of the training data.");
  flags.add("valid-by", cli::once(cli::text(data.valid_by, "COLUMN")), "",
            "Keep the rows that share this column's value, such as a patient's, on one side of "
            "the split. --valid-split is then a share of such groups.");
  flags.add("split-seed",
            {"N",
             [&](const std::string& text) {
               data.split_seed = cli::parse_whole(text, 0, std::numeric_limits<Index>::max());
             },
             [&] { return data.split_seed ? std::to_string(*data.split_seed) : ""; }},
            "",
            "Hold out samples by their place in the file, at random from this seed. Of a text, "
            "hold out the end.");
  flags.add("valid-every", cli::steps(valid_every, 1), "",
            "How often to validate. Default: after each epoch.");
  add_table_flags(flags, tables_, true);
  flags.topic("Images", cli::Role::kDefines);
  flags.add(
      "crop",
      {"N|HxW", [&](const std::string& text) { images.crop = to_spec(parse_sides(text, 1)); },
       [&] { return images.crop; }},
      "",
      "Cut images to this size: at random in training, and else around the centre. Pictures in a "
      "folder are first scaled to cover it.");
  flags.add(
      "random-resized-crop", cli::on_off(images.augmentation.resizes), "",
      "In training, scale a random 8% to 100% of each picture in a folder to the size of --crop.");
  flags.add("crop-pad", cli::whole(images.augmentation.pad, 0, 1 << 10), "",
            "In training, shift images at random up to N pixels past their edges.");
  flags.add("flip", cli::on_off(images.augmentation.flip), "",
            "In training, mirror half of the images, at random.");
  flags.add("normalize", cli::on_off(images.normalize), "",
            "Give each channel a mean of 0 and a deviation of 1.");
  flags.add("channels", cli::choice(arrays_.channels_first, kChannelOrders), "auto",
            "Where an image has its channels. auto takes a first axis of up to 4 for them.");
  flags.add("transparency", cli::choice(transparency_, kTransparencies), "auto",
            "auto keeps a picture's alpha as a fourth channel. The others put it on a ground of "
            "that colour, or ignore alpha.");
  flags.topic("Arrays", cli::Role::kDefines);
  flags.add("pixel-labels", cli::on_off(arrays_.options.pixel_labels), "",
            "Divide labels that are images of unsigned bytes by 255, as for an autoencoder.");
  flags.add("stored-axes", cli::on_off(arrays_.options.stored_axes), "",
            "Take the axes of a MATLAB file in the order in which h5py shows them.");
  flags.add("raw-values", cli::on_off(arrays_.options.raw_values), "",
            "Take the numbers of an HDF5 or netCDF file as they are stored, whatever its "
            "attributes say of scale and missing values.");
  add_text_flags(flags, corpus_);
  flags.mutually_exclusive("valid-split", "valid");
  flags.mutually_exclusive("valid-split", "valid-labels");
  for (const char* labels : {"train-labels", "valid-labels", "test-labels"})
    flags.mutually_exclusive("target", labels);
}

DataSettings DataFlags::resolve(const cli::Flags& flags) const {
  DataSettings data = common_;
  const bool is_table = !tables_.targets.empty();
  const bool has_labels = !data.train.labels.empty();
  const bool are_pictures = io::holds_pictures(data.train.inputs);
  if (is_table && has_labels) refuse("give --target or --train-labels, not both.");
  check_picture_flags(flags, data, are_pictures);
  check_flags_suit(flags.stated(),
                   is_table       ? kTableData
                   : are_pictures ? kPictureData
                   : has_labels   ? kArrayData
                                  : kCorpusData,
                   data.train.inputs);
  if (is_table) {
    data.kind = tables_;
  } else if (are_pictures) {
    data.kind = PictureSettings{arrays_.images, transparency_};
  } else if (has_labels) {
    data.kind = arrays_;
  } else {
    CorpusSettings& corpus = data.kind.emplace<CorpusSettings>(corpus_);
    corpus.text.format.encoding = tables_.encoding;
    corpus.flags = flags.stated();
    corpus.fits_context = std::ranges::find(flags.all(), "context", &cli::Flag::name)->source <
                          cli::Source::kCheckpoint;
  }
  if (flags.given("tokenizer") && flags.given("tokens") && corpus_.text.tokens != TokenKind::kIds)
    refuse("give --tokens or --tokenizer, not both.");
  check_pair(data.valid, "valid", has_labels);
  check_pair(data.test, "test", has_labels);
  if (flags.given("valid") && data.valid_split > 0)
    refuse("give --valid or --valid-split, not both.");
  if (!data.valid_by.empty() && data.split_seed)
    refuse("give --valid-by or --split-seed, not both.");
  if (!data.valid_by.empty() && !data.holds_out())
    refuse("--valid-by needs --valid-split or --valid-size, and no --valid.");
  return data;
}

}  // namespace lockstep
