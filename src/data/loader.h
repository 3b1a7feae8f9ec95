#pragma once

#include <array>
#include <future>

#include "ops/upload.h"
#include "src/data/dataset.h"

namespace lockstep {

// Builds batches in host memory and copies them to the device on its own stream. It is double
// buffered: one slot fills while the other is in use. With a GPU or with pictures to decode,
// background threads fill it. uint8 images are converted on a GPU.
class Loader {
 public:
  Loader(Device& device, Stream& compute, const Task& task, Index most_samples);

  static double bytes_needed(const Task& task, Index most_samples);

  // Starts background threads on the batch that is likely to be fetched next, which may be empty.
  // Until the next call to the loader, nothing else may use the data set.
  void read_ahead(const Selection& selection);
  // Like read_ahead, but also waits for those threads and starts the copy to the device.
  void prefetch(const Selection& selection);

  // The batch is valid for work that is queued on the compute stream before the next fetch.
  Batch fetch(const Selection& selection);

  int threads = 1;

 private:
  template <class T>
  struct Staged {
    Staged() = default;
    Staged(Device& device, Index size);
    std::span<const T> first(Index count) const;
    void upload(Stream& stream, Index count) const;

    HostBuffer<T> host;
    Buffer<T> on_device;  // Empty where the device is the host.
  };

  struct Slot {
    Selection holds;
    Staged<float> inputs;  // Its host buffer also stages uint8 images.
    Buffer<std::uint8_t> bytes;
    std::vector<Index> ids;
    std::vector<Range> segments;
    Staged<Index> labels;
    Staged<float> targets;
    std::unique_ptr<Event> uploaded;
    std::unique_ptr<Event> consumed;
    std::vector<std::future<void>> readers;  // Not empty until the copy has been started.
  };

  std::span<std::uint8_t> bytes_on_host(const Slot& slot) const;
  // How many ids or labels a slot holds, if a whole sample has so many.
  static Index tokens_in(const Slot& slot, Index of_a_sample);

  bool on_host_;
  Stream& compute_;
  std::unique_ptr<Stream> uploads_;
  Index input_size_;  // Either this or id_size_ is 0.
  Index id_size_;
  Index label_size_;  // Either this or target_size_ is 0.
  Index target_size_;
  Upload<float> normalization_memory_;
  ConstTensor normalization_;  // (2, channels): means and 1 / deviations. May be empty.
  std::array<Slot, 2> slots_;
  size_t in_use_ = 0;
};

}  // namespace lockstep
