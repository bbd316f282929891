wrap_args = []
foreach name : [
  'accept4', 'aligned_alloc', 'calloc', 'epoll_create1', 'epoll_ctl', 'eventfd', 'free', 'malloc',
  'memfd_create', 'mmap64', 'mremap', 'munmap', 'pthread_create', 'pthread_join', 'reallocarray',
  'socket', 'strdup', 'strndup',
]
  wrap_args += '-Wl,--wrap=' + name
endforeach

# With the library inside it, since the linker wraps only the calls that it sees.
test_allocation = executable(
  'test_allocation',
  files('allocation.c', 'scarcity.c', 'steady.c'),
  link_whole: static_lib,
  link_args: wrap_args,
  dependencies: [harness_dep, lib_dependencies],
)
foreach link : ['shm', 'tcp']
  test('allocation-' + link, test_allocation, args: link, protocol: 'tap', suite: twins[link], timeout: 600)
endforeach
