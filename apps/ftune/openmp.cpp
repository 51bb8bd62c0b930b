// By default an OpenMP thread that waits spins for milliseconds. If other programs want the cores,
// it spins while the thread that it waits for has none, and training is twenty times slower.
//
// libgomp has no call to change that. It reads the environment while it is being loaded, before any
// code of ours could set a variable. So the program answers that one `getenv` itself. The
// environment stays as the user made it, also for child processes.
#include <cstdlib>
#include <string_view>

extern "C" __attribute__((visibility("default"))) char* getenv(const char* name) noexcept {
  // Some tens of microseconds, which bridge the gap between two ops on an idle machine.
  static char spins[] = "1000";
  char* const value = secure_getenv(name);
  const bool is_ours_to_choose = value == nullptr && std::string_view(name) == "GOMP_SPINCOUNT" &&
                                 secure_getenv("OMP_WAIT_POLICY") == nullptr;
  return is_ours_to_choose ? spins : value;
}
