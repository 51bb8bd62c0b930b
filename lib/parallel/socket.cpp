#include "parallel/socket.hpp"

#include <array>
#include <cerrno>
#include <memory>

#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/socket.h>

#include "support/error.hpp"
#include "support/files.hpp"

namespace ftune::socket {
namespace {

using Addresses = std::unique_ptr<addrinfo, decltype(&freeaddrinfo)>;

// IPv4 if the host has it, so that every rank picks the same.
Addresses resolve(const std::string& host, std::uint16_t port) {
  int status = 0;
  for (const int family : {AF_INET, AF_INET6}) {
    const addrinfo wanted{.ai_family = family, .ai_socktype = SOCK_STREAM};
    addrinfo* found = nullptr;
    status = getaddrinfo(host.c_str(), std::to_string(port).c_str(), &wanted, &found);
    if (status == 0) return {found, freeaddrinfo};
  }
  throw Error("can't find the host {}: {}. Check MASTER_ADDR", host, gai_strerror(status));
}

void set(const Descriptor& socket, int level, int option, int value) {
  setsockopt(socket.number(), level, option, &value, sizeof value);
}

// The kernel answers these probes, so a process that is only slow or stopped never misses one.
Descriptor kept_alive(Descriptor socket) {
  set(socket, SOL_SOCKET, SO_KEEPALIVE, 1);
  set(socket, IPPROTO_TCP, TCP_KEEPIDLE, 5);
  set(socket, IPPROTO_TCP, TCP_KEEPINTVL, 5);
  set(socket, IPPROTO_TCP, TCP_KEEPCNT, 5);
  return socket;
}

struct End {
  std::array<char, NI_MAXHOST> address{};
  std::array<char, NI_MAXSERV> port{};
};

End own_end(const Descriptor& socket) {
  sockaddr_storage storage{};
  auto* address = reinterpret_cast<sockaddr*>(&storage);
  socklen_t size = sizeof storage;
  End end;
  if (getsockname(socket.number(), address, &size) != 0 ||
      getnameinfo(address, size, end.address.data(), end.address.size(), end.port.data(),
                  end.port.size(), NI_NUMERICHOST | NI_NUMERICSERV) != 0)
    throw Error("can't tell a socket's address: {}", last_system_error());
  return end;
}

}  // namespace

Descriptor listen(const std::string& host, std::uint16_t port) {
  const char* everywhere = resolve(host, port)->ai_family == AF_INET ? "0.0.0.0" : "::";
  const Addresses own = resolve(host == kLoopback ? kLoopback : everywhere, port);
  Descriptor socket(::socket(own->ai_family, SOCK_STREAM | SOCK_CLOEXEC, 0));
  set(socket, SOL_SOCKET, SO_REUSEADDR, 1);
  if (bind(socket.number(), own->ai_addr, own->ai_addrlen) != 0 ||
      ::listen(socket.number(), SOMAXCONN) != 0) {
    throw Error("can't listen on port {}: {}. Set MASTER_PORT to another", port,
                last_system_error());
  }
  return socket;
}

Descriptor accept(const Descriptor& listener, int seconds) {
  pollfd waiting{listener.number(), POLLIN};
  if (TEMP_FAILURE_RETRY(poll(&waiting, 1, 1000 * seconds)) != 1)
    throw Error("not all ranks joined within {} minutes", seconds / 60);
  Descriptor socket(accept4(listener.number(), nullptr, nullptr, SOCK_CLOEXEC));
  if (socket.number() < 0) throw Error("can't let a rank join: {}", last_system_error());
  return kept_alive(std::move(socket));
}

Descriptor connect(const std::string& host, std::uint16_t port) {
  const Addresses other = resolve(host, port);
  Descriptor socket(::socket(other->ai_family, SOCK_STREAM | SOCK_CLOEXEC, 0));
  if (::connect(socket.number(), other->ai_addr, other->ai_addrlen) != 0) {
    throw Error("can't reach rank 0 at {}, port {}: {}. Ranks need all ports open between them",
                host, port, last_system_error());
  }
  return kept_alive(std::move(socket));
}

std::string address_of(const Descriptor& socket) { return own_end(socket).address.data(); }

std::uint16_t port_of(const Descriptor& socket) {
  return static_cast<std::uint16_t>(std::stoi(own_end(socket).port.data()));
}

void send(const Descriptor& socket, std::string_view text) {
  const std::string ended(text);
  TEMP_FAILURE_RETRY(::send(socket.number(), ended.c_str(), ended.size() + 1, MSG_NOSIGNAL));
}

std::string receive(const Descriptor& socket) {
  constexpr std::size_t kLongest = 1 << 20;
  std::string text;
  char next = 0;
  while (text.size() < kLongest && TEMP_FAILURE_RETRY(recv(socket.number(), &next, 1, 0)) == 1 &&
         next != 0)
    text += next;
  return text;
}

}  // namespace ftune::socket
