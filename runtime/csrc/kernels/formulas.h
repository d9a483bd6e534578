// Reads a bundle's text, whose integers may depend on sizes that each call gives anew.
#pragma once

#include <charconv>
#include <string_view>

#include "kernel.h"

namespace tilegrad {

// Postfix, with commas between the terms: "$0,1,+,2,/" is half of unknown 0, rounded up.
class Formula {
 public:
  explicit Formula(std::string_view text) {
    for (size_t at = 0, depth = 0; at <= text.size();) {
      const std::string_view term = text.substr(at, text.find(',', at) - at);
      at += term.size() + 1;
      if (term == "+" || term == "*" || term == "/") {
        require(depth-- >= 2, "a formula is malformed");
        terms_.push_back({term[0], 0});
      } else {
        const bool is_unknown = term.substr(0, 1) == "$";
        terms_.push_back({is_unknown ? '$' : '#', number_in(term.substr(is_unknown))});
        require(++depth <= kDeepest, "a formula is too deep");
      }
    }
  }

  static Index number_in(std::string_view text) {
    Index number = 0;
    const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
    require(error == std::errc() && end == text.data() + text.size(), "a number is malformed");
    return number;
  }

  bool is_fixed() const { return terms_.size() == 1 && terms_[0].sign == '#'; }

  Index operator()(const Shape& unknowns) const {
    Index stack[kDeepest], *top = stack;
    for (const auto& [sign, number] : terms_) {
      if (sign == '#' || sign == '$') {
        *top++ = sign == '#' ? number : unknowns.at(number);
        continue;
      }
      const Index b = *--top, a = top[-1];
      if (sign == '*') top[-1] = times(a, b);
      if (sign == '+' && __builtin_add_overflow(a, b, &top[-1])) throw std::bad_alloc();
      if (sign == '/') top[-1] = b ? a / b - (a % b && (a < 0) != (b < 0)) : 0;
    }
    return top[-1];
  }

  // No memory holds a size that overflows.
  static Index times(Index a, Index b) {
    Index result;
    if (__builtin_mul_overflow(a, b, &result)) throw std::bad_alloc();
    return result;
  }

 private:
  static constexpr size_t kDeepest = 64;

  struct Term {
    char sign;
    Index number;
  };

  std::vector<Term> terms_;
};

using Formulas = std::vector<Formula>;

inline void evaluate(const Formulas& formulas, const Shape& unknowns, Shape& results) {
  results.clear();
  for (const Formula& formula : formulas) results.push_back(formula(unknowns));
}

// Reads words with a space between them. A list starts with its length.
class WordReader {
 public:
  explicit WordReader(std::string_view text) : text_(text) {}

  std::string_view word() {
    require(!text_.empty(), "the bundle is cut short");
    const std::string_view found = text_.substr(0, text_.find(' '));
    text_.remove_prefix(std::min(found.size() + 1, text_.size()));
    return found;
  }

  Index number() { return Formula::number_in(word()); }

  template <typename Read>
  auto list(const Read& read) {
    std::vector<decltype(read())> items;
    for (Index count = number(); count > 0; --count) items.push_back(read());
    return items;
  }

  Shape numbers() {
    return list([&] { return number(); });
  }

  Formulas formulas() {
    return list([&] { return Formula(word()); });
  }

 private:
  std::string_view text_;
};

}  // namespace tilegrad
