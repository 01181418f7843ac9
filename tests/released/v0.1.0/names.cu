// Names everything that the released vrampool/thrust.hpp made public. It only has to compile.
#define VRAMPOOL_OWNER released
#include <vrampool/thrust.hpp>

using std::declval;
using std::is_same_v;

template <class Allocator, class Pointer>
constexpr bool is_allocator() {
  static_assert(std::is_default_constructible_v<Allocator>);
  static_assert(std::is_constructible_v<Allocator, cudaStream_t>);
  static_assert(is_same_v<typename Allocator::value_type, int>);
  static_assert(is_same_v<typename Allocator::pointer, Pointer>);
  static_assert(is_same_v<decltype(Allocator().allocate(1)), Pointer>);
  static_assert(is_same_v<decltype(Allocator().deallocate(Pointer(), 1)), void>);
  return is_same_v<decltype(Allocator() == Allocator()), decltype(Allocator() != Allocator())>;
}

static_assert(is_allocator<vrampool::device_allocator<int>, thrust::device_ptr<int>>());
static_assert(is_allocator<vrampool::pinned_allocator<int>, int*>());
static_assert(is_allocator<vrampool::managed_allocator<int>, thrust::universal_ptr<int>>());

static_assert(is_same_v<vrampool::resource, vrampool::owned_by_released::resource>);
static_assert(cuda::has_property<vrampool::resource, cuda::mr::device_accessible>);

static_assert(is_same_v<decltype(vrampool::par()), decltype(vrampool::par(cudaStream_t()))>);
static_assert(is_same_v<decltype(vrampool::par()), decltype(vrampool::par().on(cudaStream_t()))>);
static_assert(is_same_v<decltype(vrampool::wrap(declval<int*>(), 1))::pointer, thrust::device_ptr<int>>);

bool use(vrampool::resource resource, cuda::stream_ref stream) {
  resource.deallocate(stream, resource.allocate(stream, 8), 8);
  resource.deallocate(stream, resource.allocate(stream, 8, 256), 8, 256);
  resource.deallocate_sync(resource.allocate_sync(8), 8);
  resource.deallocate_sync(resource.allocate_sync(8, 256), 8, 256);
  return resource == vrampool::resource() && !(resource != vrampool::resource());
}
