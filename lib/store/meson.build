lib_sources += files(
  'dense.c',
  'planes.c',
  'rows.c',
  'snapshot.c',
  'store.c',
  'table.c',
  'update.c',
  'updaters.c',
)
