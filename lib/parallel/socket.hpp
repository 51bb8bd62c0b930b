// The little TCP that ranks need besides their collectives. Failures are thrown as Error.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "support/descriptor.hpp"

namespace ftune::socket {

inline constexpr const char* kLoopback = "127.0.0.1";

// On loopback alone if that is `host`, and else on every address. Port 0 takes any that is free.
Descriptor listen(const std::string& host, std::uint16_t port);

// Both make a connection that breaks within half a minute of its other host's going silent.
Descriptor accept(const Descriptor& listener, int seconds);
Descriptor connect(const std::string& host, std::uint16_t port);

// This end's.
std::string address_of(const Descriptor& socket);
std::uint16_t port_of(const Descriptor& socket);

// A broken connection takes nothing, and gives what it has.
void send(const Descriptor& socket, std::string_view text);
// Up to the next zero byte, which `send` ends each text with.
std::string receive(const Descriptor& socket);

}  // namespace ftune::socket
