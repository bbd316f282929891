launch_env = {'BUILD_DIR': meson.project_build_root()}

foreach name, suite : {'plan': '', 'local': '', 'preemption': '', 'ssh': '', 'store': '', 'losses': 'slow', 'managers': 'slow'}
  test(
    'launch-' + name,
    find_program(name + '.sh'),
    env: launch_env,
    depends: [kvlane_exe, bench_exe, quitter, saver, visitor],
    protocol: 'tap',
    suite: suite,
    timeout: 600,
  )
endforeach
test(
  'launch-training',
  find_program('training.sh'),
  args: [kvlane_exe, mnist_exe],
  env: launch_env,
  protocol: 'tap',
  suite: 'slow',
  timeout: 600,
)
test(
  'launch-guests',
  find_program('guests.sh'),
  env: launch_env,
  depends: [kvlane_exe, bench_exe, test_several_ports, conformance],
  protocol: 'tap',
  suite: ['rdma', 'slow'],
  priority: 1,
  timeout: 2100,
)
