faults_lib = static_library('faults_support', 'cgroup.c', 'guests.c', 'hosts.c', 'support.c', dependencies: harness_dep)
faults_support = declare_dependency(link_with: faults_lib, dependencies: harness_dep)

test_faults = executable(
  'test_faults',
  files('endings.c', 'limits.c', 'ranks.c', 'starting.c', 'transports.c', 'trust.c', 'waiting.c'),
  files('crowd.c', 'full_tables.c', 'memory.c', 'stopped.c', 'unreachable.c'),
  dependencies: faults_support,
)
test_footprint = executable(
  'test_footprint',
  files('endurance.c', 'footprint.c'),
  dependencies: faults_support,
)
# These speak the protocol by themselves, or look into a node.
test_guards = executable(
  'test_guards',
  files('bounds.c', 'hellos.c', 'listeners.c', 'rows_in_place.c', 'unauthenticated.c'),
  files('forged.c', 'object_replies.c', 'object_requests.c'),
  files('blame.c', 'bounce.c', 'held_round.c', 'lane_excess.c', 'worker_excess.c'),
  dependencies: [support_dep, faults_support],
)

foreach link : ['shm', 'tcp']
  test('faults-' + link, test_faults, args: link, protocol: 'tap', timeout: 600)
  test('guards-' + link, test_guards, args: link, protocol: 'tap', suite: twins[link], timeout: 600)
  test('footprint-' + link, test_footprint, args: link, protocol: 'tap', suite: 'slow', timeout: 600)
endforeach

# One program, so that one boot serves them all.
test_faults_rdma = executable(
  'test_faults_rdma',
  'one_sided.c',
  objects: [
    test_faults.extract_all_objects(recursive: false),
    test_footprint.extract_all_objects(recursive: false),
    test_guards.extract_all_objects(recursive: false),
  ],
  dependencies: [support_dep, faults_support],
)
test_big_guest = executable(
  'test_big_guest',
  files('big_guest.c', 'rdma_addresses.c'),
  dependencies: faults_support,
)
test_bad_fabric = executable('test_bad_fabric', 'bad_fabric.c', dependencies: faults_support)
# tests/launch/guests.sh runs this one.
test_several_ports = executable('test_several_ports', 'several_ports.c', dependencies: faults_support)
test_two_guests = executable('test_two_guests', 'two_guests.c', dependencies: faults_support)

test(
  'faults-page',
  find_program('page.sh'),
  env: {'SOURCE_DIR': meson.project_source_root()},
  protocol: 'tap',
)

foreach name, command : {
  'faults-rdma': [test_faults_rdma],
  'big-guest': ['--numa', '2', '--devices', '2', test_big_guest],
  'bad-fabric': ['--guests', '2', '--devices', '2', test_bad_fabric],
  'two-guests': ['--guests', '2', test_two_guests],
}
  test(
    name,
    guest_runner,
    args: ['--timeout', '1800', command, 'rdma'],
    # The lines of several guests have prefixes, and so are not TAP.
    protocol: command.contains('--guests') ? 'exitcode' : 'tap',
    suite: name in ['faults-rdma', 'two-guests'] ? 'rdma' : ['rdma', 'slow'],
    priority: 1,
    timeout: 2100,
  )
endforeach
