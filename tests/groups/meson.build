# Checked collectives, which other suites use too.
exercise_sources = files('exercise.c', 'sequence.c')
exercise_lib = static_library(
  'exercise',
  exercise_sources,
  '../sum/reference.c',
  include_directories: private_include,
  dependencies: harness_dep,
)
exercise_dep = declare_dependency(
  link_with: exercise_lib,
  dependencies: cc.find_library('m', required: false),
)

test_groups = executable(
  'test_groups',
  files('disagreements.c', 'failures.c', 'hosts.c', 'lifetime.c', 'messages.c'),
  files('overlap.c', 'random.c', 'results.c', 'support.c', 'verdicts.c'),
  include_directories: private_include,
  dependencies: [exercise_dep, faults_support],
)

foreach link : ['shm', 'tcp']
  test('groups-' + link, test_groups, args: link, protocol: 'tap', suite: twins[link], timeout: 900)
endforeach
# For ThreadSanitizer, under which all of them would take minutes.
test('groups-threads', test_groups, args: ['shm', 'thread'], protocol: 'tap', suite: 'slow', timeout: 600)

test(
  'groups-rdma',
  guest_runner,
  args: ['--timeout', '1500', test_groups, 'rdma'],
  protocol: 'tap',
  suite: 'rdma',
  priority: 1,
  timeout: 1800,
)
