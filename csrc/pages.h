// Advice to the operating system about large buffers. None of it changes what a program computes.
#pragma once

#include <cstdint>

namespace mfusion {

// Asks for huge pages under memory that will be touched later, in part or in full.
void prefer_huge_pages(char* data, int64_t bytes);

// Makes the first write to all of a fresh allocation cheap.
void prepare_for_writing(char* data, int64_t bytes);

// Returns the whole huge pages within a range to the system. Their contents are lost.
void discard_pages(char* data, int64_t bytes);

}  // namespace mfusion
