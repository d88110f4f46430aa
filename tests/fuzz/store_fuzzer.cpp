// Feeds a PE whatever someone in the place of torchrun's store might answer.

#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <cstdlib>

#include "runtime/bootstrap/torch_store.h"
#include "runtime/sockets/tcp.h"

namespace symfuse::detail {
namespace {

void expect(bool condition) {
  if (!condition) std::abort();
}

/// A count and that many bytes of `recipe` become one answer: to a check if they are few, and else a value with its
/// length. Mutation alone would seldom keep the lengths right.
std::vector<std::byte> well_formed(std::span<const std::byte> recipe) {
  std::vector<std::byte> answers;
  while (!recipe.empty()) {
    const auto kind = std::to_integer<unsigned>(recipe[0]);
    recipe = recipe.subspan(1);
    if (kind < 128) {
      answers.push_back(std::byte{kind >= 112});
      continue;
    }
    const std::uint64_t length = kind == 255 ? sizeof(ErrorRecord) : kind % 8;
    const std::span value = recipe.first(std::min(length, recipe.size()));
    std::ranges::copy(std::as_bytes(std::span(&length, 1)), std::back_inserter(answers));
    std::ranges::copy(value, std::back_inserter(answers));
    answers.resize(answers.size() + length - value.size());
    recipe = recipe.subspan(value.size());
  }
  return answers;
}

void join(int pe, std::span<const std::byte> answers) {
  std::array<int, 2> ends{};
  expect(::socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, ends.data()) == 0);
  const FileDescriptor store(ends[1]);
  FileDescriptor socket(ends[0]);
  expect(send_all(store, answers, Deadline(Seconds(1))) && ::shutdown(store.get(), SHUT_WR) == 0);
  try {
    const auto peers = join_torch_store({.pe = pe, .pes = 2, .timeout = Seconds(5e-4)}, std::move(socket), "a store");
    for (;;) peers->together([] {});  // Until the answers run out.
  } catch (const Error& error) {
    expect(std::string_view(error.what()).size() <= sizeof(ErrorRecord::message));
  }
}

}  // namespace
}  // namespace symfuse::detail

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  using namespace symfuse::detail;
  const std::span bytes = std::as_bytes(std::span(data, size));
  for (const int pe : {0, 1}) {
    join(pe, bytes);
    join(pe, well_formed(bytes));
  }
  return 0;
}
