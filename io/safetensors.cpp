#include "io/safetensors.h"

#include <fcntl.h>

#include <cmath>
#include <cstring>
#include <numeric>

#include "io/json.h"
#include "ops/half.h"

namespace lockstep::io {
namespace {

constexpr Index kLengthBytes = 8;
constexpr Index kLongestTensorHeader = Index{16} << 20;
constexpr size_t kMostAxes = 8;
constexpr std::string_view kOurHeaderStart = R"({"__metadata__":{"creator":"lockstep")";

constexpr auto kTypeBytes = std::to_array<Named<Index>>({{"F64", 8},
                                                         {"F32", 4},
                                                         {"F16", 2},
                                                         {"BF16", 2},
                                                         {"F8_E4M3", 1},
                                                         {"F8_E5M2", 1},
                                                         {"I64", 8},
                                                         {"U64", 8},
                                                         {"I32", 4},
                                                         {"U32", 4},
                                                         {"I16", 2},
                                                         {"U16", 2},
                                                         {"I8", 1},
                                                         {"U8", 1},
                                                         {"BOOL", 1}});

float from_e4m3(std::uint8_t bits) {
  if ((bits & 0x7f) == 0x7f) return NAN;
  return 256 * from_fp16((bits & 0x80) << 8 | (bits & 0x7f) << 7);  // The biases differ by 8.
}

Index whole_in(const nlohmann::json& value, Index most) {
  if (!value.is_number_unsigned() || value.get<std::uint64_t>() > static_cast<size_t>(most))
    refuse("{} is no size or offset in a file of this length.", printable(value.dump()));
  return value.get<Index>();
}

Safetensors::Entry entry_in(const nlohmann::json& json, Range data) {
  Safetensors::Entry entry{json.at("dtype").get<std::string>()};
  const nlohmann::json& shape = json.at("shape");
  if (!shape.is_array() || shape.size() > kMostAxes)
    refuse("its shape is not a list of at most {} sizes.", kMostAxes);
  auto bytes = static_cast<double>(value_in(kTypeBytes, entry.type));
  for (const nlohmann::json& extent : shape)
    bytes *= static_cast<double>(entry.shape.emplace_back(whole_in(extent, Index{1} << 40)));
  const nlohmann::json& offsets = json.at("data_offsets");
  entry.bytes = {data.begin + whole_in(offsets.at(0), Index{1} << 60),
                 data.begin + whole_in(offsets.at(1), Index{1} << 60)};
  if (entry.bytes.end > data.end)
    refuse("it ends at byte {}, and the file has {}. The download may have been cut short.",
           with_commas(entry.bytes.end), with_commas(data.end));
  if (static_cast<double>(entry.bytes.size()) != bytes)
    refuse("{} of shape {} does not take {} bytes.", entry.type, format_shape(entry.shape),
           with_commas(entry.bytes.size()));
  return entry;
}

// Tensors that shared their bytes could make a small file into a huge model.
void check_apart(const std::map<std::string, Safetensors::Entry>& entries) {
  std::vector<std::tuple<Index, Index, std::string_view>> places;
  places.reserve(entries.size());
  for (const auto& [name, entry] : entries)
    places.emplace_back(entry.bytes.begin, entry.bytes.end, name);
  std::ranges::sort(places);
  for (size_t i = 1; i < places.size(); ++i) {
    if (std::get<0>(places[i]) < std::get<1>(places[i - 1]))
      refuse("the tensors {} and {} overlap.", printable(std::get<2>(places[i - 1])),
             printable(std::get<2>(places[i])));
  }
}

template <class Stored, class Convert>
void widen_from(const std::byte* bytes, const Convert& convert, Floats values) {
  for (size_t i = 0; i < values.size(); ++i) {
    Stored stored{};
    std::memcpy(&stored, &bytes[i * sizeof(Stored)], sizeof(Stored));
    values[i] = static_cast<float>(convert(stored));
  }
}

void widen(std::string_view type, const std::byte* bytes, Floats values) {
  if (type == "F64") return widen_from<double>(bytes, std::identity(), values);
  if (type == "F32") return widen_from<float>(bytes, std::identity(), values);
  if (type == "F16") return widen_from<std::uint16_t>(bytes, from_fp16, values);
  if (type == "BF16") return widen_from<std::uint16_t>(bytes, from_bf16, values);
  if (type == "F8_E4M3") return widen_from<std::uint8_t>(bytes, from_e4m3, values);
  widen_from<std::uint8_t>(
      bytes, [](std::uint8_t bits) { return from_fp16(bits << 8); }, values);
}

template <class Stored, class Convert>
void write_as(const Descriptor& file, ConstFloats values, const Convert& convert,
              const Path& name) {
  std::vector<Stored> stored;
  for_each_piece(std::ssize(values), Index{1} << 18, [&](Range piece) {
    stored.resize(piece.size());
    std::ranges::transform(slice(values, piece), stored.begin(), convert);
    write_all(file, {reinterpret_cast<const char*>(stored.data()), stored.size() * sizeof(Stored)},
              name);
  });
}

}  // namespace

Safetensors::Safetensors(const Path& path) : name_(path.string()), file_(Mapping::of_file(path)) {
  const std::string_view text = file_.text();
  if (text.starts_with("version https://git-lfs"))
    refuse("{} is only a pointer of Git LFS. Fetch the file itself, with git lfs pull.", name_);
  std::uint64_t length = 0;
  std::memcpy(&length, text.data(), std::min(text.size(), sizeof(length)));
  if (std::ssize(text) <= kLengthBytes || text[kLengthBytes] != '{')
    refuse("{} is not a safetensors file, or is damaged: it has no header.", name_);
  if (length > std::min<size_t>(kLongestTensorHeader, text.size() - kLengthBytes))
    refuse("{} is damaged: it claims a header of {} bytes, past its own end or the limit of {}.",
           name_, length, format_bytes(kLongestTensorHeader));
  const nlohmann::json header = parse_json_object(text.substr(kLengthBytes, length), name_);
  const Range data{kLengthBytes + static_cast<Index>(length), std::ssize(text)};
  for (const auto& item : header.items()) {
    if (item.key() == "__metadata__") continue;
    entries_[item.key()] = blaming(fmt::format("{}, tensor {}", name_, printable(item.key())),
                                   [&] { return entry_in(item.value(), data); });
  }
  blaming(name_, [&] { check_apart(entries_); });
}

std::vector<float> Safetensors::read(const std::string& name) const {
  const Entry& entry = entries_.at(name);
  const Index size = entry.bytes.size() / value_in(kTypeBytes, entry.type);
  std::vector<float> values(size);
  read(name, size, {0, 1}, {0, size}, values);
  return values;
}

void Safetensors::read(const std::string& name, Index width, Range rows, Range columns,
                       Floats out) const {
  constexpr Index kMostMapped = Index{16} << 20;
  const Entry& entry = entries_.at(name);
  if (entry.type.find('F') == std::string::npos)
    refuse("{}: {} holds {}, not floats. A quantized model cannot be read.", name_, printable(name),
           entry.type);
  const Index value_bytes = value_in(kTypeBytes, entry.type);
  const auto start_of = [&](Index row) { return entry.bytes.begin + row * width * value_bytes; };
  for (Index row = rows.begin, mapped = start_of(row); row < rows.end; ++row) {
    widen(entry.type, file_.bytes().data() + start_of(row) + columns.begin * value_bytes,
          out.subspan((row - rows.begin) * columns.size(), columns.size()));
    if (const Index end = start_of(row + 1); row + 1 == rows.end || end - mapped > kMostMapped)
      file_.forget({std::exchange(mapped, end), end});
  }
  if (!std::ranges::all_of(out, [](float value) { return std::isfinite(value); }))
    refuse("{}: {} holds a value that is not finite in fp32.", name_, printable(name));
}

void write_safetensors(const Path& path, const std::vector<TensorToWrite>& tensors,
                       std::map<std::string, std::string> metadata) {
  metadata.insert({{"creator", "lockstep"}, {"format", "pt"}});
  std::string header = R"({"__metadata__":)" + nlohmann::json(metadata).dump();
  Index end = 0;
  for (const TensorToWrite& tensor : tensors) {
    const Index begin = end;
    end += std::accumulate(tensor.shape.begin(), tensor.shape.end(),
                           value_in(kTypeBytes, tensor.type), std::multiplies<>());
    const nlohmann::json entry{
        {"dtype", tensor.type}, {"shape", tensor.shape}, {"data_offsets", {begin, end}}};
    header += fmt::format(",{}:{}", nlohmann::json(tensor.name).dump(), entry.dump());
  }
  header += '}';
  header.resize(round_up(std::ssize(header), kLengthBytes), ' ');  // It aligns the values.
  const std::uint64_t length = header.size();
  header.insert(0, reinterpret_cast<const char*>(&length), sizeof(length));

  PendingFile pending(path);
  const Descriptor file = pending.create();
  write_all(file, header, path);
  for (const TensorToWrite& tensor : tensors) {
    const std::vector<float> values = tensor.values();
    if (tensor.type == "F64") write_as<double>(file, values, std::identity(), path);
    if (tensor.type == "F32") write_as<float>(file, values, std::identity(), path);
    if (tensor.type == "F16") write_as<std::uint16_t>(file, values, to_fp16, path);
    if (tensor.type == "BF16") write_as<std::uint16_t>(file, values, to_bf16, path);
  }
  pending.commit();
}

bool is_our_safetensors(const Path& path) {
  return start_of(path, kLengthBytes + std::ssize(kOurHeaderStart)).ends_with(kOurHeaderStart);
}

}  // namespace lockstep::io
