#pragma once

#include <cstddef>
#include <memory>

namespace mfusion {

// An array that stays off the heap when it is short. Plain items start uninitialised.
template <typename Item, size_t kInlineItems>
class SmallArray {
 public:
  explicit SmallArray(size_t size)
      : size_(size),
        items_(size <= kInlineItems ? reinterpret_cast<Item*>(storage_)
                                    : std::allocator<Item>().allocate(size)) {
    std::uninitialized_default_construct_n(items_, size_);
  }
  SmallArray(const SmallArray&) = delete;
  SmallArray& operator=(const SmallArray&) = delete;
  ~SmallArray() {
    std::destroy_n(items_, size_);
    if (size_ > kInlineItems) std::allocator<Item>().deallocate(items_, size_);
  }

  Item& operator[](size_t position) { return items_[position]; }
  const Item& operator[](size_t position) const { return items_[position]; }
  Item* data() { return items_; }

 private:
  size_t size_;
  Item* items_;
  alignas(Item) std::byte storage_[kInlineItems * sizeof(Item)];
};

}  // namespace mfusion
