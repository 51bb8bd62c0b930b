// What of a message is not to be learnt, in each of the ways that other tools say it. Functions
// throw InputError for a mask that can't be honoured; `place` names the value in messages.
#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "support/json.hpp"
#include "text/span.hpp"

namespace ftune {

// Whether a message or a part of one is to be learnt, by its `weight`, `loss`, `train` and the
// like. Refuses any other key that looks like a mask.
bool read_is_learnt(Json& object, const std::string& place);

// Reads a message's own masks, once its content is a string. One that leaves nothing to learn gets
// a `weight` of 0.
void read_masks(Json& message, const std::string& place);

// Whether it is a reply whose `weight` isn't 0.
bool is_trained_on(const Json& message);
// Whether it is a reply of which anything is masked.
bool is_masked_reply(const Json& message);

// The bytes of a reply's "content" or "reasoning_content" that are context. They are kept in the
// message, so that they move with it.
void mask(Json& message, const std::string& field, Span bytes);
std::vector<Span> masked_bytes(const Json& message, const std::string& field);
bool has_masked_bytes(const Json& message);

// How many bytes of a reply's content belong to the prompt, which the model is to continue.
void set_begun_size(Json& message, std::size_t size);
std::optional<std::size_t> begun_size(const Json& message);

}  // namespace ftune
