#pragma once

#include <string>

#include <gtest/gtest.h>

#include "kernels/cpu/isa.h"

/// Declares a suite whose tests run once for each instruction set that runs here.
#define SYMFUSE_ON_EACH_ISA(Suite)                                                          \
  using Suite = testing::TestWithParam<const symfuse::detail::KernelTable*>;                \
  INSTANTIATE_TEST_SUITE_P(, Suite, testing::ValuesIn(symfuse::detail::runnable_kernels()), \
                           [](const auto& test) { return std::string(test.param->isa); })
