# `run` builds the targets with clang. This has the project's warnings and clang-tidy see them.
foreach name : [
  'checkpoint', 'export', 'frames', 'fuzz', 'groups', 'handshake', 'hosts', 'network', 'objects',
  'options', 'wire',
]
  static_library(
    'fuzz-' + name,
    name + '.c',
    include_directories: [private_include, tools_include],
    dependencies: lib_dependencies,
  )
endforeach

test(
  'fuzz',
  find_program('run'),
  env: {'FUZZ_DIR': meson.current_build_dir() / 'work'},
  protocol: 'tap',
  suite: 'slow',
  timeout: 900,
)
