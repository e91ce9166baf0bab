// The root class, which ARC cannot compile because it frees the object.
#import <Foundation/Foundation.h>

#include "objc/runtime.h"

@implementation NSObject

+ (instancetype)alloc {
  return static_cast<id>(metalsim::createObject(self));
}

+ (instancetype)new {
  return [[self alloc] init];
}

- (instancetype)init {
  return self;
}

- (void)dealloc {
  metalsim::destroyObject(self);
}

@end
