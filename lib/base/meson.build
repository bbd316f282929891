lib_sources += files(
  'error.c',
  'file.c',
  'fork.c',
  'heap.c',
  'log.c',
  'option_table.c',
  'options.c',
  'parse.c',
  'rule.c',
  'slab.c',
  'text.c',
  'thread.c',
)
