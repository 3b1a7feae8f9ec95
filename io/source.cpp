#include "io/source.h"

#include <zlib.h>

#include <algorithm>

#include "ops/base/error.h"
#include "ops/base/machine.h"
#include "ops/base/text.h"

namespace lockstep::io {
namespace {

constexpr std::string_view kGzipMagic = "\x1f\x8b";
constexpr Index kBestDeflateRatio = 1032;
constexpr Index kLargestZlibCall = Index{1} << 30;

}  // namespace

void check_expansion(const std::string& name, Index packed, Index unpacked) {
  constexpr Index kHarmless = Index{32} << 20;
  constexpr Index kLargestRatio = 250;
  if (unpacked <= kHarmless || unpacked / kLargestRatio <= packed) return;
  refuse(
      "{} unpacks from {} to {}, past the limit of {} times its size: it may be a compression "
      "bomb. If it is real data, store it unpacked.",
      name, format_bytes(static_cast<double>(packed)), format_bytes(static_cast<double>(unpacked)),
      kLargestRatio);
}

Source::Source(std::string name, Mapping contents)
    : name_(std::move(name)), file_(std::move(contents)) {
  if (!file_.text().starts_with(kGzipMagic)) return;
  inflater_.reset(new z_stream{}, [](z_stream* stream) {
    inflateEnd(stream);
    delete stream;
  });
  if (inflateInit2(inflater_.get(), 16 + MAX_WBITS) != Z_OK) throw std::bad_alloc();
}

Index Source::inflate_into(Bytes target) {
  Index filled = 0;
  while (filled < std::ssize(target)) {
    if (member_ended_) {  // pigz and bgzip write several members; tape archives pad with zeros.
      if (!file_.text().substr(position_).starts_with(kGzipMagic)) break;
      inflateReset(inflater_.get());
    }
    const Index offered = std::min(kLargestZlibCall, std::ssize(file_.bytes()) - position_);
    const Index available = std::min(kLargestZlibCall, std::ssize(target) - filled);
    inflater_->next_in = reinterpret_cast<Bytef*>(file_.bytes().data() + position_);
    inflater_->avail_in = offered;
    inflater_->next_out = reinterpret_cast<Bytef*>(&target[filled]);
    inflater_->avail_out = available;
    const int status = inflate(inflater_.get(), Z_NO_FLUSH);
    if (status == Z_BUF_ERROR) refuse("{} is truncated: its gzip data ends early.", name_);
    if (status != Z_OK && status != Z_STREAM_END) {
      refuse("{} is a damaged gzip file: {}.", name_,
             inflater_->msg != nullptr ? inflater_->msg : zError(status));
    }
    position_ += offered - inflater_->avail_in;
    filled += available - inflater_->avail_out;
    member_ended_ = status == Z_STREAM_END;
  }
  return filled;
}

std::string Source::peek(Index count) {
  if (!inflater_) return std::string(file_.text().substr(position_, count));
  if (const Index held = std::ssize(unpacked_); held < count) {
    unpacked_.resize(count);
    unpacked_.resize(held +
                     inflate_into(std::as_writable_bytes(std::span(unpacked_)).subspan(held)));
  }
  return unpacked_.substr(0, count);
}

std::string Source::read_header(Index count) {
  std::string header = peek(count);
  if (std::ssize(header) < count) refuse("{} is truncated: it ends inside its header.", name_);
  if (inflater_) {
    unpacked_.erase(0, count);
  } else {
    position_ += count;
  }
  return header;
}

std::string Source::read_some(Index count) {
  const Index start = position_;
  std::string piece = inflater_ ? peek(count) : std::string(file_.text().substr(position_, count));
  if (inflater_) {
    unpacked_.erase(0, piece.size());
    check_expansion(name_, position_, inflated_ += std::ssize(piece));
  } else {
    position_ += std::ssize(piece);
  }
  file_.forget({start, position_});
  return piece;
}

void Source::refuse_size(Index claimed, const std::string& held) const {
  refuse("{} is truncated or damaged: its header claims {} bytes of values, but it holds {}.",
         name_, with_commas(claimed), held);
}

Source::Body Source::read_body(Index claimed) {
  if (!inflater_) {
    const ConstBytes rest = file_.bytes().subspan(position_);
    if (std::ssize(rest) != claimed) refuse_size(claimed, with_commas(std::ssize(rest)));
    return {std::move(file_), rest};
  }
  const Index most = kBestDeflateRatio * std::ssize(file_.bytes());
  if (claimed > most) refuse_size(claimed, "at most " + with_commas(most));
  check_expansion(name_, std::ssize(file_.bytes()), claimed);
  if (claimed > available_host_bytes()) {
    refuse(
        "{} unpacks to {}, more than the free memory. Unpack it with gunzip: plain files are "
        "mapped, not loaded.",
        name_, format_bytes(static_cast<double>(claimed)));
  }
  if (std::ssize(unpacked_) > claimed) refuse_size(claimed, "more");
  Mapping memory = Mapping::anonymous(claimed);
  const Bytes body = memory.bytes();
  const ConstBytes peeked = std::as_bytes(std::span(unpacked_));
  std::copy(peeked.begin(), peeked.end(), body.begin());
  const Index held = std::ssize(peeked) + inflate_into(body.subspan(peeked.size()));
  if (held < claimed) refuse_size(claimed, with_commas(held));
  unpacked_.clear();
  if (!peek(1).empty()) refuse_size(claimed, "more");  // This also reaches gzip's checksum.
  return {std::move(memory), body};
}

}  // namespace lockstep::io
