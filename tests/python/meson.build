# Nothing here needs Python until a test runs: each makes its own environment.
pytest_runner = find_program('run')
pytest_flags = ['--tap', '--build', meson.project_build_root()]

# Each has its environment, its tests and its suites.
pytest_runs = {
  'numpy': ['numpy', 'numpy', 'python'],
  'install': ['numpy', 'test_install.py', ['python', 'slow']],
  'rdma': ['numpy', 'test_rdma.py', ['python', 'rdma']],
  'report': ['report', 'report', 'python'],
  'oldest': ['oldest', 'numpy', 'frameworks'],
  'gpu': ['torch', 'gpu', 'frameworks'],
}

# A folder with requirements of the same name holds a framework's tests.
fs = import('fs')
folders = run_command(
  'find', meson.current_source_dir(), '-maxdepth', '1', '-type', 'd', '-printf', '%P\\n',
  check: true,
)
foreach name : folders.stdout().split()
  listed = fs.exists('requirements' / name + '.txt') or fs.exists('requirements' / name + '.conda.txt')
  if listed and name not in pytest_runs
    pytest_runs += {name: [name, name, 'frameworks']}
  endif
endforeach

foreach name, run : pytest_runs
  # Its time goes to matplotlib, where a sanitizer has nothing of ours to see.
  if name == 'report' and get_option('b_sanitize') != 'none'
    continue
  endif
  test(
    'python-' + name,
    pytest_runner,
    args: [pytest_flags, run[0], meson.current_source_dir() / run[1]],
    depends: [shared_lib, kvlane_exe, bench_exe, stand_in],
    env: name == 'gpu' ? {'CUDA_STAND_IN': stand_in.full_path()} : {},
    protocol: 'tap',
    suite: run[2],
    priority: name == 'rdma' ? 1 : 0,
    timeout: 3600,
  )
endforeach
