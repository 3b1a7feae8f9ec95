#include "collectives/process_group.h"

#include <numeric>

namespace lockstep {
namespace {

constexpr int kLanes = 16;  // Of a channel. Each has its own tag.
constexpr int kGatherLane = 0;
constexpr int kSendLane = 1;
constexpr Index kLargestMessage = Index{1} << 28;  // MPI counts in int.

}  // namespace

// Posts a group's messages on its network, under tags that no other channel has.
class ProcessGroup::Channel : public Transport {
 public:
  Channel(const ProcessGroup& group, int first_tag, Index eager_limit = 0)
      : network_(group.network_), members_(group.members_), first_tag_(first_tag) {
    const std::vector<int>& node_of = group.topology().node_of;
    for (const int node : node_of)
      largest_.push_back(node != node_of[group.rank()] && eager_limit > 0 ? eager_limit
                                                                          : kLargestMessage);
  }

  void post(int lane, std::span<const Message> sends, std::span<const Message> receives) override {
    const auto post_all = [&](std::span<const Message> messages, auto call) {
      for (const auto& [peer, bytes] : messages) {
        for_each_piece(std::ssize(bytes), largest_[peer], [&, to = peer, all = bytes](Range piece) {
          pending_.at(lane).emplace_back(
              std::invoke(call, *network_, members_[to], first_tag_ + lane, slice(all, piece)), to);
        });
      }
    };
    post_all(receives, &Network::receive);
    post_all(sends, &Network::send);
  }

  bool complete(int lane) override {
    auto& pending = pending_[lane];
    while (!pending.empty() && network_->test(pending.back().first)) pending.pop_back();
    return pending.empty();
  }

  void wait(int lane, const Timeout& timeout) {
    for (Watchdog watchdog(timeout); !complete(lane);)
      watchdog.idle([&] { return fmt::format("rank {}", pending_[lane].back().second); });
  }

 private:
  std::shared_ptr<Network> network_;
  std::vector<int> members_;
  int first_tag_;
  std::vector<Index> largest_;  // The longest message to each peer.
  std::array<std::vector<std::pair<Network::Request, int>>, kLanes> pending_;  // With their peers.
};

ProcessGroup::ProcessGroup(std::shared_ptr<Network> network, int rank, int size, Timeout timeout,
                           std::string node_label)
    : network_(std::move(network)),
      free_tag_(std::make_shared<int>(kLanes)),
      node_label_(std::move(node_label)),
      self_{.timeout = std::move(timeout)} {
  std::vector<int> everyone(size);
  std::iota(everyone.begin(), everyone.end(), 0);
  join(std::move(everyone), rank, 0);
}

void ProcessGroup::join(std::vector<int> members, int rank, int first_tag) {
  members_ = std::move(members);
  self_.rank = rank;
  self_.topology = Topology::one_node(static_cast<int>(members_.size()));
  channel_ = std::make_shared<Channel>(*this, first_tag);
  const std::vector<std::string> machines = all_gather(network_->machine());
  const std::vector<std::string> labels = all_gather(node_label_);
  std::map<std::pair<std::string, std::string>, int> nodes;
  neighbours_.clear();
  for (int other = 0; other < size(); ++other) {
    if (machines[other] == machines[rank]) neighbours_.push_back(other);
    self_.topology.node_of[other] =
        nodes.try_emplace({machines[other], labels[other]}, nodes.size()).first->second;
  }
}

// A rank may have used more tags than its peers, in a subgroup that they are not part of.
int ProcessGroup::reserve_tags() const {
  const int first = std::ranges::max(all_gather(*free_tag_));
  *free_tag_ = first + kLanes;
  return first;
}

ProcessGroup ProcessGroup::split(int color) const {
  if (size() == 1) return *this;
  if (!network_) fail("a group with no network cannot be split.");
  const std::vector<int> colors = all_gather(color);
  std::vector<int> members;
  for (int other = 0; other < size(); ++other) {
    if (colors[other] == color) members.push_back(members_[other]);
  }
  ProcessGroup part = *this;
  part.join(std::move(members),
            static_cast<int>(std::count(colors.begin(), colors.begin() + rank(), color)),
            reserve_tags());
  return part;
}

std::unique_ptr<Transport> ProcessGroup::make_transport() const {
  if (size() == 1) return std::make_unique<Channel>(*this, 0);
  return std::make_unique<Channel>(*this, reserve_tags(), network_->eager_limit());
}

// Every rank sends to every other, since a single hop matters most on a distant link.
void ProcessGroup::start_all_gather(ConstBytes mine, Bytes all) const {
  const auto part_of = [&](int other) { return all.subspan(other * mine.size(), mine.size()); };
  std::ranges::copy(mine, part_of(rank()).begin());
  for (int n = 1; n < size(); ++n) {
    const int peer = (rank() + n) % size();
    channel_->post(kGatherLane, std::array{Message{peer, part_of(rank())}},
                   std::array{Message{peer, part_of(peer)}});
  }
}

void ProcessGroup::finish_all_gather() const {
  if (size() > 1) channel_->wait(kGatherLane, timeout());
}

void ProcessGroup::all_gather_bytes(ConstBytes mine, Bytes all) const {
  start_all_gather(mine, all);
  finish_all_gather();
}

// A binomial tree: in each round, every rank that has the bytes passes them to one that does not.
void ProcessGroup::broadcast_bytes(Bytes bytes, int root) const {
  const int distance = (rank() - root + size()) % size();
  for (int served = 1; served < size(); served *= 2) {
    const int sender = distance % served;
    if (sender + served < size())
      send(bytes, (root + sender) % size(), (root + sender + served) % size());
  }
}

void ProcessGroup::send(Bytes bytes, int from, int to) const {
  if (from == to || (rank() != from && rank() != to)) return;
  if (rank() == from) channel_->post(kSendLane, std::array{Message{to, bytes}}, {});
  if (rank() == to) channel_->post(kSendLane, {}, std::array{Message{from, bytes}});
  channel_->wait(kSendLane, timeout());
}

std::string ProcessGroup::send(std::string text, int from, int to) const {
  size_t length = text.size();
  send(std::as_writable_bytes(std::span(&length, 1)), from, to);
  text.resize(length);
  send(std::as_writable_bytes(std::span(text)), from, to);
  return text;
}

std::vector<std::string> ProcessGroup::all_gather(const std::string& mine) const {
  const std::vector<size_t> lengths = all_gather(mine.size());
  const size_t longest = *std::max_element(lengths.begin(), lengths.end());
  std::string padded = mine;
  padded.resize(longest);
  std::string all(longest * size(), '\0');
  all_gather_bytes(std::as_bytes(std::span(padded)), std::as_writable_bytes(std::span(all)));
  std::vector<std::string> texts(size());
  for (size_t i = 0; i < texts.size(); ++i) texts[i] = all.substr(i * longest, lengths[i]);
  return texts;
}

void ProcessGroup::broadcast(std::string& text, int root) const {
  size_t length = text.size();
  broadcast(length, root);
  text.resize(length);
  broadcast_bytes(std::as_writable_bytes(std::span(text)), root);
}

}  // namespace lockstep
