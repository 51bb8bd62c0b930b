// From a value in a row to a picture that is known to be whole.
#pragma once

#include <string>

#include "pictures/processor.hpp"
#include "support/files.hpp"
#include "support/json.hpp"
#include "support/picture.hpp"

namespace ftune {

// `value` is a path from the folder of `data_file`, a data: URL, base64, or an object that holds
// one of those or Parquet's bytes. The picture is decoded, to be sure of it, and has no views yet.
// Throws InputError; `place` names the value.
Picture read_picture(const Json& value, const std::string& place, const Path& data_file,
                     const PictureProcessor& processor);

}  // namespace ftune
