// What every use of Objective-C from Node needs.
#pragma once

#import <Foundation/Foundation.h>
#import <Metal/Metal.h>

#include <exception>
#include <string>
#include <type_traits>

namespace metalkv::mtl {

// Runs `body` in an autorelease pool, since Node's threads have none. An exception that left the
// pool would skip its pop, so it is carried out and thrown again.
template <typename Body>
std::invoke_result_t<Body> inPool(Body body) {
  using Result = std::invoke_result_t<Body>;
  if constexpr (std::is_void_v<Result>) {
    std::exception_ptr failure;
    @autoreleasepool {
      try {
        body();
      } catch (...) {
        failure = std::current_exception();
      }
    }
    if (failure) std::rethrow_exception(failure);
  } else {
    Result result{};
    inPool([&] { result = body(); });
    return result;
  }
}

inline std::string toString(NSString* text) {
  const char* utf8 = text.UTF8String;
  return utf8 != nullptr ? utf8 : "";
}

inline std::string describe(NSError* error) {
  return error != nil ? toString(error.localizedDescription) : "Metal gave no reason";
}

}  // namespace metalkv::mtl
