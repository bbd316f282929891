python = import('python').find_installation(pure: false)
python_dep = python.dependency(required: false)
if not python_dep.found()
  error('The Python package needs Python\'s headers. On Debian and Ubuntu: apt-get install python3-dev')
endif

python.extension_module(
  '_core',
  files(
    'src/bags.c',
    'src/closing.c',
    'src/export.c',
    'src/group.c',
    'src/ids.c',
    'src/instances.c',
    'src/key.c',
    'src/memory.c',
    'src/module.c',
    'src/node.c',
    'src/object.c',
    'src/progress.c',
    'src/register.c',
    'src/request.c',
    'src/submit.c',
    'src/unseen.c',
    'src/view.c',
  ),
  include_directories: public_include,
  dependencies: python_dep,
  link_with: static_lib,
  # The process may hold a libkvlane.so too, and neither copy may call into the other.
  link_args: '-Wl,--exclude-libs,ALL',
  subdir: 'kvlane',
  install: true,
  install_tag: 'python-runtime',
)

commands = {'kvlane': kvlane_exe} + (with_bench ? {'kvlane-bench': bench_exe} : {})

# A wheel takes this tag only, and a command's own tag is that of libkvlane.so too.
foreach name, command : commands
  custom_target(
    name + '-for-wheel',
    input: command,
    output: name,
    command: ['cp', '@INPUT@', '@OUTPUT@'],
    install: true,
    install_dir: get_option('bindir'),
    install_tag: 'python-runtime',
  )
endforeach

foreach package : ['kvlane', 'kvlane_report']
  # meson can't leave a name out at every depth, so it gets the list of those that exist.
  caches = run_command('find', meson.current_source_dir() / package, '-name', '__pycache__', '-printf', '%P\\n', check: true)
  install_subdir(
    package,
    install_dir: python.get_install_dir(),
    exclude_directories: caches.stdout().split(),
    install_tag: 'python-runtime',
  )
endforeach
