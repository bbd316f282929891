if not with_cpp
  test('ps', find_program('echo'), args: '1..0 # SKIP no C++ compiler', protocol: 'tap')
  subdir_done()
endif

ps_scenarios = executable(
  'scenarios',
  files('main.cc', 'arrays.cc', 'failures.cc', 'life.cc', 'pairs.cc', 'spellings.cc'),
  dependencies: kvlane_ps_dep,
  # Templates take several times as long to optimize as these scenarios take to run.
  override_options: ['cpp_std=c++11', 'optimization=0'],
)
ps_narrow = executable(
  'narrow',
  'narrow.cc',
  cpp_args: '-DUSE_KEY32=1',
  dependencies: kvlane_ps_dep,
  override_options: ['cpp_std=c++11', 'optimization=0'],
)
ps_programs = [kvlane_exe, ps_scenarios]

test(
  'ps-jobs',
  find_program('jobs.sh'),
  args: [ps_programs, ps_narrow],
  protocol: 'tap',
  timeout: 600,
)
test(
  'ps-links',
  find_program('links.sh'),
  args: [ps_programs, 'shm', 'tcp'],
  protocol: 'tap',
  timeout: 600,
)
test(
  'ps-rdma',
  guest_runner,
  args: [files('links.sh'), ps_programs, 'rdma'],
  protocol: 'tap',
  suite: 'rdma',
  priority: 1,
  timeout: 900,
)
test(
  'ps-compiling',
  find_program('compiling.sh'),
  env: project_env,
  depends: [shared_lib, kvlane_exe],
  protocol: 'tap',
  suite: 'slow',
  timeout: 900,
)
foreach compiler : ['g++', 'clang++']
  test(
    'ps-standards-' + compiler,
    find_program('standards.sh'),
    args: compiler,
    env: project_env,
    protocol: 'tap',
    suite: 'slow',
    timeout: 300,
  )
endforeach
if sanitizers == 'none'
  test(
    'ps-copies',
    find_program('copies.sh'),
    args: ps_programs,
    protocol: 'tap',
    suite: 'slow',
    timeout: 300,
  )
endif
