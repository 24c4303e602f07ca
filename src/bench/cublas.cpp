#include "bench/cublas.h"

#include "ops/formats/format.h"

#include "bench/chores.h"
#include "bench/json.h"
#include "cuda/device.h"
#include "cuda/nvrtc.h"
#include "ops/product/product.h"
#include "ops/quantize/quantize.h"
#include "support/integers.h"

namespace tilewright::bench {
namespace {

// From cublasLt.h. Its matrices are column-major, so its A is our weight and its B our activations.
enum Attribute : uint8_t {
  TransposeA = 3,
  Epilogue = 7,
  Bias = 8,
  ScalesOfA = 17,
  ScalesOfB = 18,
  BiasType = 26,
  ScaleModeOfA = 31,
  ScaleModeOfB = 32,
};
constexpr int kMostWorkspace = 1;
constexpr int kCompute32 = 68, kComputeTf32 = 77;
constexpr int kScalesBy128 = 4, kScalesBy128x128 = 5;
constexpr int kPlain = 1, kRelu = 2, kBias = 4, kGeluTanh = 32;

constexpr size_t kWorkspaceBytes = size_t{32} << 20;

/// `cublasLtMatmulHeuristicResult_t`
struct Heuristic {
  std::array<uint64_t, 8> algorithm;
  size_t workspace_bytes;
  std::array<int, 6> rest;
};

int data_type(Type type) { return type == f32 ? 0 : (type == f16 ? 2 : (type == bf16 ? 14 : 28)); }

std::optional<std::string> find_cublas(const Settings& settings) {
  return cuda::find_library("libcublasLt", settings.library_folders);
}

template <class T>
T value_or(const Step& step, std::string_view parameter, T otherwise) {
  const T* given = std::get_if<T>(&step[parameter]);
  return given != nullptr ? *given : otherwise;
}

bool is_scaled(const Job& job) { return job.steps.back().op->name == "linear"; }

}  // namespace

struct Cublas::Api {
  cuda::Library library;
  Device& device;

  int (*create)(void**) = library["cublasLtCreate"];
  const char* (*status_name)(int) = library["cublasLtGetStatusName"];
  int (*create_operation)(void**, int compute, int scalars) = library["cublasLtMatmulDescCreate"];
  int (*destroy_operation)(void*) = library["cublasLtMatmulDescDestroy"];
  int (*set)(void*, int attribute, const void*, size_t) = library["cublasLtMatmulDescSetAttribute"];
  int (*create_layout)(void**, int type, uint64_t rows, uint64_t columns,
                       int64_t stride) = library["cublasLtMatrixLayoutCreate"];
  int (*destroy_layout)(void*) = library["cublasLtMatrixLayoutDestroy"];
  int (*create_preference)(void**) = library["cublasLtMatmulPreferenceCreate"];
  int (*prefer)(void*, int attribute, const void*,
                size_t) = library["cublasLtMatmulPreferenceSetAttribute"];
  int (*choose)(void* handle, void* operation, void* a, void* b, void* c, void* d, void* preference,
                int wanted, Heuristic*, int* found) = library["cublasLtMatmulAlgoGetHeuristic"];
  int (*multiply)(void* handle, void* operation, const float* alpha, const void* a, void* of_a,
                  const void* b, void* of_b, const float* beta, const void* c, void* of_c, void* d,
                  void* of_d, const void* algorithm, void* workspace, size_t,
                  void* stream) = library["cublasLtMatmul"];

  cuda::CudaDevice::Current current{cuda::CudaDevice::get(device.id().index)};
  Handle workspace = device.allocate(kWorkspaceBytes);
  void* handle = nullptr;
  void* preference = nullptr;

  void check(int status) const {
    if (status != 0) fail(format("cuBLASLt answers {}", status_name(status)));
  }
};

class Cublas::Product {
 public:
  Product(const Api& api, Trial& trial)
      : api_(api),
        trial_(trial),
        last_(trial.job().steps.size() - 1),
        step_(trial.job().steps.back()) {
    const bool has_scales = is_scaled(trial.job());
    ops::Strided x = matrix(has_scales ? "x" : "a");
    const ops::Strided weight = matrix(has_scales ? "weight" : "b");
    const ops::Strided out = *ops::join_rows(trial.outcomes(last_)[0]);
    void* operation = nullptr;
    const bool allows_tf32 = trial.reference(last_).multiplied == tf32;
    api.check(
        api.create_operation(&operation, allows_tf32 ? kComputeTf32 : kCompute32, data_type(f32)));
    operation_ = Handle(operation, api.destroy_operation);
    set<int>(TransposeA, has_scales || value_or(step_, "transpose_b", false));
    set_epilogue(out.type);
    if (has_scales) x = set_scales(x, weight);

    operands_ = {weight, x, out};
    for (const ops::Strided& each : operands_) {
      void* layout = nullptr;
      api.check(api.create_layout(&layout, data_type(each.type), each.columns(), each.rows(),
                                  each.strides[0]));
      layouts_.emplace_back(layout, api.destroy_layout);
    }
    int found = 0;
    api.check(api.choose(api.handle, operation, layouts_[0].get(), layouts_[1].get(),
                         layouts_[2].get(), layouts_[2].get(), api.preference, 1, &choice_,
                         &found));
    if (found == 0) fail("cuBLASLt has no kernel for it");
  }

  void run() const {
    if (quantize_) quantize_();
    const float one = 1;
    const float zero = 0;
    api_.check(api_.multiply(api_.handle, operation_.get(), &one, operands_[0].data,
                             layouts_[0].get(), operands_[1].data, layouts_[1].get(), &zero,
                             operands_[2].data, layouts_[2].get(), operands_[2].data,
                             layouts_[2].get(), &choice_.algorithm, api_.workspace.get(),
                             kWorkspaceBytes, trial_.stream()));
  }

 private:
  ops::Strided matrix(std::string_view parameter) const {
    return *ops::join_rows(*trial_.input(last_, parameter));
  }

  template <class T>
  void set(Attribute attribute, T value) const {
    api_.check(api_.set(operation_.get(), attribute, &value, sizeof value));
  }

  ops::Strided allocate(Type type, int64_t rows, int64_t columns) {
    memory_.push_back(api_.device.allocate(rows * columns * type.bytes()));
    return ops::dense_matrix(memory_.back().get(), type, api_.device.id(), rows, columns);
  }

  void* uploaded(int64_t rows, int64_t columns, const std::function<double(int64_t, int64_t)>& at) {
    const ops::Strided to = allocate(f32, rows, columns);
    upload({f32, {rows, columns}, at}, to.view(), trial_.stream());
    return to.data;
  }

  /// The scales of each group of columns lie together.
  void* uploaded_by_group(const ops::Matrix& scales) {
    if (scales.rows() % 4 != 0) fail("cuBLASLt needs rows with scales to come in fours");
    return uploaded(scales.columns(), scales.rows(),
                    [&](int64_t group, int64_t row) { return scales.at(row, group); });
  }

  void set_epilogue(Type out) const {
    const auto activation = value_or<std::string>(step_, "activation", "");
    int epilogue = activation == "relu" ? kRelu : (activation == "gelu_tanh" ? kGeluTanh : 0);
    if (epilogue == 0 && !activation.empty()) fail(format("cuBLASLt has no {}", activation));
    if (const ops::MaybeTensor bias = trial_.input(last_, "bias")) {
      if (bias->type != out || bias->shape.size() > 1) fail("cuBLASLt has no such bias");
      set(Bias, bias->data);
      set(BiasType, data_type(out));
      epilogue |= kBias;
    }
    set(Epilogue, std::max(epilogue, kPlain));
  }

  /// Gives the codes of the activations.
  ops::Strided set_scales(const ops::Strided& x, const ops::Strided& weight) {
    const auto by_groups = [&](std::string_view name, int64_t least_rows) {
      ops::Matrix given = trial_.values(last_, name);
      if (given.columns() != pieces(x.columns(), ops::kScaleGroup) || given.rows() < least_rows)
        fail("cuBLASLt is timed only with a scale for each 128 columns");
      return given;
    };
    const ops::Matrix scales = by_groups("weight_scales", pieces(weight.rows(), ops::kScaleGroup));
    const bool is_by_row = scales.rows() == weight.rows();
    set(ScaleModeOfA, is_by_row ? kScalesBy128 : kScalesBy128x128);
    set(ScalesOfA, is_by_row ? uploaded_by_group(scales)
                             : uploaded(scales.rows(), round_up(scales.columns(), 4), scales.at));
    set(ScaleModeOfB, kScalesBy128);
    if (!needs_quantiser(trial_.job())) {
      set(ScalesOfB, uploaded_by_group(by_groups("x_scales", x.rows())));
      return x;
    }

    if (x.rows() % 4 != 0) fail("cuBLASLt needs rows with scales to come in fours");
    const bool is_own_step = last_ > 0;
    const ops::Strided floats = *ops::join_rows(*trial_.input(0, "x"));
    const ops::Strided codes = is_own_step ? x : allocate(e4m3, x.rows(), x.columns());
    const ops::Strided of_x =
        allocate(f32, pieces(x.columns(), ops::kScaleGroup), x.rows()).transposed();
    set(ScalesOfB, of_x.data);
    quantize_ = [=, options = LaunchOptions{trial_.stream()},
                 floor = value_or(step_, "amax_floor", ops::traits(ops::Format::Fp8Block).floor)] {
      ops::Call call("quantize", floats.view(), options, Loc::unknown());
      ops::quantize_into(call, {.power_of_two = !is_own_step}, floor, floats, codes, of_x);
    };
    return codes;
  }

  const Api& api_;
  Trial& trial_;
  size_t last_;
  const Step& step_;
  Handle operation_;
  std::array<ops::Strided, 3> operands_;
  std::vector<Handle> layouts_, memory_;
  std::function<void()> quantize_;
  Heuristic choice_{};
};

std::optional<std::string> cublas_version(const Settings& settings) {
  const std::optional<std::string> path = find_cublas(settings);
  if (!settings.times_peer || !path) return std::nullopt;
  size_t (*const version)() = cuda::Library(*path)["cublasLtGetVersion"];
  return format("{}.{}.{}", version() / 10000, version() / 100 % 100, version() % 100);
}

Cublas::Cublas(const Settings& settings, Device& device) {
  const std::optional<std::string> path = find_cublas(settings);
  if (!path) fail("cuBLASLt is not installed");
  api_.reset(new Api{cuda::Library(*path), device});
  api_->check(api_->create(&api_->handle));
  api_->check(api_->create_preference(&api_->preference));
  api_->check(
      api_->prefer(api_->preference, kMostWorkspace, &kWorkspaceBytes, sizeof kWorkspaceBytes));
}

Cublas::~Cublas() = default;

bool Cublas::competes_for(const Job& job) {
  const Step& last = job.steps.back();
  if (!is_scaled(job))
    return last.op->name == "matmul" && std::get<Input>(last["a"]).type.is_float();
  const std::string format = value_or<std::string>(last, "weight_format", "fp8_block");
  return format == "fp8_block" && value_or(last, "x_format", format) == format &&
         std::get<Input>(last["weight"]).type == e4m3;
}

bool Cublas::needs_quantiser(const Job& job) {
  return is_scaled(job) && std::get<Input>(job.steps[0]["x"]).type != e4m3;
}

std::function<void()> Cublas::bind(Trial& trial) const {
  return [product = std::make_shared<Product>(*api_, trial)] { product->run(); };
}

}  // namespace tilewright::bench
