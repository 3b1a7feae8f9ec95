#include "src/job/datagrams.h"

#include <ifaddrs.h>
#include <linux/errqueue.h>
#include <net/if.h>
#include <poll.h>
#include <sys/socket.h>

#include <array>
#include <cerrno>
#include <cmath>
#include <cstring>

namespace lockstep {

DatagramSocket::DatagramSocket(bool only_this_host)
    : socket_(socket(AF_INET, SOCK_DGRAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0)) {
  Address own{AF_INET, 0, {htonl(only_this_host ? INADDR_LOOPBACK : INADDR_ANY)}};
  socklen_t length = sizeof own;
  auto* address = reinterpret_cast<sockaddr*>(&own);
  if (socket_.get() < 0 || bind(socket_.get(), address, length) != 0 ||
      getsockname(socket_.get(), address, &length) != 0)
    return;
  port_ = own.sin_port;
  const int on = 1;
  setsockopt(socket_.get(), IPPROTO_IP, IP_RECVERR, &on, sizeof on);
}

DatagramSocket::Address DatagramSocket::on_loopback() const {
  return {AF_INET, port_, {htonl(INADDR_LOOPBACK)}};
}

std::vector<DatagramSocket::Address> DatagramSocket::on_networks() const {
  std::vector<Address> addresses;
  ifaddrs* first = nullptr;
  if (port_ == 0 || getifaddrs(&first) != 0) return addresses;
  for (const ifaddrs* link = first; link != nullptr; link = link->ifa_next) {
    if (link->ifa_addr != nullptr && link->ifa_addr->sa_family == AF_INET &&
        (link->ifa_flags & (IFF_UP | IFF_LOOPBACK)) == IFF_UP)
      addresses.push_back(
          {AF_INET, port_, reinterpret_cast<const Address*>(link->ifa_addr)->sin_addr});
  }
  freeifaddrs(first);
  return addresses;
}

// A call that reports the bounce of an earlier datagram does not send its own.
void DatagramSocket::send(const Address& to, std::string_view bytes) const {
  for (int attempt = 0; attempt < 2; ++attempt) {
    if (sendto(socket_.get(), bytes.data(), bytes.size(), MSG_NOSIGNAL,
               reinterpret_cast<const sockaddr*>(&to), sizeof to) >= 0)
      return;
  }
}

std::optional<DatagramSocket::Datagram> DatagramSocket::receive() const {
  for (const int queue : {0, 0, int{MSG_ERRQUEUE}}) {  // The first call may only report a bounce.
    Datagram datagram{std::string(2048, '\0')};
    alignas(cmsghdr) std::array<char, 256> control{};
    iovec buffer{datagram.bytes.data(), datagram.bytes.size()};
    msghdr message{&datagram.peer, sizeof datagram.peer, &buffer, 1,
                   control.data(), control.size()};
    const ssize_t length = recvmsg(socket_.get(), &message, queue);
    if (length < 0) continue;
    datagram.bytes.resize(length);
    if (queue == 0) return datagram;
    sock_extended_err error{};
    if (const cmsghdr* header = CMSG_FIRSTHDR(&message))
      std::memcpy(&error, CMSG_DATA(header), sizeof error);
    return Datagram{"", datagram.peer, error.ee_errno == ECONNREFUSED};
  }
  return {};
}

void DatagramSocket::wait(double seconds) const {
  pollfd watched{socket_.get(), POLLIN, 0};
  poll(&watched, 1, static_cast<int>(std::ceil(1000 * std::max(0.0, seconds))));
}

void DatagramSocket::wake() const { send(on_loopback(), ""); }

}  // namespace lockstep
