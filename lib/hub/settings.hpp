#pragma once

#include <chrono>
#include <string>

#include "support/files.hpp"

namespace ftune::hub {

// What the environment says, in the variables that Hugging Face's libraries read.
struct Settings {
  Path cache;
  std::string endpoint;          // With no slash at the end.
  std::string token;             // Empty if there is none.
  std::string token_source;      // The variable or file that gave it, for messages.
  std::string offline_variable;  // The one that forbids the network, if any does.
  std::string certificates;      // A file of trusted authorities; empty for the system's.
  // How long the server may stay silent.
  std::chrono::seconds metadata_timeout;
  std::chrono::seconds download_timeout;
};

Settings read_settings();

}  // namespace ftune::hub
