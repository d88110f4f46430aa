#include "runtime/transport/shared_memory.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>

#include <algorithm>
#include <cstring>

#include "base/errors.h"
#include "base/pages.h"
#include "base/resources.h"

namespace symfuse::detail {
namespace {

/// An address in the abstract namespace, which the kernel picks and forgets.
struct SocketName {
  sockaddr_un address{};
  socklen_t length = sizeof address;
};

/// A message that carries one file descriptor.
struct Envelope {
  Envelope() {
    message.msg_iov = &vector;
    message.msg_iovlen = 1;
    message.msg_control = control;
    message.msg_controllen = sizeof control;
  }

  char byte = 0;
  iovec vector{&byte, 1};
  alignas(cmsghdr) char control[CMSG_SPACE(sizeof(int))] = {};
  msghdr message{};
};

FileDescriptor open_socket() {
  FileDescriptor socket(::socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
  if (!socket) fail_system("open a Unix socket");
  return socket;
}

bool same_user(const FileDescriptor& socket) {
  ucred peer{};
  socklen_t length = sizeof peer;
  return ::getsockopt(socket.get(), SOL_SOCKET, SO_PEERCRED, &peer, &length) == 0 && peer.uid == ::geteuid();
}

FileDescriptor create_file(int64_t bytes) {
  // Past this limit the kernel would raise SIGXFSZ.
  if (rlimit limit{}; ::getrlimit(RLIMIT_FSIZE, &limit) == 0 && std::cmp_greater(bytes, limit.rlim_cur)) {
    fail(ErrorCode::kOutOfMemory, "{} bytes of shared memory exceed the file size limit (ulimit -f) of {}", bytes,
         limit.rlim_cur);
  }
  FileDescriptor file(::memfd_create("symfuse", MFD_CLOEXEC));
  if (!file || ::ftruncate(file.get(), bytes) != 0) fail_system(fmt::format("create {} bytes of shared memory", bytes));
  return file;
}

FileDescriptor listen_anywhere(SocketName& name) {
  FileDescriptor socket = open_socket();
  name.address.sun_family = AF_UNIX;
  auto* address = reinterpret_cast<sockaddr*>(&name.address);
  if (::bind(socket.get(), address, sizeof(sa_family_t)) != 0 || ::listen(socket.get(), SOMAXCONN) != 0 ||
      ::getsockname(socket.get(), address, &name.length) != 0) {
    fail_system("listen on a Unix socket");
  }
  return socket;
}

FileDescriptor connect_to(const SocketName& name) {
  FileDescriptor socket = open_socket();
  if (::connect(socket.get(), reinterpret_cast<const sockaddr*>(&name.address), name.length) != 0) {
    fail_system("reach the PE that shares out memory");
  }
  require(same_user(socket), "the PE that shares out memory runs as another user");
  return socket;
}

void send_to_all_waiting(const FileDescriptor& listener, const FileDescriptor& file) {
  while (const FileDescriptor socket{::accept4(listener.get(), nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC)}) {
    if (!same_user(socket)) continue;
    Envelope envelope;
    cmsghdr* header = CMSG_FIRSTHDR(&envelope.message);
    header->cmsg_len = CMSG_LEN(sizeof(int));
    header->cmsg_level = SOL_SOCKET;
    header->cmsg_type = SCM_RIGHTS;
    const int fd = file.get();
    std::memcpy(CMSG_DATA(header), &fd, sizeof fd);
    if (::sendmsg(socket.get(), &envelope.message, MSG_NOSIGNAL) < 0 && errno != EPIPE)
      fail_system("send shared memory");
  }
  if (errno != EAGAIN) fail_system("accept on a Unix socket");
}

FileDescriptor receive_file(const FileDescriptor& socket) {
  Envelope envelope;
  if (::recvmsg(socket.get(), &envelope.message, MSG_CMSG_CLOEXEC) <= 0) fail_system("receive shared memory");
  const cmsghdr* header = CMSG_FIRSTHDR(&envelope.message);
  if (header == nullptr) fail_system("receive shared memory", EMFILE);
  int fd = -1;
  std::memcpy(&fd, CMSG_DATA(header), sizeof fd);
  return FileDescriptor(fd);
}

/// Asks for huge pages, which shared memory otherwise gets only if an administrator has turned them on. It works from
/// Linux 6.1 on, wherever a page is present, and is only a hint.
void collapse(std::byte* mapping, Range range) {
  constexpr int kCollapse = 25;  // MADV_COLLAPSE.
  if (range.count >= kHugePage) ::madvise(mapping + range.first, range.count, kCollapse);
}

void commit(const FileDescriptor& file, std::byte* mapping, Range range) {
  if (range.count >= kHugePage) {
    for (int64_t offset = range.first; offset < range.end(); offset += kHugePage)
      ::posix_fallocate(file.get(), offset, 1);
    collapse(mapping, range);
  }
  constexpr int kPopulateWrite =
      23;  // MADV_POPULATE_WRITE, from Linux 5.14. Unlike fallocate it takes no lock on the file.
  if (::madvise(mapping + range.first, range.count, kPopulateWrite) == 0) return;
  if (const int error = ::posix_fallocate(file.get(), range.first, range.count); error != 0) {
    fail_system(fmt::format("commit {} bytes of shared memory", range.count), error);
  }
}

}  // namespace

std::shared_ptr<std::byte> Mapper::map(const FileDescriptor& file, int64_t bytes) {
  struct stat status {};
  if (::fstat(file.get(), &status) != 0) fail_system("inspect shared memory");
  const std::lock_guard lock(mutex_);
  std::erase_if(mapped_, [](const auto& entry) { return entry.second.expired(); });
  if (std::shared_ptr<std::byte> known = mapped_[status.st_ino].lock()) return known;
  // Huge pages need an aligned address, so the file goes inside a larger reservation.
  const std::size_t reserved = bytes + (bytes >= kHugePage ? kHugePage : 0);
  void* start = ::mmap(nullptr, reserved, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (start == MAP_FAILED) fail_system(fmt::format("map {} bytes of shared memory", bytes));
  const std::shared_ptr<std::byte> reservation(static_cast<std::byte*>(start), Unmap{reserved});
  std::shared_ptr<std::byte> mapping(reservation,
                                     bytes >= kHugePage ? next_huge_page(reservation.get()) : reservation.get());
  if (::mmap(mapping.get(), bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, file.get(), 0) == MAP_FAILED) {
    fail_system(fmt::format("map {} bytes of shared memory", bytes));
  }
  mapped_[status.st_ino] = mapping;
  return mapping;
}

SharedSlices share_memory(Bootstrap& peers, std::span<const int> members, int64_t bytes, std::string_view purpose,
                          Mapper& mapper) {
  const auto count = static_cast<int>(members.size());
  const int64_t position = std::find(members.begin(), members.end(), peers.rank()) - members.begin();
  const bool leads = count > 0 && position == 0;
  const bool follows = position > 0;
  SharedSlices slices;
  FileDescriptor file;
  FileDescriptor socket;
  SocketName name;

  // No step blocks on a socket: each finds what the step before left there. So only `peers` ever waits for a PE.
  peers.together([&] {
    if (count > 0) check_memory(purpose, bytes, count);
    slices.stride = round_up(bytes, bytes >= kHugePage ? kHugePage : ::sysconf(_SC_PAGESIZE));
    if (leads) file = create_file(slices.stride * count);
    if (leads) socket = listen_anywhere(name);
  });
  const std::vector<SocketName> names = peers.all_gather(name);
  peers.together([&] {
    if (follows) socket = connect_to(names[members.front()]);
  });
  peers.together([&] {
    if (leads) send_to_all_waiting(socket, file);
  });
  peers.together([&] {
    if (count == 0) return;
    if (follows) file = receive_file(socket);
    slices.mapping = mapper.map(file, slices.stride * count);
    const auto commit_own = [&](Range part) {
      commit(file, slices.mapping.get(), {position * slices.stride + part.first, part.count});
    };
    is_memory_ample(slices.stride) ? commit_own({0, slices.stride}) : commit_memory(purpose, slices.stride, commit_own);
  });
  if (slices.stride >= kHugePage) collapse(slices.mapping.get(), {0, slices.stride * count});  // Maps the peers' pages.
  return slices;
}

}  // namespace symfuse::detail
