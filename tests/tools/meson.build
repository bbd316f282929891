quitter = executable('quitter', 'quitter.c', dependencies: internal_dep)
faulty_bench = executable(
  'faulty-bench',
  'faulty_submit.c',
  objects: bench_exe.extract_all_objects(recursive: false),
  dependencies: bench_dependencies,
  link_args: '-Wl,--wrap=kvl_submit',
)

foreach name, programs : {
  'launcher': [kvlane_exe],
  'endings': [kvlane_exe, quitter],
  'bench': [kvlane_exe, bench_exe, faulty_bench],
}
  test('tools-' + name, find_program(name + '.sh'), args: programs, protocol: 'tap', timeout: 600)
endforeach

launch_env = {'BUILD_DIR': meson.project_build_root()}

foreach name, suite : {'plan': '', 'local': '', 'ssh': '', 'losses': 'slow', 'managers': 'slow'}
  test(
    'launch-' + name,
    find_program('../launch' / name + '.sh'),
    env: launch_env,
    depends: [kvlane_exe, bench_exe, quitter],
    protocol: 'tap',
    suite: suite,
    timeout: 600,
  )
endforeach
test(
  'launch-training',
  find_program('../launch/training.sh'),
  args: [kvlane_exe, mnist_exe],
  env: launch_env,
  protocol: 'tap',
  suite: 'slow',
  timeout: 600,
)
