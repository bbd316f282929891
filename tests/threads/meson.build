test_threads = executable('test_threads', 'any_call.c', dependencies: harness_dep)
foreach link : ['shm', 'tcp']
  test('threads-' + link, test_threads, args: link, protocol: 'tap', timeout: 600)
endforeach

trap_args = []
foreach name : [
  'kvi_dispatcher_stop_compression', 'kvi_poll_group_deregister', 'kvi_poll_group_register',
  'kvi_region_discard', 'kvi_region_map', 'kvi_region_use_huge_pages', 'kvi_sum_convert',
  'kvi_sum_pack_2bit',
]
  trap_args += '-Wl,--wrap=' + name
endforeach

# With the library inside it, since the linker wraps only the calls that it sees.
test_held = executable(
  'test_held',
  'held.c',
  include_directories: include_directories('../../lib'),
  link_whole: static_lib,
  link_args: trap_args,
  dependencies: [harness_dep, lib_dependencies],
)
foreach link : ['shm', 'tcp']
  test('held-' + link, test_held, args: link, protocol: 'tap', timeout: 600)
endforeach
