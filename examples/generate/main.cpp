// Continues a prompt with a GGUF model of Llama's family. README.md describes it.
#include <CLI/CLI.hpp>
#include <chrono>
#include <filesystem>
#include <fstream>
#include <iostream>
#include <random>

#include "bandwidth.h"
#include "llama.h"
#include "tokenizer.h"

namespace generate {
namespace {

struct Request {
  std::string model, prompt, device, trace;
  int64_t tokens = 128;
  uint32_t seed = 0;
  tw::ops::SampleOptions sampling{.temperature = 0};
};

void describe(CLI::App& app, Request& r) {
  app.option_defaults()->always_capture_default();
  app.add_option("MODEL", r.model, "A GGUF file")->required()->check(CLI::ExistingFile);
  app.add_option("PROMPT", r.prompt, "It may spell out special tokens")->required();
  app.add_option("-n,--tokens", r.tokens, "The most to generate")->check(CLI::Range(1, 1 << 24));
  app.add_option("--device", r.device)->check(CLI::IsMember({"cpu", "cuda"}));
  app.add_option("--temperature", r.sampling.temperature, "With 0, the best token is taken");
  app.add_option_function<int64_t>(
      "--top-k", [&](int64_t k) { r.sampling.top_k = k; }, "Draw among so many tokens");
  app.add_option("--top-p", r.sampling.top_p, "Draw among those with so much of the probability");
  app.add_option("--seed", r.seed);
  app.add_option("--trace", r.trace, "A file for the tokens and the logits");
}

template <class T>
void append(std::ofstream& file, const std::vector<T>& values) {
  if (!file.write(reinterpret_cast<const char*>(values.data()),
                  std::ssize(values) * int64_t{sizeof(T)})
           .flush())
    throw std::runtime_error("the trace cannot be written");
}

void run(const Request& r) {
  std::ifstream stream(r.model, std::ios::binary);
  Gguf file(stream);
  const Tokenizer tokenizer(file);
  const Sizes sizes(file, tokenizer.size());
  std::vector<int32_t> tokens = tokenizer.encode(r.prompt);
  if (tokens.empty() || std::ssize(tokens) > sizes.context) {
    throw std::runtime_error("the prompt has " + std::to_string(tokens.size()) +
                             " tokens, but the model takes 1 to " + std::to_string(sizes.context));
  }
  const int64_t most = std::min(r.tokens, sizes.context + 1 - std::ssize(tokens));
  tw::Device& device =
      tw::Device::get({r.device == "cuda" ? tw::DeviceId::Cuda : tw::DeviceId::Host});
  const Weights weights(file, sizes, device);
  Llama model(sizes, weights, std::ssize(tokens) + most, r.sampling, device);

  std::ofstream trace;
  if (!r.trace.empty()) {
    if (std::error_code absent; std::filesystem::equivalent(r.trace, r.model, absent))
      throw std::runtime_error("the trace would overwrite the model");
    trace.open(r.trace, std::ios::binary);
    append(trace, std::vector{static_cast<int32_t>(tokens.size())});
    append(trace, tokens);
  }
  std::mt19937 random(r.seed);
  std::vector<std::chrono::duration<double>> times;
  while (std::ssize(times) < most) {
    const auto start = std::chrono::steady_clock::now();
    tokens = {model.feed(tokens, static_cast<float>(random() >> 8) * 0x1p-24F)};
    times.emplace_back(std::chrono::steady_clock::now() - start);
    if (tokens[0] < 0) throw BadFile("its weights give logits that are not numbers");
    if (trace.is_open()) append(trace, tokens), append(trace, model.logits());
    if (tokenizer.ends_text(tokens[0])) break;
    std::cout << tokenizer.decode(tokens[0]) << std::flush;
  }
  if (!(std::cout << std::endl)) throw std::runtime_error("the text cannot be written");

  if (times.size() <= 2) return;  // The first two steps compile.
  const double each =
      std::reduce(times.begin() + 2, times.end()).count() / static_cast<double>(times.size() - 2);
  const double limit = seconds_to_read(device, weights.bytes_for_a_token);
  std::fprintf(stderr, "%.1f tokens/s on %s: %.2f of the %.1f that reading the weights allows\n",
               1 / each, r.device.c_str(), limit / each, 1 / limit);
}

}  // namespace
}  // namespace generate

int main(int count, char** words) {
  generate::Request request;
  CLI::App app("Continues a prompt with a GGUF model of Llama's family", "generate");
  try {
    request.device = tilewright::Device::cuda_count() > 0 ? "cuda" : "cpu";
    describe(app, request);
    app.parse(count, words);
    run(request);
    return 0;
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : 2;
  } catch (const generate::BadFile& error) {
    std::cerr << request.model << ": error: " << error.what() << '\n';
  } catch (const tilewright::Error& error) {
    std::cerr << error.what() << '\n';
  } catch (const std::exception& error) {
    std::cerr << "error: " << error.what() << '\n';
  }
  return 1;
}
