// Runs bundles in another process, so that the tests can judge kernels for another processor.
// Built with SERVER and the kernels, this is that process. Otherwise it is a kernel library whose
// Bundle passes each call on to the shell command in $KERNEL_SERVER.

#include <unistd.h>

#include <cstdio>
#include <cstring>
#include <map>

#include "kernels/formulas.h"

using namespace tilegrad;

namespace {

struct Channel {
  void send(const void* data, Index bytes) const {
    std::fwrite(&bytes, sizeof bytes, 1, out);
    if (bytes) std::fwrite(data, 1, bytes, out);
  }

  void send(const Shape& numbers) const { send(numbers.data(), numbers.size() * sizeof(Index)); }

  template <typename T>
  std::vector<T> receive() const {
    std::fflush(out);
    Index bytes;
    require(std::fread(&bytes, sizeof bytes, 1, in), "the other process has ended");
    std::vector<T> data(bytes / sizeof(T));
    require(!bytes || std::fread(data.data(), bytes, 1, in), "the other process has ended");
    return data;
  }

  std::FILE *in, *out;
};

}  // namespace

#ifdef SERVER

struct Served final : Call {
  size_t input_count() const override { return operands.size(); }
  const Tensor& input(size_t position) const override { return operands.at(position); }
  Index threads() const override { return thread_count; }

  void parallel(Index count, const std::function<void(Index)>& task) const override {
    while (count > 0) task(--count);
  }

  void* allocate(size_t position, const Shape& shape) override {
    auto& [own, bytes] = results[position];
    own = shape, bytes.resize(product(shape) * widths.at(position));
    return bytes.data();
  }

  Index thread_count;
  Shape widths;
  std::vector<Tensor> operands;
  std::map<Index, std::pair<Shape, std::vector<char>>> results;
};

int main() {
  const Channel channel{stdin, stdout};
  for (int first; std::fflush(stdout), (first = std::getchar()) != EOF;) {
    std::ungetc(first, stdin);
    const std::vector<char> text = channel.receive<char>();
    Served call;
    call.thread_count = channel.receive<Index>()[0], call.widths = channel.receive<Index>();
    std::vector<std::vector<char>> memory;
    for (const Index type : channel.receive<Index>()) {
      void* data = memory.emplace_back(channel.receive<char>()).data();
      call.operands.push_back({data, static_cast<Type>(type), channel.receive<Index>()});
    }
    std::string failure;
    try {
      NodeOperator::named("Bundle").make({text.begin(), text.end()})(call);
    } catch (const std::exception& error) {
      failure = error.what();
    }
    channel.send(failure.data(), failure.size());
    if (!failure.empty()) continue;
    for (const auto& bytes : memory) channel.send(bytes.data(), bytes.size());
    for (const auto& [position, result] : call.results)
      channel.send(result.first), channel.send(result.second.data(), result.second.size());
  }
}

#else

namespace {

Channel start_server() {
  int requests[2], replies[2];
  require(!pipe(requests) && !pipe(replies), "there is no pipe");
  if (!fork()) {
    dup2(requests[0], 0), dup2(replies[1], 1), close(requests[1]);
    _exit(execl("/bin/sh", "sh", "-c", "exec $KERNEL_SERVER", nullptr));
  }
  close(requests[0]), close(replies[1]);
  return {fdopen(replies[0], "r"), fdopen(requests[1], "w")};
}

// Of each result's elements, from the start of a bundle's text.
Shape result_widths(WordReader words) {
  Shape widths;
  words.numbers();
  words.list([&] {
    const Index type = words.number(), width = words.number(), output = words.number();
    if (output >= 0) widths.push_back(width);
    return words.formulas(), type;
  });
  return widths;
}

Index bytes_of(const Tensor& x) {
  constexpr Index kWidths[] = {0, 4, 1, 1, 2, 2, 4, 8, 0, 1, 2, 8, 4, 8, 8, 16, 2};  // by type
  return x.size() * kWidths[static_cast<int>(x.type)];
}

void pass_on(const std::string& text, Call& call) {
  static const Channel channel = start_server();
  const Shape widths = result_widths(WordReader(text));
  Shape types;
  for (size_t i = 0; i < call.input_count(); ++i) types.push_back(Index(call.input(i).type));
  channel.send(text.data(), text.size());
  channel.send({call.threads()}), channel.send(widths), channel.send(types);
  for (size_t i = 0; i < types.size(); ++i)
    channel.send(call.input(i).data, bytes_of(call.input(i))), channel.send(call.input(i).shape);
  if (const auto failure = channel.receive<char>(); !failure.empty())
    throw std::runtime_error({failure.begin(), failure.end()});
  const auto receive_into = [&](void* place) {  // an operand that is unchanged may be read-only
    const std::vector<char> bytes = channel.receive<char>();
    if (!bytes.empty() && std::memcmp(place, bytes.data(), bytes.size()))
      std::memcpy(place, bytes.data(), bytes.size());
  };
  for (size_t i = 0; i < types.size(); ++i) receive_into(call.input(i).data);
  for (size_t i = 0; i < widths.size(); ++i)
    receive_into(call.output<void>(i, channel.receive<Index>()));
}

const NodeOperator kBundle{"Bundle", [](const std::string& text) -> Kernel {
                             return [=](Call& call) { pass_on(text, call); };
                           }};

}  // namespace

#endif
