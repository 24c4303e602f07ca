#pragma once

#include <tilewright/device.h>

namespace generate {

/// How long the device takes merely to read so many bytes.
double seconds_to_read(tilewright::Device& device, int64_t bytes);

}  // namespace generate
