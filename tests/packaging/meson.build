foreach name : ['installed', 'subproject']
  test(
    'packaging-' + name,
    find_program(name + '.sh'),
    env: project_env,
    depends: [shared_lib, static_lib, kvlane_exe, bench_exe],
    protocol: 'tap',
    suite: 'slow',
    timeout: 900,
  )
endforeach
