objects = executable(
  'objects',
  files('basics.c', 'losses.c', 'memory.c', 'objects.c', 'waits.c'),
  include_directories: include_directories('../faults'),
  dependencies: faults_support,
)

foreach link : ['shm', 'tcp']
  test('objects-' + link, objects, args: link, protocol: 'tap', timeout: 600)
endforeach

test(
  'objects-rdma',
  guest_runner,
  args: ['--timeout', '900', objects, 'rdma'],
  protocol: 'tap',
  suite: 'rdma',
  priority: 1,
  timeout: 1200,
)
