#include "collectives/outer/objects.h"

#include <cstring>
#include <set>

#include "collectives/method.h"
#include "ops/base/digest.h"
#include "ops/base/text.h"

namespace lockstep::outer {
namespace {

constexpr std::array kRoles{
    Named<Role>{"weight", Role::kWeight}, Named<Role>{"embedding", Role::kEmbedding},
    Named<Role>{"table", Role::kTable}, Named<Role>{"statistics", Role::kStatistics}};

constexpr Index kLongestUpdateRecord = Index{1} << 20;

std::string text_of(const Record& record) {
  return record.dump(-1, ' ', false, Record::error_handler_t::replace);
}

template <class Read>
auto unless_malformed(const Read& read) {
  try {
    return read();
  } catch (const Record::exception&) {
    throw Unusable("is damaged: its record is not as Lockstep writes it");
  }
}

Index whole_in(const Record& value, Index least, Index most) {
  if (!value.is_number_integer() || value < least || value > most)
    throw Unusable(fmt::format("is damaged: {} is out of range", printable(text_of(value))));
  return value;
}

std::map<std::string, std::string> settings_of(const RunDescription& run) {
  const Rule& rule = run.rule;
  return {
      {"the number of sites", std::to_string(rule.workers)},
      {"the fewest sites in a round", std::to_string(run.min_sites)},
      {"the codec", rule.is_sparse() ? fmt::format("sparse with a share of {}", rule.sparse_share)
                                     : std::string(name_in(kCodecs, rule.codec))},
      {"the outer rate", fmt::format("{}", rule.rate)},
      {"the outer momentum", fmt::format("{}", rule.momentum)},
      {"the seed", std::to_string(rule.seed)}};
}

void compare_settings(std::map<std::string, std::string> here,
                      std::map<std::string, std::string> there, std::vector<std::string>& found) {
  const auto shown = [](const std::string& value) {
    return value.empty() ? "not set" : printable(value);
  };
  for (const auto& entry : there) here.try_emplace(entry.first);
  for (const auto& [name, value] : here) {
    if (value != there[name])
      found.push_back(fmt::format("{} is {} there and {} here", printable(name), shown(there[name]),
                                  shown(value)));
  }
}

// The first tensor that differs, or nothing.
std::string compare_tensors(const RunDescription& here, const RunDescription& there) {
  for (size_t i = 0; i < std::max(here.tensors.size(), there.tensors.size()); ++i) {
    if (i == here.tensors.size() || i == there.tensors.size()) {
      const bool is_here = i < here.tensors.size();
      return fmt::format("the tensor {} is trained only {}",
                         printable((is_here ? here : there).tensors[i].name),
                         is_here ? "here" : "there");
    }
    const TensorInfo& mine = here.tensors[i];
    const TensorInfo& theirs = there.tensors[i];
    const std::string name = printable(mine.name);
    if (mine.name != theirs.name)
      return fmt::format("tensor {} is {} there and {} here", i, printable(theirs.name), name);
    if (mine.shape != theirs.shape || mine.role != theirs.role)
      return fmt::format("the tensor {} is {} {} there and {} {} here", name,
                         name_in(kRoles, theirs.role), format_shape(theirs.shape),
                         name_in(kRoles, mine.role), format_shape(mine.shape));
  }
  for (size_t i = 0; i < here.first_digests.size(); ++i) {
    if (here.first_digests[i] != there.first_digests[i])
      return fmt::format("the first weights of {} differ", printable(here.tensors[i].name));
  }
  return "";
}

void check_part(std::string_view part, Index expected, const std::string& digest,
                const std::string& subject) {
  if (std::ssize(part) < expected)
    throw Unusable(fmt::format("{}has only {} of {}", subject, with_commas(std::ssize(part)),
                               count_of(expected, "byte")),
                   true);
  if (std::ssize(part) > expected)
    throw Unusable(
        fmt::format("{}is too large: it should have {}", subject, count_of(expected, "byte")));
  if (Digest().add(part).hex() != digest)
    throw Unusable(subject + "is damaged: its bytes do not match their digest");
}

void check_address(const Record& record, const UpdateAddress& address) {
  if (record.at("run") != address.run) throw Unusable("belongs to another run");
  if (record.at("round") != address.round || record.at("site") != address.site)
    throw Unusable(fmt::format("is the update of site {} in round {}",
                               printable(text_of(record["site"])),
                               printable(text_of(record["round"]))));
  if (record.at("base") != address.base)
    throw Unusable("began from other weights than the shared ones");
}

}  // namespace

std::string seal(Record record) {
  record.erase("digest");
  record = Record::parse(text_of(record));  // A name may not be UTF-8.
  record["digest"] = Digest().add(text_of(record)).hex();
  return text_of(record) + "\n";
}

Record unseal(std::string_view object) {
  constexpr int kDeepest = 8;
  const size_t end = object.find('\n');
  if (end == std::string_view::npos) {
    const bool is_start =
        object.empty() || (object[0] == '{' && std::ssize(object) <= kLongestRecord);
    throw Unusable(is_start ? "ends in its first line" : "is damaged: it has no record", is_start);
  }
  return unless_malformed([&] {
    Record record = Record::parse(object.substr(0, end), [](int depth, auto /*event*/, Record&) {
      if (depth > kDeepest) throw Unusable("is damaged: its record is nested too deeply");
      return true;
    });
    const std::string digest = record.at("digest");
    record.erase("digest");
    if (Digest().add(text_of(record)).hex() != digest)
      throw Unusable("is damaged: its record does not match its digest");
    record["digest"] = digest;
    return record;
  });
}

Record RunDescription::to_record() const {
  Record listed = Record::array();
  for (size_t i = 0; i < tensors.size(); ++i)
    listed.push_back({{"name", tensors[i].name},
                      {"shape", tensors[i].shape},
                      {"role", name_in(kRoles, tensors[i].role)},
                      {"first", first_digests.at(i)}});
  return {{"format", kStoreFormat},
          {"sites", rule.workers},
          {"min_sites", min_sites},
          {"codec", name_in(kCodecs, rule.codec)},
          {"sparse_share", rule.sparse_share},
          {"outer_rate", rule.rate},
          {"outer_momentum", rule.momentum},
          {"seed", rule.seed},
          {"settings", settings},
          {"tensors", listed}};
}

RunDescription RunDescription::from(const Record& record) {
  return unless_malformed([&] {
    if (record.at("format") != kStoreFormat) throw Unusable("is from a newer Lockstep");
    const auto named = [](const auto& table, const std::string& name) {
      for (const auto& entry : table) {
        if (entry.name == name && name != "vote") return entry.value;
      }
      throw Unusable(fmt::format("is damaged: {} means nothing here", printable(name)));
    };
    RunDescription run;
    run.rule = {static_cast<int>(whole_in(record.at("sites"), 1, kMostSites)),
                named(kCodecs, record.at("codec")),
                record.at("sparse_share"),
                record.at("outer_rate"),
                record.at("outer_momentum"),
                record.at("seed").get_ref<const std::uint64_t&>()};
    run.min_sites = static_cast<int>(whole_in(record.at("min_sites"), 1, run.rule.workers));
    record.at("settings").get_to(run.settings);
    run.digest = record.value("digest", "");
    for (const Record& listed : record.at("tensors")) {
      TensorInfo& tensor = run.tensors.emplace_back(
          TensorInfo{listed.at("name"), {}, named(kRoles, listed.at("role"))});
      for (const Record& size : listed.at("shape"))
        tensor.shape.push_back(whole_in(size, 0, Index{1} << 40));
      run.first_digests.push_back(listed.at("first"));
    }
    return run;
  });
}

std::vector<std::string> RunDescription::differences_from(const RunDescription& there) const {
  constexpr size_t kMostShown = 6;
  std::vector<std::string> found;
  compare_settings(settings, there.settings, found);
  // The caller's own names for these are clearer.
  if (found.empty()) compare_settings(settings_of(*this), settings_of(there), found);
  found.resize(std::min(found.size(), kMostShown));
  if (std::string tensor = compare_tensors(*this, there); !tensor.empty())
    found.push_back(std::move(tensor));
  return found;
}

std::vector<std::string> digests_of_tensors(const Layout& layout, ConstFloats weights) {
  std::vector<std::string> digests;
  for (size_t i = 0; i < layout.tensors().size(); ++i)
    digests.push_back(Digest().add(std::as_bytes(slice(weights, layout.range_of(i)))).hex());
  return digests;
}

void UpdateObjects::write(const UpdateAddress& address, const Update& update,
                          const Put& put) const {
  const std::string_view bytes(reinterpret_cast<const char*>(update.bytes.data()),
                               update.bytes.size());
  std::vector<std::string> parts;
  for_each_piece(std::ssize(bytes), part_bytes_, [&](Range range) {
    const std::string_view part = bytes.substr(range.begin, range.size());
    parts.push_back(Digest().add(part).hex());
    // Its digest keeps it apart from what a killed attempt has left.
    if (range.begin > 0) put(address.name() + "." + parts.back(), part);
  });
  const Record record{{"run", address.run},   {"round", address.round},    {"site", address.site},
                      {"base", address.base}, {"samples", update.samples}, {"last", update.is_last},
                      {"parts", parts}};
  put(address.name(), seal(record).append(bytes.substr(0, part_bytes_)));
}

std::optional<Update> UpdateObjects::read(const UpdateAddress& address, const Get& get) const {
  const std::optional<std::string> first =
      get(address.name(), kLongestUpdateRecord + std::min(part_bytes_, layout_.bytes()));
  if (!first) return {};
  const Record record = unseal(*first);
  const std::string_view rest = std::string_view(*first).substr(first->find('\n') + 1);
  Update update{address.site};
  std::vector<std::string> parts;
  unless_malformed([&] {
    check_address(record, address);
    update.samples = whole_in(record.at("samples"), 0, kMostSamples);
    update.is_last = record.at("last");
    record.at("parts").get_to(parts);
  });
  update.bytes.resize(update.samples > 0 ? layout_.bytes() : 0);
  const auto is_digest = [](const std::string& text) {
    return text.size() == 32 && text.find_first_not_of("0123456789abcdef") == std::string::npos;
  };
  if (std::ssize(parts) != ceil_div(std::ssize(update.bytes), part_bytes_) ||
      !std::ranges::all_of(parts, is_digest) || (parts.empty() && !rest.empty()))
    throw Unusable("is damaged: its parts do not suit the model");
  for_each_piece(std::ssize(update.bytes), part_bytes_, [&](Range range) {
    const std::string& digest = parts[range.begin / part_bytes_];
    const bool is_first = range.begin == 0;
    const std::string other =
        is_first ? "" : get(address.name() + "." + digest, range.size()).value_or("");
    const std::string_view part = is_first ? rest : other;
    check_part(part, range.size(), digest, is_first ? "" : "has a part, ." + digest + ", that ");
    std::memcpy(&update.bytes[range.begin], part.data(), part.size());
  });
  if (update.samples == 0) return update;
  const std::string tensor = layout_.unsound_tensor(address.round, address.site, update.bytes);
  if (!tensor.empty())
    throw Unusable(fmt::format("has values for {} that are not finite, or cannot be decoded",
                               printable(tensor)));
  return update;
}

}  // namespace lockstep::outer
