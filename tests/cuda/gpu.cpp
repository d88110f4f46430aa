#include "cuda/gpu.h"

#include <cuda_runtime_api.h>

namespace symfuse::test {
namespace {

/// The CPU's own tests of the operators run here too, all but these.
constexpr const char* kFilter =
    "-"
    // The order of cuBLASLt's float sums depends on the shape. GpuOperators has these for int8.
    "Moe.BitsDependOnTheTokenAndTheWeightsAlone:Moe.AnyPlacementGivesTheBitsOfOnePe:Moe.SlotsAddInOrder*:Moe.NaNOr*:"
    // Copies to and from the GPU would end each call before the next, and GpuOperators does better.
    "*BackToBack*:"
    // Only the MoE layer sends more than signals through the host's transport.
    "Collectives.*/delayed:Matmul.*/delayed:*/network";

void check(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(cudaGetErrorString(status));
}

int64_t bytes_of(const ConstTensorView& view) {
  int64_t bytes = size_of(view.dtype());
  for (const int64_t size : view.shape()) bytes *= size;
  return bytes;
}

class MirrorTheCpusTests : public testing::EmptyTestEventListener {
  void OnTestStart(const testing::TestInfo& test) override {
    mirroring = !std::string_view(test.test_suite_name()).starts_with("Gpu");
    mirrored_calls() = 0;
  }

  /// An operator that the mirror misses runs on the CPU, where its test would pass.
  void OnTestEnd(const testing::TestInfo& test) override {
    if (mirroring && !test.result()->Skipped()) {
      EXPECT_GT(mirrored_calls(), 0) << "No call reached a GPU.";
    }
  }
};

}  // namespace

bool is_emulated() { return gpus().front().name == "emulated GPU"; }

Card::Card(int pe) : device_(Device::cuda(pe % static_cast<int>(gpus().size()))) {
  check(cudaSetDevice(device_.index));
  check(cudaStreamCreateWithFlags(&stream_, cudaStreamNonBlocking));
}

Card::~Card() {
  EXPECT_EQ(cudaStreamSynchronize(stream_), cudaSuccess);
  EXPECT_EQ(cudaStreamDestroy(stream_), cudaSuccess);
}

std::byte* Card::allocate(int64_t bytes) {
  return static_cast<std::byte*>(memory_.emplace_back(device_, bytes).data());
}

void Card::copy(void* dest, const void* source, int64_t bytes) const {
  if (bytes > 0) check(cudaMemcpyAsync(dest, source, bytes, cudaMemcpyDefault, stream_));
}

TensorView Card::upload(const ConstTensorView& host) {
  const TensorView view(allocate(bytes_of(host)), host.dtype(), host.shape());
  copy(view.data(), host.data(), bytes_of(host));
  return view.on(device_);
}

Values Card::download(const ConstTensorView& view) const {
  Values values(view.dtype(), view.shape());
  copy_tensor(values.view(), view, {stream_});
  return values;
}

void Card::capture(const std::function<void()>& body) const {
  check(cudaStreamBeginCapture(stream_, cudaStreamCaptureModeRelaxed));
  body();
  cudaGraph_t graph = nullptr;
  check(cudaStreamEndCapture(stream_, &graph));
}

}  // namespace symfuse::test

/// CUDA does not survive a fork, so each test needs a process of its own, as ctest and gpu-check.sh give it.
int main(int argc, char** argv) {
  GTEST_FLAG_SET(filter, symfuse::test::kFilter);
  testing::InitGoogleMock(&argc, argv);
  testing::UnitTest::GetInstance()->listeners().Append(new symfuse::test::MirrorTheCpusTests);
  return RUN_ALL_TESTS();
}
