// An event file is a row of TFRecords, each an Event of TensorFlow's event.proto.
#include "src/monitor/tensorboard.h"

#include <fcntl.h>

#include <bit>
#include <boost/crc.hpp>
#include <chrono>
#include <utility>

#include "ops/base/error.h"
#include "ops/base/text.h"
#include "src/checkpoint/run_folder.h"

namespace lockstep {
namespace {

template <class T>
std::string little_endian(T bits) {
  std::string bytes;
  for (size_t i = 0; i < sizeof(T); ++i) bytes += static_cast<char>(bits >> 8 * i);
  return bytes;
}

std::string varint(std::uint64_t number) {
  std::string bytes;
  for (; number >= 0x80; number >>= 7) bytes += static_cast<char>(number | 0x80);
  return bytes + static_cast<char>(number);
}

enum WireType { kVarint = 0, kEightBytes = 1, kCounted = 2, kFourBytes = 5 };

std::string field(int number, WireType type, const std::string& bytes) {
  return varint(number << 3 | type) + (type == kCounted ? varint(bytes.size()) : "") + bytes;
}

std::string with_checksum(const std::string& bytes) {
  boost::crc_optimal<32, 0x1edc6f41, 0xffffffff, 0xffffffff, true, true> castagnoli;
  castagnoli.process_bytes(bytes.data(), bytes.size());
  return bytes + little_endian(std::rotr<std::uint32_t>(castagnoli.checksum(), 15) + 0xa282ead8U);
}

double unix_seconds() {
  return std::chrono::duration<double>(std::chrono::system_clock::now().time_since_epoch()).count();
}

}  // namespace

void TensorBoardLog::add_event(Index step, const std::string& what) {
  const std::string event =
      field(1, kEightBytes, little_endian(std::bit_cast<std::uint64_t>(unix_seconds()))) +
      field(2, kVarint, varint(step)) + what;
  pending_ += with_checksum(little_endian<std::uint64_t>(event.size())) + with_checksum(event);
}

void TensorBoardLog::add(Index step, const std::string& tag, double value) {
  if (!file_ && pending_.empty()) {
    add_event(0, field(3, kCounted, "brain.Event:2"));
    add_event(steps_done_ + 1,
              field(7, kCounted, field(1, kVarint, varint(1))));  // SessionLog.START
  }
  const std::string scalar =
      field(1, kCounted, tag) +
      field(2, kFourBytes, little_endian(std::bit_cast<std::uint32_t>(static_cast<float>(value))));
  add_event(step, field(5, kCounted, field(1, kCounted, scalar)));
}

void TensorBoardLog::flush() {
  if (pending_.empty()) return;
  if (!file_) {
    // TensorBoard reads the files by name, and the clock of an earlier start's host may be ahead.
    const std::string prefix = "events.out.tfevents.";
    double time = unix_seconds();
    for (const std::string& name : files_in(folder_)) {
      if (name.starts_with(prefix))
        time = std::max(time, std::strtod(&name[prefix.size()], nullptr) + 0.001);
    }
    path_ = folder_ / fmt::format("{}{:.6f}.lockstep", prefix, time);
    file_.emplace(open(path_.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666));
    if (file_->get() < 0) fail("cannot write {}: {}.", path_.string(), last_system_error());
  }
  io::write_all(*file_, std::exchange(pending_, {}), path_);
}

}  // namespace lockstep
