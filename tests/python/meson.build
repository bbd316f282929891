# Nothing here needs Python until a test runs: each makes its own environment.
pytest_runner = find_program('run')
pytest_flags = ['--tap', '--build', meson.project_build_root()]
pytest_depends = [shared_lib, kvlane_exe]

test(
  'python-numpy',
  pytest_runner,
  args: [pytest_flags, 'numpy'],
  depends: pytest_depends,
  protocol: 'tap',
  suite: 'python',
  timeout: 900,
)

# A folder with requirements of the same name holds a framework's tests.
fs = import('fs')
folders = run_command(
  'find', meson.current_source_dir(), '-maxdepth', '1', '-type', 'd', '-printf', '%P\\n',
  check: true,
)
foreach name : folders.stdout().split()
  listed = fs.exists('requirements' / name + '.txt') or fs.exists('requirements' / name + '.conda.txt')
  if listed and name != 'numpy'
    test(
      'python-' + name,
      pytest_runner,
      args: [pytest_flags, name],
      depends: pytest_depends,
      protocol: 'tap',
      suite: 'frameworks',
      timeout: 3600,
    )
  endif
endforeach
