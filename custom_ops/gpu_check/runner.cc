// Runs the CUDA kernels without a framework, for diagnostics/gpu_runner.py.
//
// With no argument it runs the cases on standard input. Every tensor is its own allocation of the
// exact size, so that a sanitizer detects any out-of-bounds access. With a number of bytes as its
// argument it prints the seconds that a device copy of that size takes, the device's memory and its
// name.
#include <cuda_runtime.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <optional>
#include <string>
#include <vector>

#include "ordpool.h"

namespace {

void Require(const std::string& error) {
  if (error.empty()) return;
  std::fprintf(stderr, "%s\n", error.c_str());
  std::exit(EXIT_FAILURE);
}

void Require(cudaError_t status) { Require(status ? cudaGetErrorString(status) : ""); }

void Require(ordpool_status status) { Require(status ? ordpool_last_error() : ""); }

void Read(void* to, size_t bytes) {
  Require(bytes == 0 || std::fread(to, bytes, 1, stdin) == 1 ? "" : "the input ends within a case");
}

void Write(const void* from, size_t bytes) {
  Require(bytes == 0 || std::fwrite(from, bytes, 1, stdout) == 1 ? "" : "could not write");
}

template <class T>
T Read() {
  T value;
  Read(&value, sizeof value);
  return value;
}

// `copies` times `bytes`, starting `offset` bytes past an aligned address.
struct Layout {
  size_t bytes, copies = 1, offset = 0;
};

// Device memory, initialized to NaN so that an unwritten element is detected.
class Buffer {
 public:
  explicit Buffer(const Layout& layout)
      : bytes_(layout.bytes), total_(layout.bytes * layout.copies), offset_(layout.offset) {
    Require(cudaMalloc(&memory_, offset_ + total_));
    if (total_) Require(cudaMemset(data(), 0xff, total_));
  }
  Buffer(const Buffer&) = delete;
  ~Buffer() { cudaFree(memory_); }

  uint8_t* data() const { return static_cast<uint8_t*>(memory_) + offset_; }

  // Reads one copy and repeats it.
  void Receive() const {
    std::vector<char> host(bytes_);
    Read(host.data(), bytes_);
    if (bytes_) Require(cudaMemcpy(data(), host.data(), bytes_, cudaMemcpyHostToDevice));
    for (size_t done = bytes_; done < total_; done *= 2) {
      const size_t count = std::min(done, total_ - done);
      Require(cudaMemcpy(data() + done, data(), count, cudaMemcpyDeviceToDevice));
    }
  }

  // Writes the last copy.
  void Send() const {
    std::vector<char> host(bytes_);
    const uint8_t* last = data() + total_ - bytes_;
    if (bytes_) Require(cudaMemcpy(host.data(), last, bytes_, cudaMemcpyDeviceToHost));
    Write(host.data(), bytes_);
  }

 private:
  void* memory_ = nullptr;
  size_t bytes_, total_, offset_;
};

// A tensor from standard input, and a result tensor of the same shape and type.
struct Operand {
  ordpool_tensor tensor = Read<ordpool_tensor>(), result = tensor;
  const Layout layout = Read<Layout>();
  const Buffer buffer{layout}, result_buffer{layout};

  Operand() {
    buffer.Receive();
    tensor.data = buffer.data();
    result.data = result_buffer.data();
  }
};

// Returns the bytes of scratch memory that the pass took.
int64_t RunAndSynchronize(decltype(ordpool_forward) pass, const ordpool_operation& operation,
                          const ordpool_buffers& buffers) {
  struct Scratch {
    std::optional<Buffer> buffer;
    size_t bytes = 0;
  } scratch;
  ordpool_runtime runtime = {};
  runtime.device = ORDPOOL_CUDA;
  runtime.context = &scratch;
  runtime.allocate = [](void* context, size_t bytes) -> void* {
    Scratch& state = *static_cast<Scratch*>(context);
    Require(state.buffer ? "the pass asked for scratch memory twice" : "");
    state.bytes = bytes;
    return state.buffer.emplace(Layout{bytes}).data();
  };
  Require(pass(&operation, &buffers, &runtime));
  Require(cudaDeviceSynchronize());
  return scratch.bytes;
}

void RunCase() {
  const bool keeps_residual = Read<int64_t>();
  std::vector<int64_t> spec(Read<int64_t>());
  Read(spec.data(), spec.size() * sizeof(int64_t));
  ordpool_operation operation;
  Require(ordpool_read_spec(spec.data(), spec.size(), &operation));

  const Operand input, weights, mask, output_grad;
  ordpool_buffers buffers = {};
  buffers.input = input.tensor;
  buffers.weights = weights.tensor;
  buffers.mask = mask.tensor;
  buffers.output = output_grad.result;
  int64_t residual_bytes = 0;
  if (keeps_residual) {
    Require(ordpool_residual_bytes(&operation, &buffers, ORDPOOL_CUDA, &residual_bytes));
  }
  const Buffer residual(Layout{size_t(residual_bytes)});
  buffers.residual = {residual.data(), ORDPOOL_BYTE, 1, {residual_bytes}};
  int64_t scratch = RunAndSynchronize(ordpool_forward, operation, buffers);

  buffers.output_grad = output_grad.tensor;
  buffers.input_grad = input.result;
  buffers.weight_grad = weights.result;
  scratch = std::max(scratch, RunAndSynchronize(ordpool_backward, operation, buffers));
  Write(&scratch, sizeof scratch);
  for (const Operand* operand : {&output_grad, &input, &weights}) operand->result_buffer.Send();
  std::fflush(stdout);
}

void DescribeDevice(size_t bytes) {
  constexpr int kCopies = 20;
  const Buffer from(Layout{bytes}), to(Layout{bytes});
  std::chrono::duration<double> best = std::chrono::hours(1);
  for (int trial = 0; trial < 5; ++trial) {
    const auto start = std::chrono::steady_clock::now();
    for (int i = 0; i < kCopies; ++i) {
      Require(cudaMemcpy(to.data(), from.data(), bytes, cudaMemcpyDeviceToDevice));
    }
    Require(cudaDeviceSynchronize());
    best = std::min<decltype(best)>(best, std::chrono::steady_clock::now() - start);
  }
  cudaDeviceProp device;
  Require(cudaGetDeviceProperties(&device, 0));
  std::printf("%g %zu %s\n", best.count() / kCopies, device.totalGlobalMem, device.name);
}

}  // namespace

int main(int argc, char** argv) {
  if (argc > 1) {
    DescribeDevice(std::stoull(argv[1]));
  } else {
    while (std::ungetc(std::getchar(), stdin) != EOF) RunCase();
  }
}
