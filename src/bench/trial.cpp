#include "bench/trial.h"

#include <algorithm>

#include "bench/chores.h"
#include "bench/inputs.h"
#include "runtime/signature.h"
#include "support/check.h"

namespace tilewright::bench {
namespace {

bool is_updated(const Step& step, size_t position) {
  return step.op->parameters[position].kind == ops::Operator::Parameter::UpdatedTensor;
}

}  // namespace

Trial::Trial(const Job& job, uint32_t seed, Device& device, Stream stream)
    : job_(job), seed_(seed), device_(device), stream_(stream), references_(references(job, seed)) {
  for (const Step& step : job.steps) {
    Tensors& own = tensors_.emplace_back();
    own.inputs.resize(step.values.size());
    own.results.resize(step.op->results);
    for (size_t i = 0; i < step.values.size(); ++i) {
      const auto* input = std::get_if<Input>(&step.values[i]);
      if (input == nullptr || input->fill == Input::Earlier) continue;
      own.inputs[i] = make(input->type, input->shape);
      fill_input(tensors_.size() - 1, i);
    }
  }
  // A prepared weight may be read before the kernel ahead has ended.
  device.synchronize(stream);
}

ops::Array Trial::make(Type type, std::span<const int64_t> shape) const {
  Handle memory = device_.allocate(bytes_of(type, shape));
  return {memory.get(), type, {shape.begin(), shape.end()}, device_.id(), std::move(memory)};
}

void Trial::fill_input(size_t step, size_t position) const {
  fill(tensors_[step].inputs[position], std::get<Input>(job_.steps[step].values[position]),
       seed_of(seed_, step, position), stream_);
}

void* Trial::allocate(int parameter, Type type, std::span<const int64_t> shape) {
  Tensors& own = tensors_[running_];
  if (parameter == kWorkspace && workspaces_taken_ == own.workspaces.size())
    own.workspaces.emplace_back();
  ops::Array& slot =
      parameter == kWorkspace ? own.workspaces[workspaces_taken_++] : own.results.at(parameter);
  if (!slot.memory) slot = make(type, shape);
  TILE_CHECK(slot.type == type && std::ranges::equal(slot.shape, shape));
  return slot.data;
}

void Trial::run(size_t step) {
  running_ = step;
  workspaces_taken_ = 0;
  size_t earlier = 0;
  const auto values = job_.steps[step].with_tensors<TensorView>([&](size_t i, const Input& input) {
    ops::Array& tensor = tensors_[step].inputs[i];
    if (input.fill == Input::Earlier) tensor = tensors_[step - 1].results.at(earlier++);
    return TensorView(tensor);
  });
  job_.steps[step].op->run(values, {stream_, this}, Loc::unknown());
}

void Trial::run() {
  for (size_t step = 0; step < job_.steps.size(); ++step) run(step);
}

void Trial::refill() const {
  for (size_t step = 0; step < tensors_.size(); ++step) {
    for (size_t i = 0; i < tensors_[step].inputs.size(); ++i) {
      if (is_updated(job_.steps[step], i)) fill_input(step, i);
    }
  }
}

void Trial::poison_results() const {
  for (const Tensors& own : tensors_) {
    for (const ops::Array& result : own.results) poison(result, stream_);
    for (const ops::Array& workspace : own.workspaces) poison(workspace, stream_);
  }
}

void Trial::drop_workspaces() {
  for (Tensors& own : tensors_) own.workspaces.clear();
}

std::vector<TensorView> Trial::outcomes(size_t step) const {
  const Tensors& own = tensors_[step];
  std::vector<TensorView> all(own.results.begin(), own.results.end());
  for (size_t i = 0; i < own.inputs.size(); ++i) {
    if (is_updated(job_.steps[step], i)) all.push_back(own.inputs[i]);
  }
  return all;
}

ops::MaybeTensor Trial::input(size_t step, std::string_view parameter) const {
  const ops::Array& tensor = tensors_[step].inputs[job_.steps[step].position(parameter)];
  return tensor.memory ? ops::MaybeTensor(tensor) : std::nullopt;
}

ops::Matrix Trial::values(size_t step, std::string_view parameter) const {
  return values_of(std::get<Input>(job_.steps[step][parameter]),
                   seed_of(seed_, step, job_.steps[step].position(parameter)));
}

size_t Trial::allocated_bytes() const {
  std::unordered_map<void*, size_t> sizes;
  for (const Tensors& own : tensors_) {
    for (const auto* tensors : {&own.inputs, &own.results, &own.workspaces}) {
      for (const ops::Array& tensor : *tensors) {
        if (tensor.memory) sizes[tensor.data] = bytes_of(tensor.type, tensor.shape);
      }
    }
  }
  size_t total = 0;
  for (const auto& each : sizes) total += each.second;
  return total;
}

}  // namespace tilewright::bench
