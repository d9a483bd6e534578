// First-fit placement, for the arena and for a bundle's plan.
#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <vector>

namespace tilegrad {

struct Span {
  uintptr_t start, end;
};

// In order, and with neighbours joined.
class FreeSpans {
 public:
  std::optional<uintptr_t> take(uintptr_t size) {
    const auto fits = [=](const Span& span) { return span.end - span.start >= size; };
    const auto found = std::find_if(all.begin(), all.end(), fits);
    if (found == all.end()) return std::nullopt;
    const uintptr_t start = found->start;
    if ((found->start += size) == found->end) all.erase(found);
    return start;
  }

  void add(Span span) {
    if (span.start == span.end) return;
    const auto is_before = [](const Span& x, uintptr_t start) { return x.end < start; };
    const auto first = std::lower_bound(all.begin(), all.end(), span.start, is_before);
    auto last = first;
    for (; last != all.end() && last->start <= span.end; ++last) {
      span = {std::min(span.start, last->start), std::max(span.end, last->end)};
    }
    all.insert(all.erase(first, last), span);
  }

  std::vector<Span> all;
};

}  // namespace tilegrad
