#pragma once

#include <string>

#include <gtest/gtest.h>

#include "kernels/cpu/isa.h"

inline std::vector<const symfuse::detail::KernelTable*> enabled_kernels() {
  auto tables = symfuse::detail::runnable_kernels();
  for (const auto* table : tables) enable_kernels(*table);
  return tables;
}

/// Declares a suite whose tests run once for each instruction set that runs here.
#define SYMFUSE_ON_EACH_ISA(Suite)                                           \
  using Suite = testing::TestWithParam<const symfuse::detail::KernelTable*>; \
  INSTANTIATE_TEST_SUITE_P(, Suite, testing::ValuesIn(enabled_kernels()),    \
                           [](const auto& test) { return std::string(test.param->isa); })
