#include "objc/foundation.h"

#include <map>
#include <mutex>

#include "control/control.h"
#include "objc/runtime.h"

using namespace metalsim;

@interface SimString : NSString {
 @public
  std::string _text;
}
@end

@implementation SimString

- (const char*)UTF8String {
  return _text.c_str();
}

@end

// It has no fields, so that the compiler's layout of a literal can follow `isa`.
@implementation NSString

+ (instancetype)stringWithUTF8String:(const char*)text {
  return makeString(text);
}

- (const char*)UTF8String {
  return "";
}

@end

@interface NSConstantString : NSString {
  uint32_t _flags;
  uint32_t _length;
  uint32_t _size;
  uint32_t _hash;
  const char* _data;
}
@end

@implementation NSConstantString

- (const char*)UTF8String {
  if (_flags == 0) return _data;
  reportViolation("the simulator has only ASCII string literals");
  return "";
}

@end

@implementation NSError {
 @public
  NSInteger _code;
  NSString* _description;
}

- (NSInteger)code {
  return _code;
}

- (NSString*)localizedDescription {
  return _description;
}

@end

@implementation NSArray {
 @public
  std::vector<id> _items;
}

- (NSUInteger)count {
  return _items.size();
}

- (id)firstObject {
  return _items.empty() ? nil : _items.front();
}

- (id)objectAtIndexedSubscript:(NSUInteger)index {
  if (index < _items.size()) return _items[index];
  reportViolation(concat("index ", index, " is beyond an NSArray of ", _items.size()));
  return self.firstObject;
}

- (NSUInteger)countByEnumeratingWithState:(NSFastEnumerationState*)state
                                  objects:(id __unsafe_unretained[])buffer
                                    count:(NSUInteger)length {
  if (length == 0 || state->state == _items.size()) return 0;
  buffer[0] = _items[state->state++];
  state->itemsPtr = buffer;
  state->mutationsPtr = state->extra;
  return 1;
}

@end

namespace metalsim {

NSString* makeString(const std::string& text) {
  SimString* string = [SimString new];
  string->_text = text;
  return string;
}

NSError* makeError(NSInteger code, const std::string& description) {
  NSError* error = [NSError new];
  error->_code = code;
  error->_description = makeString(description);
  return error;
}

NSArray* makeArray(std::vector<id> items) {
  NSArray* array = [NSArray new];
  array->_items = std::move(items);
  return array;
}

// From the top, seven bits for each character. Bits 3 to 7 hold the length.
void* unpackString(uintptr_t bits) {
  struct Literals {
    std::mutex mutex;
    std::map<uintptr_t, NSString*> strings;
  };
  auto& literals = immortal<Literals>();
  const std::lock_guard lock(literals.mutex);
  if (!literals.strings.contains(bits)) {
    std::string text((bits >> 3) & 31, ' ');
    for (size_t i = 0; i < text.size(); i++)
      text[i] = static_cast<char>((bits >> (57 - 7 * i)) & 127);
    literals.strings[bits] = makeString(text);
    countObjects(-1);  // a literal is not a leak
  }
  return (__bridge void*)literals.strings[bits];
}

}  // namespace metalsim
