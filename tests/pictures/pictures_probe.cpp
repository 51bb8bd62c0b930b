// Writes each FILE's values to FILE.raw, and prints a line of JSON: its sizes, or its error.
//
//   pictures_probe pixels FILE...                         bytes of RGB
//   pictures_probe patches MODEL PROCESSOR_ARGS FILE...   float32, as the vision tower gets them
//
// Or it prints M-RoPE's positions, for TOKENS tokens with each FILE's placeholders from FIRST on.
//
//   pictures_probe positions MODEL TOKENS (FIRST FILE)...
#include <fstream>
#include <iostream>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "model/vision/patches.hpp"
#include "pictures/decode.hpp"
#include "support/error.hpp"
#include "support/json.hpp"
#include "tensor/batch.hpp"
#include "tensor/picture_views.hpp"

namespace ftune {
namespace {

Json write_pixels(const std::string& bytes, std::ostream& out) {
  const PictureSize checked = check_picture(bytes);
  const Pixels pixels = decode_picture(bytes);
  if (pixels.size != checked) throw Error("the check and the decoder give different sizes");
  out.write(reinterpret_cast<const char*>(pixels.rgb.data()), std::ssize(pixels.rgb));
  return {{"height", checked.height}, {"width", checked.width}};
}

Json write_patches(const std::string& bytes, const PictureProcessor& processor, std::ostream& out) {
  const vision::Patcher patcher(processor, /*centres_pixels=*/false, at::TensorOptions(at::kFloat));
  Json grids = Json::array();
  for (const Pixels& view : views_of(decode_picture(bytes), processor)) {
    const vision::Grid grid{view.size.height / processor.patch, view.size.width / processor.patch,
                            processor.merge, processor.order == PatchOrder::merged};
    const Tensor patches = patcher.new_patches(grid.patches());
    patcher.cut(&view, grid, patches);
    out.write(static_cast<const char*>(patches.data_ptr()),
              static_cast<std::streamsize>(patches.nbytes()));
    grids.push_back(Json::array({grid.rows, grid.columns}));
  }
  return {{"grids", grids}};
}

void print_positions(std::span<const std::string> words) {
  const PictureProcessor processor = read_picture_processor(words[1]).value();
  Example example;
  example.ids.resize(std::stoi(words[2]));
  example.is_target.resize(example.ids.size(), 1);
  example.is_target.front() = 0;
  for (std::size_t i = 3; i < words.size(); i += 2) {
    Picture& picture = example.pictures.emplace_back();
    picture.digest = words[i + 1];
    picture.views = processor.layout(check_picture(read_file(words[i + 1]))).views;
    picture.views.front().first_token = std::stoi(words[i]);
  }
  const Tensor positions = pack(std::span(&example, 1), at::kCPU).pictures.grid_positions;
  const auto* const first = positions.data_ptr<std::int64_t>();
  std::cout << Json(std::vector<std::int64_t>(first, first + positions.numel())) << '\n';
}

void run(std::span<const std::string> words) {
  if (words.front() == "positions") return print_positions(words);
  std::optional<PictureProcessor> processor;
  if (words.front() == "patches") processor = read_picture_processor(words[1], words[2]).value();
  for (const std::string& file : words.subspan(processor ? 3 : 1)) {
    std::ofstream out(file + ".raw");
    try {
      const std::string bytes = read_file(file);
      std::cout << (processor ? write_patches(bytes, *processor, out) : write_pixels(bytes, out));
    } catch (const InputError& error) {
      std::cout << Json{{"error", error.what()}};
    }
    std::cout << '\n';
  }
}

}  // namespace
}  // namespace ftune

int main(int count, char** words) {
  try {
    ftune::run(std::vector<std::string>(words + 1, words + count));
  } catch (const ftune::InputError& error) {
    std::cerr << error.what() << '\n';
    return 2;
  } catch (const std::exception& failure) {
    std::cerr << failure.what() << '\n';
    return 1;
  }
}
