#include <algorithm>
#include <numeric>

#include "collectives/capi/status.h"
#include "collectives/outer/loop.h"
#include "collectives/outer/store_exchange.h"
#include "ops/base/text.h"

struct lockstep_outer {  // NOLINT(readability-identifier-naming)
  lockstep::outer::RunDescription description;
  lockstep::outer::Layout layout;
  int worker = 0;
  lockstep::outer::Swap swap;                       // For a group.
  std::unique_ptr<lockstep::outer::StoredRun> run;  // These two are for a site.
  lockstep::outer::StoreExchange* sites = nullptr;
  lockstep::outer::Signals signals;
  std::string joined;  // The digest of the run.
  std::string note;
  lockstep_outer_state state{};
  std::unique_ptr<lockstep::outer::Loop> loop;  // Its thread uses all of the above.
};

namespace lockstep::outer {
namespace {

std::string text_at(const char* text) {
  if (text == nullptr) refuse("a name or a value is null.");
  return text;
}

RunDescription description_of(const lockstep_outer_options& options) {
  const int workers = options.group != nullptr ? options.group->size : options.sites;
  const Codec codec = options.sparse_share > 0 ? Codec::kFp32 : codec_of(options.codec);
  const double rate =
      options.rate != 0 ? options.rate : default_outer_rate(options.sparse_share > 0);
  RunDescription run{{workers, codec, options.sparse_share, rate, options.momentum, options.seed},
                     options.min_sites != 0 ? options.min_sites : workers};
  if (options.parameters == nullptr || (options.settings == nullptr && options.setting_count > 0))
    refuse("the parameters or the settings are null.");
  for (const lockstep_parameter& one : std::span(options.parameters, options.parameter_count)) {
    const std::string name = text_at(one.name);
    if ((one.shape == nullptr && one.axes > 0) ||
        static_cast<unsigned>(one.role) > LOCKSTEP_STATISTICS)
      refuse("{} has no shape, or no known role.", printable(name));
    run.tensors.push_back({name, {one.shape, one.shape + one.axes}, static_cast<Role>(one.role)});
  }
  for (const lockstep_setting& one : std::span(options.settings, options.setting_count))
    run.settings[text_at(one.name)] = text_at(one.value);
  return run;
}

// The messages for each peer are packed one after the other.
Swap swap_through(const lockstep_group& group) {
  return [group](std::span<const Message> sends, std::span<const Message> receives) {
    const auto by_peer = [&](std::span<const Message> messages, std::vector<size_t>& sizes) {
      std::vector<Message> sorted(messages.begin(), messages.end());
      std::stable_sort(sorted.begin(), sorted.end(), [](const Message& one, const Message& other) {
        return one.peer < other.peer;
      });
      sizes.resize(group.size);
      for (const Message& message : sorted) sizes[message.peer] += message.bytes.size();
      return sorted;
    };
    std::vector<size_t> out_sizes;
    std::vector<size_t> in_sizes;
    std::vector<std::byte> out;
    for (const Message& message : by_peer(sends, out_sizes))
      out.insert(out.end(), message.bytes.begin(), message.bytes.end());
    const std::vector<Message> expected = by_peer(receives, in_sizes);
    std::vector<std::byte> in(std::reduce(in_sizes.begin(), in_sizes.end()));
    call_all_to_all(group, out, out_sizes.data(), in, in_sizes.data(), nullptr);
    for (ConstBytes left = in; const Message& message : expected) {
      std::ranges::copy(left.first(message.bytes.size()), message.bytes.begin());
      left = left.subspan(message.bytes.size());
    }
  };
}

// Every rank compares all descriptions, so that all refuse alike.
void join_group(lockstep_outer& self) {
  const int ranks = self.description.rule.workers;
  std::vector<std::string> texts(ranks);
  texts[self.worker] = seal(self.description.to_record());
  std::vector<size_t> sizes(ranks, texts[self.worker].size());
  const auto all_gather = [&](const auto& bytes_of) {
    std::vector<Message> sends;
    std::vector<Message> receives;
    for (int peer = 0; peer < ranks; ++peer) {
      if (peer == self.worker) continue;
      sends.push_back({peer, bytes_of(self.worker)});
      receives.push_back({peer, bytes_of(peer)});
    }
    if (ranks > 1) self.swap(sends, receives);
  };
  all_gather([&](int rank) { return std::as_writable_bytes(std::span(&sizes[rank], 1)); });
  for (int rank = 0; rank < ranks; ++rank) texts[rank].resize(sizes[rank]);
  all_gather([&](int rank) { return std::as_writable_bytes(std::span(texts[rank])); });
  const RunDescription first = RunDescription::from(unseal(texts[0]));
  for (int rank = 1; rank < ranks; ++rank) {
    const std::vector<std::string> differences =
        RunDescription::from(unseal(texts[rank])).differences_from(first);
    if (!differences.empty())
      refuse("worker {} (here) does not agree with worker 0 (there): {}.", rank,
             join(differences, "; "));
  }
  self.joined = first.digest;
}

lockstep_outer& idle(lockstep_outer* outer) {
  if (outer == nullptr) refuse("the outer loop is null.");
  if (outer->state.is_busy != 0) refuse("the outer loop is busy. Wait for it first.");
  return *outer;
}

void take_state(lockstep_outer& self) {
  self.state.is_busy = 0;
  self.state.round = self.loop->round();
  for (const RoundRecord& record : self.loop->take_records())
    self.state.has_ended = record.ends_run() ? 1 : 0;
  self.joined.copy(self.state.run, sizeof(self.state.run) - 1);
}

}  // namespace
}  // namespace lockstep::outer

lockstep_status lockstep_outer_create(const lockstep_outer_options* options,
                                      lockstep_outer** outer) {
  using namespace lockstep;
  using namespace lockstep::outer;
  return status_of([&] {
    if (options == nullptr || outer == nullptr)
      refuse("the options or the place for the outer loop are null.");
    *outer = nullptr;
    if ((options->group == nullptr) == (options->store == nullptr))
      refuse("an outer loop needs either a group or a store.");
    const RunDescription description = description_of(*options);
    std::unique_ptr<lockstep_outer> made(new lockstep_outer{
        description, Layout(description.tensors, description.rule, std::max(1, options->threads))});
    std::unique_ptr<Exchange> exchange;
    if (const lockstep_group* group = options->group) {
      check_group(*group);
      made->worker = group->rank;
      made->swap = swap_through(*group);
      exchange =
          make_group_exchange(made->layout, made->signals, group->rank, group->size, made->swap);
    } else {
      if (!(options->wait > 0)) refuse("a site cannot wait for {} seconds.", options->wait);
      made->worker = options->site;
      made->run = std::make_unique<StoredRun>(options->store, options->wait, made->signals);
      exchange.reset(made->sites =
                         new StoreExchange(made->layout, made->signals, *made->run, options->site));
    }
    made->loop = std::make_unique<Loop>(made->layout, made->signals, std::move(exchange),
                                        std::array{made->worker});
    *outer = made.release();
  });
}

void lockstep_outer_destroy(lockstep_outer* outer) { delete outer; }

float* lockstep_outer_array(lockstep_outer* outer, lockstep_array array) {
  if (outer == nullptr) return nullptr;
  lockstep::outer::Loop::Worker& worker = outer->loop->workers().front();
  switch (array) {
    case LOCKSTEP_SHARED: return outer->loop->weights().data();
    case LOCKSTEP_MOMENTUM: return outer->loop->momentum().data();
    case LOCKSTEP_SENT: return worker.sent.data();
    case LOCKSTEP_REMAINDER: return worker.remainder.empty() ? nullptr : worker.remainder.data();
  }
  return nullptr;
}

lockstep_status lockstep_outer_join(lockstep_outer* outer, const char* run, int64_t round,
                                    int repeats) {
  using namespace lockstep;
  using namespace lockstep::outer;
  return status_of([&] {
    lockstep_outer& self = idle(outer);
    if (round < 0 || (round > 0 && run == nullptr))
      refuse("a new run cannot start from round {}.", round);
    self.joined.clear();
    self.state = {.is_busy = 1};
    self.loop->set_round(round);
    self.loop->launch([&self, repeats, resumes = std::string(run != nullptr ? run : "")] {
      // A site that resumes no longer has the first weights. A group compares those that it has.
      self.description.first_digests = self.run && !resumes.empty()
                                           ? std::vector<std::string>()
                                           : digests_of_tensors(self.layout, self.loop->weights());
      if (!self.run) return join_group(self);
      self.sites->begin(repeats != 0);
      self.run->join(self.description, {self.worker, "", resumes});
      self.joined = self.run->description().digest;
    });
  });
}

lockstep_status lockstep_outer_start(lockstep_outer* outer, int64_t samples, int is_last) {
  using namespace lockstep;
  using namespace lockstep::outer;
  return status_of([&] {
    lockstep_outer& self = idle(outer);
    if (self.joined.empty()) refuse("the worker has not joined its run.");
    if (samples < 0 || samples > kMostSamples) refuse("a round cannot have {} samples.", samples);
    Loop::Worker& worker = self.loop->workers().front();
    worker.samples = samples;
    worker.is_last = is_last != 0;
    self.loop->start();
    self.state.is_busy = 1;
  });
}

lockstep_status lockstep_outer_wait(lockstep_outer* outer, double seconds,
                                    lockstep_outer_state* state) {
  using namespace lockstep;
  if (outer == nullptr || state == nullptr)
    return status_of([] { refuse("the outer loop or the place for its state is null."); });
  bool is_done = true;
  const lockstep_status status =
      status_of([&] { is_done = outer->loop->wait(seconds > 0 ? std::min(seconds, 1e6) : 0); });
  if (is_done) outer::take_state(*outer);
  outer->note = join(outer->signals.take_notes(), " ");
  *state = outer->state;
  state->bytes_sent = outer->signals.bytes_sent;
  state->bytes_received = outer->signals.bytes_received;
  state->note = outer->note.c_str();
  return status;
}

void lockstep_outer_cancel(lockstep_outer* outer) {
  if (outer == nullptr) return;
  outer->loop->cancel();
  lockstep::outer::take_state(*outer);
}

lockstep_status lockstep_outer_merge(lockstep_outer* outer, size_t first, float* values,
                                     size_t count) {
  using namespace lockstep;
  return status_of([&] {
    lockstep_outer& self = outer::idle(outer);
    const auto all = static_cast<size_t>(self.layout.values());
    if (first > all || count > all - first || (values == nullptr && count > 0))
      refuse("there are no {} values from index {} on.", count, first);
    self.loop->merge(self.loop->workers().front(), static_cast<Index>(first), {values, count});
  });
}
