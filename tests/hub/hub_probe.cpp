// hub_probe NAME REVISION (config | tokenizer | all)...
// Locates the model once for each of the last words, and prints its folder.
#include <iostream>
#include <map>
#include <string>
#include <vector>

#include "hub/hub.hpp"
#include "support/error.hpp"

int main(int count, char** arguments) {
  using ftune::ModelFiles;
  const std::vector<std::string> words(arguments + 1, arguments + count);
  const std::map<std::string, ModelFiles> levels{{"config", ModelFiles::config},
                                                 {"tokenizer", ModelFiles::tokenizer},
                                                 {"all", ModelFiles::all}};
  try {
    for (std::size_t i = 2; i < words.size(); ++i) {
      std::cout << ftune::locate_model(words[0], words[1], levels.at(words[i])).string() << '\n';
    }
  } catch (const ftune::InputError& error) {
    std::cerr << error.what() << '\n';
    return 2;
  } catch (const ftune::Error& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
