#pragma once

#include <cstdint>

namespace symfuse::detail {

/// While it lives, this thread rounds to nearest even, keeps subnormals and traps nothing, whatever its owner has set.
class StandardFloatMode {
 public:
  StandardFloatMode() {
    if (differs()) write(kStandard);
  }
  StandardFloatMode(const StandardFloatMode&) = delete;
  StandardFloatMode& operator=(const StandardFloatMode&) = delete;
  ~StandardFloatMode() {
    if (differs()) write(before_);
  }

 private:
#if defined(__x86_64__)
  using Register = std::uint32_t;
  static constexpr Register kStandard = 0x1f80;
  static constexpr Register kStatusFlags = 0x3f;

  static Register read() { return __builtin_ia32_stmxcsr(); }
  static void write(Register mode) { asm volatile("ldmxcsr %0" : : "m"(mode) : "memory"); }
#else
  using Register = std::uint64_t;
  static constexpr Register kStandard = 0;
  static constexpr Register kStatusFlags = 0;

  static Register read() {
    Register mode = 0;
    asm volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
  }
  static void write(Register mode) { asm volatile("msr fpcr, %0" : : "r"(mode) : "memory"); }
#endif

  bool differs() const { return (before_ & ~kStatusFlags) != kStandard; }

  const Register before_ = read();
};

}  // namespace symfuse::detail
