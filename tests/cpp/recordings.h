// Reads the instructions that were recorded on an H100 (see tests/data/h100/README.md).
#pragma once

#include <gtest/gtest.h>

#include <fstream>
#include <nlohmann/json.hpp>
#include <sstream>

namespace tilewright::sim {

using Json = nlohmann::json;
using Words = std::vector<uint32_t>;

inline Json recordings(const std::string& name) {
  return Json::parse(std::ifstream(TILEWRIGHT_TEST_DATA "/h100/" + name + ".json"));
}

inline std::vector<std::string> split(const std::string& text, char separator) {
  std::istringstream in(text);
  std::vector<std::string> parts;
  for (std::string part; std::getline(in, part, separator);) parts.push_back(part);
  return parts;
}

inline uint32_t mix(uint32_t x) {
  x *= 0x9E3779B1;
  x = (x ^ x >> 16) * 0x85EBCA6B;
  x = (x ^ x >> 13) * 0xC2B2AE35;
  return x ^ x >> 16;
}

inline Words words(const std::string& text) {
  const bool random = text.starts_with("random");
  std::istringstream in(text.substr(random ? 6 : 0));
  Words listed;
  for (uint32_t word = 0; in >> std::hex >> word;) listed.push_back(word);
  if (!random) return listed;
  Words made(listed[0]);
  for (uint32_t i = 0; i < made.size(); ++i) made[i] = (mix(listed[1] + i) & listed[2]) | listed[3];
  return made;
}

inline void expect_output(const Json& recording, const Words& actual) {
  const Words start = words(recording["out"]);
  uint32_t hash = 0;
  for (const uint32_t word : actual) hash = mix(hash + word + 1);
  SCOPED_TRACE(recording["name"].get<std::string>() + ", " + recording.value("inputs", ""));
  ASSERT_GE(actual.size(), start.size());
  for (size_t i = 0; i < start.size(); ++i) ASSERT_EQ(actual[i], start[i]) << "word " << i;
  EXPECT_EQ(hash, words(recording["out_hash"])[0]);
}

}  // namespace tilewright::sim
