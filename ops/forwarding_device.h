#pragma once

#include "ops/device.h"

namespace lockstep {

// A base for devices that change a little about another one.
class ForwardingDevice : public Device {
 public:
  explicit ForwardingDevice(std::unique_ptr<Device> inner) : inner_(std::move(inner)) {}

  std::string kind() const override { return inner_->kind(); }
  std::string model() const override { return inner_->model(); }
  std::string description() const override { return inner_->description(); }
  bool is_host() const override { return inner_->is_host(); }
  bool multiplies_bf16() const override { return inner_->multiplies_bf16(); }
  Index available_bytes() const override { return inner_->available_bytes(); }
  std::unique_ptr<Stream> make_stream(Urgency urgency) override {
    return inner_->make_stream(urgency);
  }
  std::unique_ptr<Event> make_event() override { return inner_->make_event(); }
  void check_while_waiting(const std::function<void()>& check) override {
    inner_->check_while_waiting(check);
  }
  void* allocate(Index bytes, Memory memory) override { return inner_->allocate(bytes, memory); }
  void release(void* pointer, Memory memory) noexcept override { inner_->release(pointer, memory); }

 private:
  std::unique_ptr<Device> inner_;
};

}  // namespace lockstep
