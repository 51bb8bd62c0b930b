// Fits a long chat by leaving out its oldest exchanges, each of which begins with a user's message.
#pragma once

#include <cstdint>

#include "data/chat_encoder.hpp"

namespace ftune {

// Keeps the leading system messages, and as many of the latest exchanges as fit, but at least one.
// Messages after the last reply are left out too: nothing is learnt from them.
EncodedRow encode_latest_exchanges(const ChatEncoder& encoder, Chat chat, std::int64_t max_length);

}  // namespace ftune
