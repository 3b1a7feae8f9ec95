#pragma once

#include <gtest/gtest.h>

#include <array>
#include <cmath>
#include <cstring>
#include <random>
#include <vector>

#include "ops/base/error.h"
#include "ops/tensor.h"

namespace lockstep::test {

using Vector = std::vector<float>;
using Exact = std::vector<double>;

inline Vector normal_values(Index count, unsigned seed, float deviation = 1) {
  std::mt19937 engine(seed);
  std::normal_distribution<float> normal(0, deviation);
  Vector values(count);
  for (float& value : values) value = normal(engine);
  return values;
}

inline constexpr std::array kTypes{DType::kFp32, DType::kBf16, DType::kFp16};

// Sixteenths below 16, which every type holds exactly.
inline Vector exact_values(Index count, unsigned seed) {
  Vector values = normal_values(count, seed);
  for (float& value : values) value = std::round(16 * value) / 16;
  return values;
}

// The most that rounding to the type changes a value by, as a share of it.
constexpr double rounding_of(DType type) {
  return type == DType::kBf16 ? 0x1p-8 : type == DType::kFp16 ? 0x1p-11 : 0;
}

template <class T>
double power_of(const std::vector<T>& values) {
  double power = 0;
  for (const double value : values) power += value * value;
  return power;
}

// The squared error as a share of the expected values' power.
template <class A, class B>
double noise_in(const std::vector<A>& actual, const std::vector<B>& expected) {
  Exact errors(expected.begin(), expected.end());
  for (size_t i = 0; i < errors.size(); ++i) errors[i] -= actual.at(i);
  return power_of(errors) == 0 ? 0 : power_of(errors) / power_of(expected);
}

// Each value is within tolerance * (floor + |expected|).
template <class A, class B>
testing::AssertionResult close(const std::vector<A>& actual, const std::vector<B>& expected,
                               double tolerance, double floor = 1) {
  if (actual.size() != expected.size()) return testing::AssertionFailure() << "sizes differ";
  for (size_t i = 0; i < actual.size(); ++i) {
    const double wanted = expected[i];
    if (std::abs(actual[i] - wanted) <= tolerance * (floor + std::abs(wanted))) continue;
    return testing::AssertionFailure()
           << "value " << i << " is " << actual[i] << ", not " << wanted;
  }
  return testing::AssertionSuccess();
}

template <class T>
bool same_bits(const std::vector<T>& a, const std::vector<T>& b) {
  return a.size() == b.size() &&
         (a.empty() || std::memcmp(a.data(), b.data(), a.size() * sizeof(T)) == 0);
}

// The message with which `action` ends in the given status.
template <class Action>
std::string message_of(const Action& action, ExitStatus status = ExitStatus::kBadInput) {
  try {
    action();
  } catch (const Error& error) {
    return error.status() == status ? error.what() : "(another exit status)";
  }
  return "(no error)";
}

}  // namespace lockstep::test
