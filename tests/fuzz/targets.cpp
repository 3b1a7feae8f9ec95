#include "tests/fuzz/targets.h"

#include <sys/mman.h>

#include <cmath>

#include "collectives/outer/objects.h"
#include "io/json.h"
#include "io/pictures/picture.h"
#include "io/safetensors.h"
#include "ops/base/digest.h"
#include "src/convert/huggingface/config.h"
#include "src/convert/keras/description.h"
#include "src/data/corpus.h"
#include "src/data/table_dataset.h"
#include "src/data/tokenizer/encoder.h"

namespace lockstep::test {
namespace {

using namespace std::string_literals;

void hold(bool promise, const char* broken) {
  if (!promise) throw std::logic_error(broken);
}

template <void (*kRead)(std::string_view)>
bool unless_refused(std::string_view input) {
  try {
    kRead(input);
    return true;
  } catch (const Error& error) {
    if (error.status() != ExitStatus::kBadInput) throw;
    return false;
  }
}

struct MemoryFile {
  explicit MemoryFile(std::string_view contents) { io::write_all(file, contents, path); }
  io::Descriptor file{memfd_create("input", 0)};
  io::Path path = fmt::format("/proc/self/fd/{}", file.get());
};

void read_table(std::string_view input) {
  const TableSettings settings{.targets = {"2"}, .missing = static_cast<Missing>(input.size() % 3)};
  io::CsvFile file = open_table(MemoryFile(input).path, settings, nullptr);
  TableDataset rows(file, choose_columns(file, settings, LossKind::kSoftmax), settings,
                    LossKind::kSoftmax);
  rows.learn_features();
  rows.learn_targets();
  rows.bind();
  std::vector<float> values(rows.task().input.front());
  for (Index row = 0, label = 0; row < rows.size(); ++row) {
    rows.read(row, {.inputs = values, .labels = {&label, 1}}, 0);
    hold(Range{0, rows.task().outputs}.contains(label), "a label is no class");
    for (const float value : values) hold(std::isfinite(value), "a feature is not finite");
  }
}

const outer::Layout& sparse_layout() {
  static const outer::Layout layout(
      {{"matrix", {70, 60}}, {"bias", {9}}, {"mean", {3}, outer::Role::kStatistics}},
      {2, Codec::kFp32, 0.01});
  return layout;
}

// The digests are made to fit, or no mutation would get past them. "@" stands for that of the
// bytes.
bool read_stored_object(std::string_view input) {
  const size_t end = std::min(input.find('\n'), input.size());
  const std::string_view bytes = input.substr(std::min(end + 1, input.size()));
  std::string line(input.substr(0, end));
  if (const size_t at = line.find('@'); at != std::string::npos)
    line.replace(at, 1, Digest().add(bytes).hex());
  const bool is_flat = std::ranges::count(line, '[') + std::ranges::count(line, '{') < 50;
  const outer::Record record = outer::Record::parse(is_flat ? line : "", nullptr, false);
  const std::string object =
      record.is_object() ? outer::seal(record).append(bytes) : std::string(input);
  try {
    if (record.contains("tensors")) {
      const outer::RunDescription run = outer::RunDescription::from(outer::unseal(object));
      hold(run.differences_from(run).empty(), "a run differs from itself");
      return true;
    }
    const outer::Layout& layout = sparse_layout();
    const outer::Update update =
        outer::UpdateObjects(layout)
            .read({"r", 1, 0, "b"}, [&](const std::string& /*name*/,
                                        Index most) { return object.substr(0, most + 1); })
            .value();
    if (update.samples == 0) return true;
    layout.for_each([&](const outer::Piece& piece, Floats values) {
      layout.sum(piece, 1,
                 std::array{outer::Term{0, 1, slice(ConstBytes(update.bytes), piece.bytes)}},
                 values);
      for (const float value : values) hold(std::isfinite(value), "an update is not finite");
    });
    return true;
  } catch (const outer::Unusable&) {
    return false;
  }
}

std::string update_seed() {
  const outer::Layout& layout = sparse_layout();
  std::string bytes(layout.bytes(), 0);
  layout.for_each([&](const outer::Piece& piece, Floats values) {
    for (size_t i = 0; i < values.size(); ++i) values[i] = Key(0).uniform(i) - 0.5F;
    layout.encode(piece, 1, 0, values,
                  slice(std::as_writable_bytes(std::span(bytes)), piece.bytes));
  });
  return R"({"run":"r","round":1,"site":0,"base":"b","samples":7,"last":false,"parts":["@"]})"
         "\n" +
         bytes;
}

void read_numbers(std::string_view input) {
  io::Source source(MemoryFile(input).path);
  const io::Array array = io::read_array(source);
  std::vector<float> values(array.sample_size());
  for (Index sample = 0; sample < array.samples(); ++sample) {
    array.read(sample, values);
    for (const float value : values) hold(std::isfinite(value), "a value is not finite");
  }
}

void read_words(std::string_view input) {
  const Corpus text(MemoryFile(input).path,
                    {input.size() % 2 == 0 ? TokenKind::kWords : TokenKind::kBytes, 1, 1, 64},
                    nullptr);
  for (Index i = 0; i < text.size(); ++i)
    hold(Range{0, text.vocabulary()->size()}.contains(text[i]), "a token is not in the vocabulary");
  for (const std::string& word : text.vocabulary()->words())
    hold(io::utf8_prefix(word) == word.size(), "a word is not UTF-8");
}

void check_model(std::string_view text, const Shape& input, ConstIndices counts = {}) {
  const Model model(text, input, 5, counts);
  static const std::unique_ptr<Device> cpu = make_cpu_device(1);
  hold(model.activation_bytes(*cpu, {1}) <=
           model.activation_bytes(*cpu, {.samples = 1, .batch = 1, .recomputed_blocks = 2}),
       "inference takes more memory than training");
  try {
    hold(Model(model.canonical_spec(), input, 5, counts).canonical_spec() == model.canonical_spec(),
         "it spells another model");
  } catch (const Error& error) {
    throw std::logic_error(error.what());
  }
}

void read_model(std::string_view input) {
  if (input.starts_with("embedding"))
    return check_model(input, {6}, std::array<Index, 5>{9, 5, 3, 2, 1});
  check_model(input, {8, 6, 3});
}

void read_description(std::string_view input) {
  const KerasModel keras = translate_keras(input, {});
  check_model(keras.layers, keras.input);
}

void read_tensors(std::string_view input) {
  const io::Safetensors file(MemoryFile(input).path);
  size_t values = 0;
  for (const auto& entry : file.entries()) values += file.read(entry.first).size();
  hold(values <= input.size(), "it holds more values than bytes");
}

void read_tokenizer(std::string_view input) {
  const Tokenizer tokenizer({{"tokenizer.json", std::string(input)}}, "input");
  TokenIds ids = tokenizer.opening();
  Encoder(tokenizer).encode("ab  a<e> 12 \xc3\xa9\n", ids);
  for (const TokenId id : ids) hold(id < tokenizer.size(), "a token is not in the vocabulary");
}

void read_config(std::string_view input) {
  const auto read = [](std::string_view text) {
    return io::blaming(
        "input", [&] { return huggingface::architecture_in(io::parse_json_object(text, "")); });
  };
  const huggingface::Architecture own = read(input);
  hold(read(config_of(own).dump()).canonical_spec() == own.canonical_spec(),
       "it is written as another model");
}

void read_picture(std::string_view input) {
  const io::Picture picture = io::decode_picture(input, "input");
  const Index size =
      std::visit([](const auto& values) { return std::ssize(values); }, picture.values);
  hold(size > 0 && size == picture.channels * picture.height * picture.width,
       "its pixels do not fill it");
}

std::string tensors_seed(const std::string& header, const std::string& values) {
  return static_cast<char>(header.size()) + std::string(7, 0) + header + values;
}

std::string keras_seed(const std::string& shape,
                       const std::vector<std::pair<std::string, std::string>>& layers) {
  std::string text =
      R"({"class_name":"Sequential","config":{"layers":[{"class_name":"InputLayer","config":{"name":"i","batch_shape":[null,)" +
      shape + "]}}";
  for (const auto& [kind, config] : layers)
    text += fmt::format(R"(,{{"class_name":"{}","config":{{"name":"n",{}}}}})", kind, config);
  return text + "]}}";
}

// A PNG with an orientation, and a JPEG.
std::vector<std::string> picture_seeds() {
  return {
      "\x89\x50\x4e\x47\x0d\x0a\x1a\x0a\x00\x00\x00\x0d\x49\x48\x44\x52\x00\x00\x00\x02\x00\x00"
      "\x00\x03\x08\x00\x00\x00\x00\x9c\x81\x81\x5d\x00\x00\x00\x1a\x65\x58\x49\x66\x4d\x4d\x00"
      "\x2a\x00\x00\x00\x08\x00\x01\x01\x12\x00\x03\x00\x00\x00\x01\x00\x06\x00\x00\x00\x00\x00"
      "\x00\xd6\x67\x4b\x69\x00\x00\x00\x0d\x49\x44\x41\x54\x78\x9c\x63\x88\x8a\x62\x00\x23\x00"
      "\x09\x87\x02\x1d\xdf\xfe\x81\x19\x00\x00\x00\x00\x49\x45\x4e\x44\xae\x42\x60\x82"s,
      "\xff\xd8\xff\xe0\x00\x10\x4a\x46\x49\x46\x00\x01\x01\x00\x00\x01\x00\x01\x00\x00\xff\xdb"
      "\x00\x43\x00\xff\xff\xff\xff\xff\xff\xff\xff\xff\xff\xff\xff\xff\xff\xff\xff\xff\xff\xff"
      "\xff\xff\xff\xff\xff\xff\xff\xff\xff\xff\xff\xff\xff\xff\xff\xff\xff\xff\xff\xff\xff\xff"
      "\xff\xff\xff\xff\xff\xff\xff\xff\xff\xff\xff\xff\xff\xff\xff\xff\xff\xff\xff\xff\xff\xff"
      "\xff\xff\xc0\x00\x0b\x08\x00\x03\x00\x02\x01\x01\x11\x00\xff\xc4\x00\x14\x00\x01\x00\x00"
      "\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x01\xff\xc4\x00\x14\x10\x01\x00\x00"
      "\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\xff\xda\x00\x08\x01\x01\x00\x00"
      "\x3f\x00\x1f\xff\xd9"s};
}

}  // namespace

std::vector<FuzzTarget> fuzz_targets() {
  return {
      {"csv",
       unless_refused<read_table>,
       {"a,b,c\n1.5,x,\"p \"\"q\"\"\"\n-2,y,r\r\n3e2,x,r\n",
        "Title;;\nx;y;z\n1,5;0;\xc3\xa9\n2,25;1;e\n",
        "\xff\xfe"
        "1\0\t\0"
        "0\0\n\0"
        "2\0\t\0"
        "1\0\n\0"s}},
      {"idx",
       unless_refused<read_numbers>,
       {"\0\0\x08\x02\0\0\0\x02\0\0\0\x03"
        "abcdef"s,
        "\0\0\x0d\x01\0\0\0\x01\x3f\x80\0\0"s}},
      {"npy",
       unless_refused<read_numbers>,
       {"\x93NUMPY\1\0\x36\0{'descr': '<f2', 'fortran_order': True,'shape':(2,2)}\n12345678"s}},
      {"text",
       unless_refused<read_words>,
       {"\xef\xbb\xbfone two\r\nthr\xc3\xa9\xc2\xa0 one </s> <unk>\n", "a b \xf0\x9f\x99\x82 a"}},
      {"model",
       unless_refused<read_model>,
       {"conv(4,3x2,stride=2,pad=same) batchnorm repeat(2){residual{conv(8,1) relu}} maxpool(2) "
        "avgpool(1) globalpool dense(outputs)",
        "embedding(4) positions residual{layernorm attention(2)} lstm(4) dropout(0.1) "
        "dense(outputs,tied=true)",
        "embedding(8) residual{rmsnorm attention(4,kv_heads=2,head_size=6,rope=100)} swiglu(5)",
        "embedding(3) reshape(2x9) flatten gelu(approx=true) "
        "softmax_forest(branching=2,gate=3x2)"}},
      {"store",
       read_stored_object,
       {update_seed(),
        R"({"format":1,"sites":3,"min_sites":2,"codec":"2bit","sparse_share":0,"outer_rate":1,)"
        R"("outer_momentum":0.5,"seed":4,"settings":{"a":"b"},"tensors":[{"name":"w",)"
        R"("shape":[2,30],"role":"table","first":"0"}]})"}},
      {"safetensors",
       unless_refused<read_tensors>,
       {tensors_seed(R"({"a":{"dtype":"BF16","shape":[2,1],"data_offsets":[0,4]},)"
                     R"("b":{"dtype":"F32","shape":[],"data_offsets":[4,8]}})",
                     "12345678")}},
      {"tokenizer",
       unless_refused<read_tokenizer>,
       {R"({"added_tokens":[{"id":3,"content":"<e>","lstrip":true}],"normalizer":{"type":"NFC"},)"
        R"("pre_tokenizer":{"type":"Sequence","pretokenizers":[{"type":"Split","behavior":"Isolated",)"
        R"("pattern":{"Regex":"\\s+|\\p{L}+"}},{"type":"ByteLevel"}]},)"
        R"("model":{"vocab":{"a":0,"b":1,"ab":2},"merges":["a b"],"unk_token":"a"}})"}},
      {"config",
       unless_refused<read_config>,
       {R"({"model_type":"llama","vocab_size":9,"hidden_size":8,"num_hidden_layers":1,)"
        R"("intermediate_size":4,"num_attention_heads":2,"rope_scaling":{"type":"llama3",)"
        R"("factor":8,"low_freq_factor":1,"high_freq_factor":4}})"}},
      {"picture", unless_refused<read_picture>, picture_seeds()},
      {"keras",
       unless_refused<read_description>,
       {keras_seed(
            "6,6,1",
            {{"Conv2D",
              R"("filters":2,"kernel_size":[3,3],"strides":[1,1],"padding":"same","activation":"relu")"},
             {"BatchNormalization", R"("axis":[3],"epsilon":0.001,"momentum":0.99)"},
             {"Reshape", R"("target_shape":[-1,4])"},
             {"MaxPooling1D", R"("pool_size":[2],"strides":[2],"padding":"valid")"},
             {"GlobalMaxPooling1D", R"("keepdims":true)"},
             {"Dense", R"("units":3,"activation":"softmax")"}}),
        keras_seed("4", {{"Embedding", R"("input_dim":9,"output_dim":2)"},
                         {"Dropout", R"("rate":0.5)"},
                         {"LSTM", R"("units":2)"}})}},
  };
}

}  // namespace lockstep::test
