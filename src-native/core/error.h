#pragma once

#include <stdexcept>
#include <string>

namespace metalkv {

// A failure that reaches JavaScript as a MetalKVError with this code.
class Error : public std::runtime_error {
 public:
  // `code` is a string literal, such as "ERR_DEVICE".
  Error(const char* code, const std::string& message) : std::runtime_error(message), code_(code) {}

  const char* code() const { return code_; }

 private:
  const char* code_;
};

}  // namespace metalkv
