// The part of Foundation that the simulator has. scripts/apple/check-api.js checks each
// declaration.
#pragma once

#include <stddef.h>
#include <stdint.h>

#ifdef __APPLE__
// For scripts/apple: the open-source headers whose names and macros the real Foundation brings in.
#include <AssertMacros.h>
#include <Availability.h>
#include <MacTypes.h>
#include <dispatch/dispatch.h>
#include <objc/NSObject.h>
#include <sys/param.h>
#else
typedef long NSInteger;
typedef unsigned long NSUInteger;
#if __OBJC_BOOL_IS_BOOL
typedef bool BOOL;
#else
typedef signed char BOOL;
#endif

#define YES __objc_yes
#define NO __objc_no
#define nil nullptr

// The SDK is that of macOS 15, and the system is what the `macOS` setting says. Off a Mac,
// `@available` is always true, so only its other spelling can follow the setting.
// NOLINTBEGIN(bugprone-reserved-identifier)
#define __MAC_OS_X_VERSION_MAX_ALLOWED 150000
#define __builtin_available(...) metalsim_available(#__VA_ARGS__)
// NOLINTEND(bugprone-reserved-identifier)
#define API_AVAILABLE(...) __attribute__((annotate(#__VA_ARGS__)))
extern "C" bool metalsim_available(const char* versions);

@protocol NSObject
@end

__attribute__((objc_root_class))
@interface NSObject<NSObject> {
  Class isa;
}
+ (instancetype)alloc;
+ (instancetype)new;
- (instancetype)init;
- (void)dealloc;
@end
#endif

#define NS_RETURNS_RETAINED __attribute__((ns_returns_retained))
#define NS_RETURNS_INNER_POINTER __attribute__((objc_returns_inner_pointer))

#pragma clang assume_nonnull begin

typedef struct {
  NSUInteger location;
  NSUInteger length;
} NSRange;

inline NSRange NSMakeRange(NSUInteger location, NSUInteger length) { return {location, length}; }

typedef struct {
  unsigned long state;
  id __unsafe_unretained _Nullable* _Nullable itemsPtr;
  unsigned long* _Nullable mutationsPtr;
  unsigned long extra[5];
} NSFastEnumerationState;

@interface NSString : NSObject
+ (nullable instancetype)stringWithUTF8String:(const char*)text;
@property(nullable, readonly) const char* UTF8String NS_RETURNS_INNER_POINTER;
@end

@interface NSError : NSObject
@property(readonly) NSInteger code;
@property(readonly, copy) NSString* localizedDescription;
@end

@interface NSArray<__covariant ObjectType> : NSObject
@property(readonly) NSUInteger count;
@property(nullable, nonatomic, readonly) ObjectType firstObject;
- (ObjectType)objectAtIndexedSubscript:(NSUInteger)index;
- (NSUInteger)countByEnumeratingWithState:(NSFastEnumerationState*)state
                                  objects:(id __unsafe_unretained _Nullable[_Nonnull])buffer
                                    count:(NSUInteger)length;
@end

#pragma clang assume_nonnull end
