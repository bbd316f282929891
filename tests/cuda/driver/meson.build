stand_in = shared_library(
  'cuda',
  files('context.c', 'memory.c', 'streams.c'),
  include_directories: private_include,
  dependencies: dependency('threads'),
  soversion: '1',
)
