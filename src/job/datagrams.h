#pragma once

#include <netinet/in.h>

#include <optional>
#include <vector>

#include "io/file.h"

namespace lockstep {

// A UDP socket on a free port. Sending never blocks, and never fails aloud.
class DatagramSocket {
 public:
  using Address = sockaddr_in;

  struct Datagram {
    std::string bytes;
    Address peer{};
    bool bounced = false;  // It is one of our own, and nothing listens at `peer` any more.
  };

  explicit DatagramSocket(bool only_this_host);

  Address on_loopback() const;
  std::vector<Address> on_networks() const;  // Empty if the socket could not be opened.

  void send(const Address& to, std::string_view bytes) const;
  std::optional<Datagram> receive() const;
  void wait(double seconds) const;  // Until there is something to receive, or `wake` was called.
  void wake() const;

 private:
  io::Descriptor socket_;
  in_port_t port_ = 0;
};

}  // namespace lockstep
