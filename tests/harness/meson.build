harness_lib = static_library(
  'harness',
  files('check.c', 'child.c', 'folder.c', 'job.c', 'main.c', 'wait.c'),
  dependencies: [cmocka_dep, kvlane_dep],
)

harness_dep = declare_dependency(
  link_with: harness_lib,
  include_directories: include_directories('.'),
  dependencies: [cmocka_dep, kvlane_dep, dependency('threads')],
)
