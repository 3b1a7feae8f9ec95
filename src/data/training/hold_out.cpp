#include "src/data/training/hold_out.h"

#include <atomic>
#include <cmath>

#include "io/encoding.h"
#include "ops/base/digest.h"
#include "src/data/parallel.h"

namespace lockstep {
namespace {

using Fingerprints = std::vector<std::uint64_t>;

constexpr size_t kWitnesses = 1024;
constexpr Index kLeastEvidence =
    3;  // Fewer may be chance, such as a blank picture in two collections.
constexpr Index kMostKeptTogether = 8;

double score_of(std::uint64_t fingerprint) {
  return static_cast<double>(Key(fingerprint).bits(0) >> 11) * 0x1p-53;
}

struct Scored {
  double score = 0;
  Index sample = 0;
  std::uint64_t fingerprint = 0;
  bool is_unique = true;
  bool is_apart = false;  // From its copies.

  auto operator<=>(const Scored&) const = default;
};

// Scores so many samples, evenly spaced, and sorts them by score.
std::vector<Scored> score_samples(const SampleFile& file, Index count, int threads) {
  std::vector<Scored> all(count);
  for_each_in_parallel({0, count}, threads, [&](Index i) {
    const Index sample = piece_of({0, file.size()}, i, count).begin;
    const std::uint64_t fingerprint = file.fingerprint(sample);
    all[i] = {score_of(file.group_of(sample).value_or(fingerprint)), sample, fingerprint};
  });
  std::ranges::sort(all);
  std::vector<Range> groups;  // Of the copies of one sample.
  for (Index i = 0; i < count; ++i) {
    if (i == 0 || all[i].fingerprint != all[i - 1].fingerprint) groups.push_back({i, i});
    ++groups.back().end;
  }
  // Where most samples have many copies they are a few categories, none of which should be held out
  // whole.
  const bool are_categories = std::ssize(groups) * kMostKeptTogether < count && !file.group_of(0);
  for (const Range group : groups) {
    for (Index copy = 0; copy < group.size(); ++copy) {
      Scored& own = all[group.begin + copy];
      own.is_unique = group.size() == 1;
      own.is_apart = are_categories && copy >= kMostKeptTogether;
      if (own.is_apart) own.score = score_of(Key(own.fingerprint).bits(copy));
    }
  }
  std::ranges::sort(all);
  return all;
}

std::vector<Index> in_file_order(std::span<const Scored> some) {
  std::vector<Index> samples(some.size());
  std::ranges::transform(some, samples.begin(), &Scored::sample);
  std::ranges::sort(samples);
  return samples;
}

Fingerprints fingerprints_of(std::span<const Scored> some) {
  Fingerprints fingerprints(some.size());
  std::ranges::transform(some, fingerprints.begin(), &Scored::fingerprint);
  return fingerprints;
}

Index groups_among(std::span<const Scored> sorted) {
  Index count = 0;
  for (size_t i = 0; i < sorted.size(); ++i)
    count += i == 0 || sorted[i].score != sorted[i - 1].score ? 1 : 0;
  return count;
}

// Where many samples are alike, meeting one again does not show that the data is the same.
Fingerprints witnesses_among(std::span<const Scored> trained) {
  Fingerprints witnesses;
  if (10 * std::ranges::count_if(trained, &Scored::is_unique) < 5 * std::ssize(trained)) return {};
  for (const Scored& sample : trained) {
    if (sample.is_unique && witnesses.size() < kWitnesses) witnesses.push_back(sample.fingerprint);
  }
  return witnesses;
}

void record(const DataRequest& request, const TrainedOn& stage, TrainData& data) {
  data.trained_on = request.trained_on;
  if (!stage.witnesses.empty() && std::ranges::count(data.trained_on, stage) == 0)
    data.trained_on.push_back(stage);
}

// How many of the samples or tokens the settings ask for.
Index count_to_hold_out(const DataSettings& files, Index size) {
  const Index count =
      files.valid_split > 0
          ? std::max<Index>(1, std::llround(files.valid_split * static_cast<double>(size)))
          : files.valid_size;
  if (count >= size)
    refuse("--{} leaves none of the {} in {} to train on.", files.hold_out_flag(),
           count_of(size, "sample"), files.train.inputs.string());
  return count;
}

// Narrows the rule until it holds out nothing that an earlier stage trained on. `held_by` gives
// the fingerprints of what a rule would hold out.
template <class HeldBy>
HoldOutRule avoid_earlier_stages(const DataRequest& request, HoldOutRule rule,
                                 const HeldBy& held_by, TrainData& data) {
  for (const TrainedOn& stage : request.trained_on) {
    const bool is_like = rule.by == stage.rule.by;
    if (is_like && rule.takes_ends == stage.rule.takes_ends && rule.share <= stage.rule.share)
      continue;
    const std::set<std::uint64_t> witnesses(stage.witnesses.begin(), stage.witnesses.end());
    const Fingerprints held = held_by(rule);
    const size_t seen =
        std::ranges::count_if(held, [&](std::uint64_t one) { return witnesses.contains(one); });
    if (seen == 0 || seen < std::min({size_t{kLeastEvidence}, witnesses.size(), held.size()}))
      continue;
    const HoldOutRule safe{std::min(rule.share, stage.rule.share), stage.rule.takes_ends, rule.by};
    if (is_like && !request.files.split_seed && !held_by(safe).empty()) {
      rule = safe;
      data.findings.push_back(fmt::format(
          "  a share of {:.3g} is held out, as in earlier training: the weights have seen the rest",
          rule.share));
    } else if (request.refuses_seen_samples) {
      refuse(
          "--{0} would validate on samples of {1} that the model of --init was trained on. Give "
          "other samples as --valid, or add --allow-change {0}.",
          request.files.hold_out_flag(), request.files.train.inputs.string());
    } else {
      data.findings.emplace_back(
          "  the weights have been trained on samples that are now held out, so the validation "
          "flatters them");
    }
  }
  return rule;
}

// For --split-seed. Each block of a chunked file is shuffled by itself, and gives an equal share.
class SeededSplit {
 public:
  SeededSplit(const DataRequest& request, const SampleFile& file)
      : block_(file.samples_in_block() > 0 ? file.samples_in_block() : file.size()) {
    const Key key = key_for(request.files.split_seed.value_or(0), Purpose::kSplit);
    for_each_piece(file.size(), block_, [&](Range some) {
      const Permutation order(block_ >= file.size() ? key : key.with(some.begin / block_),
                              some.size());
      for (Index i = 0; i < some.size(); ++i) all.push_back(some.begin + order[i]);
    });
  }

  // Takes so many out of `samples`.
  std::vector<Index> take(std::vector<Index>& samples, Index count) const {
    const auto share = [&](auto end) {
      return static_cast<Index>(__int128_t{end - samples.begin()} * count / std::ssize(samples));
    };
    std::vector<Index> taken;
    std::vector<Index> rest;
    for (auto first = samples.begin(), last = first; first != samples.end(); first = last) {
      last = std::find_if(first, samples.end(),
                          [&](Index sample) { return sample / block_ != *first / block_; });
      taken.insert(taken.end(), first, first + (share(last) - share(first)));
      rest.insert(rest.end(), first + (share(last) - share(first)), last);
    }
    samples = std::move(rest);
    return taken;
  }

  std::vector<Index> all;

 private:
  Index block_;
};

Index capped(const DataSettings& files, Index size) {
  return files.valid_size > 0 ? std::min(size, files.valid_size) : size;
}

void list_held_out(const DataRequest& request, const SampleFile& file, std::vector<Index> held,
                   TrainData& data) {
  std::ranges::sort(held);
  data.held_out = fmt::format("{}{}: {}\n", kHeldOutStart,
                              printable(request.files.train.inputs.string()), file.kind_of_names());
  for (const Index sample : held) data.held_out += io::on_one_line(file.name_of(sample)) + '\n';
}

Index tokens_held_of(const Corpus::Document& document, HoldOutRule rule) {
  const Index size = document.tokens.size();
  if (rule.takes_ends || size >= kLongDocument)
    return std::llround(rule.share * static_cast<double>(size));
  return score_of(document.fingerprint) < rule.share ? size : 0;
}

void append(std::vector<Range>& parts, Range part) {
  if (part.empty()) return;
  if (parts.empty() || parts.back().end != part.begin) return parts.push_back(part);
  parts.back().end = part.end;
}

HoldOutRule rule_for_text(const DataRequest& request, std::span<const Corpus::Document> documents,
                          Index context, TrainData& data) {
  const Index size = documents.back().tokens.end;
  const auto count = static_cast<double>(count_to_hold_out(request.files, size));
  const auto is_usable = [&](HoldOutRule rule) {
    Index held = 0;
    for (const Corpus::Document& document : documents) held += tokens_held_of(document, rule);
    return std::min(held, size - held) > context;
  };
  HoldOutRule rule{request.files.valid_split > 0 ? request.files.valid_split
                                                 : count / static_cast<double>(size)};
  rule.takes_ends = request.files.split_seed || !is_usable(rule);
  const auto held_by = [&](HoldOutRule some) {
    Fingerprints held;
    for (const Corpus::Document& document : documents) {
      if (tokens_held_of(document, some) > 0) held.push_back(document.fingerprint);
    }
    return held;
  };
  return avoid_earlier_stages(request, rule, held_by, data);
}

}  // namespace

std::optional<Subset> hold_out(const DataRequest& request, SampleFile& train, TrainData& data) {
  const DataSettings& files = request.files;
  if (!files.holds_out()) {
    record(request,
           {{},
            witnesses_among(
                score_samples(train, std::min<Index>(train.size(), 4096), request.threads))},
           data);
    return {};
  }
  const Index count = count_to_hold_out(files, train.size());
  std::vector<Scored> all = score_samples(train, train.size(), request.threads);
  if (files.split_seed) {
    SeededSplit split(request, train);
    std::vector<Index> held = split.take(split.all, count);
    const std::set<Index> is_held(held.begin(), held.end());
    const auto trained = std::stable_partition(
        all.begin(), all.end(), [&](const Scored& one) { return is_held.contains(one.sample); });
    avoid_earlier_stages(
        request, {1},
        [&](HoldOutRule) {
          return fingerprints_of({all.begin(), trained});
        },
        data);
    record(request, {{}, witnesses_among({trained, all.end()})}, data);
    list_held_out(request, train, held, data);
    train.subset = Subset(std::move(split.all));
    return Subset(split.take(held, capped(files, count)));
  }
  if (std::ranges::any_of(all, &Scored::is_apart))
    data.findings.emplace_back(
        "  most samples have many copies, so validation meets inputs that training has seen");
  const auto below = [&](HoldOutRule rule) {
    return std::span(all.begin(), std::ranges::lower_bound(all, rule.share, {}, &Scored::score));
  };
  const auto just_above = [](const Scored& one) { return std::nextafter(one.score, 1.0); };
  if (all.front().score == all.back().score)
    refuse("--{} cannot split {}: all its samples have the same {}.", files.hold_out_flag(),
           files.train.inputs.string(), files.valid_by.empty() ? "inputs" : files.valid_by);
  const double share = files.valid_split > 0 ? files.valid_split : just_above(all[count - 1]);
  const std::uint64_t grouping = files.valid_by.empty() ? 0 : hash_of(files.valid_by);
  const HoldOutRule rule = avoid_earlier_stages(
      request, {std::clamp(share, just_above(all.front()), all.back().score), false, grouping},
      [&](HoldOutRule some) { return fingerprints_of(below(some)); }, data);
  const std::span<const Scored> held = below(rule);
  const std::span<const Scored> trained = std::span(all).subspan(held.size());
  if (!files.valid_by.empty())
    data.findings.push_back(fmt::format("  held out whole: {} of {} by {}", groups_among(held),
                                        count_of(groups_among(all), "group"),
                                        printable(files.valid_by)));
  record(request, {rule, witnesses_among(trained)}, data);
  list_held_out(request, train, in_file_order(held), data);
  train.subset = Subset(in_file_order(trained));
  return Subset(in_file_order(held.first(capped(files, std::ssize(held)))));
}

std::pair<std::vector<Range>, std::vector<Range>> hold_out(const DataRequest& request,
                                                           const Corpus& text, TrainData& data) {
  const DataSettings& files = request.files;
  const Corpus::Document whole{{0, text.size()}, text.documents().back().fingerprint};
  const std::span documents = files.split_seed ? std::span(&whole, 1) : std::span(text.documents());
  const HoldOutRule rule = files.holds_out()
                               ? rule_for_text(request, documents, data.task.input.front(), data)
                               : HoldOutRule();
  if (files.holds_out())
    data.held_out =
        fmt::format("{}{}: a document from 1, and its tokens from 0 that are held out\n",
                    kHeldOutStart, printable(text.name()));
  std::vector<Range> train;
  std::vector<Range> valid;
  std::vector<Scored> trained;
  Index room = capped(files, text.size());
  for (Index number = 1; const Corpus::Document& document : documents) {
    const Index held = tokens_held_of(document, rule);
    const auto [begin, end] = document.tokens;
    append(train, {begin, end - held});
    append(valid, {end - held, end - held + std::min(held, room)});
    room -= std::min(held, room);
    if (held > 0)
      data.held_out += fmt::format("{} {}-{}\n", number, end - begin - held, end - begin - 1);
    if (held < end - begin)
      trained.push_back({score_of(document.fingerprint), number, document.fingerprint});
    ++number;
  }
  std::ranges::sort(trained);
  record(request, {rule, witnesses_among(trained)}, data);
  return {train, valid};
}

void find_trained_samples(const DataRequest& request, const SampleFile& scored,
                          std::string_view flag, TrainData& data) {
  std::set<std::uint64_t> witnesses;
  for (const TrainedOn& stage : data.trained_on)
    witnesses.insert(stage.witnesses.begin(), stage.witnesses.end());
  std::atomic<Index> seen = 0;
  for_each_in_parallel({0, scored.size()}, request.threads, [&](Index sample) {
    if (witnesses.contains(scored.fingerprint(scored.subset.in_file(sample)))) ++seen;
  });
  if (seen >= kLeastEvidence)
    data.findings.push_back(
        fmt::format("  at least {} of --{} are trained on too, which flatters its scores",
                    count_of(seen, "sample"), flag));
}

void limit_size(const DataRequest& request, SampleFile& valid) {
  const Index size = capped(request.files, valid.size());
  if (size == valid.size()) return;
  if (request.files.split_seed) {
    SeededSplit split(request, valid);
    valid.subset = Subset(split.take(split.all, size));
  } else {
    const std::vector<Scored> all = score_samples(valid, valid.size(), request.threads);
    valid.subset = Subset(in_file_order(std::span(all).first(size)));
  }
}

}  // namespace lockstep
