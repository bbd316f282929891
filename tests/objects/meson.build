# Checked ops on shared objects, which other suites use too.
traffic_lib = static_library('traffic', 'traffic.c', dependencies: harness_dep)

objects = executable(
  'objects',
  files('basics.c', 'checkpoints.c', 'churn.c', 'losses.c', 'memory.c', 'objects.c', 'waits.c'),
  include_directories: include_directories('../faults'),
  link_with: traffic_lib,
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
