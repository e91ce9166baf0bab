#include "binding/addon.h"

using metalkv::registerAddon;

NODE_API_MODULE(metal_kv, registerAddon)
