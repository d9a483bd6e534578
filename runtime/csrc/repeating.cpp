#include "repeating.h"

#include <pthread.h>

#include <map>
#include <mutex>

#include "exported.h"

namespace tilegrad {
namespace {

class Repeated final : public Call {
 public:
  explicit Repeated(const LatestCall& latest) : latest_(latest) {}

  size_t input_count() const override { return latest_.operands.size(); }
  const Tensor& input(size_t position) const override { return latest_.operands.at(position); }
  Index threads() const override { return 1; }

  void parallel(Index count, const std::function<void(Index)>& task) const override {
    for (Index i = 0; i < count; ++i) task(i);
  }

 private:
  void* allocate(size_t position, const Shape&) override { return latest_.results.at(position); }

  const LatestCall& latest_;
};

struct Offers {
  static Offers& shared() {
    static Offers* const offers = new Offers;  // sessions may outlive static objects
    return *offers;
  }

  Offers() {
    const auto unlock = [] { shared().lock.unlock(); };
    pthread_atfork([] { shared().lock.lock(); }, unlock, unlock);
  }

  LatestCall* find(Index key) {
    const std::lock_guard guard(lock);
    const auto found = calls.find(key);
    return found == calls.end() ? nullptr : found->second;
  }

  std::mutex lock;
  std::map<Index, LatestCall*> calls;
};

}  // namespace

void LatestCall::offer_as(Index key) {
  const std::lock_guard guard(Offers::shared().lock);
  Offers::shared().calls[key_ = key] = this;
}

LatestCall::~LatestCall() {
  const std::lock_guard guard(Offers::shared().lock);
  Offers::shared().calls.erase(key_);
}

}  // namespace tilegrad

// The operands and results must still lie where they did. Says whether there is such a call, and it
// went well. A step that fails has changed nothing, so onnxruntime can run it to learn why.
EXPORTED bool RepeatCall(tilegrad::Index key) {
  using namespace tilegrad;
  LatestCall* latest = Offers::shared().find(key);
  if (!latest) return false;
  try {
    Repeated call(*latest);
    return latest->kernel(call), true;
  } catch (const std::exception&) {
    return false;
  }
}
