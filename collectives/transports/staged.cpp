#include "collectives/transports/staged.h"

#include <deque>
#include <utility>
#include <vector>

#include "ops/buffer.h"

namespace lockstep {
namespace {

class StagedTransport : public Transport {
 public:
  StagedTransport(std::unique_ptr<Transport> inner, Device& device, Stream& stream)
      : inner_(std::move(inner)), device_(device), stream_(stream) {}

  void post(int number, std::span<const Message> sends,
            std::span<const Message> receives) override {
    while (number >= std::ssize(lanes_)) lanes_.push_back({.ready = device_.make_event()});
    Lane& lane = lanes_[number];
    lane.sends.assign(sends.begin(), sends.end());
    lane.receives.assign(receives.begin(), receives.end());
    lane.targets = lane.receives;
    stage(lane, sends);
    // This also follows the copies of what the lane received last, so its memory is free again.
    stream_.record(*lane.ready);
    lane.posted = false;
  }

  bool complete(int number) override {
    Lane& lane = lanes_[number];
    if (!lane.posted) {
      if (!lane.ready->reached()) return false;
      inner_->post(number, lane.sends, lane.receives);
      lane.posted = true;
    }
    if (!inner_->complete(number)) return false;
    for (size_t i = 0; i < lane.targets.size(); ++i) {
      stream_.run(ops::Copy{lane.receives[i].bytes, lane.targets[i].bytes});
    }
    return true;
  }

 private:
  struct Lane {
    std::unique_ptr<Event> ready;
    HostBuffer<std::byte> pinned;
    std::vector<Message> sends;  // These two as the inner transport gets them.
    std::vector<Message> receives;
    std::vector<Message> targets;
    bool posted = false;
  };

  void stage(Lane& lane, std::span<const Message> sources) {
    Index needed = 0;
    for (const auto* messages : {&lane.sends, &lane.receives}) {
      for (const Message& message : *messages) needed += std::ssize(message.bytes);
    }
    if (lane.pinned.size() < needed) {
      stream_.synchronize();
      lane.pinned = HostBuffer<std::byte>(device_, needed);
    }
    Bytes available = lane.pinned.span();
    const auto take = [&](size_t size) {
      return std::exchange(available, available.subspan(size)).first(size);
    };
    for (size_t i = 0; i < sources.size(); ++i) {
      const Bytes source = sources[i].bytes;
      const bool repeats = i > 0 && source.data() == sources[i - 1].bytes.data() &&
                           source.size() == sources[i - 1].bytes.size();
      lane.sends[i].bytes = repeats ? lane.sends[i - 1].bytes : take(source.size());
      if (!repeats) stream_.run(ops::Copy{source, lane.sends[i].bytes});
    }
    for (Message& receive : lane.receives) receive.bytes = take(receive.bytes.size());
  }

  std::unique_ptr<Transport> inner_;
  Device& device_;
  Stream& stream_;
  std::deque<Lane> lanes_;
};

}  // namespace

std::unique_ptr<Transport> make_staged_transport(std::unique_ptr<Transport> inner, Device& device,
                                                 Stream& stream) {
  return std::make_unique<StagedTransport>(std::move(inner), device, stream);
}

}  // namespace lockstep
