#include "text/tokenizer/bpe.hpp"

#include <algorithm>
#include <functional>
#include <queue>
#include <utility>

#include <fmt/format.h>

#include "text/tokenizer/byte_spelling.hpp"
#include "text/utf8.hpp"

namespace ftune::tokenization {
namespace {

// Far beyond any model's, but it keeps a damaged id from taking all memory.
constexpr std::uint64_t largest_id = 4'000'000;

std::uint64_t pair_key(TokenId left, TokenId right) {
  return static_cast<std::uint64_t>(left) << 32 | static_cast<std::uint32_t>(right);
}

}  // namespace

// A node of the linked list in which a word's tokens merge. The first is never removed.
struct Bpe::Symbol {
  static constexpr TokenId removed = -1;

  TokenId id;
  Span span;
  std::size_t previous;
  std::size_t next;
};

Bpe::Bpe(const Setting& model, const Setting& options, Tables tables)
    : ids_(tables.vocabulary.size()),
      merges_(tables.merges.size()),
      fuse_unknown_(options["fuse_unk"].flag_or(false)),
      ignore_merges_(options["ignore_merges"].flag_or(false)) {
  // The oldest files give no type, but only BPE has merges.
  if (model["type"].string_or(model["merges"] ? "BPE" : "") != "BPE") {
    model["type"].unsupported("BPE");
  }
  if (options["dropout"] && options["dropout"].number() != 0)
    options["dropout"].unsupported("null");
  for (const char* affix : {"continuing_subword_prefix", "end_of_word_suffix"}) {
    if (!options[affix].string_or("").empty()) options[affix].unsupported("null");
  }

  read_vocabulary(model["vocab"], tables);
  read_merges(model["merges"], tables);
  whole_ = std::vector<std::atomic<bool>>(size());

  if (const Setting unknown = options["unk_token"]) {
    unknown_ = find(unknown.string());
    if (!unknown_) unknown.broken(fmt::format("\"{}\" is not in model.vocab", unknown.string()));
  }
  if (options["byte_fallback"].flag_or(false)) {
    for (std::size_t byte = 0; byte < fallback_.size(); ++byte) {
      fallback_[byte] = find(fallback_token(static_cast<char>(byte)));
    }
  }
}

void Bpe::read_vocabulary(const Setting& place, Tables& tables) {
  if (tables.vocabulary.empty()) place.broken("holds no tokens");
  const auto& [last, last_id] =
      *std::ranges::max_element(tables.vocabulary, {}, [](auto& entry) { return entry.second; });
  if (last_id > largest_id) {
    place[last].broken(fmt::format("is {}; expected an id up to {}", last_id, largest_id));
  }

  pieces_.resize(last_id + 1);
  for (auto& [piece, id] : tables.vocabulary) {
    if (!pieces_[id].empty()) {
      place[piece].broken(fmt::format("has the id of \"{}\", {}", pieces_[id], id));
    }
    pieces_[id] = std::move(piece);
    ids_.set(pieces_[id], static_cast<TokenId>(id));
  }
}

void Bpe::read_merges(const Setting& place, const Tables& tables) {
  if (!place || !place.items().empty()) place.broken("is not a list of pairs of tokens");
  std::uint32_t rank = 0;
  const auto id_of = [&](std::string_view piece) {
    if (const auto id = find(piece)) return *id;
    place.broken(fmt::format("needs \"{}\" at index {}, but model.vocab lacks it", piece, rank));
  };
  for (const auto& [left, right] : tables.merges) {
    const std::uint64_t key = pair_key(id_of(left), id_of(right));
    merges_.set(key, {rank, id_of(left + right)});
    ++rank;
  }
}

std::optional<TokenId> Bpe::find(std::string_view piece) const {
  const TokenId* id = ids_.find(piece);
  return id == nullptr ? std::nullopt : std::optional(*id);
}

std::string_view Bpe::piece(TokenId id) const {
  if (id < 0 || std::cmp_greater_equal(id, size())) return {};
  return pieces_[id];
}

void Bpe::encode(std::string_view word, const std::function<void(TokenId, Span)>& emit) const {
  const std::optional<TokenId> id = find(word);
  if (id && (ignore_merges_ || whole_[*id].load(std::memory_order_relaxed))) {
    emit(*id, {0, word.size()});
    return;
  }

  std::vector<Symbol> symbols = characters(word);
  merge(symbols);
  for (std::size_t index = 0; index < symbols.size(); index = symbols[index].next) {
    emit(symbols[index].id, symbols[index].span);
  }
  if (id && !symbols.empty() && symbols[0].next == symbols.size() && symbols[0].id == *id) {
    whole_[*id].store(true, std::memory_order_relaxed);
  }
}

std::vector<Bpe::Symbol> Bpe::characters(std::string_view word) const {
  std::vector<Symbol> symbols;
  symbols.reserve(word.size());
  const auto add = [&](TokenId id, Span span) {
    symbols.push_back({id, span, symbols.size() - 1, symbols.size() + 1});
  };
  const auto fallback = [&](unsigned char byte) { return fallback_[byte]; };

  std::optional<std::size_t> unknown_end;
  for (std::size_t offset = 0; offset < word.size();) {
    const std::string_view character = word.substr(offset, utf8::at(word, offset).size);
    const Span span{offset, offset + character.size()};
    if (const auto id = find(character)) {
      add(*id, span);
    } else if (std::ranges::all_of(character,
                                   [&](char byte) { return fallback(byte).has_value(); })) {
      for (const char byte : character) add(fallback(byte).value(), span);
    } else if (unknown_) {
      if (fuse_unknown_ && unknown_end == offset) {
        symbols.back().span.end = span.end;
      } else {
        add(*unknown_, span);
      }
      unknown_end = span.end;
    }
    offset = span.end;
  }
  return symbols;
}

// Merges the pair of lowest rank, leftmost first, until none is left. With a heap, a word of n
// characters takes n log n; SentencePiece-style tokenizers treat a whole text as one word.
void Bpe::merge(std::vector<Symbol>& symbols) const {
  struct Candidate {
    std::uint32_t rank;
    std::size_t left;
    std::uint64_t pair;
    TokenId result;

    bool operator>(const Candidate& other) const {
      return rank != other.rank ? rank > other.rank : left > other.left;
    }
  };
  std::vector<Candidate> storage;
  storage.reserve(symbols.size());
  std::priority_queue candidates(std::greater<>(), std::move(storage));

  const auto pair_at = [&](std::size_t left) -> std::optional<std::uint64_t> {
    const Symbol& symbol = symbols[left];
    if (symbol.id == Symbol::removed || symbol.next == symbols.size()) return std::nullopt;
    return pair_key(symbol.id, symbols[symbol.next].id);
  };
  const auto consider = [&](std::size_t left) {
    const auto pair = pair_at(left);
    if (!pair) return;
    if (const Merge* found = merges_.find(*pair)) {
      candidates.push({found->rank, left, *pair, found->result});
    }
  };

  for (std::size_t left = 0; left < symbols.size(); ++left) consider(left);
  while (!candidates.empty()) {
    const Candidate best = candidates.top();
    candidates.pop();
    if (pair_at(best.left) != best.pair) continue;  // One of the two has merged since.

    Symbol& left = symbols[best.left];
    Symbol& right = symbols[left.next];
    left = {best.result, {left.span.begin, right.span.end}, left.previous, right.next};
    right.id = Symbol::removed;
    if (left.next < symbols.size()) symbols[left.next].previous = best.left;
    if (best.left > 0) consider(left.previous);
    consider(best.left);
  }
}

}  // namespace ftune::tokenization
