# The model of verbs uses it too.
upkeep_lib = static_library('upkeep', 'upkeep.c', dependencies: harness_dep)

chaos_trial = executable(
  'trial',
  files('echo.c', 'faults.c', 'node.c', 'plan.c', 'team.c', 'trial.c', 'workload.c'),
  include_directories: '../faults',
  link_with: [traffic_lib, upkeep_lib],
  dependencies: [exercise_dep, faults_support],
)
chaos_scale = executable(
  'scale',
  files('crowd.c', 'endurance.c'),
  include_directories: '../faults',
  dependencies: faults_support,
)
# For ./stalled.
shared_module(
  'stalls',
  'stalls.c',
  dependencies: [internal_dep.partial_dependency(includes: true), dependency('dl'), dependency('threads')],
)

chaos_run = find_program('run')
test(
  'chaos',
  chaos_run,
  args: ['--tap', '--jobs', '18', '--program', chaos_trial, '36'],
  protocol: 'tap',
  suite: 'slow',
  timeout: 600,
)
test(
  'chaos-checks',
  find_program('checks.sh'),
  args: chaos_trial,
  protocol: 'tap',
  suite: 'slow',
  timeout: 600,
)
test(
  'chaos-endurance',
  chaos_scale,
  args: ['shm', 'memory'],
  env: {'CHAOS_REQUESTS': '400000'},
  protocol: 'tap',
  suite: 'slow',
  timeout: 900,
)
# The lines of several guests have prefixes, and so are not TAP.
test(
  'chaos-two-guests',
  chaos_run,
  args: ['--rdma', '--program', chaos_trial, '2', '971'],
  suite: ['rdma', 'slow'],
  priority: 1,
  timeout: 1200,
)
