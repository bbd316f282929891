test_threads = executable('test_threads', 'any_call.c', dependencies: harness_dep)
foreach link : ['shm', 'tcp']
  test('threads-' + link, test_threads, args: link, protocol: 'tap', timeout: 600)
endforeach
