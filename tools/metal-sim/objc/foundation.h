// How the simulator makes the Foundation objects that it hands out.
#pragma once

#import <Foundation/Foundation.h>

#include <string>
#include <vector>

namespace metalsim {

NSString* makeString(const std::string& text) NS_RETURNS_RETAINED;
NSError* makeError(NSInteger code, const std::string& description) NS_RETURNS_RETAINED;
NSArray* makeArray(std::vector<id> items) NS_RETURNS_RETAINED;

}  // namespace metalsim
