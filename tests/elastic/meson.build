test_elastic = executable(
  'test_elastic',
  files('joining.c', 'losing.c', 'messages.c', 'observers.c', 'pacing.c', 'waking.c'),
  include_directories: '../faults',
  dependencies: faults_support,
)
foreach link : ['shm', 'tcp']
  test('elastic-' + link, test_elastic, args: link, protocol: 'tap', suite: twins[link], timeout: 600)
endforeach

# With the tests of status, so that one boot serves both.
test(
  'elastic-and-status-rdma',
  guest_runner,
  args: [
    '--timeout',
    '900',
    executable(
      'test_elastic_and_status',
      objects: [
        test_elastic.extract_all_objects(recursive: false),
        test_status.extract_all_objects(recursive: false),
      ],
      dependencies: [faults_support, dependency('jansson')],
    ),
    'rdma',
  ],
  depends: kvlane_exe,
  protocol: 'tap',
  suite: 'rdma',
  priority: 1,
  timeout: 1200,
)
